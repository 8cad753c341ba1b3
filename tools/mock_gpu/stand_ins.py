"""The parts of the mock that are in Python. Each waits for its module to be imported."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.util
import math
import os
import sys
import warnings
from typing import Any, TYPE_CHECKING

from mock_gpu import count_launch


if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec


# cuDNN links a runtime of its own, which the preloaded library cannot replace.
_CUDNN_OPS = (
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_cudnn_attention_backward",
    "convolution",
    "convolution_backward",
    "cudnn_batch_norm",
    "cudnn_batch_norm_backward",
)

# A library's kernels last as long as it does.
_libraries: list[object] = []


def _allocate_results(op: Any, *args: Any, **kwargs: Any) -> Any:
    import torch
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.utils._python_dispatch import _disable_current_modes
    from torch.utils._pytree import tree_map_only

    def empty_like(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)

    count_launch()
    with _disable_current_modes():
        with FakeTensorMode():
            args, kwargs = tree_map_only(torch.Tensor, empty_like, (args, kwargs))
            results = op(*args, **kwargs)
        return tree_map_only(torch.Tensor, empty_like, results)


def _attention_backward(
    op: Any, gradient: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any
) -> Any:
    """As ``run_cudnn_SDP_bprop`` does, it takes one block for all that cuDNN asks for."""
    import torch

    results = _allocate_results(op, gradient, query, key, value, *args, **kwargs)
    if gradient.stride(-1) != 1:
        gradient = gradient.contiguous()
    # By their names in cudnn-frontend: dQ_accum, softmax_sum, dK_ and dV_fullhead.
    parts = [(query.shape, torch.float32), (query.shape[:-1], torch.float32)]
    for x in (key, value):
        if x.size(1) != query.size(1):
            parts.append(((*query.shape[:2], *x.shape[2:]), query.dtype))
    nbytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in parts)
    # No dispatch mode sees ATen's block either.
    torch.UntypedStorage(nbytes, device=query.device)
    return results


def _replace_cudnn(torch: Any) -> None:
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered")
        for name in _CUDNN_OPS:
            op = getattr(torch.ops.aten, name).default
            has_workspace = name.endswith("attention_backward")
            kernel = _attention_backward if has_workspace else _allocate_results
            library.impl(name, functools.partial(kernel, op), "CUDA")


class _SkippedKernel:
    def run(self, *args: Any, **kwargs: Any) -> None:
        count_launch()


def _skip_triton(async_compile: Any) -> None:
    async_compile.AsyncCompile.triton = lambda *args, **kwargs: _SkippedKernel()


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action, self._is_searching = name, action, False

    def find_spec(self, fullname: str, *args: Any, **kwargs: Any) -> ModuleSpec | None:
        if fullname != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(fullname)
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_act(module: Any) -> None:
            execute(module)
            self._action(module)

        spec.loader.exec_module = execute_and_act
        return spec


def install() -> None:
    sys.meta_path.insert(0, _AfterImport("torch", _replace_cudnn))
    if os.getenv("MOCK_GPU_SKIP_TRITON") == "1":
        sys.meta_path.insert(
            0, _AfterImport("torch._inductor.async_compile", _skip_triton)
        )
