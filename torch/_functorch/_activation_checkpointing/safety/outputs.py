"""
Lets the caller overwrite an output under any plan, if the default plan does.

An output that backward reads may not be changed in place. Which those are must not
depend on the budget, so a plan that saves another output saves a copy of it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import fx
from torch.utils._ordered_set import OrderedSet
from ..analysis.phases import results_of
from ..analysis.values import aliased_input, backward_needs, is_tensor, storage_root
from .rewrites import add_op


if TYPE_CHECKING:
    from collections.abc import Iterable

    from ..analysis.values import NodeInfo


# In the output node's meta. Positions outlast a rewrite of the ops before them.
_POSITIONS = "overwritable_results"


def mark_overwritable_outputs(
    joint_graph: fx.Graph, node_info: NodeInfo, default_saved: Iterable[fx.Node]
) -> None:
    kept = OrderedSet(map(storage_root, default_saved))
    joint_graph.output_node().meta[_POSITIONS] = [
        position
        for position, result in enumerate(results_of(joint_graph))
        if isinstance(result, fx.Node)
        and is_tensor(result)
        and node_info.is_required_fw(result)
        and not node_info.is_required_bw(result)
        and (root := storage_root(result)).op == "call_function"
        and root not in kept
    ]


def overwritable_storages(graph: fx.Graph) -> OrderedSet[fx.Node]:
    results = results_of(graph)
    positions = graph.output_node().meta.get(_POSITIONS, ())
    return OrderedSet(storage_root(results[i]) for i in positions)  # type: ignore[arg-type]


def snapshot_saved_outputs(
    joint_graph: fx.Graph, node_info: NodeInfo, saved: list[fx.Node]
) -> list[fx.Node]:
    """Make backward read a copy wherever it would read an overwritable output."""
    exposed = overwritable_storages(joint_graph)
    if exposed.isdisjoint(map(storage_root, saved)):
        return saved
    kept = [node for node in saved if storage_root(node) not in exposed]
    roots = exposed & OrderedSet(map(storage_root, saved))
    computed = backward_needs(node_info, [*kept, *roots]).computed
    for root in roots:
        with joint_graph.inserting_after(root):
            snapshot = add_op(joint_graph, root, torch.ops.aten.clone.default, root)
        kept.append(snapshot)
        _read_from(snapshot, root, computed, node_info)
    return backward_needs(node_info, kept).saved


def _read_from(
    new: fx.Node, old: fx.Node, computed: OrderedSet[fx.Node], node_info: NodeInfo
) -> None:
    """Point backward's readers of ``old`` at ``new``. Views may be outputs, and stay."""
    for user in list(old.users):
        if user not in computed:
            continue
        if node_info.is_required_fw(user) and aliased_input(user) is old:
            with user.graph.inserting_after(user):
                view = user.graph.node_copy(user, lambda x: new if x is old else x)
            _read_from(view, user, computed, node_info)
        else:
            user.replace_input_with(old, new)
