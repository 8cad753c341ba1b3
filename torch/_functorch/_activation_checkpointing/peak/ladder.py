"""
Runs the search for what to save on the graph as it was traced, and on drafts of it
that run more and more in tiles. Of those that reach a goal, the cheapest wins.
"""

from __future__ import annotations

import functools
from typing import Any, TYPE_CHECKING

from torch._functorch._activation_checkpointing.graph.values import (
    backward_needs,
    forward_ops,
)
from torch._functorch._activation_checkpointing.peak.liveness import least_peak_bytes
from torch._functorch._activation_checkpointing.peak.search import PeakPlanner
from torch._functorch._activation_checkpointing.plan import Plan
from torch._functorch._activation_checkpointing.tiles.fallback import dispensable
from torch._functorch._activation_checkpointing.tiles.layouts import Layouts


if TYPE_CHECKING:
    from torch import fx
    from torch._functorch._activation_checkpointing.plan import Problem
    from torch._functorch._activation_checkpointing.tiles.blocks import Block
    from torch._functorch._activation_checkpointing.tiles.draft import Draft, Layout


# A draft must lower the lowest peak by more than this share to count.
_LEAST_GAIN = 0.02


class Search:
    """The search on one graph: a draft, or with none the graph as it was traced."""

    def __init__(self, draft: Draft | None, problem: Problem) -> None:
        self.draft, self.problem = draft, problem
        self.least_bytes = least_peak_bytes(problem.buffers)

    def _new_planner(self) -> PeakPlanner:
        problem = self.problem
        return PeakPlanner(problem.buffers, problem.estimate_runtime, problem.is_priced)

    @functools.cached_property
    def planner(self) -> PeakPlanner:
        return self._new_planner()

    @functools.cached_property
    def lowest_bytes(self) -> int:
        return self.planner.minimize_peak()

    def aim_at(self, goal: Any) -> int:
        """The planner's limit for a goal, which here is a peak in bytes."""
        return goal

    def reaches(self, goal: Any) -> bool:
        if self.least_bytes > goal:
            return False
        if "lowest_bytes" not in vars(self) and self.planner.reach(goal):
            return True
        return self.lowest_bytes <= goal

    def kept(self) -> list[fx.Node]:
        return [self.planner.graph.buffers[i].node for i in self.planner.model.kept()]

    def plan(self) -> Plan:
        problem = self.problem
        saved = tuple(backward_needs(problem.node_info, self.kept()).saved)
        return Plan(
            saved,
            problem.order_on_demand(saved),
            draft=problem if self.draft else None,
            keeps_order=True,
            proved_optimal=False,
        )


class Ladder:
    def __init__(
        self,
        problem: Problem,
        tiling: bool,
        may_rewrite: bool = True,
        search_type: type[Search] = Search,
    ) -> None:
        self.traced = search_type(None, problem)
        self._search_type = search_type
        self._searches: dict[int, Search] = {}
        self._price_of = problem.price
        # A graph that must stay as it is has none.
        self.rungs: list[Layout] = []
        if may_rewrite and problem.can_be_rewritten:
            with dispensable():
                self.layouts = Layouts(problem, tiling and problem.backend.runs_tiles)
                self.rungs = self.layouts.ladder()
                self._price_of = self.layouts.price

    def rung(self, index: int) -> Search:
        if index not in self._searches:
            self._searches[index] = self._search(self.rungs[index])
        return self._searches[index]

    def _search(self, layout: Layout) -> Search:
        with dispensable():
            return self._search_type(*self.layouts.draft(layout))
        return self.traced

    def lowest_bytes(self) -> int:
        """The last rung's, unless a graph without tiles or copies comes as low."""
        if not self.rungs:
            return self.traced.lowest_bytes
        plain = [self.rung(0)] if self.layouts.differs_untiled() else []
        lowest = self.rung(len(self.rungs) - 1).lowest_bytes
        for search in (*plain, self.traced):
            near_bytes = lowest / (1 - _LEAST_GAIN)
            if search.least_bytes <= near_bytes and search.lowest_bytes <= near_bytes:
                lowest = search.lowest_bytes
        return lowest

    def cheapest(self, goal: Any) -> Search | None:
        best, best_price = None, float("inf")
        for index in range(-1, len(self.rungs)):
            if index >= 0 and self.layouts.least_price(self.rungs[index]) >= best_price:
                continue
            search = self.rung(index) if index >= 0 else self.traced
            if not search.reaches(goal):
                continue
            search.planner.fill(search.aim_at(goal))
            if (price := self.price(search)) < best_price:
                best, best_price = search, price
            elif best is not self.traced:
                break
        return best and self._relaxed(best, goal)

    def price(self, search: Search) -> float:
        info = search.problem.node_info
        computed = backward_needs(info, search.kept()).computed
        ops = (op for node in computed for op in forward_ops(node, info))
        overhead = self.layouts.overhead(search.draft.layout) if search.draft else 0
        return overhead + sum(map(self._price_of, ops))

    def _relaxed(self, search: Search, goal: Any) -> Search:
        """``search`` with fewer tiles wherever its plan has room to spare."""
        if (draft := search.draft) is None:
            return search
        slack: dict[Block, int] = {}
        for block, nodes in draft.nodes_in.items():
            if nodes and draft.layout.options[block.kind].overhead:
                room = search.aim_at(goal) - search.planner.model.peak_during(nodes)
                slack[block.kind] = min(room, slack.get(block.kind, room))
        stands_for = {node: value for value, node in draft.node_of.items()}
        kept = [stands_for[node] for node in search.kept() if node in stands_for]
        # Forward's loops may run in backward too, where there is less room.
        in_backward = {
            kind: room for kind, room in slack.items() if not kind.in_forward
        }
        for rooms in (slack, in_backward):
            layout = self.layouts.relaxed(draft.layout, rooms)
            if layout == draft.layout:
                break
            other = self._search(layout)
            if other.draft is None:
                break
            node_of = other.draft.node_of
            limit_bytes = other.aim_at(goal)
            start = (node_of[value] for value in kept if value in node_of)
            if other.planner.start_from(start) <= limit_bytes:
                other.planner.fill(limit_bytes)
                return min(search, other, key=self.price)
        return search
