"""Rebuilds ops and views for a part of an axis: a tile, or the rows that a slice keeps."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch import fx
from ..analysis.axes import Axis, is_reshape, viewed
from ..analysis.ops import is_contiguous, op_packet
from ..analysis.sizes import as_size, dim_order, is_dense, shape_of, Size, size_node
from ..analysis.values import is_tensor
from ..safety.rewrites import add_op


if TYPE_CHECKING:
    from collections.abc import Mapping

    import sympy


aten = torch.ops.aten

# Arguments that spell out the shape of the result.
_SHAPE_ARGUMENTS = ("size", "input_size", "input_sizes")
# What a compiler may want to know of an op, in a part as in the whole.
_KEPT_META = ("original_aten", "source_fn_stack", "low_precision_pointwise_barrier")


class Part(NamedTuple):
    """A part of a tensor along an axis, or with no axis all of it."""

    node: fx.Node
    axis: Axis | None


class PartBuilder:
    """Adds nodes at the insertion point, for ``size`` rows of an axis of ``length``."""

    def __init__(
        self,
        graph: fx.Graph,
        symbols: Mapping[sympy.Symbol, fx.Node],
        length: Size,
        size: Size,
    ) -> None:
        self.graph, self.symbols, self.length, self.size = graph, symbols, length, size

    def sized(self, size: Any) -> Any:
        return size_node(self.graph, as_size(size), self.symbols)

    def factors(self, node: fx.Node, axis: Axis) -> tuple[Size, Size, Size]:
        return axis.outer, self.size, axis.inner(shape_of(node), self.length)

    def shape(self, node: fx.Node, axis: Axis | None) -> list[Size]:
        shape = list(shape_of(node))
        if axis:
            shape[axis.dim] = as_size(math.prod(self.factors(node, axis)))
        return shape

    def reshape(self, tensor: fx.Node, shape: list[Size], like: fx.Node) -> fx.Node:
        """A view, of a copy if need be: a part's strides are not the whole tensor's."""
        sizes = [self.sized(size) for size in shape]
        probe = add_op(self.graph, like, aten.reshape.default, tensor, sizes)
        storages = [x.meta["val"].untyped_storage() for x in (probe, tensor)]
        self.graph.erase_node(probe)
        if storages[0] is not storages[1]:
            layout = {"memory_format": torch.contiguous_format}
            tensor = add_op(self.graph, like, aten.clone.default, tensor, **layout)
        view = add_op(self.graph, like, aten.view.default, tensor, sizes)
        if len(shape) not in (4, 5) or 1 not in shape:
            return view
        # A real view gives a dim of size 1 another stride than a traced one, and a
        # convolution picks its layout by it. They agree on a contiguous tensor.
        val = view.meta["val"]
        if is_contiguous(val) or not is_dense(val):
            return view
        order = dim_order(val)
        view = add_op(self.graph, like, aten.permute.default, view, list(order))
        view = add_op(
            self.graph, like, aten.view.default, view, [sizes[i] for i in order]
        )
        back = [order.index(dim) for dim in range(len(order))]
        return add_op(self.graph, like, aten.permute.default, view, back)

    def view(self, part: Part, source_part: fx.Node) -> fx.Node:
        """``part`` of a view, from the part of the viewed tensor that gives it."""
        if is_reshape(part.node):
            return self.reshape(source_part, self.shape(*part), part.node)
        op, source, index = viewed(part.node)
        view = self.call(op, {source: source_part}, part)
        if op is part.node:
            return view
        return add_op(self.graph, part.node, operator.getitem, view, index)

    def call(
        self, op: fx.Node, parts: Mapping[fx.Node, fx.Node], result: Part
    ) -> fx.Node:
        """``op`` on ``parts`` of its tensors. ``result`` is what that makes of its first."""

        def argument(node: fx.Node) -> Any:
            return parts[node] if is_tensor(node) else self.sized(node.meta["val"])

        target: Any = op.target
        args, kwargs = fx.map_arg((op.args, op.kwargs), argument)
        names = (argument.name for argument in target._schema.arguments)
        named: dict[str, Any] = {**dict(zip(names, args)), **kwargs}
        if result.axis:
            shape = self.shape(*result)
            for name in _SHAPE_ARGUMENTS:
                if len(named.get(name, ())) == len(shape):
                    named[name] = [self.sized(size) for size in shape]
        if op_packet(op) in (aten.native_group_norm, aten.native_group_norm_backward):
            named["N"] = self.sized(named["input"].meta["val"].shape[0])
        args, kwargs = list(named.values())[: len(args)], {k: named[k] for k in kwargs}
        node = add_op(self.graph, op, target, *args, **kwargs)
        node.meta.update({key: op.meta[key] for key in _KEPT_META if key in op.meta})
        return node
