"""Takes steps on a card that is not there: under a limit, on the leanest plans, or eagerly."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TYPE_CHECKING

import torch
from torch._dynamo.memory_limit.controller import Controller, Equipment
from torch._dynamo.memory_limit.host.arena import Arena
from torch._dynamo.memory_limit.host.homes import can_move, home_of, movable, Mover
from torch._dynamo.memory_limit.host.link import Link
from torch._dynamo.memory_limit.host.place import place
from torch._dynamo.memory_limit.host.pool import HostPool
from torch._dynamo.memory_limit.plan.predict import calls_by_plan
from torch._dynamo.memory_limit.trace.calls import CallLog
from torch._dynamo.memory_limit.trace.storages import (
    LiveStorages,
    mark_as_pooled,
    storages_of,
    Use,
)
from torch._dynamo.memory_limit.trace.tracker import Tracker
from torch._functorch import config
from torch._functorch._activation_checkpointing.device import (
    cpu_standing_for,
    describe_card,
)
from torch._inductor import config as inductor_config
from torch_knapsack.trainers.shadow import replaced
from .blocks import Block, Blocks
from .cuda_ops import choosing_as_cuda, EagerKernels
from .repeats import Repeats


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    from torch._dynamo.memory_limit.report import Status
    from torch._dynamo.memory_limit.trace.storages import Entry, Snapshot
    from torch._functorch._activation_checkpointing.cards import Card
    from .tensors import FakeWorld


_CPU, _META = torch.device("cpu"), torch.device("meta")
# A limit that has not settled by then never will, as nothing changes between dry steps.
_MOST_STEPS = 12


class Training(Protocol):
    world: FakeWorld
    model: torch.nn.Module

    @property
    def batches(self) -> int:
        """Those that a step runs. Any more would be like the last."""

    def passes(self) -> None:
        """The forward and backward passes of one batch."""

    def update(self) -> None:
        """The optimizer's step, after which there are no gradients."""


class Seconds(NamedTuple):
    """Those of kernels that each run alone."""

    # Of a step's first batch, and what a later one takes more to add to its gradients.
    forward: float
    backward: float
    adding: float
    update: float


def _timed_step(
    training: Training,
    kernels: EagerKernels,
    around_batch: Callable[[], Any] = contextlib.nullcontext,
) -> Seconds:
    rows = []
    with training.world.running(), kernels:
        for _ in range(training.batches):
            kernels.seconds = kernels.backward_seconds = 0
            with around_batch():
                training.passes()
            rows.append((kernels.seconds, kernels.backward_seconds))
        kernels.seconds = 0
        training.update()
    (first, backward), (last, _) = rows[0], rows[-1]
    return Seconds(first - backward, backward, max(last - first, 0), kernels.seconds)


@contextlib.contextmanager
def on_card(card: Card) -> Iterator[None]:
    """All that is built or run on fake tensors must be so within this."""
    spec = replace(
        describe_card(card),
        matmul_workspace_bytes=2**25 if card.capability >= 90 else 2**23,
        resident_threads=card.multiprocessors
        * (2048 if card.capability in (70, 80, 90, 100, 103) else 1536),
    )
    with (
        cpu_standing_for(spec),
        choosing_as_cuda(card.capability),
        config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
        inductor_config.patch(fx_graph_cache=False),
        torch.random.fork_rng(devices=()),
    ):
        yield


class _Storages(LiveStorages):
    """Those of one world's tensors, which are on the meta device. Each is given a block."""

    def __init__(self, world: FakeWorld, card_bytes: float = math.inf) -> None:
        self._world, self.blocks = world, Blocks(card_bytes)
        super().__init__(_META, self.blocks)
        self._block_of: dict[Entry, Block] = {}

    def scan_heap(self) -> list[Any]:
        return list(filter(self._world.owns, super().scan_heap()))

    def refresh(self, only_resizing: bool = False) -> None:
        """There is no need, which saves looking at every storage for each op."""

    def _resize(self, entry: Entry, nbytes: int) -> None:
        if nbytes != entry.nbytes:
            if block := self._block_of.pop(entry, None):
                self.blocks.free(block)
            if nbytes:
                stream = torch.cpu.current_stream()
                self._block_of[entry] = self.blocks.allocate(nbytes, stream)
        super()._resize(entry, nbytes)

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """FSDP2 resizes storages in place, which no mode sees."""
        resize = torch.UntypedStorage.resize_

        def resize_(storage: torch.UntypedStorage, nbytes: int) -> Any:
            resize(storage, nbytes)
            if entry := self.entries.get(storage._cdata):
                self.note(storage, entry.owner)
            return storage

        if not self.entries:
            tensors = self._world.tensors()
            for storage in storages_of(tensors):
                self.note(storage, Use.OTHER)
            self.meet(tensors, Use.OTHER)
        with replaced(torch.UntypedStorage, "resize_", resize_):
            yield


class _Pool(HostPool):
    def _new_slab(self, nbytes: int) -> Any:
        mark_as_pooled(slab := torch.UntypedStorage(nbytes, device=_META))
        return slab


