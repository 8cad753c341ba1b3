"""
Brings the weights that live on the host to the device, one call ahead of their use.

Two calls' weights are there at a time, at the two ends of one buffer. A weight's storage
points into that only while its call runs, so all other code sees the host's copy.
"""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

from .arena import aligned
from .homes import home_of, movable, storage_over, swap
from .pool import part_of


if TYPE_CHECKING:
    from collections.abc import Sequence

    import torch
    from .link import Link


class Weights:
    """Those of one call that are on the host."""

    def __init__(self, tensors: Sequence[torch.Tensor], device: torch.device) -> None:
        self._tensors = tensors
        self.storages = list(filter(home_of, movable(tensors, device)))
        self.nbytes = sum(aligned(storage.nbytes()) for storage in self.storages)
        self.keys = {storage._cdata for storage in self.storages}
        self._versions = self._read_versions()

    def _read_versions(self) -> list[int]:
        return [0 if x.is_inference() else x._version for x in self._tensors]

    @property
    def are_written(self) -> bool:
        return self._versions != self._read_versions()


class _Fetched:
    def __init__(
        self, link: Link, weights: Weights, own: torch.Tensor, is_low: bool
    ) -> None:
        self.weights, self.is_low = weights, is_low
        buffer = own.untyped_storage()  # A tensor may be of another inference mode.
        start, self.pairs = 0 if is_low else buffer.nbytes() - weights.nbytes, []
        for storage in weights.storages:
            host: Any = home_of(storage)
            part = part_of(buffer, start, storage.nbytes())
            self.pairs.append((part, host.bytes()))
            start += aligned(storage.nbytes())
        self.event = link.start(self.pairs)
        # While they are in use: each storage, and what has its pointer to the host.
        self.swapped: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []


class Fetcher:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._buffer: Any = None  # Of bytes.
        self._running: _Fetched | None = None
        self._ahead: _Fetched | None = None
        # The storages that were seen to be written, as no version counter may show.
        self._written: set[int] = set()

    @property
    def buffer_bytes(self) -> int:
        return 0 if self._buffer is None else len(self._buffer)

    def use_buffer(self, buffer: torch.Tensor | None) -> None:
        self.stop()
        self._link.synchronize()
        self._buffer = buffer

    def is_running(self, weights: Weights) -> bool:
        return self._running is not None and self._running.weights.keys == weights.keys

    def begin(self, weights: Weights, upcoming: Weights | None) -> None:
        """The buffer has room for both."""
        self.end()
        own, self._ahead = self._ahead, None
        if not own or own.weights.keys != weights.keys or own.weights.are_written:
            own = _Fetched(self._link, weights, self._buffer, True)
        if upcoming and upcoming.keys.isdisjoint(self._written | weights.keys):
            self._ahead = _Fetched(self._link, upcoming, self._buffer, not own.is_low)
        self._running, self._stream = own, self._link.current_stream()
        self._stream.wait_event(own.event)
        for storage, (part, _) in zip(weights.storages, own.pairs):
            swap(storage, other := storage_over(part, storage.device))
            own.swapped.append((storage, other))

    def end(self) -> None:
        if (own := self._running) is None:
            return
        if own.weights.are_written or own.weights.keys & self._written:
            with self._link.on_stream(self._stream):
                for part, host in own.pairs:
                    host.copy_(part, non_blocking=True)
        self._link.wait_for(self._stream.record_event())
        while own.swapped:
            swap(*own.swapped.pop())
        self._running = None

    def stop(self) -> None:
        """What comes next may change any weight."""
        self.end()
        if ahead := self._ahead:
            self._link.current_stream().wait_event(ahead.event)
            self._ahead = None

    def before_write(self, storage: torch.UntypedStorage) -> None:
        if (ahead := self._ahead) and storage._cdata in ahead.weights.keys:
            self._written.add(storage._cdata)
            self._link.current_stream().wait_event(ahead.event)
            self._ahead = None
        elif self._running and storage._cdata in self._running.weights.keys:
            self._written.add(storage._cdata)
