"""Finds, in the user's code, the tensors that no plan can shrink, and why they exist."""

from __future__ import annotations

import os
import traceback
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch._functorch._activation_checkpointing.analysis.names import (
    describe_tensor,
    source_line,
)
from torch._functorch._activation_checkpointing.analysis.ops import tensor_bytes


if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch import fx


_TORCH = os.path.dirname(torch.__file__) + os.sep


class WholeTensor(NamedTuple):
    nbytes: int
    # Its type and shape, and the line that makes it.
    description: str
    # For a graph's output: where and why Dynamo broke the graph, if it did.
    graph_break: str | None = None


def _line(frame: traceback.FrameSummary) -> str:
    return f"{frame.filename}:{frame.lineno}: {frame.line}"


def largest_output(gm: fx.GraphModule, breaks: Sequence[Any]) -> WholeTensor | None:
    """
    The largest tensor that one of Dynamo's graphs makes and hands on. After one of
    ``breaks``, a function that would have been inlined returns from a graph of its own.
    """
    made = {
        node: value
        for node in gm.graph.output_node().all_input_nodes
        if node.op != "placeholder"
        and isinstance(value := node.meta.get("example_value"), torch.Tensor)
    }
    if not made:
        return None
    node = max(made, key=lambda node: tensor_bytes(made[node]))
    graph_break = None
    if reason := next((x for x in reversed(breaks) if x.user_stack), None):
        why = reason.reason.strip().partition("\n")[0]
        graph_break = f"{_line(reason.user_stack[-1])} ({why})"
    description = f"{describe_tensor(made[node])} from {source_line(node)}"
    return WholeTensor(tensor_bytes(made[node]), description, graph_break)


def made_here(tensor: torch.Tensor) -> WholeTensor:
    """``tensor``, which the eager code that is running has just made."""
    frames = (f for f in traceback.extract_stack() if not f.filename.startswith(_TORCH))
    place = "".join(f" from {_line(frame)}" for frame in list(frames)[-1:])
    return WholeTensor(tensor_bytes(tensor), describe_tensor(tensor) + place)
