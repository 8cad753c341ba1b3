"""
Chooses what a joint graph saves for backward. ``partitioners.py`` calls only this.

    joint graph -> safe rewrites -> Problem -> strategy -> Plan -> emit
                   graph/           plan.py    budget/       |     emit.py
                   prepare.py                  peak/         +-> observers
                                               tiles/
                                               ranks.py

Imports run one way, and nothing here imports the partitioner or a backend: the
first hands in a ``Partitioner``, and the second attaches a ``BackendModel``.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch._functorch import config
from torch._functorch._activation_checkpointing.budget.strategy import (
    KnapsackSearch,
    plan_for_saved_bytes,
)
from torch._functorch._activation_checkpointing.compat import assuming_sizes
from torch._functorch._activation_checkpointing.emit import emit, finish_graphs
from torch._functorch._activation_checkpointing.graph.decisions import unpin_decisions
from torch._functorch._activation_checkpointing.graph.flops import (
    count_flops,
    is_costly,
)
from torch._functorch._activation_checkpointing.graph.recompute_rules import (
    find_unrecomputable,
    make_safe,
)
from torch._functorch._activation_checkpointing.graph.scratch import ScratchProbe
from torch._functorch._activation_checkpointing.graph.tangents import (
    mark_optional_tangents,
)
from torch._functorch._activation_checkpointing.graph.values import is_body
from torch._functorch._activation_checkpointing.peak.size_bounds import (
    bound_sizes,
    sizes_to_plan_for,
)
from torch._functorch._activation_checkpointing.peak.strategy import (
    default_fits,
    LimitOutOfReach,
    plan_for_peak,
)
from torch._functorch._activation_checkpointing.peak_limit import get_peak_limit
from torch._functorch._activation_checkpointing.plan import (
    active_decider,
    active_observers,
    Plan,
    Target,
)
from torch._functorch._activation_checkpointing.prepare import (
    make_problem,
    Partitioner,
    rewritten,
)
from torch._functorch._activation_checkpointing.profiler import profile_node
from torch._functorch._activation_checkpointing.ranks import outside_tracing, Ranks
from torch._functorch._activation_checkpointing.report import report
from torch._functorch._activation_checkpointing.settings import (
    check_budget_settings,
    note_settings_read,
)


if TYPE_CHECKING:
    import sympy

    from torch import fx
    from torch._functorch._activation_checkpointing.graph.values import NodeInfo
    from torch._functorch._activation_checkpointing.plan import Problem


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

# What a probe may allocate where there is no limit to keep to.
_PROBE_BYTES = 2**30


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
    if decider:  # It has the ranks agree in its own way.
        problem = rewritten(problem)
        return _finish(problem, target, decider(problem), None)
    syncs = config._sync_decision_cross_ranks
    if not plans_peak:
        if active_observers():
            problem = problem.probing(ScratchProbe(_PROBE_BYTES))
        problem, plan = _plan(problem, target, partitioner)
        return _finish(problem, target, plan, partitioner if syncs else None)

    ranks = Ranks(joint_graph) if syncs else None
    alone = not (ranks and ranks.are_several)
    room_bytes = target.peak_limit_bytes or _PROBE_BYTES
    with ranks.failing_together() if ranks else contextlib.nullcontext():
        problem, plan, sizes = _plan_peak(
            problem, target, partitioner, room_bytes, alone
        )
    with assuming_sizes(sizes):
        shared = ranks and ranks.shared_plan(problem, plan)
        saved = _finish(
            problem, target, shared or plan, partitioner if shared else None
        )
    if target.peak_limit_bytes:
        bound_sizes(node_info, sizes, may_recompile=alone)
    return saved


def _plan(
    problem: Problem, target: Target, partitioner: Partitioner
) -> tuple[Problem, Plan]:
    # Where the default plan will do, the graph is left as it is, unless another rank's
    # may be rewritten.
    limit_bytes = target.peak_limit_bytes
    may_differ = limit_bytes and config._sync_decision_cross_ranks
    if target.budget == 1 and not may_differ and default_fits(problem, limit_bytes):
        saved = problem.default_saved
        return problem, Plan(saved, problem.order_on_demand(saved))
    problem = rewritten(problem)
    if target.solver == "peak_aware":
        return problem, plan_for_peak(problem, target)
    return problem, plan_for_saved_bytes(
        problem, target, partitioner.min_cut, partitioner.knapsack_solver
    )


def _plan_peak(
    problem: Problem,
    target: Target,
    partitioner: Partitioner,
    room_bytes: int,
    alone: bool,
) -> tuple[Problem, Plan, dict[sympy.Symbol, int]]:
    """Also return the dynamic sizes up to which the plan keeps to a limit."""
    problem = problem.probing(ScratchProbe(room_bytes))
    if not (limit_bytes := target.peak_limit_bytes):
        return *_plan(problem, target, partitioner), {}
    refusal = LimitOutOfReach()
    for sizes in sizes_to_plan_for(problem, limit_bytes, with_room=alone):
        try:
            with assuming_sizes(sizes):
                return *_plan(problem.afresh(), target, partitioner), sizes
        except LimitOutOfReach as error:
            refusal = error
    if refusal.lowest_bytes <= room_bytes:
        raise refusal
    # The figure in the error must hold as a limit, under which probes have more room.
    return _plan_peak(problem, target, partitioner, refusal.lowest_bytes, alone)


def _finish(
    problem: Problem, target: Target, plan: Plan, syncing: Partitioner | None
) -> FinalValues:
    planned = plan.draft or problem
    if plan.saved == problem.default_saved:
        unpin_decisions(planned.joint_graph)
    final = make_safe(planned.joint_graph, planned.node_info, list(plan.saved))
    if syncing:
        with outside_tracing():
            final = syncing.agree_across_ranks(planned.joint_graph, final)
    if tuple(final) != plan.saved:
        planned = replace(planned)
        order = planned.order_on_demand(final)
        plan = replace(plan, saved=tuple(final), backward_order=order)

    report(planned, target, plan)
    return FinalValues(emit(problem, plan))
