"""
Measures the workspace of a kernel by running it once, on zeros.

Which kernel a library picks, and what that allocates, depends on shapes, strides,
hardware and threads. No list of rules keeps up with that, so rules are the fallback.

A probe runs in a thread of its own, where the tracing modes, autocast and a profiler
of the user's do not reach. It resets no statistics and runs no random op. An op too
large for the headroom that the probe has runs on fewer rows, and the answer is scaled.
Only a limit in bytes is worth that, and answers are cached on disk as autotuning's are.
"""

from __future__ import annotations

import itertools
import logging
import math
import platform
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch import fx
from torch.autograd import profiler_legacy
from .. import cache
from ..analysis.axis_rules import splits_of
from ..analysis.flops import count_flops, is_costly
from ..analysis.ops import CONVOLUTIONS, is_pointwise, MATMULS, op_packet, tensor_bytes
from ..analysis.values import aliased_input, get_argument, is_tensor
from ..compat import size_hint
from ..device import is_cpu
from ..safety.recompute_rules import has_effects


if TYPE_CHECKING:
    from collections.abc import Iterator

    from .backend import BackendModel


log = logging.getLogger(__name__)


# An op whose operands and results are smaller is left to the rules, unless it is a
# convolution or attention, whose workspace can be many times their size.
_LEAST_BYTES = 2**15
# A CPU would take seconds over more.
_MOST_CPU_BYTES, _MOST_CPU_FLOPS = 2**29, 2 * 10**10
# Before anything is known of an op, its workspace is taken to be at most this many times
# its operands and results, or what the rules say with this margin.
_UNKNOWN_SHARE, _MARGIN = 1.5, 1.25


@dataclass(frozen=True)
class _Operand:
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    def with_rows(self, dim: int, rows: int) -> _Operand:
        span = self.stride[dim] * self.shape[dim]
        return replace(
            self,
            shape=(*self.shape[:dim], rows, *self.shape[dim + 1 :]),
            stride=tuple(
                step // self.shape[dim] * rows if 0 < span <= step else step
                for step in self.stride
            ),
        )

    @property
    def extent(self) -> int:
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.stride))


@dataclass(frozen=True)
class _Call:
    """One op at given sizes. Its ``repr`` holds all that its workspace depends on."""

    target: Any
    arguments: Any
    device: torch.device
    settings: tuple[object, ...]
    # Those of the operands and results, and the share of the op's rows.
    nbytes: int
    share: float


_measured: dict[str, int | None] = {}


def _settings() -> tuple[object, ...]:
    return (
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.mkldnn.enabled,
        torch.backends.cudnn.enabled,
        torch.backends.cudnn.deterministic,
    )


def _run(call: _Call) -> int:
    def zeros(operand: _Operand) -> torch.Tensor:
        storage = torch.zeros(operand.extent, dtype=operand.dtype, device=call.device)
        return storage.as_strided(operand.shape, operand.stride)

    args, kwargs = pytree.tree_map_only(_Operand, zeros, call.arguments)
    # Unlike Kineto, this profiler belongs to one thread, and so can run beside another.
    profile = profiler_legacy.profile(profile_memory=True)
    torch.autograd._enable_profiler_legacy(profile.config())
    try:
        results = call.target(*args, **kwargs)
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    del results
    changes = [
        event.cpu_memory_usage()
        if call.device.type == "cpu"
        else event.cuda_memory_usage()
        for event in itertools.chain(*threads)
        if event.kind() == "memory_alloc"
    ]
    return max(itertools.accumulate(changes, initial=0)) - sum(changes)


def _known(call: _Call) -> int | None:
    """What was measured before, in this process or another."""
    if (key := repr(call)) not in _measured:
        if (found := cache.load(_cache_key(call))) is not None:
            _measured[key] = found
    return _measured.get(key)


def _cache_key(call: _Call) -> str:
    if call.device.type == "cpu":
        hardware = platform.machine(), torch.backends.cpu.get_cpu_capability()
    else:
        hardware = (
            torch.cuda.get_device_name(call.device),
            torch.backends.cudnn.version(),
        )
    return cache.key_of("workspace", torch.__version__, hardware, call)


def _measure(call: _Call) -> int | None:
    if _known(call) is None and (key := repr(call)) not in _measured:
        try:
            with ThreadPoolExecutor(1) as thread:
                _measured[key] = thread.submit(_run, call).result()
            cache.store(_cache_key(call), _measured[key])
        except Exception:
            # Zeros do not suit every op, nor fewer rows. Neither may fail a compile.
            log.debug("The workspace of %s is left to the rules", call, exc_info=True)
            _measured[key] = None
        if call.device.type == "cuda":
            # Or the blocks of one probe after another would add up in the cache.
            torch.cuda.empty_cache()
    return _measured[repr(call)]


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    values = [x.meta.get("val") for x in (*node.all_input_nodes, node)]
    return list(filter(torch.is_tensor, pytree.tree_leaves(values)))


