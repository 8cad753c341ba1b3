"""Released import path. See ``torch.utils._activation_benchmark``."""

from torch.utils._activation_benchmark.plot import (
    Panel,
    Point,
    RECOMPUTE_LABEL,
    save_figure,
)


__all__ = ["Panel", "Point", "RECOMPUTE_LABEL", "save_figure"]
