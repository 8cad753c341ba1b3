"""What class of op a node is, and how large its tensors are."""

import math
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import fx
from ..compat import size_hint


aten = torch.ops.aten

CONVOLUTIONS = (aten.convolution, aten.convolution_backward)
MATMULS = (aten.addmm, aten.baddbmm, aten.bmm, aten.mm)


def op_packet(node: fx.Node) -> object:
    return getattr(node.target, "overloadpacket", None)


def tensor_bytes(tensor: torch.Tensor) -> int:
    return size_hint(tensor.numel()) * tensor.element_size()


def shape_hint(tensor: torch.Tensor) -> list[int]:
    return [size_hint(size) for size in tensor.shape]


def is_contiguous(tensor: torch.Tensor) -> bool:
    # Tensor.is_contiguous would guard on dynamic sizes.
    shape = shape_hint(tensor)
    return all(
        shape[dim] == 1 or size_hint(stride) == math.prod(shape[dim + 1 :])
        for dim, stride in enumerate(tensor.stride())
    )


def is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def mutates(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and schema.is_mutable


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    return list(filter(torch.is_tensor, pytree.tree_leaves(node.meta.get("val"))))


def node_of_call(op: Any, args: Any, kwargs: Any, result: Any) -> fx.Node:
    """An eager call, for the rules that read nodes."""
    graph = fx.Graph()

    def operand(x: torch.Tensor) -> fx.Node:
        node = graph.placeholder("x")
        node.meta["val"] = x
        return node

    operands = pytree.tree_map_only(torch.Tensor, operand, (tuple(args), kwargs))
    node = graph.call_function(op, *operands)
    node.meta["val"] = result
    return node
