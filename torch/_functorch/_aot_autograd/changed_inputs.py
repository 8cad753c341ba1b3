"""
Tells the partitioner which inputs are parameters, and which change in place as soon as
their graph has returned.

Dynamo ends a graph at ``x.t_()`` on an input, and runs that in eager mode. A backward
that recomputed from ``x`` would then fail autograd's version check, so the partitioner
treats ``x`` as it does an input that the graph itself mutates.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch._activation_checkpointing.analysis.values import (
    CHANGED_NEXT,
    PARAMETER,
)
from torch._functorch._aot_autograd.descriptors import (
    AOTInput,
    PlainAOTInput,
    SubclassGetAttrAOTInput,
)


def changed_input_indices(module: torch.nn.Module) -> tuple[int, ...]:
    """The positions of the inputs that Dynamo has marked in the graph of ``module``."""
    is_graph = isinstance(module, fx.GraphModule)
    inputs = module.graph.find_nodes(op="placeholder") if is_graph else ()  # type: ignore[union-attr]
    return tuple(i for i, node in enumerate(inputs) if CHANGED_NEXT in node.meta)


def mark_changed_next(graph: fx.Graph, indices: Sequence[int]) -> None:
    changed = list(map(PlainAOTInput, indices))
    for node in graph.find_nodes(op="placeholder"):
        if node.meta.get("desc") in changed:
            node.meta[CHANGED_NEXT] = True


def mark_parameters(
    graph: fx.Graph, args: Sequence[Any], descs: Sequence[AOTInput]
) -> None:
    """A leaf that requires grad counts as one."""
    arg_of = dict(zip(descs, args))
    for node in graph.find_nodes(op="placeholder"):
        desc: Any = node.meta.get("desc")
        while isinstance(desc, SubclassGetAttrAOTInput):
            desc = desc.base
        if isinstance(arg := arg_of.get(desc), torch.Tensor):
            if isinstance(arg, torch.nn.Parameter) or (
                arg.requires_grad and arg.is_leaf
            ):
                node.meta[PARAMETER] = arg.requires_grad
