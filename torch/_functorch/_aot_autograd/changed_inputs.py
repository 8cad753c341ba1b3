"""
Tells the partitioner which inputs are parameters, and which change in place as soon as
their graph has returned.

Dynamo ends a graph at ``x.t_()`` on an input, and runs that in eager mode. A backward
that recomputed from ``x`` would then fail autograd's version check, so the partitioner
treats ``x`` as it does an input that the graph itself mutates.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch._activation_checkpointing.graph.values import (
    CHANGED_NEXT,
    PARAMETER,
)
from torch._functorch._aot_autograd.descriptors import (
    AOTInput,
    PlainAOTInput,
    SubclassGetAttrAOTInput,
)
from torch._guards import GuardsContext, Source, TracingContext


# Each traced frame has one GuardsContext.
_noted: weakref.WeakKeyDictionary[GuardsContext, list[Source]] = (
    weakref.WeakKeyDictionary()
)


def note_changed_next(source: Source | None) -> None:
    if source is not None:
        _noted.setdefault(TracingContext.get().guards_context, []).append(source)


def changed_next() -> list[Source]:
    context = TracingContext.try_get()
    return _noted.get(context.guards_context, []) if context else []


def mark_changed_next(graph: fx.Graph, sources: Sequence[Source | None] | None) -> None:
    noted = changed_next()
    changed = [PlainAOTInput(i) for i, x in enumerate(sources or ()) if x in noted]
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
