"""
The tilings of one graph that are worth a search, from the cheapest to the lowest peak.

Each level also tiles the blocks with the next-largest peak, if that is cheaper than
recomputing elsewhere. The last level goes as low as it can.
"""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING

from torch._prims.rng_prims import run_with_rng_state
from torch.utils._ordered_set import OrderedSet
from ..analysis.values import EARLY
from ..memory.buffers import BufferGraph
from .fallback import dispensable
from .options import OptionFinder
from .regions import Region
from .tiled_graph import Tiling
from .tiler import Tiler


if TYPE_CHECKING:
    from collections.abc import Mapping

    from ..problem import Problem
    from .blocks import Block
    from .options import Option


# A gain below this share of the gradients and the kept results is not worth a tile.
_LEAST_GAIN = 0.01
# A level aims at a block whose peak is at most this share of the last level's.
_STEP = 0.6
# The last level but one pays this many times the usual cost for a byte.
_DEAR = 16


class TilingLevels:
    def __init__(self, tiler: Tiler) -> None:
        self.tiler, problem, program = tiler, tiler.problem, tiler.program
        buffers = BufferGraph(program.graph, program.node_info, problem.backend)
        ops = {op.node: op for op in buffers.ops}
        gradients = filter(program.node_info.is_required_bw, program.returned)
        floor_bytes = sum(map(program.nbytes, [*gradients, *tiler.blocks.kept]))
        least_gain_bytes = max(int(_LEAST_GAIN * floor_bytes), problem.negligible_bytes)
        self._options: dict[Block, list[Option]] = {}
        for block in tiler.blocks.representatives:
            finder = OptionFinder(
                program, ops, problem.backend, block, least_gain_bytes
            )
            tiles = tiler.allows_tiles
            self._options[block] = finder.options() if tiles else [finder.untiled()]
        self.tilings = self._levels()

    @classmethod
    def of(cls, problem: Problem, tiling: bool) -> TilingLevels | None:
        """None for a graph that must stay as it is."""
        if problem.can_be_rewritten:
            with dispensable():
                return cls(Tiler.of(problem, tiling and problem.backend.runs_tiles))
        return None

    def _levels(self) -> list[Tiling]:
        problem = self.tiler.problem
        traced = (step for step in self.tiler.program.forward if EARLY not in step.meta)
        byte_cost = sum(map(self.tiler.cost, traced)) / max(
            problem.saved_bytes(problem.default_saved), 1
        )
        levels = [self._cheapest(math.inf, 0)]
        peaks = sorted(options[0].peak_bytes for options in self._options.values())
        floor = max(options[-1].peak_bytes for options in self._options.values())
        peak = peaks[-1]
        while peak > floor:
            peak = max([floor, *(other for other in peaks if other <= _STEP * peak)])
            levels.append(self._cheapest(peak, byte_cost))
        levels.append(self._cheapest(0, _DEAR * byte_cost))
        distinct = levels[:1] if self.starts_untiled() else []
        distinct += (new for old, new in itertools.pairwise(levels) if new != old)
        lowest = {block: options[-1] for block, options in self._options.items()}
        return [*distinct, Tiling(lowest, private=True)]

    def starts_untiled(self) -> bool:
        """Whether the first level has no tiles: it only reorders, or replays random ops."""
        program = self.tiler.program
        return program.has_interleaved_parts or any(
            step.target is run_with_rng_state for step in program.forward
        )

    def relaxed(self, tiling: Tiling, headroom_bytes: Mapping[Block, int]) -> Tiling:
        """``tiling`` with as few tiles as the headroom above each block allows."""
        options = dict(tiling.options)
        for block, headroom in headroom_bytes.items():
            most_bytes = options[block].peak_bytes + headroom
            options[block] = next(
                o for o in self._options[block] if o.peak_bytes <= most_bytes
            )
        return tiling._replace(options=options)

    def least_cost(self, tiling: Tiling) -> float:
        """What ``tiling`` costs even if everything that can be saved is."""
        costs = {}
        for block, option in tiling.options.items():
            regions = (item for item in option.items if isinstance(item, Region))
            tiled = OrderedSet(step for region in regions for step in region.placements)
            forced = block.borrowed if tiling.private else block.borrowed & tiled
            forward = filter(self.tiler.program.node_info.is_required_fw, forced)
            costs[block] = option.overhead + sum(map(self.tiler.cost, forward))
        return sum(costs[block.representative] for block in self.tiler.blocks.all)

    def overhead(self, tiling: Tiling) -> float:
        blocks = self.tiler.blocks.all
        return sum(tiling.options[block.representative].overhead for block in blocks)

    def traceable(self, tiling: Tiling) -> Tiling:
        """Where a block's loops cannot be traced, it gets the next higher option."""

        def for_block(block: Block, wanted: Option) -> Option:
            return next(
                option
                for option in reversed(self._options[block])
                if option.peak_bytes >= wanted.peak_bytes
                and all(
                    self.tiler.loop(item, option.count)
                    for item in option.items
                    if isinstance(item, Region)
                )
            )

        options = {b: for_block(b, wanted) for b, wanted in tiling.options.items()}
        return tiling._replace(options=options)

    def _cheapest(self, peak_bytes: float, byte_cost: float) -> Tiling:
        """Each byte by which a block peaks above ``peak_bytes`` costs ``byte_cost``."""

        def total(option: Option) -> float:
            return option.overhead + byte_cost * max(option.peak_bytes - peak_bytes, 0)

        options = {b: min(options, key=total) for b, options in self._options.items()}
        return Tiling(options, private=False)
