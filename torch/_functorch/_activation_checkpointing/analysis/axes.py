"""
Follows an axis through views.

An axis is a factor of a dim: the tokens of ``[batch, tokens, width]`` are still there
in ``[batch * tokens, width]``, with ``batch`` outside them. An axis's length is the
same wherever it goes, so it is passed beside its place.
"""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from .axis_rules import splits_of
from .ops import op_packet
from .sizes import exact_quotient, shape_of, Size
from .values import is_view


if TYPE_CHECKING:
    from torch import fx


aten = torch.ops.aten

_RESHAPES = (aten._unsafe_view, aten.reshape, aten.squeeze, aten.unsqueeze, aten.view)


class Axis(NamedTuple):
    """``dim`` is ``(outer, the axis, whatever is left)``, flattened."""

    dim: int
    outer: Size = 1

    def inner(self, shape: tuple[Size, ...], length: Size) -> Size | None:
        """What is left of the dim; None if the axis does not divide it."""
        return exact_quotient(shape[self.dim], self.outer * length)


def is_reshape(node: fx.Node) -> bool:
    return op_packet(node) in _RESHAPES and node.target is not aten.view.dtype


def _reshaped(axis: Axis, length: Size, old: fx.Node, new: fx.Node) -> Axis | None:
    # A reshape keeps the elements' order, and so the count of what is outside the axis.
    outer = math.prod(shape_of(old)[: axis.dim]) * axis.outer
    for dim, size in enumerate(shape_of(new)):
        if exact_quotient(size, outer * length) is not None:
            return Axis(dim, outer)
        if (outer := exact_quotient(outer, size)) is None:
            break
    return None


def viewed(view: fx.Node) -> tuple[fx.Node, fx.Node, int]:
    """The op behind ``view``, the tensor that it views, and which of its results it is."""
    found: Any = view.args if view.target is operator.getitem else (view, 0)
    op, index = found
    return op, op.args[0], index


def _dims_through(view: fx.Node) -> list[tuple[int, Any]]:
    op, _, index = viewed(view)
    return [(s.reads[0][1], s.writes[index]) for s in splits_of(op) if s.reads]


def into_view(view: fx.Node, axis: Axis, length: Size) -> Axis | None:
    """Where an axis of the viewed tensor is in ``view``."""
    if is_reshape(view):
        return _reshaped(axis, length, viewed(view)[1], view)
    dim = dict(_dims_through(view)).get(axis.dim)
    return None if dim is None else axis._replace(dim=dim)


def out_of_view(
    view: fx.Node, axis: Axis | None, length: Size
) -> tuple[fx.Node, Axis | None] | None:
    """
    The viewed tensor, and what of it gives a tile of ``view``. An axis of None stands
    for the whole tensor. Return None if ``view`` is no view, or has to be cut itself.
    """
    if not is_view(view):
        return None
    op, source, index = viewed(view)
    if is_reshape(view):
        found = axis and _reshaped(axis, length, view, source)
        return None if axis and not found else (source, found)
    splits = splits_of(op)
    if axis is None:
        # Others, such as as_strided, may depend on the strides of what they view.
        return (source, None) if splits else None
    for split in splits:
        if split.writes[index] == axis.dim:
            return source, axis._replace(dim=split.reads[0][1]) if split.reads else None
    return None
