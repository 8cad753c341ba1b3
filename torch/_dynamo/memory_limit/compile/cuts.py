"""
Says where to cut a Dynamo graph into stages, each of which becomes an autograd node.

A compiled backward returns all of its gradients at once. Those of a stage leave as
soon as it ends: they are accumulated, or consumed by an optimizer in a hook. The cost
is that what crosses a cut is alive until backward gets there, so cuts go at the
graph's bottlenecks.
"""

from __future__ import annotations

import bisect
import itertools
import math
import operator
from typing import Any, TYPE_CHECKING

import torch
from torch import fx
from torch._functorch._activation_checkpointing.analysis.ops import tensor_bytes
from torch._functorch._activation_checkpointing.memory.timeline import live_bytes
from torch._functorch._activation_checkpointing.safety.recompute_rules import (
    COLLECTIVE_NAMESPACES,
)
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.multiprocessing.reductions import StorageWeakRef


if TYPE_CHECKING:
    from collections.abc import Iterator


# split_module enters these again in each stage.
_AUTOCAST = torch.amp._enter_autocast, torch.amp._exit_autocast
_NOT_OPS = "placeholder", "get_attr", "output"


def _value(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _gradient_bytes(ops: list[fx.Node]) -> list[int]:
    """For each op, the gradients of the leaves that it is the first to read."""
    seen: set[fx.Node] = set()
    sizes = []
    for op in ops:
        first = [x for x in op.all_input_nodes if x.op in _NOT_OPS and x not in seen]
        seen.update(first)
        leaves = (x for x in map(_value, first) if isinstance(x, torch.nn.Parameter))
        sizes.append(sum(tensor_bytes(leaf) for leaf in leaves if leaf.requires_grad))
    return sizes


def _crossing_bytes(node: fx.Node) -> float:
    value = _value(node)
    if node.target in _AUTOCAST:
        return 0
    if not isinstance(value, (torch.Tensor, torch.SymInt)):
        return math.inf
    if free_unbacked_symbols(value):
        return math.inf
    return tensor_bytes(value) if isinstance(value, torch.Tensor) else 0


def _communicates(op: fx.Node) -> bool:
    owner = op.graph.owning_module
    named = (x for x in op.all_input_nodes if x.op == "get_attr")
    bodies = (operator.attrgetter(str(x.target))(owner) for x in named)
    return (
        str(op.target).partition(".")[0] in COLLECTIVE_NAMESPACES
        or hasattr(_value(op), "device_mesh")
        or any(
            _communicates(inner)
            for body in bodies
            if isinstance(body, fx.GraphModule)
            for inner in body.graph.nodes
        )
    )


def _unbreakable(ops: list[fx.Node]) -> Iterator[tuple[int, int]]:
    """Pairs of ops that must be in one stage, though no value shows it."""
    writes: dict[StorageWeakRef, list[int]] = {}
    switches = []
    grad_off_since = None
    for index, op in enumerate(ops):
        value = _value(op.args[0] if op.target is operator.setitem else op)  # type: ignore[arg-type]
        if op.target is torch._C._set_grad_enabled:
            if grad_off_since is not None:
                yield grad_off_since, index
            grad_off_since = None if op.args[0] else index
        elif isinstance(value, torch.Tensor):
            # A later stage may not overwrite what an earlier one could have saved.
            if value._version and torch._C._has_storage(value):
                storage = StorageWeakRef(value.untyped_storage())
                writes.setdefault(storage, []).append(index)
        elif op.target not in _AUTOCAST and all(
            source.op not in _NOT_OPS and _value(source) is None
            for source in (op, *op.all_input_nodes)
        ):
            switches.append(index)  # It can only be there to change global state.
    if grad_off_since is not None:
        yield grad_off_since, len(ops) - 1
    # Ranks cut by their own sizes. DDP reduces a stage's gradients as it ends, which must
    # be on the same side of each of the graph's collectives on all ranks.
    for index in itertools.islice(
        (i for i, x in enumerate(ops) if _communicates(x)), 1
    ):
        yield index, len(ops) - 1
    for indices in filter(None, (switches, *writes.values())):
        yield indices[0], indices[-1]


def cut_widths(ops: list[fx.Node]) -> list[float]:
    """The bytes that a cut after each op would pin; infinite where there can be none."""
    place = {op: index for index, op in enumerate(ops)}
    spans = [(first, last, math.inf) for first, last in _unbreakable(ops)]
    for index, op in enumerate(ops):
        last = max((place.get(user, index) for user in op.users), default=index)
        spans.append((index, last, _crossing_bytes(op)))
    pinned = live_bytes((s for s in spans if s[2] < math.inf), len(ops))  # type: ignore[misc]
    barred = live_bytes(((a, b, 1) for a, b, n in spans if n == math.inf), len(ops))
    return [math.inf if bars else nbytes for nbytes, bars in zip(pinned, barred)][:-1]


def pinned_bytes(ops: list[fx.Node], cuts: tuple[int, ...]) -> float:
    """What crosses any of ``cuts``. A mask that crosses all of them counts once."""
    stage_of = {op: bisect.bisect_left(cuts, i) for i, op in enumerate(ops)}
    return sum(
        _crossing_bytes(op)
        for op, stage in stage_of.items()
        if any(stage_of.get(user, stage) != stage for user in op.users)
    )


def _cuts(widths: list[float], totals: list[int], stage_bytes: int) -> list[int]:
    """The narrowest places that give stages a half to all of ``stage_bytes``."""
    places = [i for i, width in enumerate(widths) if width < math.inf]
    places = [i for i in places if 0 < totals[i] < totals[-1]]
    before = [totals[i] for i in places]
    cuts, done_bytes = [], 0
    while totals[-1] - done_bytes > stage_bytes:
        low = bisect.bisect_left(before, done_bytes + stage_bytes / 2)
        high = bisect.bisect_right(before, done_bytes + stage_bytes)
        if low >= high:
            # One parameter is larger than a stage. Cut just before it, or just after.
            low = bisect.bisect_right(before, done_bytes)
            if low == len(places):
                break
            high = max(high, bisect.bisect_right(before, before[low]))
        cuts.append(min(reversed(places[low:high]), key=widths.__getitem__))
        done_bytes = totals[cuts[-1]]
    return cuts


def ops_of(gm: fx.GraphModule) -> list[fx.Node]:
    return [node for node in gm.graph.nodes if node.op not in _NOT_OPS]


def gradient_cuts(
    gm: fx.GraphModule, limit_bytes: int, calls: int = 1
) -> tuple[int, ...]:
    """
    The position of the last op of each stage but the last. Each of ``calls`` that wait for
    their backward holds what crosses a cut, and only one at a time has gradients.
    """
    ops = ops_of(gm)
    totals = list(itertools.accumulate(_gradient_bytes(ops))) or [0]
    # Weights, their gradients and Adam's state take four times the total. A stage's
    # gradients are small enough at an eighth of what that leaves.
    stage_bytes = max(limit_bytes // 50, (limit_bytes - 4 * totals[-1]) // 8, 1)
    if totals[-1] <= stage_bytes:
        return ()
    widths = cut_widths(ops)

    def held_bytes(cuts: list[int]) -> float:
        ends = [0, *(totals[cut] for cut in cuts), totals[-1]]
        largest = max(end - start for start, end in itertools.pairwise(ends))
        return largest + calls * sum(widths[cut] for cut in cuts)

    candidates: list[list[int]] = [[]]
    while stage_bytes < totals[-1]:
        candidates.append(_cuts(widths, totals, stage_bytes))
        stage_bytes += stage_bytes // 4 + 1
    return tuple(min(candidates, key=held_bytes))
