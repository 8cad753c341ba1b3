"""How fast a GPU is: from its datasheet, or else from a brief measurement."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes
from . import cache


class Kernels(NamedTuple):
    """How near a card's kernels come to its peak rates. ``analysis/timing.py`` has the model."""

    # The shares of the peak rates at which a matmul computes, and reads and writes. The
    # second includes what the cache spares.
    arithmetic: float
    traffic: float
    # The time of the smallest one, in microseconds.
    latency: float
    # The share of the multiprocessors that stand idle while a matmul's last blocks run.
    idle: float
    # Attention's share of the peak rate for its matmuls alone, and its latency.
    attention_arithmetic: float
    attention_latency: float
    # Its softmax takes as long as so much more width of its heads, and starting and ending
    # a row as long as so many more keys.
    softmax_width: float
    row_keys: float


# Fitted to the times in bfloat16 that NVIDIA publishes with ai-dynamo/aiconfigurator. A card
# that is not among those has the constants of the one that is most like it.
_A100 = Kernels(0.816, 0.747, 3.61, 0.0953, 0.807, 17.2, 50.2, 210)
_H100 = Kernels(0.852, 0.947, 2.4, 0.17, 1, 12, 56.7, 541)
_H200 = Kernels(0.834, 0.905, 2.47, 0.159, 1, 11.7, 55.3, 580)
_B200 = Kernels(0.75, 0.915, 1.79, 0.422, 1, 22.1, 114, 457)
_L40S = Kernels(0.639, 1.14, 1.84, 0.0272, 0.69, 0.772, 28.2, 329)
_PRO_6000 = Kernels(0.839, 1.09, 1.88, 0.0653, 0.796, 3.67, 24, 319)
# Tensor cores that are held to a part of their speed draw too little power to be slowed.
_HELD_BACK = _PRO_6000._replace(arithmetic=0.98, traffic=0.9, attention_arithmetic=0.98)


class Card(NamedTuple):
    """Peak rates, as NVIDIA states them."""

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
    kernels: Kernels = _A100


