"""Tells whether two graphs compute the same, whatever their nodes are called."""

from __future__ import annotations

from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import fx
from .sizes import as_size, shape_of
from .values import bodies_of


def describe_example(value: Any) -> Any:
    """What a plan can depend on. Dynamic sizes go by their symbols, not their hints."""
    if not isinstance(value, torch.Tensor):
        is_number = isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool))
        return as_size(value) if is_number else None
    is_strided = value.layout == torch.strided and not value.is_nested
    strides = tuple(map(as_size, value.stride())) if is_strided else None
    return value.dtype, value.device.type, shape_of(value), strides


def describe_graph(graph: fx.Graph) -> list[Any]:
    """Plain values, whose ``repr`` is the same in every process."""
    position = {node: f"%{index}" for index, node in enumerate(graph.nodes)}
    return [
        (
            _name(node.target) if node.op == "call_function" else node.op,
            fx.map_arg((node.args, node.kwargs), position.__getitem__),
            list(map(describe_example, pytree.tree_leaves(node.meta.get("val")))),
            node.meta.get("recompute"),
            [describe_graph(body.graph) for body in bodies_of(node)],
        )
        for node in graph.nodes
    ]


def _name(target: Any) -> str:
    return str(target) if isinstance(target, torch._ops.OpOverload) else target.__name__
