"""
Chooses what a joint graph saves for backward. ``partitioners.py`` calls only this.

    joint graph -> safe rewrites -> Problem -> search -> PlanSpec -> apply
                   safety/          problem.py  search/    plan.py     apply.py
                   prepare.py       analysis/   tiles/                 report.py
                                    memory/     transforms/

Imports run one way, and nothing here imports the partitioner or a backend: the
first hands in a ``Partitioner``, and the second attaches a ``BackendModel``.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TYPE_CHECKING

import torch
from torch._functorch import config
from .analysis.flops import count_flops, is_costly
from .analysis.values import is_body
from .apply import apply_plan, finish_graphs
from .compat import assuming_sizes
from .distributed import outside_tracing, Ranks, shared_plan
from .memory.workspace import WorkspaceProbe
from .peak_limit import get_peak_limit
from .plan import PlanSpec
from .prepare import make_problem, Partitioner, rewritten
from .problem import active_decider
from .profiler import profile_node
from .safety.collectives import pin_collectives
from .safety.recompute_rules import find_unrecomputable, is_collective
from .search.peak import default_fits, LimitOutOfReach, plan_for_peak
from .search.saved_bytes import KnapsackSearch, plan_for_saved_bytes
from .search.size_bounds import bound_sizes, sizes_to_plan_for
from .settings import check_budget_settings, note_settings_read, Target
from .transforms.tangents import mark_optional_tangents


if TYPE_CHECKING:
    from torch import fx
    from .analysis.values import NodeInfo
    from .problem import Problem


__all__ = [
    "choose_saved_values",
    "FinalValues",
    "finish_graphs",
    "KnapsackSearch",
    "Partitioner",
    # What the min-cut and the runtime estimators ask about single ops.
    "count_flops",
    "find_unrecomputable",
    "is_costly",
    "profile_node",
]


class FinalValues(list["fx.Node"]):
    """Values to save that the ranks have agreed on, and that nothing may change."""


def choose_saved_values(
    joint_graph: fx.Graph, node_info: NodeInfo, budget: float, partitioner: Partitioner
) -> FinalValues:
    note_settings_read()
    check_budget_settings(
        budget, partitioner.custom_solver_type, partitioner.custom_estimator_type
    )
    target = Target(
        config.activation_memory_budget_solver,
        budget,
        get_peak_limit(),
        config.activation_memory_tiling,
    )
    if target.solver == "peak_aware" and is_body(joint_graph):
        # A body runs many times. What it saves adds up, and its own peak matters little.
        with config.patch(
            activation_memory_budget_solver="dp_knapsack_sliding_hirschberg",
            activation_memory_peak_limit=None,
        ):
            return choose_saved_values(joint_graph, node_info, budget, partitioner)
    decider = None if is_body(joint_graph) else active_decider()
    if decider:
        target = Target("peak_aware", 1, tiling=target.tiling)

    plans_peak = target.solver == "peak_aware" and (
        budget < 1 or target.peak_limit_bytes or decider
    )
    # A bundled cache entry must hold backward as it will run.
    if plans_peak and not (
        config.bundled_autograd_cache or torch._dynamo.config.caching_precompile
    ):
        mark_optional_tangents(joint_graph, node_info)

    problem = make_problem(joint_graph, node_info, partitioner)
    if plans_peak or budget < 1:
        problem.backend.keep_layout(joint_graph)
    if decider:  # Each rank decides alone, and at a time of its own.
        if any(map(is_collective, joint_graph.nodes)):
            pin_collectives(node_info, problem.order_on_demand(problem.default_saved))
        return FinalValues(apply_plan(*decider(problem), target))

    def agree(graph: fx.Graph, saved: list[fx.Node]) -> list[fx.Node]:
        with outside_tracing():
            return partitioner.agree_across_ranks(graph, saved)

    syncs = config._sync_decision_cross_ranks
    if not plans_peak:
        problem, spec = _search(problem, target, partitioner)
        return FinalValues(apply_plan(problem, spec, target, agree if syncs else None))

    ranks = Ranks.compiling(joint_graph) if syncs else Ranks()
    alone = ranks.count == 1
    with ranks.failing_together():
        if target.peak_limit_bytes:
            problem, spec = _search_for_limit(problem, target, partitioner, alone)
        else:
            problem, spec = _search(problem, target, partitioner)
    with assuming_sizes(dict(spec.sizes)):
        shared = shared_plan(ranks, problem, spec) if syncs else None
    saved = apply_plan(problem, shared or spec, target, agree if shared else None)
    if target.peak_limit_bytes:
        bound_sizes(node_info, dict(spec.sizes), may_recompile=alone)
    return FinalValues(saved)


def _search(
    problem: Problem, target: Target, partitioner: Partitioner
) -> tuple[Problem, PlanSpec]:
    # Where the default plan will do, the graph is left as it is, unless another rank's
    # may be rewritten.
    limit_bytes = target.peak_limit_bytes
    may_differ = limit_bytes and config._sync_decision_cross_ranks
    if target.budget == 1 and not may_differ and default_fits(problem, limit_bytes):
        return problem, PlanSpec()
    problem = rewritten(problem)
    if target.solver == "peak_aware":
        return problem, plan_for_peak(problem, target)
    return problem, plan_for_saved_bytes(
        problem, target, partitioner.min_cut, partitioner.knapsack_solver
    )


def _search_for_limit(
    problem: Problem,
    target: Target,
    partitioner: Partitioner,
    alone: bool,
    probe_bytes: int = 0,
) -> tuple[Problem, PlanSpec]:
    """The plan's ``sizes`` are those up to which it keeps to the limit."""
    limit_bytes: Any = target.peak_limit_bytes
    probe_bytes = probe_bytes or limit_bytes
    problem = problem.probing(WorkspaceProbe(probe_bytes))
    refusal = LimitOutOfReach()
    for sizes in sizes_to_plan_for(problem, limit_bytes, with_headroom=alone):
        try:
            with assuming_sizes(sizes):
                planned, spec = _search(problem.afresh(), target, partitioner)
                return planned, replace(spec, sizes=planned.sizes())
        except LimitOutOfReach as error:
            refusal = error
    if refusal.lowest_bytes <= probe_bytes:
        raise refusal
    # The figure in the error must hold as a limit, under which probes may take more.
    return _search_for_limit(problem, target, partitioner, alone, refusal.lowest_bytes)
