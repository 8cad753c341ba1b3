"""
Cuts a program into blocks, each with one local peak of its live bytes.

Forward is cut at its bottlenecks. If only what crosses those cuts is kept, backward
recomputes the rest block by block, and has bottlenecks of its own. The blocks of repeated
layers are equivalent, and whatever is worked out for their representative serves them all.
"""

from __future__ import annotations

import bisect
import itertools
from dataclasses import dataclass, field
from typing import Any, TYPE_CHECKING

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import is_sym_node
from torch.utils._ordered_set import OrderedSet
from ..analysis.flops import count_flops, is_costly
from ..analysis.ops import mutates, op_packet, shape_hint
from ..analysis.phases import closure
from ..analysis.sizes import as_size, shape_of
from ..analysis.values import DECIDES, EARLY, is_checkpointed, is_saveable
from ..memory.timeline import live_bytes
from .program import is_traced_costly


if TYPE_CHECKING:
    from collections.abc import Collection, Sequence

    from .program import Program


aten = torch.ops.aten

# A result that is this many times smaller than its source, such as a softmax's
# denominator over a vocabulary, costs less to keep than to work out again.
_STATISTIC = 256
# A result that passes this many costly steps counts for half its width.
_FAR = 4
# A place this many times as wide as those on both sides, as between a teacher's head
# and its student's, is no bottleneck.
_SPIKE = 8
# Nor is one this many times as wide, as inside a gated MLP, unless a costly step beside it
# makes much more, as attention's scores are.
_INNER = 3
# A matmul is thin if its least size is so many times below the next, and its FLOPs below
# those of one among so many costly steps on either side.
_THIN, _NEAR = 16, 4


@dataclass(eq=False)
class Block:
    in_forward: bool
    # Each comes after those whose results it reads, kept ones included.
    steps: list[fx.Node]
    # Those that run here only because they are needed: ambient, or recomputed.
    borrowed: OrderedSet[fx.Node] = field(default_factory=OrderedSet)
    # The results that something outside reads.
    escaping: OrderedSet[fx.Node] = field(default_factory=OrderedSet)
    # The first equivalent block, and this one's counterpart of each of that one's nodes.
    representative: Any = None
    counterpart: dict[fx.Node, fx.Node] = field(default_factory=dict)


def _spans(program: Program, steps: Sequence[fx.Node]) -> dict[fx.Node, range]:
    """For each result of ``steps``, the places after which a later one still reads it."""
    place = {step: index for index, step in enumerate(steps)}
    return {
        value: range(place[maker], index)
        for index, step in enumerate(steps)
        for value in program.held_by(step, program.ambient)
        if (maker := program.step_of.get(value)) in place
    }


def _totals(
    spans: dict[fx.Node, range], weights: dict[fx.Node, int], n: int
) -> list[int]:
    return live_bytes(
        ((spans[v].start, spans[v].stop, w) for v, w in weights.items()), n
    )


def _is_thin(step: fx.Node) -> bool:
    if op_packet(step) not in (aten.mm, aten.addmm):
        return False
    left, right = (shape_hint(x.meta["val"]) for x in step.args[-2:])  # type: ignore[union-attr]
    least, middle, _ = sorted((*left, right[1]))
    return _THIN * least <= middle


def _costly_places(steps: Sequence[fx.Node]) -> list[int]:
    """Those of the costly steps, without an adapter's or a router's beside larger ones."""
    places = [index for index, step in enumerate(steps) if is_costly(step)]
    flops = [count_flops(steps[place]) for place in places]
    return [
        place
        for at, place in enumerate(places)
        if not _is_thin(steps[place])
        or _THIN * flops[at] > max(flops[max(at - _NEAR, 0) : at + _NEAR + 1])
    ]


