"""Released import path. See ``profiler.py``."""

from torch import fx
from torch._functorch import config, partitioners


__all__ = ["profile_node"]


def profile_node(node: fx.Node) -> float:
    with config.patch(activation_memory_budget_runtime_estimator="profile"):
        return partitioners.estimate_runtime(node)
