"""
Runs a compiled backward without the tangents of outputs that got no gradient.

Autograd would make zeros for them, as large as the logits that a model returns beside
its loss, and backward would compute on those. Where the partitioner has marked the
tangents as optional, backward is compiled for each set of them that turns up.
"""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch
from torch._dynamo.utils import get_metrics_context
from torch._functorch._activation_checkpointing.analysis.values import EXPECTED_ABSENT
from torch._functorch._activation_checkpointing.transforms.zeros import (
    without_zero_inputs,
)
from torch._functorch._aot_autograd.utils import call_func_at_runtime_with_args
from torch._guards import compile_context, CompileContext, tracing, TracingContext


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx
    from torch._functorch._aot_autograd.schemas import ViewAndMutationMeta


def _optional_inputs(backward: fx.GraphModule) -> dict[int, bool]:
    """By position, whether each optional tangent is expected to be absent."""
    inputs = enumerate(backward.graph.find_nodes(op="placeholder"))
    return {i: x.meta[EXPECTED_ABSENT] for i, x in inputs if EXPECTED_ABSENT in x.meta}


class _Backward:
    _boxed_call = True

    def __init__(
        self, compiler: Callable[..., Any], module: fx.GraphModule, examples: list[Any]
    ) -> None:
        self._compiler, self._module, self._examples = compiler, module, examples
        self._contexts = TracingContext.try_get(), CompileContext.try_get()
        self._optional = _optional_inputs(module)
        # Now, since guards on dynamic sizes can still be added.
        expected = tuple(index for index, absent in self._optional.items() if absent)
        self._compiled = {expected: self._compile(expected)}

    def _compile(self, absent: tuple[int, ...]) -> tuple[Callable[..., Any], list[int]]:
        """Also return the positions of the inputs that it takes."""
        module = without_zero_inputs(self._module, absent)
        given = [index for index in range(len(self._examples)) if index not in absent]
        metadata = getattr(self._contexts[0], "fw_metadata", None)
        # What was saved for the absent tangents alone would live until the end. It must
        # stay where buffers are donated, since those go by position.
        if not getattr(metadata, "bw_donated_idxs", True):
            for index, node in list(
                zip(given, module.graph.find_nodes(op="placeholder"))
            ):
                if not node.users and isinstance(node.meta.get("val"), torch.Tensor):
                    module.graph.erase_node(node)
                    given.remove(index)
            module.recompile()
        return self._compiler(module, [self._examples[i] for i in given]), given

    def __call__(self, args: list[Any]) -> Any:
        absent = tuple(index for index in self._optional if args[index] is None)
        if absent not in self._compiled:
            with (
                tracing(self._contexts[0]),
                compile_context(self._contexts[1]),
                get_metrics_context(),
            ):
                self._compiled[absent] = self._compile(absent)
        compiled, given = self._compiled[absent]
        args[:] = [args[index] for index in given]
        return call_func_at_runtime_with_args(compiled, args, True)


def for_given_tangents(compiler: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a backward compiler. A graph without optional tangents goes straight to it."""

    def compile_backward(module: fx.GraphModule, examples: list[Any]) -> Any:
        if _optional_inputs(module):
            return _Backward(compiler, module, examples)
        return compiler(module, examples)

    return compile_backward


def noting_optional_tangents(
    partition_fn: Callable[..., Any], metadata: ViewAndMutationMeta
) -> Callable[..., Any]:
    def partition(*args: Any, **kwargs: Any) -> Any:
        forward, backward = partition_fn(*args, **kwargs)
        metadata.has_optional_tangents |= bool(_optional_inputs(backward))
        return forward, backward

    return partition


def passes_absent_tangents(metadata: ViewAndMutationMeta) -> Callable[..., Any]:
    """Decorate the ``forward`` of the autograd function that ``metadata`` describes."""

    def decorate(forward: Callable[..., Any]) -> Callable[..., Any]:
        def without_zeros(ctx: Any, *args: Any) -> Any:
            ctx.set_materialize_grads(False)
            return forward(ctx, *args)

        return without_zeros if metadata.has_optional_tangents else forward

    return decorate
