"""
Moves a slice of a wide tensor to the narrow ones that the tensor is made from.

``logits[:, :-1]`` gives the tokens of a head two lengths, and no region spans both.
Made from ``hidden[:, :-1]``, the logits have one. In backward the slice is a padding
with zeros, which likewise moves on to where the gradient is narrow again.
"""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch
from torch import fx
from torch.utils._ordered_set import OrderedSet
from ..analysis.axes import Axis, into_view, out_of_view
from ..analysis.axis_rules import splits_of
from ..analysis.flops import is_costly
from ..analysis.ops import op_packet
from ..analysis.phases import closure
from ..analysis.sizes import as_size, is_dense, shape_of, symbols_in
from ..analysis.values import (
    get_argument,
    is_tensor,
    is_view,
    storage_bytes,
    storage_root,
)
from ..safety.recompute_rules import is_pure
from ..safety.rewrites import add_op
from .parts import Part, PartBuilder
from .zeros import keeps_zeros


if TYPE_CHECKING:
    from collections.abc import Mapping

    import sympy

    from ..analysis.axis_rules import Split


aten = torch.ops.aten

# A tensor is narrow if it is this many times smaller than the one that is sliced.
_NARROW = 4
_FEW_ROWS = 8


def _bounds(node: fx.Node, whole: fx.Node, kept: fx.Node) -> tuple[Any, ...] | None:
    """The start, the old length and the new, if a slice drops a fixed number of rows."""
    dim = get_argument(node, "dim") % whole.meta["val"].dim()
    start, length, size = (
        get_argument(node, "start") or 0,
        *(shape_of(x)[dim] for x in (whole, kept)),
    )
    dropped = as_size(length - size)
    if isinstance(start, int) and start < 0 and isinstance(length, int):
        start = max(start + length, 0)
    if get_argument(node, "step") == 1 and isinstance(start, int) and start >= 0:
        if isinstance(dropped, int) and dropped > 0 and size != 0:
            return start, length, size
    return None


def _is_worth_hoisting(whole: fx.Node, bounds: tuple[Any, ...]) -> bool:
    """Two halves would each pad their gradient, and the sum of those is wide."""
    _, length, size = bounds
    return as_size(length - size) <= _FEW_ROWS or len(whole.users) == 1


