"""Keeps what it takes to hand a Dynamo graph to its backend again, steps later."""

from __future__ import annotations

import contextlib
import copy
import re
from typing import Any, TYPE_CHECKING

import sympy

import torch
from torch import fx
from torch._dynamo import utils as dynamo_utils
from torch._dynamo.backends.distributed import SubmodCompiler
from torch._dynamo.convert_frame import compile_lock
from torch._functorch import config
from torch._functorch._activation_checkpointing.graph.sizes import as_size
from torch._guards import compile_context, CompileContext, tracing, TracingContext
from torch.utils._memory_limit.stages import cut_into_stages
from torch.utils._python_dispatch import _disable_current_modes


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping
    from types import CodeType

    from torch.utils._memory_limit.hooks import Compiler


_SETTINGS = {
    # A graph from the cache would bring no Problem, and its plan is in no key.
    "enable_autograd_cache": False,
    "enable_remote_autograd_cache": False,
    # Backward is compiled with forward, outside of what is measured.
    "force_non_lazy_backward_lowering": True,
    "donated_buffer": False,
    "activation_memory_peak_limit": None,
}


def _copy_of(gm: fx.GraphModule) -> fx.GraphModule:
    """A backend may edit the module that it is given. Its tensors stay shared."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in gm.graph.nodes:
        new = copies[node] = graph.node_copy(node, copies.__getitem__)
        new.meta.pop("grapharg", None)  # It holds the real input.
        if hasattr(node, "_dynamo_source"):
            new._dynamo_source = node._dynamo_source  # type: ignore[attr-defined]
    result = fx.GraphModule(gm, graph)
    result.meta.update(gm.meta)
    for name in ("_param_name_to_source", "_source_to_user_stacks"):
        setattr(result, name, getattr(gm, name))
    result.compile_subgraph_reason = getattr(gm, "compile_subgraph_reason", None)  # type: ignore[assignment]
    return result


def _name_of(traced: list[CodeType]) -> str:
    """Dynamo lists the frame's code, then what it inlined, in the order of returning."""
    frame, *inlined = (getattr(code, "co_qualname", code.co_name) for code in traced)
    # Decorators' wrappers are local functions, and say nothing.
    names = (n for n in (frame, *reversed(inlined)) if "<locals>" not in n)
    resumed = r"torch_dynamo_resume_in_(\w+)_at_(\d+)"
    return re.sub(resumed, r"\1 from line \2", next(names, frame))


class Source:
    """A graph as Dynamo traced it. It holds none of the real inputs."""

    def __init__(self, gm: fx.GraphModule, inputs: list[Any], limit_bytes: int) -> None:
        self._gm, self._limit_bytes = _copy_of(gm), limit_bytes
        self._tracing = TracingContext.get()
        self._compile_context = CompileContext.try_get()
        fake_mode: Any = self._tracing.fake_mode
        self._fake_mode = fake_mode
        self._fakes = [
            dynamo_utils.to_fake_tensor(x, fake_mode) if torch.is_tensor(x) else x
            for x in inputs
        ]
        self._late_guards: list[sympy.Basic] = []
        self.name = _name_of(self._tracing.traced_code)
        self.compile_id: Any = CompileContext.current_compile_id()
        # Where each dynamic size is among the inputs.
        self.size_inputs: dict[sympy.Symbol, int] = {
            as_size(x): index
            for index, x in enumerate(inputs)
            if isinstance(x, torch.SymInt) and isinstance(as_size(x), sympy.Symbol)
        }
        self.has_checkpoints = any(
            node.target is torch.ops.higher_order.tag_activation_checkpoint
            for node in gm.graph.nodes
        )

    def compile(
        self, compiler: Compiler, inputs: list[Any] | None = None
    ) -> Callable[..., Any]:
        """Call ``compiler`` on each stage in turn. ``inputs`` are Dynamo's examples."""
        gm = _copy_of(self._gm)
        with (
            config.patch(_SETTINGS),
            dynamo_utils._disable_saved_tensors_hooks_during_tracing(),
        ):
            if (staged := cut_into_stages(gm, self._limit_bytes)) is None:
                return compiler(gm, inputs or list(self._fakes))
            SubmodCompiler(staged, compiler, self._fake_mode).run(*self._fakes)
        staged.recompile()
        return staged.forward

    @contextlib.contextmanager
    def reopened(self) -> Iterator[None]:
        """The state that Dynamo gives a backend, for a compile that comes later."""
        shape_env = self._fake_mode.shape_env
        known, was_frozen = len(shape_env.guards), shape_env.frozen
        shape_env.frozen = False
        try:
            with (
                compile_lock,
                _disable_current_modes(),
                dynamo_utils.preserve_rng_state(),
                tracing(copy.copy(self._tracing)),
                compile_context(self._compile_context),
                dynamo_utils.get_metrics_context(),
            ):
                yield
        finally:
            shape_env.frozen = was_frozen
            self._late_guards += (guard.expr for guard in shape_env.guards[known:])

    def late_guards_hold(self, sizes: Mapping[sympy.Symbol, int]) -> bool:
        """Whether what later compiles assumed is true. Dynamo checks only the first's."""
        values = {symbol: sympy.Integer(size) for symbol, size in sizes.items()}
        return all(guard.xreplace(values) is sympy.true for guard in self._late_guards)
