"""
Keeps backward from deciding anything by a value that differs from forward's.

A compiler rounds only what it stores, and a tile's matmul sums in another order, so a
rebuilt value can be off in its last bits. Arithmetic hardly notices. But a row's saved
maximum then equals none of the rebuilt row, and a rebuilt router sends a token to
another expert than the one whose activations were saved. So where values may differ,

* a comparison or a choice of forward is made once, and its result is saved;
* a comparison of backward gets the very values that forward had.

A comparison with a constant or an input, as a ReLU's, is left alone: only an element
within rounding of the threshold can change sides, and there both gradients are right.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch.utils._ordered_set import OrderedSet
from ..analysis.ops import op_packet
from ..analysis.phases import closure
from ..analysis.values import backward_needs, DECIDES, is_checkpointed, storage_root


if TYPE_CHECKING:
    from torch import fx
    from ..analysis.values import NodeInfo


aten = torch.ops.aten

_COMPARISONS = (aten.eq, aten.ne, aten.ge, aten.gt, aten.le, aten.lt)
# These take the gradient too, and compare the rest inside.
_COMPARING_KERNELS = (
    aten._cdist_backward,
    aten._pdist_backward,
    aten._segment_reduce_backward,
)
_CHOICES = (
    aten.argmax,
    aten.argmin,
    aten.kthvalue,
    aten.max,
    aten.median,
    aten.min,
    aten.mode,
    aten.nanmedian,
    aten.sort,
    aten.topk,
)


def _is_float(node: fx.Node) -> bool:
    results = pytree.tree_leaves(node.meta.get("val"))
    return any(torch.is_tensor(r) and r.is_floating_point() for r in results)


def _chooses_for_forward(node: fx.Node, node_info: NodeInfo) -> bool:
    results = [user for user in node.users if user.target is operator.getitem]
    return any(
        not _is_float(index) and any(map(node_info.is_required_fw, index.users))
        for index in results or [node]
    )


def _from_forward(node: fx.Node, node_info: NodeInfo) -> OrderedSet[fx.Node]:
    """The storages of forward from which backward makes ``node``."""
    behind = closure(
        [node], lambda n: () if node_info.is_required_fw(n) else n.all_input_nodes
    )
    return OrderedSet(storage_root(n) for n in behind if node_info.is_required_fw(n))


def pin_decisions(graph: fx.Graph, node_info: NodeInfo) -> list[fx.Node]:
    """Mark with ``DECIDES`` what is not to be rebuilt. Return backward's comparisons."""
    unpin_decisions(graph)
    kinds = (*_COMPARISONS, *_COMPARING_KERNELS, *_CHOICES)
    candidates = [node for node in graph.nodes if op_packet(node) in kinds]
    if not candidates:
        return []
    inputs = OrderedSet(filter(_is_float, node_info.inputs))
    varying = closure(inputs, lambda node: node.users)
    needed = backward_needs(node_info, ()).computed

    def may_differ(node: fx.Node) -> bool:
        return node in varying and storage_root(node) not in inputs and _is_float(node)

    pinned: list[fx.Node] = []
    comparisons: list[fx.Node] = []
    for node in (node for node in candidates if node in needed):
        operands = [
            x
            for x in node.all_input_nodes
            if x not in node_info.tangents_closure and may_differ(x)
        ]
        in_forward = node_info.is_required_fw(node)
        if op_packet(node) in _CHOICES:
            if operands and in_forward and _chooses_for_forward(node, node_info):
                pinned.append(node)
        elif in_forward:
            pinned += [node] if len(operands) > 1 else []
        else:
            sides = [_from_forward(x, node_info) for x in operands]
            values = OrderedSet(x for side in sides for x in side if may_differ(x))
            # If all come from one value, they agree however that was made.
            if len(values) > 1 and sum(not values.isdisjoint(s) for s in sides) > 1:
                pinned += values
                comparisons.append(node)
    for node in pinned:
        maker = node.all_input_nodes[0] if node.target is operator.getitem else node
        if not is_checkpointed(maker):  # The user's policy decides.
            maker.meta[DECIDES] = True
    return comparisons


def unpin_decisions(graph: fx.Graph) -> None:
    for node in graph.nodes:
        node.meta.pop(DECIDES, None)


def keep_in_backward(comparisons: list[fx.Node], node_info: NodeInfo) -> None:
    """
    Keep the min-cut from saving a comparison's mask in place of its operands. Forward
    would compare a stored value with one that is fused, and so not rounded.
    """
    later = closure(comparisons, lambda node: node.users)
    node_info.tangents_closure.update(later)
    node_info.required_bw_nodes.update(later)
    node_info.unclaimed_nodes.difference_update(later)
