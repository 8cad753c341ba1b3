"""
Takes a head's gradients in forward, while each tile of its logits still exists.

Backward is linear in the gradient of a scalar loss. So its first ops can run on a
gradient of 1, and their narrow results be scaled later. The head is then tiled without
being recomputed. Not in float16, where a loss scale keeps those ops from underflow, nor
where a row's gradient depends on other rows, as in DPO: the logits would wait whole.

Linearity ends at infinity. If every label is ignored and the caller divides the summed
loss by their count, backward masks that infinite gradient and gives zeros. So a result
that is all zeros stays so, whatever it is scaled by.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import torch
from torch.fx.experimental.proxy_tensor import is_sym_node
from torch.utils._ordered_set import OrderedSet
from ..analysis.flops import is_costly
from ..analysis.ops import mutates
from ..analysis.phases import closure
from ..analysis.values import (
    EARLY,
    EXPECTED_ABSENT,
    is_checkpointed,
    is_tensor,
    storage_bytes,
    storage_root,
)
from ..compat import size_hint
from ..safety.rewrites import add_op
from .zeros import is_linear


if TYPE_CHECKING:
    from torch import fx
    from ..analysis.phases import Phases


aten = torch.ops.aten

# The widest gradient must be this many times what is saved in its place.
_LEAST_GAIN = 2


def _up_to_costly_ops(tangent: fx.Node, phases: Phases) -> OrderedSet[fx.Node]:
    """The ops that are linear in ``tangent``, as far as the first costly ones."""
    found, open_ends = OrderedSet([tangent]), OrderedSet([tangent])
    for node in sorted(phases.tangents_closure):
        gradients = [x for x in node.all_input_nodes if x in phases.tangents_closure]
        if gradients and all(x in open_ends for x in gradients) and is_tensor(node):
            if node.meta["val"].is_floating_point() and is_linear(node, open_ends):
                found.add(node)
                if not is_costly(node):
                    open_ends.add(node)
    return found - OrderedSet([tangent])


def _waits_for_other_rows(ops: OrderedSet[fx.Node], phases: Phases) -> bool:
    """Whether ``ops`` read something in which several rows of the logits are pooled."""

    def sources(node: fx.Node) -> list[fx.Node]:
        is_end = is_sym_node(node) or (is_costly(node) and node not in ops)
        found = () if is_end else node.all_input_nodes
        return [x for x in found if x not in phases.tangents_closure]

    def sizes(node: fx.Node) -> list[int]:
        return [size_hint(size) for size in node.meta["val"].shape]

    read = closure(ops, sources) - ops
    costly = [node for node in read if is_costly(node) and is_tensor(node)]
    widest = max(map(storage_bytes, costly), default=0)
    for head in costly:
        if storage_bytes(head) < widest:
            continue
        rows, columns = sizes(head)[0], sizes(head)[-1]
        made = closure([head], lambda node: (x for x in node.users if x in read))
        for shape in map(sizes, filter(is_tensor, made)):
            per_row = columns if columns in shape and columns != rows else 1
            if 2 * math.prod(shape) <= rows * per_row:
                return True
    return False


def _find_start(
    tangent: fx.Node, phases: Phases
) -> tuple[fx.Node, OrderedSet[fx.Node]]:
    """
    The scalar gradient to take as 1, and the ops that follow. For a function of the
    mean loss, that is the gradient of the mean.
    """
    first = _up_to_costly_ops(tangent, phases)
    if not _waits_for_other_rows(first, phases):
        return tangent, first
    for start in (op for op in first if not op.meta["val"].dim()):
        ops = _up_to_costly_ops(start, phases)
        if any(map(is_costly, ops)) and not _waits_for_other_rows(ops, phases):
            return start, ops
    return tangent, OrderedSet()


def _scaled(result: fx.Node, tangent: fx.Node) -> fx.Node:
    add, val = functools.partial(add_op, result.graph, result), tangent.meta["val"]
    zero = add(aten.full.default, [], 0, dtype=val.dtype, device=val.device)
    scale = add(aten.where.self, add(aten.any.default, result), tangent, zero)
    return add(aten.mul.Tensor, result, scale)


def take_gradients_early(graph: fx.Graph, phases: Phases) -> OrderedSet[fx.Node]:
    """Return the ops that forward is now to run, which are marked ``EARLY``."""
    tangents = [
        node
        for node in graph.find_nodes(op="placeholder")
        if node in phases.tangents_closure and not node.meta.get(EXPECTED_ABSENT)
    ]
    if (
        len(tangents) != 1
        or not is_tensor(tangents[0])
        or tangents[0].meta["val"].dim()
    ):
        return OrderedSet()
    tangent, ops = _find_start(tangents[0], phases)
    val = tangent.meta["val"]
    results = [op for op in ops if any(user not in ops for user in op.users)]
    read = (storage_root(x) for op in ops for x in op.all_input_nodes)
    if (
        not any(map(is_costly, ops))
        or max(map(storage_bytes, ops)) < _LEAST_GAIN * sum(map(storage_bytes, results))
        or any(op.meta["val"].dtype == torch.float16 for op in ops)
        or any(
            not x.meta["val"].dim() and x.meta["val"].dtype != val.dtype
            for x in results
        )
        # They would come after a write to an input, or overrule the user's policy.
        or any(map(mutates, graph.nodes))
        or any(map(is_checkpointed, read))
    ):
        return OrderedSet()

    with graph.inserting_before(min(ops)):
        options = {"dtype": val.dtype, "device": val.device}
        one = add_op(graph, min(ops), aten.full.default, [], 1, **options)
    for op in ops:
        op.replace_input_with(tangent, one)
        op.meta[EARLY] = False
    for result in results:
        users = [user for user in result.users if user not in ops]
        with graph.inserting_before(result.next):
            scaled = _scaled(result, tangent)
        for user in users:
            user.replace_input_with(result, scaled)
        storage_root(result).meta[EARLY] = True
    return ops
