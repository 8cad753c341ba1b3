"""Puts an arm's settings in force, and records what the partitioner does under them."""

import contextlib
import importlib.util
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

from activation_benchmark.arms import Arm

import torch._dynamo.config
import torch._functorch.config
import torch._inductor.config
from torch._functorch import partitioners


_STOCK_SOLVERS = (
    "dp_knapsack",
    "dp_knapsack_sliding_hirschberg",
    "greedy_knapsack",
    "ilp_knapsack",
)


def is_patched() -> bool:
    """Whether this PyTorch has ``peak_aware`` and reports its plans."""
    name = "torch._functorch._activation_checkpointing.peak_limit"
    return importlib.util.find_spec(name) is not None


class Planning(NamedTuple):
    solve_seconds: list[float]
    # One PlanSummary for each partitioned graph; none on unpatched PyTorch.
    plans: list[Any]


def _observing_plans(planning: Planning) -> contextlib.AbstractContextManager[object]:
    from torch._functorch._activation_checkpointing.plan import (
        Plan,
        register_plan_observer,
    )

    def record(plan: Plan) -> None:
        planning.plans.append(plan.summary)
        if plan.solve_seconds is not None:
            planning.solve_seconds.append(plan.solve_seconds)

    return register_plan_observer(record)


def _timing_solvers(planning: Planning) -> contextlib.AbstractContextManager[object]:
    """An unpatched PyTorch has no observers, so its public solvers are wrapped."""

    def timed(solve: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            start = time.perf_counter()
            solution = solve(*args)
            planning.solve_seconds.append(time.perf_counter() - start)
            return solution

        return run

    wrapped: Any = {name: timed(getattr(partitioners, name)) for name in _STOCK_SOLVERS}
    return mock.patch.multiple(partitioners, **wrapped)


@contextlib.contextmanager
def configured(arm: Arm) -> Iterator[Planning]:
    planning = Planning([], [])
    recording = _observing_plans if is_patched() else _timing_solvers
    chunking = {"auto_chunker.enable": True} if arm.auto_chunker else {}
    with (
        torch._functorch.config.patch(arm.config()),
        torch._inductor.config.patch(chunking),
        # Or a layer that sets a context variable would silently run in eager mode.
        torch._dynamo.config.patch(
            skip_fwd_side_effects_in_bwd_under_checkpoint=arm.checkpoint
        ),
        recording(planning),
    ):
        yield planning
