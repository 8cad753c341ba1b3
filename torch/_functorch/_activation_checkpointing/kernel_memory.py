"""
Where a backend's allocations differ from the values of the graph: kernels take
scratch memory, and Inductor gives no buffer to a value that it fuses away.
"""

import math
from collections.abc import Collection

import torch
import torch.utils._pytree as pytree
from torch import fx
from torch._functorch._activation_checkpointing.joint_graph_utils import (
    get_argument,
    size_hint,
)
from torch._inductor import config as inductor_config, inductor_prims


aten = torch.ops.aten
prims = torch.ops.prims

# Scratch memory of ATen's CPU kernels, as a multiple of their first input.
_CPU_SCRATCH: dict[object, float] = {
    aten._safe_softmax: 0.25,
    aten.logsumexp: 1,
    aten.mse_loss: 1,
    aten.native_batch_norm_backward: 1,
    aten.native_dropout: 1,
    aten.native_dropout_backward: 1,
}

_COPY_STRIDED_INPUTS = (
    aten._log_softmax,
    aten._log_softmax_backward_data,
    aten._softmax,
    aten._softmax_backward_data,
    aten.embedding_dense_backward,
    aten.native_layer_norm,
    aten.native_layer_norm_backward,
)

# Ops that Inductor lowers to an expression per element, though ATen does not tag
# them as pointwise.
_ELEMENTWISE = (
    aten.cat,
    aten.constant_pad_nd,
    aten.copy,
    aten.embedding,
    aten.flip,
    aten.full,
    aten.gather,
    aten.index,
    aten._unsafe_index,
    aten.repeat,
    aten.scalar_tensor,
    aten.select_scatter,
    aten.slice_scatter,
    prims.convert_element_type,
    inductor_prims.fma.overloadpacket,
    prims.iota,
    inductor_prims.random.overloadpacket,
)

# Past these sizes Inductor stores an expression even if it has a single reader.
_MAX_INLINED_LOADS = 8
_MAX_INLINED_OPS = 30

# Inductor stores their result on the CPU rather than compute it for each reader.
_SLOW_ON_CPU = (
    aten.exp,
    aten.log,
    aten.log10,
    aten.log1p,
    aten.log2,
    aten.sigmoid,
    aten.tanh,
)

_REDUCTIONS = (
    aten.amax,
    aten.amin,
    aten.any,
    aten.mean,
    aten.sum,
    aten.var,
    aten.var_mean,
)


def _packet(node: fx.Node) -> object:
    return getattr(node.target, "overloadpacket", None)


def _nbytes(tensor: torch.Tensor) -> int:
    return size_hint(tensor.numel()) * tensor.element_size()


def _shape(tensor: torch.Tensor) -> list[int]:
    return [size_hint(size) for size in tensor.shape]


def _is_contiguous(tensor: torch.Tensor) -> bool:
    # Tensor.is_contiguous would guard on dynamic sizes.
    shape = _shape(tensor)
    return all(
        shape[dim] == 1 or size_hint(stride) == math.prod(shape[dim + 1 :])
        for dim, stride in enumerate(tensor.stride())
    )


def _is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _inductor_turns_channels_last(operand: object) -> bool:
    return (
        inductor_config.layout_optimization
        and isinstance(operand, torch.Tensor)
        and operand.dim() == 4
    )


def _cpu_convolution_scratch(node: fx.Node, inductor: bool) -> int:
    backward = _packet(node) is aten.convolution_backward
    data = get_argument(node, "input").meta["val"]
    weight = get_argument(node, "weight").meta["val"]
    result = (get_argument(node, "grad_output") if backward else node).meta["val"]
    strided = any(step != 1 for step in get_argument(node, "stride"))
    transposed = get_argument(node, "transposed")
    batch, *_ = _shape(data)
    window = math.prod(_shape(weight)[2:])
    in_bytes, out_bytes, weight_bytes = map(_nbytes, (data, result, weight))

    # ATen's choice between its own kernel, which unfolds the input, and oneDNN.
    direct = window == 1 and not strided
    if not torch.backends.mkldnn.is_available() or data.dtype == torch.float64:
        unfolds = True
    elif batch == 1 and size_hint(data.numel()) <= 20480 and window <= 9:
        unfolds = True
    else:
        unfolds = direct and batch < 16 and torch.get_num_threads() == 1
    if unfolds:
        positions = math.prod(_shape(result)[2:])
        columns = batch * _shape(data)[1] * window * positions * data.element_size()
        return 0 if direct else columns

    # oneDNN reorders each operand that is not channels-last into a blocked layout.
    channels_last = _shape(data)[1] > 1 and size_hint(data.stride(1)) == 1
    if channels_last or (inductor and _inductor_turns_channels_last(data)):
        return weight_bytes * (2 if backward else 1)
    if backward:
        return max(in_bytes + out_bytes + weight_bytes, 2 * in_bytes * strided)
    return max(in_bytes + weight_bytes, out_bytes * (2 if transposed else 1))


