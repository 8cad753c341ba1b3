"""
A compiled graph whose plans a step's limit chooses.

It is first compiled with the leanest plans, and keeps that code: whatever was not
planned for, such as a larger batch, runs on it. The chosen plans are compiled at the
next call that they serve, under that call's autocast and grad mode.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import math
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch._functorch import config
from torch._functorch._activation_checkpointing.compat import assuming_sizes, size_hint
from torch._functorch._activation_checkpointing.graph.inputs import Inputs
from torch._functorch._activation_checkpointing.graph.values import storage_bytes
from torch._functorch._activation_checkpointing.peak.frontier import Frontier, Heights
from torch._functorch._activation_checkpointing.plan import (
    decided_by,
    register_plan_observer,
)
from torch._guards import TracingContext
from torch._inductor import lowered_memory
from torch.utils._memory_limit import allocator
from torch.utils._memory_limit.backend import Source
from torch.utils._memory_limit.report import saved_by_module


if TYPE_CHECKING:
    from collections import Counter
    from collections.abc import Callable, Iterator, Mapping

    from torch import fx
    from torch._functorch._activation_checkpointing.peak.frontier import Choice
    from torch._functorch._activation_checkpointing.plan import Plan, Problem
    from torch._functorch._activation_checkpointing.summary import PlanSummary
    from torch.utils._memory_limit.hooks import Compiler
    from torch.utils._memory_limit.loop import Loop


log = logging.getLogger(__name__)

# The values of a graph's dynamic sizes.
Sizes = tuple[int, ...]

# How often a graph is compiled beyond the first time, if it is static or dynamic.
_MAX_COMPILES = 2, 3
# The share of the limit that is not worth a tile, likewise. Dynamic sizes can grow.
_NEGLIGIBLE = 0.01, 0.0025
# The share of the limit for copies of inputs that the caller might overwrite.
_SPARE = 0.005
# Each new bound on the sizes waits for this many times as many larger calls.
_PATIENCE = 4
# How far a forward or backward may peak above its prediction, by whether the backend
# generates kernels.
_TOLERANCE = {False: 1.02, True: 1.06}


def _within(sizes: Sizes, bound: Sizes) -> bool:
    return all(size <= most for size, most in zip(sizes, bound))


def _parameter_bytes(inputs: list[Any]) -> int:
    parameters = (x for x in inputs if isinstance(x, torch.nn.Parameter))
    return sum(size_hint(x.numel()) * x.element_size() for x in parameters)


class Decision(NamedTuple):
    # What the frontier was asked for; None for its leanest plan.
    room: Heights | None
    choice: Choice


class Stage:
    """The part of a graph that is one autograd node."""

    def __init__(self, graph: Graph, index: int) -> None:
        self.graph, self.index = graph, index
        # None if the backend partitioned nothing here.
        self.problem: Problem | None = None
        # Whether another stage reads its outputs, and so is likely to keep them.
        self.feeds_a_stage = False
        # The most by which each height was measured above its padded prediction.
        self.excess = Heights(0, 0, 0)
        self.decision: Decision | None = None

    def frontier(self, problem: Problem | None = None) -> Frontier:
        """At the sizes that are assumed. ``problem`` is the stage's, traced again."""
        problem = problem or self.problem.afresh()  # type: ignore[union-attr]
        negligible = _NEGLIGIBLE[bool(self.graph.sizes)] * self.graph.loop.limit_bytes
        problem = dataclasses.replace(
            problem.probing(self.graph.loop.probe()),
            outputs_dropped=not self.feeds_a_stage,
            negligible_bytes=max(problem.negligible_bytes, int(negligible)),
        )
        return Frontier(problem, config.activation_memory_tiling)

    @property
    def _factors(self) -> tuple[float, float, float]:
        tolerance = _TOLERANCE[self.problem.backend.generates_kernels]  # type: ignore[union-attr]
        return tolerance, 1, tolerance

    def padded(self, predicted: Heights) -> Heights:
        """What to set aside for a plan."""
        triples = zip(predicted, self._factors, self.excess)
        return Heights(*(int(n * factor) + excess for n, factor, excess in triples))

    def unpadded(self, room: Heights) -> Heights:
        triples = zip(room, self._factors, self.excess)
        return Heights(*(int((n - excess) / factor) for n, factor, excess in triples))

    def learn(self, predicted: Heights, measured: Heights) -> None:
        triples = zip(self.excess, measured, self.padded(predicted))
        self.excess = Heights(*(old + max(n - room, 0) for old, n, room in triples))


