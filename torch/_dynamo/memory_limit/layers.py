"""
Finds where the layers of a Dynamo graph begin.

Tensors are offloaded between autograd nodes, so a graph that holds many layers is cut into
one stage for each. Equal layers give equal stages, which are planned and compiled once.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from typing import Any, TYPE_CHECKING

import torch
from torch._functorch._activation_checkpointing.analysis.ops import tensor_bytes
from .offload_plan import SLACK
from .split import cut_widths, ops_of
from .storages import Use


if TYPE_CHECKING:
    from torch import fx
    from .graphs import Graph
    from .storages import Snapshot


# A layer makes at least so many times the bytes that cross into it. A projection does not.
_LEAST_GROWTH = 6


def _made_bytes(op: fx.Node) -> int:
    value = op.meta.get("example_value")
    is_new = isinstance(value, torch.Tensor) and not value._is_view()
    return tensor_bytes(value) if is_new else 0


def layer_cuts(gm: fx.GraphModule) -> dict[int, int]:
    """The position of the op before each layer, and the bytes that cross there."""
    ops = ops_of(gm)
    stacks = [list(op.meta.get("nn_module_stack", {}).items()) for op in ops]
    calls: dict[Any, set[str]] = defaultdict(set)
    for call, (_, kind) in itertools.chain(*stacks):
        calls[kind].add(call)
    # An op's layer is the outermost module around it of a class that is called again.
    starts: dict[tuple[str, Any], int] = {}
    made_bytes: Counter[Any] = Counter()
    counts: Counter[Any] = Counter()
    for position, (op, stack) in enumerate(zip(ops, stacks)):
        repeated = ((call, kind) for call, (_, kind) in stack if len(calls[kind]) > 1)
        if layer := next(repeated, None):
            starts.setdefault(layer, position)
            made_bytes[layer[1]] += _made_bytes(op)
            counts[layer[1]] += 1
    widths = cut_widths(ops) if starts else []
    cuts: dict[Any, dict[int, int]] = defaultdict(dict)
    for (_, kind), position in starts.items():
        if position and widths[position - 1] < math.inf:
            cuts[kind][position - 1] = int(widths[position - 1])
    kinds = [k for k in cuts if made_bytes[k] >= _LEAST_GROWTH * sum(cuts[k].values())]
    if 2 * sum(counts[kind] for kind in kinds) < len(ops):
        return {}
    return dict(sorted(cut for kind in kinds for cut in cuts[kind].items()))


def host_for_layers(graphs: list[Graph], lowest: Snapshot, capacity_bytes: int) -> int:
    """For graphs that a host would have had cut into layers: all layers' inputs, or 0."""
    widths = [
        n for graph in graphs for n in graph.layer_widths * max(graph.most_calls, 1)
    ]
    saved_bytes = sum(
        n for use, n in lowest.bytes_of.items() if not isinstance(use, Use)
    )
    # One layer's input is in use, and another's on its way.
    nbytes = lowest.nbytes - saved_bytes + 2 * max(widths, default=0)
    return int(SLACK * sum(widths)) if nbytes <= capacity_bytes else 0
