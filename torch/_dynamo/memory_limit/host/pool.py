"""Host memory for offloaded tensors, which is allocated once and counted as it is taken."""

import bisect
import mmap
import threading

import torch
from torch.utils._mode_utils import no_dispatch
from ..trace.storages import mark_as_pooled


# The (start, stop) of each part, among the bytes of all slabs in a row.
Extents = list[tuple[int, int]]

# A pool has at least so many slabs, so the last one that does not fit is little.
_SLABS = 64
_SLAB_BYTES = 2**12, 2**30


def host_bytes_for(nbytes: int) -> int:
    """The limit under which a pool holds at least ``nbytes``."""
    return nbytes + max(-(-nbytes // (_SLABS - 1)), _SLAB_BYTES[0])


def merge_into(free: Extents, returned: Extents) -> None:
    """``free`` is in order, and stays so. ``returned`` is emptied."""
    while returned:
        start, stop = returned.pop()
        at = bisect.bisect(free, (start, stop))
        if at < len(free) and free[at][0] == stop:
            stop = free.pop(at)[1]
        if at and free[at - 1][1] == start:
            start = free.pop(at := at - 1)[0]
        free.insert(at, (start, stop))


class HostPool:
    """
    The pinned allocator rounds a size up to a power of two, which can take nearly twice a
    tensor's bytes. So this asks it only for equal slabs of such a size, and spreads a
    tensor over whatever parts of them are free. No byte is lost between tensors.
    """

    def __init__(self, limit_bytes: int, is_pinned: bool) -> None:
        least, most = _SLAB_BYTES
        nbytes = min(max(limit_bytes // _SLABS, least), most)
        self.slab_bytes = 1 << (nbytes.bit_length() - 1)
        self.capacity_bytes = limit_bytes // self.slab_bytes * self.slab_bytes
        # Why that had to be lowered, if it had.
        self.failure: str | None = None
        self.lent_bytes = 0
        self._is_pinned = is_pinned
        self._slabs: list[torch.UntypedStorage] = []
        self._free: Extents = [(0, self.capacity_bytes)]
        # Any thread, and the collector in the middle of a call, may give back.
        self._returned: Extents = []
        self._lock = threading.Lock()

    @property
    def held_bytes(self) -> int:
        return len(self._slabs) * self.slab_bytes

    @property
    def taken_bytes(self) -> int:
        return self.held_bytes + self.lent_bytes

    def take(self, nbytes: int) -> Extents | None:
        """The lowest bytes that are free, or None if there are too few."""
        with self._lock:
            merge_into(self._free, self._returned)
            taken, free = [], []
            for start, stop in self._free:
                if size := min(nbytes, stop - start):
                    taken.append((start, start + size))
                    nbytes -= size
                if start + size < stop:
                    free.append((start + size, stop))
            end = taken[-1][1] if taken else 0
            if nbytes or end > self._own_capacity_bytes:
                return None
            while self.held_bytes < end:
                if (slab := self._try_slab(self.slab_bytes)) is None:
                    return None
                self._slabs.append(slab)
            self._free = free
            return taken

    @property
    def _own_capacity_bytes(self) -> int:
        nbytes = self.capacity_bytes - self.lent_bytes
        return nbytes // self.slab_bytes * self.slab_bytes

    def keep_to(self, nbytes: int) -> None:
        """Lower the limit, but not below what is held."""
        nbytes = max(nbytes, self.taken_bytes)
        self.capacity_bytes = end = min(self.capacity_bytes, nbytes)
        parts = ((start, min(stop, end)) for start, stop in self._free)
        self._free = [(start, stop) for start, stop in parts if start < stop]

    def give_back(self, extents: Extents) -> None:
        self._returned.extend(extents)

    def parts(self, extents: Extents) -> list[torch.Tensor]:
        """Their bytes in order, as one tensor for each slab that an extent touches."""
        parts = []
        for start, stop in extents:
            while start < stop:
                index, offset = divmod(start, self.slab_bytes)
                size = min(stop - start, self.slab_bytes - offset)
                parts.append(as_bytes(self._slabs[index])[offset : offset + size])
                start += size
        return parts

    def shrink(self, nbytes: int) -> None:
        """Give the system the slabs that are not needed to hold ``nbytes``."""
        with self._lock:
            merge_into(self._free, self._returned)
            start, stop = self._free[-1] if self._free else (0, 0)
            used_bytes = start if stop == self.capacity_bytes else self.capacity_bytes
            count = -(-max(nbytes, used_bytes) // self.slab_bytes)
            if count < len(self._slabs):
                del self._slabs[count:]
                self._empty_cache()

    def lend(self, nbytes: int) -> torch.UntypedStorage | None:
        """A slab of another size, which counts toward the limit until it is taken back."""
        if self.taken_bytes + nbytes > self.capacity_bytes:
            self.shrink(0)
        with self._lock:
            if self.taken_bytes + nbytes > self.capacity_bytes:
                return None
            if (slab := self._try_slab(nbytes)) is not None:
                self.lent_bytes += nbytes
            return slab

    def take_back(self, nbytes: int) -> None:
        """Slabs of so many bytes that were lent have been freed."""
        self.lent_bytes -= nbytes
        if nbytes:
            self._empty_cache()

    def _empty_cache(self) -> None:
        if self._is_pinned and hasattr(torch._C, "_host_emptyCache"):
            torch._C._host_emptyCache()

    def _try_slab(self, nbytes: int) -> torch.UntypedStorage | None:
        try:
            return self._new_slab(nbytes)
        except (RuntimeError, OSError) as error:
            self.failure = str(error).partition("\n")[0]
            self.keep_to(0)
            return None

    def _new_slab(self, nbytes: int) -> torch.UntypedStorage:
        if self._is_pinned:
            slab = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        else:  # Where the CPU is the device, this is no part of what it has allocated.
            slab = torch.frombuffer(mmap.mmap(-1, nbytes), dtype=torch.uint8)
        mark_as_pooled(storage := slab.untyped_storage())
        return storage


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def part_of(storage: torch.UntypedStorage, start: int, nbytes: int) -> torch.Tensor:
    """No mode is shown it. A tracked step would spend longer on that than on the copy."""
    with no_dispatch():
        return as_bytes(storage)[start : start + nbytes]
