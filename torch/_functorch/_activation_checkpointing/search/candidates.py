"""
Runs the search for what to save on the graph as it was traced, and on versions of it
that run more and more in tiles. Of those that reach a goal, the cheapest wins.
"""

from __future__ import annotations

import functools
from typing import Any, TYPE_CHECKING

from ..analysis.values import backward_needs, forward_ops
from ..memory.liveness import least_peak_bytes
from ..plan import PlanSpec
from ..problem import positions_of
from ..tiles.fallback import dispensable
from .saved_set import SavedSetSearch


if TYPE_CHECKING:
    from torch import fx
    from ..problem import Problem
    from ..tiles.blocks import Block
    from ..tiles.levels import TilingLevels
    from ..tiles.tiled_graph import TiledGraph, Tiling


# Tiles must lower the lowest peak by more than this share to count.
_LEAST_GAIN = 0.02


class Candidate:
    """One version of the graph, and the state of the search on it."""

    def __init__(self, tiled: TiledGraph | None, problem: Problem) -> None:
        self.tiled, self.problem = tiled, problem
        self.least_bytes = least_peak_bytes(problem.buffers)

    def _new_search(self) -> SavedSetSearch:
        problem = self.problem
        return SavedSetSearch(
            problem.buffers, problem.estimate_runtime, problem.is_estimated
        )

    @functools.cached_property
    def search(self) -> SavedSetSearch:
        return self._new_search()

    @functools.cached_property
    def lowest_bytes(self) -> int:
        return self.search.minimize_peak()

    def aim_at(self, goal: Any) -> int:
        """The search's limit for a goal, which here is a peak in bytes."""
        return goal

    def reaches(self, goal: Any) -> bool:
        if self.least_bytes > goal:
            return False
        if "lowest_bytes" not in vars(self) and self.search.reach(goal):
            return True
        return self.lowest_bytes <= goal

    def kept(self) -> list[fx.Node]:
        return [self.search.graph.buffers[i].node for i in self.search.model.kept()]


class Candidates:
    """Without ``levels``, the traced graph is the only one."""

    def __init__(
        self,
        problem: Problem,
        levels: TilingLevels | None,
        candidate_type: type[Candidate] = Candidate,
    ) -> None:
        self.traced = candidate_type(None, problem)
        self._levels: Any = levels
        self._candidate_type = candidate_type
        self._built: dict[int, Candidate] = {}
        self.tilings: list[Tiling] = levels.tilings if levels else []
        self._cost_of = levels.tiler.cost if levels else problem.cost

    def at_level(self, index: int) -> Candidate:
        """Level -1 is the traced graph."""
        if index < 0:
            return self.traced
        if index not in self._built:
            self._built[index] = self._build(self.tilings[index])
        return self._built[index]

    def least_cost(self, index: int) -> float:
        """What a level costs even if everything that can be saved is."""
        return self._levels.least_cost(self.tilings[index]) if index >= 0 else 0

    def _build(self, tiling: Tiling) -> Candidate:
        with dispensable():
            tiling = self._levels.traceable(tiling)
            return self._candidate_type(*self._levels.tiler.build(tiling))
        return self.traced

    def lowest_bytes(self) -> int:
        """The last level's, unless a graph without tiles or copies comes as low."""
        if not self.tilings:
            return self.traced.lowest_bytes
        plain = [self.at_level(0)] if self._levels.starts_untiled() else []
        lowest = self.at_level(len(self.tilings) - 1).lowest_bytes
        for other in (*plain, self.traced):
            near_bytes = lowest / (1 - _LEAST_GAIN)
            if other.least_bytes <= near_bytes and other.lowest_bytes <= near_bytes:
                lowest = other.lowest_bytes
        return lowest

    def cheapest(self, goal: Any) -> Candidate | None:
        best, best_cost = None, float("inf")
        for index in range(-1, len(self.tilings)):
            if self.least_cost(index) >= best_cost:
                continue
            candidate = self.at_level(index)
            if not candidate.reaches(goal):
                continue
            candidate.search.spend(candidate.aim_at(goal))
            if (cost := self.cost(candidate)) < best_cost:
                best, best_cost = candidate, cost
            elif best is not self.traced:
                break
        return best and self._relaxed(best, goal)

    def cost(self, candidate: Candidate) -> float:
        """The seconds that its present plan adds to a call."""
        info, tiled = candidate.problem.node_info, candidate.tiled
        computed = backward_needs(info, candidate.kept()).computed
        ops = (op for node in computed for op in forward_ops(node, info))
        overhead = self._levels.overhead(tiled.tiling) if tiled else 0
        return overhead + sum(map(self._cost_of, ops))

    def spec(self, candidate: Candidate) -> PlanSpec:
        """Its present plan."""
        traced, own, tiled = self.traced.problem, candidate.problem, candidate.tiled
        saved = backward_needs(own.node_info, candidate.kept()).saved
        return PlanSpec(
            traced.graph_key,
            positions_of(own.joint_graph, saved),
            self._levels.tiler.to_spec(tiled.tiling) if tiled else None,
            keeps_order=True,
            sizes=traced.sizes(),
            outputs_dropped=traced.outputs_dropped,
            proved_optimal=False,
        )

    def _relaxed(self, candidate: Candidate, goal: Any) -> Candidate:
        """``candidate`` with fewer tiles wherever its plan has headroom."""
        if (tiled := candidate.tiled) is None:
            return candidate
        headroom: dict[Block, int] = {}
        for block, nodes in tiled.nodes_in.items():
            if nodes and tiled.tiling.options[first := block.representative].overhead:
                left = candidate.aim_at(goal) - candidate.search.model.peak_during(
                    nodes
                )
                headroom[first] = min(left, headroom.get(first, left))
        stands_for = {node: value for value, node in tiled.node_of.items()}
        kept = [stands_for[node] for node in candidate.kept() if node in stands_for]
        # Forward's loops may run in backward too, where there is less headroom.
        in_backward = {b: left for b, left in headroom.items() if not b.in_forward}
        for spare in (headroom, in_backward):
            tiling = self._levels.relaxed(tiled.tiling, spare)
            if tiling == tiled.tiling:
                break
            other = self._build(tiling)
            if other.tiled is None:
                break
            node_of = other.tiled.node_of
            limit_bytes = other.aim_at(goal)
            start = (node_of[value] for value in kept if value in node_of)
            if other.search.start_from(start) <= limit_bytes:
                other.search.spend(limit_bytes)
                return min(candidate, other, key=self.cost)
        return candidate
