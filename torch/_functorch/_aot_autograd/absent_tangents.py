"""
Runs a compiled backward without the tangents of outputs that got no gradient.

Autograd would make zeros for them, as large as the logits that a model returns beside
its loss, and backward would compute on those. Where the partitioner has marked the
tangents as optional, backward is compiled for each set of them that turns up.
"""

from __future__ import annotations

from typing import Any, TYPE_CHECKING, TypeVar

import torch
from torch._dynamo.utils import get_metrics_context
from torch._functorch._activation_checkpointing.graph.values import EXPECTED_ABSENT
from torch._functorch._activation_checkpointing.graph.zeros import without_zero_inputs
from torch._functorch._aot_autograd.utils import call_func_at_runtime_with_args
from torch._guards import compile_context, CompileContext, tracing, TracingContext


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx


_Function = TypeVar("_Function", bound=type[torch.autograd.Function])


def _optional_inputs(backward: fx.GraphModule) -> dict[int, bool]:
    """By position, whether each optional tangent is expected to be absent."""
    inputs = enumerate(backward.graph.find_nodes(op="placeholder"))
    return {i: x.meta[EXPECTED_ABSENT] for i, x in inputs if EXPECTED_ABSENT in x.meta}


class _Backward:
    # It has no key in Inductor's cache, which keeps it out of AOTAutograd's. An entry
    # there could not be compiled for other tangents.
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

    def _compile(self, absent: tuple[int, ...]) -> Callable[..., Any]:
        examples = [x for index, x in enumerate(self._examples) if index not in absent]
        return self._compiler(without_zero_inputs(self._module, absent), examples)

    def __call__(self, args: list[Any]) -> Any:
        absent = tuple(index for index in self._optional if args[index] is None)
        if absent not in self._compiled:
            with (
                tracing(self._contexts[0]),
                compile_context(self._contexts[1]),
                get_metrics_context(),
            ):
                self._compiled[absent] = self._compile(absent)
        for index in reversed(absent):
            del args[index]
        return call_func_at_runtime_with_args(self._compiled[absent], args, True)


def for_given_tangents(compiler: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a backward compiler. A graph without optional tangents goes straight to it."""

    def compile_backward(module: fx.GraphModule, examples: list[Any]) -> Any:
        if _optional_inputs(module):
            return _Backward(compiler, module, examples)
        return compiler(module, examples)

    return compile_backward


def passes_absent_tangents(backward_info: Any) -> Callable[[_Function], _Function]:
    """Decorate the autograd function whose backward ``backward_info`` describes."""

    def decorate(function: Any) -> Any:
        module = getattr(backward_info, "bw_module", None)
        if module is None or not _optional_inputs(module):
            return function
        forward, key = function.forward, function._compiled_autograd_key

        def forward_without_zeros(ctx: Any, *args: Any) -> Any:
            ctx.set_materialize_grads(False)
            return forward(ctx, *args)

        def key_with_zeros(ctx: Any) -> Any:
            # Compiled autograd asks for this first, and traces the whole backward.
            ctx.set_materialize_grads(True)
            return key(ctx)

        function.forward = staticmethod(forward_without_zeros)
        function._compiled_autograd_key = staticmethod(key_with_zeros)
        return function

    return decorate
