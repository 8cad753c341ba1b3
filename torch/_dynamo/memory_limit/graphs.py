"""What a limit knows of a graph. All is data, and is stored for the next process."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TYPE_CHECKING

from torch._functorch._activation_checkpointing.plan import PhaseBytes, PlanSpec
from .growth import Growth


if TYPE_CHECKING:
    from .allocate import Padding
    from .offload_plan import Offload
    from .rerun import RerunInputs
    from .trace import StageId


# The values of a graph's dynamic sizes.
Sizes = tuple[int, ...]

# Each new bound on the sizes waits for this many times as many larger calls.
_PATIENCE = 4


def within(sizes: Sizes, bound: Sizes) -> bool:
    return all(size <= most for size, most in zip(sizes, bound))


def volume(sizes: Sizes) -> int:
    return math.prod(max(size, 1) for size in sizes)


@dataclass
class Frontier:
    """The plans of one joint graph that have been found, at given sizes."""

    default: PlanSpec
    lean: PlanSpec | None = None
    # The limits that were asked for, each with the fastest plan within them.
    answers: list[tuple[PhaseBytes, PlanSpec | None]] = field(default_factory=list)

    def plans(self) -> tuple[PlanSpec, ...]:
        found = self.default, self.lean, *(plan for _, plan in self.answers)
        return tuple(filter(None, found))


class OwnInputs(NamedTuple):
    # The bytes at each position, at this volume.
    nbytes: dict[int, int]
    volume: int

    def sizes_at(self, wanted: int) -> tuple[int, ...]:
        return tuple(n * wanted // self.volume for n in self.nbytes.values())

    def then(self, later: OwnInputs) -> OwnInputs:
        """Those of both, at the larger volume."""
        nbytes, most = max(later, self, key=lambda inputs: inputs.volume)
        both = self.nbytes.keys() & later.nbytes.keys()
        return OwnInputs({i: n for i, n in nbytes.items() if i in both}, most)


@dataclass(eq=False)
class Stage:
    """The part of a graph that is one autograd node, and that the backend partitioned."""

    id: StageId
    # Stages with the same ``Problem.graph_key`` share their frontiers.
    graph_key: str
    forward_flops: int
    # Of forward and of backward, if nothing is recomputed.
    seconds: tuple[float, float]
    # Its outputs and their gradients, which its plans leave to the caller.
    callers_bytes: int
    rerun: RerunInputs | None
    padding: Padding
    growth: Growth = Growth()
    # By a version's token, the arguments that its backward computes from again.
    rereads: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # Whether another stage reads its outputs, and so is likely to keep them.
    feeds_a_stage: bool = False
    # The most that was alive beside it while it ran, beyond what lasts.
    transient_bytes: int | None = None
    # The arguments that nothing holds but its call, once a step has shown them.
    own_inputs: OwnInputs | None = None
    # Whether the user's hooks take what it saves.
    is_hooked: bool = False

    def can_rerun(self, version: Version, is_hooked: bool) -> bool:
        """Whether a call could drop what it saves, and would gain by that."""
        plan = version.plans[self.id.number]
        return bool(self.rerun) and not (is_hooked or plan.is_lowest)

    def scale(self, version: Version, sizes: Sizes) -> float:
        """The most by which its bytes at ``sizes`` exceed those that were predicted."""
        return max(self.growth.factor(version.sizes, sizes), 1)

    def needs(self, version: Version, sizes: Sizes) -> PhaseBytes:
        padded = self.padding.added_to(version.plans[self.id.number].phase_bytes)
        scale = self.scale(version, sizes)
        return padded._make(int(scale * nbytes) for nbytes in padded)


class Version(NamedTuple):
    """A plan for each stage, by its number."""

    # Names the code, in guards and in AOTAutograd's cache.
    token: str
    # Those up to which the plans' figures hold.
    sizes: Sizes
    plans: dict[int, PlanSpec]

    @property
    def is_lean(self) -> bool:
        return all(plan.is_lowest for plan in self.plans.values())

    @property
    def is_default(self) -> bool:
        return all(plan.is_default for plan in self.plans.values())


class Faster(NamedTuple):
    """The version for a graph's later calls, in the room that its planned one leaves."""

    version: Version
    # So many calls that wait for backward have the planned version.
    after_calls: int

    @property
    def identity(self) -> tuple[str, int]:
        return self.version.token, self.after_calls


class Eager(NamedTuple):
    """What is known of a layer that is not compiled."""

    reason: str
    must_rerun: bool
    # The volume of the largest call that was measured, and what it saved.
    volume: int = 0
    saved_bytes: int = 0