# By the name that torch.cuda.get_device_name gives. Of two sizes with one name, the larger.
# fmt: off
CARDS = {
    "Tesla T4": Card(14.5, 75, 40, 8.1, 8.1, 65, 8.1, 65, 320, 16, _L40S),
    "Tesla V100-PCIE-16GB": Card(15.7, 70, 80, 14, 14, 112, 14, 112, 900, 16, _A100),
    "Tesla V100-PCIE-32GB": Card(31.7, 70, 80, 14, 14, 112, 14, 112, 900, 16, _A100),
    "Tesla V100-SXM2-16GB": Card(15.7, 70, 80, 15.7, 15.7, 125, 15.7, 125, 900, 16, _A100),
    "Tesla V100-SXM2-32GB": Card(31.7, 70, 80, 15.7, 15.7, 125, 15.7, 125, 900, 16, _A100),
    "NVIDIA L4": Card(22.0, 89, 58, 30.3, 60, 121, 121, 242, 300, 32, _L40S),
    "NVIDIA A10": Card(21.9, 86, 72, 31.2, 62.5, 125, 125, 125, 600, 32, _L40S),
    "NVIDIA A10G": Card(22.0, 86, 80, 35, 35, 70, 70, 70, 600, 32, _HELD_BACK),
    "NVIDIA A40": Card(44.3, 86, 84, 37.4, 74.8, 150, 150, 150, 696, 32, _A100),
    "NVIDIA L40": Card(44.3, 89, 142, 90.5, 90.5, 181, 181, 362, 864, 32, _HELD_BACK),
    "NVIDIA L40S": Card(44.3, 89, 142, 91.6, 183, 362, 362, 733, 864, 32, _L40S),
    "NVIDIA RTX A6000": Card(47.5, 86, 84, 38.7, 77.4, 155, 155, 155, 768, 32, _A100),
    "NVIDIA RTX 6000 Ada Generation": Card(47.4, 89, 142, 91.1, 182, 364, 364, 728, 960, 32, _L40S),
    "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition":
        Card(94.9, 120, 188, 110, 219, 439, 439, 878, 1792, 64, _PRO_6000),
    "NVIDIA RTX PRO 6000 Blackwell Server Edition":
        Card(94.9, 120, 188, 120, 234, 468, 468, 936, 1597, 64, _PRO_6000),
    "NVIDIA RTX PRO 6000 Blackwell Workstation Edition":
        Card(94.9, 120, 188, 126, 252, 504, 504, 1008, 1792, 64, _PRO_6000),
    "NVIDIA GeForce RTX 3060": Card(11.6, 86, 28, 12.7, 12.7, 25.5, 25.5, 25.5, 360, 32, _HELD_BACK),
    "NVIDIA GeForce RTX 3090": Card(23.5, 86, 82, 35.6, 35.6, 71, 71, 71, 936, 32, _HELD_BACK),
    "NVIDIA GeForce RTX 4060 Ti": Card(15.5, 89, 34, 22.1, 22.1, 44.1, 44.1, 88.3, 288, 16, _HELD_BACK),
    "NVIDIA GeForce RTX 4070": Card(11.5, 89, 46, 29.1, 29.1, 58.3, 58.3, 117, 504, 32, _HELD_BACK),
    "NVIDIA GeForce RTX 4080": Card(15.6, 89, 76, 48.7, 48.7, 97.5, 97.5, 195, 717, 32, _HELD_BACK),
    "NVIDIA GeForce RTX 4090": Card(23.5, 89, 128, 82.6, 82.6, 165, 165, 330, 1008, 32, _HELD_BACK),
    "NVIDIA GeForce RTX 5060 Ti": Card(15.4, 120, 36, 23.7, 23.7, 47.4, 47.4, 94.8, 448, 32, _HELD_BACK),
    "NVIDIA GeForce RTX 5080": Card(15.4, 120, 84, 56.3, 56.3, 113, 113, 225, 960, 64, _HELD_BACK),
    "NVIDIA GeForce RTX 5090": Card(31.3, 120, 170, 105, 105, 210, 210, 419, 1792, 64, _HELD_BACK),
    "NVIDIA A100-PCIE-40GB": Card(39.3, 80, 108, 19.5, 156, 312, 312, 312, 1555, 32, _A100),
    "NVIDIA A100-SXM4-40GB": Card(39.3, 80, 108, 19.5, 156, 312, 312, 312, 1555, 32, _A100),
    "NVIDIA A100 80GB PCIe": Card(79.1, 80, 108, 19.5, 156, 312, 312, 312, 1935, 32, _A100),
    "NVIDIA A100-SXM4-80GB": Card(79.1, 80, 108, 19.5, 156, 312, 312, 312, 2039, 32, _A100),
    "NVIDIA H20": Card(95.0, 90, 78, 44, 74, 148, 148, 296, 4000, 64, _HELD_BACK),
    "NVIDIA H800": Card(79.1, 90, 132, 67, 495, 989, 989, 1979, 3350, 64, _H100),
    "NVIDIA H100 PCIe": Card(79.1, 90, 114, 51, 378, 756, 756, 1513, 2000, 64, _H100),
    "NVIDIA H100 80GB HBM3": Card(79.1, 90, 132, 67, 495, 989, 989, 1979, 3350, 64, _H100),
    "NVIDIA H100 NVL": Card(93.0, 90, 132, 60, 418, 835, 835, 1671, 3900, 64, _H100),
    "NVIDIA GH200 480GB": Card(94.5, 90, 132, 67, 495, 989, 989, 1979, 4000, 450, _H200),
    "NVIDIA H200": Card(139.7, 90, 132, 67, 495, 989, 989, 1979, 4800, 64, _H200),
    "NVIDIA H200 NVL": Card(139.7, 90, 132, 60, 418, 835, 835, 1671, 4800, 64, _H200),
    "NVIDIA B200": Card(178.3, 100, 148, 75, 1125, 2250, 2250, 4500, 7700, 64, _B200),
    "NVIDIA B300 SXM6 AC": Card(267.6, 103, 148, 75, 1125, 2250, 2250, 4500, 7700, 64, _B200),
}
# fmt: on

# The share of a bandwidth that large copies, and other ops than matmuls, are taken to sustain.
SUSTAINED_BYTES = 0.8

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
        return _per_second(2e-12 * _SIDE**3 / _A100.arithmetic, lambda: x @ x)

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
