"""
Lets a storage live in host memory while its tensors stay the device's.

Kernels address pinned memory as they do their own, only more slowly. So a storage leaves by
exchanging its data pointer for one into the arena. Every tensor and view of it stays valid for
any code, in a step or outside of one, and holds the only copy of its values. Whatever brings
it to the device for a while does so for speed alone.
"""

from __future__ import annotations

import contextlib
from typing import Any, TYPE_CHECKING

import torch
from ..trace.storages import mark_as_pooled, storages_of
from .pool import as_bytes


if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from ..trace.storages import LiveStorages, Use
    from .arena import Arena, Block
    from .link import Link


# A smaller one, such as the count of an optimizer's steps, is not worth a copy.
_LEAST_BYTES = 2**10


def can_move(device: torch.device) -> bool:
    """PyTorch 2.11 cannot exchange the data of two storages."""
    has_swap = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
    return has_swap and device.type in ("cpu", "cuda")


def home_of(storage: torch.UntypedStorage) -> Block | None:
    return vars(storage).get("_home")


def movable(values: Iterable[Any], device: torch.device) -> list[torch.UntypedStorage]:
    """The storages of these tensors that are on the host, or could be."""
    found = {x._cdata: x for x in storages_of(values, with_pooled=True)}
    return [
        storage
        for storage in found.values()
        if storage.device == device
        # Something else, such as a numpy array, has the address of one that is not resizable.
        and (
            home_of(storage)
            or (storage.resizable() and storage.nbytes() >= _LEAST_BYTES)
        )
    ]


def storage_over(nbytes: torch.Tensor, device: torch.device) -> torch.UntypedStorage:
    """It does not own them."""
    if device.type == "meta":
        return torch.UntypedStorage(len(nbytes), device=device)
    address = nbytes.data_ptr()
    return torch._C._construct_storage_from_data_pointer(address, device, len(nbytes))  # type: ignore[return-value]


def swap(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    first._swap_data_ptr_(second)  # type: ignore[attr-defined]


def send_home(storage: torch.UntypedStorage) -> None:
    """If an interrupt has left it on the device, in the middle of a move."""
    if (home := home_of(storage)) and storage.data_ptr() != home.bytes().data_ptr():
        home.bytes().copy_(as_bytes(storage))
        swap(storage, storage_over(home.bytes(), storage.device))
        mark_as_pooled(storage)


class Transfer:
    """A copy that has begun. Until ``finish``, the storage is where it was."""

    def __init__(
        self, mover: Mover, storage: torch.UntypedStorage, use: Use, block: Block
    ) -> None:
        self._mover, self._storage, self._use, self._block = mover, storage, use, block
        self._arrival = None
        if home_of(storage):
            self._arrival = mover.allocate(storage.nbytes(), use).untyped_storage()
        self.start()

    def start(self) -> None:
        """Again, if the storage has been written since."""
        link, host = self._mover.link, self._block.bytes()
        if self._arrival is None:
            link.record_reader(self._storage)
            pair = host, as_bytes(self._storage)
        else:
            pair = as_bytes(self._arrival), host
        self._stream, self._event = link.current_stream(), link.start([pair])

    def wait(self) -> None:
        for stream in {self._stream, self._mover.link.current_stream()}:
            stream.wait_event(self._event)

    def finish(self) -> None:
        storage, storages = self._storage, self._mover.storages
        self.wait()
        if self._arrival is None:
            # The block must outlive the pointer, wherever an interrupt comes.
            vars(storage)["_home"] = self._block
            swap(storage, storage_over(self._block.bytes(), storage.device))
            mark_as_pooled(storage)
            if storages:
                storages.has_left(storage)
        else:
            swap(storage, self._arrival)
            del vars(storage)["_home"], self._arrival
            mark_as_pooled(storage, False)
            if storages:
                storages.has_come(storage, self._use)


class Mover:
    """``storages`` is told of each move."""

    def __init__(
        self, link: Link, arena: Arena, storages: LiveStorages | None = None
    ) -> None:
        self.link, self.arena, self.storages = link, arena, storages

    def allocate(self, nbytes: int, use: Use) -> torch.Tensor:
        empty = torch.empty(nbytes, dtype=torch.uint8, device=self.arena.device)
        if self.storages and (
            entry := self.storages.note(empty.untyped_storage(), use)
        ):
            self.storages.move(entry, use)
        return empty

    def start(self, storage: torch.UntypedStorage, use: Use) -> Transfer | None:
        """To the side that it is not on. None if the host has no room."""
        block = home_of(storage) or self.arena.take(storage.nbytes(), use)
        return Transfer(self, storage, use, block) if block else None

    def move(self, storage: torch.UntypedStorage, use: Use) -> bool:
        """At once, whichever streams use it. False if the host has no room."""
        self.link.synchronize()
        if transfer := self.start(storage, use):
            self.link.synchronize()
            transfer.finish()
        return bool(transfer)

    def rehouse(self, storage: torch.UntypedStorage, use: Use) -> None:
        """From its place on the host to the first that this arena has, or else to the device."""
        for _ in range(2):
            self.move(storage, use)

    @contextlib.contextmanager
    def on_device(self, storage: torch.UntypedStorage) -> Iterator[None]:
        """For ops on the current stream that pass over it several times, and write to it."""
        host: Any = home_of(storage)
        own = torch.empty(storage.nbytes(), dtype=torch.uint8, device=storage.device)
        own.copy_(host.bytes(), non_blocking=True)
        swap(storage, own.untyped_storage())
        try:
            yield
        finally:
            host.bytes().copy_(as_bytes(storage), non_blocking=True)
            swap(storage, own.untyped_storage())
