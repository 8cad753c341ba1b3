"""Makes a Problem of a joint graph, and rewrites that for plans besides the default."""

from __future__ import annotations

import functools
import logging
from dataclasses import dataclass, replace
from typing import Any, TYPE_CHECKING

from torch._functorch import config
from .analysis.flops import count_flops, is_costly
from .analysis.timing import device_of
from .analysis.values import PARAMETER, storage_bytes
from .memory.backend import backend_of
from .problem import Problem
from .safety.custom_ops import pin_unreplayable_ops
from .safety.decisions import keep_in_backward, pin_decisions
from .safety.inputs import Inputs
from .safety.outputs import mark_overwritable_outputs
from .safety.recompute_rules import save_what_checkpoint_cannot_replay
from .safety.rewrites import (
    bypass_regions,
    expose_random_masks,
    read_sizes_early,
    restore_tuple_values,
)


if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from torch import fx
    from .analysis.values import NodeInfo
    from .memory.backend import BackendModel


log = logging.getLogger(__name__)

# Between a CPU's and a GPU's.
_FLOPS_PER_MS = 10**9
# The share of the default plan's bytes that may go to copies of small arguments.
_SPARE = 1 / 128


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


def make_problem(
    joint_graph: fx.Graph, node_info: NodeInfo, partitioner: Partitioner
) -> Problem:
    def is_estimated(node: fx.Node) -> bool:
        return is_costly(node) or partitioner.is_custom_op(node)

    save_what_checkpoint_cannot_replay(joint_graph)
    backend = backend_of(joint_graph)
    backend = backend.using(describe=functools.cache(backend.describe))
    return Problem(
        joint_graph,
        node_info,
        _with_quantization(backend, node_info, partitioner),
        tuple(partitioner.min_cut(joint_graph, node_info)),
        functools.cache(
            functools.partial(_runtime, partitioner.estimate_runtime, backend)
        ),
        is_estimated,
    )


def _with_quantization(
    backend: BackendModel, node_info: Any, partitioner: Partitioner
) -> BackendModel:
    if (options := partitioner.quantization) is None:
        return backend
    exempt = {node.name for node in node_info.static_lifetime_input_nodes}
    if options.get("exclude_primals", False):
        exempt.update(node.name for node in node_info.inputs)

    def quantizes(node: fx.Node) -> bool:
        return node.name not in exempt and partitioner.should_quantize(node)

    return backend.using(
        quantizes=quantizes,
        quantizes_with_scale=options.get("use_scaling", True),
    )


def _runtime(
    estimate_runtime: Callable[[fx.Node], float], backend: BackendModel, node: fx.Node
) -> float:
    """FLOPs say too little of a GPU's time, so its model turns them into seconds."""
    runtime = _estimate(estimate_runtime, node)
    is_flops = config.activation_memory_budget_runtime_estimator == "flops"
    if is_flops and backend.describe(device_of(node)).multiprocessors:
        return backend.seconds(node, runtime)
    return runtime


def _estimate(estimate_runtime: Callable[[fx.Node], float], node: fx.Node) -> float:
    """The built-in estimators run ops, which can raise. That must not fail a compile."""
    estimator = config.activation_memory_budget_runtime_estimator
    try:
        return estimate_runtime(node)
    except Exception:
        if not isinstance(estimator, str):
            raise
        log.debug("%s is timed by its FLOPs alone", node.target, exc_info=True)
        flops = max(count_flops(node), 1)
        return flops / _FLOPS_PER_MS if estimator == "profile" else flops


def rewritten(problem: Problem, spare_bytes: int = 0) -> Problem:
    """
    ``problem``, with its graph made safe and cheap for plans besides the default.
    ``spare_bytes`` more may go to copies of inputs that the caller might overwrite.
    """
    graph, node_info = problem.joint_graph, problem.node_info
    restore_tuple_values(graph)
    bypass_regions(graph, node_info)
    mark_overwritable_outputs(graph, node_info, problem.default_saved)
    inputs = Inputs(node_info, problem.default_saved)
    inputs.protect_state()
    default_bytes = problem.saved_bytes(problem.default_saved)
    inputs.protect_small(int(_SPARE * default_bytes), lambda x: PARAMETER not in x.meta)
    # A graph may be called many times, so a copy must leave it something to gain.
    inputs.protect_small(spare_bytes, lambda x: storage_bytes(x) <= default_bytes // 2)
    pin_unreplayable_ops(node_info, problem.backend.replays_random_ops)
    expose_random_masks(graph, node_info)
    read_sizes_early(graph, node_info)
    if problem.backend.generates_kernels:
        keep_in_backward(pin_decisions(graph, node_info), node_info)
    return replace(problem)
