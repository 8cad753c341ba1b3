"""Checks on what users hand to the activation memory budget."""

import logging
import operator
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch._functorch import config
from torch._logging import warning_once


log = logging.getLogger(__name__)

_SOLVERS = (
    "dp",
    "dp_knapsack_sliding_hirschberg",
    "dynamic_memory_budget_dp",
    "greedy",
    "ilp",
    "peak_aware",
)
_ESTIMATORS = ("flops", "profile", "testing")

_were_read: ContextVar[bool] = ContextVar("budget_settings_were_read")


@dataclass(frozen=True)
class Target:
    """What the user asked for."""

    # A built-in solver's name, or a CustomKnapsackSolver.
    solver: object
    budget: float
    peak_limit_bytes: int | None = None
    tiling: bool = True


def note_settings_read() -> None:
    _were_read.set(True)


def warning_of_unread_settings(partition_fn: Callable[..., Any]) -> Callable[..., Any]:
    """``partition_fn``, which also warns if it takes no notice of a budget or a limit."""
    if config.activation_memory_peak_limit is not None:
        setting = "activation_memory_peak_limit"
    elif config.activation_memory_budget != 1:
        setting = "activation_memory_budget"
    else:
        return partition_fn

    def partition(*args: Any, **kwargs: Any) -> Any:
        _were_read.set(False)
        graphs = partition_fn(*args, **kwargs)
        if not _were_read.get():
            warning_once(
                log,
                f"torch._functorch.config.{setting} has no effect on this graph: its "
                "partitioner does not read it. min_cut_rematerialization_partition does, "
                "which the inductor and aot_eager backends use unless "
                "torch._inductor.config.custom_partitioner_fn replaces it.",
            )
        return graphs

    return partition


def _check_name(setting: str, what: str, names: Sequence[str], custom: type) -> None:
    value = getattr(config, setting)
    if not isinstance(value, custom) and value not in names:
        raise RuntimeError(
            f"Not aware of {what}: {value!r}. torch._functorch.config.{setting} must "
            f"be one of {', '.join(map(repr, names))} or a {custom.__name__} instance."
        )


def check_budget_settings(
    memory_budget: Any, custom_solver: type, custom_estimator: type
) -> None:
    """
    Raise on a bad budget, solver or estimator before any work is done.

    Whether a graph reaches the solver depends on its shapes, so a check left to
    the dispatch would pass on one model and fail on the next. Budget 1 uses
    neither solver nor estimator, and leaves them unchecked.
    """
    try:
        in_range = bool(0 <= memory_budget <= 1)  # False for NaN
    except TypeError:
        in_range = False
    if not in_range:
        raise RuntimeError(
            "The valid ranges for memory budget are 0 <= m <= 1. The provided value "
            f"is {memory_budget!r}. Set torch._functorch.config."
            "activation_memory_budget to a number in that range."
        )
    if memory_budget < 1:
        _check_name(
            "activation_memory_budget_solver",
            "memory budget knapsack solver",
            _SOLVERS,
            custom_solver,
        )
        _check_name(
            "activation_memory_budget_runtime_estimator",
            "runtime estimator",
            _ESTIMATORS,
            custom_estimator,
        )


def check_item_indices(indices: Iterable[Any], num_items: int, role: str) -> list[int]:
    """
    Return one list of a custom solver's answer as ints, or raise.

    The list may be partial: an item that is not listed as recomputed is saved.
    """
    prefix = f"The {role} indices from activation_memory_budget_solver must be"
    if not isinstance(indices, Iterable):
        raise RuntimeError(f"{prefix} a list, got {indices!r}.")
    checked = []
    for index in indices:
        try:
            position = None if isinstance(index, bool) else operator.index(index)
        except TypeError:
            position = None
        if position is None or not 0 <= position < num_items:
            raise RuntimeError(
                f"{prefix} integers in range({num_items}), got {index!r}."
            )
        checked.append(position)
    return checked
