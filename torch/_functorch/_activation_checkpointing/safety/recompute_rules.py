"""
The one rule for what backward may never recompute.

Recomputing must give the value that forward saw, and do nothing else. That
excludes

* ops that draw from a generator. Ops that take their seed as a tensor are pure,
  and ``checkpoint`` replays the generator for the ops inside it;
* ops with effects, in-place ops and collectives;
* ops that a selective checkpoint policy marks ``MUST_SAVE``;
* values that a comparison or a choice rests on, where a rebuilt one could differ in
  its last bits. ``decisions.py`` finds them;
* reads of an input that forward goes on to mutate, or that the caller may. Backward
  gets a value derived from it, or a copy taken before the mutation.

``solve_min_cut`` keeps to the rule. ``make_safe`` and ``snapshot_mutated_inputs``
hold every plan to it, however the plan was made.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

import torch
from torch import fx
from torch._functorch import config
from torch._prims.rng_prims import run_with_rng_state
from torch.utils._ordered_set import OrderedSet
from torch.utils.checkpoint import CheckpointPolicy
from ..analysis.values import (
    aliased_input,
    backward_needs,
    DECIDES,
    forward_ops,
    get_argument,
    is_checkpointed,
    is_pinned_to_forward,
    is_saveable,
    nested_nodes,
    storage_bytes,
    storage_root,
)
from .rewrites import expose_random_masks, find_mutated_inputs


if TYPE_CHECKING:
    from collections.abc import Iterable

    from ..analysis.values import NodeInfo


COLLECTIVE_NAMESPACES = (
    "_c10d_functional",
    "_c10d_functional_autograd",
    "_dtensor",
    "c10d",
    "c10d_functional",
    "symm_mem",
)
_PINNING_TAGS = ("must_be_in_forward", "must_be_in_backward")


def operators_of(node: fx.Node) -> list[torch._ops.OpOverload]:
    # Wrappers such as auto_functionalized take the operator as an argument.
    candidates = (node.target, *node.args)
    return [op for op in candidates if isinstance(op, torch._ops.OpOverload)]


def draws_random_numbers(node: fx.Node) -> bool:
    if node.target is run_with_rng_state:
        return False
    if not any(
        torch.Tag.nondeterministic_seeded in op.tags for op in operators_of(node)
    ):
        return False
    # The tag is per operator, and these arguments switch ATen's draws off.
    return getattr(node.target, "namespace", None) != "aten" or not (
        get_argument(node, "dropout_p") == 0
        or get_argument(node, "train") is False
        or get_argument(node, "training") is False
    )


def is_collective(node: fx.Node) -> bool:
    return any(op.namespace in COLLECTIVE_NAMESPACES for op in operators_of(node))


def _why_impure(node: fx.Node) -> str | None:
    if draws_random_numbers(node):
        return "random op"
    if node.target is torch.ops.higher_order.with_effects:
        return "op with side effects"
    if not config.unsafe_allow_optimization_of_collectives and is_collective(node):
        return "collective"
    return None


def _is_marked_must_save(node: fx.Node) -> bool:
    # Views and getitems compute nothing: the op behind them carries the mark.
    # Symbolic floats and devices cannot be saved whatever the policy says.
    return (
        node.meta.get("recompute") == CheckpointPolicy.MUST_SAVE
        and node.target is not operator.getitem
        and not getattr(node.target, "is_view", False)
        and not isinstance(node.meta.get("val"), (torch.SymFloat, torch.device))
    )


def has_effects(node: fx.Node) -> bool:
    """Whether running ``node`` does more than compute its results."""
    return bool(
        node.is_impure(impure_random=False)
        or any(map(_why_impure, nested_nodes(node)))
        # It defines the symbol of a size that depends on data.
        or node.meta.get("unbacked_bindings")
    )


def is_pure(node: fx.Node) -> bool:
    """Whether ``node`` may run at any time after its inputs, and more than once."""
    return not (
        has_effects(node)
        or _is_marked_must_save(node)
        or node.meta.get("partitioner_tag") in _PINNING_TAGS
    )


def find_unrecomputable(node_info: NodeInfo) -> dict[fx.Node, str]:
    """Map each forward op that backward must not run to the reason."""
    reasons = {}
    for node in node_info.required_fw_nodes:
        if node.op != "call_function" or is_checkpointed(node):
            continue
        if _is_marked_must_save(node):
            reasons[node] = "marked MUST_SAVE"
        elif is_pinned_to_forward(node):
            reasons[node] = "must run in forward"
        elif reason := next(filter(None, map(_why_impure, nested_nodes(node))), None):
            reasons[node] = reason
        elif any(DECIDES in op.meta for op in forward_ops(node, node_info)):
            reasons[node] = "a decision rests on its exact value"
    return reasons


def save_what_checkpoint_cannot_replay(joint_graph: fx.Graph) -> None:
    """
    ``checkpoint`` replays the generator only for an op that is itself tagged as random.
    It would draw anew for one in a wrapper, such as an op that fills its argument.
    """
    for node in joint_graph.nodes:
        if (
            isinstance(node.target, torch._ops.HigherOrderOperator)
            and is_checkpointed(node)
            and any(map(draws_random_numbers, nested_nodes(node)))
        ):
            results = (user for user in node.users if user.target is operator.getitem)
            for unreplayed in (node, *results):
                unreplayed.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def is_safe(node_info: NodeInfo, saved: Iterable[fx.Node]) -> bool:
    """Whether backward runs no unrecomputable op when ``saved`` is saved."""
    banned = find_unrecomputable(node_info)
    return not banned or backward_needs(node_info, saved).computed.isdisjoint(banned)


def cheapest_safe_cut(joint_graph: fx.Graph, node_info: NodeInfo) -> list[fx.Node]:
    """
    The plan that saves the fewest bytes under the rule. Any superset is safe too.

    It is a minimum cut between the unrecomputable values and backward, weighed in
    bytes alone: ``solve_min_cut`` also charges for inputs and for lost fusion.
    Ties go to the cut nearest to backward, which recomputes least.
    """
    import networkx as nx

    expose_random_masks(joint_graph, node_info)
    everything = backward_needs(node_info, ())
    sources = OrderedSet(find_unrecomputable(node_info)) & everything.computed
    sources |= find_mutated_inputs(joint_graph, node_info) & OrderedSet(
        everything.saved
    )
    if not sources:
        return everything.saved

    # An edge without a capacity cannot be cut.
    flow = nx.DiGraph()
    flow.add_nodes_from(("source", "sink"))
    flow.add_edges_from(("source", (node, "in")) for node in sources)
    last_resort = sum(map(storage_bytes, joint_graph.nodes)) + 1
    for node in joint_graph.nodes:
        if (node, "in") not in flow:
            continue
        if node in node_info.tangents_closure or (
            node.meta.get("partitioner_tag") == "is_backward"
            and not node_info.is_required_fw(node)
        ):
            flow.add_edge((node, "in"), "sink")
            continue
        flow.add_edge((node, "in"), (node, "out"))
        if is_saveable(node):
            # The extra byte makes a base cheaper than its views.
            nbytes = storage_bytes(storage_root(node)) + bool(aliased_input(node))
            flow.edges[(node, "in"), (node, "out")]["capacity"] = (
                last_resort if is_checkpointed(node) else nbytes
            )
        if node_info.is_required_bw(node):
            flow.add_edge((node, "out"), "sink")
        for user in node.users:
            if user in everything.computed:
                flow.add_edge((node, "out"), (user, "in"))

    _, (forward, backward) = nx.minimum_cut(flow, "source", "sink")
    cut = [
        node
        for node in joint_graph.nodes
        if (node, "in") in forward and (node, "out") in backward
    ]
    return backward_needs(node_info, cut).saved


def make_safe(
    joint_graph: fx.Graph, node_info: NodeInfo, saved: list[fx.Node]
) -> list[fx.Node]:
    """Return ``saved`` if backward runs no unrecomputable op, else with what it lacks."""
    if is_safe(node_info, saved):
        return saved
    safe_cut = cheapest_safe_cut(joint_graph, node_info)
    return backward_needs(node_info, saved + safe_cut).saved
