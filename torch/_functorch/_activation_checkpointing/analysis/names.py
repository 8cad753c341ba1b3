"""Names a node as the user knows it: by module, shape and line, not as ``mul_65``."""

from __future__ import annotations

import operator
import re
from typing import TYPE_CHECKING

from ..compat import size_hint
from .values import is_tensor, LOOP, storage_bytes


if TYPE_CHECKING:
    from torch import fx, Tensor


# Parts of Dynamo's paths that say how it reached the model.
_NOISE = [
    "L",
    "G",
    "self",
    "args",
    "cell_contents",
    "fn",
    "forward",
    "getattr",
    "_modules",
    "_orig_mod",
]


def _is_noise(word: str) -> bool:
    return word in _NOISE or word.startswith("__")


def source_line(node: fx.Node) -> str:
    """The innermost line of user code behind ``node``; empty if that is not known."""
    frames = re.findall(r'File "(.*)", line (\d+).*\n(.*)', node.stack_trace or "")
    return "{}:{}: {}".format(*map(str.strip, frames[-1])) if frames else ""


def module_of(node: fx.Node) -> str:
    """The innermost module's path, with a * for the number of a layer."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    paths = [path for path, _ in (stack or {}).values() if "__import_" not in path]
    words = re.findall(r"\w+", paths[-1]) if paths else []
    named = ("*" if word.isdigit() else word for word in words if not _is_noise(word))
    return ".".join(named).lstrip("*.")


def known_by(node: fx.Node) -> fx.Node:
    """The op behind a result. Tiles go by the widest op that has a line of source."""
    if node.target is operator.getitem:
        return known_by(node.all_input_nodes[0])
    if loop := node.meta.get(LOOP):
        named = [op for op in loop.ops if source_line(op)] or loop.ops
        return max(named, key=storage_bytes)
    return node


def _place(node: fx.Node) -> str:
    module, line = module_of(node), source_line(node)
    return (f" in {module}" if module else "") + (f" at {line}" if line else "")


def describe_op(node: fx.Node) -> str:
    op = known_by(node)
    name = getattr(getattr(op.target, "overloadpacket", op.target), "__name__", "input")
    return ("tiles" if LOOP in node.meta else name) + _place(op)


def describe_tensor(tensor: Tensor) -> str:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return f"{dtype}{list(map(size_hint, tensor.shape))}"


def describe_value(node: fx.Node) -> str:
    if not is_tensor(node):
        return describe_op(node)
    return describe_tensor(node.meta["val"]) + _place(known_by(node))
