"""The middle of the demo: a training loop under one limit for its whole step."""

import contextlib
from collections.abc import Callable

from activation_benchmark.arms import Step
from activation_benchmark.total import total_peak

import torch
from torch._functorch._activation_checkpointing.summary import format_bytes
from torch.utils.memory_limit import MemoryLimit


_STEPS = 5


def run(build: Callable[[], Step], backend: str) -> str:
    """Return what it has shown, in a sentence."""
    step = build()
    optimizer = torch.optim.AdamW(step.trained())

    def train(forward: Callable[[], torch.Tensor], limit: MemoryLimit | None) -> int:
        peaks: list[int] = []
        with total_peak(peaks), limit or contextlib.nullcontext():
            forward().backward()
            optimizer.step()
            optimizer.zero_grad()
        return peaks[0]

    eager_bytes = max(train(step.loss, None) for _ in range(2))
    # Weights, their gradients, AdamW's two moments, and room for it to work in.
    fixed_bytes = 5 * sum(tensor.nbytes for tensor in step.trained())
    limit_bytes = fixed_bytes + max(eager_bytes - fixed_bytes, 0) // 3
    print(
        f"\nAn eager AdamW step takes {format_bytes(eager_bytes)} in all. "
        f"Compiled, under a MemoryLimit of {format_bytes(limit_bytes)}:\n"
    )
    limit = MemoryLimit(limit_bytes, strict=False)
    compiled = torch.compile(step.loss, backend=backend)
    peaks = []
    for number in range(1, _STEPS + 1):
        peaks.append(train(compiled, limit))
        print(f"step {number}: {format_bytes(peaks[-1])}", flush=True)
    print(f"\n{limit}")
    return (
        f"A step of {format_bytes(eager_bytes)} took at most {format_bytes(max(peaks))} "
        f"under a MemoryLimit of {format_bytes(limit_bytes)}, and recomputed "
        f"{limit.recomputed_share or 0:.0%} of forward."
    )
