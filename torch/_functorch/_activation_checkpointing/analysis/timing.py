"""
How long an op takes on a device.

On a GPU a costly op takes the longer of its arithmetic and its traffic, and a launch.
Its result is computed in square blocks, one to a multiprocessor, so at its end half of
them stand idle for the time of a block. That tail is what makes a thin matmul slow. On a
CPU only its arithmetic counts.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

import torch
from ..compat import size_hint
from .ops import tensor_bytes, tensors_of
from .values import get_argument, is_view


if TYPE_CHECKING:
    from torch import fx
    from ..device import DeviceSpec


_BLOCK_ELEMENTS = 128 * 128
# The share of their traffic that is left of ops that a compiler fuses.
_FUSED_TRAFFIC = 0.25


def device_of(node: fx.Node) -> torch.device:
    return next((result.device for result in tensors_of(node)), torch.device("cpu"))


def _operands(node: fx.Node) -> list[torch.Tensor]:
    return [x for source in node.all_input_nodes for x in tensors_of(source)]


def _arithmetic_seconds(node: fx.Node, flops: float, device: DeviceSpec) -> float:
    largest = max(_operands(node), key=tensor_bytes, default=None)
    rate = device.flops if largest is None else device.flops_in(largest.dtype)
    # The blocks above the diagonal are skipped.
    is_halved = device.multiprocessors and get_argument(node, "is_causal")
    return flops / rate / (2 if is_halved else 1)


def tail_seconds(node: fx.Node, flops: float, device: DeviceSpec) -> float:
    """It is the same for any part of the result, so each tile adds it."""
    elements = max((size_hint(x.numel()) for x in tensors_of(node)), default=0)
    blocks = max(elements / _BLOCK_ELEMENTS, 1)
    # A small result is spread out by splitting its sums.
    idle_share = min(device.multiprocessors / 2 / blocks, 1)
    return _arithmetic_seconds(node, flops, device) * idle_share


def costly_op_seconds(node: fx.Node, flops: float, device: DeviceSpec) -> float:
    seconds = _arithmetic_seconds(node, flops, device)
    if not device.multiprocessors:
        return seconds
    traffic_bytes = sum(map(tensor_bytes, (*_operands(node), *tensors_of(node))))
    seconds += tail_seconds(node, flops, device)
    return max(seconds, traffic_bytes / device.memory_bandwidth) + device.launch_seconds


def cheap_op_seconds(node: fx.Node, device: DeviceSpec, is_fused: bool) -> float:
    """It is taken to read as much as it writes."""
    if node.op != "call_function" or node.target is operator.getitem or is_view(node):
        return 0
    seconds = 2 * sum(map(tensor_bytes, tensors_of(node))) / device.memory_bandwidth
    if is_fused:
        return _FUSED_TRAFFIC * seconds
    return seconds + (device.launch_seconds if device.multiprocessors else 0)
