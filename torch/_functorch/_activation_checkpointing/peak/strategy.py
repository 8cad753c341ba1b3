"""
The peak strategy, "peak_aware": the fastest plan within a predicted peak.

The search for what to save runs on the graph as it was traced, and on drafts of it
that run more and more in tiles. Of those that reach the goal, the cheapest wins.
"""

from __future__ import annotations

import functools
import time
from dataclasses import replace
from typing import TYPE_CHECKING

from torch._functorch._activation_checkpointing.graph.values import (
    backward_needs,
    EXPECTED_ABSENT,
    forward_ops,
)
from torch._functorch._activation_checkpointing.peak.liveness import (
    least_peak_bytes,
    predict_peak,
)
from torch._functorch._activation_checkpointing.peak.search import PeakPlanner
from torch._functorch._activation_checkpointing.plan import Plan
from torch._functorch._activation_checkpointing.tiles.layouts import Layouts


if TYPE_CHECKING:
    from torch import fx
    from torch._functorch._activation_checkpointing.plan import Problem, Target
    from torch._functorch._activation_checkpointing.tiles.blocks import Block
    from torch._functorch._activation_checkpointing.tiles.draft import Draft, Layout


# A draft must lower the lowest peak by more than this share to count.
_LEAST_GAIN = 0.02


class _Search:
    """The search on one graph: a draft, or with none the graph as it was traced."""

    def __init__(self, draft: Draft | None, problem: Problem) -> None:
        self.draft, self.problem = draft, problem
        self.least_bytes = least_peak_bytes(problem.buffers)

    @functools.cached_property
    def planner(self) -> PeakPlanner:
        problem = self.problem
        return PeakPlanner(problem.buffers, problem.estimate_runtime, problem.is_priced)

    @functools.cached_property
    def lowest_bytes(self) -> int:
        return self.planner.minimize_peak()

    def reaches(self, goal_bytes: int) -> bool:
        if self.least_bytes > goal_bytes:
            return False
        if "lowest_bytes" not in vars(self) and self.planner.reach(goal_bytes):
            return True
        return self.lowest_bytes <= goal_bytes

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


class _Ladder:
    def __init__(self, problem: Problem, tiling: bool) -> None:
        self.traced = _Search(None, problem)
        self.layouts = Layouts(problem, tiling)
        self.rungs = self.layouts.ladder()
        self._searches: dict[int, _Search] = {}

    def _rung(self, index: int) -> _Search:
        if index not in self._searches:
            self._searches[index] = self._search(self.rungs[index])
        return self._searches[index]

    def _search(self, layout: Layout) -> _Search:
        return _Search(*self.layouts.draft(layout))

    def lowest_bytes(self) -> int:
        """The last rung's, unless a graph without tiles or copies comes as low."""
        plain = [self._rung(0)] if self.layouts.differs_untiled() else []
        lowest = self._rung(len(self.rungs) - 1).lowest_bytes
        for search in (*plain, self.traced):
            near_bytes = lowest / (1 - _LEAST_GAIN)
            if search.least_bytes <= near_bytes and search.lowest_bytes <= near_bytes:
                lowest = search.lowest_bytes
        return lowest

    def cheapest(self, goal_bytes: int) -> _Search | None:
        best, best_price = None, float("inf")
        for index in range(-1, len(self.rungs)):
            if index >= 0 and self.layouts.least_price(self.rungs[index]) >= best_price:
                continue
            search = self._rung(index) if index >= 0 else self.traced
            if not search.reaches(goal_bytes):
                continue
            search.planner.fill(goal_bytes)
            if (price := self._price(search)) < best_price:
                best, best_price = search, price
            elif best is not self.traced:
                break
        return best and self._relaxed(best, goal_bytes)

    def _price(self, search: _Search) -> float:
        info = search.problem.node_info
        computed = backward_needs(info, search.kept()).computed
        ops = (op for node in computed for op in forward_ops(node, info))
        overhead = self.layouts.overhead(search.draft.layout) if search.draft else 0
        return overhead + sum(map(self.layouts.price, ops))

    def _relaxed(self, search: _Search, goal_bytes: int) -> _Search:
        """``search`` with fewer tiles wherever its plan has room to spare."""
        if (draft := search.draft) is None:
            return search
        slack: dict[Block, int] = {}
        for block, nodes in draft.nodes_in.items():
            if nodes and draft.layout.options[block.kind].overhead:
                room = goal_bytes - search.planner.model.peak_during(nodes)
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
            node_of = other.draft.node_of  # type: ignore[union-attr]
            if (
                other.planner.start_from(node_of[v] for v in kept if v in node_of)
                <= goal_bytes
            ):
                other.planner.fill(goal_bytes)
                return min(search, other, key=self._price)
        return search


def default_fits(problem: Problem, limit_bytes: int | None) -> bool:
    return (
        limit_bytes is None
        or predict_peak(problem.buffers, problem.default_saved).nbytes <= limit_bytes
    )


def _returns_more_than_needed(problem: Problem) -> bool:
    inputs = problem.joint_graph.find_nodes(op="placeholder")
    return any(node.meta.get(EXPECTED_ABSENT) for node in inputs)


class _Traced:
    """Stands in for the ladder where the graph must stay as it is."""

    def __init__(self, problem: Problem) -> None:
        self.search = _Search(None, problem)

    def lowest_bytes(self) -> int:
        return self.search.lowest_bytes

    def cheapest(self, goal_bytes: int) -> _Search | None:
        if not self.search.reaches(goal_bytes):
            return None
        self.search.planner.fill(goal_bytes)
        return self.search


def plan_for_peak(problem: Problem, target: Target, may_rewrite: bool = True) -> Plan:
    """
    The fastest plan found with a predicted peak of at most the limit, and at most the
    budget's share of the way from the lowest peak to the default plan's.
    """
    start = time.perf_counter()
    ways = (
        _Ladder(problem, target.tiling and problem.backend.runs_tiles)
        if may_rewrite and problem.can_be_rewritten
        else _Traced(problem)
    )
    goal_bytes = default_bytes = predict_peak(
        problem.buffers, problem.default_saved
    ).nbytes
    if target.budget < 1:
        lowest_bytes = min(ways.lowest_bytes(), default_bytes)
        goal_bytes = lowest_bytes + int(target.budget * (default_bytes - lowest_bytes))
    goal_bytes = min(goal_bytes, target.peak_limit_bytes or goal_bytes)

    if goal_bytes >= default_bytes:
        plan = Plan(
            problem.default_saved, problem.order_on_demand(problem.default_saved)
        )
    elif search := ways.cheapest(goal_bytes):
        plan = replace(search.plan(), is_lowest=target.budget == 0)
    elif (
        may_rewrite
        and not problem.outputs_dropped
        and _returns_more_than_needed(problem)
    ):
        problem = replace(problem, outputs_dropped=True)
        plan = plan_for_peak(problem, target)
        plan = replace(plan, draft=plan.draft or problem)
    else:
        lowest_bytes = min(ways.lowest_bytes(), default_bytes)
        raise RuntimeError(
            f"activation_memory_peak_limit is {goal_bytes} bytes, but the lowest "
            f"peak reachable for this graph is {lowest_bytes} bytes "
            f"({lowest_bytes / 2**20:.1f} MiB), parameter gradients included. "
            "Raise the limit or use smaller inputs"
            + ("." if target.tiling else ", or set activation_memory_tiling = True.")
        )
    return replace(plan, solve_seconds=time.perf_counter() - start)
