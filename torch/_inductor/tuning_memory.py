"""
Keeps what Inductor allocates in order to time kernels within a limit on memory.

``pad_mm`` times whole matmuls, before the partitioner can put them in tiles. Triton's
tuner clones what a kernel overwrites, in the middle of a step. Both flush the GPU's
cache with a buffer as large as that. Without a limit, nothing here has an effect.
"""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any, TYPE_CHECKING

import torch
from torch._functorch import config as functorch_config
from torch._inductor.runtime.benchmarking import benchmarker
from torch.utils._python_dispatch import _disable_current_modes


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence


# A matmul's sizes keep their remainder by this, and so need the padding that they did.
_ALIGNMENT = 16
# A matmul that is shorter says little about a long one.
_LEAST_SIZE = 256


# Not per thread: backward tunes its kernels on its own.
_headroom: Callable[[], int | None] | None = None


@contextlib.contextmanager
def keeping_to(headroom_bytes: Callable[[], int | None]) -> Iterator[None]:
    """That gives what the current device may still allocate, or None if it has no limit."""
    global _headroom
    outer, _headroom = _headroom, headroom_bytes
    try:
        yield
    finally:
        _headroom = outer


def _free_bytes() -> int | None:
    return _headroom() if _headroom else None


def is_limited() -> bool:
    peak_limit = functorch_config.activation_memory_peak_limit
    return peak_limit is not None or _free_bytes() is not None


def _flush_bytes() -> int:
    return getattr(benchmarker, "L2_cache_size", 0)


def clone_budget_bytes(unlimited_bytes: int) -> int:
    """What the tuner may clone. It restores larger arguments from the host."""
    free_bytes = _free_bytes()
    return unlimited_bytes if free_bytes is None else free_bytes - _flush_bytes()


@contextlib.contextmanager
def _timing_in(headroom_bytes: int) -> Iterator[None]:
    """Flush with at most half of the headroom, and leave no trace in a step's measures."""
    attributes = vars(benchmarker).copy()
    vars(benchmarker)["L2_cache_size"] = min(
        _flush_bytes(), max(headroom_bytes, 0) // 2
    )
    reserved_bytes = torch.accelerator.memory_reserved()
    try:
        with _disable_current_modes():
            yield
    finally:
        del vars(benchmarker)["L2_cache_size"]
        vars(benchmarker).update(attributes)
        if torch.accelerator.memory_reserved() > reserved_bytes:
            torch.accelerator.empty_cache()


def tunes_within_limit(bench: Callable[..., float]) -> Callable[..., float]:
    @functools.wraps(bench)
    def limited(tuner: Any, *args: Any, **kwargs: Any) -> float:
        if tuner.device_props.type == "cpu" or (free_bytes := _free_bytes()) is None:
            return bench(tuner, *args, **kwargs)
        with _timing_in(free_bytes):
            return bench(tuner, *args, **kwargs)

    return limited


def _halved(size: int) -> int:
    return size // (2 * _ALIGNMENT) * _ALIGNMENT + size % _ALIGNMENT


def _sizes_within(sizes: Sequence[int], headroom_elements: int) -> list[int] | None:
    """A matmul's (batch, m, k, n), with the largest halved until timing it fits."""
    sizes = list(sizes)
    while True:
        batch, m, k, n = sizes
        # Each operand is padded. So are the result and a bias, which may be as large.
        if batch * (2 * (m * k + k * n) + 4 * m * n) <= headroom_elements:
            return sizes
        if batch > 1:
            sizes[0] //= 2
        elif (largest := max(sizes)) >= 2 * _LEAST_SIZE:
            sizes[sizes.index(largest)] = _halved(largest)
        else:
            return None


def _resized(example: Any, shape: Sequence[int]) -> torch.Tensor:
    from torch._functorch._activation_checkpointing.analysis.sizes import dim_order

    with example.fake_mode:
        return torch.empty_permuted(
            shape, dim_order(example), dtype=example.dtype, device=example.device
        )


def pads_within_limit(should_pad: Callable[..., bool]) -> Callable[..., bool]:
    """Decide on a smaller matmul of the same alignment, if the whole does not fit."""

    @functools.wraps(should_pad)
    def limited(match: Any, mat1: Any, mat2: Any, op: Any, input: Any = None) -> bool:
        if not is_limited():
            return should_pad(match, mat1, mat2, op, input)
        from torch._functorch._activation_checkpointing.compat import size_hint
        from torch._functorch._activation_checkpointing.peak_limit import parse_bytes

        headroom_bytes = _free_bytes()
        if headroom_bytes is None:
            headroom_bytes = parse_bytes(functorch_config.activation_memory_peak_limit)
        *batches, m, k = map(size_hint, mat1.shape)
        whole = [math.prod(batches), m, k, size_hint(mat2.shape[-1])]
        with (
            torch.accelerator.device_index(mat1.device.index),
            _timing_in(headroom_bytes),
        ):
            headroom_elements = (headroom_bytes - _flush_bytes()) // mat1.element_size()
            if (sizes := _sizes_within(whole, headroom_elements)) is None:
                return False
            if sizes != whole:
                mat1, mat2, input = _smaller(mat1, mat2, input, sizes)
            return should_pad(match, mat1, mat2, op, input)

    return limited


def _smaller(mat1: Any, mat2: Any, bias: Any, sizes: Sequence[int]) -> tuple[Any, ...]:
    def static(size: int | torch.SymInt, smaller: int) -> int:
        # A dynamic size is never padded, so the timing must not gain by that.
        return smaller if isinstance(size, int) else smaller + -smaller % _ALIGNMENT

    m, k, n = map(static, (*mat1.shape[-2:], mat2.shape[-1]), sizes[1:])
    batch = sizes[: mat1.dim() - 2]
    if bias is not None:
        pairs = zip(bias.shape, (m, n)[2 - bias.dim() :])
        shape = [1 if isinstance(old, int) and old == 1 else new for old, new in pairs]
        bias = _resized(bias, shape)
    return _resized(mat1, (*batch, m, k)), _resized(mat2, (*batch, k, n)), bias
