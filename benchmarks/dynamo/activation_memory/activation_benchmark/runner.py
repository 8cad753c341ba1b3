"""Measures the arms of a training step, each in a process of its own."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from activation_benchmark.arms import Arm, ArmFailed, Result, Settings, Step
from activation_benchmark.isolation import Job, run_isolated
from activation_benchmark.measure import StepFlops
from activation_benchmark.step import count_eager_flops, measure_arm


class Runner:
    """Measures arms of the step that ``build``, a picklable function, returns.

    Reference gradients pass from one arm to the next through the folder ``scratch``.
    """

    def __init__(
        self, build: Callable[[], Step], settings: Settings, scratch: str
    ) -> None:
        self._build = build
        self._settings = settings
        self._scratch = Path(scratch)
        self._results: dict[Arm, Result] = {}
        self._ahead: dict[Arm, Job[Result]] = {}

    def run(self, arm: Arm) -> Result:
        if arm in self._results:
            return self._results[arm]
        reference = self._settings.reference or arm.reference
        if self._settings.tolerance is not None and arm != reference:
            self.run(reference)
        try:
            with self._ahead.pop(arm, None) or self._start(arm, False) as job:
                result = job.result()
        except ArmFailed as failure:
            result = Result(failure.status, failure.detail)
        self._results[arm] = result
        return result

    def run_all(
        self,
        arms: Sequence[Arm],
        announce: Callable[[Arm], object],
        peak_limit_shares: Sequence[float] = (),
        recall: Callable[[Arm], Result | None] = lambda arm: None,
        limits_from: Mapping[Arm, str] | None = None,
    ) -> Iterator[tuple[Arm, Result]]:
        """
        Yield each arm with its result as it ends, or with what ``recall`` has for it.

        Last come ``peak_aware`` arms whose limits are ``peak_limit_shares`` of the
        peak that the default arm measured, or the peak of an arm in ``limits_from``,
        which gives their backend.
        """
        pending = list(arms)
        while pending:
            announce(arm := pending.pop(0))
            result = recall(arm) or self.run(arm)
            yield arm, result
            if arm.name == "default" and (peak := result.peak_bytes):
                pending += [
                    Arm(arm.backend, solver="peak_aware", peak_limit=int(share * peak))
                    for share in peak_limit_shares
                ]
            if limits_from and arm in limits_from and (peak := result.peak_bytes):
                pending.append(
                    Arm(limits_from[arm], solver="peak_aware", peak_limit=peak)
                )

    @contextlib.contextmanager
    def compiling_ahead(self, arm: Arm) -> Iterator[Job[Result]]:
        """
        Start compiling ``arm``, a step of one graph, and let it wait for ``run``.

        Arms that each fill the device can so compile side by side. Wait for all jobs
        before running one, or its times will show the others' work.
        """
        with self._start(arm, True) as job:
            self._ahead[arm] = job
            try:
                yield job
            finally:
                self._ahead.pop(arm, None)

    def _start(self, arm: Arm, compile_ahead: bool) -> Job[Result]:
        args = (self._build, arm, self._settings, self._scratch, self._flops)
        return Job(functools.partial(measure_arm, *args, compile_ahead), self._settings)

    @functools.cached_property
    def _flops(self) -> StepFlops | None:
        if not self._settings.count_flops:
            return None
        work = functools.partial(count_eager_flops, self._build)
        try:
            return run_isolated(work, self._settings)
        except ArmFailed as failure:
            # An arm may still run where eager mode is too large or too slow.
            if failure.status in ("oom", "timeout"):
                return None
            raise
