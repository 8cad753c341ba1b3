"""
Has fake CPU tensors go through the ops that CUDA tensors would, where memory differs.

A build without CUDA has the meta kernels of CUDA's ops, but none of the code that chooses
among them.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from typing import Any, TYPE_CHECKING

import torch
from torch import Tensor
from torch._dynamo.memory_limit.trace.calls import in_backward
from torch._functorch._activation_checkpointing.analysis.flops import count_flops
from torch._functorch._activation_checkpointing.analysis.ops import node_of_call
from torch._functorch._activation_checkpointing.device import describe_device
from torch._functorch._activation_checkpointing.memory.backend import BackendModel
from torch.utils._python_dispatch import (
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)
from torch.utils._pytree import tree_leaves, tree_map_only
from .memo import describe_call
from .tensors import TransparentMode, written


if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from torch._dynamo.memory_limit.trace.storages import LiveStorages


aten = torch.ops.aten

# Autocast runs these in float32 on CUDA, and leaves them as they are on the CPU.
_IN_FLOAT32 = (
    aten.cumsum.default,
    aten.exp.default,
    aten.group_norm.default,
    aten.layer_norm.default,
    aten.log.default,
    aten.log_softmax.int,
    aten.logsumexp.default,
    aten.pow.Tensor_Scalar,
    aten.rsqrt.default,
    aten.softmax.int,
    aten.softplus.default,
)
# Of the rows of a head, and of a mask.
_ALIGNMENT = 8


def _attention(
    capability: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The first kernel that takes the operands, in the order of sdp_utils.cpp."""
    mask, operands = attn_mask, (query, key, value)
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, query.new_zeros(()), query.new_full((), -torch.inf))
    width = max(query.size(-1), value.size(-1))
    is_dense = all(x.dim() == 4 and x.stride(-1) == 1 for x in operands)
    is_half = is_dense and query.element_size() == 2 and capability >= 80
    is_aligned = not (query.size(-1) % _ALIGNMENT or value.size(-1) % _ALIGNMENT)
    is_fixed = mask is None or not mask.requires_grad
    if (
        is_half
        and capability in (90, 100, 103)
        and is_aligned
        and is_fixed
        and width <= 128
    ):
        op = aten._scaled_dot_product_cudnn_attention
        return op(*operands, mask, True, dropout_p, is_causal, scale=scale)[0]
    if is_half and mask is None and query.size(-1) == value.size(-1) <= 256:
        op = aten._scaled_dot_product_flash_attention
        return op(*operands, dropout_p, is_causal, scale=scale)[0]
    if is_dense and is_aligned and query.size(1) == key.size(1):
        if mask is not None:
            length = key.size(2)
            if padding := -length % _ALIGNMENT:
                mask = torch.nn.functional.pad(mask, (0, padding))[..., :length]
            mask = mask.expand(*query.shape[:3], length)
        op = aten._scaled_dot_product_efficient_attention
        return op(*operands, mask, True, dropout_p, is_causal, scale=scale)[0]
    return aten._scaled_dot_product_attention_math(
        *operands, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """The CPU's keeps a mask of floats."""
    return aten.native_dropout(x, p, train)[0] if train and p else x


def _in_float32(op: Any, *args: Any, **kwargs: Any) -> Any:
    def widened(x: Tensor) -> Tensor:
        return x.float() if x.is_floating_point() and x.element_size() == 2 else x

    with torch._C._DisableAutocast():
        return op(*tree_map_only(Tensor, widened, args), **kwargs)


@contextlib.contextmanager
def choosing_as_cuda(capability: int) -> Iterator[None]:
    """It changes the kernels of all threads."""
    kernels = {
        aten.scaled_dot_product_attention.default: functools.partial(
            _attention, capability
        ),
        aten.dropout.default: _dropout,
    }

    def forget_kernels() -> None:
        """Tracing goes by a cache of Python's, and a stale entry would lose gradients."""
        for op in (*kernels, *_IN_FLOAT32):
            op._dispatch_cache.clear()

    with (
        contextlib.ExitStack() as stack,
        torch.library._scoped_library("aten", "IMPL") as library,
        # With oneDNN, Inductor takes any convolution to be faster channels-last.
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
    ):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Warning only once")
            for op, kernel in kernels.items():
                library.impl(op, kernel, "AutogradCPU")
            for op in _IN_FLOAT32:
                library.impl(op, functools.partial(_in_float32, op), "AutocastCPU")
        forget_kernels()
        stack.callback(forget_kernels)
        yield


@functools.cache
def _runs_no_kernel(op: Any) -> bool:
    is_view = op.is_view or op.overloadpacket in (aten.set_, aten._unsafe_view)
    is_view |= op.namespace == "profiler" or op.overloadpacket is aten.record_stream
    return is_view or "empty" in op.__name__ or torch.Tag.inplace_view in op.tags


def _passing_seconds(op: Any, args: Any, kwargs: Any, result: Any) -> float:
    """Of an op on lists of tensors, or one that only writes to its operands."""
    tensors = tree_leaves((args, kwargs, result, written(op, args, kwargs)))
    device = describe_device(torch.device("cpu"))
    nbytes = sum(x.nbytes for x in tensors if torch.is_tensor(x))
    return nbytes / device.memory_bandwidth + device.launch_seconds


class EagerKernels(TransparentMode):
    """Adds up the time of eager ops, and allocates their workspace, as the planner has them."""

    def __init__(self, storages: LiveStorages | None = None) -> None:
        super().__init__()
        self.storages = storages
        self.seconds = self.backward_seconds = 0.0
        self._known: dict[object, tuple[float, int]] = {}

    @staticmethod
    def active() -> EagerKernels | None:
        modes = _get_current_dispatch_mode_stack()
        return next((x for x in modes if isinstance(x, EagerKernels)), None)

    def add(self, seconds: float, is_backward: bool | None = None) -> None:
        self.seconds += seconds
        if in_backward() if is_backward is None else is_backward:
            self.backward_seconds += seconds

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if _runs_no_kernel(op):
            return result
        if result is None or "foreach" in op.__name__:
            self.add(_passing_seconds(op, args, kwargs, result))
            return result
        key, _ = describe_call(op, args, kwargs)
        if key is None or key not in self._known:
            node, model = node_of_call(op, args, kwargs, result), BackendModel()
            with _disable_current_modes():
                seconds = model.seconds(node, count_flops(node))
                self._known[key] = seconds, model.workspace_bytes(node)
            for own in node.graph.nodes:  # They refer to each other.
                own.meta.clear()
        seconds, workspace_bytes = self._known[key]
        self.add(seconds)
        if workspace_bytes:
            torch.empty(workspace_bytes, dtype=torch.uint8)
        return result
