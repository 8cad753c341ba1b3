"""Released import path. See ``graph/values.py``."""

from torch._functorch._activation_checkpointing.compat import size_hint
from torch._functorch._activation_checkpointing.graph.values import (
    aliased_input,
    backward_needs,
    BackwardNeeds,
    get_argument,
    is_checkpointed,
    is_saveable,
    nested_nodes,
    storage_bytes,
    storage_root,
)


__all__ = [
    "aliased_input",
    "backward_needs",
    "BackwardNeeds",
    "get_argument",
    "is_checkpointed",
    "is_saveable",
    "nested_nodes",
    "size_hint",
    "storage_bytes",
    "storage_root",
]
