"""
Finds where the layers of a Dynamo graph begin.

A graph that holds many is cut into one stage for each. Equal layers give equal stages, which
are searched and compiled once, and tensors can leave for the host between them.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from typing import Any, TYPE_CHECKING

import torch
from torch._functorch._activation_checkpointing.analysis.ops import tensor_bytes
from .cuts import cut_widths, ops_of, pinned_bytes


if TYPE_CHECKING:
    from torch import fx


# A layer makes at least so many times the bytes that cross into it. A projection does not.
_LEAST_GROWTH = 6
# A kind of layer is compiled for up to three plans, and its first call is often unlike the
# others. So fewer layers are compiled sooner as one graph.
_LEAST_LAYERS = 6
# On its leanest plan, a layer runs in about so many times the bytes of its input.
_WORKING_WIDTHS = 8
# The share of the free memory that this and all that the cuts pin may take.
_PINNED_SHARE = 0.6


def _made_bytes(op: fx.Node) -> int:
    value = op.meta.get("example_value")
    is_new = isinstance(value, torch.Tensor) and not value._is_view()
    return tensor_bytes(value) if is_new else 0


def layer_cuts(gm: fx.GraphModule) -> dict[int, int]:
    """The positions of the ops before each layer and after the last, with what crosses there."""
    ops = ops_of(gm)
    stacks = [list(op.meta.get("nn_module_stack", {}).items()) for op in ops]
    calls: dict[Any, set[str]] = defaultdict(set)
    for call, (_, kind) in itertools.chain(*stacks):
        calls[kind].add(call)
    # An op's layer is the outermost module around it of a class that is called again.
    starts: dict[tuple[str, Any], int] = {}
    ends: dict[Any, int] = {}
    made_bytes: Counter[Any] = Counter()
    counts: Counter[Any] = Counter()
    for position, (op, stack) in enumerate(zip(ops, stacks)):
        repeated = ((call, kind) for call, (_, kind) in stack if len(calls[kind]) > 1)
        if layer := next(repeated, None):
            starts.setdefault(layer, position)
            ends[layer[1]] = position
            made_bytes[layer[1]] += _made_bytes(op)
            counts[layer[1]] += 1
    widths = cut_widths(ops) if starts else []
    cuts: dict[Any, dict[int, int]] = defaultdict(dict)
    for (_, kind), position in starts.items():
        if position and widths[position - 1] < math.inf:
            cuts[kind][position - 1] = int(widths[position - 1])
    # A last norm or a head is of a class that the layers use too, but is no layer.
    stacked = Counter(kind for _, kind in starts)
    kinds = [
        kind
        for kind, own in cuts.items()
        if stacked[kind] > 1 and made_bytes[kind] >= _LEAST_GROWTH * sum(own.values())
    ]
    if 2 * sum(counts[kind] for kind in kinds) < len(ops):
        return {}
    found = {place: nbytes for kind in kinds for place, nbytes in cuts[kind].items()}
    for kind in kinds:
        if (end := ends[kind]) < len(widths) and widths[end] <= max(
            cuts[kind].values()
        ):
            found[end] = int(widths[end])
    return dict(sorted(found.items()))


def is_worth_cutting(gm: fx.GraphModule, cuts: dict[int, int], free_bytes: int) -> bool:
    """
    A plan for a whole graph can recompute a layer's input too, and sums the gradients of a
    tied weight in place. So under the tightest limits, the graph stays whole.
    """
    if len(cuts) <= _LEAST_LAYERS:
        return False
    inputs = (
        x.meta.get("example_value") for x in gm.graph.find_nodes(op="placeholder")
    )
    trained = (x for x in inputs if torch.is_tensor(x) and x.requires_grad)
    nbytes = pinned_bytes(ops_of(gm), tuple(cuts)) + _WORKING_WIDTHS * max(
        cuts.values()
    )
    nbytes += 2 * max(map(tensor_bytes, trained), default=0)
    return nbytes <= _PINNED_SHARE * free_bytes
