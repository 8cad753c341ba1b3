"""What a limit knows of a graph. All is data, and is stored for the next process."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TYPE_CHECKING

from torch._functorch._activation_checkpointing.plan import PhaseBytes
from .growth import Growth


if TYPE_CHECKING:
    from collections.abc import Mapping

    from torch._functorch._activation_checkpointing.plan import PlanSpec
    from ..trace.inputs import OwnInputs
    from ..trace.points import Sizes, StageId
    from .step_plan import GraphPlan, StepPlan


# Each new bound on the sizes waits for this many times as many larger calls.
_PATIENCE = 4

# A stage's number, and the ``code_key`` of its plan. A stage without a backward has none.
CodeKey = tuple[int, str | None]


def code_key(number: int, plan: PlanSpec | None) -> CodeKey:
    return number, plan.code_key if plan else None


class Padding(NamedTuple):
    """What is set aside for a stage's plans beyond their predictions."""

    # For the peaks of forward and backward.
    factor: float = 1
    # The most by which each phase was found above its prediction times that.
    excess: PhaseBytes = PhaseBytes(0, 0, 0)

    def added_to(self, predicted: PhaseBytes) -> PhaseBytes:
        triples = zip(predicted, (self.factor, 1, self.factor), self.excess)
        return PhaseBytes(*(int(n * factor) + excess for n, factor, excess in triples))

    def taken_from(self, limits: PhaseBytes) -> PhaseBytes:
        triples = zip(limits, (self.factor, 1, self.factor), self.excess)
        return PhaseBytes(
            *(int((n - excess) / factor) for n, factor, excess in triples)
        )

    def covering(self, predicted: PhaseBytes, found: PhaseBytes) -> Padding:
        triples = zip(self.excess, found, self.added_to(predicted))
        excess = (old + max(n - padded, 0) for old, n, padded in triples)
        return self._replace(excess=PhaseBytes(*excess))


class RerunInputs(NamedTuple):
    """Positions among a stage's arguments."""

    # Those that forward or the caller may overwrite.
    copied: tuple[int, ...]
    # The others that backward depends on. A write to one is an error.
    checked: tuple[int, ...]


class Code(NamedTuple):
    """What was found when a stage was first compiled for a plan."""

    # With these it is found again in AOTAutograd's cache.
    token: str
    sizes: Sizes
    # The arguments that its backward computes from again. None if they are not known.
    rereads: tuple[int, ...] | None


class Eager(NamedTuple):
    """What is known of a layer that is not compiled."""

    reason: str
    must_rerun: bool
    # The volume of the largest call that was measured, and what it saved.
    volume: int = 0
    saved_bytes: int = 0


@dataclass(frozen=True, eq=False)
class Stage:
    """A part of a graph that is one autograd node, and that the backend partitioned."""

    id: StageId
    # Stages with the same ``Problem.graph_key`` share their frontiers.
    graph_key: str
    forward_flops: int
    # Of forward and of backward, if nothing is recomputed.
    seconds: tuple[float, float]
    # Its outputs and their gradients, which its plans leave to the caller.
    callers_bytes: int = 0
    # None if it cannot run again.
    rerun: RerunInputs | None = None
    padding: Padding = Padding()
    growth: Growth = Growth()
    # How often one call of the graph runs it.
    repeats: int = 1

    # Steps show the rest. Whether another stage reads its outputs, and is likely to keep them.
    feeds_a_stage: bool = False
    # The most that was alive beside it while it ran, beyond what lasts.
    transient_bytes: int | None = None
    # The arguments that nothing holds but its call.
    own_inputs: OwnInputs | None = None
    # Whether the user's hooks take what it saves.
    is_hooked: bool = False
    # The most of its calls that have waited for backward at once.
    most_waiting: int = 0

    def can_rerun(self, plan: PlanSpec, is_hooked: bool) -> bool:
        """Whether a call could drop what it saves, and would gain by that."""
        return bool(self.rerun) and not (is_hooked or plan.is_lowest)

    def scale(self, planned: Sizes, sizes: Sizes) -> float:
        """The most by which its bytes at ``sizes`` exceed those that were predicted."""
        return max(self.growth.factor(planned, sizes), 1)

    def needs(self, plan: PlanSpec, scale: float = 1) -> PhaseBytes:
        padded = self.padding.added_to(plan.phase_bytes)
        return padded._make(int(scale * nbytes) for nbytes in padded)


@dataclass(frozen=True, eq=False)
class Graph:
    key: str
    name: str
    # Those of its dynamic sizes, and the largest value that each has had.
    symbols: tuple[Any, ...]
    largest: Sizes
    # What it was first compiled for, and its leanest plans if it has been for those.
    first: GraphPlan
    lean: GraphPlan | None = None
    # The position of the last op of each stage but the last.
    cuts: tuple[int, ...] = ()
    # The bytes that cross into each of its layers, and whether it is cut there.
    layer_widths: tuple[int, ...] = ()
    is_cut_at_layers: bool = False
    # Whether it goes from the batch to the loss.
    is_whole_step: bool = False
    # A graph with few of the parameters is taken to be one of as many layers.
    layers: int = 1
    # The gradients that the whole step is then expected to make.
    gradient_bytes: int = 0
    has_checkpoints: bool = False
    # Whether its caller has said how often it is called, and how large batches get.
    is_foreseen: bool = False
    # If set, it stands for a layer that runs eagerly, and its sizes are its input's.
    eager: Eager | None = None
    stages: Mapping[int, Stage] = field(default_factory=dict)
    codes: Mapping[CodeKey, Code] = field(default_factory=dict)
    # By each stage's number and by device, how many seeds Inductor's random ops take.
    seed_counts: Mapping[int, Mapping[Any, int]] = field(default_factory=dict)
    # In one step.
    most_calls: int = 0
    # Beyond the planned sizes, and how often those have been raised.
    larger_calls: int = 0
    bounds: int = 0

    def with_stage(self, stage: Stage, **changes: Any) -> Graph:
        stages = {**self.stages, stage.id.number: replace(stage, **changes)}
        return replace(self, stages=stages)

    def at(self, sizes: Sizes) -> dict[Any, int]:
        return dict(zip(self.symbols, sizes))

    def calls_of(self, stage: Stage) -> int:
        """In one step."""
        return max(self.most_calls, 1) * stage.repeats

    def under(self, plan: StepPlan) -> GraphPlan:
        return plan.graphs.get(self.key, self.first)

    def wants_bound(self, plan: StepPlan) -> bool:
        patience = _PATIENCE ** max(self.bounds - 1, 0)
        return self.key not in plan.graphs or self.larger_calls >= patience

    def bound(self, plan: StepPlan) -> Sizes:
        """The sizes to plan for next."""
        return self.largest if self.wants_bound(plan) else self.under(plan).sizes

    def callers_bytes(self, host_bytes: int, calls: int = 1) -> int:
        """The outputs of so many calls, and their gradients, but for what the host takes."""
        rows = [(calls * x.repeats, x.callers_bytes) for x in self.stages.values()]
        # Half are gradients. In a row of calls, backward has those of one at a time.
        nbytes = sum((count + 1) * own_bytes // 2 for count, own_bytes in rows)
        # An output that is on the host does not have its gradient yet.
        nbytes -= host_bytes * (1 if any(count > 1 for count, _ in rows) else 2)
        return max(nbytes, *(own_bytes for _, own_bytes in rows))
