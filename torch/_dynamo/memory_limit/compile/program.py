"""
A graph that Dynamo has traced, and the code that there is for its stages.

Dynamo traces it once. Code for another plan is compiled from the same graph when a call
first needs it, so no guard has to choose among plans. A backend may then assume more of
the dynamic sizes than Dynamo guards on, and ``serves`` checks that.
"""

from __future__ import annotations

import contextlib
import functools
import random
from typing import Any, TYPE_CHECKING

import sympy

import torch
from torch._dynamo import utils
from torch._dynamo.compile_scope import ScopedCode
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.variables.torch_function import TorchFunctionModeStackStateManager
from torch._functorch._activation_checkpointing.cache import key_of
from torch._functorch._activation_checkpointing.compat import compile_session, size_hint
from torch._guards import compile_context, CompileContext, tracing, TracingContext
from torch._inductor import config as inductor_config
from torch.utils._python_dispatch import _disable_current_modes
from .identify import graph_key, size_inputs
from .rerun import Autocast
from .stages import copy_of, kinds_of, split
from .writes import input_names


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    from torch import fx
    from torch._dynamo.compile_scope import Compiler
    from ..plan.graphs import CodeKey
    from ..plan.step_plan import GraphPlan
    from ..trace.points import Sizes


@functools.lru_cache(4096)
def _hold(guards: tuple[Any, ...], symbols: tuple[Any, ...], sizes: Sizes) -> bool:
    values = dict(zip(symbols, map(sympy.Integer, sizes)))
    return all(guard.xreplace(values) is sympy.true for guard in guards)


class Program:
    """Make it inside Dynamo's call of the backend, and end that with ``hand_over``."""

    # The plan that was compiled inside that call, and so serves all that Dynamo sends.
    first: GraphPlan

    def __init__(
        self,
        compiler: Compiler,
        gm: fx.GraphModule,
        inputs: list[Any],
        cuts: tuple[int, ...] = (),
    ) -> None:
        self._compiler = compiler
        self.compile_id = CompileContext.current_compile_id()
        self._fake_mode: Any = TracingContext.get().fake_mode
        self._has_grad, self._autocast = torch.is_grad_enabled(), Autocast(inputs)
        self._run_stage: Any = None
        self._forward, parts = split(copy_of(gm), inputs, cuts, self._call_stage)
        # By position: the number of each stage, and the names of its inputs.
        self.kinds = kinds_of(parts)
        self.key = key_of(graph_key(compiler, gm), cuts, self.kinds)
        self.input_names = [input_names(part.module) for part in parts]
        self.parts = {number: parts[number] for number in self.kinds}
        self.code: dict[CodeKey, Callable[..., Any]] = {}
        # Those whose backward has run. A first run may tune their kernels.
        self.warm: set[CodeKey] = set()

        positions, placeholders = (
            size_inputs(inputs),
            gm.graph.find_nodes(op="placeholder"),
        )
        self.symbols, self._positions = tuple(positions), tuple(positions.values())
        self._sources = [placeholders[i]._dynamo_source for i in self._positions]  # type: ignore[attr-defined]
        self.example_sizes = tuple(size_hint(inputs[i]) for i in self._positions)
        self._is_in_dynamo = True
        self._late_guards: tuple[Any, ...] = ()

    def hand_over(self, run: Callable[..., Any]) -> ScopedCode:
        self._is_in_dynamo = False
        return ScopedCode(run, self.serves, self._sources)

    def sizes_of(self, args: Sequence[Any]) -> Sizes:
        return tuple([args[i] for i in self._positions])

    def serves(self, *sizes: int) -> bool:
        return not self._late_guards or _hold(self._late_guards, self.symbols, sizes)

    def has_code_for(self, plan: GraphPlan) -> bool:
        return all(
            (number, spec.code_key) in self.code
            for number, own in plan.stages.items()
            for spec in own.plans
        )

    def run(
        self, run_stage: Callable[[int, Sequence[Any]], Any], args: Sequence[Any]
    ) -> Any:
        outer, self._run_stage = self._run_stage, run_stage
        try:
            return self._forward(*args)
        finally:
            self._run_stage = outer

    def _call_stage(self, position: int, args: Sequence[Any]) -> Any:
        return self._run_stage(position, args)

    def compile(self, number: int) -> Callable[..., Any]:
        module, examples = self.parts[number]
        # A stage is compiled for the strides that eager mode gives its inputs.
        settings = {"keep_output_stride": True} if len(self.kinds) > 1 else {}
        with inductor_config.patch(settings):
            return self._compiler(copy_of(module), list(examples))

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """All is as it was when Dynamo called the backend, and no generator moves."""
        if self._is_in_dynamo:
            yield
            return
        shape_env = self._fake_mode.shape_env
        known, was_frozen = len(shape_env.guards), shape_env.frozen
        with (
            compile_lock,
            _disable_current_modes(),
            TorchFunctionModeStackStateManager(),
            utils.preserve_rng_state(),
            utils.maybe_disable_inference_mode(),
            utils.maybe_disable_inference_mode_for_fake_prop(),
            torch.set_grad_enabled(self._has_grad),
            self._autocast.restored(),
            compile_session(),
            compile_context(CompileContext(self.compile_id)),
            tracing(TracingContext(self._fake_mode)),
            utils.chromium_event_timed("memory_limit", reset_event_log_on_exit=True),
            utils.get_metrics_context(),
        ):
            shape_env.frozen, state = False, random.getstate()
            try:
                yield
            finally:
                shape_env.frozen = was_frozen
                random.setstate(state)
                self._late_guards += tuple(x.expr for x in shape_env.guards[known:])
