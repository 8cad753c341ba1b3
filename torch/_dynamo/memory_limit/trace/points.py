"""What training steps did, as constraints on the plans that may be chosen. All is data."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TYPE_CHECKING


if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from torch._functorch._activation_checkpointing.plan import PhaseBytes


# The values of a graph's dynamic sizes.
Sizes = tuple[int, ...]


def within(sizes: Sizes, bound: Sizes) -> bool:
    return all(size <= most for size, most in zip(sizes, bound))


def volume(sizes: Sizes) -> int:
    return math.prod(max(size, 1) for size in sizes)


class StageId(NamedTuple):
    graph: str
    # Equal stages of a graph are one, and have the position of the first.
    number: int


class Point(NamedTuple):
    """A part of a step, as far as plans bear on its memory."""

    # Each stage with its number of calls whose backward is still to come.
    pending: tuple[tuple[StageId, int], ...]
    running: StageId | None
    in_backward: bool
    # The graph that was called last, whose sizes stand for the batch's.
    graph: str
    # The stage of the newest pending call.
    latest: StageId | None = None

    @property
    def stages(self) -> list[StageId]:
        running = [self.running] if self.running else []
        return list(dict.fromkeys([*dict(self.pending), *running]))

    def calls(self, stage: StageId) -> int:
        return dict(self.pending).get(stage, 0)

    def older_calls(self, stage: StageId) -> int:
        """Those whose tensors may be on the host. The newest call's are in flight."""
        return max(self.calls(stage) - (stage == self.latest), 0)

    def share(self, stage: StageId, plan: PhaseBytes) -> int:
        own = plan.backward_bytes if self.in_backward else plan.forward_bytes
        return self.calls(stage) * plan.saved_bytes + own * (stage == self.running)


class BaseBytes(NamedTuple):
    """What is alive at a point under any plans, beside what lasts from step to step."""

    other_bytes: int
    # With those that are on the host.
    gradient_bytes: int
    # Taken to grow with the batch.
    eager_bytes: int


class Constraint(NamedTuple):
    point: Point
    base_bytes: int


class Away(NamedTuple):
    """What the device is spared by state that lives on the host."""

    lasting_bytes: int = 0
    # The gradients that backward makes first, and the most of them that is under way.
    gradient_bytes: int = 0
    traveling_bytes: int = 0

    def gradients_left(self, nbytes: int) -> int:
        return min(nbytes, max(nbytes - self.gradient_bytes, 0) + self.traveling_bytes)


@dataclass(frozen=True)
class Trace:
    # By point, and then by the product of its graph's dynamic sizes.
    points: Mapping[Point, Mapping[int, BaseBytes]] = field(default_factory=dict)
    # Weights, optimizer state and whatever else a step finds alive, but for gradients.
    lasting_bytes: int = 0
    # A forward began with these gradients in place, so any forward may.
    held_gradient_bytes: int = 0
    # What the allocator is expected to hold and be unable to use.
    fragmentation_bytes: int = 0
    # The part of it that plans which ran have been seen to need.
    shown_bytes: int = 0
    # Whether the rest is taken on the word of a step that ran before any plan was chosen.
    is_guessed: bool = False
    # By how much a step exceeded its prediction, where no one plan was wrong.
    shortfall_bytes: int = 0
    # The most beside what lasts and gradients while no graph has a part, as in the update.
    outside_bytes: int = 0
    away: Away = Away()

    def placed(self, away: Away) -> Trace:
        nbytes = self.lasting_bytes + self.away.lasting_bytes - away.lasting_bytes
        return replace(self, lasting_bytes=nbytes, away=away)

    def outside_graphs_bytes(self, gradient_bytes: int) -> int:
        gradient_bytes = self.away.gradients_left(gradient_bytes)
        return self.lasting_bytes + gradient_bytes + self.outside_bytes

    def then(self, later: Trace) -> Trace:
        """Both, with what lasts as ``later`` found it."""
        points = {point: dict(bases) for point, bases in self.points.items()}
        for point, bases in later.points.items():
            known = points.setdefault(point, {})
            for size, base in bases.items():
                known[size] = max(known.get(size, base), base, key=lambda b: sum(b[1:]))
            # What an earlier step added may since have become a part of what lasts.
            other_bytes = max(base.other_bytes for base in bases.values())
            known.update(
                {v: b._replace(other_bytes=other_bytes) for v, b in known.items()}
            )
        return replace(
            self,
            points=points,
            lasting_bytes=later.lasting_bytes,
            outside_bytes=later.outside_bytes,
            away=later.away,
            held_gradient_bytes=max(
                self.held_gradient_bytes, later.held_gradient_bytes
            ),
        )

    def beside(self, graph: str, pending: Iterable[tuple[StageId, int]]) -> Trace:
        """Also as if ``graph`` had run while those calls waited for their backward."""
        points = dict(self.points)
        for point, bases in self.points.items():
            if point.graph == graph:
                calls = Counter(dict(point.pending)) | Counter(dict(pending))
                points.setdefault(
                    point._replace(pending=tuple(sorted(calls.items()))), bases
                )
        return replace(self, points=points)

    def older_calls(self) -> dict[StageId, int]:
        """The most at any point, for the stages that have any. The first to run is first."""
        calls: Counter[StageId] = Counter()
        for point in sorted(self.points, key=lambda p: sum(dict(p.pending).values())):
            calls |= Counter({s: point.older_calls(s) for s, _ in point.pending})
        return dict(calls)

    def constraints(self, volumes: Mapping[str, int]) -> list[Constraint]:
        """The points as they would be if each graph were called at that volume."""
        found = []
        for point, bases in self.points.items():
            wanted = volumes[point.graph]
            traced = max((v for v in bases if v <= wanted), default=min(bases))
            gradients = (base.gradient_bytes for base in bases.values())
            base_bytes = (
                self.lasting_bytes
                + max(base.other_bytes for base in bases.values())
                + self.away.gradients_left(max(self.held_gradient_bytes, *gradients))
                + bases[traced].eager_bytes * max(wanted, traced) // traced
            )
            found.append(Constraint(point, base_bytes))
        return found
