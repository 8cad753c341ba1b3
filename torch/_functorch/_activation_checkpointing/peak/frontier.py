"""
The plans of one graph that trade time for memory, where other graphs share the memory.

One peak is then too little to know. What forward leaves for backward is alive while
the other graphs run, and the graph's own forward and backward each meet different
company. So a plan has three heights, and can be asked for under a limit on each.
"""

from __future__ import annotations

import functools
from typing import NamedTuple, TYPE_CHECKING

from torch._functorch._activation_checkpointing.peak.ladder import Ladder, Search
from torch._functorch._activation_checkpointing.peak.liveness import LivenessModel
from torch._functorch._activation_checkpointing.plan import Plan


if TYPE_CHECKING:
    from collections.abc import Iterator

    from torch._functorch._activation_checkpointing.graph.buffers import BufferGraph
    from torch._functorch._activation_checkpointing.plan import Problem


class Heights(NamedTuple):
    """
    Bytes that one call of a graph holds. Its inputs and the gradients of its outputs
    are the caller's, and so are the outputs once forward has returned, unless the
    Problem has ``outputs_dropped``.
    """

    forward_bytes: int
    saved_bytes: int
    # The saved bytes are part of it.
    backward_bytes: int

    def within(self, room: Heights) -> bool:
        return all(height <= limit for height, limit in zip(self, room))


class Choice(NamedTuple):
    heights: Heights
    # The time that the plan adds to one call, in FLOPs.
    price: float
    plan: Plan


def _callers_bytes(graph: BufferGraph) -> Heights:
    """What the liveness model counts in each phase, and ``Heights`` leaves out."""
    outputs = tangents = 0
    for buffer in graph.buffers:
        if buffer.held_from_forward and not graph.outputs_dropped:
            outputs += buffer.nbytes
        elif buffer.held_from_backward and buffer.node.op == "placeholder":
            tangents += buffer.nbytes
    return Heights(0, outputs, outputs + tangents)


def _heights(model: LivenessModel) -> Heights:
    pairs = zip(model.phase_bytes(), _callers_bytes(model.graph))
    return Heights(*(max(total - callers, 0) for total, callers in pairs))


class _SearchInRoom(Search):
    """Its goal is ``Heights``. An answer does not depend on earlier questions."""

    def _limits(self, goal: Heights) -> list[int]:
        return [a + b for a, b in zip(goal, _callers_bytes(self.problem.buffers))]

    def aim_at(self, goal: Heights) -> int:
        limits = self._limits(goal)
        self.planner.model.reserve(*(max(limits) - limit for limit in limits))
        return max(limits)

    @functools.cached_property
    def _lowest_start(self) -> list[int]:
        fresh = self._new_planner()
        fresh.minimize_peak()
        return fresh.model.kept()

    def starts(self, search: bool = True) -> Iterator[Heights]:
        """Put the planner at each of the plans that it may fill from."""
        model = self.planner.model
        for saved in self.planner.sparse_starts():
            model.set_saved(saved)
            if not model.violations:
                yield _heights(model)
        if search:
            nodes = (model.graph.buffers[index].node for index in self._lowest_start)
            self.planner.start_from(nodes)
            yield _heights(model)

    def reaches(self, goal: Heights) -> bool:
        return self.least_bytes <= max(self._limits(goal)) and any(
            heights.within(goal) for heights in self.starts()
        )


class Frontier:
    def __init__(self, problem: Problem, tiling: bool) -> None:
        self._problem, self._tiling = problem, tiling
        self.within = functools.cache(self._within)

    @functools.cached_property
    def _ladder(self) -> Ladder:
        return Ladder(self._problem, self._tiling, search_type=_SearchInRoom)

    @functools.cached_property
    def default(self) -> Choice:
        """The plan of budget 1."""
        graph, saved = self._problem.default_buffers, self._problem.default_saved
        model = LivenessModel(graph, [0] * len(graph.ops), graph.buffers_of(saved))
        plan = Plan(saved, self._problem.order_on_demand(saved))
        return Choice(_heights(model), 0, plan)

    def leanest(self, calls: int) -> Choice:
        """The plan under which a row of so many calls has the lowest peak."""

        def total(heights: Heights) -> int:
            peak_bytes = max(heights.forward_bytes, heights.backward_bytes)
            return (calls - 1) * heights.saved_bytes + peak_bytes

        ladder, best = self._ladder, self.default
        last = [ladder.rung(len(ladder.rungs) - 1)] if ladder.rungs else []
        search: _SearchInRoom
        for search in (*last, ladder.traced):  # type: ignore[assignment]
            callers_bytes = max(_callers_bytes(search.problem.buffers))
            may_win = search.least_bytes - callers_bytes <= total(best.heights)
            for heights in search.starts(may_win):
                rank = total(heights), heights.saved_bytes, ladder.price(search)
                if rank < (total(best.heights), best.heights.saved_bytes, best.price):
                    best = self._choice(search)
        return best

    def _within(self, room: Heights) -> Choice | None:
        """The fastest plan found that keeps to ``room``."""
        if self.default.heights.within(room):
            return self.default
        search = self._ladder.cheapest(room)
        return self._choice(search) if search else None

    def _choice(self, search: Search) -> Choice:
        heights = _heights(search.planner.model)
        return Choice(heights, self._ladder.price(search), search.plan())
