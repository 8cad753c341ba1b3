"""Released import path. See ``torch.utils._activation_benchmark``."""

from torch.utils._activation_benchmark.measure import (
    eager_flops,
    peak_bytes,
    recomputed_share,
    relative_error,
    saved_bytes,
    StepFlops,
)


__all__ = [
    "eager_flops",
    "peak_bytes",
    "recomputed_share",
    "relative_error",
    "saved_bytes",
    "StepFlops",
]
