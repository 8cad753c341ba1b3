"""The saved-bytes strategy: keep what spares the most runtime, within the budget."""

from __future__ import annotations

import time
from typing import Any, TYPE_CHECKING

from ..knapsack import ProvedOptimal
from ..settings import check_item_indices
from .accounting import SavedBytesBudget


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx
    from ..plan import PlanSpec
    from ..problem import Problem
    from ..settings import Target


class KnapsackSearch:
    """
    What the partitioner's series of min-cuts consults: the budget, and its solver.

    That returns the first cut that fits. If none does, it asks ``solve`` which
    of the costly ops that it banned may be recomputed after all, and cuts again.
    """

    def __init__(self, problem: Problem, solver: Callable[..., Any]) -> None:
        self.problem = problem
        self.budget = SavedBytesBudget(problem)
        self._solver = solver
        # Of the latest call to solve.
        self.proved_optimal: bool | None = None
        self.solve_seconds: float | None = None

    def solve(
        self,
        items: list[fx.Node],
        memory: list[float],
        runtimes: list[float],
        share: float,
    ) -> tuple[float, list[int], list[int]]:
        """Ask the solver. Its sizes are fractions of the default plan's bytes."""
        unit_bytes = self.budget.default_bytes
        max_memory = self.budget.capacity_bytes(share) / unit_bytes
        graph, node_info = self.problem.joint_graph, self.problem.node_info
        start = time.perf_counter()
        answer = self._solver(
            graph, memory, runtimes, max_memory, node_info, items, unit_bytes
        )
        self.solve_seconds = time.perf_counter() - start
        self.proved_optimal = isinstance(answer, ProvedOptimal)
        runtime, saved, recomputed = answer
        return (
            runtime,
            check_item_indices(saved, len(items), "saved"),
            check_item_indices(recomputed, len(items), "recomputed"),
        )


def plan_for_saved_bytes(
    problem: Problem,
    target: Target,
    min_cut: Callable[..., list[fx.Node]],
    solver: Callable[..., Any],
) -> PlanSpec:
    """A safe plan that keeps no more than the budget's share of the default's bytes."""
    search = KnapsackSearch(problem, solver)
    cut = min_cut(problem.joint_graph, problem.node_info, target.budget, search)
    saved = search.budget.enforce(cut, target.budget)
    return problem.spec_saving(
        saved,
        budget_bytes=search.budget.limit_bytes(target.budget),
        proved_optimal=search.proved_optimal,
        solve_seconds=search.solve_seconds,
    )
