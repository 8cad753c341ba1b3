"""Sizes as plain values, which can be compared and divided without adding a guard."""

from __future__ import annotations

import functools
from typing import Any, TYPE_CHECKING

import sympy

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import py_sym_types
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis
from ..compat import size_hint


if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping


aten = torch.ops.aten

# The ops that read a tensor's shape or layout, and none of its elements.
SIZE_OPS = (aten.sym_numel, aten.sym_size, aten.sym_storage_offset, aten.sym_stride)

# An int, or a sympy expression in the symbols of dynamic sizes.
Size = Any


def as_size(size: Any) -> Size:
    expr = size.node.expr if isinstance(size, py_sym_types) else size
    return int(expr) if isinstance(expr, sympy.Integer) else expr


def shape_of(tensor: fx.Node | torch.Tensor) -> tuple[Size, ...]:
    val = tensor.meta["val"] if isinstance(tensor, fx.Node) else tensor
    return tuple(map(as_size, val.shape))


def dim_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The dims from outermost in memory to innermost."""
    strides = [size_hint(stride) for stride in tensor.stride()]
    return tuple(sorted(range(tensor.dim()), key=lambda dim: -strides[dim]))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether ``tensor`` fills its storage, in some order of its dims."""
    expected = 1
    for dim in reversed(dim_order(tensor)):
        if (size := size_hint(tensor.shape[dim])) != 1:
            if size_hint(tensor.stride(dim)) != expected:
                return False
            expected *= size
    return size_hint(tensor.storage_offset()) == 0


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """``size / divisor`` if that is whole at all sizes, and else None."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if size and divisor and size % divisor == 0 else None
    return _symbolic_quotient(size, divisor)


@functools.lru_cache(4096)
def _symbolic_quotient(size: Size, divisor: Size) -> Size | None:
    quotient = sympy.factor(size) / sympy.factor(divisor)
    return as_size(quotient) if quotient.is_integer and quotient != 0 else None


def symbols_in(value: Any) -> set[sympy.Symbol]:
    """The symbols in a tensor's shape or in a symbolic number."""
    sizes = shape_of(value) if isinstance(value, torch.Tensor) else (as_size(value),)
    return {s for size in sizes for s in getattr(size, "free_symbols", ())}


def bind_symbols(inputs: Iterable[fx.Node]) -> dict[sympy.Symbol, fx.Node]:
    """The inputs that are a size, by their symbol. Dynamo passes each dynamic size."""
    return {
        as_size(val): node
        for node in reversed(list(inputs))
        if isinstance(val := node.meta.get("val"), torch.SymInt)
        and isinstance(as_size(val), sympy.Symbol)
    }


def dynamic_sizes(inputs: Iterable[fx.Node]) -> dict[sympy.Symbol, torch.SymInt]:
    """The sizes that a call's inputs settle, and no data does."""
    sizes = {s: node.meta["val"] for s, node in bind_symbols(inputs).items()}
    return {s: size for s, size in sizes.items() if not free_unbacked_symbols(size)}


def size_node(
    graph: fx.Graph, size: Size, symbols: Mapping[sympy.Symbol, fx.Node]
) -> Any:
    """Compute ``size`` at the graph's insertion point. A constant stays a number."""
    if not isinstance(size, sympy.Basic):
        return size
    tracer = fx.proxy.GraphAppendingTracer(graph)
    env = {s: fx.Proxy(symbols[s], tracer) for s in size.free_symbols}
    result = sympy_interp(PythonReferenceAnalysis, env, size)
    if not isinstance(result, fx.Proxy):
        return result

    def evaluate(node: Any) -> Any:
        if "val" not in node.meta:
            node.meta["val"] = node.target(*fx.map_arg(node.args, evaluate))
        return node.meta["val"]

    evaluate(result.node)
    return result.node
