"""The moments of measured steps, as constraints on the plans that may be chosen."""

from __future__ import annotations

from typing import NamedTuple, TYPE_CHECKING


if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping

    from torch._functorch._activation_checkpointing.peak.frontier import Heights
    from torch.utils._memory_limit.graphs import Graph, Sizes, Stage


class Situation(NamedTuple):
    # Each stage with its number of calls whose backward is still to come.
    pending: frozenset[tuple[Stage, int]]
    running: Stage | None
    in_backward: bool


class Base(NamedTuple):
    fixed_bytes: int
    gradient_bytes: int
    # Taken to grow with the batch.
    eager_bytes: int


class Point(NamedTuple):
    """Its memory is ``base_bytes`` and the share of each of its stages."""

    base_bytes: int
    pending: Mapping[Stage, int]
    running: Stage | None
    in_backward: bool

    @property
    def stages(self) -> list[Stage]:
        return list(dict.fromkeys([*self.pending, *filter(None, [self.running])]))

    def share(self, stage: Stage, heights: Heights) -> int:
        own = heights.backward_bytes if self.in_backward else heights.forward_bytes
        calls = self.pending.get(stage, 0)
        return calls * heights.saved_bytes + (own if stage is self.running else 0)

    def total(self, heights: Mapping[Stage, Heights]) -> int:
        return self.base_bytes + sum(self.share(s, heights[s]) for s in self.stages)


class Points:
    def __init__(self) -> None:
        # By situation and the graph that was called last, then by that call's volume.
        self._bases: dict[tuple[Situation, Graph], dict[int, Base]] = {}
        self._held_gradient_bytes = 0

    def hold_gradients(self, nbytes: int) -> None:
        """A forward began with these gradients in place, so any forward may."""
        self._held_gradient_bytes = max(self._held_gradient_bytes, nbytes)

    def add(self, situation: Situation, base: Base, graph: Graph, sizes: Sizes) -> None:
        bases = self._bases.setdefault((situation, graph), {})
        old = bases.setdefault(volume := graph.volume(sizes), base)
        bases[volume] = max(old, base, key=sum)

    def graphs(self) -> set[Graph]:
        return {graph for _, graph in self._bases}

    def at(self, bounds: Mapping[Graph, Sizes]) -> Iterator[Point]:
        """The points as they would be if each graph were called at its bound."""
        for (situation, graph), bases in self._bases.items():
            wanted = graph.volume(bounds[graph])
            volume = max((v for v in bases if v <= wanted), default=min(bases))
            gradients = (base.gradient_bytes for base in bases.values())
            yield Point(
                max(base.fixed_bytes for base in bases.values())
                + max(self._held_gradient_bytes, *gradients)
                + bases[volume].eager_bytes * max(wanted, volume) // volume,
                dict(situation.pending),
                *situation[1:],
            )
