"""
The dynamic sizes at which a graph is planned for a limit in bytes.

A plan that keeps a limit keeps it at smaller sizes too, but not at larger ones. So the
graph guards on the sizes that it was planned for, and a larger input compiles again.
"""

from __future__ import annotations

import logging
import math
from typing import TYPE_CHECKING

from torch._guards import CompileContext
from torch._logging import warning_once
from torch.fx.experimental.symbolic_shapes import guard_bool, StrictMinMaxConstraint
from torch.utils._sympy.numbers import int_oo
from ..analysis.sizes import as_size, dynamic_sizes
from ..compat import assuming_sizes, size_hint
from .peak import default_fits


if TYPE_CHECKING:
    from collections.abc import Collection, Mapping

    import sympy

    from torch import SymInt
    from ..analysis.values import NodeInfo
    from ..problem import Problem


log = logging.getLogger(__name__)

# Once sizes have outgrown a dynamic graph, the next lets them grow on.
_HEADROOM = (2, 1.25)
# How many times the example's sizes the default plan is tried at.
_GROWTH = (4**6, 4**3, 16, 4, 2)


def _declared_maxima(sizes: Collection[SymInt]) -> dict[sympy.Symbol, int | None]:
    """For each size with a range from ``mark_dynamic``, which no guard may narrow."""
    maxima: dict[sympy.Symbol, int | None] = {}
    for shape_env in {size.node.shape_env for size in sizes}:
        for tracked in shape_env.tracked_fakes or ():
            constraints = getattr(tracked.symbolic_context, "constraint_sizes", None)
            for dim, constraint in enumerate(constraints or ()):
                if isinstance(constraint, StrictMinMaxConstraint):
                    upper = constraint.vr.upper
                    symbol = as_size(tracked.fake.shape[dim])
                    maxima[symbol] = None if upper >= int_oo else int(upper)
    return maxima


def sizes_to_plan_for(
    problem: Problem, limit_bytes: int, with_headroom: bool = True
) -> list[dict[sympy.Symbol, int]]:
    """Largest first. The limit must be met at the last, and may be at the others."""
    sizes = dynamic_sizes(problem.node_info.inputs)
    declared = _declared_maxima(sizes.values())

    def times(factor: float) -> dict[sympy.Symbol, int]:
        return {
            symbol: declared.get(symbol) or math.ceil(factor * size_hint(size))
            for symbol, size in sizes.items()
        }

    if times(2) == times(1) or not with_headroom:
        return [times(1)]
    for grown in map(times, _GROWTH):
        with assuming_sizes(grown):
            if default_fits(problem.afresh(), limit_bytes):
                return [grown]
    # The first compile of a frame is usually static, and the second dynamic.
    compiles = getattr(CompileContext.current_compile_id(), "frame_compile_id", 0) or 0
    return [times(factor) for factor in (*(_HEADROOM if compiles > 1 else ()), 1)]


def bound_sizes(
    node_info: NodeInfo, planned: Mapping[sympy.Symbol, int], may_recompile: bool = True
) -> None:
    sizes = dynamic_sizes(node_info.inputs)
    declared = _declared_maxima(sizes.values())
    for symbol, size in sizes.items():
        if symbol not in declared and may_recompile:
            guard_bool(size <= planned[symbol])
        elif symbol not in declared:
            warning_once(
                log,
                "activation_memory_peak_limit may not hold for larger inputs than the "
                "first: under _sync_decision_cross_ranks, one rank cannot compile again "
                "alone. Declare the largest size with mark_dynamic(min=, max=).",
            )
        elif declared[symbol] is None:
            warning_once(
                log,
                "activation_memory_peak_limit may not hold for larger inputs than the "
                "first, since mark_dynamic was given min= without max=.",
            )
