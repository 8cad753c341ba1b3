"""Released import path. See ``settings.py``."""

from collections.abc import Sequence

from torch._functorch._activation_checkpointing import settings
from torch._functorch._activation_checkpointing.settings import check_item_indices
from torch._inductor.custom_graph_pass import (
    CustomKnapsackSolver,
    CustomRuntimeEstimator,
)


__all__ = ["check_budget_settings", "check_item_indices"]


def check_budget_settings(memory_budget: object, solvers: Sequence[str]) -> None:
    settings.check_budget_settings(
        memory_budget, CustomKnapsackSolver, CustomRuntimeEstimator, solvers
    )
