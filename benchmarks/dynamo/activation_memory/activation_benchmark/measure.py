"""Measure what a training step costs in memory and in recomputation.

Everything here observes a step as it runs and trusts nothing that the partitioner
predicts, so the same code measures eager mode, ``torch.utils.checkpoint`` and any
``torch.compile`` backend. Run a compiled step once before measuring it: compiling
allocates too.
"""

import contextlib
import gc
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch._C._profiler import _EventType
from torch._prims.rng_prims import graphsafe_run_with_rng_state, run_with_rng_state
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry


_T = TypeVar("_T")


def peak_bytes(step: Callable[[], object], device: str | torch.device = "cpu") -> int:
    """Return the most bytes live during ``step``, above the level before it.

    Parameter gradients count if ``step`` allocates them, so set them to ``None``
    first.
    """
    device = torch.device(device)
    gc.collect()
    if device.type == "cpu":
        peaks: list[int] = []
        with cpu_peak(peaks, {}):
            step()
        return peaks[0]
    if device.type != "cuda":
        raise ValueError(f"peak memory is measured on cpu or cuda, not on {device}")
    torch.cuda.synchronize(device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    step()
    torch.cuda.synchronize(device)
    return torch.cuda.max_memory_allocated(device) - before


@contextlib.contextmanager
def cpu_peak(peaks: list[int], size_at: dict[int, int]) -> Iterator[None]:
    """Append the peak of a block that starts with memory at these addresses."""
    with (profile := torch.autograd.profiler.profile(profile_memory=True)):
        # An event for each op would take longer than the ops.
        torch.autograd._enable_record_function(False)
        try:
            yield
        finally:
            torch.autograd._enable_record_function(True)
    if profile.kineto_results is None:
        raise RuntimeError("the profiler recorded nothing; is another one running?")

    allocations = []
    pending = list(profile.kineto_results.experimental_event_tree())
    while pending:
        event = pending.pop()
        pending.extend(event.children)
        if event.typed[0] == _EventType.Allocation:
            fields = event.typed[1]
            if fields.device.type == "cpu":
                allocations.append((event.start_time_ns, fields.ptr, fields.alloc_size))

    # Frees are matched by address. For a block that predates the step, the profiler
    # reports nothing or a size left over from an earlier profile.
    live = peak = sum(size_at.values())
    for _, address, size in sorted(allocations):
        live -= size_at.pop(address, 0)
        if size > 0:
            size_at[address] = size
            live += size
            peak = max(peak, live)
    peaks.append(peak)


def saved_bytes(forward: Callable[[], _T], exclude: Iterable[Tensor]) -> tuple[_T, int]:
    """Run ``forward``; return its result and the bytes that it keeps for backward.

    Each storage counts once and in full, since a view keeps all of its base alive.
    The storages of ``exclude``, usually parameters, buffers and inputs, do not count.
    """
    packed: list[weakref.ref[Tensor]] = []

    def pack(tensor: Tensor) -> Tensor:
        # Keeping an output itself would tie it to its grad_fn in a cycle.
        tensor = tensor.detach()
        packed.append(weakref.ref(tensor))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = forward()

    kept = [tensor for ref in packed if (tensor := ref()) is not None]
    kept.extend(_saved_without_hooks(result))
    excluded = _storage_sizes(exclude)
    sizes = _storage_sizes(kept)
    return result, sum(size for key, size in sizes.items() if key not in excluded)


def _saved_without_hooks(result: object) -> Iterator[Tensor]:
    """Yield the tensors that AOTAutograd keeps on ``ctx``, where no hook sees them."""
    pending = [t.grad_fn for t in tree_leaves(result) if isinstance(t, Tensor)]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield from getattr(node, "_tensors_no_vc_check", ())
            pending.extend(parent for parent, _ in node.next_functions)


def _storage_sizes(tensors: Iterable[Tensor]) -> dict[int, int]:
    storages = (tensor.untyped_storage() for tensor in tensors)
    return {storage._cdata: storage.nbytes() for storage in storages}


def relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return ``|actual - expected| / |expected|`` in the 2-norm over all tensors.

    One norm for the whole list keeps a gradient that is zero but for rounding, such
    as that of an attention key's bias, from deciding the result. A NaN on either side
    gives infinity, which no tolerance accepts.
    """
    if len(actual) != len(expected):
        raise ValueError(f"got {len(actual)} tensors, expected {len(expected)}")
    error = scale = 0.0
    for index, (got, want) in enumerate(zip(actual, expected)):
        if got.shape != want.shape:
            raise ValueError(
                f"tensor {index} has shape {tuple(got.shape)}, "
                f"expected {tuple(want.shape)}"
            )
        want = want.detach().to(got.device, torch.float64)
        error = math.hypot(error, (got.detach().double() - want).norm().item())
        scale = math.hypot(scale, want.norm().item())
    if error == 0:
        return 0.0
    return error / scale if math.isfinite(error) and scale > 0 else math.inf


def _attention_flops(query: Tensor, key: Tensor, value: Tensor) -> int:
    scores = math.prod(query.shape[:-1]) * key.shape[-2]
    return 2 * scores * (query.shape[-1] + value.shape[-1])


class FlopCount(TorchDispatchMode):
    """Adds up matmuls, convolutions and attention.

    ``FlopCounterMode`` does not fit: it decomposes the operators that it does not
    know, and its formulas for fused attention differ by device and by release.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or Dynamo would run a compiled forward in eager mode.

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        out = func(*args, **kwargs)
        if any(map(is_fake, tree_leaves(out))):  # A step that compiles or plans.
            return out
        # A compiled checkpoint() reruns seeded operators, attention among them, inside
        # a wrapper that restores the generator.
        if func is run_with_rng_state:
            _, func, *args = args
        elif func is graphsafe_run_with_rng_state:
            func, *args = args
        packet = getattr(func, "overloadpacket", None)
        if packet is torch.ops.aten.addmm_:
            packet = torch.ops.aten.addmm
        name = getattr(packet, "__name__", "")
        if name.startswith("_scaled_dot_product_"):
            # Priced as its matmuls, so fusing attention does not change the count.
            if name.endswith("_backward"):
                self.flops += 2 * _attention_flops(*args[1:4])
            else:
                self.flops += _attention_flops(*args[:3])
        elif packet in flop_registry:
            self.flops += flop_registry[packet](*args, **kwargs, out_val=out)
        return out


class StepFlops(NamedTuple):
    forward: int
    backward: int


def eager_flops(forward: Callable[[], Tensor]) -> StepFlops:
    """Run an eager ``forward`` and its loss's backward, and count the FLOPs of each."""
    with FlopCount() as in_forward:
        loss = forward()
    with FlopCount() as in_backward:
        loss.backward()
    return StepFlops(in_forward.flops, in_backward.flops)


def added_share(forward: Callable[[], Tensor], eager: StepFlops) -> float:
    """Run a step; return its FLOPs beyond ``eager``'s, as a share of forward FLOPs.

    It counts forward too, which may do some of backward. Matmuls that Inductor generates
    itself, as under ``max_autotune``, bypass the dispatcher and are missed.
    """
    counted = eager_flops(forward)
    if eager.forward == 0:
        return 0.0
    moved = max(counted.forward - eager.forward, 0)
    return max(counted.backward + moved - eager.backward, 0) / eager.forward
