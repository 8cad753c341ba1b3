"""Lowers a custom op's recording and its replay, with the layouts that the op asks for."""

from __future__ import annotations

from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._higher_order_ops.generator_replay import (
    run_and_save_generators,
    run_with_generators,
)
from torch._inductor import ir
from torch._inductor.lowering import fallback_handler, register_lowering
from torch._inductor.virtualized import V
from torch._library.utils import get_layout_constraint_tag


def _constrain(arg: Any, traced: Any, tag: torch.Tag) -> Any:
    if not isinstance(arg, ir.TensorBox):
        return arg
    if tag == torch.Tag.needs_contiguous_strides:
        return ir.ExternKernel.require_contiguous_strides(arg)
    # These meet each of the other constraints.
    return ir.ExternKernel.require_exact_strides(arg, traced.meta["val"].stride())


@register_lowering(
    [run_and_save_generators, run_with_generators], type_promotion_kind=None
)
def _lower_with_generators(*args: Any, **kwargs: Any) -> Any:
    node = V.graph.current_node
    op = next(arg for arg in args if isinstance(arg, torch._ops.OpOverload))
    tag = get_layout_constraint_tag(op)
    leaves, spec = pytree.tree_flatten((args, kwargs))
    pairs = zip(leaves, pytree.tree_leaves((node.args, node.kwargs)), strict=True)
    args, kwargs = pytree.tree_unflatten([_constrain(*p, tag) for p in pairs], spec)
    return fallback_handler(node.target)(*args, **kwargs)
