"""Follows the calls of graphs in one step, at a cost that every step can bear."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch._functorch._aot_autograd.node_hooks import collecting_nodes
from torch._inductor.random_draws import SharedSeeds
from torch.utils._pytree import tree_leaves
from .eager import EagerCall
from .eager_graphs import Measured
from .graphs import volume, within
from .offload import Offloader
from .offload_plan import Offload
from .rerun import Rerun
from .trace import StageId
from .tracker import Call, has_saved_tensors_hooks, in_backward
from .writes import Watch


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from torch._functorch._activation_checkpointing.plan import PhaseBytes
    from .eager import EagerLayer
    from .graphs import Graph, Sizes, Version
    from .link import Link
    from .tracker import Tracker


class Situation(NamedTuple):
    """What a graph is called beside."""

    graph: str
    # The stages whose backward is to come, with their numbers of calls.
    pending: frozenset[tuple[StageId, int]]
    # Whether gradients of this step may be alive.
    after_backward: bool

    def is_within(self, other: Situation) -> bool:
        most = dict(other.pending)
        return (
            self.graph == other.graph
            and self.after_backward <= other.after_backward
            and all(calls <= most.get(stage, 0) for stage, calls in self.pending)
        )


class GraphCall(NamedTuple):
    graph: Graph
    version: Version
    sizes: Sizes
    # Whether its plans were chosen for a step that has it.
    is_planned: bool
    # Whether it is sure to have room for what it saves.
    has_room: bool
    # Whether any call of the step may send tensors to the host.
    may_offload: bool


class StageCode(NamedTuple):
    number: int
    run: Callable[..., Any]
    input_names: Sequence[str]
    # Compiles the stage's leanest plan for these arguments, if it can.
    leanest: Callable[[list[Any]], Callable[..., Any] | None]


def _drawing(
    seeds: SharedSeeds, number: int, run: Callable[..., Any], *args: Any
) -> Any:
    with seeds.for_part(number):
        return run(*args)


def _matmul_dtype(tensor: torch.Tensor) -> torch.dtype:
    kind = tensor.device.type
    is_cast = torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else tensor.dtype


class Step:
    def __init__(
        self, tracker: Tracker | None, warm: set[tuple[str, int]], link: Link | None
    ) -> None:
        self.tracker = tracker
        self.offload_over(link)
        self.calls: Counter[str] = Counter()
        self.most_pending: Counter[str] = Counter()
        self.eager_calls: dict[StageId, Measured] = {}
        self.situations: set[Situation] = set()
        # checkpoint() replays a call, and both must take the same code.
        self.under_hooks: dict[tuple[str, Sizes], Version] = {}
        self.is_lean = self.is_as_planned = True
        self.compiled_flops = 0
        # The most of any call of a graph whose largest sizes were foreseen.
        self.foreseen_volume = 1
        # If it is not tracked: what calls have saved that no plan foresaw, and the most
        # that a graph without gradients was predicted to take.
        self.unplanned_bytes = self.inference_bytes = 0
        # The (token, number) of each stage whose kernels have run.
        self._warm = warm
        self._pending: Counter[StageId] = Counter()
        self._after_backward = False
        self._call: Any = None

    def offload_over(self, link: Link | None) -> None:
        self._offloader = Offloader(link, self.tracker) if link else None

    def situation(self, graph: Graph) -> Situation:
        return Situation(
            graph.key, frozenset((+self._pending).items()), self._after_backward
        )

    def pending_calls(self, graph: Graph) -> int:
        return self._pending[StageId(graph.key, 0)]

    def run_eagerly(
        self, call: GraphCall, layer: EagerLayer, args: Any, kwargs: Any
    ) -> Any:
        graph, version, sizes, is_planned, *_ = call
        stage, tracker = graph.stages[0].id, self.tracker
        tracker = tracker if tracker and tracker.is_in_eager_code else None
        self._count(graph, version, sizes)
        may_drop = not (is_planned and version.is_default)
        tracked = Call(stage, volume(sizes), None, True, may_drop=may_drop)

        def begin_backward(*_: Any) -> None:
            if release.alive:
                self._after_backward |= in_backward()
                release()

        own = EagerCall(layer, begin_backward)
        first_flops = tracker.eager_flops if tracker else 0
        if tracker or may_drop:
            outputs = own.forward(args, kwargs, may_drop)
        else:
            outputs = layer.forward(*args, **kwargs)
        inputs, results = tree_leaves((args, kwargs)), tree_leaves(outputs)
        if tracker:
            tracker.hold(tracked, own.saved_tensors(), [*inputs, *results])
            flops, tracker.eager_flops = tracker.eager_flops - first_flops, first_flops
            self.compiled_flops += flops
            dtype = _matmul_dtype(next(filter(torch.is_tensor, inputs)))
            found = Measured(volume(sizes), tracked.saved_bytes, flops, dtype)
            known = self.eager_calls.get(stage, found)
            self.eager_calls[stage] = max(found, known, key=lambda x: x[:2])
        if may_drop and version.is_default and tracker and tracker.room:
            tracker.room.lend(own)
        elif may_drop:
            own.drop_saved()
        if tracker:
            tracker.resume()
        self._add_pending(stage)
        # The call's nodes keep the hook alive, so this also ends when they are freed.
        release = weakref.finalize(begin_backward, self._release, tracked)
        for result in results:
            if torch.is_tensor(result) and result.grad_fn:
                result.grad_fn.register_prehook(begin_backward)
        return outputs

    def _release(self, call: Call) -> None:
        self._pending.subtract([call.stage])
        if self.tracker:
            self.tracker.release(call)

    def _count(self, graph: Graph, version: Version, sizes: Sizes) -> None:
        self.calls[graph.key] += 1
        if graph.is_foreseen:
            self.foreseen_volume = max(self.foreseen_volume, volume(sizes))
        self.is_lean &= version.is_lean
        if self.tracker:
            self.situations.add(self.situation(graph))

    def _add_pending(self, stage: StageId) -> None:
        self._pending[stage] += 1
        self.most_pending[stage.graph] = max(
            self.most_pending[stage.graph], self._pending[stage]
        )

    def run_graph(
        self, call: GraphCall, run: Callable[..., Any], args: Sequence[Any]
    ) -> Any:
        graph, version, sizes, *_ = call
        self._count(graph, version, sizes)
        if has_saved_tensors_hooks():
            self.under_hooks[graph.key, sizes] = version
        outer, self._call = self._call, (call, SharedSeeds(graph.seed_counts))
        try:
            return run(*args)
        finally:
            self._call = outer

    def run_stage(self, code: StageCode, args: Sequence[Any]) -> Any:
        (graph, version, sizes, is_planned, has_room, may_offload), seeds = self._call
        number, tracker = code.number, self.tracker
        drawing = functools.partial(_drawing, seeds, number)
        if (stage := graph.stages.get(number)) is None:
            return drawing(code.run, *args)
        plan, is_hooked = version.plans[number], has_saved_tensors_hooks()

        may_rerun = not has_room and stage.can_rerun(version, is_hooked)
        room = tracker.room if tracker else None
        may_drop = bool(may_rerun and room and room.is_left and version.is_default)
        offloader = self._offloader if may_offload and not is_hooked else None

        def code_for(given: list[Any]) -> Callable[..., Any]:
            is_short = self._is_too_short_for(stage.needs(version, sizes))
            run = (code.leanest(given) if is_short else None) or code.run
            return functools.partial(drawing, run)

        def forward() -> tuple[Any, Any]:
            rerun = watch = None
            stand_ins = {}
            if may_rerun and stage.rerun:
                stand_ins = offloader.stand_ins(stage, args) if offloader else {}
                after = tracker.after_rerun if tracker else lambda: None
                names = code.input_names
                rerun = Rerun(code_for, args, stage.rerun, names, stand_ins, after)
            elif not (is_hooked or plan.is_default):
                positions = stage.rereads.get(version.token, range(len(args)))
                watch = Watch(args, positions, code.input_names)
            with collecting_nodes() as nodes:
                outputs = drawing(code.run, *args)
            if not nodes:
                return outputs, None
            node = nodes[0]
            if watch:
                node.register_prehook(watch.check)
            if rerun:
                rerun.attach(node)
                if room and may_drop:
                    room.lend(rerun)
                else:
                    rerun.drop_saved()
            if offloader:
                slots = [held.slot for held in stand_ins.values()]
                if not rerun:
                    slots = offloader.hold_saved(stage, node, args, outputs)
                offload = graph.offloads.get(number, Offload()) if is_planned else None
                offloader.after_forward(stage.id, node, slots, offload)
            return outputs, node

        if tracker is None:
            outputs, node = forward()
        else:
            call = Call(
                stage.id,
                volume(sizes),
                plan.phase_bytes if within(sizes, version.sizes) else None,
                (version.token, number) in self._warm,
                plan.is_lowest,
                stage.needs(version, sizes),
                may_drop,
            )
            self.compiled_flops += 0 if call.is_replay else stage.forward_flops
            outputs, node = tracker.run_forward(call, args, forward)
        if node is not None and not (has_saved_tensors_hooks() and in_backward()):
            self._await_backward(stage.id, node, (version.token, number))
        return outputs

    def _is_too_short_for(self, needs: PhaseBytes) -> bool:
        """Eager code may have made something since forward, and hold it still."""
        if not (self.tracker and self.tracker.room and self.tracker.is_open):
            return False
        total_bytes = self.tracker.storages.live_bytes + needs.peak_bytes
        return total_bytes > self.tracker.room.limit_bytes

    def _await_backward(self, stage: StageId, node: Any, code: tuple[str, int]) -> None:
        self._add_pending(stage)
        release = weakref.finalize(node, self._pending.subtract, [stage])

        def after_backward(*_: Any) -> None:
            self._after_backward = True
            self._warm.add(code)
            if not torch._C._autograd._get_current_graph_task_keep_graph():
                release()

        node.register_hook(after_backward)