@dataclasses.dataclass(eq=False)
class CompiledStage:
    stage: Stage
    # The sizes that it was planned for.
    sizes: Sizes
    run: Callable[..., Any] = dataclasses.field(init=False)
    heights: Heights | None = None
    summary: PlanSummary | None = None
    saved_by_module: Counter[str] | None = None
    is_default: bool = False
    measured_calls: int = 0

    def __call__(self, *args: Any) -> Any:
        meter = self.stage.graph.loop.meter
        # A stage is first called on fake tensors, to compile the next.
        if meter is None or TracingContext.try_get():
            return self.run(*args)
        return meter.run_forward(self, args)  # type: ignore[arg-type]

    def predicts(self, sizes: Sizes) -> bool:
        return _within(sizes, self.sizes)

    @contextlib.contextmanager
    def learning_from_code(self) -> Iterator[None]:
        """Learn what the code that Inductor makes meanwhile will allocate."""
        stage, loop = self.stage, self.stage.graph.loop
        probe = loop.probe()

        def workspace_bytes(node: fx.Node) -> int:
            if stage.problem is None:
                return 0
            return stage.problem.backend.using(probe=probe).workspace_bytes(node)

        def learn(rise_bytes: int, is_backward: bool) -> None:
            if self.heights and not is_backward:
                stage.learn(self.heights, Heights(rise_bytes, 0, 0))
            elif self.heights:
                backward_bytes = self.heights.saved_bytes + rise_bytes
                stage.learn(self.heights, Heights(0, 0, backward_bytes))

        with lowered_memory.observed_by(
            lowered_memory.Observer(loop.device, self.sizes, workspace_bytes, learn)
        ):
            yield


class _Code(NamedTuple):
    run: Callable[..., Any]
    stages: list[CompiledStage]


