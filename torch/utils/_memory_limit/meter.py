"""
Measures one training step.

The step is a row of intervals: a stage's forward, a stage's backward, or eager code
between them. Each gives a ``Situation``, which says which plans its memory depends on,
and a ``Base``, which is the memory that depends on none.
"""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections import Counter
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch._functorch._activation_checkpointing.peak.frontier import Heights
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._memory_limit import allocator
from torch.utils._memory_limit.ledger import Kind, storages_of
from torch.utils._memory_limit.nodes import backward_node
from torch.utils._memory_limit.points import Base, Situation
from torch.utils._memory_limit.watcher import Watcher
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry


if TYPE_CHECKING:
    from collections.abc import Hashable, Iterable, Iterator, Sequence

    from torch.utils._memory_limit.graphs import CompiledStage, Sizes
    from torch.utils._memory_limit.ledger import Census, Entry, Ledger
    from torch.utils._memory_limit.points import Points


aten = torch.ops.aten

_HEAVY_OPS = (
    aten.addmm.default,
    aten.bmm.default,
    aten.convolution.default,
    aten.mm.default,
)
_FIXED = Kind.WEIGHTS, Kind.OPTIMIZER, Kind.OTHER, Kind.UNSEEN, Kind.UPDATE


class Snapshot(NamedTuple):
    """Whose the bytes were at one moment."""

    nbytes: int
    bytes_of: Counter[Hashable]
    serial: int


