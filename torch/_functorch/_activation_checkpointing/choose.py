"""
Chooses what a joint graph saves for backward. ``partitioners.py`` calls only this.

    joint graph -> safe rewrites -> Problem -> strategy -> Plan -> emit
                   graph/           plan.py    budget/       |     emit.py
                                               peak/         +-> observers
                                               tiles/

Imports run one way, and nothing here imports the partitioner or a backend: the
first hands in a ``Partitioner``, and the second attaches a ``BackendModel``.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from dataclasses import dataclass, replace
from typing import Any, TYPE_CHECKING

import torch
from torch._functorch import config
from torch._functorch._activation_checkpointing.budget.strategy import (
    KnapsackSearch,
    plan_for_saved_bytes,
)
from torch._functorch._activation_checkpointing.compat import assuming_sizes
from torch._functorch._activation_checkpointing.emit import emit, finish_graphs
from torch._functorch._activation_checkpointing.graph.backend import backend_of
from torch._functorch._activation_checkpointing.graph.decisions import (
    keep_in_backward,
    pin_decisions,
    unpin_decisions,
)
from torch._functorch._activation_checkpointing.graph.flops import (
    count_flops,
    is_costly,
)
from torch._functorch._activation_checkpointing.graph.outputs import (
    mark_overwritable_outputs,
)
from torch._functorch._activation_checkpointing.graph.recompute_rules import (
    find_unrecomputable,
    make_safe,
    save_what_checkpoint_cannot_replay,
)
from torch._functorch._activation_checkpointing.graph.rewrites import (
    bypass_regions,
    expose_random_masks,
    read_sizes_early,
    restore_tuple_values,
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
    Problem,
    Target,
)
from torch._functorch._activation_checkpointing.profiler import profile_node
from torch._functorch._activation_checkpointing.report import report
from torch._functorch._activation_checkpointing.settings import check_budget_settings


if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    import sympy

    from torch import fx
    from torch._functorch._activation_checkpointing.graph.backend import BackendModel
    from torch._functorch._activation_checkpointing.graph.values import NodeInfo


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

log = logging.getLogger(__name__)

# Between a CPU's and a GPU's.
_FLOPS_PER_MS = 10**9
# What a probe may allocate where there is no limit to keep to.
_PROBE_BYTES = 2**30


@dataclass(frozen=True)
class Partitioner:
    """What planning needs from ``partitioners.py``."""

    # (joint graph, node info): the default plan. With a budget and a KnapsackSearch
    # as well: a cut for that budget.
    min_cut: Callable[..., list[fx.Node]]
    knapsack_solver: Callable[..., Any]
    estimate_runtime: Callable[[fx.Node], float]
    is_custom_op: Callable[[fx.Node], bool]
    agree_across_ranks: Callable[[fx.Graph, list[fx.Node]], list[fx.Node]]
    custom_solver_type: type
    custom_estimator_type: type
    # The options of activation quantization, if it is on, and what it would apply to.
    quantization: Mapping[str, Any] | None
    should_quantize: Callable[[fx.Node], bool]


class FinalValues(list["fx.Node"]):
    """Values to save that the ranks have agreed on, and that nothing may change."""


def choose_saved_values(
    joint_graph: fx.Graph, node_info: NodeInfo, budget: float, partitioner: Partitioner
) -> FinalValues:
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

    def is_priced(node: fx.Node) -> bool:
        return is_costly(node) or partitioner.is_custom_op(node)

    save_what_checkpoint_cannot_replay(joint_graph)
    problem = Problem(
        joint_graph,
        node_info,
        _with_quantization(backend_of(joint_graph), node_info, partitioner),
        tuple(partitioner.min_cut(joint_graph, node_info)),
        functools.cache(functools.partial(_price, partitioner.estimate_runtime)),
        is_priced,
    )

    if target.peak_limit_bytes:
        return _keep_to_limit(problem, target, partitioner, target.peak_limit_bytes)
    if not decider and (plans_peak or active_observers()):
        problem = problem.probing(ScratchProbe(_PROBE_BYTES))
    return _plan_and_emit(problem, target, partitioner, decider)


def _keep_to_limit(
    problem: Problem, target: Target, partitioner: Partitioner, room_bytes: int
) -> FinalValues:
    problem = problem.probing(ScratchProbe(room_bytes))

    # A limit holds up to the dynamic sizes that were planned for, and guards say so.
    def emit_for(sizes: Mapping[sympy.Symbol, int]) -> FinalValues:
        with assuming_sizes(sizes):
            saved = _plan_and_emit(problem.afresh(), target, partitioner)
        bound_sizes(problem.node_info, sizes)
        return saved

    *wanted, needed = sizes_to_plan_for(problem, target.peak_limit_bytes or room_bytes)
    for sizes in wanted:
        with contextlib.suppress(LimitOutOfReach):
            return emit_for(sizes)
    try:
        return emit_for(needed)
    except LimitOutOfReach as refusal:
        if refusal.lowest_bytes <= room_bytes:
            raise
        lowest_bytes = refusal.lowest_bytes
    # The figure in the error must hold as a limit, under which probes have more room.
    return _keep_to_limit(problem, target, partitioner, lowest_bytes)


def _with_quantization(
    backend: BackendModel, node_info: Any, partitioner: Partitioner
) -> BackendModel:
    if (options := partitioner.quantization) is None:
        return backend
    exempt = {node.name for node in node_info.static_lifetime_input_nodes}
    if options.get("exclude_primals", False):
        exempt.update(node.name for node in node_info.inputs)
    return backend.using(
        quantizes=lambda n: n.name not in exempt and partitioner.should_quantize(n),
        quantizes_with_scale=options.get("use_scaling", True),
    )


def _price(estimate_runtime: Callable[[fx.Node], float], node: fx.Node) -> float:
    """The built-in estimators run ops, which can raise. That must not fail a compile."""
    estimator = config.activation_memory_budget_runtime_estimator
    try:
        return estimate_runtime(node)
    except Exception:
        if not isinstance(estimator, str):
            raise
        log.debug("%s is priced by its FLOPs alone", node.target, exc_info=True)
        flops = max(count_flops(node), 1)
        return flops / _FLOPS_PER_MS if estimator == "profile" else flops


def _rewritten(problem: Problem) -> Problem:
    """``problem``, with its graph made safe and cheap for plans besides the default."""
    graph, node_info = problem.joint_graph, problem.node_info
    restore_tuple_values(graph)
    bypass_regions(graph, node_info)
    mark_overwritable_outputs(graph, node_info, problem.default_saved)
    expose_random_masks(graph, node_info)
    read_sizes_early(graph, node_info)
    if problem.backend.generates_kernels:
        keep_in_backward(pin_decisions(graph, node_info), node_info)
    return replace(problem)


def _plan_and_emit(
    problem: Problem,
    target: Target,
    partitioner: Partitioner,
    decider: Callable[[Problem], Plan] | None = None,
) -> FinalValues:
    # Where the default plan will do, the graph is left as it is.
    limit_bytes = target.peak_limit_bytes
    if not decider and target.budget == 1 and default_fits(problem, limit_bytes):
        saved = problem.default_saved
        plan = Plan(saved, problem.order_on_demand(saved))
    else:
        problem = _rewritten(problem)
        if decider:
            plan = decider(problem)
        elif target.solver == "peak_aware":
            plan = plan_for_peak(problem, target)
        else:
            plan = plan_for_saved_bytes(
                problem, target, partitioner.min_cut, partitioner.knapsack_solver
            )

    planned = plan.draft or problem
    if plan.saved == problem.default_saved:
        unpin_decisions(planned.joint_graph)
    final = make_safe(planned.joint_graph, planned.node_info, list(plan.saved))
    if config._sync_decision_cross_ranks:
        final = partitioner.agree_across_ranks(planned.joint_graph, final)
    if tuple(final) != plan.saved:
        planned = replace(planned)
        order = planned.order_on_demand(final)
        plan = replace(plan, saved=tuple(final), backward_order=order)

    report(planned, target, plan)
    return FinalValues(emit(problem, plan))
