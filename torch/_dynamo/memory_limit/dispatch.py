"""
Gives each call of a graph its plan, and has code compiled for that.

A call that a traced step had gets its part of the ``StepPlan``, and keeps what it saves.
Any other gets a plan that fits beside what is alive now, or the leanest. It keeps what it
saves while there is room, and otherwise runs forward again in backward.
"""

from __future__ import annotations

import functools
import gc
import logging
import weakref
from collections import Counter
from dataclasses import replace
from typing import Any, Protocol, TYPE_CHECKING

import torch
from torch._dynamo import compile_scope
from torch._dynamo.utils import graph_break_reasons
from torch._guards import CompileContext
from torch.utils._pytree import tree_leaves
from .compile.identify import new_graph
from .compile.inference import compile_inference
from .compile.program import Program
from .compile.training import Compilation
from .plan.eager import eager_graph
from .plan.foresight import Foresight
from .plan.graphs import Eager
from .plan.guess import fits, untracked_bytes
from .step import Order
from .trace.calls import has_saved_tensors_hooks
from .trace.points import within
from .trace.storages import Use


if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from torch import fx
    from .compile.eager import EagerLayer
    from .compile.inference import InferenceCode
    from .plan.frontiers import Frontiers
    from .plan.graphs import Graph
    from .plan.guess import Outlook
    from .plan.step_plan import GraphPlan, StepPlan
    from .schedule import Schedule
    from .step import Step
    from .trace.points import Sizes


log = logging.getLogger(__name__)


class Owner(Protocol):
    """The controller. The dispatcher reads its state, and tells it what compiling finds."""

    graphs: Mapping[str, Graph]
    plan: StepPlan
    schedule: Schedule
    frontiers: Frontiers
    running: Step

    def outlook(self) -> Outlook: ...

    def meet(self, values: Iterable[Any], inputs: list[Any]) -> None: ...

    def before_batch(self, key: str, sizes: Sizes) -> None: ...

    def recall(self, key: str) -> Graph | None: ...

    def before_compile(self) -> Outlook: ...

    def after_compile(self, graph: Graph | None, had_cudagraphs: bool) -> None: ...

    def after_trace(self, program: Program, gm: fx.GraphModule) -> None: ...


def _values(gm: fx.GraphModule) -> Iterable[Any]:
    return (node.meta.get("example_value") for node in gm.graph.nodes)


def _run(program: Program, *args: Any) -> Any:
    dispatcher: Any = compile_scope.active
    return dispatcher.run(program, args)


def _run_inference(program: Program, codes: list[InferenceCode], *args: Any) -> Any:
    dispatcher: Any = compile_scope.active
    return dispatcher.run_inference(program, codes, args)