def _bottlenecks(
    program: Program,
    steps: Sequence[fx.Node],
    spans: dict[fx.Node, range],
    allowed: Sequence[bool],
) -> list[int]:
    """
    The places to cut: the narrowest between two costly steps, unless it lies further
    above a neighbouring one than below the maximum between them.
    A result counts less the further it goes, so that a skip connection does not hide
    the bottlenecks under it.
    """
    costly = _costly_places(steps)

    def weight(value: fx.Node) -> int:
        span = spans[value]
        passed = bisect.bisect(costly, span.stop) - bisect.bisect(costly, span.start)
        return program.nbytes(value) * _FAR**3 // (_FAR**3 + passed**3)

    width = _totals(spans, {value: weight(value) for value in spans}, len(steps))
    gaps = (
        [place for place in range(*gap) if allowed[place]]
        for gap in itertools.pairwise([0, *costly])
    )
    places = [min(gap, key=width.__getitem__) for gap in gaps if gap]
    while True:
        shallow = OrderedSet[int]()
        for left, right in itertools.pairwise(places):
            low, high = sorted((left, right), key=width.__getitem__)
            if max(width[left : right + 1]) - width[high] < width[high] - width[low]:
                shallow.add(high)
        if not shallow:
            break
        places = [place for place in places if place not in shallow]
    widths = [width[place] for place in places]
    widths += (program.written_bytes(steps[index]) for index in costly[-1:])
    spikes = OrderedSet[int]()
    # A head's gradient may be read by two costly steps, and then crosses two places.
    for count in (1, 2):
        for at in range(1, len(widths) - count):
            beside = max(widths[at - 1], widths[at + count])
            inner, end = widths[at : at + count], [*places, len(steps)][at + count]
            between = (steps[i] for i in costly if places[at - 1] < i <= end)
            made = max(map(program.written_bytes, between))
            if min(inner) > (_SPIKE if made > max(inner) else _INNER) * beside:
                spikes.update(places[at : at + count])
    places = [place for place in places if place not in spikes]
    # Nothing moves past a write.
    writes = [index for index, step in enumerate(steps) if mutates(step)]
    return sorted(OrderedSet([*places, *writes, *(index - 1 for index in writes)]))


def _cut(steps: Sequence[fx.Node], places: Sequence[int]) -> list[list[fx.Node]]:
    ends = itertools.pairwise([0, *(place + 1 for place in places), len(steps)])
    return [list(steps[start:stop]) for start, stop in ends if start < stop]


def _signature(node: fx.Node) -> Any:
    val = node.meta.get("val")
    if isinstance(val, torch.Tensor) and val.layout == torch.strided:
        return val.dtype, val.device, shape_of(val), tuple(map(as_size, val.stride()))
    return as_size(val) if is_sym_node(node) else None


