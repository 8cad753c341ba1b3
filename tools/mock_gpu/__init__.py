"""Runs a CUDA build of PyTorch on a machine that has no GPU.

    python -m mock_gpu [options] (script.py | -m module | -c code) [arguments]

A preloaded library stands in for CUDA. Everything above it is real: the caching
allocator and its errors, ATen's checks and temporaries, the choice of attention,
autograd's threads, and Triton's compiler and tuner. Device memory costs no RAM.

No kernel runs, so every value on a device reads as zero and no time means anything.
cuDNN's ops allocate their results, and only its attention takes a workspace. There is
no NCCL and no CUDA graph.
"""

import ctypes
import functools


@functools.cache
def _launches() -> ctypes.c_long:
    return ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), "mock_gpu_launches")


def launches() -> int:
    """How many kernels this process has launched."""
    return _launches().value


def count_launch() -> None:
    """For a kernel that the mock stands in for in Python."""
    _launches().value += 1
