"""What class of op a node is, and how large its tensors are."""

import math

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
