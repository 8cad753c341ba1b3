"""Compiles the stages of a graph that trains, for given plans or for those that it finds."""

from __future__ import annotations

import contextlib
import functools
import uuid
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch._functorch import config
from torch._functorch._activation_checkpointing import cache
from torch._functorch._activation_checkpointing.analysis.flops import forward_flops
from torch._functorch._activation_checkpointing.compat import assuming_sizes
from torch._functorch._activation_checkpointing.plan import PhaseBytes
from torch._functorch._activation_checkpointing.prepare import rewritten
from torch._functorch._activation_checkpointing.problem import decided_by
from torch._functorch._activation_checkpointing.search.frontier import callers_bytes
from torch._inductor import generated_memory
from torch._inductor.random_draws import compiling_part
from ..plan.frontiers import Key
from ..plan.graphs import Code, code_key, Padding, Stage
from ..plan.growth import Growth
from ..plan.guess import first_plan, Place
from ..plan.learn import with_excess
from ..plan.step_plan import GraphPlan
from ..trace.points import StageId
from .cuts import ops_of
from .identify import parameter_bytes
from .rerun import rerun_inputs
from .support import check_for_inductor
from .writes import reread_inputs


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx
    from torch._functorch._activation_checkpointing.plan import PlanSpec
    from torch._functorch._activation_checkpointing.problem import Problem
    from ..plan.frontiers import Frontiers
    from ..plan.graphs import Graph
    from ..plan.guess import Outlook
    from ..trace.points import Sizes
    from .program import Program


_SETTINGS = {
    # Backward is counted, and cached, before forward first runs.
    "force_non_lazy_backward_lowering": True,
    "donated_buffer": False,
    "activation_memory_peak_limit": None,
}
# The share of the limit for copies of inputs that the caller might overwrite.
_SPARE = 0.005
# How far a forward or backward may peak above its prediction, by whether the backend
# generates kernels.
_TOLERANCE = {False: 1.02, True: 1.06}


