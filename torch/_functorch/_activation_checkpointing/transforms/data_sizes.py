"""Gives each size that data decides, as the rows of ``x[mask]``, one node to read it from."""

from __future__ import annotations

from typing import TYPE_CHECKING

import sympy

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from ..analysis.sizes import as_size, bind_symbols
from ..safety.rewrites import add_op


if TYPE_CHECKING:
    from collections.abc import Iterable

    from torch import fx


def pin_data_sizes(graph: fx.Graph, forward: Iterable[fx.Node]) -> list[fx.Node]:
    """
    Read each such size as soon as ``forward`` has it. The reads are pinned there, so
    backward is handed the number, and needs no tensor for it.
    """
    known = bind_symbols(graph.find_nodes(op="placeholder"))
    pinned = []
    for node in forward:
        if node.op != "call_function":
            continue
        val = node.meta.get("val")
        is_tensor = isinstance(val, torch.Tensor)
        for dim, size in enumerate(val.shape if is_tensor else [val]):  # type: ignore[union-attr]
            if not isinstance(size, torch.SymInt) or not free_unbacked_symbols(size):
                continue
            if (
                isinstance(symbol := as_size(size), sympy.Symbol)
                and symbol not in known
            ):
                read = node
                if is_tensor:
                    with graph.inserting_after(node):
                        read = add_op(
                            graph, node, torch.ops.aten.sym_size.int, node, dim
                        )
                read.meta["partitioner_tag"] = "must_be_in_forward"
                known[symbol] = read
                pinned.append(read)
    return pinned
