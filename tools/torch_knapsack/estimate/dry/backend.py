"""
A backend that is Inductor until the graph has been partitioned, and generates no code.

A graph's run then only allocates and frees, in the order that its plan predicts.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch._functorch._activation_checkpointing.analysis.values import LOOP
from torch._functorch._activation_checkpointing.apply import plan_on
from torch._functorch._activation_checkpointing.compat import size_hint
from torch._functorch._activation_checkpointing.memory.buffers import model_of_body
from torch._functorch._activation_checkpointing.memory.liveness import (
    LivenessModel,
    Span,
)
from torch._functorch._activation_checkpointing.problem import (
    active_decider,
    decided_by,
)
from torch._inductor.compile_fx import compile_fx


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from torch import fx
    from torch._functorch._activation_checkpointing.memory.records import Op
    from torch._functorch._activation_checkpointing.plan import PlanSpec
    from torch._functorch._activation_checkpointing.problem import Problem


class _Result(NamedTuple):
    storage: int
    storage_bytes: int
    dtype: torch.dtype
    # The sizes, the strides and the offset.
    view: tuple[Any, ...]

    @classmethod
    def of(cls, value: torch.Tensor) -> _Result:
        storage = value.untyped_storage()
        sizes, strides = ([*map(size_hint, x)] for x in (value.shape, value.stride()))
        view = sizes, strides, size_hint(value.storage_offset())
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


class _Code:
    """Stands for the generated code of a forward or a backward."""

    def __init__(self, graph: fx.Graph, spans: list[Span]) -> None:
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
        self._events = sorted(events)

    def __call__(self, args: list[Any]) -> list[Any]:
        pairs = zip(self._inputs, args)
        live = {own.storage: arg for own, arg in pairs if isinstance(own, _Result)}
        del pairs
        args.clear()
        for _, nbytes, storage in self._events:
            if nbytes:
                live[storage] = torch.empty(nbytes, dtype=torch.uint8)
            else:
                live.pop(storage, None)
        returned = {x.storage for x in self._outputs if isinstance(x, _Result)}
        live = {storage: live[storage] for storage in returned & live.keys()}
        results = list(self._outputs)
        with torch._C._AutoDispatchBelowADInplaceOrView():
            for index, own in enumerate(results):
                if not isinstance(own, _Result):
                    continue
                if own.storage not in live:
                    live[own.storage] = torch.empty(
                        own.storage_bytes, dtype=torch.uint8
                    )
                base = live[own.storage]
                base = base if base.dtype is own.dtype else base.view(own.dtype)
                results[index] = base.as_strided(*own.view)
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


def compile_without_code(gm: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    spans: tuple[list[Span], list[Span]] = [], []
    decider: Any = active_decider()

    def decide(problem: Problem) -> tuple[Problem, PlanSpec]:
        nonlocal spans
        decision = decider(problem)
        spans = _spans(*decision)
        return decision

    def inner_compile(
        part: fx.GraphModule, _: Any, is_backward: bool = False, **__: Any
    ) -> Any:
        return _Code(part.graph, spans[is_backward])

    with decided_by(decide) if decider else contextlib.nullcontext():
        return compile_fx(gm, inputs, inner_compile=inner_compile)  # type: ignore[return-value]
