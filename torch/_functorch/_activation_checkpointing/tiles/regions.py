"""
Finds the steps around a given one that can run together, one tile at a time.

An axis is propagated from a wide result to its maker and readers, and on from those. Of
the steps reached, a region takes those that can run without waiting for a whole
tensor of the region: not a reader of a sum, and not a reader along another axis.
"""

from __future__ import annotations

import functools
import heapq
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple, TYPE_CHECKING

from torch.fx.experimental.proxy_tensor import is_sym_node
from torch.utils._ordered_set import OrderedSet
from ..analysis.axes import Axis, into_view, out_of_view, viewed
from ..analysis.phases import closure
from ..analysis.sizes import (
    as_size,
    exact_quotient,
    is_dense,
    shape_of,
    Size,
    symbols_in,
)
from ..analysis.values import is_tensor, is_view
from ..compat import size_hint
from ..plan import RegionSpec
from ..transforms.parts import Part
from .fallback import dispensable


if TYPE_CHECKING:
    from collections.abc import Collection, Iterable, Iterator, Sequence

    import torch
    from torch import fx
    from ..analysis.axis_rules import Split
    from .blocks import Block
    from .program import Program


class Placement(NamedTuple):
    """How one step runs on tiles."""

    split: Split
    # The size of what lies outside of the axis in each tiled dim.
    outer: Size
    # By tensor argument: its axis, and the part behind its views that gives it.
    reads: dict[fx.Node, tuple[Axis | None, Part]]
    # By result: its axis, or the kind of port through which it leaves.
    writes: dict[fx.Node, Axis | str]


@dataclass(frozen=True, eq=False)
class Region:
    # The length of its axis.
    extent: int | torch.SymInt
    # Its steps, in order.
    placements: dict[fx.Node, Placement]
    # What it reads from outside, and the results that are read outside.
    operands: tuple[Part, ...]
    exports: dict[fx.Node, Axis | str]

    @functools.cached_property
    def length(self) -> Size:
        return as_size(self.extent)

    @functools.cached_property
    def example_length(self) -> int:
        return size_hint(self.extent)

    def read_as(self, offsets: bool) -> OrderedSet[Part]:
        """What steps read as positions along the axis, or else what they read otherwise."""
        return OrderedSet(
            part
            for split, _, reads, _ in self.placements.values()
            for arg, (_, part) in reads.items()
            if (arg is split.offsets) == offsets
        )


def aliases(value: fx.Node) -> Iterable[fx.Node]:
    """``value`` and its views, whose dims show the axes that it has."""
    return filter(is_tensor, closure([value], lambda node: filter(is_view, node.users)))


def _behind_views(node: fx.Node, axis: Axis | None, length: Size) -> Part:
    while found := out_of_view(node, axis, length):
        node, axis = found
    return Part(node, axis)


