"""The peak strategy, "peak_aware": recompute least, within a predicted peak."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from torch._functorch._activation_checkpointing.graph.values import backward_needs
from torch._functorch._activation_checkpointing.peak.liveness import predict_peak
from torch._functorch._activation_checkpointing.peak.search import PeakPlanner
from torch._functorch._activation_checkpointing.plan import Plan


if TYPE_CHECKING:
    from torch._functorch._activation_checkpointing.plan import Problem, Target


def default_fits(problem: Problem, limit_bytes: int | None) -> bool:
    return (
        limit_bytes is None
        or predict_peak(problem.buffers, problem.default_saved).nbytes <= limit_bytes
    )


def plan_for_peak(problem: Problem, target: Target) -> Plan:
    """
    The plan that recomputes least with a predicted peak of at most the limit, and at
    most the budget's share of the way from the lowest peak to the default plan's.
    """
    start = time.perf_counter()
    graph, saved = problem.buffers, problem.default_saved
    default_bytes = predict_peak(graph, saved).nbytes
    planner = PeakPlanner(graph, problem.estimate_runtime, problem.is_priced)
    lowest_bytes = min(planner.minimize_peak(), default_bytes)
    goal_bytes = lowest_bytes + int(target.budget * (default_bytes - lowest_bytes))
    if (limit_bytes := target.peak_limit_bytes) is not None:
        if limit_bytes < lowest_bytes:
            raise RuntimeError(
                f"activation_memory_peak_limit is {limit_bytes} bytes, but the lowest "
                f"peak reachable for this graph is {lowest_bytes} bytes "
                f"({lowest_bytes / 2**20:.1f} MiB), parameter gradients included. "
                "Raise the limit or use smaller inputs."
            )
        goal_bytes = min(goal_bytes, limit_bytes)

    departs_from_default = goal_bytes < default_bytes
    if departs_from_default:
        planner.fill(goal_bytes)
        kept = [graph.buffers[index].node for index in planner.model.kept()]
        saved = tuple(backward_needs(problem.node_info, kept).saved)
    return Plan(
        saved,
        problem.order_on_demand(saved),
        keeps_order=departs_from_default,
        proved_optimal=False if departs_from_default else None,
        solve_seconds=time.perf_counter() - start,
    )