@dataclasses.dataclass(eq=False)
class _Call:
    compiled: CompiledStage
    sizes: Sizes
    # Whether checkpoint() drops what it saves, or else whether it runs to restore that.
    is_dropped: bool
    is_replay: bool
    outputs: list[tuple[Entry, int]] = dataclasses.field(default_factory=list)
    saved: list[Entry] = dataclasses.field(default_factory=list)


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class Meter:
    def __init__(
        self, ledger: Ledger, census: Census, points: Points, ceiling: allocator.Ceiling
    ) -> None:
        self._ledger, self._points = ledger, points
        self._watcher = Watcher(self, ledger.device, ceiling)  # type: ignore[arg-type]
        self._parameters = [weakref.ref(x) for x in census.parameters]
        self._optimizers = [weakref.ref(x) for x in census.optimizers]
        # The step's peak, and the highest moment that a graph has a part in.
        self.peak = self.graph_peak = Snapshot(0, Counter(), 0)
        self.trained = False
        self.eager_flops = self.compiled_flops = 0
        # The most that the allocator held, in use or not. None if the device has none.
        self.reserved_bytes: int | None = None
        # How often it gave back its free blocks, for want of room.
        self.retries = 0
        self._earlier_retries: int | None = None

        self._pending: dict[_Call, None] = {}
        self._running: _Call | None = None
        self._in_backward = self._is_open = self._in_optimizer = False
        self._made: list[Entry] = []
        # The calls that the current interval depends on, the running one last.
        self._calls: list[_Call] = []
        self._producers: dict[Entry, CompiledStage] = {}
        self._highest_bytes = 0
        self._high_bytes_of: Counter[Hashable] = Counter()

        for entry in list(ledger.entries.values()):
            if isinstance(entry.owner, Kind) and (storage := entry.storage()):
                ledger.note(storage, Kind.OTHER)
                ledger.hand_over(entry, Kind.OTHER)
        self._assign(census.tensors, Kind.OTHER)
        self._assign(census.parameters, Kind.WEIGHTS)
        self._assign_state()

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        self._is_open = True
        self._begin(None)
        try:
            with (
                self._watcher.watching(),
                register_optimizer_step_pre_hook(lambda *_: self._note_optimizer(True)),
                register_optimizer_step_post_hook(
                    lambda *_: self._note_optimizer(False)
                ),
            ):
                yield
            self._end()
            self._assign_state()
        finally:
            self._is_open = False
            self._pending.clear()
            self._producers.clear()

    @torch.compiler.disable
    def _note_optimizer(self, is_stepping: bool) -> None:
        self._in_optimizer = is_stepping

    def _owner_of_new(self) -> Kind:
        if self._running:
            return Kind.WORKING
        # A step that is given a closure runs forward and backward too.
        updates = self._in_optimizer and not (torch.is_grad_enabled() or _in_backward())
        return Kind.UPDATE if updates else Kind.EAGER

    def allocated(self, values: Iterable[Any]) -> None:
        owner = self._owner_of_new()
        for storage in storages_of(values):
            is_new = storage._cdata not in self._ledger.entries
            entry = self._ledger.note(storage, owner)
            if entry and is_new and self._running:
                self._made.append(entry)
        self._observe(self._ledger.live_bytes)

    def resized(self, storage: torch.UntypedStorage) -> None:
        if storage._cdata in self._ledger.entries:
            self._ledger.note(storage, Kind.EAGER)
            self._observe(self._ledger.live_bytes)

    def ran(self, op: Any, args: Sequence[Any], result: Any) -> None:
        if _in_backward():
            self.trained = True
        elif op in _HEAVY_OPS and not self._running and torch.is_grad_enabled():
            flops = flop_registry[op.overloadpacket](*args, out_val=result)
            self.eager_flops += flops if isinstance(flops, int) else 0

    def run_forward(self, compiled: CompiledStage, args: Sequence[Any]) -> Any:
        self._watcher.watch_generated_code()
        if compiled.heights is None or (self._running and not self._in_backward):
            return compiled.run(*args)
        stage, outer = compiled.stage, self._running
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
        checkpointed = bool(hooks) and hooks[0].__module__ == "torch.utils.checkpoint"
        replay = checkpointed and _in_backward()
        call = _Call(compiled, stage.graph.sizes, checkpointed and not replay, replay)
        stage.graph.under_checkpoint |= checkpointed or _in_backward()
        self.compiled_flops += 0 if replay else compiled.summary.forward_flops  # type: ignore[union-attr]
        self._take_inputs(args)

        self._end()
        self._begin(call)
        sequence_nr, outputs = torch.autograd._get_sequence_nr(), ()
        try:
            outputs = compiled.run(*args)
        finally:  # checkpoint() ends a replay by raising.
            rise_bytes = self._end_forward(call, outputs)
            node = backward_node(outputs, sequence_nr)
            if replay or (node is not None and not call.is_dropped):
                self._pending[call] = None
            self._begin(outer, in_backward=True)
        if node is not None and not replay:
            node.register_prehook(lambda _: self._before_backward(call))
            targets = [getattr(f, "variable", None) for f, _ in node.next_functions]
            of_weight = [isinstance(x, torch.nn.Parameter) for x in targets]
            node.register_hook(lambda g, _: self._after_backward(call, g, of_weight))
            weakref.finalize(node, self._pending.pop, call, None)
        self._learn(call, Heights(rise_bytes, sum(e.nbytes for e in call.saved), 0))
        return outputs

    def _take_inputs(self, args: Sequence[Any]) -> None:
        if not self._pending and not _in_backward():
            self._assign_state()
            self._points.hold_gradients(self._ledger.bytes_of[Kind.GRADIENTS])
        batch = [x for x in args if not isinstance(x, torch.nn.Parameter)]
        for storage in storages_of(batch):
            entry = self._ledger.note(storage, Kind.EAGER)
            if entry in self._producers:
                self._producers.pop(entry).stage.feeds_a_stage = True
        self._assign(
            (x for x in args if isinstance(x, torch.nn.Parameter)), Kind.WEIGHTS
        )

    def _end_forward(self, call: _Call, outputs: Any) -> int:
        leaves = tree_leaves(outputs)
        self.allocated(leaves)
        returned = {self._ledger.entries.get(s._cdata) for s in storages_of(leaves)}
        for entry in filter(lambda entry: entry.nbytes, self._made):
            if entry in returned:
                call.outputs.append((entry, entry.nbytes))
                self._producers[entry] = call.compiled
            else:
                call.saved.append(entry)
                self._hand_over(entry, call.compiled.stage)
        return self._end()

    def _before_backward(self, call: _Call) -> None:
        if self._is_open:
            self.trained = True
            self._end()
            self._pending.pop(call, None)
            self._saved_bytes = sum(entry.nbytes for entry in call.saved)
            self._begin(call, in_backward=True)

    def _after_backward(
        self, call: _Call, gradients: Sequence[Any], of_weight: list[bool]
    ) -> None:
        if not self._is_open or self._running is not call:
            return
        self.allocated(gradients)
        self._assign((g for g, own in zip(gradients, of_weight) if own), Kind.GRADIENTS)
        rise_bytes = self._end()
        if call.is_dropped:
            stage = call.compiled.stage
            replays = (c for c in reversed(self._pending) if c.is_replay)
            self._pending.pop(
                next((c for c in replays if c.compiled.stage is stage), call), None
            )
        else:
            self._learn(call, Heights(0, 0, self._saved_bytes + rise_bytes))
            call.compiled.measured_calls += 1
            if torch._C._autograd._get_current_graph_task_keep_graph():
                self._pending[call] = None
        self._begin(None)

    def _learn(self, call: _Call, measured: Heights) -> None:
        if call.compiled.predicts(call.sizes):
            call.compiled.stage.learn(call.compiled.heights, measured)  # type: ignore[arg-type]

    def _begin(self, running: _Call | None, in_backward: bool = False) -> None:
        self._running, self._in_backward = running, in_backward and bool(running)
        self._read_allocator()
        self._start_bytes = self._high_bytes = self._ledger.live_bytes
        self._calls = [*self._pending, *filter(None, [running])]
        self._base = self._current_base()
        self._observe(self._ledger.live_bytes)

    def _end(self) -> int:
        """Record the interval, and return by how much it rose."""
        self._read_allocator()
        for entry in self._made:
            if entry.owner is Kind.WORKING:
                self._ledger.hand_over(entry, Kind.EAGER)
        self._made = []
        if self._calls:
            self._record()
        return self._high_bytes - self._start_bytes

    def _record(self) -> None:
        running, last = self._running, self._calls[-1]
        pending = Counter(c.compiled.stage for c in self._calls if c is not running)
        stage = running.compiled.stage if running else None
        if running and running.is_dropped and self._in_backward:
            pending -= Counter([running.compiled.stage])  # Its replay.
        self._points.add(
            Situation(frozenset(pending.items()), stage, self._in_backward),
            self._base,
            last.compiled.stage.graph,
            last.sizes,
        )

    def _current_base(self) -> Base:
        bytes_of = self._ledger.bytes_of
        fixed_bytes = sum(bytes_of[kind] for kind in _FIXED)
        # Another plan may save an output that is free now, and counts on its being held.
        eager_bytes = bytes_of[Kind.EAGER] + sum(
            nbytes - entry.nbytes
            for call in self._calls
            if call.compiled.stage.feeds_a_stage
            for entry, nbytes in call.outputs
        )
        return Base(fixed_bytes, bytes_of[Kind.GRADIENTS], eager_bytes)

    def _observe(self, live_bytes: int) -> None:
        if not self._running and sum(base := self._current_base()) > sum(self._base):
            self._base = base
        if self._ledger.live_bytes >= self._high_bytes:
            self._high_bytes_of = self._ledger.bytes_of.copy()
        self._high_bytes = max(self._high_bytes, live_bytes)
        for name in ("peak", "graph_peak") if self._calls else ("peak",):
            if live_bytes > getattr(self, name).nbytes:
                # A record of the allocator's is read late, and was set at the fullest.
                is_record = live_bytes > self._ledger.live_bytes
                known = self._high_bytes_of if is_record else self._ledger.bytes_of
                bytes_of = known.copy()
                bytes_of[Kind.UNSEEN] += live_bytes - known.total()
                serial = self._ledger.next_serial()
                setattr(self, name, Snapshot(live_bytes, bytes_of, serial))

    def _read_allocator(self) -> None:
        if (stats := allocator.statistics(self._ledger.device)) is None:
            return
        # A new record shows kernels' own memory. A first call also tunes its kernels.
        running = self._running
        if (
            stats.highest_bytes > self._highest_bytes > 0
            and running in self._calls[-1:]
        ):
            if running and running.compiled.measured_calls:
                self._observe(stats.highest_bytes)
        self._highest_bytes = stats.highest_bytes
        self.reserved_bytes = max(self.reserved_bytes or 0, stats.reserved_bytes)
        if self._earlier_retries is None:
            self._earlier_retries = stats.retries
        self.retries = stats.retries - self._earlier_retries
        self._ledger.set_unseen(stats.allocated_bytes)

    def _assign_state(self) -> None:
        parameters = (reference() for reference in self._parameters)
        leaves = (x for x in parameters if x is not None and x.is_leaf)
        self._assign((x.grad for x in leaves), Kind.GRADIENTS)
        for optimizer in filter(None, (reference() for reference in self._optimizers)):
            state = list(getattr(optimizer, "state", {}).values())
            self._assign(tree_leaves(state), Kind.OPTIMIZER)

    def _assign(self, tensors: Iterable[Any], owner: Kind) -> None:
        for storage in storages_of(tensors):
            if entry := self._ledger.note(storage, owner):
                self._hand_over(entry, owner)

    def _hand_over(self, entry: Entry, owner: Hashable) -> None:
        """Whose a storage is shows only later, but holds for the peaks that it saw."""
        for snapshot in (self.peak, self.graph_peak):
            if entry.serial < snapshot.serial and entry.owner is not owner:
                owners = entry.owner, Kind.WORKING
                old = next(
                    (o for o in owners if snapshot.bytes_of[o] >= entry.nbytes), owner
                )
                snapshot.bytes_of[old] -= entry.nbytes
                snapshot.bytes_of[owner] += entry.nbytes
        self._ledger.hand_over(entry, owner)
