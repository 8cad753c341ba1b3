"""How fast a GPU is: from its datasheet, or else from a brief measurement."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes
from . import cache


class Card(NamedTuple):
    """Peak rates, as NVIDIA's datasheets state them."""

    # What CUDA reports as the total, which is less than the name says.
    memory_gib: float
    # Ten times its compute capability, as in sm_90.
    capability: int
    multiprocessors: int
    # Dense matmuls that accumulate in float32, in TFLOP/s. A card that lacks a type has
    # the rate of the one that stands in for it.
    float32: float
    tensor_float32: float
    float16: float
    bfloat16: float
    float8: float
    # In GB/s, and in one direction for the link to the host.
    memory_bandwidth: float
    link_bandwidth: float


# By the name that torch.cuda.get_device_name gives.
CARDS = {
    "Tesla T4": Card(14.5, 75, 40, 8.1, 8.1, 65, 8.1, 65, 320, 16),
    "NVIDIA L4": Card(22.0, 89, 58, 30.3, 60, 121, 121, 242, 300, 32),
    "NVIDIA A10G": Card(22.0, 86, 80, 35, 35, 70, 70, 70, 600, 32),
    "NVIDIA L40S": Card(44.3, 89, 142, 91.6, 183, 362, 362, 733, 864, 32),
    "NVIDIA GeForce RTX 3090": Card(23.5, 86, 82, 35.6, 35.6, 71, 71, 71, 936, 32),
    "NVIDIA GeForce RTX 4090": Card(23.5, 89, 128, 82.6, 82.6, 165, 165, 330, 1008, 32),
    "NVIDIA GeForce RTX 5090": Card(31.3, 120, 170, 105, 105, 210, 210, 419, 1792, 64),
    "NVIDIA A100-PCIE-40GB": Card(39.3, 80, 108, 19.5, 156, 312, 312, 312, 1555, 32),
    "NVIDIA A100-SXM4-40GB": Card(39.3, 80, 108, 19.5, 156, 312, 312, 312, 1555, 32),
    "NVIDIA A100 80GB PCIe": Card(79.1, 80, 108, 19.5, 156, 312, 312, 312, 1935, 32),
    "NVIDIA A100-SXM4-80GB": Card(79.1, 80, 108, 19.5, 156, 312, 312, 312, 2039, 32),
    "NVIDIA H100 PCIe": Card(79.1, 90, 114, 51, 378, 756, 756, 1513, 2000, 64),
    "NVIDIA H100 80GB HBM3": Card(79.1, 90, 132, 67, 495, 989, 989, 1979, 3350, 64),
    "NVIDIA H100 NVL": Card(93.0, 90, 132, 60, 418, 835, 835, 1671, 3900, 64),
    "NVIDIA H200": Card(139.7, 90, 132, 67, 495, 989, 989, 1979, 4800, 64),
    "NVIDIA H200 NVL": Card(139.7, 90, 132, 60, 418, 835, 835, 1671, 4800, 64),
    "NVIDIA B200": Card(178.3, 100, 148, 75, 1125, 2250, 2250, 4500, 7700, 64),
}

# The shares of a peak rate that large kernels and copies are taken to sustain.
SUSTAINED_FLOPS, SUSTAINED_BYTES = 0.7, 0.8

# Three such matrices take 48 MiB in float32.
_SIDE = 2048
_REPEATS = 8


@functools.cache
def card_of(device: torch.device) -> Card:
    """That of a CUDA device. One that has no datasheet here is measured once."""
    properties = torch.cuda.get_device_properties(device)
    if properties.name in CARDS:
        return CARDS[properties.name]
    key = cache.key_of("card", properties.name, properties.total_memory, Card._fields)
    if (card := cache.load(key)) is None:
        with (
            _disable_current_modes(),
            torch._subclasses.fake_tensor.unset_fake_temporarily(),
            torch.autocast("cuda", enabled=False),
            torch.cuda.device(device),
        ):
            card = _measure(device)
        cache.store(key, card)
    return card


def _per_second(amount: float, run: Callable[[], object]) -> float:
    """To two digits, so that the processes of one job are likely to agree."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    run()
    start.record()
    for _ in range(_REPEATS):
        run()
    end.record()
    end.synchronize()
    return float(f"{amount * _REPEATS * 1000 / start.elapsed_time(end):.2g}")


def _measure(device: torch.device) -> Card:
    generator = torch.Generator(device)

    def teraflops(dtype: torch.dtype) -> float:
        x = torch.randn(_SIDE, _SIDE, dtype=dtype, device=device, generator=generator)
        return _per_second(2e-12 * _SIDE**3 / SUSTAINED_FLOPS, lambda: x @ x)

    float32, float16 = teraflops(torch.float32), teraflops(torch.float16)
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    properties = torch.cuda.get_device_properties(device)
    # Larger than the cache, or that would be what is measured.
    nbytes = max(2 * properties.L2_cache_size, 2**24)
    block = torch.zeros(nbytes, dtype=torch.uint8, device=device)
    pinned = torch.empty(2**24, dtype=torch.uint8, device="cpu", pin_memory=True)
    return Card(
        properties.total_memory / 2**30,
        10 * properties.major + properties.minor,
        properties.multi_processor_count,
        # It was measured at the precision that is set.
        float32,
        float32,
        float16,
        teraflops(torch.bfloat16) if has_bfloat16 else float32,
        float16,
        _per_second(2e-9 * nbytes / SUSTAINED_BYTES, block.view(torch.int32).neg_),
        _per_second(
            1e-9 * pinned.nbytes / SUSTAINED_BYTES,
            lambda: pinned.copy_(block[: len(pinned)], non_blocking=True),
        ),
    )