class _Link(Link):
    def copy(self, *_: Any, **__: Any) -> Any:
        return self._stream.record_event()

    start = copy


class DryRun:
    """A limit's steps, for graphs that ``compile_without_code`` compiles."""

    def __init__(
        self,
        training: Training,
        limit_bytes: int,
        host_bytes: int,
        card_bytes: float = math.inf,
    ) -> None:
        self._training, self._storages = training, _Storages(training.world, card_bytes)
        self._kernels = EagerKernels(self._storages)
        equipment, self._mover = Equipment(self._storages, None), None
        if host_bytes:
            link = _Link(_CPU, pool := _Pool(host_bytes, is_pinned=False))
            arena = Arena(pool, _META) if can_move(_CPU) else None
            equipment = Equipment(self._storages, link, arena)
            if arena:
                self._mover = Mover(link, arena)
                with training.world.building():
                    place(training.model, self._mover, limit_bytes)
        self.controller = Controller(
            _CPU, lambda _: limit_bytes, False, host_bytes, equip=lambda *_: equipment
        )

    def bring_back(self) -> None:
        """Leave the training's state as a step without a limit would find it."""
        if self._mover:
            for storage in filter(
                home_of, movable(self._training.world.tensors(), _META)
            ):
                self._mover.move(storage, Use.OTHER)

    def _take_step(self) -> None:
        with self._storages.counting(), self.controller.step():
            self._eager_seconds = _timed_step(self._training, self._kernels)

    def settle(self) -> bool:
        """Take steps until the plans are final. False if a real one would raise."""
        own = self.controller
        while not (own.is_settled or own.unmet) and own.steps < _MOST_STEPS:
            self._take_step()
        is_met = not own.unmet and self.peak.nbytes <= own.limits.nbytes
        return is_met and not self.has_run_out

    def lowest(self) -> Snapshot:
        """The peak on the leanest plans, which a refusal has shown if there was one."""
        own = self.controller
        # The state that a first step makes can leave for the host only in a second.
        for _ in range(1 if own.steps or not self._mover else 2):
            if own.unmet:
                break
            own.measure_leanest()
            self._take_step()
            if self.peak.nbytes <= own.limits.nbytes:
                break
        return self.peak

    @property
    def peak(self) -> Snapshot:
        """A first step has no optimizer state yet, and a refused one may be the first."""
        own: Any = self.controller
        return own.peak_with_state if own.steps == 1 or own.unmet else own.peak

    def status(self) -> Status:
        """Dynamo's own numbers for the graphs depend on what the process has compiled."""
        status = self.controller.status()
        graphs = {graph: f"{i}/0" for i, graph in enumerate(status.graphs)}
        # The answer has a refusal in its own words, and an eager tensor's line is not seen.
        notes = [x for topic, x in self.controller.notes.items() if topic != "over"]
        return status._replace(
            peak=self.peak, graphs=graphs, notes=notes, largest_eager=None
        )

    @property
    def host_to_fit(self) -> int | None:
        """The host memory with which a refused step would fit."""
        return self.controller.unmet.host_bytes if self.controller.unmet else None

    @property
    def has_run_out(self) -> bool:
        """Whether the card had no block for a tensor, as can happen below the limit."""
        return self._storages.blocks.has_run_out

    @property
    def seconds(self) -> Seconds:
        """Of the last step, with all waiting for the link."""
        own, eager, batches = (
            self.controller,
            self._eager_seconds,
            self._training.batches,
        )
        placement, graphs = own.plan.placement, own.trained_graphs
        forward = sum(
            g.calls_of(x) * x.seconds[0] for g in graphs for x in g.stages.values()
        )
        both = (
            own.work.total_seconds
            - placement.update_seconds
            - placement.waiting_in_update
        )
        return eager._replace(
            forward=eager.forward + forward / batches,
            backward=eager.backward + (both - forward) / batches,
            update=eager.update + placement.waiting_in_update,
        )

    @property
    def saved_bytes(self) -> tuple[int, int]:
        """What a batch's plans save, and what the default plans would."""
        own, now, most = self.controller, 0, 0
        for graph in own.trained_graphs:
            for stage, plan, calls in calls_by_plan(graph, graph.under(own.plan)):
                known = own.frontiers.known.items()
                defaults = (
                    x.plans()[0] for k, x in known if k.graph_key == stage.graph_key
                )
                now += calls * plan.phase_bytes.saved_bytes
                most += calls * next(defaults, plan).phase_bytes.saved_bytes
        return now // self._training.batches, most // self._training.batches


class PlainStep(NamedTuple):
    peak: Snapshot
    seconds: Seconds


def plain_step(
    training: Training, repeated: Sequence[torch.nn.Module] = ()
) -> PlainStep:
    """One with no limit. The optimizer must have its state. ``repeated`` need not all run."""
    kernels = EagerKernels(storages := _Storages(training.world))
    with storages.counting(), (tracker := Tracker(storages, CallLog())).tracking():
        seconds = _timed_step(
            training, kernels, Repeats(repeated, storages, kernels).skipping
        )
    return PlainStep(tracker.peak, seconds)
