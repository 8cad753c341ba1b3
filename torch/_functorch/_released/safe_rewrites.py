"""Released import path. See ``graph/rewrites.py``."""

from torch._functorch._activation_checkpointing.graph.rewrites import (
    expose_random_masks,
    find_mutated_inputs,
    snapshot_mutated_inputs,
)


__all__ = ["expose_random_masks", "find_mutated_inputs", "snapshot_mutated_inputs"]
