"""Released import path. See ``peak/search.py``."""

from dataclasses import replace

from torch import fx
from torch._functorch._activation_checkpointing.graph.rewrites import (
    expose_random_masks,
)
from torch._functorch._activation_checkpointing.peak.search import PeakPlanner
from torch._functorch._activation_checkpointing.peak.strategy import (
    default_fits,
    plan_for_peak,
)
from torch._functorch._activation_checkpointing.plan import Target
from torch._functorch._released.saved_bytes_budget import MemoryBudget


__all__ = ["choose_peak_aware_saved_values", "PeakPlanner"]


def choose_peak_aware_saved_values(
    budget: MemoryBudget, default_plan: list[fx.Node], limit_bytes: int | None
) -> list[fx.Node]:
    problem = replace(budget.problem, default_saved=tuple(default_plan))
    if budget.share == 1 and default_fits(problem, limit_bytes):
        return default_plan
    expose_random_masks(problem.joint_graph, problem.node_info)
    plan = plan_for_peak(
        replace(problem),
        Target("peak_aware", budget.share, limit_bytes),
        may_rewrite=False,
    )
    if plan.keeps_order:
        problem.backend.keep_order(problem.joint_graph)
    return list(plan.saved)
