"""
What a search returns, and what an observer sees of it.

A ``PlanSpec`` is data: it names nodes by their positions, so it can be compared, stored
and sent to another rank. A ``Plan`` is a view of it on one graph.
"""

from __future__ import annotations

import functools
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TYPE_CHECKING

from torch.utils.hooks import RemovableHandle
from .cache import key_of


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx
    from .summary import PlanSummary


class RegionSpec(NamedTuple):
    # Of the axis that is tiled: an int, or an expression in dynamic sizes.
    length: Any
    # For each step: its position in the block, which of its ways to split it takes, and
    # the size of what lies outside of the axis.
    steps: tuple[tuple[int, int, Any], ...]


class BlockSpec(NamedTuple):
    tile_count: int
    # In the order that they run: a step by its position in the block, or a region.
    items: tuple[int | RegionSpec, ...]


class TilingSpec(NamedTuple):
    """A graph that is reordered, and may run regions in tiles."""

    allows_tiles: bool
    # One for each class of equivalent blocks.
    blocks: tuple[BlockSpec, ...]
    # Whether each block has its own copies of what it recomputes.
    private: bool


class PhaseBytes(NamedTuple):
    """
    Bytes that one call of a graph holds. Its inputs and the gradients of its outputs
    are the caller's, and so are the outputs once forward has returned, unless the plan
    has ``outputs_dropped``.
    """

    forward_bytes: int
    saved_bytes: int
    # The saved bytes are part of it.
    backward_bytes: int

    @property
    def peak_bytes(self) -> int:
        return max(self.forward_bytes, self.backward_bytes)

    def within(self, limits: PhaseBytes) -> bool:
        return all(nbytes <= limit for nbytes, limit in zip(self, limits))


@dataclass(frozen=True)
class PlanSpec:
    """Two are equal if they make the same of a graph. ``PlanSpec()`` is the default plan."""

    # The ``Problem.graph_key`` of the graphs that it applies to; None for any.
    graph_key: str | None = None
    # Positions in the graph, or in its tiled form. Backward recomputes the rest, each
    # value just before it is first needed. None for the partitioner's own cut.
    saved: tuple[int, ...] | None = None
    tiling: TilingSpec | None = None
    # Whether the backend must keep to that order for the plan to reach its target.
    keeps_order: bool = False
    # (symbol, value) for each dynamic size, which tiles and figures are worked out at.
    sizes: tuple[tuple[Any, int], ...] = ()

    # The rest says what it was searched for, and what is predicted of it.
    # Whether the caller is taken to free forward's outputs before backward.
    outputs_dropped: bool = field(default=False, compare=False)
    # Whether it was asked for the lowest peak that can be found.
    is_lowest: bool = field(default=False, compare=False)
    # The bytes that may be saved, and the peak that it had to keep to, if there was one.
    budget_bytes: int | None = field(default=None, compare=False)
    goal_bytes: int | None = field(default=None, compare=False)
    # Both are None if no search was needed. A proof is that of the knapsack.
    proved_optimal: bool | None = field(default=None, compare=False)
    solve_seconds: float | None = field(default=None, compare=False)
    # The plans of a frontier have these. A cost is the seconds added to a call.
    phase_bytes: PhaseBytes = field(default=PhaseBytes(0, 0, 0), compare=False)
    cost: float = field(default=0, compare=False)
    recomputed_flops: int = field(default=0, compare=False)
    tiled_regions: int = field(default=0, compare=False)
    # The bytes of each storage that it saves, and that is no output.
    saved_sizes: tuple[int, ...] = field(default=(), compare=False)
    saved_by_module: tuple[tuple[str, int], ...] = field(default=(), compare=False)

    @property
    def is_default(self) -> bool:
        return self.saved is None and not self.tiling

    @functools.cached_property
    def code_key(self) -> str:
        """Equal for plans that give the same code. Without tiles, sizes leave no mark on it."""
        sizes = self.sizes if self.tiling else ()
        return key_of(self.graph_key, self.saved, self.tiling, self.keeps_order, sizes)


@dataclass(frozen=True)
class Plan:
    """How one graph's backward gets the values of forward."""

    spec: PlanSpec
    saved: tuple[fx.Node, ...]
    # The ops as backward runs them, the recomputed ones included.
    backward_order: tuple[fx.Node, ...]
    # If set, the ``Problem`` of a rewritten graph, whose nodes those are. It has one for
    # each region that runs in tiles, and for each time that an op is recomputed.
    draft: Any = field(default=None, compare=False, repr=False)
    # The ``Loop`` of each region that runs in tiles, forward's first.
    tiles: tuple[Any, ...] = field(default=(), compare=False, repr=False)
    # The predicted figures. A plan that reaches an observer has them.
    summary: PlanSummary | None = None

    @property
    def solve_seconds(self) -> float | None:
        return self.spec.solve_seconds


_observers: OrderedDict[int, tuple[Callable[[Plan], object], Callable[[], bool]]] = (
    OrderedDict()
)


def register_plan_observer(
    observer: Callable[[Plan], object], *, when: Callable[[], bool] = lambda: True
) -> RemovableHandle:
    """
    Call ``observer`` with the final plan of each graph that is partitioned.

    A graph that comes from a compile cache is not partitioned. Predicting a plan's
    figures takes time, which is spent only if some observer's ``when()`` is true.
    The handle removes the observer, and works as a context manager::

        plans = []
        with register_plan_observer(plans.append):
            torch.compile(model)(x)
        print(plans[0].summary.predicted_peak_bytes)
    """
    handle = RemovableHandle(_observers)
    _observers[handle.id] = observer, when
    return handle


def active_observers() -> list[Callable[[Plan], object]]:
    return [observer for observer, when in _observers.values() if when()]
