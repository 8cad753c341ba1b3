"""The log of a step's calls, which every step keeps."""

from __future__ import annotations

import dataclasses
import weakref
from collections import Counter
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch._functorch._activation_checkpointing.plan import PhaseBytes


if TYPE_CHECKING:
    from .points import Sizes, StageId
    from .storages import Entry


def has_saved_tensors_hooks() -> bool:
    return bool(torch._C._autograd._top_saved_tensors_default_hooks(True))


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def keeps_graph() -> bool:
    """Whether the running backward has ``retain_graph``."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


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
    situation: Situation
    sizes: Sizes
    # Whether it took plans that were chosen for a step which has it, or the leanest.
    is_planned: bool
    is_lean: bool


@dataclasses.dataclass(eq=False)
class Call:
    """One forward of a stage."""

    stage: StageId
    # The product of its graph's dynamic sizes.
    volume: int
    # What its plan predicts, if that holds for these sizes.
    predicted: PhaseBytes | None
    # Whether its kernels have run before. A first run may tune them.
    is_warm: bool
    is_lean: bool = False
    # The most that it is expected to take, and whether it can give up what it has saved.
    needs: PhaseBytes = PhaseBytes(0, 0, 0)
    may_drop: bool = False
    # Whether hooks take what it saves, and whether checkpoint() runs it to restore that.
    is_hooked: bool = dataclasses.field(init=False)
    is_replay: bool = dataclasses.field(init=False)

    # Only a tracked step fills in the rest.
    outputs: list[tuple[Entry, int]] = dataclasses.field(default_factory=list)
    saved: list[Entry] = dataclasses.field(default_factory=list)
    saved_bytes: int = 0
    # By position, those that the step has made.
    inputs: dict[int, tuple[Entry, int]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.is_hooked = has_saved_tensors_hooks()
        self.is_replay = self.is_hooked and in_backward()


class CallLog:
    def __init__(self) -> None:
        self.graph_calls: list[GraphCall] = []
        # The calls whose backward has yet to end, the oldest first.
        self.pending: dict[Call, None] = {}
        # By stage, how many of them there are and have been. A replay is not counted.
        self.waiting: Counter[StageId] = Counter()
        self.most_waiting: Counter[StageId] = Counter()
        self.after_backward = False

    @property
    def is_as_planned(self) -> bool:
        return all(call.is_planned for call in self.graph_calls)

    @property
    def is_lean(self) -> bool:
        return all(call.is_lean for call in self.graph_calls)

    def situation(self, graph: str) -> Situation:
        return Situation(graph, frozenset((+self.waiting).items()), self.after_backward)

    def add(self, call: Call) -> None:
        self.pending[call] = None
        self.waiting[call.stage] += not call.is_replay
        self.most_waiting[call.stage] = max(
            self.most_waiting[call.stage], self.waiting[call.stage]
        )

    def remove(self, call: Call) -> None:
        if call in self.pending:
            del self.pending[call]
            self.waiting[call.stage] -= not call.is_replay

    def add_until_backward(self, call: Call, node: Any) -> None:
        """``node`` is the call's. If it is freed, no backward is to come."""
        self.add(call)
        remove = weakref.finalize(node, self.remove, call)

        def after_backward(*_: Any) -> None:
            self.after_backward = True
            if not keeps_graph():
                remove()

        node.register_hook(after_backward)
