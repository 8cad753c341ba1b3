"""Runs the calls of one step as they were planned, at a cost that every step can bear."""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch._functorch._aot_autograd.node_hooks import collecting_nodes
from torch._inductor.random_draws import SharedSeeds
from torch.utils._pytree import tree_leaves
from .compile.eager import EagerCall
from .compile.rerun import Rerun
from .compile.writes import Watch
from .host.offload import Offloader
from .plan.eager import Measured
from .plan.graphs import code_key
from .trace.calls import Call, GraphCall, has_saved_tensors_hooks, in_backward
from .trace.points import volume, within


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence

    from torch._functorch._activation_checkpointing.plan import PhaseBytes, PlanSpec
    from .compile.eager import EagerLayer
    from .compile.program import Program
    from .host.keeper import Keeper
    from .host.link import Link
    from .plan.graphs import Graph
    from .plan.step_plan import GraphPlan
    from .trace.calls import CallLog
    from .trace.points import Sizes, StageId
    from .trace.tracker import Tracker


class Order(NamedTuple):
    """How one call of a graph is to run."""

    graph: Graph
    plan: GraphPlan
    sizes: Sizes
    # Whether its plans were chosen for a step that has it.
    is_planned: bool
    # Whether it is sure to have room for what it saves.
    has_room: bool
    # Whether any call of the step may send tensors to the host.
    may_offload: bool = False
    # Gives the graph's leanest plans, if there can be code for them.
    leanest: Callable[[], GraphPlan | None] = lambda: None


def _drawing(
    seeds: SharedSeeds, position: int, run: Callable[..., Any], *args: Any
) -> Any:
    with seeds.for_part(position):
        return run(*args)


def _matmul_dtype(tensor: torch.Tensor) -> torch.dtype:
    kind = tensor.device.type
    is_cast = torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else tensor.dtype


