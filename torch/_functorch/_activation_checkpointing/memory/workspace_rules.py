"""What ATen's kernels allocate besides their results, as far as shapes tell."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from ..analysis.ops import (
    is_contiguous,
    is_pointwise,
    MATMULS,
    op_packet,
    shape_hint,
    tensor_bytes,
)
from ..analysis.values import get_argument
from ..compat import size_hint
from ..device import DeviceSpec


aten = torch.ops.aten

Describe = Callable[[torch.device], DeviceSpec]

_ATTENTION_GRADIENTS = (
    aten._scaled_dot_product_efficient_attention_backward,
    aten._scaled_dot_product_flash_attention_backward,
)

# The workspace of ATen's CPU kernels, as a multiple of their first input.
_CPU_WORKSPACE: dict[object, float] = {
    aten._safe_softmax: 0.25,
    aten.binary_cross_entropy_with_logits: 2,
    aten.logsumexp: 1,
    aten.mse_loss: 1,
    aten.native_batch_norm_backward: 1,
    aten.native_dropout: 1,
    aten.native_dropout_backward: 1,
}

# oneDNN pads channels to a multiple of the widest vector's floats.
_CHANNEL_BLOCK = 16

_COPY_STRIDED_INPUTS = (
    aten._log_softmax,
    aten._log_softmax_backward_data,
    aten._softmax,
    aten._softmax_backward_data,
    aten.embedding_dense_backward,
    aten.native_layer_norm,
    aten.native_layer_norm_backward,
)


def _blocked_bytes(image: torch.Tensor) -> int:
    channels = max(size_hint(image.shape[1]), 1)
    return tensor_bytes(image) // channels * (channels + -channels % _CHANNEL_BLOCK)


def convolution_workspace_bytes(
    node: fx.Node, device: DeviceSpec, made_channels_last: bool
) -> int:
    backward = op_packet(node) is aten.convolution_backward
    data = get_argument(node, "input").meta["val"]
    weight = get_argument(node, "weight").meta["val"]
    result = (get_argument(node, "grad_output") if backward else node).meta["val"]
    in_bytes, out_bytes, weight_bytes = map(tensor_bytes, (data, result, weight))
    batch, channels, *_ = shape_hint(data)
    channels_last = (made_channels_last and data.dim() == 4) or (
        channels > 1 and size_hint(data.stride(1)) == 1
    )
    if device.type != "cpu":
        # cuDNN's tensor core kernels are channels-last, and work on transposed copies.
        is_half = data.element_size() == 2
        transposes = device.type == "cuda" and is_half and not channels_last
        return in_bytes + out_bytes + weight_bytes if transposes else 0

    # ATen's own kernel unfolds the input.
    strided = any(step != 1 for step in get_argument(node, "stride"))
    window = math.prod(shape_hint(weight)[2:])
    small = batch == 1 and size_hint(data.numel()) <= 20480 and window <= 9
    if small or data.dtype not in device.onednn_dtypes:
        positions = math.prod(shape_hint(result)[2:])
        columns = batch * channels * window * positions * data.element_size()
        # The input's gradient is folded from a buffer that is not the allocator's.
        unfolds = not backward or get_argument(node, "output_mask")[1]
        return columns if unfolds and (window > 1 or strided) else 0

    # oneDNN reorders each operand that is not channels-last into a blocked layout.
    if channels_last:
        return weight_bytes * (2 if backward else 1)
    in_bytes, out_bytes = map(_blocked_bytes, (data, result))
    if backward and not get_argument(node, "output_mask")[0]:
        # A network's first layer reads its image as it is.
        return in_bytes * (channels != 3) + out_bytes + weight_bytes
    if backward:
        return max(in_bytes + out_bytes + weight_bytes, 2 * in_bytes * strided)
    transposed = get_argument(node, "transposed")
    return max(in_bytes + weight_bytes, out_bytes * (2 if transposed else 1))


def _scan_bytes(node: fx.Node) -> int:
    """It holds the first step's results and the last's, and scatters by 64-bit indices."""
    carried: Any = node.args[1]
    stacked = filter(torch.is_tensor, node.meta["val"][len(carried) :])
    steps = [
        (math.prod(shape_hint(result)[1:]), result.element_size()) for result in stacked
    ]
    return sum(numel * (2 * itemsize + 8) for numel, itemsize in steps)


def _attention_bytes(node: fx.Node) -> int:
    """
    CUDA's backward sums the queries' gradient in float32, in whole blocks. These ops are
    tagged as random, so no probe runs them.
    """
    query, key = (get_argument(node, name).meta["val"] for name in ("query", "key"))
    batch, heads, length, width = shape_hint(query)
    groups = heads // size_hint(key.shape[1])
    if op_packet(node) is aten._scaled_dot_product_flash_attention_backward:
        rows, columns = 128, 32
        # With grouped queries, each head first has its own gradient of keys and values.
        expanded = 2 * groups * tensor_bytes(key) if groups > 1 else 0
    else:
        rows = columns = 64 if width <= 64 else 128
        expanded = 0
    padded = (length + -length % rows) * (width + -width % columns)
    return 4 * batch * heads * padded + expanded


def _cudnn_attention_bytes(node: fx.Node) -> int:
    """
    Forward takes none. Backward keeps the queries' gradient and a sum for each row in
    float32: see ``CompositeSDPABackwardNode`` in cudnn-frontend.
    """
    gradient, query, key, value = (
        get_argument(node, name).meta["val"]
        for name in ("grad_out", "query", "key", "value")
    )
    batch, heads, length, width = shape_hint(query)
    workspace = 4 * batch * heads * length * (width + 1)
    # With grouped queries, each head first has its own gradient of keys and values.
    for shared in (key, value):
        if (groups := heads // size_hint(shared.shape[1])) > 1:
            workspace += groups * size_hint(shared.numel()) * shared.element_size()
    if size_hint(gradient.stride(-1)) != 1:  # ATen copies it.
        workspace += size_hint(gradient.numel()) * gradient.element_size()
    return workspace


def _column_sum_bytes(node: fx.Node, device: DeviceSpec) -> int:
    """
    CUDA divides the rows of a long sum, such as a bias's gradient, among blocks of threads.
    Each stages 128 floats for each column: see ``setReduceConfig`` in Reduce.cuh.
    """
    data = node.all_input_nodes[0].meta["val"]
    dims = {dim % max(data.dim(), 1) for dim in get_argument(node, "dim") or ()}
    kept = (dim for dim in range(data.dim()) if dim not in dims)
    if not dims or not any(size_hint(data.stride(dim)) == 1 for dim in kept):
        return 0
    columns = max(size_hint(node.meta["val"].numel()), 1)
    per_thread = size_hint(data.numel()) // columns // 4
    if columns < 128 or per_thread < 256 or columns > device.resident_threads:
        return 0
    to_fill = math.ceil(device.resident_threads / columns)
    blocks = max(min(to_fill, math.ceil(per_thread / 16)), math.ceil(per_thread / 256))
    return 4 * 128 * columns * blocks


def _emulated_matmul_bytes(node: fx.Node) -> int:
    """
    oneDNN's ``gemm_bf16_matmul_t`` sums into a float32 copy of the result. Of a batch,
    it holds one matrix for each thread.
    """
    result = node.meta["val"]
    depth = size_hint(node.args[-1].meta["val"].shape[-2])  # type: ignore[union-attr]
    *batch, rows, columns = shape_hint(result)
    count = math.prod(batch)
    # ATen keeps the smallest for its own kernel.
    if result.dtype != torch.bfloat16 or count * rows * columns * depth <= 16**3:
        return 0
    return 4 * rows * columns * min(count, torch.get_num_threads())


def aten_workspace_bytes(node: fx.Node, describe: Describe) -> int:
    if node.target is torch.ops.higher_order.scan:
        return _scan_bytes(node)
    inputs = [
        val
        for arg in node.all_input_nodes
        if isinstance(val := arg.meta.get("val"), torch.Tensor)
        and val.layout == torch.strided
    ]
    if not inputs:
        return 0
    op, device, workspace = op_packet(node), describe(inputs[0].device), 0
    if op in _COPY_STRIDED_INPUTS:
        workspace = sum(tensor_bytes(val) for val in inputs if not is_contiguous(val))
    if op in MATMULS:
        workspace += device.matmul_workspace_bytes
        workspace += _emulated_matmul_bytes(node) if device.emulates_bfloat16 else 0
    if device.type == "cuda" and op in _ATTENTION_GRADIENTS:
        workspace += _attention_bytes(node)
    if op is aten._scaled_dot_product_cudnn_attention_backward:
        workspace += _cudnn_attention_bytes(node)
    if device.type == "cuda" and op in (aten.sum, aten.mean):
        workspace += _column_sum_bytes(node, device)
    if device.type != "cpu":
        return workspace
    result = node.meta.get("val")
    if aten.bernoulli.p in (node.target, *node.args[1:2]) and device.has_mkl:
        workspace += 4 * size_hint(inputs[-1].numel())  # MKL draws 32-bit integers.
    if (is_pointwise(node) or op is aten.sum) and isinstance(result, torch.Tensor):
        # CPU kernels promote an operand of another dtype by copying it.
        workspace += sum(
            size_hint(val.numel()) * result.element_size()
            for val in inputs
            if val.dtype != result.dtype
            and result.dtype != torch.bool
            and op not in (aten.where, aten.masked_fill)
        )
    return workspace + int(_CPU_WORKSPACE.get(op, 0) * tensor_bytes(inputs[0]))