class _Hoister(PartBuilder):
    def __init__(
        self, graph: fx.Graph, symbols: Any, bounds: Any, wide_bytes: int
    ) -> None:
        self.start, length, size = bounds
        super().__init__(graph, symbols, length, size)
        self._narrow_bytes = wide_bytes // _NARROW
        self._made: dict[Part, fx.Node] = {}
        # Gradients that are zero in the rows that the slice drops.
        self._zero_outside: dict[fx.Node, Axis] = {}

    def _is_wide(self, node: fx.Node) -> bool:
        return storage_bytes(node) > self._narrow_bytes

    def _can_rebuild(self, node: fx.Node) -> bool:
        return (
            node.op == "call_function"
            and is_tensor(node)
            and is_pure(node)
            and "recompute" not in node.meta
            and all(
                symbols_in(x.meta.get("val")) <= self.symbols.keys()
                for x in node.all_input_nodes
            )
        )

    def _fits(self, node: fx.Node, split: Split, outer: Any) -> bool:
        return self._can_rebuild(node) and all(
            Axis(dim, outer).inner(shape_of(arg), self.length)
            for arg, dim in split.reads
        )

    def _maker(self, part: Part) -> Split | None:
        node, axis = part
        splits = splits_of(node) if axis and self._is_wide(node) else ()
        found = (s for s in splits if axis and s.writes == (axis.dim,))
        return next(
            (s for s in found if axis and self._fits(node, s, axis.outer)), None
        )

    def comes_from_narrow(self, node: fx.Node, axis: Axis | None) -> bool:
        """Whether the rows of ``node`` go back to a costly op on narrow tensors."""
        while found := out_of_view(node, axis, self.length):
            node, axis = found
        if not axis or not (split := self._maker(Part(node, axis))):
            return False
        wide = [(arg, dim) for arg, dim in split.reads if self._is_wide(arg)]
        if not wide:
            return is_costly(node)
        return self.comes_from_narrow(wide[0][0], Axis(wide[0][1], axis.outer))

    def rows(self, node: fx.Node, axis: Axis | None) -> fx.Node:
        if axis is None:
            return node
        if (part := Part(node, axis)) not in self._made:
            # Next to the whole tensor, and so before all that may read it.
            place = node.next
            while place.op == "placeholder":
                place = place.next
            with self.graph.inserting_before(place):
                self._made[part] = self._make_rows(node, axis)
        return self._made[part]

    def _make_rows(self, node: fx.Node, axis: Axis) -> fx.Node:
        part = Part(node, axis)
        if found := out_of_view(node, axis, self.length):
            return self.view(part, self.rows(*found))
        if split := self._maker(part):
            return self._on_rows(node, split, part, axis.outer)
        tensor = self.reshape(node, self._unfolded(part, self.length), node)
        args = tensor, axis.dim + 1, self.start, self.sized(self.start + self.size)
        kept = add_op(self.graph, node, aten.slice.Tensor, *args)
        return self.reshape(kept, self.shape(*part), node)

    def _unfolded(self, part: Part, rows: Any) -> list[Any]:
        axis: Any = part.axis
        shape, (outer, _, inner) = shape_of(part.node), self.factors(part.node, axis)
        return [*shape[: axis.dim], outer, rows, inner, *shape[axis.dim + 1 :]]

    def _on_rows(
        self, node: fx.Node, split: Split, result: Part, outer: Any
    ) -> fx.Node:
        axes = {arg: Axis(dim, outer) for arg, dim in split.reads}
        tensors = filter(is_tensor, node.all_input_nodes)
        return self.call(node, {x: self.rows(x, axes.get(x)) for x in tensors}, result)

    def _padded(self, kept: fx.Node, part: Part) -> fx.Node:
        node, axis = part.node, part.axis
        kept = self.reshape(kept, self._unfolded(part, self.size), node)
        after = as_size(self.length - self.size - self.start)
        pad = [0, 0] * (node.meta["val"].dim() - axis.dim) + [self.start, after]  # type: ignore[union-attr]
        padded = add_op(self.graph, node, aten.constant_pad_nd.default, kept, pad)
        return self.reshape(padded, list(shape_of(node)), node)

    def move_padding(self, padding: fx.Node, kept: fx.Node, dim: int) -> None:
        """Make what is narrow behind ``padding`` from the rows that are not zero."""
        axes = self._zero_outside
        axes[padding] = Axis(dim)
        self._made[Part(padding, Axis(dim))] = kept
        for node in sorted(
            closure([padding], lambda n: n.users if self._is_wide(n) else ())
        ):
            known = [arg for arg in node.all_input_nodes if arg in axes]
            if not known or node.op == "output":
                continue
            if is_view(node):
                if is_tensor(node) and (
                    axis := into_view(node, axes[known[0]], self.length)
                ):
                    axes[node] = axis
                continue
            outer = axes[known[0]].outer
            for split in splits_of(node):
                if not (
                    all((arg, axes[arg].dim) in split.reads for arg in known)
                    and all(axes[arg].outer == outer for arg in known)
                    and split.writes[0] not in ("mean", "same")
                    and self._fits(node, split, outer)
                    and keeps_zeros(node, OrderedSet(known))
                ):
                    continue
                (where,) = split.writes
                part = Part(
                    node, Axis(where, outer) if isinstance(where, int) else None
                )
                if part.axis and self._is_wide(node):
                    axes[node] = part.axis
                else:
                    with self.graph.inserting_before(node):
                        new = self._on_rows(node, split, part, outer)
                        new = self._padded(new, part) if part.axis else new
                    node.replace_all_uses_with(new)
                break


def _padding_of(node: fx.Node) -> fx.Node | None:
    """The tensor that ``node`` pads with zeros, if it is the gradient of a slice."""
    if op_packet(node) is aten.slice_backward:
        return get_argument(node, "grad_output")
    if op_packet(node) is aten.slice_scatter:
        base = get_argument(node, "self")
        if op_packet(base) is aten.full and get_argument(base, "fill_value") == 0:
            return get_argument(node, "src")
    return None


def hoist_slices(graph: fx.Graph, symbols: Mapping[sympy.Symbol, fx.Node]) -> None:
    """Leaves dead code behind."""
    returned = OrderedSet(map(storage_root, graph.output_node().all_input_nodes))
    hoisters: dict[Any, _Hoister] = {}
    for node in list(graph.nodes):
        if node.target is aten.slice.Tensor:
            whole = get_argument(node, "self")
            if storage_root(whole) in returned or not (
                bounds := _bounds(node, whole, node)
            ):
                continue
            if not _is_worth_hoisting(whole, bounds):
                continue
            key, dim = (bounds, shape_of(whole)), get_argument(node, "dim")
            axis = Axis(dim % len(key[1]))
            hoister = hoisters.get(key) or _Hoister(
                graph, symbols, bounds, storage_bytes(whole)
            )
            if is_dense(whole.meta["val"]) and hoister.comes_from_narrow(whole, axis):
                hoisters[key] = hoister
                node.replace_all_uses_with(hoister.rows(whole, axis))
        elif kept := _padding_of(node):
            if hoister := hoisters.get((_bounds(node, node, kept), shape_of(node))):
                hoister.move_padding(
                    node, kept, get_argument(node, "dim") % len(shape_of(node))
                )
