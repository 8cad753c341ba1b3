"""
The ways to run one block, from untiled to the lowest peak, each with its cost in time.

Regions are added one at a time around the step at which the block peaks. Peaks here are
estimates that serve to choose. That of a whole tiled graph is predicted afterwards.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple, TYPE_CHECKING

from torch import fx
from torch._higher_order_ops.tile_loop import accumulator_dtype
from torch.utils._ordered_set import OrderedSet
from ..analysis.axes import Axis
from ..analysis.flops import count_flops
from ..analysis.sizes import shape_of
from ..analysis.timing import device_of, tail_seconds
from ..analysis.values import IN_PLACE
from ..memory.timeline import Lifetime, live_bytes
from .fallback import dispensable
from .regions import aliases, Region, RegionFinder


if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from ..memory.backend import BackendModel
    from ..memory.records import Op
    from .blocks import Block
    from .program import Program


Items = tuple[fx.Node | Region, ...]

_COUNTS = [2**power for power in range(1, 9)]
_MOST_REGIONS = 6
# How many of the widest results lend their axes, and how many first regions are kept.
_SEEDS = 4
_FIRST_REGIONS = 4


class Option(NamedTuple):
    # The steps and regions of the representative block, in order.
    items: Items
    count: int
    peak_bytes: int = 0
    # The time that tiles add, in seconds.
    overhead: float = 0


def tile_size(region: Region, count: int) -> int:
    """The length of a tile, for about ``count`` of them. A divisor needs no padding."""
    length = region.example_length
    size = -(-length // count)
    for near in range(size, size * 3 // 4, -1):
        if length % near == 0:
            return near
    return size if size < 32 else size // 8 * 8


def accumulator_bytes(value: fx.Node, nbytes: int) -> int:
    dtype = value.meta["val"].dtype
    return nbytes // dtype.itemsize * accumulator_dtype(dtype).itemsize


def _steps(items: Sequence[fx.Node | Region]) -> list[fx.Node]:
    return [s for x in items for s in (x.placements if isinstance(x, Region) else (x,))]


def _key(items: Items) -> tuple[object, ...]:
    return tuple(
        (x.operands, *x.placements) if isinstance(x, Region) else x for x in items
    )


class OptionFinder:
    """``ops`` has the backend's facts about each step. Smaller gains are not pursued."""

    def __init__(
        self,
        program: Program,
        ops: dict[fx.Node, Op],
        backend: BackendModel,
        block: Block,
        least_gain_bytes: int,
    ) -> None:
        self.program, self.ops, self.backend, self.block = program, ops, backend, block
        self.least_gain_bytes = least_gain_bytes
        self._tails: dict[fx.Node, float] = {}

    def untiled(self) -> Option:
        items = tuple(self.block.steps)
        return Option(items, 1, max(self._profile(items, 1)), 0)

    def options(self) -> list[Option]:
        """In order of falling peak and rising overhead. The first is untiled."""
        best = [self.untiled()]
        found: list[Option] = []
        with dispensable():
            for first in self._with_a_region_more(best[0].items)[:_FIRST_REGIONS]:
                with dispensable():
                    found += self._with_counts(first)
        for option in sorted(found, key=lambda o: (o.overhead, o.peak_bytes)):
            if option.peak_bytes + self.least_gain_bytes < best[-1].peak_bytes:
                best.append(option)
        return best

    def _with_counts(self, first: Items) -> Iterator[Option]:
        for items, count in itertools.product(self._completions(first), _COUNTS):
            if overhead := self._overhead(items, count):
                yield Option(items, count, max(self._profile(items, count)), overhead)

    def _completions(self, items: Items) -> Iterator[Items]:
        for _ in range(_MOST_REGIONS):
            yield items
            if not (better := self._with_a_region_more(items)):
                break
            items = better[0]

    def _rank(self, items: Items) -> list[int]:
        return sorted(self._profile(items, _COUNTS[-1]), reverse=True)

    def _with_a_region_more(self, items: Items) -> list[Items]:
        """The ways to lower the highest step, if it is in no region. The lowest first."""
        program, steps = self.program, _steps(items)
        profile = self._profile(items, _COUNTS[-1])
        place = profile.index(max(profile))
        if (highest := steps[place]) not in items:
            return []
        at = items.index(highest)
        ends = [i for i, item in enumerate(items) if isinstance(item, Region)]
        start = max((i + 1 for i in ends if i < at), default=0)
        stop = min((i for i in ends if i > at), default=len(items))

        def read_by(readers: Sequence[fx.Node]) -> OrderedSet[fx.Node]:
            return OrderedSet(v for step in readers for v in program.sources[step])

        needed = self.block.escaping | read_by(_steps(items[stop:]))
        made = [v for step in steps[: place + 1] for v in program.results[step]]
        later = read_by(steps[place:]) | OrderedSet(program.results[highest])
        alive = [value for value in made if value in later and program.nbytes(value)]
        wide = sorted(alive, key=program.nbytes, reverse=True)[:_SEEDS]
        # One that is freed by then may be the only one to show batch and tokens apart.
        by_shapes = {frozenset(map(shape_of, aliases(value))): value for value in made}
        wide += sorted(by_shapes.values(), key=program.nbytes, reverse=True)[:_SEEDS]
        finder = RegionFinder(program, self.block, _steps(items[start:stop]), needed)
        ways = [
            (*items[:start], *run, *items[stop:])
            for run in finder.around(highest, [*wide, *program.results[highest]])
        ]
        ways = list({_key(way): way for way in ways}.values())
        ranks = []
        for index, way in enumerate(ways):
            with dispensable():
                ranks.append((self._rank(way), index))
        to_beat = sorted(profile, reverse=True)
        return [ways[index] for rank, index in sorted(ranks) if rank < to_beat]

    def _profile(self, items: Items, count: int) -> list[int]:
        """The bytes that the block has allocated and not freed, at each step."""
        program, steps = self.program, _steps(items)
        lifetimes: list[Lifetime] = []

        def hold(first: int, last: int, nbytes: float) -> None:
            lifetimes.append((first, last + 1, int(nbytes)))

        place = {step: index for index, step in enumerate(steps)}
        loops: dict[fx.Node, tuple[Region, int, int, float]] = {}
        stored = OrderedSet(self.block.escaping)
        for region in (item for item in items if isinstance(item, Region)):
            first = place[next(iter(region.placements))]
            last = first + len(region.placements) - 1
            share = tile_size(region, count) / region.example_length
            loops.update(dict.fromkeys(region.placements, (region, first, last, share)))
            stored.update(region.exports)
            for node, axis in region.operands:
                stored.update(
                    program.sources[node] if node in program.free else (node,)
                )
                if axis not in (None, Axis(0)):  # Its tiles are copies.
                    hold(first, last, share * program.nbytes(node))

        last_read = dict.fromkeys(self.block.escaping, len(steps) - 1)
        for index, step in reversed(list(enumerate(steps))):
            region, first, last, share = loops.get(step, (None, index, index, 1))
            results, op = program.results[step], self.ops.get(step)
            until = index
            if IN_PLACE in step.meta or (
                self._is_inlined(op) and stored.isdisjoint(results)
            ):
                until = max(last_read.get(value, index) for value in results)
                results = results[:0]
            for value in results:
                nbytes, stop = program.nbytes(value), last_read.get(value, index)
                axis = region.placements[step].writes.get(value) if region else None
                if region and value in region.exports:
                    hold(first, max(stop, last), nbytes)
                    if not isinstance(axis, Axis):
                        hold(first, last, accumulator_bytes(value, nbytes) - nbytes)
                    stop = last
                hold(index, stop, nbytes * (share if isinstance(axis, Axis) else 1))
            hold(index, index, share * (op.workspace_bytes if op else 0))
            for value in program.sources[step]:
                outside = region and program.step_of.get(value) not in region.placements
                stop = last if outside else until
                last_read[value] = max(last_read.get(value, 0), stop)
        return live_bytes(lifetimes, len(steps))[:-1]

    def _is_inlined(self, op: Op | None) -> bool:
        if op is None:
            return False
        return (
            op.inlined_in_forward if self.block.in_forward else op.inlined_in_backward
        )

    def _overhead(self, items: Items, count: int) -> float:
        """
        Each tile launches every kernel and waits for its tail, reads the weights and adds
        to the sums. Tiled operands and results are copied once.
        """
        total, nbytes = 0.0, self.program.nbytes
        for region in (item for item in items if isinstance(item, Region)):
            device = self.backend.describe(device_of(region.operands[0].node))
            tiles = -(-region.example_length // tile_size(region, count))
            fused = sum(self._is_inlined(self.ops.get(s)) for s in region.placements)
            kernels = len(region.placements) - fused
            kernels += len(region.operands) + 2 * len(region.exports)
            moved = sum(
                nbytes(node) * (tiles - 1 if axis is None else 2 * (axis != Axis(0)))
                for node, axis in region.operands
            )
            moved += sum(
                nbytes(value) * (2 if isinstance(axis, Axis) else 4 * tiles)
                for value, axis in region.exports.items()
            )
            total += tiles * kernels * device.launch_seconds
            total += moved / device.memory_bandwidth
            total += (tiles - 1) * sum(
                self._tail_seconds(step)
                for step, placement in region.placements.items()
                if any(isinstance(axis, Axis) for axis in placement.writes.values())
            )
        return total

    def _tail_seconds(self, step: fx.Node) -> float:
        if step not in self._tails:
            device = self.backend.describe(device_of(step))
            flops = count_flops(step) if device.multiprocessors else 0
            self._tails[step] = flops and tail_seconds(step, flops, device)
        return self._tails[step]
