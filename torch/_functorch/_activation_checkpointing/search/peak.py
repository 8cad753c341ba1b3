"""The peak strategy, "peak_aware": the fastest plan within a predicted peak."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from ..analysis.values import EXPECTED_ABSENT, is_tensor
from ..memory.liveness import predict_peak
from ..peak_limit import as_out_of_memory
from ..plan import PlanSpec
from ..tiles.levels import TilingLevels
from .candidates import Candidates


if TYPE_CHECKING:
    from ..problem import Problem
    from ..settings import Target


class LimitOutOfReach(RuntimeError):
    lowest_bytes: int


def default_fits(problem: Problem, limit_bytes: int | None) -> bool:
    """Whether the default plan keeps to the limit in the backend's own order."""
    if limit_bytes is None:
        return True
    predicted = predict_peak(problem.default_buffers, problem.default_saved)
    return predicted.nbytes * (1 + problem.backend.drift) <= limit_bytes


def _returns_more_than_needed(problem: Problem) -> bool:
    inputs = problem.joint_graph.find_nodes(op="placeholder")
    return any(node.meta.get(EXPECTED_ABSENT) for node in inputs)


def _device(problem: Problem) -> torch.device:
    devices = (n.meta["val"].device for n in problem.joint_graph.nodes if is_tensor(n))
    return next((x for x in devices if x.type != "cpu"), torch.device("cpu"))


def plan_for_peak(
    problem: Problem, target: Target, may_rewrite: bool = True
) -> PlanSpec:
    """
    The fastest plan found with a predicted peak of at most the limit, and at most the
    budget's share of the way from the lowest peak to the default plan's.
    """
    start = time.perf_counter()
    levels = TilingLevels.of(problem, target.tiling) if may_rewrite else None
    candidates = Candidates(problem, levels)
    default_bytes = predict_peak(problem.default_buffers, problem.default_saved).nbytes
    limit_bytes = target.peak_limit_bytes
    goal_bytes = limit_bytes or default_bytes
    if target.budget < 1:
        lowest_bytes = min(candidates.lowest_bytes(), default_bytes)
        share_bytes = int(target.budget * (default_bytes - lowest_bytes))
        goal_bytes = min(goal_bytes, lowest_bytes + share_bytes)

    stays = goal_bytes >= default_bytes and default_fits(problem, limit_bytes)
    if not stays and (best := candidates.cheapest(goal_bytes)):
        spec = replace(candidates.spec(best), is_lowest=target.budget == 0)
    elif goal_bytes >= default_bytes:
        spec = PlanSpec()
    elif (
        may_rewrite
        and not problem.outputs_dropped
        and _returns_more_than_needed(problem)
    ):
        spec = plan_for_peak(replace(problem, outputs_dropped=True), target)
        spec = replace(spec, outputs_dropped=True)
    else:
        lowest_bytes = min(candidates.lowest_bytes(), default_bytes)
        refusal = LimitOutOfReach(
            f"activation_memory_peak_limit is {goal_bytes} bytes, but the lowest "
            f"peak reachable for this graph is {lowest_bytes} bytes "
            f"({lowest_bytes / 2**20:.1f} MiB), parameter gradients included. "
            "Raise the limit or use smaller inputs"
            + ("." if target.tiling else ", or set activation_memory_tiling = True.")
            + "\n"
            + as_out_of_memory(_device(problem))
        )
        refusal.lowest_bytes = lowest_bytes
        raise refusal
    seconds = time.perf_counter() - start
    return replace(spec, goal_bytes=goal_bytes, solve_seconds=seconds)
