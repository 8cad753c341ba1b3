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
from .anatomy import Anatomy
from .answer import Cost, options_text
from .cards import Choice
from .dry.run import DryRun, on_card, plain_step, Seconds
from .dry.tensors import NeedsValues
from .setup import EstimateError, Setup
from .sources import Source
from .speed import step_time, StepTime
from .training import fake_training, FakeTraining


# What a step may take beyond its prediction, as a share of all but its state.
_DOUBT = 0.03
_RIVALS = {
    "nothing": Arm(),
    "checkpointing": Arm(checkpoint=True),
    "expert": Arm(checkpoint=True, sliced_loss=True),
    "compiled_expert": Arm("inductor", checkpoint=True, sliced_loss=True),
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
    def batch_bytes(self) -> int:
        """The part that is neither that nor gradients."""
        uses = Use.GRADIENTS, Use.UPDATE, Use.FETCHED
        return (
            self.peak.nbytes
            - self.state_bytes
            - sum(self.peak.bytes_of[x] for x in uses)
        )

    @property
    def needed_bytes(self) -> int:
        return self.peak.nbytes + int(_DOUBT * (self.peak.nbytes - self.state_bytes))


class Outcome(NamedTuple):
    fits: bool
    lowest: Lowest
    peak_bytes: int
    seconds: Seconds
    time: StepTime
    # The shares that the plans add to the graphs' time: in all, and by waiting for the link.
    slowdown: float
    waiting: float
    # Those of a batch.
    forward_flops: int
    # What a batch saves, and what it would with no limit.
    saved_bytes: tuple[int, int]
    anatomy: Anatomy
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
        self.choice = choice

    @contextlib.contextmanager
    def _compiled(self, setup: Setup) -> Iterator[FakeTraining]:
        with (
            explained(self.source),
            on_card(self.choice.card),
            fake_training(self.source, setup) as training,
        ):
            training.compile()
            yield training

    def fits(self, lowest: Lowest) -> bool:
        return lowest.needed_bytes <= self.limit_bytes and not lowest.has_run_out

    def _run(self, training: FakeTraining, setup: Setup) -> DryRun:
        card_bytes = self.choice.obtainable_bytes
        return DryRun(training, self.limit_bytes, setup.host or 0, card_bytes)

    def _tell(self, changes: dict[str, Any], fits: bool) -> None:
        self.progress(f"{options_text(changes)}: {'fits' if fits else 'does not fit'}")

    def lowest(self, setup: Setup, **changes: Any) -> Lowest:
        """Of ``setup`` with these changes."""
        setup = dataclasses.replace(setup, **changes)
        with self._compiled(setup) as training:
            lowest = Lowest.of(self._run(training, setup))
        self._tell(changes, self.fits(lowest))
        return lowest

    def outcome(self, setup: Setup, **changes: Any) -> Outcome:
        """Likewise. Only a step without changes is compared with the rivals."""
        setup = dataclasses.replace(setup, **changes)
        with self._compiled(setup) as training:
            if not changes:
                self.progress("planning")
            run = self._run(training, setup)
            # A refusal has the lowest peak. Otherwise one more step will show it.
            refused = None if run.settle() else Lowest.of(run)
            work = run.controller.work
            planned = (
                run.peak.nbytes,
                run.seconds,
                self._time(run.seconds, setup, training),
                work.slowdown,
                work.waiting_seconds / work.seconds if work.seconds else 0,
                work.forward_flops // training.batches,
                run.saved_bytes,
                training.anatomy,
                report.table(run.status(), self.choice.name),
            )
            lowest = refused or Lowest.of(run)
            fits = not refused and self.fits(lowest)
            if changes:
                self._tell(changes, fits)
                return Outcome(fits, lowest, *planned, {})
            self.progress("comparing")
            run.bring_back()
            rivals = {
                x: self._rival(training, setup, arm) for x, arm in _RIVALS.items()
            }
        return Outcome(fits, lowest, *planned, rivals)

    def under(self, setup: Setup, limit_bytes: int) -> Cost | None:
        """The step as another limit would have it, unless that refuses it."""
        with self._compiled(setup) as training:
            if not (run := DryRun(training, limit_bytes, setup.host or 0)).settle():
                return None
            return Cost(run.peak.nbytes, self._time(run.seconds, setup, training).total)

    def _time(self, seconds: Seconds, setup: Setup, training: FakeTraining) -> StepTime:
        return step_time(seconds, setup, training.anatomy, self.choice)

    def _rival(self, training: FakeTraining, setup: Setup, arm: Arm) -> Cost | None:
        """None if the model lacks what it needs. Without a head, no loss is worth slicing."""
        if not training.has_head and arm.backend != "eager":
            arm = dataclasses.replace(arm, sliced_loss=False)
        if (
            arm.checkpoint > bool(training.layers)
            or arm.sliced_loss > training.has_head
        ):
            return None
        # The expert's stand-in for the logits refuses some models, and so does Dynamo.
        refusals = (
            (TypeError, AttributeError, TorchDynamoException) if arm.sliced_loss else ()
        )
        # Autocast keeps its copies of the weights until forward ends, and not until backward.
        repeated = () if setup.autocast else training.layers
        with contextlib.suppress(NeedsValues, *refusals), training.by_hand(arm):
            peak, seconds = plain_step(training, repeated)
            return Cost(peak.nbytes, self._time(seconds, setup, training).total)
        return None
