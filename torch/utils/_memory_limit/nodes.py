"""Finds the autograd node that runs the backward of a compiled graph."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves


def backward_node(outputs: Any, first_sequence_nr: int) -> Any:
    """
    The node behind ``outputs``, or None if they need no gradient.

    ``first_sequence_nr`` is autograd's counter from before the call.
    """
    pending = [t.grad_fn for t in tree_leaves(outputs) if isinstance(t, torch.Tensor)]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen or node._sequence_nr() < first_sequence_nr:
            continue
        if hasattr(getattr(node, "_forward_cls", None), "_lazy_backward_info"):
            return node
        # An output that is a view is made again outside the compiled function.
        seen.add(node)
        pending += (parent for parent, _ in node.next_functions)
    return None