def _is_safe_on_zeros(node: fx.Node) -> bool:
    """Zeros are valid numbers, masks, indices and seeds, but not offsets or pivots."""
    tags = node.target.tags  # type: ignore[union-attr]
    named = [get_argument(node, name) for name in ("index", "indices", "target")]
    indices = pytree.tree_leaves(named)
    return (
        not has_effects(node)
        and torch.Tag.dynamic_output_shape not in tags
        and all(
            (val := x.meta["val"]).is_floating_point()
            or val.dtype == torch.bool
            or size_hint(val.numel()) <= 2
            or x in indices
            for x in filter(is_tensor, node.all_input_nodes)
        )
    )


def _is_worth_a_probe(node: fx.Node, backend: BackendModel) -> bool:
    if (
        getattr(node.target, "namespace", None) != "aten"
        or is_pointwise(node)
        or aliased_input(node)
        or not backend.calls_aten(node)
    ):
        return False
    tensors = _tensors(node)
    if not any(map(is_tensor, node.all_input_nodes)) or any(
        t.layout != torch.strided or t.is_nested for t in tensors
    ):
        return False
    is_expansive = is_costly(node) and op_packet(node) not in MATMULS
    if sum(map(tensor_bytes, tensors)) < _LEAST_BYTES and not is_expansive:
        return False
    first = max(tensors, key=tensor_bytes)
    if op_packet(node) in MATMULS and first.is_cuda:
        # cuBLAS may keep one workspace for each thread, and would keep the probe's.
        return False
    if first.is_cuda:
        # With benchmarking, cuDNN tries every kernel that fits the free memory.
        searches = op_packet(node) in CONVOLUTIONS and torch.backends.cudnn.benchmark
        is_there = torch.cuda.is_available() and not searches
    else:
        is_there = is_cpu(first.device)
    return (
        is_there
        and all(t.device == first.device for t in tensors)
        and _is_safe_on_zeros(node)
    )


def _calls(node: fx.Node, channels_last: bool) -> Iterator[_Call]:
    """``node`` as it is, and then on half of its rows again and again."""

    def whole(arg: fx.Node) -> Any:
        val = arg.meta["val"]
        if not isinstance(val, torch.Tensor):
            return size_hint(val) if isinstance(val, torch.SymInt) else val
        shape, stride = (tuple(map(size_hint, x)) for x in (val.shape, val.stride()))
        if channels_last and op_packet(node) in CONVOLUTIONS and len(shape) == 4:
            stride = math.prod(shape[1:]), 1, shape[1] * shape[3], shape[1]
        return _Operand(shape, stride, val.dtype)

    tensors = _tensors(node)
    values = {arg: whole(arg) for arg in node.all_input_nodes}
    split = next((split for split in splits_of(node) if split.reads), None)
    dims = dict(split.reads) if split else {}
    total_rows = rows = max(
        (values[x].shape[dim] for x, dim in dims.items()), default=1
    )
    results = pytree.tree_leaves(node.meta["val"])
    shrinking = [x.meta["val"] for x in dims]
    shrinking += (
        result
        for result, dim in zip(results, split.writes if split else ())
        if result is not None and isinstance(dim, int)
    )
    total_bytes, shrinking_bytes = (
        sum(map(tensor_bytes, x)) for x in (tensors, shrinking)
    )
    while rows:
        share = rows / total_rows
        fewer = {x: values[x].with_rows(dim, rows) for x, dim in dims.items()}
        arguments = fx.map_arg(
            (node.args, node.kwargs), {**values, **fewer}.__getitem__
        )
        nbytes = total_bytes - int((1 - share) * shrinking_bytes)
        yield _Call(
            node.target, arguments, tensors[0].device, _settings(), nbytes, share
        )
        rows //= 2


class WorkspaceProbe:
    """Allocates at most about ``headroom_bytes`` at once. It never changes an answer."""

    def __init__(self, headroom_bytes: int) -> None:
        self.headroom_bytes = headroom_bytes
        self._answers: dict[str, int] = {}

    def __call__(self, node: fx.Node, backend: BackendModel, by_rule: int) -> int:
        if not _is_worth_a_probe(node, backend):
            return by_rule
        calls = _calls(node, backend.channels_last)
        whole = next(calls)
        if (key := repr(whole)) not in self._answers:
            found = _known(whole)
            if found is None:
                found = self._estimate([whole, *calls], count_flops(node), by_rule)
            self._answers[key] = by_rule if found is None else found
        return self._answers[key]

    def _estimate(self, calls: list[_Call], flops: int, by_rule: int) -> int | None:
        whole = calls[0]

        def largest(workspace_per_byte: float) -> _Call | None:
            for call in calls:
                needed = call.nbytes * (1 + workspace_per_byte)
                if needed <= self.headroom_bytes and (
                    call.device.type != "cpu"
                    or (
                        needed <= _MOST_CPU_BYTES
                        and call.share * flops <= _MOST_CPU_FLOPS
                    )
                ):
                    return call
            return None

        first = largest(max(_UNKNOWN_SHARE, _MARGIN * by_rule / whole.nbytes))
        if first is None or (found := _measure(first)) is None:
            return None
        last = largest(found / first.nbytes)
        if last is None or last.share < first.share or _measure(last) is None:
            last = first
        return (_measure(last) or 0) * whole.nbytes // last.nbytes
