"""
Measures one training step, and gives its ``Trace``.

The step is a row of intervals: a stage's forward, a stage's backward, or eager code
between them. Each is a ``Point``, which says which plans its memory depends on, with the
bytes that depend on none. A dispatch mode shows each tensor as it is made, so a user's
profiler can run beside it.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch._functorch._activation_checkpointing.plan import PhaseBytes
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._python_dispatch import (
    is_traceable_wrapper_subclass_type as is_wrapper,
    TorchDispatchMode,
)
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry
from .calls import in_backward
from .causes import made_here, WholeTensor
from .inputs import InputUses
from .points import BaseBytes, Point, Trace
from .storages import is_plain, LASTING, Snapshot, storages_of, Use


if TYPE_CHECKING:
    from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

    from .allocator import Ceiling
    from .calls import Call, CallLog
    from .points import StageId
    from .room import Room
    from .storages import Entry, LiveStorages


aten = torch.ops.aten

# An allocator's total may differ from that of the storages by so much for no other reason.
_ROUNDING = 2**20
_HEAVY_OPS = (
    aten.addmm.default,
    aten.bmm.default,
    aten.convolution.default,
    aten.mm.default,
)


class _Interval(NamedTuple):
    pending: tuple[Call, ...]
    running: Call | None
    in_backward: bool
    base: BaseBytes


@functools.cache
def _only_makes_results(op: torch._ops.OpOverload) -> bool:
    return op.namespace == "aten" and not (op.is_view or op._schema.is_mutable)


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or Dynamo would leave everything to eager mode.

    def __init__(self, tracker: Tracker) -> None:
        super().__init__()
        self._tracker = tracker

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        is_op = isinstance(func, torch._ops.OpOverload)
        if is_op and any(map(is_wrapper, types)):
            return NotImplemented  # Its ops on the inner tensors come here in turn.
        operands, ceiling = (*args, *kwargs.values()), self._tracker.ceiling
        workspace_bytes = self._tracker.before_op(func, args, kwargs) if is_op else 0
        if (
            ceiling
            and ceiling.is_lowered
            and is_op
            and _only_makes_results(func)
            and not any(isinstance(x, torch.Generator) for x in operands)
        ):
            is_random = torch.Tag.nondeterministic_seeded in func.tags
            result = ceiling.call(lambda: func(*args, **kwargs), is_random)
        else:
            result = func(*args, **kwargs)
        self._tracker.ran(func, operands, result, workspace_bytes)
        return result


class Tracker:
    """``feeding`` has the stages whose outputs another is known to read."""

    def __init__(
        self,
        storages: LiveStorages,
        log: CallLog,
        feeding: Iterable[StageId] = (),
        offloads: bool = False,
    ) -> None:
        self.feeding, self._log, self._offloads = set(feeding), log, offloads
        self.inputs = InputUses()
        self.ceiling: Ceiling | None = None
        # Without it, no op is looked at before it runs.
        self.room: Room | None = None
        # It is told of each storage that eager code is about to write to.
        self.before_write: Callable[[torch.UntypedStorage], None] | None = None
        self.trained = False
        self.eager_flops = 0
        # The stages that ran again in backward, as under checkpoint().
        self.replayed: set[StageId] = set()
        # (stage, predicted, found), where a phase that was not seen is 0.
        self.findings: list[tuple[StageId, PhaseBytes, PhaseBytes]] = []
        # The most that the allocator held, in use or not.
        self.reserved_bytes = 0
        # Whether no plan but a leanest one was running at the peak.
        self.peak_is_lean = True
        self.largest_eager: WholeTensor | None = None

        self.is_open = self._in_backward = self._in_optimizer = False
        self._in_inference = False
        self._running: Call | None = None
        self._made: list[Entry] = []
        self._saving_for: StageId | None = None
        self._producers: dict[Entry, StageId] = {}
        self._intervals: list[_Interval] = []
        self._held_gradient_bytes = self._new_state_bytes = self._outside_bytes = 0
        self.follow(storages)

    def follow(self, storages: LiveStorages) -> None:
        """Begin the step, before any graph has run, on the device of ``storages``."""
        self.storages = storages
        storages.begin_step()
        for name in ("peak", "graph_peak"):
            storages.snapshot(name, 0, Counter())
        storages.snapshot("start", storages.live_bytes, storages.bytes_of)
        self._highest_bytes = 0
        self._begin(None)

    @property
    def peak(self) -> Snapshot:
        return self.storages.snapshots["peak"]

    @property
    def graph_peak(self) -> Snapshot:
        """The highest moment that a graph has a part in."""
        return self.storages.snapshots["graph_peak"]

    @property
    def lasting_bytes(self) -> int:
        """What the step found alive but for gradients, and the optimizer state it made."""
        at_start = self.storages.snapshots["start"].bytes_of
        grown_bytes = self._new_state_bytes + self.storages.moved_bytes
        return sum(at_start[use] for use in LASTING) + grown_bytes

    @property
    def peak_with_state(self) -> Snapshot:
        """That of a step like this one that starts with the optimizer's state."""
        bytes_of = self.graph_peak.bytes_of.copy()
        bytes_of[Use.OPTIMIZER] = self.storages.bytes_of[Use.OPTIMIZER]
        expected = Snapshot(bytes_of.total(), bytes_of)
        return max(self.peak, expected, key=lambda snapshot: snapshot.nbytes)

    @property
    def peaks_outside_graphs(self) -> bool:
        """As in the optimizer's step. No plan could lower such a peak."""
        return self.graph_peak.nbytes < self.peak.nbytes == self.peak_with_state.nbytes

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        self.is_open = True
        try:
            with (
                _Mode(self),
                register_optimizer_step_pre_hook(self._before_update),
                register_optimizer_step_post_hook(self._after_update),
            ):
                yield
            self._end()
            self.storages.assign_state()
        finally:
            self.is_open = False
            self._producers.clear()

    def trace(self) -> Trace:
        points: dict[Point, dict[int, BaseBytes]] = {}
        for pending, running, is_backward, base in self._intervals:
            last = running or pending[-1]
            # checkpoint() drops what a call saves, until its replay stands in for it.
            held = (c for c in pending if c.is_replay or not self._is_dropped(c))
            calls = Counter(call.stage for call in held)
            if running and is_backward and self._is_dropped(running):
                calls -= Counter([running.stage])
            stage = running.stage if running else None
            point = Point(
                tuple(sorted(calls.items())),
                stage,
                is_backward,
                last.stage.graph,
                pending[-1].stage if pending else None,
            )
            if point.stages:
                bases = points.setdefault(point, {})
                bases[last.volume] = max(bases.get(last.volume, base), base, key=sum)
        lasting_bytes, held_bytes = self.lasting_bytes, self._held_gradient_bytes
        return Trace(
            points, lasting_bytes, held_bytes, outside_bytes=self._outside_bytes
        )

    def _is_dropped(self, call: Call) -> bool:
        return call.is_hooked and call.stage in self.replayed

    @torch.compiler.disable
    def _before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._in_optimizer = True
        # No graph reads FSDP's shards.
        for group in optimizer.param_groups:
            self.storages.meet(group["params"], Use.OTHER)
        self.storages.assign_optimizer(optimizer)

    @torch.compiler.disable
    def _after_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._in_optimizer, storages = False, self.storages
        before_bytes = sum(storages.bytes_of[use] for use in LASTING)
        storages.assign_optimizer(optimizer)
        self._new_state_bytes += (
            sum(storages.bytes_of[u] for u in LASTING) - before_bytes
        )

    def make_room(self, nbytes: int) -> None:
        if self.room:
            self.room.make(self.storages.live_bytes, nbytes)

    def before_op(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
        """Return the workspace that an op is about to take, and no tensor shows."""
        is_eager = self._running is None
        if self.before_write and op._schema.is_mutable:
            written = [*args[:1], kwargs.get("out")]
            for storage in storages_of(written, with_pooled=True):
                self.before_write(storage)
        # An accelerator's records show that of a graph's kernels.
        is_recorded = not is_eager and self.storages.device.type != "cpu"
        if self.room is None or self._in_inference or is_recorded:
            return 0
        return self.room.before_op(op, args, kwargs, self.storages.live_bytes, is_eager)

    def ran(
        self, op: Any, operands: Sequence[Any], result: Any, workspace_bytes: int
    ) -> None:
        if in_backward():
            self.trained = True
        elif op in _HEAVY_OPS and not self._running and torch.is_grad_enabled():
            flops = flop_registry[op.overloadpacket](*operands, out_val=result)
            self.eager_flops += flops if isinstance(flops, int) else 0
        self.storages.meet(operands, Use.EAGER)
        is_eager = not (self._running or self._in_inference or self._in_optimizer)
        if is_eager and is_plain(result) and not in_backward():
            self._note_eager(result)
        self._allocated([result])
        if workspace_bytes:
            self._observe_beside(workspace_bytes)

    def _observe_beside(self, nbytes: int) -> None:
        self.storages.reserve(nbytes)
        self._observe(self.storages.live_bytes)
        self.storages.reserve(-nbytes)

    def _note_eager(self, tensor: torch.Tensor) -> None:
        most_bytes = self.largest_eager.nbytes if self.largest_eager else 0
        for storage in storages_of([tensor]):
            if (
                storage.nbytes() > most_bytes
                and storage.device == self.storages.device
                and storage._cdata not in self.storages.entries
            ):
                self.largest_eager = made_here(tensor)

    def run_inference(
        self, run: Callable[..., Any], args: Sequence[Any], predicted_bytes: int
    ) -> Any:
        """Generated code allocates unseen, so it counts as what was predicted."""
        if self._running:
            return run(*args)
        self.storages.meet(args, Use.EAGER)
        self.make_room(predicted_bytes)
        self._observe_beside(predicted_bytes)
        self._in_inference = True
        try:
            outputs = run(*args)
        finally:
            self._in_inference = False
        self._allocated(tree_leaves(outputs))
        return outputs

    def _allocated(self, values: Iterable[Any]) -> None:
        # A step that is given a closure runs forward and backward too.
        updates = self._in_optimizer and not (torch.is_grad_enabled() or in_backward())
        owner = Use.WORKING if self._running else Use.UPDATE if updates else Use.EAGER
        for storage in storages_of(values):
            is_new = storage._cdata not in self.storages.entries
            entry = self.storages.note(storage, self._saving_for or owner)
            if entry and is_new and self._running and not self._saving_for:
                self._made.append(entry)
        self.storages.refresh(only_resizing=True)
        self._observe(self.storages.live_bytes)

    def run_forward(
        self, call: Call, args: Sequence[Any], run: Callable[[], tuple[Any, Any]]
    ) -> tuple[Any, Any]:
        """``run`` returns the stage's outputs, and its autograd node if it has one."""
        outer = self._running
        if outer and not self._in_backward:
            return run()
        if call.is_replay:
            self.replayed.add(call.stage)
        self._take_inputs(args)
        if not call.is_hooked:
            call.inputs = self.made_in_step(args)
        self.inputs.note_call(call.stage, call.volume, call.inputs, call.is_hooked)
        self._end()
        self.make_room(call.needs.forward_bytes)
        self._begin(call)
        outputs, node = (), None
        try:
            outputs, node = run()
        finally:  # checkpoint() ends a replay by raising.
            rise_bytes = self._end_forward(call, outputs)
            if call.is_replay:
                self._log.add(call)
            self._begin(outer, is_backward=True)
        if node is not None and not call.is_replay:
            node.register_prehook(lambda _: self._before_backward(call))
            targets = [getattr(f, "variable", None) for f, _ in node.next_functions]
            of_weight = [isinstance(x, torch.nn.Parameter) for x in targets]
            node.register_hook(lambda g, _: self._after_backward(call, g, of_weight))
        call.saved_bytes = sum(entry.nbytes for entry in call.saved)
        self._found(call, PhaseBytes(rise_bytes, call.saved_bytes, 0))
        return outputs, node

    def hold(self, call: Call, saved: Iterable[Any], others: Iterable[Any]) -> None:
        """An eager call has returned. It has made ``saved``, but for ``others``."""
        self._end()
        entries = self.storages.entries
        keys = {x._cdata for x in storages_of(saved)}
        keys -= {x._cdata for x in storages_of(others)}
        for entry in filter(None, map(entries.get, keys)):
            if entry.owner is Use.EAGER:
                call.saved.append(entry)
                self.storages.move(entry, call.stage)
        call.saved_bytes = sum(entry.nbytes for entry in call.saved)

    def release(self, call: Call) -> None:
        """An eager call's backward begins, and takes the same under either of its plans."""
        if self.is_open:
            running, is_backward = self._running, self._in_backward
            self._end()
            for entry in call.saved:
                self.storages.move(entry, Use.EAGER)
            self._begin(running, is_backward)

    def resume(self) -> None:
        """After ``hold``, and whatever the call has then dropped."""
        self._begin(None)

    @property
    def is_in_eager_code(self) -> bool:
        return self.is_open and not (self._running or self._in_inference)

    def _others(self) -> tuple[Call, ...]:
        """The pending calls, but for one whose backward is running."""
        return tuple(call for call in self._log.pending if call is not self._running)

    @property
    def droppable_bytes(self) -> int:
        calls = (call for call in self._others() if call.may_drop)
        return sum(entry.nbytes for call in calls for entry in call.saved)

    def made_in_step(self, args: Sequence[Any]) -> dict[int, tuple[Entry, int]]:
        """The arguments that are activations, by position, each with its bytes."""
        entries = self.storages.entries
        found = (
            (index, entries.get(storage._cdata))
            for index, value in enumerate(args)
            if is_plain(value)
            for storage in storages_of([value])
        )
        return {i: (e, e.nbytes) for i, e in found if e and e.owner is Use.EAGER}

    def released(self, storage: torch.UntypedStorage) -> None:
        """The host has a copy, and no call holds it any longer."""
        if entry := self.storages.entries.get(storage._cdata):
            self.inputs.released.add(entry)

    @contextlib.contextmanager
    def saving_for(self, stage: StageId) -> Iterator[None]:
        """What is allocated meanwhile comes back from the host."""
        self._saving_for = stage
        try:
            yield
        finally:
            self._saving_for = None

    def after_rerun(self) -> None:
        """The running backward has made its saved tensors again, and only now begins."""
        self._high_bytes = 0

    def _take_inputs(self, args: Sequence[Any]) -> None:
        storages = self.storages
        storages.meet(args, Use.EAGER)
        if not self._log.pending and not in_backward():
            storages.assign_state()
            held_bytes = self._gradient_bytes
            self._held_gradient_bytes = max(self._held_gradient_bytes, held_bytes)
        for storage in storages_of(args):
            if (entry := storages.entries.get(storage._cdata)) in self._producers:
                self.feeding.add(self._producers.pop(entry))

    def _end_forward(self, call: Call, outputs: Any) -> int:
        leaves = tree_leaves(outputs)
        self._allocated(leaves)
        returned = {self.storages.entries.get(s._cdata) for s in storages_of(leaves)}
        for entry in filter(lambda entry: entry.nbytes, self._made):
            if entry in returned:
                call.outputs.append((entry, entry.nbytes))
                self._producers[entry] = call.stage
            else:
                call.saved.append(entry)
                self.storages.hand_over(entry, call.stage)
        return self._end()

    def _before_backward(self, call: Call) -> None:
        if self.is_open:
            self.trained = True
            self._end()
            saved_bytes = sum(entry.nbytes for entry in call.saved)
            self.make_room(call.needs.backward_bytes - saved_bytes)
            if call.may_drop:
                call.saved_bytes = sum(entry.nbytes for entry in call.saved)
            # A call that has dropped nothing holds its inputs itself.
            if not (call.may_drop and self.room and self.room.is_left):
                self.inputs.note_backward(call.inputs)
            self._begin(call, is_backward=True)

    def _after_backward(
        self, call: Call, gradients: Sequence[Any], of_weight: list[bool]
    ) -> None:
        if not self.is_open or self._running is not call:
            return
        self._allocated(gradients)
        weights = (g for g, own in zip(gradients, of_weight) if own)
        self.storages.assign(weights, Use.GRADIENTS)
        rise_bytes = self._end()
        if self._is_dropped(call):
            replays = (c for c in reversed(self._log.pending) if c.is_replay)
            if replay := next((c for c in replays if c.stage == call.stage), None):
                self._log.remove(replay)
        else:
            self._found(call, PhaseBytes(0, 0, call.saved_bytes + rise_bytes))
        self._begin(None)

    def _found(self, call: Call, nbytes: PhaseBytes) -> None:
        if call.predicted:
            self.findings.append((call.stage, call.predicted, nbytes))

    def _begin(self, running: Call | None, is_backward: bool = False) -> None:
        self._running, self._in_backward = running, is_backward and bool(running)
        self._waiting = self._others()
        self._high_bytes, self._high_bytes_of = 0, self.storages.bytes_of
        self._base = self._current_base()
        self._read_allocator()
        self._start_bytes, self._base = self.storages.live_bytes, self._current_base()
        self._observe(self.storages.live_bytes)

    def _end(self) -> int:
        """Record the interval, and return by how much it rose."""
        storages = self.storages
        stats = storages.allocator.statistics()
        # Looking at every storage takes long, and shows only what was resized in place.
        if not stats or abs(stats.allocated_bytes - storages.live_bytes) > _ROUNDING:
            storages.refresh()
        self._read_allocator()
        for entry in self._made:
            if entry.owner is Use.WORKING:
                self.storages.move(entry, Use.EAGER)
        self._made = []
        if self._waiting or self._running:
            interval = self._waiting, self._running, self._in_backward, self._base
            self._intervals.append(_Interval(*interval))
        return self._high_bytes - self._start_bytes

    def _current_base(self) -> BaseBytes:
        bytes_of = self.storages.bytes_of
        other_bytes = sum(bytes_of[use] for use in (*LASTING, Use.UPDATE))
        # Another plan may save an output that is free now, or keep an input that is on
        # the host, and counts on its being held.
        held: dict[Entry, int] = {}
        for call in filter(None, (*self._waiting, self._running)):
            if call.stage in self.feeding and not call.is_hooked:
                held.update(call.outputs)
            if self._offloads:
                held.update(call.inputs.values())
        eager_bytes = bytes_of[Use.EAGER] + sum(n - e.nbytes for e, n in held.items())
        other_bytes -= self.lasting_bytes
        return BaseBytes(other_bytes, self._gradient_bytes, eager_bytes)

    @property
    def _gradient_bytes(self) -> int:
        return self.storages.bytes_of[Use.GRADIENTS] + self.storages.away[Use.GRADIENTS]

    def _observe(self, live_bytes: int) -> None:
        storages = self.storages
        if self._waiting and not self._running:
            self._base = max(self._base, self._current_base(), key=sum)
        # A record of the allocator's is read late, and was set at the fullest.
        is_record = live_bytes > storages.live_bytes
        if live_bytes >= self._high_bytes and not is_record:
            self._high_bytes_of: Counter[Hashable] = storages.bytes_of.copy()
        self._high_bytes = max(self._high_bytes, live_bytes)
        if not (has_graph := self._waiting or self._running):
            nbytes = storages.bytes_of[Use.EAGER] + storages.bytes_of[Use.UPDATE]
            self._outside_bytes = max(self._outside_bytes, nbytes)
        for name in ("peak", "graph_peak") if has_graph else ("peak",):
            if live_bytes > storages.snapshots[name].nbytes:
                known = self._high_bytes_of if is_record else storages.bytes_of
                storages.snapshot(name, live_bytes, known)
                if name == "peak":
                    self.peak_is_lean = not self._running or self._running.is_lean

    def _read_allocator(self) -> None:
        if (stats := self.storages.allocator.statistics()) is None:
            return
        # A new record shows kernels' own memory.
        if stats.highest_bytes > self._highest_bytes > 0:
            if self._running and self._running.is_warm and self._high_bytes:
                self._observe(stats.highest_bytes)
        self._highest_bytes = stats.highest_bytes
        self.reserved_bytes = max(self.reserved_bytes, stats.reserved_bytes)
        self.storages.agree_with(stats.allocated_bytes)