class RegionFinder:
    """Searches a run of ``block``'s steps. ``needed`` are the results read after it."""

    def __init__(
        self,
        program: Program,
        block: Block,
        steps: Sequence[fx.Node],
        needed: Collection[fx.Node],
    ) -> None:
        self.program, self.steps, self.needed = program, steps, needed
        self._place = {step: index for index, step in enumerate(steps)}
        self._inside = OrderedSet(block.steps)
        self._readers: dict[fx.Node, list[fx.Node]] = {}
        # Each step runs after these: its producers, and the last ordered step.
        self._before: dict[fx.Node, list[fx.Node]] = {}
        ordered: list[fx.Node] = []
        for step in steps:
            for value in program.sources[step]:
                self._readers.setdefault(value, []).append(step)
            self._before[step] = [
                p for p in program.producers(step) if p in self._place
            ]
            if step in program.ordered:
                self._before[step] += ordered
                ordered = [step]

    def around(
        self, step: fx.Node, wide: Iterable[fx.Node]
    ) -> Iterator[list[fx.Node | Region]]:
        """The run with a region that has ``step``, for each axis of the ``wide`` results."""
        tried: OrderedSet[tuple[fx.Node, Axis | str, Size]] = OrderedSet()
        for value in wide:
            for axis, extent in self._axes_of(value):
                length = as_size(extent)
                if (value, axis, length) in tried:
                    continue
                runs = []
                with dispensable():
                    placements = self._propagate(value, axis, length)
                    for *_, writes in placements.values():
                        tried.update((v, a, length) for v, a in writes.items())
                    for members in self._members(step, placements):
                        ordered = (s for s in self.steps if s in members)
                        if region := self._region(ordered, placements, extent):
                            runs.append(self._arranged(step, region))
                yield from runs

    def rebuilt(self, spec: RegionSpec) -> Region:
        """The region that ``describe`` gave ``spec`` for. The run is a whole block."""
        placements: dict[fx.Node, Any] = {}
        for position, split_index, outer in spec.steps:
            step = self.steps[position]
            split = self.program.splits(step)[split_index]
            placements[step] = self._placed(step, split, outer, spec.length)
        return self._region(placements, placements, self._symint(spec.length))  # type: ignore[return-value]

    def describe(self, region: Region) -> RegionSpec:
        steps = tuple(
            (self._place[step], self.program.splits(step).index(p.split), p.outer)
            for step, p in region.placements.items()
        )
        return RegionSpec(region.length, steps)

    def _symint(self, size: Size) -> int | torch.SymInt:
        if isinstance(size, int):
            return size
        shape_env = next(iter(self.program.symbols.values())).meta["val"].node.shape_env
        return shape_env.create_symintnode(size, hint=None)

    def _axes_of(self, value: fx.Node) -> Iterator[tuple[Axis, int | torch.SymInt]]:
        for alias in aliases(value):
            for dim, extent in enumerate(alias.meta["val"].shape):
                if size_hint(extent) > 1:
                    node, axis = _behind_views(alias, Axis(dim), as_size(extent))
                    if node is value and axis:
                        yield axis, extent

    def _propagate(
        self, seed: fx.Node, axis: Axis, length: Size
    ) -> dict[fx.Node, Placement]:
        # A step takes the first split that reaches it, so wide results go first.
        placements: dict[fx.Node, Placement] = {}
        ticket = itertools.count()
        heap, seen = [(0, next(ticket), seed, axis)], OrderedSet([(seed, axis)])
        while heap:
            *_, value, axis = heapq.heappop(heap)
            maker = self.program.step_of.get(value)
            for step in (maker, *self._readers.get(value, ())):
                if step not in self._place or step in placements:
                    continue
                placement = self._placement(step, value, axis, length)
                if placement is None:
                    continue
                placements[step] = placement
                reads = (part for _, part in placement.reads.values())
                for node, found in (*reads, *placement.writes.items()):
                    if isinstance(found, Axis) and (node, found) not in seen:
                        seen.add((node, found))
                        nbytes = self.program.nbytes(node)
                        heapq.heappush(heap, (-nbytes, next(ticket), node, found))
        return placements

    def _placement(
        self, step: fx.Node, value: fx.Node, axis: Axis, length: Size
    ) -> Placement | None:
        """How ``step`` runs if it makes or reads ``value`` in tiles along ``axis``."""
        if step in self.program.impure or not self._has_known_sizes(step):
            return None
        makes = self.program.step_of.get(value) is step
        for split in self.program.splits(step):
            if makes:
                index = 0 if value is step else value.args[1]
                found = [axis] if split.writes[index] == axis.dim else []  # type: ignore[index]
            else:
                axes = (
                    (self._seen_in(a, value, axis, length), d) for a, d in split.reads
                )
                found = [seen for seen, dim in axes if seen and seen.dim == dim]
            if found:
                return self._placed(step, split, found[0].outer, length)
        return None

    def _has_known_sizes(self, step: fx.Node) -> bool:
        known = self.program.symbols.keys()
        nodes = (*step.all_input_nodes, *self.program.results[step])
        return all(
            is_tensor(a) or is_sym_node(a) for a in step.all_input_nodes
        ) and all(symbols_in(node.meta.get("val")) <= known for node in nodes)

    def _seen_in(
        self, node: fx.Node, value: fx.Node, axis: Axis, length: Size
    ) -> Axis | None:
        if node is value or not is_view(node):
            return axis if node is value else None
        found = self._seen_in(viewed(node)[1], value, axis, length)
        return found and into_view(node, found, length)

    def _placed(
        self, step: fx.Node, split: Split, outer: Size, length: Size
    ) -> Placement | None:
        axes = {arg: Axis(dim, outer) for arg, dim in split.reads}
        writes: dict[fx.Node, Axis | str] = {}
        for value in filter(is_tensor, self.program.results[step]):
            where = split.writes[0 if value is step else value.args[1]]  # type: ignore[index]
            writes[value] = Axis(where, outer) if isinstance(where, int) else where
        if split.offsets and any(shape_of(x)[dim] != length for x, dim in split.reads):
            return None
        for node, axis in (*axes.items(), *writes.items()):
            if isinstance(axis, Axis) and axis.inner(shape_of(node), length) is None:
                return None
        reads = {
            arg: (axes.get(arg), _behind_views(arg, axes.get(arg), length))
            for arg in filter(is_tensor, step.all_input_nodes)
        }
        parts = (*(part for _, part in reads.values()), *axes.items(), *writes.items())
        if any(self._depends_on_data(*part, length) for part in parts):
            return None
        return Placement(split, outer, reads, writes)

    def _depends_on_data(
        self, node: fx.Node, axis: Axis | str | None, length: Size
    ) -> bool:
        """Whether data decides a tile's shape. It may only decide how many there are."""
        if not self.program.data_sizes:
            return False
        sizes = list(shape_of(node))
        if isinstance(axis, Axis):
            sizes[axis.dim] = exact_quotient(sizes[axis.dim], length)
        return any(symbols_in(size) & self.program.data_sizes.keys() for size in sizes)

    def _takes_tiles(
        self, step: fx.Node, maker: fx.Node, placements: dict[fx.Node, Placement]
    ) -> bool:
        """Whether ``step`` can read all that it needs of ``maker`` inside one loop."""
        if step not in placements or maker not in placements:
            return False
        writes = placements[maker].writes
        return all(
            part.node in writes and writes[part.node] == (part.axis or "same")
            for arg, (_, part) in placements[step].reads.items()
            if self.program.step_of.get(part.node) is maker
            or (part.node in self.program.free and maker in self.program.producers(arg))
        )

    def _members(
        self, wanted: fx.Node, placements: dict[fx.Node, Placement]
    ) -> Iterator[OrderedSet[fx.Node]]:
        """The steps of the first loop that can have ``wanted``, and of the next two."""
        if wanted not in placements:
            return
        # A step's stage counts the loops that must end before it can start.
        stage: dict[fx.Node, int] = {}
        for step in self.steps:
            stage[step] = max(
                (
                    stage[p]
                    + (p in placements and not self._takes_tiles(step, p, placements))
                    for p in self._before[step]
                ),
                default=0,
            )
        for ours in range(stage[wanted], stage[wanted] + 3):
            members = OrderedSet(s for s in placements if stage[s] == ours)
            if not members:
                continue
            # An earlier step joins if nothing that the loop waits for needs it.
            awaited: OrderedSet[fx.Node] = OrderedSet()
            for step in reversed(self.steps):
                if step in placements and stage[step] < ours:
                    if all(
                        self._takes_tiles(reader, step, placements)
                        if reader in members
                        else reader not in awaited
                        for reader in self._readers_of(step)
                    ):
                        members.add(step)
                if step in members or step in awaited:
                    awaited.update(self._before[step])
            if wanted in members:
                yield self._trimmed(self._connected(members, wanted), wanted)

    def _connected(
        self, members: OrderedSet[fx.Node], step: fx.Node
    ) -> OrderedSet[fx.Node]:
        return closure(
            [step],
            lambda s: (
                n for n in (*self._before[s], *self._readers_of(s)) if n in members
            ),
        )

    def _region(
        self,
        steps: Iterable[fx.Node],
        placements: dict[fx.Node, Placement],
        extent: int | torch.SymInt,
    ) -> Region | None:
        placed = {step: placements[step] for step in steps}
        operands = OrderedSet(
            part
            for placement in placed.values()
            for _, part in placement.reads.values()
            if self.program.step_of.get(part.node) not in placed
        )
        exports = {
            value: placement.writes.get(value, "")
            for step, placement in placed.items()
            for value in self.program.results[step]
            if self._leaves(value, placed)
        }
        region = Region(extent, placed, tuple(operands), exports)
        # The loop shifts offsets on their way in, for all of their readers.
        offsets = region.read_as(offsets=True)
        if offsets and not offsets <= operands - region.read_as(offsets=False):
            return None
        is_whole = all(is_tensor(v) and is_dense(v.meta["val"]) for v in exports)
        return region if operands and is_whole else None

    def _readers_of(self, step: fx.Node) -> Iterator[fx.Node]:
        for value in self.program.results[step]:
            yield from self._readers.get(value, ())

    def _leaves(self, value: fx.Node, members: Collection[fx.Node]) -> bool:
        readers = self._readers.get(value, ())
        return value in self.needed or any(r not in members for r in readers)

    def _trimmed(
        self, members: OrderedSet[fx.Node], wanted: fx.Node
    ) -> OrderedSet[fx.Node]:
        """Leave out a first or last step if that makes what crosses the edge smaller."""
        program, end = self.program, self._place[wanted]
        for step in reversed(self.steps):
            if step in members and step is not wanted:
                if members.isdisjoint(self._readers_of(step)):
                    exposed = sum(
                        program.nbytes(value)
                        for value in program.sources[step]
                        if program.step_of.get(value) in members
                        and not self._leaves(value, members)
                    )
                    if exposed < program.written_bytes(step):
                        members.remove(step)
        for step in self.steps:
            if step in members and step is not wanted:
                if members.isdisjoint(self._before[step]):
                    hidden = sum(
                        program.nbytes(value)
                        for value in program.sources[step]
                        if program.step_of.get(value) in self._inside
                        and all(
                            x is step or (x not in members and self._place[x] < end)
                            for x in self._readers[value]
                        )
                        and value not in self.needed
                    )
                    if hidden > program.written_bytes(step):
                        members.remove(step)
        return members

    def _arranged(self, wanted: fx.Node, region: Region) -> list[fx.Node | Region]:
        """The run with ``region`` in the place of its step ``wanted``."""
        members = region.placements
        first = closure(members, self._before.__getitem__)
        later: OrderedSet[fx.Node] = OrderedSet()
        for step in self.steps:
            if step not in first and (
                self._place[step] > self._place[wanted]
                or any(p in members or p in later for p in self._before[step])
            ):
                later.add(step)
        earlier = (s for s in self.steps if s not in members and s not in later)
        return [*earlier, region, *later]