class Graph:
    def __init__(
        self, loop: Loop, compiler: Compiler, gm: fx.GraphModule, inputs: list[Any]
    ) -> None:
        self.loop, self._compiler = loop, compiler
        self.source = Source(gm, inputs, loop.limit_bytes)
        self._size_inputs = tuple(self.source.size_inputs.values())
        self.sizes: Sizes = tuple(size_hint(inputs[i]) for i in self._size_inputs)
        # The largest of each size: that has been seen, and that is planned for.
        self.largest = self.bound = self.sizes
        self._stages: list[Stage] = []
        # A graph with few of the parameters is taken to be one of as many layers.
        own_bytes = _parameter_bytes(inputs)
        self._layers = max(loop.weight_bytes // own_bytes, 1) if own_bytes else 1
        self._lean = self._compile(self.sizes, self._decide_lean, inputs)
        self.stages = [stage for stage in self._stages if stage.problem]
        self.calls = self.most_calls = 0
        self.under_checkpoint = False
        self.forget_plans()

    def forget_plans(self) -> None:
        self._planned: _Code | None = None
        self._is_planned = self._uses_lean = False
        # Whether the planned code needs more than it was given, and waits for new plans.
        self._is_withheld = False
        self._compiles = self._larger_calls = 0
        self._measured_calls = self._planned_calls = 0
        self._serves = functools.lru_cache(4096)(self._guards_hold)
        for stage in self.stages:
            stage.decision = None

    @property
    def compiled_stages(self) -> list[CompiledStage]:
        """Those that the sizes planned for run on."""
        return [s for s in (self._planned or self._lean).stages if s.heights]

    @property
    def may_compile(self) -> bool:
        return self._compiles < _MAX_COMPILES[bool(self.sizes)]

    @property
    def wants_plans(self) -> bool:
        patience = _PATIENCE ** max(self._compiles - 1, 0)
        outgrown = self.may_compile and self._larger_calls >= patience
        return outgrown or self._is_withheld or not self._is_planned

    def planning(self, bound: Sizes) -> Any:
        return assuming_sizes(dict(zip(self.source.size_inputs, bound)))

    def leanest(self, frontier: Frontier) -> Choice:
        return frontier.leanest(self._layers * (2 if len(self._stages) > 1 else 1))

    def adopt(self, bound: Sizes, decisions: Mapping[Stage, Decision]) -> bool:
        """Use these plans from the next call on. Return whether any is new."""
        changed = bound != self.bound or any(
            not stage.decision or stage.decision.choice[:2] != decision.choice[:2]
            for stage, decision in decisions.items()
        )
        if changed:
            self._planned, self._larger_calls = None, 0
            self._uses_lean = not self.may_compile or (
                all(decision.room is None for decision in decisions.values())
                and bound == self._lean.stages[0].sizes
            )
            for stage, decision in decisions.items():
                stage.decision = decision
        self.bound, self._is_planned = bound, True
        was_withheld, self._is_withheld = self._is_withheld, False
        return was_withheld or (changed and (self._compiles > 0 or not self._uses_lean))

    def end_step(self, measured: bool) -> None:
        self.most_calls = max(self.most_calls, self.calls)
        if measured:
            self._measured_calls = max(self._measured_calls, self.calls)
        self.calls = 0

    def admit_measured_calls(self) -> None:
        """The plans are known to have room for as many calls as any measured step had."""
        self._planned_calls = self._measured_calls

    def __call__(self, *args: Any) -> Any:
        self.sizes = sizes = tuple([args[index] for index in self._size_inputs])
        self.calls += self.loop.in_step
        # checkpoint() replays a call, and both must take the same code.
        is_extra = self.calls > self._planned_calls
        if is_extra:
            self.loop.surprised |= self.calls > self.most_calls
            is_extra = not torch._C._autograd._top_saved_tensors_default_hooks(False)
        if not _within(sizes, self.bound):
            self.largest = tuple(map(max, self.largest, sizes))
            self._larger_calls += 1
            self.loop.surprised |= self._is_planned and self.wants_plans
        elif self._is_planned and not (self._uses_lean or is_extra):
            if self._planned is None:
                self._compile_planned()
            if self._planned and not self._is_withheld and self._serves(sizes):
                self.loop.ran_planned = True
                return self._planned.run(*args)
        return self._lean.run(*args)

    def volume(self, sizes: Sizes) -> int:
        return math.prod(max(size, 1) for size in sizes)

    def _guards_hold(self, sizes: Sizes) -> bool:
        return self.source.late_guards_hold(dict(zip(self.source.size_inputs, sizes)))

    def _decide_lean(self, stage: Stage, problem: Problem) -> Choice:
        stage.problem = problem.copy()
        # Stages run in a row, so what each saves adds up.
        return self.leanest(stage.frontier(problem))

    def _decide_planned(self, stage: Stage, problem: Problem) -> Choice:
        frontier, room = stage.frontier(problem), stage.decision.room  # type: ignore[union-attr]
        return (room and frontier.within(room)) or self.leanest(frontier)

    def _protect_inputs(self, problem: Problem, examples: list[Any]) -> None:
        """Each stage's part of what can be spared is its part of the weights."""
        weight_bytes = max(self.loop.weight_bytes, 1)
        part = min((_parameter_bytes(examples) or weight_bytes) / weight_bytes, 1)
        spare_bytes = int(_SPARE * part * self.loop.limit_bytes)
        # A graph may be called many times, so a copy must leave it something to gain.
        most_bytes = problem.saved_bytes(problem.default_saved) // 2
        inputs = Inputs(problem.node_info, problem.default_saved)
        inputs.protect_small(spare_bytes, lambda x: storage_bytes(x) <= most_bytes)

    def _compile_planned(self) -> None:
        self._compiles += 1
        excess = [stage.excess for stage in self.stages]
        try:
            with self.source.reopened():
                self._planned = self._compile(self.bound, self._decide_planned)
        except Exception:
            log.warning(
                "MemoryLimit could not compile %s again, so it stays on its leanest plan.",
                self.source.name,
                exc_info=True,
            )
            self._uses_lean = True
        self._serves.cache_clear()
        if excess != [stage.excess for stage in self.stages]:
            self._is_withheld = not self.loop.has_room_for(self)  # type: ignore[arg-type]
            self.loop.surprised |= self._is_withheld

    def _compile(
        self,
        sizes: Sizes,
        decide: Callable[[Stage, Problem], Choice],
        inputs: list[Any] | None = None,
    ) -> _Code:
        stages: list[CompiledStage] = []

        def compile_stage(gm: fx.GraphModule, examples: list[Any]) -> CompiledStage:
            if len(stages) == len(self._stages):
                self._stages.append(Stage(self, len(stages)))
            compiled = CompiledStage(self._stages[len(stages)], sizes)
            stages.append(compiled)

            def decider(problem: Problem) -> Plan:
                self._protect_inputs(problem, examples)
                choice = decide(compiled.stage, dataclasses.replace(problem))
                compiled.heights = choice.heights
                compiled.is_default = not choice.plan.keeps_order
                compiled.saved_by_module = saved_by_module(problem, choice.plan)
                return choice.plan

            def observe(plan: Plan) -> None:
                compiled.summary = plan.summary

            with (
                decided_by(decider),
                register_plan_observer(observe),
                compiled.learning_from_code(),
            ):
                compiled.run = self._compiler(gm, examples)
            return compiled

        with self.planning(sizes):
            code = _Code(self.source.compile(compile_stage, inputs), stages)
        allocator.release_cache(self.loop.device)
        return code
