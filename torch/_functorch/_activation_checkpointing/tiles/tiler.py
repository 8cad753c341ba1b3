"""Turns a tiling, or its spec, into the Problem of a graph that runs that way."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TYPE_CHECKING

from ..analysis.values import forward_ops
from ..plan import BlockSpec, RegionSpec, TilingSpec
from ..transforms.decompose import decomposed_copy
from .blocks import Blocks
from .body import trace_loop
from .fallback import dispensable
from .options import Option, tile_size
from .program import Program
from .regions import Region, RegionFinder
from .tiled_graph import TiledGraph, Tiling


if TYPE_CHECKING:
    from collections.abc import Iterator

    from torch import fx
    from ..problem import Problem
    from .blocks import Block
    from .body import Loop


class Tiler:
    """One graph, cut into blocks. That takes no search, and is the same in every process."""

    def __init__(self, problem: Problem, allows_tiles: bool) -> None:
        self.problem, self.allows_tiles = problem, allows_tiles
        graph, phases, copies = decomposed_copy(
            problem.joint_graph, problem.node_info, problem.backend, allows_tiles
        )
        self._traced = {copy: node for node, copy in copies.items()}
        self.program = Program(graph, phases)
        self.blocks = Blocks(self.program)
        self._loops: dict[Any, Loop | None] = {}

    @classmethod
    def of(cls, problem: Problem, allows_tiles: bool) -> Tiler:
        if (key := (cls, allows_tiles, problem.sizes())) not in problem.derived:
            problem.derived[key] = cls(problem, allows_tiles)
        return problem.derived[key]

    def cost(self, op: fx.Node) -> float:
        """That of running again an op of the traced graph, or of the program."""
        return self.problem.cost(self._traced.get(op, op))

    def loop(self, region: Region, count: int) -> Loop | None:
        """None if it cannot be traced."""
        size = tile_size(region, count)
        writes = (tuple(p.writes.values()) for p in region.placements.values())
        # The same steps hand on other results in another block.
        ends = region.operands, tuple(region.exports.items())
        key = size, region.length, ends, *zip(region.placements, writes)
        if key not in self._loops:
            self._loops[key] = None
            with dispensable():
                self._loops[key] = trace_loop(
                    self.program, region, size, self.problem.backend
                )
        return self._loops[key]

    def build(self, tiling: Tiling) -> tuple[TiledGraph, Problem]:
        problem, tiled = self.problem, TiledGraph(self.blocks, tiling, self.loop)  # type: ignore[arg-type]

        def estimated(node: fx.Node) -> Iterator[fx.Node]:
            ops = forward_ops(node, tiled.phases)
            return filter(
                problem.is_estimated, (self._traced.get(op, op) for op in ops)
            )

        return tiled, replace(
            problem,
            joint_graph=tiled.graph,
            node_info=tiled.phases,
            default_saved=(),
            estimate_runtime=lambda n: sum(map(problem.estimate_runtime, estimated(n))),
            is_estimated=lambda node: any(estimated(node)),
        )

    def to_spec(self, tiling: Tiling) -> TilingSpec:
        def described(block: Block) -> BlockSpec:
            option, finder = tiling.options[block], self._finder(block)
            items = (
                finder.describe(x) if isinstance(x, Region) else block.steps.index(x)
                for x in option.items
            )
            return BlockSpec(option.count, tuple(items))

        blocks = tuple(map(described, self.blocks.representatives))
        return TilingSpec(self.allows_tiles, blocks, tiling.private)

    def from_spec(self, spec: TilingSpec) -> Tiling:
        options = {}
        for block, own in zip(self.blocks.representatives, spec.blocks, strict=True):
            finder = self._finder(block)
            items = (
                finder.rebuilt(x) if isinstance(x, RegionSpec) else block.steps[x]
                for x in own.items
            )
            options[block] = Option(tuple(items), own.tile_count)
        return Tiling(options, spec.private)

    def _finder(self, block: Block) -> RegionFinder:
        return RegionFinder(self.program, block, block.steps, block.escaping)
