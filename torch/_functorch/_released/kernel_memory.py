"""Released import path. See ``graph/backend.py``."""

from collections.abc import Collection

from torch import fx
from torch._functorch._activation_checkpointing.graph.backend import BackendModel
from torch._inductor import config
from torch._inductor.activation_memory import InductorModel


__all__ = [
    "is_copied_by_inductor",
    "is_inlined",
    "shares_kernel_call",
    "workspace_bytes",
]


def _inductor() -> InductorModel:
    return InductorModel(channels_last=config.layout_optimization)


def workspace_bytes(node: fx.Node, inductor: bool) -> int:
    return (_inductor() if inductor else BackendModel()).workspace_bytes(node)


def shares_kernel_call(node: fx.Node) -> bool:
    return _inductor().shares_kernel_call(node)


def is_copied_by_inductor(node: fx.Node) -> bool:
    return _inductor().copies_input(node)


def is_inlined(
    node: fx.Node,
    readers: Collection[fx.Node],
    expression: Collection[fx.Node],
    num_loads: int,
) -> bool:
    return _inductor().is_inlined(node, readers, expression, num_loads)
