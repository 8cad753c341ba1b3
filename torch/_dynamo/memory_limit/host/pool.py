"""Host memory for offloaded tensors, which is allocated once and counted as it is taken."""

import bisect
import mmap
import threading

import torch
from ..trace.storages import mark_as_pooled


# The (start, stop) of each part, among the bytes of all slabs in a row.
Extents = list[tuple[int, int]]

# A pool has at least so many slabs, so the last one that does not fit is little.
_SLABS = 64
_SLAB_BYTES = 2**12, 2**30


def host_bytes_for(nbytes: int) -> int:
    """The limit under which a pool holds at least ``nbytes``."""
    return nbytes + max(-(-nbytes // (_SLABS - 1)), _SLAB_BYTES[0])


class HostPool:
    """
    The pinned allocator rounds a size up to a power of two, which can take nearly twice a
    tensor's bytes. So this asks it only for equal slabs of such a size, and spreads a
    tensor over whatever parts of them are free. No byte is lost between tensors.
    """

    def __init__(self, limit_bytes: int, is_pinned: bool) -> None:
        least, most = _SLAB_BYTES
        nbytes = min(max(limit_bytes // _SLABS, least), most)
        self._slab_bytes = 1 << (nbytes.bit_length() - 1)
        self.capacity_bytes = limit_bytes // self._slab_bytes * self._slab_bytes
        # Why that had to be lowered, if it had.
        self.failure: str | None = None
        self._is_pinned = is_pinned
        self._slabs: list[torch.UntypedStorage] = []
        self._free: Extents = [(0, self.capacity_bytes)]
        # Any thread, and the collector in the middle of a call, may give back.
        self._returned: Extents = []
        self._lock = threading.Lock()

    @property
    def held_bytes(self) -> int:
        return len(self._slabs) * self._slab_bytes

    def take(self, nbytes: int) -> Extents | None:
        """The lowest bytes that are free, or None if there are too few."""
        with self._lock:
            self._merge()
            taken, free = [], []
            for start, stop in self._free:
                if size := min(nbytes, stop - start):
                    taken.append((start, start + size))
                    nbytes -= size
                if start + size < stop:
                    free.append((start + size, stop))
            if nbytes:
                return None
            while taken and self.held_bytes < taken[-1][1]:
                try:
                    self._slabs.append(self._new_slab())
                except (RuntimeError, OSError) as error:
                    self._keep_to_slabs(str(error).partition("\n")[0])
                    return None
            self._free = free
            return taken

    def _keep_to_slabs(self, failure: str) -> None:
        self.failure, self.capacity_bytes = failure, self.held_bytes
        parts = ((start, min(stop, self.held_bytes)) for start, stop in self._free)
        self._free = [(start, stop) for start, stop in parts if start < stop]

    def give_back(self, extents: Extents) -> None:
        self._returned.extend(extents)

    def parts(self, extents: Extents) -> list[torch.Tensor]:
        """Their bytes in order, as one tensor for each slab that an extent touches."""
        parts = []
        for start, stop in extents:
            while start < stop:
                index, offset = divmod(start, self._slab_bytes)
                size = min(stop - start, self._slab_bytes - offset)
                parts.append(as_bytes(self._slabs[index])[offset : offset + size])
                start += size
        return parts

    def shrink(self, nbytes: int) -> None:
        """Give the system the slabs that are not needed to hold ``nbytes``."""
        with self._lock:
            self._merge()
            start, stop = self._free[-1] if self._free else (0, 0)
            used_bytes = start if stop == self.capacity_bytes else self.capacity_bytes
            count = -(-max(nbytes, used_bytes) // self._slab_bytes)
            if count < len(self._slabs):
                del self._slabs[count:]
                if self._is_pinned and hasattr(torch._C, "_host_emptyCache"):
                    torch._C._host_emptyCache()

    def _merge(self) -> None:
        while self._returned:
            start, stop = self._returned.pop()
            at = bisect.bisect(self._free, (start, stop))
            if at < len(self._free) and self._free[at][0] == stop:
                stop = self._free.pop(at)[1]
            if at and self._free[at - 1][1] == start:
                start = self._free.pop(at := at - 1)[0]
            self._free.insert(at, (start, stop))

    def _new_slab(self) -> torch.UntypedStorage:
        nbytes = self._slab_bytes
        if self._is_pinned:
            slab = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        else:  # Where the CPU is the device, this is no part of what it has allocated.
            slab = torch.frombuffer(mmap.mmap(-1, nbytes), dtype=torch.uint8)
        mark_as_pooled(storage := slab.untyped_storage())
        return storage


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
