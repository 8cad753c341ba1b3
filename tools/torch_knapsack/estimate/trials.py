"""Takes the steps whose figures answer a question."""

import contextlib
import dataclasses
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from activation_benchmark.arms import Arm, InvalidStep

import torch
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.memory_limit import report
from torch._dynamo.memory_limit.trace.storages import Snapshot, Use
from .answer import Cost, options_text
from .cards import Choice
from .dry.run import DryRun, eager_step, on_card
from .dry.tensors import NeedsValues
from .setup import EstimateError, Setup, Source
from .training import fake_training, FakeTraining


# What a step may take beyond its prediction, as a share of all but its state.
_DOUBT = 0.03
# Each is what the one before it has, and more.
_RIVALS = {
    "nothing": Arm(),
    "checkpointing": Arm(checkpoint=True),
    "expert": Arm(sliced_loss=True),
}


class Lowest(NamedTuple):
    """The peak of a step on the leanest plans."""

    peak: Snapshot
    # The host memory with which it is expected to fit, if it does not without.
    host_bytes: int | None
    has_run_out: bool

    @classmethod
    def of(cls, run: DryRun) -> "Lowest":
        return cls(run.lowest(), run.host_to_fit, run.has_run_out)

    @property
    def state_bytes(self) -> int:
        """The part that no batch is too small for."""
        return self.peak.bytes_of[Use.WEIGHTS] + self.peak.bytes_of[Use.OPTIMIZER]

    @property
    def weight_bytes(self) -> int:
        return self.peak.bytes_of[Use.WEIGHTS]

    @property
    def sharded_bytes(self) -> int:
        return self.state_bytes + self.peak.bytes_of[Use.GRADIENTS]

    @property
    def needed_bytes(self) -> int:
        return self.peak.nbytes + int(_DOUBT * (self.peak.nbytes - self.state_bytes))


class Outcome(NamedTuple):
    fits: bool
    lowest: Lowest
    planned: Cost
    slowdown: float
    table: str
    rivals: dict[str, Cost | None]


def _reason(error: BaseException) -> str:
    """Dynamo wraps what an op raised."""
    while isinstance(error, TorchDynamoException) and (
        inner := error.__cause__ or error.__context__
    ):
        error = inner
    reason = str(error).strip().partition("\n")[0]
    is_plain = isinstance(error, NeedsValues)
    return reason if is_plain else f"{type(error).__name__}: {reason}"


def _place(error: BaseException) -> str:
    """The innermost line that is neither PyTorch's nor ours."""
    own = Path(torch.__file__).parent, Path(__file__).parents[1]
    frames = getattr(error, "real_stack", None) or traceback.extract_tb(
        error.__traceback__
    )
    for frame in reversed(frames):
        is_own = any(map(Path(frame.filename).is_relative_to, own))
        if frame.line and not is_own:
            return f"\n  {frame.filename}:{frame.lineno}: {frame.line}"
    return ""


@contextlib.contextmanager
def explained(source: Source) -> Iterator[None]:
    try:
        yield
    except EstimateError:
        raise
    except InvalidStep as error:
        raise EstimateError(error) from error
    except Exception as error:
        reason = _reason(error)
        head = f"the step of {source.name} cannot be traced: {reason}{_place(error)}"
        raise EstimateError("\n".join([head, *source.notes])) from error


class Trials:
    def __init__(
        self,
        source: Source,
        choice: Choice,
        limit_bytes: int,
        progress: Callable[[str], None],
    ) -> None:
        self.source, self.limit_bytes, self.progress = source, limit_bytes, progress
        self._choice = choice
        self._lowest: dict[Setup, Lowest] = {}

    @contextlib.contextmanager
    def _compiled(self, setup: Setup) -> Iterator[FakeTraining]:
        with (
            explained(self.source),
            on_card(self._choice.card),
            fake_training(self.source, setup) as training,
        ):
            training.compile()
            yield training

    def fits(self, lowest: Lowest) -> bool:
        return lowest.needed_bytes <= self.limit_bytes and not lowest.has_run_out

    def _run(self, training: FakeTraining, setup: Setup) -> DryRun:
        card_bytes = self._choice.obtainable_bytes
        return DryRun(training, self.limit_bytes, setup.host or 0, card_bytes)

    def lowest(self, setup: Setup, **changes: Any) -> Lowest:
        """Of ``setup`` with these changes."""
        setup = dataclasses.replace(setup, **changes)
        if setup not in self._lowest:
            with self._compiled(setup) as training:
                lowest = self._lowest[setup] = Lowest.of(self._run(training, setup))
            verdict = "fits" if self.fits(lowest) else "does not fit"
            self.progress(f"{options_text(changes)}: {verdict}")
        return self._lowest[setup]

    def outcome(self, setup: Setup) -> Outcome:
        with self._compiled(setup) as training:
            self.progress("planning")
            run = self._run(training, setup)
            scale = setup.accumulate / training.batches
            if not (is_met := run.settle()):
                self._lowest[setup] = Lowest.of(run)
            planned = Cost(run.peak.nbytes, run.seconds(scale))
            table = report.table(run.status(), self._choice.name)
            slowdown = run.controller.work.slowdown
            if setup not in self._lowest:
                self._lowest[setup] = Lowest.of(run)
            self.progress("comparing")
            run.bring_back()
            rivals = dict(_rivals(training, scale))
        lowest = self._lowest[setup]
        fits = is_met and self.fits(lowest)
        return Outcome(fits, lowest, planned, slowdown, table, rivals)

    def under(self, setup: Setup, limit_bytes: int) -> Cost | None:
        """The step as another limit would have it, unless that refuses it."""
        with self._compiled(setup) as training:
            run = DryRun(training, limit_bytes, setup.host or 0)
            scale = setup.accumulate / training.batches
            return Cost(run.peak.nbytes, run.seconds(scale)) if run.settle() else None


def _rivals(training: FakeTraining, scale: float) -> Iterator[tuple[str, Cost | None]]:
    """None for one that the model has no layers or no head for."""
    can_slice = training.can_checkpoint and training.has_head
    for (name, arm), applies in zip(
        _RIVALS.items(), (True, training.can_checkpoint, can_slice)
    ):
        cost = None
        if applies:
            training.run_eagerly(arm)
            # Only the expert's stand-in for the logits is known to refuse some models.
            refusals = (TypeError, AttributeError) if arm.sliced_loss else ()
            with contextlib.suppress(NeedsValues, *refusals):
                peak, seconds = eager_step(training)
                cost = Cost(peak.nbytes, scale * seconds)
        yield name, cost
