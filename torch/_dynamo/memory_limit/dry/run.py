"""Takes steps on a card that is not there: under a limit, on the leanest plans, or eagerly."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TYPE_CHECKING
from unittest import mock

import torch
from torch._functorch import config
from torch._functorch._activation_checkpointing.device import (
    cpu_standing_for,
    describe_card,
)
from torch._inductor import config as inductor_config
from .. import allocator, report
from ..controller import Controller, State, with_optimizer_state
from ..host_pool import HostPool
from ..link import Link
from ..storages import LiveStorages, storages_of, Use
from ..tracker import Tracker
from .blocks import Block, Blocks
from .cuda_ops import choosing_as_cuda, EagerKernels


if TYPE_CHECKING:
    from collections.abc import Iterator

    from torch._functorch._activation_checkpointing.cards import Card
    from ..step import Step
    from ..storages import Entry, Snapshot
    from .tensors import FakeWorld


_CPU = torch.device("cpu")
# A limit that has not settled by then never will, as nothing changes between dry steps.
_MOST_STEPS = 12


class Training(Protocol):
    world: FakeWorld

    def passes(self) -> None:
        """The forward and backward passes of one step."""

    def update(self) -> None:
        """The optimizer's step, after which there are no gradients."""


@contextlib.contextmanager
def on_card(card: Card) -> Iterator[None]:
    """All that is built or run on fake tensors must be so within this."""
    spec = replace(
        describe_card(card),
        matmul_workspace_bytes=2**25 if card.capability >= 90 else 2**23,
        resident_threads=card.multiprocessors
        * (2048 if card.capability in (80, 90, 100) else 1536),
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
        super().__init__(torch.device("meta"))
        self._world, self.blocks = world, Blocks(card_bytes)
        self._block_of: dict[Entry, Block] = {}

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
    def as_allocator(self) -> Iterator[None]:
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
        token = allocator.model.set(self.blocks)
        try:
            with mock.patch.object(torch.UntypedStorage, "resize_", resize_):
                yield
        finally:
            allocator.model.reset(token)


class _Pool(HostPool):
    def _new_slab(self) -> Any:
        return None


class _Link(Link):
    def __init__(self, host_bytes: int) -> None:
        super().__init__(_CPU, host_bytes)
        self.pool = _Pool(host_bytes, is_pinned=False)

    def copy(self, *_: Any, **__: Any) -> Any:
        return self._stream.record_event()


class DryRun(Controller):
    """A limit's controller, for steps whose graphs ``compile_without_code`` compiles."""

    def __init__(
        self,
        training: Training,
        limit_bytes: int,
        host_bytes: int,
        card_bytes: float = math.inf,
    ) -> None:
        self._training, self._kernels = training, EagerKernels()
        # The host memory with which the last step would fit, if it was refused.
        self.host_to_fit: int | None = None
        super().__init__(_CPU, lambda _: limit_bytes, False, host_bytes)
        self._fake_storages = _Storages(training.world, card_bytes)
        self._storages: LiveStorages = self._fake_storages
        self._storages.scan_heap()
        self._link = _Link(host_bytes) if host_bytes else None

    def _take_step(self) -> None:
        training, self._kernels.seconds = self._training, 0
        with (
            self._fake_storages.as_allocator(),
            self.step(),
            training.world.running(),
        ):
            with self._kernels:
                training.passes()
            training.update()

    def settle(self) -> bool:
        """Take steps until the plans are final. False if a real one would raise."""
        while not (self.is_settled or self._unmet_bytes) and self.steps < _MOST_STEPS:
            self._take_step()
        is_met = not self._unmet_bytes and self.peak_bytes <= self.limit_bytes
        return is_met and not self.has_run_out

    def lowest(self) -> Snapshot:
        """The peak on the leanest plans, which a refusal has shown if there was one."""
        if not self._unmet_bytes:
            self._enter(State.MEASURE)
            self._only_lean = True
            self._take_step()
        return self.peak  # type: ignore[return-value]

    def _judge(self, step: Step, tracker: Tracker) -> str | None:
        refusal = super()._judge(step, tracker)
        if self.steps == 1 or refusal:
            self.peak = with_optimizer_state(tracker)
        return refusal

    def _ceiling(self) -> allocator.Ceiling:
        self._fake_storages.blocks.ceiling_bytes = self.limit_bytes - self._margin_bytes
        return super()._ceiling()

    def _refuse(self, message: str) -> None:
        """The caller compares the peak with the limit."""

    def _host_to_fit(self, tracker: Tracker, lowest: Snapshot) -> int | None:
        self.host_to_fit = super()._host_to_fit(tracker, lowest)
        return self.host_to_fit

    @property
    def has_run_out(self) -> bool:
        """Whether the card had no block for a tensor, as can happen below the limit."""
        return self._fake_storages.blocks.has_run_out

    @property
    def peak_bytes(self) -> int:
        return self.peak.nbytes if self.peak else 0

    @property
    def seconds(self) -> float:
        """Of the last step's passes."""
        compiled = sum(graph.seconds for graph in self.graphs)
        return self._kernels.seconds + compiled * (1 + report.slowdown(self.graphs))


class EagerStep(NamedTuple):
    peak: Snapshot
    # Of its passes.
    seconds: float


def eager_step(training: Training) -> EagerStep:
    """The optimizer must have its state."""
    ceiling, kernels = allocator.Ceiling(_CPU, 0), EagerKernels()
    with (storages := _Storages(training.world)).as_allocator():
        tracker = Tracker(storages, ceiling, set())
        with tracker.tracking(), training.world.running():
            with kernels:
                training.passes()
            training.update()
    return EagerStep(tracker.peak, kernels.seconds)
