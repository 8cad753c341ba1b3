"""
Keeps a half-precision embedding's gradient out of float32, under a limit on memory.

Inductor adds the rows into a table of float32 and casts that, which takes three times the
gradient's bytes. CUDA's own kernel also sums in float32, but only the rows that were looked up.
"""

import torch
from torch._functorch._activation_checkpointing.device import is_cpu
from torch._inductor.generated_memory import observer_cache_key


def is_left_to_aten(gradient: torch.Tensor) -> bool:
    """The CPU's kernel would round after each row."""
    if (
        not observer_cache_key()
        or gradient.element_size() > 2
        or is_cpu(gradient.device)
    ):
        return False
    from torch._inductor.lowering import lowerings, make_fallback

    if (op := torch.ops.aten.embedding_dense_backward.default) not in lowerings:
        make_fallback(op, warn=False, override_decomp=True)
    return True
