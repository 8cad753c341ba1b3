"""Which ops are costly to recompute, and their FLOPs from shapes."""

import logging
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import fx
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from ..compat import size_hint
from .values import backward_needs, EARLY, forward_ops, nested_nodes, NodeInfo


log = logging.getLogger(__name__)


def _attention_flops(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    # Q @ K^T and P @ V for each query head, which also covers grouped queries.
    rows = math.prod(query.shape[:-1])
    return 2 * rows * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _flash_flops(
    query: Any, key: Any, value: Any, ends: Any, *_: Any, **__: Any
) -> int:
    # Heads come after tokens. Packed sequences are taken to be of one length.
    keys = key.shape[-3] // (1 if ends is None else max(ends.numel() - 1, 1))
    return 2 * math.prod(query.shape[:-1]) * keys * (query.shape[-1] + value.shape[-1])


def _efficient_flops(
    query: Any, key: Any, value: Any, bias: Any, ends: Any, *_: Any, **__: Any
) -> int:
    return _flash_flops(query, key, value, ends)


def _matmul_flops(left: Any, right: Any, *_: Any, **__: Any) -> int:
    # Grouped operands share out their rows, columns or inner dimension among the
    # groups, so the groups multiply the work only when both are batched.
    groups = left.shape[0] if left.dim() == right.dim() == 3 else 1
    rows = left.shape[-2] if left.dim() > 1 else 1
    columns = right.shape[-1] if right.dim() > 1 else 1
    return 2 * groups * rows * left.shape[-1] * columns


def _add_matmul_flops(bias: Any, left: Any, right: Any, *_: Any, **__: Any) -> int:
    return _matmul_flops(left, right)


def _rnn_layer_flops(sequence: Any, w_ih: Any, w_hh: Any, *_: Any, **__: Any) -> int:
    return 2 * math.prod(sequence.shape[:-1]) * (w_ih.numel() + w_hh.numel())


def _guess_flops(arguments: Any, results: Any) -> int:
    """Those of a matmul that has the op's three largest tensors' sizes."""
    tensors = filter(torch.is_tensor, pytree.tree_leaves((arguments, results)))
    sizes = sorted((tensor.numel() for tensor in tensors), reverse=True)
    return 2 * math.isqrt(math.prod(sizes[:3]))


# By name, since a build may lack an op. FlopCounterMode's formulas do the rest. It has
# some of these too, but misreads their arguments.
_FORMULAS: dict[str, Callable[..., int]] = {
    "aten._scaled_dot_product_flash_attention_for_cpu": _attention_flops,
    "aten._scaled_dot_product_fused_attention_overrideable": _attention_flops,
    "aten._scaled_dot_product_attention_math_for_mps": _attention_flops,
    "flex_attention": _attention_flops,
    "aten._flash_attention_forward": _flash_flops,
    "aten._efficient_attention_forward": _efficient_flops,
    "aten.mm": _matmul_flops,
    "aten.bmm": _matmul_flops,
    "aten.addmm": _add_matmul_flops,
    "aten.baddbmm": _add_matmul_flops,
    "aten._grouped_mm": _matmul_flops,
    "aten._scaled_grouped_mm": _matmul_flops,
    "aten._scaled_grouped_mm_v2": _matmul_flops,
    "aten._scaled_mm_v2": _matmul_flops,
    "aten._int_mm": _matmul_flops,
    "aten.mv": _matmul_flops,
    "aten.addmv": _add_matmul_flops,
    "aten.addbmm": _add_matmul_flops,
    "aten._addmm_activation": _add_matmul_flops,
    "aten.mkldnn_rnn_layer": _rnn_layer_flops,
}


def _formula(node: fx.Node) -> Callable[..., int] | None:
    from torch.utils.flop_counter import flop_registry

    if not isinstance(node.target, torch._ops.OperatorBase):
        return None
    op = getattr(node.target, "overloadpacket", node.target)
    if "kernel_idx" in node.kwargs:
        # A formula is registered for the kernel inside any autotuner or heuristics.
        op = kernel_side_table.get_kernel(node.kwargs["kernel_idx"])  # type: ignore[arg-type]
        while op not in flop_registry and hasattr(op, "fn"):
            op = op.fn
    if own := _FORMULAS.get(str(op)):
        return own
    return flop_registry.get(op)


def is_costly(node: fx.Node) -> bool:
    """Whether ``node`` is, or holds in its body, an op with a FLOP formula."""
    return any(map(_formula, nested_nodes(node)))


def _at_size_hints(value: Any) -> Any:
    # A formula that compares symbolic sizes would add guards.
    if isinstance(value, torch.Tensor) and not all(
        isinstance(size, int) for size in value.shape
    ):
        return value.new_empty([size_hint(size) for size in value.shape])
    return size_hint(value) if isinstance(value, torch.SymInt) else value


def count_flops(node: fx.Node) -> int:
    """
    The FLOPs of ``node`` at the example input's sizes, without running it.

    Each body of a higher-order op counts once. Ops that are not costly count 0.
    """
    total = 0
    for inner in nested_nodes(node):
        if formula := _formula(inner):
            values = fx.map_arg((inner.args, inner.kwargs), lambda n: n.meta.get("val"))
            (args, kwargs), out_val = pytree.tree_map(
                _at_size_hints, (values, inner.meta.get("val"))
            )
            try:
                total += formula(*args, **kwargs, out_val=out_val)
            except Exception:
                # A count must not fail a compile.
                log.debug("The FLOP formula of %s raised", inner.target, exc_info=True)
                total += _guess_flops((args, kwargs), out_val)
    return total


def forward_flops(node_info: NodeInfo) -> int:
    ops = (
        op
        for node in node_info.required_fw_nodes
        for op in forward_ops(node, node_info)
    )
    return sum(count_flops(op) for op in dict.fromkeys(ops) if EARLY not in op.meta)


def recomputed_flops(node_info: NodeInfo, saved: Iterable[fx.Node]) -> int:
    computed = backward_needs(node_info, saved).computed
    ops = (op for node in computed for op in forward_ops(node, node_info))
    return sum(count_flops(op) for op in ops if EARLY not in op.meta)