class Step:
    def __init__(
        self,
        log: CallLog,
        tracker: Tracker | None,
        link: Link | None,
        keeper: Keeper | None,
    ) -> None:
        self.log, self.tracker = log, tracker
        self.offload_over(link, keeper)
        self.eager_calls: dict[str, Measured] = {}
        # checkpoint() replays a call, and both must take the same code.
        self.under_hooks: dict[tuple[str, Sizes], GraphPlan] = {}
        self.compiled_flops = 0
        # If it is not tracked: what calls have saved that no plan foresaw, and the most
        # that a graph without gradients was predicted to take.
        self.unplanned_bytes = self.inference_bytes = 0

    def offload_over(self, link: Link | None, keeper: Keeper | None) -> None:
        self._offloader = Offloader(link, self.log, self.tracker) if link else None
        self._keeper = keeper

    def _with_weights(
        self, stage: StageId | None, values: Iterable[Any], nbytes: int = 0
    ) -> contextlib.AbstractContextManager[tuple[int, ...]]:
        keeper = self._keeper
        return (
            keeper.forward(stage, values, nbytes)
            if keeper
            else contextlib.nullcontext(())
        )

    def _note(self, order: Order) -> None:
        situation = self.log.situation(order.graph.key)
        call = GraphCall(situation, order.sizes, order.is_planned, order.plan.is_lean)
        self.log.graph_calls.append(call)

    def run_inference(
        self, run: Callable[..., Any], args: Sequence[Any], predicted_bytes: int
    ) -> Any:
        with self._with_weights(None, args, predicted_bytes):
            if self.tracker:
                return self.tracker.run_inference(run, args, predicted_bytes)
            self.inference_bytes = max(self.inference_bytes, predicted_bytes)
            return run(*args)

    def run_eagerly(
        self, order: Order, layer: EagerLayer, args: Any, kwargs: Any
    ) -> Any:
        graph, stage, tracker = order.graph, order.graph.stages[0].id, self.tracker
        tracker = tracker if tracker and tracker.is_in_eager_code else None
        self._note(order)
        keeps = order.plan.stages[0].after(self.log.waiting[stage]).is_default
        may_drop = not (order.is_planned and keeps)
        call = Call(stage, volume(order.sizes), None, True, may_drop=may_drop)

        def begin_backward(*_: Any) -> None:
            if release.alive:
                self.log.after_backward |= in_backward()
                release()
                if self._keeper:
                    self._keeper.before_backward(weights)

        own = EagerCall(layer, begin_backward)
        first_flops = tracker.eager_flops if tracker else 0
        with self._with_weights(stage, layer.module.parameters()) as weights:
            if tracker or may_drop:
                outputs = own.forward(args, kwargs, may_drop)
            else:
                outputs = layer.forward(*args, **kwargs)
        inputs, results = tree_leaves((args, kwargs)), tree_leaves(outputs)
        if tracker:
            tracker.hold(call, own.saved_tensors(), [*inputs, *results])
            flops, tracker.eager_flops = tracker.eager_flops - first_flops, first_flops
            self.compiled_flops += flops
            dtype = _matmul_dtype(next(filter(torch.is_tensor, inputs)))
            found = Measured(call.volume, call.saved_bytes, flops, dtype)
            if found.exceeds(self.eager_calls.setdefault(graph.key, found)):
                self.eager_calls[graph.key] = found
        if may_drop and keeps and tracker and tracker.room:
            tracker.room.lend(own)
        elif may_drop:
            own.drop_saved()
        self.log.add(call)
        if tracker:
            tracker.resume()
        # The call's nodes keep the hook alive, so this also ends when they are freed.
        release = weakref.finalize(begin_backward, self._release, call)
        for result in results:
            if torch.is_tensor(result) and result.grad_fn:
                result.grad_fn.register_prehook(begin_backward)
        return outputs

    def _release(self, call: Call) -> None:
        self.log.remove(call)
        if self.tracker:
            self.tracker.release(call)

    def run_graph(self, order: Order, program: Program, args: Sequence[Any]) -> Any:
        self._note(order)
        if has_saved_tensors_hooks():
            self.under_hooks[order.graph.key, order.sizes] = order.plan
        counts = map(order.graph.seed_counts.__getitem__, program.kinds)
        seeds = SharedSeeds(dict(enumerate(counts)))
        return program.run(
            functools.partial(self._run_stage, order, program, seeds), args
        )

    def _run_stage(
        self,
        order: Order,
        program: Program,
        seeds: SharedSeeds,
        position: int,
        args: Sequence[Any],
    ) -> Any:
        graph, tracker, number = order.graph, self.tracker, program.kinds[position]

        def code_of(plan: PlanSpec | None) -> Callable[..., Any]:
            run = program.code[code_key(number, plan)]
            return functools.partial(_drawing, seeds, position, run)

        if number not in graph.stages:
            with self._with_weights(None, args):
                return code_of(None)(*args)
        stage = graph.stages[number]
        own, is_hooked = order.plan.stages[number], has_saved_tensors_hooks()
        plan = own.after(0 if is_hooked else self.log.waiting[stage.id])
        key, names = code_key(number, plan), program.input_names[position]
        may_rerun = not order.has_room and stage.can_rerun(plan, is_hooked)
        room = tracker.room if tracker else None
        offloader = self._offloader if order.may_offload and not is_hooked else None
        call = Call(
            stage.id,
            volume(order.sizes),
            plan.phase_bytes if within(order.sizes, order.plan.sizes) else None,
            key in program.warm,
            plan.is_lowest,
            stage.needs(plan, stage.scale(order.plan.sizes, order.sizes)),
            bool(may_rerun and room and room.is_left and plan.is_default),
        )

        def code_for_rerun() -> Callable[..., Any]:
            lean = order.leanest() if self._is_too_short_for(call.needs) else None
            return code_of(lean.stages[number].plan if lean else plan)

        def forward() -> tuple[Any, Any]:
            rerun = watch = None
            stand_ins = {}
            if may_rerun and stage.rerun:
                stand_ins = offloader.stand_ins(stage, args) if offloader else {}
                after = tracker.after_rerun if tracker else lambda: None
                rerun = Rerun(
                    code_for_rerun, args, stage.rerun, names, stand_ins, after
                )
            elif not (is_hooked or plan.is_default):
                rereads = graph.codes[key].rereads
                watch = Watch(
                    args, range(len(args)) if rereads is None else rereads, names
                )
            with collecting_nodes() as nodes:
                outputs = code_of(plan)(*args)
            if not nodes:
                return outputs, None
            node = nodes[0]
            if self._keeper:
                self._keeper.follow(node, weights)
            if watch:
                node.register_prehook(watch.check)
            if rerun:
                rerun.attach(node)
                if room and call.may_drop:
                    room.lend(rerun)
                else:
                    rerun.drop_saved()
            if offloader:
                slots = [held.slot for held in stand_ins.values()]
                if not rerun:
                    slots = offloader.hold_saved(stage, node, args, outputs)
                offload = own.offload if order.is_planned else None
                offloader.after_forward(call, node, slots, offload)
            if not call.is_replay:
                self.log.add_until_backward(call, node)
                if not call.is_warm:
                    node.register_hook(lambda *_: program.warm.add(key))
            return outputs, node

        with self._with_weights(stage.id, args, call.needs.forward_bytes) as weights:
            if tracker is None:
                return forward()[0]
            self.compiled_flops += 0 if call.is_replay else stage.forward_flops
            return tracker.run_forward(call, args, forward)[0]

    def _is_too_short_for(self, needs: PhaseBytes) -> bool:
        """Eager code may have made something since forward, and hold it still."""
        if not (self.tracker and self.tracker.room and self.tracker.is_open):
            return False
        total_bytes = self.tracker.storages.live_bytes + needs.peak_bytes
        return total_bytes > self.tracker.room.limit_bytes
