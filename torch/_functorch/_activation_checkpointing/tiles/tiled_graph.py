"""
Writes out a program as a joint graph, with chosen regions as loops.

A loop is one op to the search for what to save, so a region's tiles and what it saves
are one decision: it saves none of its insides. A loop of backward recomputes them a
tile at a time, from the results that forward's blocks hand on.

Those results need not be saved either. The search may drop them, and forward's blocks
then run once more to make them, freeing their insides as they go. That is how a value
comes to be recomputed twice, and memory to grow as the square root of the depth. A
block without loops gets the same from *private* copies of the steps that it borrows.
"""

from __future__ import annotations

import dataclasses
import operator
from typing import Any, NamedTuple, TYPE_CHECKING

from torch import fx
from torch._higher_order_ops.tile_loop import tile_loop
from torch.fx.experimental.proxy_tensor import is_sym_node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from ..analysis.phases import Phases
from ..analysis.sizes import as_size, shape_of, size_node
from ..analysis.values import LOOP, STANDS_FOR
from .regions import Region


if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from .blocks import Block, Blocks
    from .body import Loop
    from .options import Option


class Tiling(NamedTuple):
    # By representative block.
    options: Mapping[Block, Option]
    # Whether each block has its own copies of the steps that it borrows.
    private: bool


class TiledGraph:
    def __init__(
        self, blocks: Blocks, tiling: Tiling, loop_of: Callable[[Region, int], Loop]
    ) -> None:
        self.tiling = tiling
        self._program = program = blocks.program
        self.graph = fx.Graph(owning_module=program.graph.owning_module)
        # The node here for each input, step and result that any block may read.
        self.node_of: dict[fx.Node, fx.Node] = {}
        # The nodes that each block became.
        self.nodes_in: dict[Block, list[fx.Node]] = {}
        # What only the current block reads: its free nodes, and its private copies.
        self._local: dict[fx.Node, fx.Node] = {}
        self._kept = blocks.kept

        for node in program.graph.find_nodes(op="placeholder"):
            self.node_of[node] = self.graph.node_copy(node)
        for block in blocks.all:
            self._local.clear()
            self.nodes_in[block] = []
            option = tiling.options[block.representative]
            for item in option.items:
                if isinstance(item, Region):
                    self._add_loop(block, item, loop_of(item, option.count))
                else:
                    self._add_step(block, block.counterpart[item])
        self._local.clear()
        self.graph.node_copy(program.graph.output_node(), self._read)
        for node in reversed(self.graph.nodes):
            if node.target is operator.getitem and not node.users:
                self.graph.erase_node(node)
        self.phases = Phases.of_rewritten(
            self.graph, program.graph, program.node_info, self.node_of
        )

    def _read(self, node: fx.Node) -> fx.Node:
        if node in self._program.free and node not in self._local:
            self._local[node] = self.graph.node_copy(node, self._read)
        return self._local.get(node) or self.node_of[node]

    def _add_step(self, block: Block, step: fx.Node) -> None:
        program = self._program
        is_copy = step in block.borrowed
        if not self.tiling.private and self._local.keys().isdisjoint(
            program.sources[step]
        ):
            if step in self.node_of:
                return  # The search decides whether it is saved or recomputed.
            is_copy &= not block.in_forward
        node = self.graph.node_copy(step, self._read)
        self._note(block, node, [step])
        for value in program.results[step]:
            result = (
                node if value is step else self.graph.node_copy(value, lambda _: node)
            )
            self._define(block, value, result, is_copy)

    def _add_loop(self, block: Block, region: Region, loop: Loop) -> None:
        twin, program = block.counterpart, self._program
        loop = dataclasses.replace(loop, ops=tuple(twin[op] for op in loop.ops))
        symbols = {
            symbol: self.node_of[node]
            for symbol, node in program.symbols.items()
            if node in self.node_of
        }
        inputs = loop.body.graph.find_nodes(op="placeholder")
        operands = [symbols[as_size(x.meta["val"])] for x in inputs if is_sym_node(x)]
        operands += (self._read(twin[part.node]) for part in region.operands)
        # Applying a plan puts the body in the first place.
        args: Any = (None, size_node(self.graph, loop.length, symbols), loop.size)
        args += (loop.takes_mask, loop.reads, loop.writes, operands)
        exports = [twin[value] for value in region.exports]
        kwargs: dict[str, Any] = {}
        if free_unbacked_symbols(region.extent):
            kwargs["results"] = [
                (
                    [size_node(self.graph, size, symbols) for size in shape_of(value)],
                    value.meta["val"].dtype,
                    value.meta["val"].device,
                )
                for value in exports
            ]
        node = self.graph.call_function(tile_loop, args, kwargs)
        widest = max(loop.ops, key=program.written_bytes)
        node.meta = {key: widest.meta[key] for key in _PROVENANCE if key in widest.meta}
        node.meta.update({"val": [value.meta["val"] for value in exports], LOOP: loop})
        self._note(block, node, loop.ops)
        for index, value in enumerate(exports):
            result = self.graph.call_function(operator.getitem, (node, index))
            result.meta = dict(value.meta)
            self._define(block, value, result, program.step_of[value] in block.borrowed)

    def _note(self, block: Block, node: fx.Node, steps: Any) -> None:
        in_forward = self._program.node_info.is_required_fw
        node.meta[STANDS_FOR] = tuple(filter(in_forward, steps))
        self.nodes_in[block].append(node)
        if not block.in_forward and not block.borrowed.isdisjoint(steps):
            _pin_to_backward(node)

    def _define(
        self, block: Block, value: fx.Node, node: fx.Node, is_copy: bool
    ) -> None:
        if not is_copy:
            self.node_of[value] = node
            return
        if not block.in_forward:
            _pin_to_backward(node)
        if value not in self._kept:
            self._local[value] = node


_PROVENANCE = ("stack_trace", "nn_module_stack", "custom")


def _pin_to_backward(node: fx.Node) -> None:
    # Forward could compute a copy too, and would keep one that it took for impure.
    node.meta["partitioner_tag"] = "must_be_in_backward"
    node.meta.pop("recompute", None)
