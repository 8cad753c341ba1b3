"""Released import path. See ``graph/flops.py``."""

from torch._functorch._activation_checkpointing.graph.flops import (
    count_flops,
    is_costly,
)


__all__ = ["count_flops", "is_costly"]
