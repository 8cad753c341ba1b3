"""Measures all of a process's tensor memory, step by step, apart from any limit's meter."""

import contextlib
import gc
from collections.abc import Iterator
from pathlib import Path

from activation_benchmark.measure import cpu_peak

import torch


def _host_addresses() -> list[range]:
    """Where the CPU is the device, shared anonymous mappings stand for the host's memory."""
    maps = Path("/proc/self/maps")
    lines = maps.read_text().splitlines() if maps.exists() else ()
    spans = (line.split()[0].split("-") for line in lines if "/dev/zero" in line)
    return [range(int(start, 16), int(stop, 16)) for start, stop in spans]


def _cpu_blocks() -> dict[int, int]:
    """The address and size of every tensor's storage that Python can reach."""
    gc.collect()
    plain = torch.Tensor, torch.nn.Parameter
    tensors = [x for x in gc.get_objects() if type(x) in plain]
    tensors += [x.grad for x in tensors if x.is_leaf and type(x.grad) in plain]
    storages = (
        x.untyped_storage()
        for x in tensors
        if x.is_cpu and torch._C._has_storage(x) and not torch._is_functional_tensor(x)
    )
    blocks = {s.data_ptr(): s.nbytes() for s in storages if s.device.type == "cpu"}
    host = _host_addresses()
    return {at: n for at, n in blocks.items() if not any(at in x for x in host)}


@contextlib.contextmanager
def total_peak(peaks: list[int], device: str | torch.device = "cpu") -> Iterator[None]:
    """
    Append the most bytes that are alive inside the block, whenever they were made.

    On the CPU this misses what only C++ held before the block, such as DDP's buckets.
    """
    if torch.device(device).type == "cuda":
        gc.collect()
        torch.cuda.reset_peak_memory_stats(device)
        yield
        peaks.append(torch.cuda.max_memory_allocated(device))
        return
    with cpu_peak(peaks, _cpu_blocks()):
        yield
