"""
Plans a graph that has no backward, and so never reaches the partitioner.

It is a joint graph that is all forward. There is nothing to save or to recompute, but
its order and its tiles still set its peak: a loss need not have whole logits.
"""

from __future__ import annotations

import contextlib
import functools
from contextvars import ContextVar
from typing import TYPE_CHECKING

from torch._functorch import config
from .analysis.flops import count_flops, is_costly
from .analysis.phases import Phases
from .apply import apply_plan
from .memory.backend import backend_of
from .plan import PhaseBytes
from .problem import Problem
from .safety.replay import fold_replays
from .search.frontier import FrontierSearch
from .settings import Target


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from torch import fx


_planner: ContextVar[Callable[[fx.GraphModule], object]] = ContextVar("inference")


@contextlib.contextmanager
def planned_by(planner: Callable[[fx.GraphModule], object]) -> Iterator[None]:
    """Let ``planner`` edit the graphs without a backward that are compiled meanwhile."""
    token = _planner.set(planner)
    try:
        yield
    finally:
        _planner.reset(token)


def offer_to_planner(module: fx.GraphModule) -> None:
    """AOTAutograd calls this before the backend gets ``module``."""
    planner = _planner.get(None)
    if planner and any(map(is_costly, module.graph.nodes)):
        planner(module)


def fit_forward(module: fx.GraphModule, goal_bytes: int, negligible_bytes: int) -> int:
    """
    Edit ``module`` to the fastest form that peaks within ``goal_bytes``, or else to the
    lowest. Return the predicted peak.
    """
    graph, tiling = module.graph, config.activation_memory_tiling
    ops = (node for node in graph.nodes if node.op != "output")
    backend = backend_of(graph)
    backend = backend.using(describe=functools.cache(backend.describe))
    problem = Problem(
        graph,
        Phases(graph, graph.find_nodes(op="placeholder"), ops),
        backend,
        default_saved=(),
        estimate_runtime=count_flops,
        is_estimated=is_costly,
        outputs_dropped=True,
        negligible_bytes=negligible_bytes,
    )
    search = FrontierSearch(problem, tiling)
    goal = PhaseBytes(goal_bytes, goal_bytes, goal_bytes)
    spec = search.within(goal) or search.leanest(1)
    if spec != search.default:
        problem.backend.keep_layout(graph)
        apply_plan(problem, spec, Target("peak_aware", 1, tiling=tiling))
        fold_replays(graph)
        module.recompile()
    return spec.phase_bytes.forward_bytes
