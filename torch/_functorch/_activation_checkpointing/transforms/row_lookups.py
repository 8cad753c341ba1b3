"""
Turns ``x[arange(n), labels]`` into a gather, and its backward into a scatter.

An index may read any row, so it needs ``x`` whole. A gather reads each row's own, and
runs in tiles.
"""

from __future__ import annotations

import functools
from typing import Any, TYPE_CHECKING

import torch
from ..analysis.axes import is_reshape
from ..analysis.ops import op_packet
from ..analysis.sizes import as_size, shape_of, size_node, symbols_in
from ..analysis.values import get_argument
from ..safety.rewrites import add_op


if TYPE_CHECKING:
    from collections.abc import Mapping

    import sympy

    from torch import fx


aten = torch.ops.aten

_READS = (aten.index, aten._unsafe_index)
_WRITES = (aten.index_put, aten._unsafe_index_put)
_SAME_VALUES = (aten._to_copy, aten.alias, aten.clone, aten.detach, aten.slice)


def _counts_from_zero(node: fx.Node) -> bool:
    while is_reshape(node) or op_packet(node) in _SAME_VALUES:
        source = node.all_input_nodes[0]
        is_whole = is_reshape(node) or shape_of(node) == shape_of(source)
        if not is_whole or node.meta["val"].dtype != source.meta["val"].dtype:
            return False
        node = source
    return (
        op_packet(node) in (aten.arange, torch.ops.prims.iota)
        and get_argument(node, "start") in (None, 0)
        and get_argument(node, "step") in (None, 1)
    )


def _picks_in_each_row(node: fx.Node) -> bool:
    *rows, _ = shape = shape_of(get_argument(node, "self"))
    indices = get_argument(node, "indices")
    if len(indices) != len(shape) or not rows or None in indices:
        return False
    if any(index.meta["val"].dtype != torch.int64 for index in indices):
        return False
    *counters, picked = (
        (1,) * (len(rows) - len(own)) + own for own in map(shape_of, indices)
    )
    return (
        picked == tuple(rows)
        and indices[-1].meta["val"].device == node.meta["val"].device
        and all(map(_counts_from_zero, indices[:-1]))
        and all(
            own == tuple(size if at == dim else 1 for at, size in enumerate(rows))
            for dim, own in enumerate(counters)
        )
    )


def gather_row_lookups(
    graph: fx.Graph, symbols: Mapping[sympy.Symbol, fx.Node]
) -> None:
    """Leaves dead code behind."""
    for node in list(graph.nodes):
        if op_packet(node) not in _READS + _WRITES or not len(
            shape_of(source := get_argument(node, "self"))
        ):
            continue
        if (
            "recompute" in node.meta
            or not symbols_in(source.meta["val"]) <= symbols.keys()
            or not _picks_in_each_row(node)
        ):
            continue
        add: Any = functools.partial(add_op, graph, node)
        with graph.inserting_before(node):
            *rows, width = (
                size_node(graph, as_size(size), symbols) for size in shape_of(source)
            )
            picked = add(aten.expand.default, get_argument(node, "indices")[-1], rows)
            # An index counts from the end if it is negative, and a gather does not.
            from_end = add(aten.add.Scalar, picked, width)
            picked = add(
                aten.where.self, add(aten.lt.Scalar, picked, 0), from_end, picked
            )
            picked = add(aten.unsqueeze.default, picked, -1)
            if op_packet(node) in _READS:
                new = add(aten.gather.default, source, -1, picked)
                new = add(aten.squeeze.dim, new, -1)
            elif (
                shape_of(values := get_argument(node, "values"))
                == shape_of(picked)[:-1]
            ):
                adds = get_argument(node, "accumulate")
                scatter = aten.scatter_add.default if adds else aten.scatter.src
                new = add(
                    scatter, source, -1, picked, add(aten.unsqueeze.default, values, -1)
                )
            else:
                continue
        node.replace_all_uses_with(new)