@dataclass(eq=False)
class Graph:
    key: str
    name: str
    # Those of its dynamic sizes, and the largest value that each has had.
    symbols: tuple[Any, ...]
    largest: Sizes
    cuts: tuple[int, ...]
    # A graph with few of the parameters is taken to be one of as many layers.
    layers: int
    # The gradients that the whole step is then expected to make.
    gradient_bytes: int
    has_checkpoints: bool
    # The bytes that cross from layer to layer, if it has several and is not cut there.
    layer_widths: tuple[int, ...] = ()
    # Whether it must stay on its first version.
    is_fixed: bool = False
    # Whether its caller has said how often it is called, and how large batches get.
    is_foreseen: bool = False
    # If set, it stands for a layer that runs eagerly, and its sizes are its input's.
    eager: Eager | None = None
    stages: dict[int, Stage] = field(default_factory=dict)
    # By each stage's number and by device, how many seeds Inductor's random ops take.
    seed_counts: dict[int, dict[Any, int]] = field(default_factory=dict)
    # All that were compiled or are to be, the first one first.
    versions: list[Version] = field(default_factory=list)
    planned: Version | None = None
    faster: Faster | None = None
    # What its stages send to the host under that, by number. The code is the same.
    offloads: dict[int, Offload] = field(default_factory=dict)
    # What was left to the allocator beside that. A restart need not learn it again.
    fragmentation_bytes: int = 0
    # In one step, and of those at once before their backward.
    most_calls: int = 0
    most_pending: int = 0
    # Beyond the planned sizes, and how often those have been raised.
    larger_calls: int = 0
    bounds: int = 0

    @property
    def lean(self) -> Version | None:
        return next((version for version in self.versions if version.is_lean), None)

    @property
    def current(self) -> Version:
        return self.planned or self.versions[0]

    @property
    def seconds(self) -> float:
        """Of all of a step's calls, if nothing is recomputed."""
        once = sum(sum(stage.seconds) for stage in self.stages.values())
        return max(self.most_calls, 1) * once

    @property
    def wants_bound(self) -> bool:
        patience = _PATIENCE ** max(self.bounds - 1, 0)
        return self.planned is None or self.larger_calls >= patience

    @property
    def bound(self) -> Sizes:
        """The sizes to plan for."""
        is_open = self.wants_bound and not self.is_fixed
        return self.largest if is_open else self.current.sizes

    def callers_bytes(self, host_bytes: int, calls: int = 1) -> int:
        """The outputs of so many calls, and their gradients, but for what the host takes."""
        sizes = [stage.callers_bytes for stage in self.stages.values()]
        # Half are gradients, which an output that is on the host does not have yet.
        if calls == 1:
            return max(sum(sizes) - 2 * host_bytes, *sizes)
        # In a row of calls, backward has those of one at a time.
        return max((calls + 1) * sum(sizes) // 2 - host_bytes, *sizes)

    def planned_after(self, pending_calls: int) -> Version | None:
        is_later = self.faster and pending_calls >= self.faster.after_calls
        return self.faster.version if self.faster and is_later else self.planned

    def calls_by_version(self) -> list[tuple[Version, int]]:
        """Those of a step, the earlier first."""
        calls = max(self.most_calls, 1)
        if not self.faster:
            return [(self.current, calls)]
        # Accumulation makes several rows of calls.
        rows = calls // max(self.most_pending, 1)
        later = rows * max(self.most_pending - self.faster.after_calls, 0)
        return [(self.current, calls - later), (self.faster.version, later)]

    def eager_frontier(self, sizes: Sizes) -> Frontier:
        """Beyond the measured sizes, what it saves may grow as attention's scores do."""
        eager: Any = self.eager
        stage, scale = self.stages[0], volume(sizes) / max(eager.volume, 1)
        nbytes = int(eager.saved_bytes * max(scale, 1) ** 2)
        keep = PlanSpec(
            phase_bytes=PhaseBytes(nbytes, nbytes, nbytes),
            saved_by_module=(("", nbytes),) if nbytes else (),
        )
        rerun = PlanSpec(
            saved=(),
            is_lowest=True,
            cost=stage.seconds[0],
            recomputed_flops=stage.forward_flops,
        )
        return Frontier(rerun if eager.must_rerun else keep, rerun)

    def adopt(self, version: Version, faster: Faster | None = None) -> None:
        if self.wants_bound:
            self.bounds, self.larger_calls = self.bounds + 1, 0
        self.planned, self.faster = version, faster
        for own in (version, faster.version) if faster else (version,):
            if all(own.token != other.token for other in self.versions):
                self.versions.append(own)

    def forget_plans(self) -> None:
        self.planned, self.faster, self.offloads = None, None, {}

    def at(self, sizes: Sizes) -> dict[Any, int]:
        return dict(zip(self.symbols, sizes))