class Dispatcher:
    """The ``compile_scope`` of a limit's steps."""

    def __init__(self, owner: Owner) -> None:
        # Whoever calls a graph sets this first, as nothing else passes through Dynamo.
        self.foresight = Foresight()
        self._owner: Owner = weakref.proxy(owner)
        self._programs: dict[str, Program] = {}
        self._inference_graphs: Counter[Any] = Counter()
        self._old_breaks, self._has_garbage = len(graph_break_reasons), False

    def _planned(self, graph: Graph, sizes: Sizes) -> GraphPlan | None:
        owner = self._owner
        if (plan := owner.plan.graphs.get(graph.key)) and within(sizes, plan.sizes):
            if owner.schedule.covers(owner.running.log.situation(graph.key)):
                return plan
        return None

    def _choose(self, graph: Graph, sizes: Sizes) -> GraphPlan | None:
        """None if that is the leanest, and it has not been searched for."""
        owner = self._owner
        if has_saved_tensors_hooks():
            if earlier := owner.running.under_hooks.get((graph.key, sizes)):
                return earlier
        if plan := self._planned(graph, sizes):
            return plan
        now = owner.outlook()
        known = filter(None, (owner.plan.graphs.get(graph.key), graph.first))
        for other in () if now.only_lean else (own.uniform for own in known):
            if not other.is_lean and fits(graph, other, sizes, now):
                return other
        return graph.lean

    def _finds_room(self, graph: Graph, plan: GraphPlan, sizes: Sizes) -> bool:
        """For a call that no plan covers, in a step where nothing counts the bytes."""
        step, now = self._owner.running, self._owner.outlook()
        if step.tracker or not plan.is_default:
            return False
        saved_bytes, other_bytes = untracked_bytes(graph, plan, sizes, now)
        step.unplanned_bytes += saved_bytes
        return other_bytes + step.unplanned_bytes <= now.capacity_bytes

    def run(self, program: Program, args: tuple[Any, ...]) -> Any:
        owner, sizes = self._owner, program.sizes_of(args)
        if self._has_garbage:
            self._has_garbage = False
            gc.collect()
        while not (
            (plan := self._choose(graph := owner.graphs[program.key], sizes))
            and program.has_code_for(plan)
        ):
            self._compile(program, graph, plan, sizes)
            if not program.serves(*sizes):  # Dynamo traces the next such call anew.
                graph, plan = owner.graphs[program.key], program.first
                break
        if sizes and not owner.running.log.pending:
            owner.before_batch(graph.key, sizes)
        is_planned = not graph.stages or plan is self._planned(graph, sizes)
        has_room = is_planned or self._finds_room(graph, plan, sizes)
        may_offload = owner.plan.sent_bytes > 0 if is_planned else not has_room
        leanest = functools.partial(self._leanest, program, sizes)
        order = Order(graph, plan, sizes, is_planned, has_room, may_offload, leanest)
        return owner.running.run_graph(order, program, args)

    def run_eagerly(self, layer: EagerLayer, args: Any, kwargs: Any) -> Any:
        """Call a layer that is not compiled. It runs again in backward if the limit needs it."""
        tensors = list(filter(torch.is_tensor, tree_leaves((args, kwargs))))
        inputs = [*tensors, *layer.module.parameters()]
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        if not (tensors and trains) or has_saved_tensors_hooks():
            return layer.forward(*args, **kwargs)
        owner, sizes = self._owner, tuple(tensors[0].shape)
        if (key := f"{layer.key} on {len(sizes)} dimensions") not in owner.graphs:
            owner.meet(inputs, inputs)
            name = f"{type(layer.module).__name__}.forward"
            eager = Eager(layer.reason, layer.moves_weights)
            owner.after_compile(eager_graph(key, name, eager, sizes), False)
        graph, step = owner.graphs[key], owner.running
        if step.tracker:
            step.tracker.storages.meet(inputs, Use.EAGER)
        if not step.log.pending:
            owner.before_batch(key, sizes)
        may_keep = step.tracker and not owner.schedule.only_lean
        planned = self._planned(graph, sizes)
        plan: Any = planned or (graph.first if may_keep else graph.lean)
        order = Order(graph, plan, sizes, bool(planned), bool(planned))
        return step.run_eagerly(order, layer, args, kwargs)

    def compile(
        self, compiler: compile_scope.Compiler, gm: fx.GraphModule, inputs: list[Any]
    ) -> compile_scope.ScopedCode:
        owner, calls = self._owner, self.foresight.calls
        owner.meet(_values(gm), inputs)
        graph = new_graph(gm, inputs, owner.outlook(), calls)
        program = Program(compiler, gm, inputs, graph.cuts)
        key = program.key
        graph = owner.graphs.get(key) or owner.recall(key) or replace(graph, key=key)
        sizes = program.example_sizes
        if calls and key not in owner.graphs:
            graph = replace(
                graph, largest=self.foresight.largest(sizes), is_foreseen=True
            )
        plan = self._choose(graph, sizes) if graph.codes else None
        program.first = self._compile(program, graph, plan, sizes).uniform
        self._programs[key] = program
        owner.after_trace(program, gm)
        # Tracing a frame that resumes leaves cycles, which hold the tensors in its locals.
        self._has_garbage = len(graph_break_reasons) > self._old_breaks
        return program.hand_over(functools.partial(_run, program))

    def _compile(
        self, program: Program, graph: Graph, plan: GraphPlan | None, sizes: Sizes
    ) -> GraphPlan:
        owner = self._owner
        now = owner.before_compile()
        compilation = Compilation(program, graph, owner.frontiers, now)
        if plan:
            compilation.compile(plan)
        else:
            bound = (
                tuple(map(max, sizes, graph.largest)) if graph.is_foreseen else sizes
            )
            plan = compilation.compile_unplanned(bound)
        owner.after_compile(compilation.graph, compilation.had_cudagraphs)
        return plan

    def _leanest(self, program: Program, sizes: Sizes) -> GraphPlan | None:
        """In backward, for a call whose plan no longer fits even if it runs again."""
        graph = self._owner.graphs[program.key]
        try:
            if not ((plan := graph.lean) and program.has_code_for(plan)):
                plan = self._compile(program, graph, plan, sizes)
        except Exception:
            # The step says if it then exceeds the limit.
            log.debug("%s keeps its plan", graph.name, exc_info=True)
            return None
        return plan if program.serves(*sizes) else None

    def trace_again(self) -> None:
        """Give the frontiers the joint graph of each stage whose code came from a cache."""
        owner = self._owner
        for key, program in self._programs.items():
            graph = owner.graphs[key]
            compilation = Compilation(program, graph, owner.frontiers, owner.outlook())
            compilation.trace_again(program.first)
            owner.after_compile(compilation.graph, False)

    def wants_inference(self) -> bool:
        """
        A cache of keys and values asks for a graph for each layer. Were those to use up
        ``recompile_limit``, Dynamo would never compile the frame for training again.
        """
        compile_id: Any = CompileContext.current_compile_id()
        count = self._inference_graphs[compile_id.frame_id]
        return count < max(torch._dynamo.config.recompile_limit - 1, 1)

    def compile_inference(
        self, compiler: compile_scope.Compiler, gm: fx.GraphModule, inputs: list[Any]
    ) -> compile_scope.ScopedCode:
        self._owner.meet(_values(gm), inputs)
        program: Any = Program(compiler, gm, inputs)
        codes = [self._compile_inference(program, program.example_sizes)]
        self._inference_graphs[program.compile_id.frame_id] += 1
        self._owner.after_trace(program, gm)
        return program.hand_over(functools.partial(_run_inference, program, codes))

    def _compile_inference(self, program: Program, sizes: Sizes) -> InferenceCode:
        code = compile_inference(program, sizes, self._owner.before_compile())
        self._owner.after_compile(None, code.had_cudagraphs)
        return code

    def run_inference(
        self, program: Program, codes: list[InferenceCode], args: tuple[Any, ...]
    ) -> Any:
        sizes, now = program.sizes_of(args), self._owner.outlook()
        free_bytes = now.capacity_bytes - now.lasting_bytes
        code = next((x for x in codes if x.serves(sizes, free_bytes)), None)
        if code is None:
            codes.append(self._compile_inference(program, sizes))
            code = codes[-1 if program.serves(*sizes) else 0]
        return self._owner.running.run_inference(code.run, args, code.bytes_at(sizes))
