"""Released import path. See ``torch.utils._activation_benchmark``."""

from torch.utils._activation_benchmark.arms import (
    Arm,
    ArmFailed,
    InvalidStep,
    Result,
    Settings,
    Step,
)
from torch.utils._activation_benchmark.isolation import run_isolated
from torch.utils._activation_benchmark.planning import configured, is_patched, Planning
from torch.utils._activation_benchmark.runner import Runner


__all__ = [
    "Arm",
    "ArmFailed",
    "configured",
    "InvalidStep",
    "is_patched",
    "Planning",
    "Result",
    "run_isolated",
    "Runner",
    "Settings",
    "Step",
]
