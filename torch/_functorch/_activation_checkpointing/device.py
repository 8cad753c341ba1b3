"""What the planner knows of a device. It asks none itself, so the device need not exist."""

from dataclasses import dataclass, replace

import torch
from .compat import cublas_workspace_bytes


@dataclass(frozen=True)
class DeviceSpec:
    type: str
    # What takes time besides arithmetic, as the FLOPs that a matmul does meanwhile.
    flops_per_byte: int
    flops_per_kernel: int
    # What a matmul allocates and frees again.
    matmul_workspace_bytes: int = 0
    # The libraries behind a CPU's convolutions and random numbers.
    onednn_dtypes: tuple[torch.dtype, ...] = ()
    has_mkl: bool = False
    # Whether its allocator keeps freed blocks, which can fragment.
    caches_blocks: bool = False
    # How many threads a GPU holds at once. Reductions spread over that many.
    resident_threads: int = 0


def describe_device(device: torch.device) -> DeviceSpec:
    """A device of this machine. Its speeds are orders of magnitude, not measurements."""
    if device.type != "cpu":
        # 400 TFLOP/s on 3 TB/s, with launches that mostly overlap.
        spec = DeviceSpec(device.type, 150, 10**9, caches_blocks=True)
        if device.type != "cuda" or not torch.cuda.is_available():
            return spec
        card = torch.cuda.get_device_properties(device)
        threads = card.multi_processor_count * card.max_threads_per_multi_processor
        return replace(
            spec,
            matmul_workspace_bytes=cublas_workspace_bytes(),
            resident_threads=threads,
        )
    dtypes = []
    if torch.backends.mkldnn.is_available():
        dtypes += [torch.float32]
        dtypes += [torch.bfloat16] * torch.ops.mkldnn._is_mkldnn_bf16_supported()
        dtypes += [torch.float16] * torch.ops.mkldnn._is_mkldnn_fp16_supported()
    # 50 GFLOP/s on 10 GB/s, with calls of 5 us.
    return DeviceSpec(
        "cpu", 5, 250_000, 0, tuple(dtypes), torch.backends.mkl.is_available()
    )
