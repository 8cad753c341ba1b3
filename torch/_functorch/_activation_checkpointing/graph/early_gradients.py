"""
Takes a head's gradients in forward, while each tile of its logits still exists.

Backward is linear in the gradient of a scalar loss. So its first ops can run on a
gradient of 1, and their narrow results be scaled later. The head is then tiled without
being recomputed. Not in float16, where a loss scale keeps those ops from underflow.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch._functorch._activation_checkpointing.graph.flops import is_costly
from torch._functorch._activation_checkpointing.graph.program import mutates
from torch._functorch._activation_checkpointing.graph.rewrites import add_op
from torch._functorch._activation_checkpointing.graph.values import (
    EARLY,
    EXPECTED_ABSENT,
    is_checkpointed,
    is_tensor,
    storage_bytes,
    storage_root,
)
from torch._functorch._activation_checkpointing.graph.zeros import is_linear
from torch.utils._ordered_set import OrderedSet


if TYPE_CHECKING:
    from torch import fx
    from torch._functorch._activation_checkpointing.graph.phases import Phases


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
    tangent, val = tangents[0], tangents[0].meta["val"]
    ops = _up_to_costly_ops(tangent, phases)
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
        with graph.inserting_after(result):
            scaled = add_op(graph, result, aten.mul.Tensor, result, tangent)
        for user in users:
            user.replace_input_with(result, scaled)
        storage_root(result).meta[EARLY] = True
    return ops
