"""
A backend that is Inductor until the graph has been partitioned, and generates no code.

A graph's run then makes its results, and for a moment holds what its plan predicts.
"""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch._functorch._activation_checkpointing.compat import size_hint
from torch._functorch._activation_checkpointing.plan import PhaseBytes
from torch._functorch._activation_checkpointing.problem import (
    active_decider,
    decided_by,
)
from torch._inductor.compile_fx import compile_fx


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx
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


class _Code:
    """Stands for the generated code of a forward or a backward."""

    def __init__(self, graph: fx.Graph, rise_bytes: int, is_backward: bool) -> None:
        self._inputs = [_value(node) for node in graph.find_nodes(op="placeholder")]
        self._outputs = [_value(node) for node in graph.output_node().args[0]]  # type: ignore[union-attr]
        self._rise_bytes, self._is_backward = rise_bytes, is_backward
        self._boxed_call = True  # Wrappers copy only an instance's attributes.

    def __call__(self, args: list[Any]) -> list[Any]:
        returned = {x.storage for x in self._outputs if isinstance(x, _Result)}
        bases = {
            own.storage: arg
            for own, arg in zip(self._inputs, args)
            if isinstance(own, _Result) and own.storage in returned
        }
        # Backward is at its highest while it has what was saved, and forward at its end.
        left_bytes = self._rise_bytes
        if self._is_backward:
            torch.empty(left_bytes, dtype=torch.uint8)
            left_bytes = 0
        args.clear()
        results = list(self._outputs)
        with torch._C._AutoDispatchBelowADInplaceOrView():
            for index, own in enumerate(results):
                if not isinstance(own, _Result):
                    continue
                if own.storage not in bases:
                    count = own.storage_bytes // own.dtype.itemsize
                    bases[own.storage] = torch.empty(count, dtype=own.dtype)
                    left_bytes -= own.storage_bytes
                base = bases[own.storage]
                base = base if base.dtype is own.dtype else base.view(own.dtype)
                results[index] = base.as_strided(*own.view)
        torch.empty(max(left_bytes, 0), dtype=torch.uint8)
        return results


def compile_without_code(gm: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    predicted = PhaseBytes(0, 0, 0)
    decider: Any = active_decider()

    def decide(problem: Problem) -> tuple[Problem, PlanSpec]:
        nonlocal predicted
        problem, plan = decider(problem)
        predicted = plan.phase_bytes
        return problem, plan

    def inner_compile(
        part: fx.GraphModule, _: Any, is_backward: bool = False, **__: Any
    ) -> Any:
        forward_bytes, saved_bytes, backward_bytes = predicted
        rise_bytes = backward_bytes - saved_bytes if is_backward else forward_bytes
        return _Code(part.graph, max(rise_bytes, 0), is_backward)

    with decided_by(decide) if decider else contextlib.nullcontext():
        return compile_fx(gm, inputs, inner_compile=inner_compile)  # type: ignore[return-value]


# A graph without gradients is planned with the model of the backend of that name.
compile_without_code.__name__ = "inductor"
