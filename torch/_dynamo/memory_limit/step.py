"""Follows the calls of graphs in one step, at a cost that every step can bear."""

from __future__ import annotations

import weakref
from collections import Counter
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch._functorch._aot_autograd.node_hooks import collecting_nodes
from .graphs import volume, within
from .offload import Offloader
from .offload_plan import Offload
from .rerun import run_dropping_saved
from .tracker import Call, has_saved_tensors_hooks, in_backward


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from .graphs import Graph, Sizes, Version
    from .link import Link
    from .trace import StageId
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
    # Whether it may keep what it saves, or else must run forward again in backward.
    keeps_saved: bool
    # Whether any call of the step may send tensors to the host.
    may_offload: bool


class Step:
    def __init__(
        self, tracker: Tracker | None, warm: set[tuple[str, int]], link: Link | None
    ) -> None:
        self.tracker = tracker
        self.offload_over(link)
        self.calls: Counter[str] = Counter()
        self.situations: set[Situation] = set()
        # checkpoint() replays a call, and both must take the same code.
        self.under_hooks: dict[tuple[str, Sizes], Version] = {}
        self.is_lean = self.is_as_planned = True
        self.compiled_flops = 0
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

    def run_graph(
        self, call: GraphCall, run: Callable[..., Any], args: Sequence[Any]
    ) -> Any:
        graph, version, sizes, *_ = call
        self.calls[graph.key] += 1
        self.is_lean &= version.is_lean
        if self.tracker:
            self.situations.add(self.situation(graph))
        if has_saved_tensors_hooks():
            self.under_hooks[graph.key, sizes] = version
        outer, self._call = self._call, call
        try:
            return run(*args)
        finally:
            self._call = outer

    def run_stage(
        self, number: int, run: Callable[..., Any], args: Sequence[Any]
    ) -> Any:
        graph, version, sizes, keeps_saved, may_offload = self._call
        if (stage := graph.stages.get(number)) is None:
            return run(*args)
        plan, tracker = version.plans[number], self.tracker

        reruns = not (keeps_saved or plan.is_lowest)
        may_offload &= not has_saved_tensors_hooks()
        offloader = self._offloader if may_offload else None

        def forward() -> tuple[Any, Any]:
            stand_ins = offloader.stand_ins(stage, args) if offloader and reruns else {}
            with collecting_nodes() as nodes:
                if reruns:
                    after = tracker.after_rerun if tracker else lambda: None
                    outputs = run_dropping_saved(
                        run, args, stage.rerun, after, stand_ins
                    )
                else:
                    outputs = run(*args)
            node = nodes[0] if nodes else None
            if offloader and node is not None:
                slots = [held.slot for held in stand_ins.values()]
                if not reruns:
                    slots = offloader.hold_saved(stage, node, args, outputs)
                offload = graph.offloads.get(number, Offload()) if keeps_saved else None
                offloader.after_forward(stage.id, node, slots, offload)
            return outputs, node

        if tracker is None:
            outputs, node = forward()
        else:
            predicted = plan.phase_bytes if within(sizes, version.sizes) else None
            is_warm = (version.token, number) in self._warm
            call = Call(stage.id, volume(sizes), predicted, is_warm, plan.is_lowest)
            self.compiled_flops += 0 if call.is_replay else stage.forward_flops
            outputs, node = tracker.run_forward(call, args, forward)
        if node is not None and not (has_saved_tensors_hooks() and in_backward()):
            self._await_backward(stage.id, node, (version.token, number))
        return outputs

    def _await_backward(self, stage: StageId, node: Any, code: tuple[str, int]) -> None:
        self._pending[stage] += 1
        release = weakref.finalize(node, self._pending.subtract, [stage])

        def after_backward(*_: Any) -> None:
            self._after_backward = True
            self._warm.add(code)
            if not torch._C._autograd._get_current_graph_task_keep_graph():
                release()

        node.register_hook(after_backward)
