"""
Sends gradients to the host as backward makes them, beside the next call's backward.

One that is there already comes back during its own call's backward, to be added to. When
backward ends, all have arrived.
"""

from __future__ import annotations

from typing import NamedTuple, TYPE_CHECKING

import torch
from torch._functorch._activation_checkpointing.analysis.ops import tensor_bytes
from ..trace.storages import is_plain, Use
from .homes import home_of, movable


if TYPE_CHECKING:
    from collections.abc import Iterable

    from .homes import Mover, Transfer


def storage_of_gradient(weight: torch.Tensor) -> torch.UntypedStorage | None:
    """None if it cannot move, as a view of one of DDP's buckets cannot."""
    grad = weight.grad
    if grad is None or not is_plain(grad) or grad.layout != torch.strided:
        return None
    storage = grad.untyped_storage()
    is_whole = storage.nbytes() == tensor_bytes(grad)
    return storage if is_whole and movable([grad], storage.device) else None


class _Trip(NamedTuple):
    transfer: Transfer
    gradient: torch.Tensor
    version: int

    @property
    def is_stale(self) -> bool:
        return self.gradient._version != self.version


class GradientTraffic:
    def __init__(self, mover: Mover) -> None:
        self._mover = mover
        # By the id of a gradient: those that left after the last call, and before it.
        self._newer: dict[int, _Trip] = {}
        self._older: dict[int, _Trip] = {}
        self._coming: dict[int, _Trip] = {}

    def _start(
        self, weight: torch.Tensor, is_away: bool, trips: dict[int, _Trip]
    ) -> None:
        storage, grad = storage_of_gradient(weight), weight.grad
        if (
            grad is not None
            and storage is not None
            and bool(home_of(storage)) == is_away
            and not any(id(grad) in x for x in (self._newer, self._older, self._coming))
            and (transfer := self._mover.start(storage, Use.GRADIENTS))
        ):
            trips[id(grad)] = _Trip(transfer, grad, grad._version)

    def send(self, weight: torch.Tensor) -> None:
        self._start(weight, False, self._newer)

    def before_call(self, weights: Iterable[torch.Tensor]) -> None:
        """Its backward is about to add to the gradients of these."""
        self._finish(self._older)
        self._older, self._newer = self._newer, {}
        for weight in weights:
            self._start(weight, True, self._coming)

    def after_call(self) -> None:
        self._finish(self._coming)
        self._finish(self._older)

    def finish_leaving(self) -> None:
        self._finish(self._older)
        self._finish(self._newer)

    def finish(self) -> None:
        self._finish(self._coming)
        self.finish_leaving()

    def abandon(self) -> None:
        """Each gradient stays where it is. No copy may be running."""
        self._newer, self._older, self._coming = {}, {}, {}

    def _finish(self, trips: dict[int, _Trip]) -> None:
        while trips:
            _, trip = trips.popitem()
            if trip.is_stale:
                trip.transfer.start()
            trip.transfer.finish()
