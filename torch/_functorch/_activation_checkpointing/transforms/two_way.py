"""
Gives a wide product that is read by rows and by columns a copy for each.

CLIP's loss is ``cross_entropy(scores) + cross_entropy(scores.T)``. Either half can run in
tiles, but along other axes, and they share the scores and the sum of their gradients. All
that backward does with that sum is linear, so it can be done to each half, and the narrow
results added. That doubles the products, which are shallow.
"""

from __future__ import annotations

import torch
from torch import fx
from ..analysis.ops import is_pointwise, op_packet
from ..analysis.phases import closure
from ..analysis.values import storage_bytes
from ..safety.recompute_rules import is_pure
from ..safety.rewrites import add_op


aten = torch.ops.aten

# A product is wide if it is so many times its operands.
_WIDE = 4
# Between it and the scores: a scale, a bias and casts.
_MOST_OPS = 4
_TRANSPOSES = aten.permute, aten.t, aten.transpose
_CASTS = aten._to_copy, torch.ops.prims.convert_element_type
_LINEAR = *_TRANSPOSES, *_CASTS, aten.mm, aten.mul, aten.neg, aten.sum


def _is_transpose(node: fx.Node) -> bool:
    return op_packet(node) in _TRANSPOSES and node.meta["val"].dim() == 2


def _chain_to(node: fx.Node, most_ops: int = _MOST_OPS) -> list[fx.Node]:
    """A wide product, and the elementwise ops that make ``node`` of it. Else empty."""
    if op_packet(node) is aten.mm:
        operand_bytes = max(map(storage_bytes, node.all_input_nodes))
        return [node] if storage_bytes(node) >= _WIDE * operand_bytes else []
    is_elementwise = is_pointwise(node) or op_packet(node) in _CASTS
    if not (most_ops and is_elementwise and is_pure(node)):
        return []
    found = (_chain_to(x, most_ops - 1) for x in node.all_input_nodes)
    chains = list(filter(None, found))
    return [*chains[0], node] if len(chains) == 1 else []


def _linear_readers(total: fx.Node) -> tuple[list[fx.Node], list[fx.Node]] | None:
    """The ops that take ``total`` to narrow results, in order, and those results."""
    wide = {total}
    steps: list[fx.Node] = []
    results: list[fx.Node] = []
    for node in total.graph.nodes:
        if wide.isdisjoint(node.all_input_nodes):
            continue
        reads = [arg for arg in node.args if isinstance(arg, fx.Node) and arg in wide]
        is_numerator = op_packet(node) is aten.div and reads == [node.args[0]]
        is_linear = op_packet(node) in _LINEAR or is_numerator and not node.kwargs
        if len(reads) != 1 or not is_linear:
            return None
        steps.append(node)
        if op_packet(node) in (aten.mm, aten.sum):
            results.append(node)
        else:
            wide.add(node)
    # A step that read a result as well would not be linear in the sum.
    after = closure(results, lambda node: node.users)
    if any(x in after for node in steps for x in node.all_input_nodes):
        return None
    return steps, results


def _copy(nodes: list[fx.Node], copies: dict[fx.Node, fx.Node]) -> None:
    """Each goes right after its original, and reads the copies that there are."""
    for node in nodes:
        with node.graph.inserting_after(node):
            copies[node] = node.graph.node_copy(node, lambda x: copies.get(x, x))


def _gradient_sum(graph: fx.Graph, scores: fx.Node) -> tuple[fx.Node, ...] | None:
    """The sum of the two halves' gradients, that by rows, and that by columns."""
    like = scores.meta["val"]
    for total in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        if total > scores and not total.kwargs and len(total.all_input_nodes) == 2:
            rows, columns = sorted(total.all_input_nodes, key=_is_transpose)
            is_like = all(
                storage_bytes(x) == storage_bytes(scores)
                and x.meta["val"].dim() == like.dim()
                for x in (total, rows)
            )
            if is_like and _is_transpose(columns) and not _is_transpose(rows):
                return total, rows, columns
    return None


def separate_rows_from_columns(graph: fx.Graph) -> None:
    for transposed in list(filter(_is_transpose, graph.nodes)):
        scores = transposed.all_input_nodes[0]
        if not (chain := _chain_to(scores)) or not (
            found := _gradient_sum(graph, scores)
        ):
            continue
        total, rows, columns = found
        if not (readers := _linear_readers(total)):
            continue
        steps, results = readers
        copies = {total: columns}
        _copy(chain, copies)
        transposed.replace_input_with(scores, copies[scores])
        _copy(steps, copies)
        total.replace_all_uses_with(rows)
        for result in results:
            with graph.inserting_after(copies[result]):
                both = add_op(graph, result, aten.add.Tensor, result, copies[result])
            result.replace_all_uses_with(both, lambda user: user is not both)