def workspace_bytes(node: fx.Node, inductor: bool) -> int:
    """
    The bytes that ``node``'s kernel allocates and frees again, besides its results.

    cuDNN and cuBLAS size their workspaces at run time, and count 0 here.
    """
    inputs = [
        val
        for arg in node.all_input_nodes
        if isinstance(val := arg.meta.get("val"), torch.Tensor)
        and val.layout == torch.strided
    ]
    if not inputs:
        return 0
    op, on_cpu = _packet(node), inputs[0].device.type == "cpu"
    if op in (aten.convolution, aten.convolution_backward):
        return _cpu_convolution_scratch(node, inductor) if on_cpu else 0
    if inductor:
        return 0
    scratch = 0
    if op in _COPY_STRIDED_INPUTS:
        scratch = sum(_nbytes(val) for val in inputs if not _is_contiguous(val))
    if not on_cpu:
        return scratch
    result = node.meta.get("val")
    if _is_pointwise(node) and isinstance(result, torch.Tensor):
        # CPU kernels promote an operand of another dtype by copying it.
        scratch += sum(
            size_hint(val.numel()) * result.element_size()
            for val in inputs
            if val.dtype != result.dtype
            and result.dtype != torch.bool
            and op not in (aten.where, aten.masked_fill)
        )
    return scratch + int(_CPU_SCRATCH.get(op, 0) * _nbytes(inputs[0]))


def _is_elementwise(node: fx.Node) -> bool:
    return _is_pointwise(node) or _packet(node) in _ELEMENTWISE


def _is_fusible(node: fx.Node) -> bool:
    return (
        _is_elementwise(node)
        or _packet(node) in _REDUCTIONS
        or getattr(node.target, "is_view", False)
    )


def _writes_on_cpu(node: fx.Node) -> bool:
    results = pytree.tree_leaves(node.meta.get("val"))
    return all(r.device.type == "cpu" for r in results if isinstance(r, torch.Tensor))


def shares_kernel_call(node: fx.Node) -> bool:
    """On the CPU, Inductor runs consecutive loops in one call, and frees after it."""
    return _is_fusible(node) and _writes_on_cpu(node)


def is_copied_by_inductor(node: fx.Node) -> bool:
    """Whether ``node`` is an input that a convolution needs a channels-last copy of."""
    return (
        node.op == "placeholder"
        and _inductor_turns_channels_last(node.meta.get("val"))
        and any(_packet(user) is aten.convolution for user in node.users)
        and size_hint(node.meta["val"].stride(1)) != 1
    )


def is_inlined(
    node: fx.Node,
    readers: Collection[fx.Node],
    expression: Collection[fx.Node],
    num_loads: int,
) -> bool:
    """
    Whether Inductor computes ``node`` inside its readers' kernels. ``expression`` is
    ``node`` and the nodes inlined into it, which together load ``num_loads`` tensors.
    """
    if (
        not _is_elementwise(node)
        or num_loads > _MAX_INLINED_LOADS
        or len(expression) > _MAX_INLINED_OPS
    ):
        return False
    if len(readers) > 1:
        if num_loads > inductor_config.realize_reads_threshold:
            return False
        slow = any(_packet(inner) in _SLOW_ON_CPU for inner in expression)
        if slow and _writes_on_cpu(node):
            return False
    return all(map(_is_fusible, readers))
