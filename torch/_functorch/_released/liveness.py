"""Released import path. See ``peak/liveness.py``."""

from torch._functorch._activation_checkpointing.peak.liveness import (
    LivenessModel,
    Peak,
    predict_peak,
)


__all__ = ["LivenessModel", "Peak", "predict_peak"]
