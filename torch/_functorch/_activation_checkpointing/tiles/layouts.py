"""
Chooses an option for every kind of block, and gives the Problem that results.

The layouts form a ladder. Each rung tiles the highest blocks that are left down to the
height of the next, as long as that is cheaper than recomputing elsewhere. The last rung
goes as low as it can.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import TYPE_CHECKING

from torch._functorch._activation_checkpointing.graph.buffers import BufferGraph
from torch._functorch._activation_checkpointing.graph.loosen import loosened_copy
from torch._functorch._activation_checkpointing.graph.program import Program
from torch._functorch._activation_checkpointing.graph.values import EARLY, forward_ops
from torch._functorch._activation_checkpointing.tiles.blocks import Blocks
from torch._functorch._activation_checkpointing.tiles.body import trace_loop
from torch._functorch._activation_checkpointing.tiles.draft import Draft, Layout
from torch._functorch._activation_checkpointing.tiles.fallback import dispensable
from torch._functorch._activation_checkpointing.tiles.options import (
    OptionFinder,
    tile_size,
)
from torch._functorch._activation_checkpointing.tiles.regions import Region
from torch._prims.rng_prims import run_with_rng_state
from torch.utils._ordered_set import OrderedSet


if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping

    from torch import fx
    from torch._functorch._activation_checkpointing.plan import Problem
    from torch._functorch._activation_checkpointing.tiles.blocks import Block
    from torch._functorch._activation_checkpointing.tiles.body import Loop
    from torch._functorch._activation_checkpointing.tiles.options import Option


# A gain below this share of the gradients and the kept results is not worth a tile.
_LEAST_GAIN = 0.01
# A rung ends at a block that is at most this share of the last rung's height.
_RUNG = 0.6
# The last rung but one pays this many times the usual price for a byte.
_DEAR = 16


class Layouts:
    def __init__(self, problem: Problem, tiling: bool) -> None:
        self._problem = problem
        graph, phases, copies = loosened_copy(
            problem.joint_graph, problem.node_info, problem.backend, tiling
        )
        self._traced = {copy: node for node, copy in copies.items()}
        self.program = program = Program(graph, phases)
        self.blocks = Blocks(program)
        self._loops: dict[tuple[Region, int], Loop | None] = {}

        ops = {op.node: op for op in BufferGraph(graph, phases, problem.backend).ops}
        gradients = filter(phases.is_required_bw, program.returned)
        floor_bytes = sum(map(program.nbytes, [*gradients, *self.blocks.kept]))
        least_gain_bytes = max(int(_LEAST_GAIN * floor_bytes), problem.negligible_bytes)
        self._options: dict[Block, list[Option]] = {}
        for kind in OrderedSet(block.kind for block in self.blocks.all):
            finder = OptionFinder(program, ops, problem.backend, kind, least_gain_bytes)
            self._options[kind] = finder.options() if tiling else [finder.untiled()]

    def ladder(self) -> list[Layout]:
        """From the least recomputation and overhead to the least memory."""
        problem = self._problem
        traced = (step for step in self.program.forward if EARLY not in step.meta)
        byte_price = sum(map(self.price, traced)) / max(
            problem.saved_bytes(problem.default_saved), 1
        )
        rungs = [self._layout(math.inf, 0)]
        heights = sorted(options[0].height_bytes for options in self._options.values())
        floor = max(options[-1].height_bytes for options in self._options.values())
        height = heights[-1]
        while height > floor:
            height = max([floor, *(h for h in heights if h <= _RUNG * height)])
            rungs.append(self._layout(height, byte_price))
        rungs.append(self._layout(0, _DEAR * byte_price))
        distinct = rungs[:1] if self.differs_untiled() else []
        distinct += (
            rung for before, rung in itertools.pairwise(rungs) if rung != before
        )
        lowest = {kind: o[-1] for kind, o in self._options.items()}
        return [*distinct, Layout(lowest, private=True)]

    def relaxed(self, layout: Layout, slack_bytes: Mapping[Block, int]) -> Layout:
        """``layout`` with as few tiles as the room above each kind of block allows."""
        options = dict(layout.options)
        for kind, slack in slack_bytes.items():
            room = options[kind].height_bytes + slack
            options[kind] = next(
                o for o in self._options[kind] if o.height_bytes <= room
            )
        return layout._replace(options=options)

    def least_price(self, layout: Layout) -> float:
        """What ``layout`` costs even if everything that can be saved is."""
        of_kind = {}
        for kind, option in layout.options.items():
            regions = (item for item in option.items if isinstance(item, Region))
            tiled = OrderedSet(step for region in regions for step in region.placements)
            forced = kind.borrowed if layout.private else kind.borrowed & tiled
            forward = filter(self.program.node_info.is_required_fw, forced)
            of_kind[kind] = option.overhead + sum(map(self.price, forward))
        return sum(of_kind[block.kind] for block in self.blocks.all)

    def overhead(self, layout: Layout) -> int:
        return sum(layout.options[block.kind].overhead for block in self.blocks.all)

    def draft(self, layout: Layout) -> tuple[Draft, Problem]:
        problem = self._problem
        options = {kind: self._traceable(kind, o) for kind, o in layout.options.items()}
        draft = Draft(self.blocks, layout._replace(options=options), self._loop)  # type: ignore[arg-type]

        def priced(node: fx.Node) -> Iterator[fx.Node]:
            ops = forward_ops(node, draft.phases)
            return filter(problem.is_priced, (self._traced.get(op, op) for op in ops))

        return draft, replace(
            problem,
            joint_graph=draft.graph,
            node_info=draft.phases,
            default_saved=(),
            estimate_runtime=lambda n: sum(map(problem.estimate_runtime, priced(n))),
            is_priced=lambda node: any(priced(node)),
        )

    def price(self, op: fx.Node) -> float:
        """That of running again an op of the traced graph, or of the program."""
        return self._problem.price(self._traced.get(op, op))

    def differs_untiled(self) -> bool:
        """Whether the first rung is a draft without tiles: reordered, or with replays."""
        program = self.program
        return program.has_interleaved_parts or any(
            step.target is run_with_rng_state for step in program.forward
        )

    def _layout(self, height_bytes: float, byte_price: float) -> Layout:
        def total(option: Option) -> float:
            excess_bytes = max(option.height_bytes - height_bytes, 0)
            return option.overhead + byte_price * excess_bytes

        options = {
            kind: min(options, key=total) for kind, options in self._options.items()
        }
        return Layout(options, private=False)

    def _traceable(self, kind: Block, wanted: Option) -> Option:
        """``wanted`` if its loops can be traced, else the next higher that can."""
        return next(
            option
            for option in reversed(self._options[kind])
            if option.height_bytes >= wanted.height_bytes
            and all(
                self._loop(item, option.count)
                for item in option.items
                if isinstance(item, Region)
            )
        )

    def _loop(self, region: Region, count: int) -> Loop | None:
        key = region, tile_size(region, count)
        if key not in self._loops:
            self._loops[key] = None
            with dispensable():
                self._loops[key] = trace_loop(self.program, *key, self._problem.backend)
        return self._loops[key]
