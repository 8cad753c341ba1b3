"""
Keeps weights, gradients and optimizer state where a ``Placement`` says, through a step.

Before there is one, and whenever a tracked step would exceed its limit, state leaves for the
host as room is needed. A step that fits thus moves nothing.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
from typing import Any, TYPE_CHECKING

import torch
from torch._functorch._activation_checkpointing.analysis.ops import tensor_bytes
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from ..plan.placement import Prices
from ..trace.storages import Use
from .census import Census, total_bytes, USES
from .fetch import Fetcher, Weights
from .gradients import GradientTraffic
from .homes import home_of, Mover, send_home
from .update import has_parts, step_in_parts


if TYPE_CHECKING:
    from collections.abc import Container, Iterable, Iterator

    from ..plan.limits import Limits
    from ..plan.placement import Placement
    from ..trace.points import Away, StageId
    from ..trace.storages import LiveStorages
    from ..trace.tracker import Tracker
    from .arena import Arena
    from .link import Link


# Shares of the limit: the weights of one part of an update, and what leaves beyond the need.
_PART, _MORE = 0.02, 0.02
# PyTorch's optimizers make their state, and temporaries, of so many times the weights.
_FIRST_UPDATE, _UPDATE = 4, 1
# State that takes this share of the limit is taken to leave the graphs too little.
_OVERFLOWING = 0.9
# On the CPU, a workspace is known only if there is room to measure it.
_FOR_PROBES = 0.1


class Keeper:
    def __init__(self, link: Link, arena: Arena, storages: LiveStorages) -> None:
        self.arena, self.census = arena, Census(storages)
        self._link, self._storages = link, storages
        self._mover, self._fetcher = Mover(link, arena, storages), Fetcher(link)
        self._traffic = GradientTraffic(self._mover)
        storages.away = arena.bytes_of
        self._tracker: Tracker | None = None
        # The weights whose gradients are sent.
        self._sent: Container[int] = ()
        self._most_bytes = 0
        self._last_backward: tuple[int, ...] = ()
        self._passes: set[int] = set()
        self._is_open = self._is_moving = self._updates_in_parts = False
        # Whether this step has needed more room than could be made.
        self._is_short = False
        # Whether state alone leaves the graphs too little, and no plan says so yet.
        self.overflows = self._is_unplanned = False

    @property
    def host_room_bytes(self) -> int:
        """Beside the saved tensors that are there."""
        return max(self.arena.free_bytes - self.arena.pool.held_bytes, 0)

    @property
    def spare_bytes(self) -> int:
        """What could still leave."""
        nbytes = total_bytes(x for _, x in self._on_device())
        return 0 if self._is_short else min(nbytes, self.host_room_bytes)

    def survey(self, limits: Limits) -> int:
        """Before a step that no plan is trusted for. Return the least that state will take."""
        gc.collect()
        self.census.enroll(self._storages.scan_heap())
        nbytes = self.census.least_bytes()
        self.overflows = nbytes > _OVERFLOWING * limits.nbytes
        return nbytes

    def adopt(self) -> None:
        """Take over what another limit has put on the host, which this one cannot count."""
        for _, use, storage in self.census.everything():
            if (home := home_of(storage)) and (other := home.arena()) is not self.arena:
                del home
                self._mover.rehouse(storage, use)
                if other:
                    other.shrink()

    def make_way(self, limits: Limits) -> None:
        """State that is over the limit as a step begins would be that step's peak."""
        nbytes = total_bytes(x for _, x in self._on_device())
        self._send(self._on_device(), nbytes - _OVERFLOWING * limits.nbytes)

    def _on_device(self) -> Iterator[tuple[Use, torch.UntypedStorage]]:
        return ((use, x) for _, use, x in self.census.everything() if not home_of(x))

    def _send(
        self, left: Iterator[tuple[Use, torch.UntypedStorage]], nbytes: float
    ) -> bool:
        """Move so many bytes of ``left`` to the host. Return whether there were as many."""
        while nbytes > 0 and (found := next(left, None)):
            use, storage = found
            nbytes -= self._mover.move(storage, use) * storage.nbytes()
        return nbytes <= 0

    def away(self) -> Away:
        """What the host had in the step that has ended."""
        inventory, none = self.census.inventory(), frozenset[int]()
        sent = frozenset(i for i in inventory.gradient_order if i in self._sent)
        gradients = Prices(inventory, {}, self._limits.device).of(none, sent, none).away
        nbytes = self.arena.bytes_of[Use.WEIGHTS] + self.arena.bytes_of[Use.OPTIMIZER]
        return gradients._replace(lasting_bytes=nbytes - self._fetcher.buffer_bytes)

    def keep_to(self, placement: Placement) -> None:
        """Between steps. What leaves makes room for what comes, on either side."""
        wanted = dict(zip(USES, placement.content))
        leaving, coming = [], []
        for number, use, storage in self.census.everything():
            if (number in wanted[use]) != bool(home_of(storage)):
                (coming if home_of(storage) else leaving).append((storage, use))
        if self._fetcher.buffer_bytes > 2 * placement.buffer_bytes or coming:
            self._fetcher.use_buffer(None)
        has_moved = bool(leaving or coming)
        while True:
            while leaving and self._mover.move(*leaving[-1]):
                leaving.pop()
            if not coming:
                break
            self._mover.move(*coming.pop())
        if has_moved:
            self._compact()
            self._storages.allocator.release_cache()
        if has_moved or not placement.gradients:
            self.arena.shrink()
        self._have_buffer(placement.buffer_bytes)

    def _compact(self) -> None:
        """Fill the gaps that others have left, so that the last slabs can be given back."""
        found = ((home_of(x), use, x) for _, use, x in self.census.everything())
        positions = [(self.arena.position(a), use, x) for a, use, x in found if a]
        for _, use, storage in sorted(positions, key=lambda x: -x[0]):
            if self.arena.fits_earlier(home_of(storage)):  # type: ignore[arg-type]
                self._mover.rehouse(storage, use)

    @contextlib.contextmanager
    def step(
        self,
        tracker: Tracker | None,
        limits: Limits,
        placement: Placement,
        is_measured: bool,
    ) -> Iterator[None]:
        """A tracked step keeps to the limit by moving more than ``placement`` says."""
        self._tracker, self._limits = tracker, limits
        self._is_unplanned = is_measured and self.overflows
        self._sent = sent = (
            range(sys.maxsize) if self._is_unplanned else placement.gradients
        )
        self._most_bytes = limits.nbytes - limits.margin_bytes
        if limits.device.caches_blocks:
            self._most_bytes -= limits.least_unused_bytes
        elif self._is_unplanned:
            self._most_bytes -= int(_FOR_PROBES * limits.nbytes)
        with contextlib.ExitStack() as self._stack:
            if tracker and tracker.room:
                tracker.room.spill = self._spill
                tracker.before_write = self._fetcher.before_write
            for number, weight in self.census.weights().items():
                if weight.requires_grad and (tracker or number in sent):
                    hook = functools.partial(self._after_gradient, number)
                    handle = weight.register_post_accumulate_grad_hook(hook)
                    self._stack.enter_context(handle)
            self._stack.enter_context(
                register_optimizer_step_pre_hook(self._before_update)
            )
            settle = torch.compiler.disable(lambda *_: self._settle())
            self._stack.enter_context(register_optimizer_step_post_hook(settle))
            self._hooked: set[int] = set()
            self._is_open, self._is_short = True, False
            try:
                yield
            except BaseException:
                self._recover()
                raise
            finally:
                self._is_open, self._tracker = False, None
                self._passes.clear()
                self._settle()
                self.census.end_step()

    @contextlib.contextmanager
    def _moving(self) -> Iterator[None]:
        """The ops that move things must not have others moved in their midst."""
        outer, self._is_moving = self._is_moving, True
        try:
            with torch._C.DisableTorchFunction():
                yield
        finally:
            self._is_moving = outer

    def _settle(self) -> None:
        with self._moving():
            self._fetcher.stop()
            self._traffic.finish()

    def _recover(self) -> None:
        self._link.synchronize()
        with self._moving():
            self._fetcher.stop()
            self._traffic.abandon()
            for *_, storage in self.census.everything():
                send_home(storage)

    def _used_bytes(self, most_bytes: int) -> int:
        """Blocks that weights have left are of little use to a step, so they count."""
        storages, allocator = self._storages, self._storages.allocator
        if not (self._is_unplanned and (stats := allocator.statistics())):
            return storages.live_bytes
        if stats.reserved_bytes > most_bytes:
            allocator.release_cache()
            stats = allocator.statistics() or stats
        return stats.reserved_bytes

    def _spill(self, nbytes: int) -> None:
        most_bytes, storages = self._most_bytes - nbytes, self._storages
        if self._is_moving or self._used_bytes(most_bytes) <= most_bytes:
            return
        with self._moving():
            self._traffic.finish_leaving()
            left = self._on_device()
            while (over_bytes := self._used_bytes(most_bytes) - most_bytes) > 0:
                if not self._send(left, over_bytes + _MORE * self._most_bytes):
                    self._is_short |= storages.live_bytes > most_bytes
                    return

    def _have_buffer(self, nbytes: int) -> None:
        if nbytes <= (old_bytes := self._fetcher.buffer_bytes):
            return
        with self._moving():
            self._fetcher.use_buffer(None)
            self._storages.moved_bytes -= old_bytes
        if self._tracker:
            self._tracker.make_room(nbytes)
        with self._moving():
            self._fetcher.use_buffer(self._mover.allocate(nbytes, Use.FETCHED))
            self._storages.moved_bytes += nbytes

    def _weights(self, numbers: tuple[int, ...]) -> Weights:
        return Weights(list(self.census.weights(numbers).values()), self.arena.device)

    def _fetch(self, numbers: tuple[int, ...], is_backward: bool) -> bool:
        """Return whether a call has begun, that ``_fetcher.end`` must end."""
        if not (self._is_open and self.arena.bytes_of[Use.WEIGHTS]):
            return False
        while (own := self._weights(numbers)).nbytes and not self._fetcher.is_running(
            own
        ):
            others = map(self._weights, self.census.neighbors(numbers, is_backward))
            upcoming = next((x for x in others if x.nbytes), None)
            nbytes = own.nbytes + (upcoming.nbytes if upcoming else 0)
            if nbytes <= self._fetcher.buffer_bytes:
                with self._moving():
                    self._fetcher.begin(own, upcoming)
                return True
            self._have_buffer(nbytes)  # More weights may leave for it.
        return False

    def _end(self, has_begun: bool) -> None:
        with self._moving():
            if has_begun:
                self._fetcher.end()

    @contextlib.contextmanager
    def forward(
        self, stage: StageId | None, values: Iterable[Any], nbytes: int = 0
    ) -> Iterator[tuple[int, ...]]:
        """Around a call that is about to allocate ``nbytes``. It gives its weights' numbers."""
        if numbers := self.census.enroll(values):
            self.census.note_call(numbers, stage)
        if self._tracker:
            self._tracker.make_room(nbytes)
        has_begun = bool(numbers) and self._fetch(numbers, False)
        try:
            yield numbers
        finally:
            self._end(has_begun)

    def before_backward(self, numbers: tuple[int, ...], adds: bool = False) -> bool:
        """``adds`` says that ``follow`` has hooked the call, and will see it end."""
        if not (self._is_open and numbers):
            return False
        self._last_backward = numbers
        self._settle_after_pass()
        due = (
            i
            for i in numbers
            if adds and i in self._sent and not self.census.is_late(i)
        )
        with self._moving():
            self._traffic.before_call(self.census.weights(due).values())
        return self._fetch(numbers, True)

    def follow(self, node: Any, numbers: tuple[int, ...]) -> None:
        """``node`` is that of the call. No other hook may be on it yet."""
        has_begun = False

        def before(_: Any) -> None:
            nonlocal has_begun
            has_begun = self.before_backward(numbers, adds=True)

        def after(*_: Any) -> None:
            self._end(has_begun)
            with self._moving():
                self._traffic.after_call()

        node.register_prehook(before)
        node.register_hook(after)

    def _settle_after_pass(self) -> None:
        if (task := torch._C._current_graph_task_id()) not in (-1, *self._passes):
            self._passes.add(task)
            torch.autograd.Variable._execution_engine.queue_callback(self._settle)

    def _after_gradient(self, number: int, weight: Any) -> None:
        self.census.note_gradient(number, weight, self._last_backward)
        if number in self._sent:
            self._settle_after_pass()
            with self._moving():
                self._traffic.send(weight)

    @torch.compiler.disable
    def _before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._settle()
        if id(optimizer) not in self._hooked and has_parts(optimizer):
            self._hooked.add(id(optimizer))
            # It must come after the user's own, which may change the gradients.
            self._stack.enter_context(optimizer.register_step_pre_hook(self._update))

    @torch.compiler.disable
    def _update(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if self._tracker:
            weights = (x for group in optimizer.param_groups for x in group["params"])
            nbytes = sum(tensor_bytes(x) for x in weights if x.requires_grad)
            nbytes *= _UPDATE if optimizer.state else _FIRST_UPDATE
            self._updates_in_parts |= (
                self._storages.live_bytes + nbytes > self._most_bytes
            )
        if self.census.is_sharded or not (
            self._updates_in_parts or self.arena.bytes_of.total()
        ):
            return None
        return step_in_parts(self._mover, int(_PART * self._most_bytes), args, kwargs)
