"""
A backend that is Inductor until the graph has been partitioned, and generates no code.

A graph's run then only allocates and frees, in the order that its plan predicts. Unless a
limit has planned it, and so knows its time, it adds that to the eager kernels'.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch._dynamo.memory_limit.trace.storages import Use
from torch._functorch._activation_checkpointing.analysis.flops import count_flops
from torch._functorch._activation_checkpointing.analysis.values import (
    backward_needs,
    LOOP,
)
from torch._functorch._activation_checkpointing.apply import plan_on
from torch._functorch._activation_checkpointing.compat import size_hint
from torch._functorch._activation_checkpointing.memory.backend import BackendModel
from torch._functorch._activation_checkpointing.memory.buffers import model_of_body
from torch._functorch._activation_checkpointing.memory.liveness import (
    LivenessModel,
    Span,
)
from torch._functorch._activation_checkpointing.plan import PlanSpec
from torch._functorch._activation_checkpointing.problem import (
    active_decider,
    decided_by,
)
from torch._inductor.compile_fx import compile_fx
from .cuda_ops import EagerKernels


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from torch import fx
    from torch._functorch._activation_checkpointing.memory.records import Op
    from torch._functorch._activation_checkpointing.problem import Problem


class _Result(NamedTuple):
    storage: int
    storage_bytes: int
    dtype: torch.dtype
    # The offset, the sizes and the strides.
    view: tuple[Any, ...]

    @classmethod
    def of(cls, value: torch.Tensor) -> _Result:
        storage = value.untyped_storage()
        sizes, strides = ([*map(size_hint, x)] for x in (value.shape, value.stride()))
        view = size_hint(value.storage_offset()), sizes, strides
        return cls(storage._cdata, size_hint(storage.nbytes()), value.dtype, view)


def _value(node: Any) -> Any:
    value = node.meta.get("val") if isinstance(node, torch.fx.Node) else node
    if isinstance(value, torch.Tensor):
        return _Result.of(value)
    return size_hint(value) if isinstance(value, torch.SymInt) else value


def _by_size(values: Iterable[Any]) -> dict[int, list[int]]:
    sizes = {x.storage: x.storage_bytes for x in values if isinstance(x, _Result)}
    storages = defaultdict(list)
    for storage, nbytes in reversed(sizes.items()):
        storages[nbytes].append(storage)
    return storages


def _highest(events: list[tuple[int, int, int]], inputs: list[Any]) -> int | None:
    """The storage whose allocation sets the peak."""
    sizes = {x.storage: x.storage_bytes for x in inputs if isinstance(x, _Result)}
    total_bytes, peaks = 0, {}
    for _, nbytes, key in events:
        total_bytes += nbytes or -sizes.get(key, 0)
        if nbytes:
            sizes[key], peaks[key] = nbytes, total_bytes
    return max(peaks, key=peaks.__getitem__, default=None)


class _Code:
    """Stands for the generated code of a forward or a backward."""

    def __init__(self, graph: fx.Graph, spans: list[Span], seconds: float) -> None:
        self._seconds = seconds
        self._boxed_call = True  # Wrappers copy only an instance's attributes.
        placeholders = graph.find_nodes(op="placeholder")
        self._inputs = [_value(node) for node in placeholders]
        self._outputs = [_value(node) for node in graph.output_node().args[0]]  # type: ignore[union-attr]
        given = {x.storage for x in self._inputs if isinstance(x, _Result)}
        saved = _by_size(
            own
            for own, node in zip(self._inputs, placeholders)
            if not node.name.startswith(("primals", "tangents"))
        )
        made = _by_size(
            x for x in self._outputs if getattr(x, "storage", 0) not in given
        )
        returned = {x.storage for x in self._outputs if isinstance(x, _Result)}
        # (time, bytes, storage), where 0 bytes free it. A plan's buffers are told to be
        # arguments or results by their sizes.
        events: list[tuple[int, int, int]] = []
        for number, (start, stop, nbytes) in enumerate(spans):
            known = saved if start is None else made if stop is None else {}
            storage = known[nbytes].pop() if known.get(nbytes) else -1 - number
            if start is not None:
                events.append((start, nbytes, storage))
            if stop is not None and storage not in returned:
                events.append((stop, 0, storage))
        self._events, self._returned = sorted(events), returned
        # A tensor takes far longer to make than a storage, and only these need be seen.
        self._seen = returned | {_highest(self._events, self._inputs)}

    def __call__(self, args: list[Any]) -> list[Any]:
        kernels: Any = EagerKernels.active()
        kernels.add(self._seconds)
        mode: Any = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        live = {
            own.storage: arg.untyped_storage()
            for own, arg in zip(self._inputs, args)
            if isinstance(own, _Result)
        }
        args.clear()
        for _, nbytes, key in self._events:
            if not nbytes:
                live.pop(key, None)
            elif key in self._seen:
                live[key] = torch.empty(nbytes, dtype=torch.uint8).untyped_storage()
            else:
                live[key] = torch.UntypedStorage(nbytes, device="meta")
                kernels.storages.note(live[key], Use.WORKING)
        live = {key: live[key] for key in live if key in self._returned}
        results = list(self._outputs)
        for index, own in enumerate(results):
            if isinstance(own, _Result):
                if own.storage not in live:
                    empty = torch.empty(own.storage_bytes, dtype=torch.uint8)
                    live[own.storage] = empty.untyped_storage()
                results[index] = mode.over(live[own.storage], own.dtype, *own.view)
        return results


def _spans(problem: Problem, spec: PlanSpec) -> tuple[list[Span], list[Span]]:
    plan = plan_on(problem, spec)
    planned = plan.draft or problem
    graph = problem.default_buffers if spec.is_default else planned.buffers

    def workspaces(op: Op) -> Iterator[int]:
        """A loop's is many buffers, which fit into smaller free blocks than one would."""
        left_bytes = op.workspace_bytes
        if loop := op.node.meta.get(LOOP):
            body = model_of_body(loop.body.graph, problem.backend.in_tiles())
            for nbytes in body.alive_at_peak().values():
                yield min(nbytes, left_bytes)
                left_bytes = max(left_bytes - nbytes, 0)
        yield left_bytes

    return LivenessModel(graph, graph.buffers_of(plan.saved)).spans(workspaces)


def _default_seconds(problem: Problem) -> tuple[float, float]:
    """Of forward and of backward, which recomputes what the user has checkpointed."""
    forward, backward = problem.phase_seconds()
    info = problem.node_info
    computed = backward_needs(info, problem.default_saved).computed
    return forward, backward + sum(
        map(problem.seconds, filter(info.is_required_fw, computed))
    )


def _inference_seconds(graph: fx.Graph) -> float:
    backend = BackendModel().using(generates_kernels=True)
    return sum(backend.seconds(node, count_flops(node)) for node in graph.nodes)


def compile_without_code(gm: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    spans: tuple[list[Span], list[Span]] = [], []
    seconds: tuple[float, float] | None = None
    decider = active_decider()

    def decide(problem: Problem) -> tuple[Problem, PlanSpec]:
        nonlocal spans, seconds
        decision = decider(problem) if decider else (problem, PlanSpec())
        spans = _spans(*decision)
        seconds = (0, 0) if decider else _default_seconds(problem)
        return decision

    def inner_compile(
        part: fx.GraphModule, _: Any, is_backward: bool = False, **__: Any
    ) -> Any:
        own = seconds[is_backward] if seconds else _inference_seconds(part.graph)
        return _Code(part.graph, spans[is_backward], own)

    with decided_by(decide):
        return compile_fx(gm, inputs, inner_compile=inner_compile)  # type: ignore[return-value]
