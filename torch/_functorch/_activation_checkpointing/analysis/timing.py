"""
How long an op takes on a device. On a CPU only its arithmetic counts, or else its traffic.

On a GPU a matmul takes a smooth maximum of its arithmetic and its traffic, and two terms that
make a small one slow: a latency, and a tail in which its last blocks leave multiprocessors
idle. Convolutions are priced as matmuls. Attention pays for its matmuls, for its
softmax and for each row. ``cards.py`` has the constants that differ between cards.
"""

from __future__ import annotations

import operator
from typing import NamedTuple, TYPE_CHECKING

import torch
from ..compat import size_hint
from .ops import is_pointwise, op_packet, tensor_bytes, tensors_of
from .values import get_argument, is_view


if TYPE_CHECKING:
    from torch import fx
    from ..device import DeviceSpec


aten = torch.ops.aten

# A multiprocessor computes a square of a result, or so many rows of attention, at a time.
_BLOCK = 128
# Filling a block's pipeline and storing it take as long as so much more depth.
_PIPELINE_DEPTH = 64
# A few blocks are spread out by splitting their sums, to about the geometric mean of their
# depth and this.
_SPLIT_DEPTH = 1024
# Attention's backward has so many times the FLOPs of its forward.
_ATTENTION_BACKWARD = 2.5
# The share of their traffic that is left of ops that a compiler fuses. A GPU's is fitted to
# torchtune's published steps in bfloat16, where no value in float32 is ever stored.
_FUSED_ON_A_CPU, _FUSED_ON_A_GPU = 0.25, 0.125
# Besides pointwise ops, those that read all of their operands.
_READ_WHOLE = (
    aten._log_softmax_backward_data,
    aten._softmax_backward_data,
    aten.amax,
    aten.mean,
    aten.native_layer_norm_backward,
    aten.sum,
)


class Seconds(NamedTuple):
    total: float
    # The part that is the same for any part of the result, so that each tile adds it.
    tail: float


def matmul_seconds(
    flops: float, elements: float, traffic_bytes: float, rate: float, device: DeviceSpec
) -> Seconds:
    """``elements`` are those of its result."""
    depth = flops / (2 * elements)
    arithmetic = 2 * elements * (depth + _PIPELINE_DEPTH) / rate
    traffic = traffic_bytes / device.matmul_bandwidth
    idle_elements = device.idle_share * device.multiprocessors * _BLOCK**2
    tail = 2 * idle_elements * (depth * _SPLIT_DEPTH) ** 0.5 / rate
    overlapped = (arithmetic**2 + traffic**2) ** 0.5
    return Seconds(device.latency_seconds + overlapped + tail, tail)


def attention_seconds(
    rows: float, keys: float, width: float, rate: float, device: DeviceSpec
) -> Seconds:
    """Of forward. ``rows`` counts those of all heads, and ``keys`` those that one reads."""
    rate *= device.attention_speedup
    row_seconds = 4 * (keys + device.row_keys) * (width + device.softmax_width) / rate
    tail = device.multiprocessors / 2 * _BLOCK * row_seconds
    return Seconds(device.attention_latency_seconds + rows * row_seconds + tail, tail)


def device_of(node: fx.Node) -> torch.device:
    return next((result.device for result in tensors_of(node)), torch.device("cpu"))


def _operands(node: fx.Node) -> list[torch.Tensor]:
    return [x for source in node.all_input_nodes for x in tensors_of(source)]


def _seconds(node: fx.Node, flops: float, device: DeviceSpec) -> Seconds:
    operands, results = _operands(node), tensors_of(node)
    # Weights that are packed into bytes are multiplied in the type of the other operand.
    numbers = (x for x in operands if x.dtype != torch.uint8)
    largest = max(numbers, key=tensor_bytes, default=None)
    rate = device.flops if largest is None else device.flops_in(largest.dtype)
    elements = sum(size_hint(x.numel()) for x in results)
    if not (device.multiprocessors and flops and elements):
        return Seconds(flops / rate, 0)
    if "attention" not in (name := str(node.target)):
        nbytes = sum(map(tensor_bytes, (*operands, *results)))
        return matmul_seconds(flops, elements, nbytes, rate, device)
    # The first operand is the queries, or the gradient of as many rows.
    elements, width = size_hint(operands[0].numel()), size_hint(operands[0].size(-1))
    passes = _ATTENTION_BACKWARD if "backward" in name else 1
    # The blocks above the diagonal are skipped.
    keys = (
        flops / (4 * passes * elements) / (2 if get_argument(node, "is_causal") else 1)
    )
    return attention_seconds(elements / width, keys, width, rate / passes, device)


def tail_seconds(node: fx.Node, flops: float, device: DeviceSpec) -> float:
    return _seconds(node, flops, device).tail


def costly_op_seconds(node: fx.Node, flops: float, device: DeviceSpec) -> float:
    return _seconds(node, flops, device).total


def cheap_op_seconds(node: fx.Node, device: DeviceSpec, is_fused: bool) -> float:
    """Unless more is known, it is taken to read as much as it writes."""
    if node.op != "call_function" or node.target is operator.getitem or is_view(node):
        return 0
    read_bytes = written_bytes = sum(map(tensor_bytes, tensors_of(node)))
    if is_fused or not device.multiprocessors:
        share = _FUSED_ON_A_GPU if device.multiprocessors else _FUSED_ON_A_CPU
        return (share if is_fused else 1) * 2 * written_bytes / device.memory_bandwidth
    if is_pointwise(node) or op_packet(node) in _READ_WHOLE:
        read_bytes = sum(map(tensor_bytes, _operands(node)))
    return (
        read_bytes + written_bytes
    ) / device.memory_bandwidth + device.launch_seconds
