"""
Lets one object decide, for a while, how the graphs of a model are compiled.

A graph that is compiled in a scope serves only that scope, and one that is compiled
outside serves only outside. Both are guards, so nobody's compiled code is discarded.
"""

from __future__ import annotations

import dataclasses
import functools
import traceback
import weakref
from typing import Any, NamedTuple, Protocol, TYPE_CHECKING

import torch
from torch._dynamo import activation_budget, config
from torch._dynamo.guards import _get_closure_vars, GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GlobalStateSource
from torch._dynamo.utils import (
    _get_error_on_graph_break,
    ExactWeakKeyDictionary,
    orig_code_map,
)
from torch._functorch._activation_checkpointing.analysis.data_bounds import (
    note_data_bounds,
)
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from torch import fx
    from torch._guards import Guard, Source

    Compiler = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]


class ScopedCode(NamedTuple):
    run: Callable[..., Any]
    # Whether it may run, given the values of ``sources``. It must change nothing.
    serves: Callable[..., bool] = lambda: True
    sources: Sequence[Source] = ()


class Scope(Protocol):
    def compile(
        self, compiler: Compiler, gm: fx.GraphModule, inputs: list[Any]
    ) -> ScopedCode: ...

    def compile_inference(
        self, compiler: Compiler, gm: fx.GraphModule, inputs: list[Any]
    ) -> ScopedCode: ...

    def wants_inference(self) -> bool:
        """Whether the frame that is being traced is worth another graph without gradients."""


# Not per thread: backward may have its own, and checkpoint() calls graphs there.
active: Scope | None = None
# The code of the frames that a scope has left uncompiled.
_declined = ExactWeakKeyDictionary()


class StandInMode(FakeTensorMode):
    """Its tensors take the place of a step's real ones, where other fakes trace it."""


def is_stand_in(value: object) -> bool:
    return isinstance(value, FakeTensor) and isinstance(value.fake_mode, StandInMode)


def keeps_graphs_whole() -> bool:
    """Whether DDP's optimizer must not split a graph, as each part would be planned alone."""
    return active is not None or activation_budget.has_peak_limit()


def counts_toward_limit(cache_entry: Any) -> bool:
    """A scope's code takes nothing from the recompiles of another, or from the user's."""
    counts = getattr(cache_entry.guard_manager, "counts_toward_limit", None)
    return counts is None or counts()


def _is_outside() -> bool:
    return active is None


def NO_COMPILE_SCOPE(builder: GuardBuilder, guard: Guard) -> None:
    builder.NONE_MATCH(guard)
    builder.guard_manager.counts_toward_limit = _is_outside  # type: ignore[attr-defined]


def COMPILE_SCOPE(
    builder: GuardBuilder,
    guard: Guard,
    scope: weakref.ref[Any],
    serves: Callable[..., bool],
    sources: Sequence[Source],
    has_grad: bool | None,
) -> None:
    """The code counts toward ``recompile_limit`` while grad mode is ``has_grad``."""

    def is_inside() -> bool:
        return active is not None and active is scope()

    builder.add_python_lambda_leaf_guard_to_root(
        [f"___serves({', '.join(source.name for source in sources)})"],
        ["the scope that compiled it has ended, or its code is for other sizes"],
        {**_get_closure_vars(), "___serves": lambda *x: is_inside() and serves(*x)},
    )
    builder.guard_manager.counts_toward_limit = (  # type: ignore[attr-defined]
        lambda: is_inside() and torch.is_grad_enabled() == has_grad
    )


def _scope_guard(
    serves: Callable[..., bool], sources: Sequence[Source], has_grad: bool | None
) -> Guard:
    """Dynamo's cache outlives a scope, and must not keep it alive."""
    check = functools.partial(
        COMPILE_SCOPE,
        scope=weakref.ref(active),
        serves=serves,
        sources=sources,
        has_grad=has_grad,
    )
    return GlobalStateSource().make_guard(check)


def declines(tx: Any) -> bool:
    """Whether a frame without gradients is to run as it is, and with it all that it calls."""
    must_compile = tx.one_graph or _get_error_on_graph_break()
    if active is None or must_compile or torch.is_grad_enabled():
        return False
    callers = (orig_code_map.get(x.f_code) for x, _ in traceback.walk_stack(None))
    return any(x in _declined for x in callers if x) or not active.wants_inference()


def leave_uncompiled(tx: Any) -> None:
    """For as long as this scope is active and gradients are off, and for any arguments."""
    _declined[tx.f_code] = None
    tx.output.guards.add(_scope_guard(lambda: True, (), None))
    tx.output.add_output_instructions(tx.instructions)
    tx.output.call_cleanup_hooks()


def captures_sizes(root_tx: Any) -> bool:
    """Whether the scope, and not Dynamo's settings, says if data may decide a size."""
    return not (
        active is None
        or config.capture_dynamic_output_shape_ops
        or root_tx.one_graph
        or getattr(root_tx.speculation_log, "breaks_at_data_dependent_sizes", False)
    )


def allow_data_dependent_sizes(output: Any, allows: bool) -> None:
    shape_env = output.shape_env
    if shape_env.settings.allow_dynamic_output_shape_ops != allows:
        shape_env.settings = dataclasses.replace(
            shape_env.settings, allow_dynamic_output_shape_ops=allows
        )


def call_compiler(
    output: Any, compiler: Compiler, gm: fx.GraphModule, inputs: list[Any]
) -> Callable[..., Any]:
    """``compiler(gm, inputs)``, for the ``OutputGraph`` that is being compiled."""
    if captures_sizes(output.root_tx):  # The backend traces them again.
        allow_data_dependent_sizes(output, True)
    note_data_bounds(gm, output.shape_env)
    tensors = [x for x in (*inputs, *gm.parameters()) if torch.is_tensor(x)]
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    has_weights = any(isinstance(x, torch.nn.Parameter) for x in tensors)
    is_traced = any(is_fake(x) and not is_stand_in(x) for x in tensors)
    if not (trains or has_weights) or output.export or is_traced:
        return compiler(gm, inputs)
    if active is None:
        source = AttrSource(output.root_tx.import_source(__name__), "active")
        install_guard(source.make_guard(NO_COMPILE_SCOPE))
        if not trains:
            return compiler(gm, inputs)
        return activation_budget.call_compiler(compiler, gm, inputs)
    code = (active.compile if trains else active.compile_inference)(
        compiler, gm, inputs
    )
    install_guard(_scope_guard(code.serves, code.sources, torch.is_grad_enabled()))
    if trains:
        activation_budget.guard_for_checkpoint()
    return code.run