class Compilation:
    """It adds code to ``program``. Afterwards, ``graph`` has all that was found out."""

    def __init__(
        self, program: Program, graph: Graph, frontiers: Frontiers, now: Outlook
    ) -> None:
        self.graph, self.had_cudagraphs = graph, False
        self._program, self._frontiers, self._now = program, frontiers, now

    def compile(self, plan: GraphPlan) -> None:
        """All of ``plan`` that has no code yet."""
        with self._program.compiling():
            for number in self._program.parts:
                own = plan.stages.get(number)
                for spec in own.plans if own else (None,):
                    if code_key(number, spec) not in self._program.code:
                        self._compile_given(number, spec, plan.sizes)

    def compile_unplanned(self, sizes: Sizes) -> GraphPlan:
        """A guess if it is the graph's first compile, and otherwise its leanest plans."""
        is_first, plans = not self.graph.codes, {}
        with self._program.compiling():
            for number in self._program.parts:
                if is_first or number in self.graph.stages:
                    find = functools.partial(self._find, number, sizes, plans, is_first)
                    # The plan is known only after AOTAutograd has looked in its cache.
                    self._compile(number, Code(uuid.uuid4().hex, sizes, None), find)
                elif (number, None) not in self._program.code:
                    self._compile_given(number, None, sizes)
        plan = GraphPlan.of(sizes, plans)
        self.graph = replace(
            self.graph,
            first=plan if is_first else self.graph.first,
            lean=plan if plan.is_lean else None,
        )
        return plan

    def trace_again(self, plan: GraphPlan) -> None:
        """For the frontiers to search. Code from a cache came with no joint graph."""
        uncached = {
            "enable_autograd_cache": False,
            "enable_remote_autograd_cache": False,
        }
        with self._program.compiling(), config.patch(uncached):
            for number, stage in self.graph.stages.items():
                if not self._frontiers.can_search(stage):
                    self._compile_given(number, plan.stages[number].plan, plan.sizes)

    def _compile_given(self, number: int, spec: PlanSpec | None, sizes: Sizes) -> None:
        key = code_key(number, spec)
        token = cache.key_of(self.graph.key, key, self._now.limits.nbytes)
        code = self.graph.codes.get(key) or Code(token, sizes, cache.load(token))

        def given(problem: Problem) -> PlanSpec:
            if not self._frontiers.can_search(stage := self.graph.stages[number]):
                self.graph = self.graph.with_stage(stage, graph_key=problem.graph_key)
            if spec and spec.graph_key in (None, problem.graph_key):
                return spec
            # Other example sizes have led the backend to another joint graph.
            frontier = self._key(problem, code.sizes)
            found = spec and self._frontiers.within(frontier, spec.phase_bytes)
            return found or self._frontiers.lean(frontier, self.graph, stage)

        self._compile(number, code, given, spec, is_counted=code.sizes == sizes)

    def _compile(
        self,
        number: int,
        code: Code,
        choose: Callable[[Problem], PlanSpec],
        spec: PlanSpec | None = None,
        is_counted: bool = True,
    ) -> None:
        """``spec`` is what ``choose`` stands for. It is not asked if the code is cached."""
        graph, limit_bytes = self.graph, self._now.limits.nbytes
        backends = []

        def decide(problem: Problem) -> tuple[Problem, PlanSpec]:
            nonlocal code, spec
            problem = rewritten(
                problem, int(_SPARE * self._share(number) * limit_bytes)
            )
            problem = self._frontiers.add(problem, graph, code.sizes, limit_bytes)
            backends.append(problem.backend)
            try:
                chosen = choose(problem)
                spec = spec or chosen
                code = code._replace(rereads=reread_inputs(problem, chosen))
                cache.store(code.token, code.rereads)
                return problem, chosen
            finally:
                self._frontiers.release()

        def workspace_bytes(node: fx.Node) -> int:
            return backends[0].workspace_bytes(node) if backends else 0

        def learn(rise_bytes: int, is_backward: bool) -> None:
            if spec and is_counted:
                predicted = spec.phase_bytes
                backward = PhaseBytes(0, 0, predicted.saved_bytes + rise_bytes)
                found = backward if is_backward else PhaseBytes(rise_bytes, 0, 0)
                self.graph = with_excess(self.graph, number, predicted, found)

        def on_start(has_cudagraphs: bool) -> None:
            check_for_inductor(self._program.parts[number].module)
            self.had_cudagraphs |= has_cudagraphs

        observer = generated_memory.Observer(
            self._now.device, code.sizes, workspace_bytes, learn, on_start
        )
        seed_counts = dict(graph.seed_counts.get(number, {}))
        with (
            config.patch(_SETTINGS),
            config.patch(activation_memory_plan_token=code.token),
            torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing(),
            assuming_sizes(graph.at(code.sizes)),
            compiling_part(seed_counts) if graph.cuts else contextlib.nullcontext(),
            decided_by(decide),
            generated_memory.observed_by(observer),
        ):
            run = self._program.compile(number)
        key = code_key(number, spec)
        self._program.code[key] = run
        self.graph = replace(
            self.graph,
            codes={**graph.codes, key: code},
            seed_counts={**graph.seed_counts, number: seed_counts},
        )

    def _share(self, number: int) -> float:
        """The stage's, of all weights."""
        parts, kinds = self._program.parts, self._program.kinds
        sizes = {n: parameter_bytes(part.examples) for n, part in parts.items()}
        whole_bytes = self.graph.layers * sum(map(sizes.__getitem__, kinds))
        return sizes[number] / whole_bytes if sizes[number] else 1

    def _key(self, problem: Problem, sizes: Sizes) -> Key:
        return Key(problem.graph_key, tuple(self.graph.at(sizes).items()), True)

    def _find(
        self,
        number: int,
        sizes: Sizes,
        plans: dict[int, PlanSpec],
        may_guess: bool,
        problem: Problem,
    ) -> PlanSpec:
        """It is added to ``plans``, which has those of the stages before it."""
        if number not in self.graph.stages:
            self.graph = self.graph.with_stage(self._new_stage(number, problem))
        graph, frontiers, key = self.graph, self._frontiers, self._key(problem, sizes)
        stage, plan = graph.stages[number], None
        if may_guess:
            parts, kinds = self._program.parts, self._program.kinds
            counts = [len(ops_of(parts[kind].module)) for kind in kinds]
            done = sum(n for n, kind in zip(counts, kinds) if kind <= number)
            plan = first_plan(
                graph,
                stage,
                Place(plans, done / sum(counts)),
                self._now,
                frontiers.get(key).default,
                functools.partial(frontiers.within, key),
            )
        plans[number] = plan or frontiers.lean(key, graph, stage)
        return plans[number]

    def _new_stage(self, number: int, problem: Problem) -> Stage:
        buffers = problem.default_buffers
        outputs = sum(b.nbytes for b in buffers.buffers if b.held_from_forward)
        return Stage(
            StageId(self.graph.key, number),
            problem.graph_key,
            forward_flops(problem.node_info),
            problem.phase_seconds(),
            outputs + callers_bytes(buffers).backward_bytes,
            rerun_inputs(problem),
            Padding(_TOLERANCE[problem.backend.generates_kernels]),
            Growth.of(problem.joint_graph, self.graph.symbols),
            self._program.kinds.count(number),
        )
