"""What Dynamo does for a graph under an activation memory budget, or a peak limit."""

from __future__ import annotations

import functools
import logging
import weakref
from contextvars import ContextVar
from typing import Any, TYPE_CHECKING

import torch
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._functorch import config
from torch._functorch._aot_autograd.node_hooks import collecting_nodes
from torch._logging import warning_once


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx
    from torch._dynamo.guards import GuardBuilder
    from torch._guards import Guard


log = logging.getLogger(__name__)

# The calls of graphs under activation_memory_peak_limit whose backward is to come.
_awaiting_backward: weakref.WeakSet[Any] = weakref.WeakSet()
_is_asking: ContextVar[bool] = ContextVar("asks_older_graphs", default=False)


def has_peak_limit() -> bool:
    return config.activation_memory_peak_limit is not None


def NO_OLDER_GRAPH_SERVES(builder: GuardBuilder, guard: Guard) -> None:
    entries = torch._C._dynamo.eval_frame._debug_get_cache_entry_list(builder.f_code)
    managers = (entry.guard_manager for entry in entries)
    # One that passes now was not run, and so is another backend's.
    with torch._C._EnableTorchFunction():
        older = [
            weakref.ref(manager)
            for manager in managers
            if hasattr(manager, "root") and not manager.check(builder.scope["L"])
        ]

    def passes(f_locals: dict[str, Any]) -> bool:
        if _is_asking.get():  # A newer graph asks each older one itself.
            return True
        token = _is_asking.set(True)
        try:
            alive = filter(None, (reference() for reference in older))
            return not any(manager.check(f_locals) for manager in alive)
        finally:
            _is_asking.reset(token)

    if older:
        # An epilogue guard would run with __torch_function__ off, which fails theirs.
        root = builder.guard_manager.root
        root.add_lambda_guard(passes, ["an older graph serves this call"], None)


def guard_for_checkpoint() -> None:
    """
    An eager checkpoint() must replay a call on the graph that first ran it. A newer one
    may serve the same sizes, and has another plan, which saves other tensors.
    """
    install_guard(GlobalStateSource().make_guard(NO_OLDER_GRAPH_SERVES))


def call_compiler(
    compiler: Callable[..., Any], gm: fx.GraphModule, inputs: list[Any]
) -> Callable[..., Any]:
    if has_peak_limit() or config.activation_memory_budget != 1:
        guard_for_checkpoint()
    compiled = compiler(gm, inputs)
    return functools.partial(_run_alone, compiled) if has_peak_limit() else compiled


def _run_alone(compiled: Callable[..., Any], *args: Any) -> Any:
    # Hooks such as checkpoint()'s take the saved tensors away.
    if torch._C._autograd._top_saved_tensors_default_hooks(False):
        return compiled(*args)
    with collecting_nodes() as nodes:
        outputs = compiled(*args)
    for node in nodes:
        if _awaiting_backward:
            warning_once(
                log,
                "activation_memory_peak_limit holds for each call of a graph on its own, "
                "but several calls now keep activations for one backward, so the step "
                "can exceed it. torch.utils.memory_limit.MemoryLimit limits a whole step.",
            )
        _awaiting_backward.add(node)
        reference = weakref.ref(node)
        node.register_prehook(lambda _: _awaiting_backward.discard(reference()))
    return outputs
