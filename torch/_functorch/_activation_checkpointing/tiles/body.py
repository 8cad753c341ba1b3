"""Traces a region for one length of tile: the body of its ``tile_loop``."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any, TYPE_CHECKING

import torch
from torch import fx
from torch._higher_order_ops.tile_loop import empty_in_order, Port
from ..analysis.axes import Axis, out_of_view
from ..analysis.ops import op_packet
from ..analysis.sizes import as_size, dim_order, is_dense, shape_of, Size
from ..analysis.values import storage_bytes, storage_root
from ..device import is_cpu
from ..memory.buffers import peak_of_body
from ..safety.rewrites import add_op
from ..transforms.parts import Part, PartBuilder
from .options import accumulator_bytes


if TYPE_CHECKING:
    from ..memory.backend import BackendModel
    from .program import Program
    from .regions import Region


aten = torch.ops.aten

# These copy all of their first operand's storage, which for a tile is the whole tensor.
_COPY_STORAGE = (aten.copy, aten.select_scatter, aten.slice_scatter)


@dataclass(frozen=True, eq=False)
class Loop:
    """A region, ready to run. ``ops`` are its steps as they were before tiling."""

    body: fx.GraphModule
    length: Size
    size: int
    # How many tiles the example input has.
    count: int
    takes_mask: bool
    # The body takes sizes, and then the region's operands.
    reads: tuple[tuple[Any, ...] | None, ...]
    writes: tuple[tuple[Any, ...], ...]
    ops: tuple[fx.Node, ...]
    # What the loop allocates besides its results.
    workspace_bytes: int


class _BetweenDynamicSizes(Exception):
    """A port can infer the size outside of its axis or that inside, but not both."""


class _Tracer(PartBuilder):
    def __init__(
        self, program: Program, region: Region, size: int, backend: BackendModel
    ) -> None:
        super().__init__(fx.Graph(), {}, region.length, size)
        self.program, self.region = program, region
        self._images = program.convolved_shapes if backend.channels_last else ()
        self.symbols = {
            symbol: self._input(f"size_{symbol}", node.meta["val"])
            for symbol, node in program.symbols.items()
        }
        self.parts = {
            part: self._input(f"tile_{index}", self._example(part))
            for index, part in enumerate(region.operands)
        }
        self.mask: fx.Node | None = None
        length = region.length
        if (not isinstance(length, int) or length % size) and any(
            kind in ("sum", "mean") for kind in region.exports.values()
        ):
            like = next(iter(self.parts.values())).meta["val"]
            self.mask = self._input("is_real", like.new_empty(size, dtype=torch.bool))
        for step in region.placements:
            self._trace(step)
        self.graph.output(tuple(self.parts[self._made(v)] for v in region.exports))
        self.graph.eliminate_dead_code(
            lambda node: node.op in ("placeholder", "output")
        )
        # Any other loop may run before data has decided the size.
        for symbol in program.data_sizes:
            if not self.symbols[symbol].users:
                self.graph.erase_node(self.symbols[symbol])
        self.symbols = {s: x for s, x in self.symbols.items() if not x._erased}

    def _input(self, name: str, val: Any) -> fx.Node:
        node = self.graph.placeholder(name)
        node.meta["val"] = val
        return node

    def _example(self, part: Part) -> torch.Tensor:
        val = part.node.meta["val"]
        shape = list(val.shape)
        if part.axis:
            shape[part.axis.dim] = (
                shape[part.axis.dim] // self.region.extent * self.size
            )
        with val.fake_mode:
            return empty_in_order(val, shape, self._order(part.node))

    def _order(self, node: fx.Node) -> tuple[int, ...]:
        # What the backend holds channels-last crosses the loop's edge so, uncopied.
        is_image = shape_of(node) in self._images and node not in self.program.returned
        return (0, 2, 3, 1) if is_image else dim_order(node.meta["val"])

    def _made(self, value: fx.Node) -> Part:
        axis = self.region.placements[self.program.step_of[value]].writes[value]
        return Part(value, axis if isinstance(axis, Axis) else None)

    def _part(self, node: fx.Node, axis: Axis | None) -> fx.Node:
        """The body's node for a part of ``node``, which may be a view of one it has."""
        if (part := Part(node, axis)) not in self.parts:
            found: Any = out_of_view(node, axis, self.length)
            self.parts[part] = self.view(part, self._part(*found))
        return self.parts[part]

    def _masked(self, node: fx.Node, axis: Axis) -> fx.Node:
        """A tile of ``node`` with zeros in the rows that are padding."""

        def add(target: Any, *args: Any, **kwargs: Any) -> fx.Node:
            return add_op(self.graph, node, target, *args, **kwargs)

        tile, factors = self._part(node, axis), self.factors(node, axis)
        mask = add(aten.view.default, self.mask, [1, self.size, 1])
        if factors != (1, self.size, 1):
            mask = add(aten.expand.default, mask, [self.sized(n) for n in factors])
            mask = add(aten.clone.default, mask, memory_format=torch.contiguous_format)
        val = node.meta["val"]
        mask = add(aten.view.default, mask, [-1] + [1] * (val.dim() - axis.dim - 1))
        zero = add(aten.full.default, [], 0, dtype=val.dtype, device=val.device)
        return add(aten.where.self, mask, tile, zero)

    def _trace(self, step: fx.Node) -> None:
        split, _, reads, writes = self.region.placements[step]
        tiles = {arg: self._part(arg, axis) for arg, (axis, _) in reads.items()}
        if self.mask and any(kind in ("sum", "mean") for kind in writes.values()):
            arg = min(split.linear_in, key=lambda n: storage_bytes(tiles[n]))
            tiles[arg] = self._masked(arg, reads[arg][0])  # type: ignore[arg-type]
        if op_packet(step) in _COPY_STORAGE:
            first = step.all_input_nodes[0]
            if storage_root(tile := tiles[first]).op == "placeholder":
                tiles[first] = add_op(self.graph, step, aten.clone.default, tile)
        node = self.call(step, tiles, self._made(next(iter(writes))))
        for value in writes:
            tile = node
            if value is not step:
                tile = add_op(self.graph, value, operator.getitem, node, value.args[1])
            part = self._made(value)
            if list(shape_of(tile)) != self.shape(*part):
                raise ValueError(f"a tile of {value} has shape {shape_of(tile)}")
            self.parts[part] = tile

    def copies(self, part: Part) -> bool:
        """Whether the loop copies an operand, or a tile of it, for the body."""
        val, length = part.node.meta["val"], self.region.length
        order = self._order(part.node)
        if not is_dense(val) or (
            part.node.op == "placeholder" and order != dim_order(val)
        ):
            return True
        outermost = next((dim for dim in order if as_size(val.shape[dim]) != 1), None)
        is_padded = not isinstance(length, int) or length % self.size != 0
        return part.axis is not None and (is_padded or part.axis != (outermost, 1))

    def port(self, node: fx.Node, axis: Axis | str | None) -> tuple[Any, ...]:
        order = self._order(node)
        if not isinstance(axis, Axis):
            return tuple(Port(axis or "same", order))
        outer, _, inner = self.factors(node, axis)
        if isinstance(outer, int):
            return tuple(Port("tiled", order, axis.dim, outer, -1))
        if isinstance(inner, int):
            return tuple(Port("tiled", order, axis.dim, -1, inner))
        raise _BetweenDynamicSizes