class Blocks:
    def __init__(self, program: Program) -> None:
        self.program = program
        # The results of forward that backward's blocks read as they are.
        self.kept: OrderedSet[fx.Node] = OrderedSet()
        self.all = [*self._forward_blocks(), *self._backward_blocks()]

        outside = self.kept | program.returned
        for block in self.all:
            inside = OrderedSet(block.steps)
            outside.update(
                value
                for step in block.steps
                for value in program.sources[step]
                if program.step_of.get(value) not in inside
            )
        classes: dict[Any, tuple[Block, Collection[fx.Node]]] = {}
        for block in self.all:
            own = (step for step in block.steps if step not in block.borrowed)
            results = (value for step in own for value in program.results[step])
            block.escaping.update(value for value in results if value in outside)
            key, nodes = self._describe(block)
            block.representative, first_nodes = classes.setdefault(key, (block, nodes))
            block.counterpart = dict(zip(first_nodes, nodes))
        self.representatives = [block for block, _ in classes.values()]

    def _forward_blocks(self) -> list[Block]:
        program, steps = self.program, self.program.forward
        spans = _spans(program, steps)
        # A head and its early gradients are one block: that is what they are for.
        early = [step for step in steps if EARLY in step.meta]
        kept_bytes = sum(program.nbytes(step) for step in early if step.meta[EARLY])

        def wide_sources(value: fx.Node) -> list[fx.Node]:
            step = program.step_of[value]
            is_head = is_traced_costly(step)
            read = () if is_head else program.held_by(step, program.ambient)
            return [v for v in read if v in spans and program.nbytes(v) > kept_bytes]

        read = (v for step in early for v in wide_sources(step))
        wide = dict.fromkeys(closure(read, wide_sources), 1)
        allowed = [not count for count in _totals(spans, wide, len(steps))]
        places = _bottlenecks(program, steps, spans, allowed)

        # Experts' results go back into the tokens' order, which no loop follows. Were they
        # recomputed for that, all that is inside the experts would wait for their backward.
        splits = (
            (x, split) for x in filter(is_costly, steps) for split in program.splits(x)
        )
        last_experts = {
            split.offsets: x for x, split in splits if split.offsets
        }.values()

        def is_worth_keeping(value: fx.Node) -> bool:
            if value in last_experts:
                return True
            span = spans.get(value, range(0))
            sources = program.sources[program.step_of[value]]
            widest = max((program.nbytes(v) for v in sources if v in spans), default=0)
            return (
                bisect.bisect_left(places, span.start)
                < bisect.bisect_left(places, span.stop)
            ) or 0 < _STATISTIC * program.nbytes(value) <= widest

        for step in steps:
            self.kept.update(
                value
                for value in program.results[step]
                if step in program.impure
                or (DECIDES in step.meta and is_saveable(value))
                or value.meta.get(EARLY)
                or (
                    is_saveable(value)
                    and not is_checkpointed(value)
                    and is_worth_keeping(value)
                )
            )
        blocks = []
        for part in _cut(steps, places):
            order = program.borrowing(part, program.ambient)
            blocks.append(Block(True, order, OrderedSet(order) & program.ambient))
        return blocks

    def _backward_blocks(self) -> list[Block]:
        program = self.program
        own = OrderedSet(program.backward)

        def is_pending(value: fx.Node) -> bool:
            return value not in self.kept and program.step_of[value] not in own

        steps = program.on_demand(own, is_pending)
        # What is kept comes from forward, even if its step runs again for another result.
        spans = {v: s for v, s in _spans(program, steps).items() if v not in self.kept}
        # A cut makes the next block recompute what it shares with this one.
        dear: dict[fx.Node, int] = {}
        costly = OrderedSet(steps[place] for place in _costly_places(steps))
        for step in steps:
            if step not in own and (
                step in costly or any(v in dear for v in program.sources[step])
            ):
                results = program.results[step]
                dear.update((v, 1) for v in results if v in spans and is_pending(v))
        shared = _totals(spans, dear, len(steps))
        allowed = [step in own and not count for step, count in zip(steps, shared)]

        blocks = []
        for part in _cut(steps, _bottlenecks(program, steps, spans, allowed)):
            if own_steps := [step for step in part if step in own]:
                borrowed = OrderedSet(program.on_demand(own_steps, is_pending)) - own
                order = program.borrowing(own_steps, borrowed)
                blocks.append(Block(False, order, OrderedSet(order) - own))
        return blocks

    def _describe(self, block: Block) -> tuple[Any, Collection[fx.Node]]:
        """A key that is equal for blocks that do the same, and the nodes in its order."""
        program, inside = self.program, OrderedSet(block.steps)
        index: dict[fx.Node, int] = {}
        key: list[Any] = [block.in_forward]

        def visit(node: fx.Node) -> str:
            if node not in index:
                what = None
                if node.op == "call_function" and not is_sym_node(node):
                    if node in program.free or node in inside:
                        arguments = fx.map_arg((node.args, node.kwargs), visit)
                        what = node.target, repr(arguments), node in program.impure
                index[node] = len(index)
                roles = (
                    node in block.escaping,
                    node in block.borrowed,
                    node in self.kept,
                )
                key.append((what, _signature(node), roles))
            return f"%{index[node]}"

        for step in block.steps:
            for value in program.results[step]:
                visit(value)
                key.append(value.args[1] if value is not step else None)
        return tuple(key), index.keys()
