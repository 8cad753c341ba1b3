"""Host memory in which a tensor can live for many steps, and so has to be in one piece."""

from __future__ import annotations

import weakref
from collections import Counter
from typing import TYPE_CHECKING

import torch
from ..plan.placement import HOST_SLACK
from .pool import host_bytes_for, merge_into, part_of


if TYPE_CHECKING:
    from ..trace.storages import Use
    from .pool import Extents, HostPool


# As CUDA's allocator aligns its blocks. Kernels are chosen by that.
ALIGNMENT = 512
# A slab grows until tensors of one size leave this share of it, or the host has so few.
_WASTE, _SLABS = 0.03, 32


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def host_for_state(nbytes: int) -> int:
    """The limit under which the host holds so much."""
    return host_bytes_for(int(HOST_SLACK * nbytes))


def _power_of_two(nbytes: int) -> int:
    return 1 << max(nbytes - 1, 0).bit_length()


class _Slab:
    def __init__(self, storage: torch.UntypedStorage, device: torch.device) -> None:
        self.storage, self._device = storage, device
        self._free: Extents = [(0, storage.nbytes())]
        # Any thread, and the collector in the middle of a call, may give back.
        self.returned: Extents = []
        # No allocator knows which kernels still use it.
        weakref.finalize(self, self._retire, storage, device).atexit = False

    @staticmethod
    def _retire(_: torch.UntypedStorage, device: torch.device) -> None:
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    def take(self, nbytes: int) -> int | None:
        merge_into(self._free, self.returned)
        for index, (start, stop) in enumerate(self._free):
            if (end := start + nbytes) <= stop:
                self._free[index : index + 1] = [(end, stop)] * (end < stop)
                return start
        return None

    def has_room(self, nbytes: int) -> bool:
        merge_into(self._free, self.returned)
        return any(stop - start >= nbytes for start, stop in self._free)

    @property
    def is_empty(self) -> bool:
        merge_into(self._free, self.returned)
        return self._free == [(0, self.storage.nbytes())]


class Block:
    """It goes back to its slab when it dies."""

    def __init__(
        self, slab: _Slab, start: int, nbytes: int, use: Use, arena: Arena
    ) -> None:
        self.slab, self._start, self.nbytes = slab, start, nbytes
        self.arena, self._use, self._bytes_of = weakref.ref(arena), use, arena.bytes_of
        self._bytes_of[use] += nbytes

    def __del__(self) -> None:
        self._bytes_of[self._use] -= self.nbytes
        self.slab.returned.append((self._start, self._start + aligned(self.nbytes)))

    def bytes(self) -> torch.Tensor:
        return part_of(self.slab.storage, self._start, self.nbytes)


class Arena:
    """
    Its slabs count toward the limit of ``pool``. Their sizes are powers of two. ``device`` is
    that of the storages that live in it.
    """

    def __init__(self, pool: HostPool, device: torch.device) -> None:
        self.pool, self.device = pool, device
        self.bytes_of: Counter[Use] = Counter()
        self._slabs: list[_Slab] = []

    @property
    def free_bytes(self) -> int:
        """Of tensors that it could take, if it had all of the host's limit to itself."""
        return int(self.pool.capacity_bytes / HOST_SLACK) - self.bytes_of.total()

    def take(self, nbytes: int, use: Use) -> Block | None:
        """None if the host has no room."""
        for slab in self._slabs:
            if (start := slab.take(aligned(nbytes))) is not None:
                return Block(slab, start, nbytes, use, self)
        least_bytes = _power_of_two(size := aligned(nbytes))
        slab_bytes, most_bytes = (
            max(least_bytes, self.pool.slab_bytes),
            self.pool.capacity_bytes // _SLABS,
        )
        # Layers repeat, so more of this size are likely to follow.
        while slab_bytes % size > _WASTE * slab_bytes and 2 * slab_bytes <= most_bytes:
            slab_bytes *= 2
        while slab_bytes >= least_bytes:
            if (storage := self.pool.lend(slab_bytes)) is not None:
                self._slabs.append(_Slab(storage, self.device))
                return self.take(nbytes, use)
            slab_bytes //= 2
        return None

    def position(self, block: Block) -> int:
        """That of its slab. A block that another arena has made comes after all."""
        return [*self._slabs, block.slab].index(block.slab)

    def fits_earlier(self, block: Block) -> bool:
        earlier = self._slabs[: self.position(block)]
        return any(slab.has_room(aligned(block.nbytes)) for slab in earlier)

    def shrink(self) -> None:
        """Give the system the slabs that are empty."""
        empty_bytes = sum(x.storage.nbytes() for x in self._slabs if x.is_empty)
        self._slabs = [slab for slab in self._slabs if not slab.is_empty]
        self.pool.take_back(empty_bytes)
