"""What differs between the releases of PyTorch that this package runs on."""

from typing import Any

import torch
from torch.fx.experimental import symbolic_shapes


# Its name in 2.11 is size_hint.
_HINT = getattr(symbolic_shapes, "optimization_hint", None) or getattr(  # noqa: B009
    symbolic_shapes, "size_hint"
)


def size_hint(size: int | torch.SymInt) -> int:
    """The value of a dynamic size in the example input, without a guard."""
    return size if isinstance(size, int) else _HINT(size, fallback=4096)


def realize_threshold(inductor_config: Any, what: str, on_cpu: bool) -> int:
    """Inductor's ``realize_<what>_threshold``. From 2.13, None means by device."""
    threshold = getattr(inductor_config, f"realize_{what}_threshold")
    if threshold is not None:
        return threshold
    if on_cpu:
        return getattr(inductor_config, f"realize_cpu_{what}_threshold")
    return getattr(inductor_config, f"_realize_{what}_threshold_default")
