"""
Lets the backward of a maximum find it again, in half precision.

That backward divides the gradient among the elements that equal the maximum. Inductor
rounds the values that it stores, such as the maximum, and not those that it fuses. An
operand that is fused or recomputed then equals it nowhere, and the gradient is 0 / 0.
So both sides are saved, which rounds them alike, and are compared in backward.
"""

from __future__ import annotations

import operator

import torch
from torch import fx
from torch._inductor import config
from torch.utils._ordered_set import OrderedSet
from torch.utils.checkpoint import CheckpointPolicy


aten = torch.ops.aten

# Each gives one of its operand's elements, and not where that is.
_SELECTIONS = (
    aten.amax.default,
    aten.amin.default,
    aten.aminmax.default,
    aten.index_reduce.default,
    aten.max.default,
    aten.median.default,
    aten.min.default,
    aten.nanmedian.default,
    aten.scatter_reduce.two,
)
# These kernels store their results, so that no reader sees them unrounded.
_STORING = (
    aten.addmm.default,
    aten.baddbmm.default,
    aten.bmm.default,
    aten.convolution.default,
    aten.mm.default,
)
_CAST = torch.ops.prims.convert_element_type.default


def _is_half(node: fx.Node) -> bool:
    val = node.meta.get("val")
    return isinstance(val, torch.Tensor) and val.dtype in (torch.half, torch.bfloat16)


def _is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def _behind_views(node: fx.Node) -> fx.Node:
    while getattr(node.target, "is_view", False):
        node = node.all_input_nodes[0]
    return node


def _is_selected(node: fx.Node) -> bool:
    while node.target in (_CAST, operator.getitem):
        node = _behind_views(node.all_input_nodes[0])
    return node.target in _SELECTIONS


def _is_stored(node: fx.Node) -> bool:
    return node.op != "call_function" or node.target in _STORING


def _values_of_forward(comparison: fx.Node) -> OrderedSet[fx.Node]:
    """The half-precision values from which backward makes the comparison's operands."""
    found, stack = OrderedSet[fx.Node](), [comparison]
    while stack:
        for arg in map(_behind_views, stack.pop().all_input_nodes):
            if arg not in found and _is_half(arg):
                found.add(arg)
                stack += [arg] if _is_backward(arg) else []
    return OrderedSet(node for node in found if not _is_backward(node))


def save_compared_values(graph: fx.Graph) -> None:
    """Tag a joint graph for the partitioner. An inference graph has nothing to tag."""
    if config.emulate_precision_casts:
        return
    for node in graph.find_nodes(op="call_function", target=aten.eq.Tensor):
        values = _values_of_forward(node) if _is_backward(node) else ()
        operands = [value for value in values if not _is_selected(value)]
        if len(operands) < len(values) and not all(map(_is_stored, operands)):
            node.meta["partitioner_tag"] = "must_be_in_backward"
            for value in values:
                if value.op == "call_function":
                    value.meta["recompute"] = CheckpointPolicy.MUST_SAVE