def _workspace_bytes(tracer: _Tracer, backend: BackendModel) -> int:
    graph, region = tracer.graph, tracer.region
    copied = [part for part in region.operands if tracer.copies(part)]
    copies = sum(storage_bytes(tracer.parts[part]) for part in copied)
    # The loop holds its copy of a whole operand, and hands that of a tile to the body.
    tiles = [tracer.parts[part] for part in copied if part.axis]
    inputs = graph.find_nodes(op="placeholder")
    freed = map(inputs.index, tiles) if backend.regions_free_operands else ()
    running = peak_of_body(graph, backend.in_tiles(), freed)
    # A sum in half precision is wider until the end, and the CPU widens its parts too.
    sums = [v for v, kind in region.exports.items() if kind in ("sum", "mean")]
    narrow = {v: storage_bytes(v) for v in sums if v.meta["val"].element_size() < 4}
    wide = {v: accumulator_bytes(v, nbytes) for v, nbytes in narrow.items()}
    on_cpu = (n for v, n in wide.items() if is_cpu(v.meta["val"].device))
    widened = max(on_cpu, default=0)
    parts = sum(map(storage_bytes, graph.output_node().all_input_nodes))
    extra = sum(wide.values()) - sum(narrow.values())
    return extra + max(copies + running, parts + widened)


def trace_loop(
    program: Program, region: Region, size: int, backend: BackendModel
) -> Loop | None:
    """None if no loop can take the region's tensors apart."""
    tracer = _Tracer(program, region, size, backend)
    try:
        offsets = region.read_as(offsets=True)
        reads = tuple(
            tracer.port(part.node, "offsets" if part in offsets else part.axis)
            for part in region.operands
        )
        writes = tuple(tracer.port(*export) for export in region.exports.items())
    except _BetweenDynamicSizes:
        return None
    return Loop(
        fx.GraphModule({}, tracer.graph),
        region.length,
        size,
        -(-region.example_length // size),
        tracer.mask is not None,
        (*[None] * len(tracer.symbols), *reads),
        writes,
        tuple(region.placements),
        _workspace_bytes(tracer, backend),
    )
