"""
The plans of one graph that trade time for memory, where other graphs share the memory.

One peak is then too little to know. What forward leaves for backward is alive while
the other graphs run, and the graph's own forward and backward each run beside different
ones. So a plan has bytes in three phases, and can be asked for under a limit on each.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING

from ..analysis.flops import recomputed_flops
from ..analysis.names import module_of
from ..analysis.values import storage_bytes
from ..memory.liveness import LivenessModel
from ..plan import PhaseBytes, PlanSpec
from ..tiles.explain import tiled_regions
from ..tiles.levels import TilingLevels
from .candidates import Candidate, Candidates


if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from torch import fx
    from ..memory.records import OpsAndBuffers
    from ..problem import Problem


def callers_bytes(graph: OpsAndBuffers) -> PhaseBytes:
    """What the liveness model counts in each phase, and ``PhaseBytes`` leaves out."""
    outputs = tangents = 0
    for buffer in graph.buffers:
        if buffer.held_from_forward and not graph.outputs_dropped:
            outputs += buffer.nbytes
        elif buffer.held_from_backward and buffer.node.op == "placeholder":
            tangents += buffer.nbytes
    return PhaseBytes(0, outputs, outputs + tangents)


def _phase_bytes(model: LivenessModel) -> PhaseBytes:
    pairs = zip(model.phase_bytes(), callers_bytes(model.graph))
    return PhaseBytes(*(max(total - callers, 0) for total, callers in pairs))


def _with_figures(
    spec: PlanSpec, problem: Problem, saved: Sequence[fx.Node], model: LivenessModel
) -> PlanSpec:
    by_module: Counter[str] = Counter()
    for node in problem.kept_storages(saved):
        by_module[module_of(node)] += storage_bytes(node)
    kept = (model.graph.buffers[index] for index in model.kept())
    return replace(
        spec,
        phase_bytes=_phase_bytes(model),
        saved_sizes=tuple(
            b.saved_copy.nbytes if b.saved_copy else b.nbytes
            for b in kept
            if b.nbytes and (b.saved_copy or not b.held_from_forward)
        ),
        recomputed_flops=recomputed_flops(problem.node_info, saved),
        tiled_regions=len(tiled_regions(problem)),
        saved_by_module=tuple((+by_module).items()),
    )


class _PhasedCandidate(Candidate):
    """Its goal is ``PhaseBytes``. An answer does not depend on earlier questions."""

    def _limits(self, goal: PhaseBytes) -> list[int]:
        return [a + b for a, b in zip(goal, callers_bytes(self.problem.buffers))]

    def aim_at(self, goal: PhaseBytes) -> int:
        limits = self._limits(goal)
        self.search.model.reserve(*(max(limits) - limit for limit in limits))
        return max(limits)

    @functools.cached_property
    def _lowest_start(self) -> list[int]:
        fresh = self._new_search()
        fresh.minimize_peak()
        return fresh.model.kept()

    def starts(self, minimize: bool = True) -> Iterator[PhaseBytes]:
        """Put the search at each of the plans that it may add buffers to."""
        model = self.search.model
        for saved in self.search.sparse_starts():
            model.set_saved(saved)
            if not model.violations:
                yield _phase_bytes(model)
        if minimize:
            nodes = (model.graph.buffers[index].node for index in self._lowest_start)
            self.search.start_from(nodes)
            yield _phase_bytes(model)

    def reaches(self, goal: PhaseBytes) -> bool:
        return self.least_bytes <= max(self._limits(goal)) and any(
            nbytes.within(goal) for nbytes in self.starts()
        )


class FrontierSearch:
    """Finds the plans of a frontier as they are asked for."""

    def __init__(self, problem: Problem, tiling: bool) -> None:
        self.problem, self._tiling = problem, tiling

    @functools.cached_property
    def _candidates(self) -> Candidates:
        levels = TilingLevels.of(self.problem, self._tiling)
        return Candidates(self.problem, levels, _PhasedCandidate)

    @functools.cached_property
    def default(self) -> PlanSpec:
        """The plan of budget 1."""
        graph, saved = self.problem.default_buffers, self.problem.default_saved
        model = LivenessModel(graph, graph.buffers_of(saved))
        return _with_figures(PlanSpec(), self.problem, saved, model)

    def leanest(self, calls: int) -> PlanSpec:
        """The plan under which a row of so many calls has the lowest peak."""

        def rank(nbytes: PhaseBytes, cost: float) -> tuple[int, int, float]:
            total_bytes = (calls - 1) * nbytes.saved_bytes + nbytes.peak_bytes
            return total_bytes, nbytes.saved_bytes, cost

        candidates, best = self._candidates, self.default
        last = len(candidates.tilings) - 1
        tiled = [candidates.at_level(last)] if candidates.tilings else []
        candidate: _PhasedCandidate
        for candidate in (*tiled, candidates.traced):  # type: ignore[assignment]
            least = candidate.least_bytes - max(
                callers_bytes(candidate.problem.buffers)
            )
            for nbytes in candidate.starts(least <= rank(best.phase_bytes, 0)[0]):
                cost = candidates.cost(candidate)
                if rank(nbytes, cost) < rank(best.phase_bytes, best.cost):
                    best = self._spec(candidate)
        return best

    def within(self, limits: PhaseBytes) -> PlanSpec | None:
        """The fastest plan found that keeps to ``limits``."""
        if self.default.phase_bytes.within(limits):
            return self.default
        best = self._candidates.cheapest(limits)
        return self._spec(best) if best else None

    def sweep(self, goals: Sequence[PhaseBytes]) -> list[PlanSpec]:
        """
        Plans for limits that let ever more be saved. Each version of the graph is searched
        once, and goes on from its last plan. Its tiles stay as many as they are.
        """
        candidates, default_bytes = self._candidates, self.default.phase_bytes
        found: dict[PhaseBytes, PlanSpec] = {}
        left = [goal for goal in dict.fromkeys(goals) if not default_bytes.within(goal)]

        def cost_at(goal: PhaseBytes) -> float:
            return found[goal].cost if goal in found else math.inf

        for index in range(-1, len(candidates.tilings)):
            least_cost = candidates.least_cost(index)
            if not (wanted := [goal for goal in left if least_cost < cost_at(goal)]):
                continue
            candidate, last = candidates.at_level(index), None
            for goal in wanted:
                if not ((last and last.within(goal)) or candidate.reaches(goal)):
                    last = None
                    continue
                candidate.search.spend(candidate.aim_at(goal))
                last = _phase_bytes(candidate.search.model)
                if candidates.cost(candidate) < cost_at(goal):
                    found[goal] = self._spec(candidate)
                elif found[goal].tiling:  # More tiles will not do better.
                    left.remove(goal)
        return list(dict.fromkeys(found.values()))

    def _spec(self, candidate: Candidate) -> PlanSpec:
        candidates = self._candidates
        spec = replace(candidates.spec(candidate), cost=candidates.cost(candidate))
        model = candidate.search.model
        return _with_figures(spec, candidate.problem, candidate.kept(), model)
