"""What the planner knows of a device. It asks none itself, so the device need not exist."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace

import torch
from .cards import Card, card_of, CARDS, SUSTAINED_BYTES
from .compat import cublas_workspace_bytes


@dataclass(frozen=True)
class DeviceSpec:
    """Its rates are sustained ones, per second. The defaults are a CPU core's magnitudes."""

    type: str
    # Of dense matmuls: in float32, and in each type that has another rate.
    flops: float = 50e9
    flops_by_dtype: tuple[tuple[torch.dtype, float], ...] = ()
    memory_bandwidth: float = 10e9
    # To host memory. A copy in a CPU's own memory reads and writes.
    link_bandwidth: float = 5e9
    # The share of that which each direction keeps while both run.
    link_duplex: float = 0.5
    # What the host takes to issue a kernel.
    launch_seconds: float = 5e-6
    # Only a GPU has these. A kernel must fill them, and copies run beside them.
    multiprocessors: int = 0
    # Of its matmuls and attention. See ``Kernels``.
    matmul_bandwidth: float = 10e9
    latency_seconds: float = 0
    idle_share: float = 0
    attention_speedup: float = 1
    attention_latency_seconds: float = 0
    softmax_width: float = 0
    row_keys: float = 0
    # What a matmul allocates and frees again.
    matmul_workspace_bytes: int = 0
    # The libraries behind a CPU's convolutions and random numbers.
    onednn_dtypes: tuple[torch.dtype, ...] = ()
    has_mkl: bool = False
    # Whether oneDNN runs bfloat16 matmuls without the instructions for them.
    emulates_bfloat16: bool = False
    # Whether its allocator keeps freed blocks, which can fragment.
    caches_blocks: bool = False
    # How many threads a GPU holds at once. Reductions spread over that many.
    resident_threads: int = 0

    def flops_in(self, dtype: torch.dtype) -> float:
        return dict(self.flops_by_dtype).get(dtype, self.flops)

    def link_seconds(self, read_bytes: float, written_bytes: float) -> float:
        """Of a kernel that reads and writes host memory."""
        fewer, more = sorted((read_bytes, written_bytes))
        return (fewer / self.link_duplex + more - fewer) / self.link_bandwidth


def describe_card(card: Card, allows_tf32: bool = False) -> DeviceSpec:
    teraflops = {
        torch.float16: card.float16,
        torch.bfloat16: card.bfloat16,
        torch.float8_e4m3fn: card.float8,
        torch.float8_e5m2: card.float8,
        torch.int8: card.float8,
    }
    kernels = card.kernels
    flops, nbytes = 1e12 * kernels.arithmetic, 1e9 * SUSTAINED_BYTES
    return DeviceSpec(
        "cuda",
        flops * (card.tensor_float32 if allows_tf32 else card.float32),
        tuple((dtype, flops * rate) for dtype, rate in teraflops.items()),
        nbytes * card.memory_bandwidth,
        nbytes * card.link_bandwidth,
        # nvbandwidth shows 11 to 16 of 25 GB/s on PCIe 4, and 51 of 56 on PCIe 5.
        link_duplex=0.9 if card.link_bandwidth > 32 else 0.54,
        multiprocessors=card.multiprocessors,
        matmul_bandwidth=1e9 * kernels.traffic * card.memory_bandwidth,
        latency_seconds=1e-6 * kernels.latency,
        idle_share=kernels.idle,
        attention_speedup=kernels.attention_arithmetic / kernels.arithmetic,
        attention_latency_seconds=1e-6 * kernels.attention_latency,
        softmax_width=kernels.softmax_width,
        row_keys=kernels.row_keys,
        caches_blocks=True,
    )


_stand_in: ContextVar[DeviceSpec | None] = ContextVar("stand_in", default=None)


@contextlib.contextmanager
def cpu_standing_for(spec: DeviceSpec) -> Iterator[None]:
    """Plan CPU tensors as if they were on a device that this machine need not have."""
    token = _stand_in.set(spec)
    try:
        yield
    finally:
        _stand_in.reset(token)


def is_cpu(device: torch.device) -> bool:
    """Whether it is a CPU that stands for nothing else."""
    return device.type == "cpu" and _stand_in.get() is None


def _emulates_bfloat16() -> bool:
    if not (torch.backends.mkldnn.enabled and torch.cpu._is_avx512_supported()):
        return False
    highest = os.getenv("ONEDNN_MAX_CPU_ISA") or os.getenv("DNNL_MAX_CPU_ISA") or ""
    if highest.upper().startswith("AVX2"):
        return False
    is_capped = highest.upper() in ("AVX512_CORE", "AVX512_CORE_VNNI")
    return is_capped or not torch.cpu._is_avx512_bf16_supported()


def describe_device(device: torch.device) -> DeviceSpec:
    """A device of this machine. An accelerator that is not CUDA's passes for an A100."""
    if device.type == "cpu" and (spec := _stand_in.get()):
        return spec
    if device.type == "cuda" and torch.cuda.is_available():
        properties = torch.cuda.get_device_properties(device)
        allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        return replace(
            describe_card(card_of(device), allows_tf32),
            matmul_workspace_bytes=cublas_workspace_bytes(),
            resident_threads=properties.multi_processor_count
            * properties.max_threads_per_multi_processor,
        )
    if device.type != "cpu":
        return replace(describe_card(CARDS["NVIDIA A100-SXM4-80GB"]), type=device.type)
    dtypes = []
    if torch.backends.mkldnn.is_available():
        dtypes += [torch.float32]
        dtypes += [torch.bfloat16] * torch.ops.mkldnn._is_mkldnn_bf16_supported()
        dtypes += [torch.float16] * torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return DeviceSpec(
        "cpu",
        onednn_dtypes=tuple(dtypes),
        has_mkl=torch.backends.mkl.is_available(),
        emulates_bfloat16=torch.bfloat16 in dtypes and _emulates_bfloat16(),
    )
