"""
Moves tensors to host memory and back, on a stream of its own. It copies whole storages, so
views and strides come back as they were.

The device's memory belongs to compute streams throughout. A copy waits for what the stream
that sent the tensor has been given, and that stream waits for the copy before the memory is
freed. ``record_stream`` on the link's stream would free it at a time that no plan can foresee.

A tensor comes back into a block of the stream that sent it, where its backward will run.
Any other stream that reads it waits for the copy too, and is recorded with the allocator.
"""

from __future__ import annotations

import weakref
from typing import Any, TYPE_CHECKING

import torch
from torch.utils._mode_utils import no_dispatch
from ..trace.storages import check_unchanged, is_plain, Shell, storages_of
from .pool import as_bytes


if TYPE_CHECKING:
    from collections.abc import Iterable

    from .pool import Extents, HostPool


class Link:
    """The copies of one device. One stream orders them, and so the reuse of host bytes."""

    def __init__(self, device: torch.device, pool: HostPool) -> None:
        self.device, self.pool = device, pool
        self._module = torch.get_device_module(device)
        self._stream = self._module.Stream(device)
        self._slots: weakref.WeakValueDictionary[int, Slot] = (
            weakref.WeakValueDictionary()
        )

    def can_hold(self, value: Any) -> bool:
        return (
            is_plain(value)
            and value.device == self.device
            and value.layout == torch.strided
            and not (value.is_nested or value.is_quantized or value.is_inference())
            and not (value.is_conj() or value.is_neg())
            and any(storage.nbytes() for storage in storages_of([value]))
        )

    def hold(self, tensor: torch.Tensor, is_checked: bool = True) -> Held:
        storage = tensor.untyped_storage()
        slot = self._slots.get(storage._cdata)
        if slot is None or not slot.stands_for(storage, tensor._version):
            slot = self._slots[storage._cdata] = Slot(self, storage, tensor._version)
        self.record_reader(storage)
        return Held(slot, tensor, is_checked)

    def current_stream(self) -> Any:
        return self._module.current_stream(self.device)

    def on_stream(self, stream: Any) -> Any:
        return self._module.stream(stream)

    def record_reader(self, storage: torch.UntypedStorage) -> None:
        """
        Once it is freed, have its block wait for the current stream. The allocator ignores
        this for the stream that owns the block, which only it knows.
        """
        if self.device.type != "cpu":
            with no_dispatch():  # By its schema, a mode would take it for a write.
                as_bytes(storage).record_stream(self.current_stream())

    def copy(
        self, storage: torch.UntypedStorage, extents: Extents, to_host: bool
    ) -> Any:
        """Start it after what the current stream has been given, and return its event."""
        parts = self.pool.parts(extents)
        pieces = as_bytes(storage).split([len(part) for part in parts])
        return self.start(zip(parts, pieces) if to_host else zip(pieces, parts))

    def start(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> Any:
        """Likewise for copies to the first of each pair, from the second."""
        self._stream.wait_stream(self.current_stream())
        with self.on_stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return self._stream.record_event()

    def wait_for(self, event: Any) -> None:
        """Later copies start after it."""
        self._stream.wait_event(event)

    def synchronize(self) -> None:
        """Wait for all streams of the device."""
        self._module.synchronize(self.device)


class Slot:
    """One storage, wherever it is. All tensors that are held in it share it."""

    def __init__(self, link: Link, storage: torch.UntypedStorage, version: int) -> None:
        self.nbytes = storage.nbytes()
        self._link, self._version = link, version
        self._storage: torch.UntypedStorage | None = storage
        self._original = weakref.ref(storage)
        self._extents: Extents | None = None
        # The stream that sent it.
        self._sender: Any = None
        # The event of the latest copy, and the streams that have waited for it.
        self._copy: tuple[Any, set[Any]] | None = None

    def __del__(self) -> None:
        self.release()
        self._link.pool.give_back(self._extents or [])

    def stands_for(self, storage: torch.UntypedStorage, version: int) -> bool:
        return self._original() is storage and version == self._version

    def send(self) -> None:
        """If the host has no room for it, it stays."""
        if self._extents is None and self._storage is not None:
            self._extents = self._link.pool.take(self.nbytes)
            if self._extents:
                self._sender = self._link.current_stream()
                self._start_copy(to_host=True)

    def release(self) -> torch.UntypedStorage | None:
        """Let go of the device's bytes if the host has them, and return them."""
        if self._copy is None or self._storage is None:
            return None
        self._wait(self._sender)
        storage, self._storage = self._storage, None
        return storage

    def fetch(self) -> None:
        if self._storage is None:
            self._storage = self._original()  # Something else may have kept it.
        if self._storage is None:
            with self._link.on_stream(self._sender):
                empty = torch.empty(
                    self.nbytes, dtype=torch.uint8, device=self._link.device
                )
                self._storage = empty.untyped_storage()
                self._start_copy(to_host=False)

    def storage(self) -> Any:
        self.fetch()
        self._wait(self._link.current_stream())
        self._link.record_reader(self._storage)  # type: ignore[arg-type]
        return self._storage

    def _start_copy(self, to_host: bool) -> None:
        event = self._link.copy(self._storage, self._extents, to_host)  # type: ignore[arg-type]
        self._copy = event, set()

    def _wait(self, stream: Any) -> None:
        if self._copy:
            event, waited = self._copy
            if stream not in waited:
                stream.wait_event(event)
                waited.add(stream)


class Held:
    """What stands in for a tensor. Calling it gives the tensor back."""

    def __init__(self, slot: Slot, tensor: torch.Tensor, is_checked: bool) -> None:
        self.slot, self._shell, self._is_checked = slot, Shell(tensor), is_checked

    def __call__(self) -> torch.Tensor:
        shell = self._shell
        if self._is_checked:
            check_unchanged(shell.shape, shell.version, shell.first_version)
        return shell.over(self.slot.storage())
