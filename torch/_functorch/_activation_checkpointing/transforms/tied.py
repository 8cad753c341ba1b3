"""
Adds an embedding's gradient into that of the head which shares its weight.

Autograd makes a table of zeros, adds the rows that were looked up, and adds the whole
table to the head's gradient. That is a second copy of the model's largest tensor, at
the moment when every other gradient exists. Adding the rows in place needs none.
"""

from __future__ import annotations

import functools
import itertools

import torch
from torch import fx
from ..analysis.flops import is_costly
from ..analysis.ops import is_contiguous
from ..analysis.sizes import shape_of
from ..analysis.values import aliased_input, get_argument, IN_PLACE, storage_root
from ..device import is_cpu
from ..safety.rewrites import add_op


aten = torch.ops.aten

_IN_PLACE = {
    aten.index_add.default: aten.index_add_.default,
    aten.index_put.default: aten.index_put_.default,
}


def _has_one_reader(value: fx.Node) -> bool:
    """Whether an op of this graph makes ``value``'s storage, and nothing else sees it."""
    while len(value.users) == 1 and (source := aliased_input(value)):
        value = source
    return len(value.users) == 1 and value.op == "call_function"


def _can_add_rows(total: fx.Node, head: object, rows: object) -> bool:
    return (
        isinstance(head, fx.Node)
        and isinstance(rows, fx.Node)
        and rows.target is aten.embedding_dense_backward.default
        and len(rows.users) == 1
        and not get_argument(rows, "scale_grad_by_freq")
        and is_costly(storage_root(head))
        and _has_one_reader(head)
        and shape_of(head) == shape_of(total)
        and is_contiguous(head.meta["val"])
        # In half precision, each row would be rounded to the head's larger values.
        and all(x.meta["val"].dtype.itemsize >= 4 for x in (head, rows))
        and head.meta["val"].dtype == rows.meta["val"].dtype
    )


def _add_rows(total: fx.Node, head: fx.Node, rows: fx.Node) -> None:
    add = functools.partial(add_op, total.graph, total)
    indices = add(aten.reshape.default, get_argument(rows, "indices"), [-1])
    gradient = get_argument(rows, "grad_output")
    gradient = add(
        aten.flatten.using_ints, add(aten.unsqueeze.default, gradient, 0), 0, -2
    )
    if (padding := get_argument(rows, "padding_idx")) >= 0:
        padded = add(aten.unsqueeze.default, add(aten.eq.Scalar, indices, padding), 1)
        gradient = add(aten.masked_fill.Scalar, gradient, padded, 0)
    # Each of the two adds in a fixed order on its device.
    if is_cpu(total.meta["val"].device):
        result = add(aten.index_add.default, head, 0, indices, gradient)
    else:
        result = add(aten.index_put.default, head, [indices], gradient, True)
    result.meta[IN_PLACE] = True
    total.replace_all_uses_with(result)
    total.graph.erase_node(total)


def add_tied_rows(graph: fx.Graph) -> None:
    """The graph stays functional. The ops that will run in place are marked."""
    for total in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        for head, rows in itertools.permutations(total.args, 2):
            if not total.kwargs and _can_add_rows(total, head, rows):
                with graph.inserting_before(total):
                    _add_rows(total, head, rows)  # type: ignore[arg-type]
                break


def make_in_place(backward: fx.Graph) -> bool:
    """Return whether any op changed."""
    marked = [
        node
        for node in backward.nodes
        if IN_PLACE in node.meta and _has_one_reader(node.all_input_nodes[0])
    ]
    for node in marked:
        node.target = _IN_PLACE[node.target]
    return bool(marked)
