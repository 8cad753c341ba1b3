"""Released import path. See ``report.py``."""

from dataclasses import replace

from torch import fx
from torch._functorch import config
from torch._functorch._activation_checkpointing.plan import Plan, Target
from torch._functorch._activation_checkpointing.report import log, plan_log, report
from torch._functorch._activation_checkpointing.summary import PlanSummary
from torch._functorch._released.saved_bytes_budget import MemoryBudget


__all__ = ["log", "plan_log", "PlanSummary", "report_plan"]


def report_plan(budget: MemoryBudget, saved: list[fx.Node]) -> None:
    problem = replace(budget.problem)
    target = Target(config.activation_memory_budget_solver, budget.share)
    by_knapsack = budget.share < 1 and target.solver != "peak_aware"
    plan = Plan(
        tuple(saved),
        problem.order_on_demand(saved),
        budget_bytes=budget.limit_bytes(budget.share) if by_knapsack else None,
    )
    report(problem, target, plan)
