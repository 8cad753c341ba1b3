"""What a device says about its own memory, and what its allocator can be told."""

import os
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch


_T = TypeVar("_T")


class Statistics(NamedTuple):
    allocated_bytes: int
    # The most ever allocated. It is the user's to reset.
    highest_bytes: int
    # All that it holds, in use or not.
    reserved_bytes: int
    # The sum of all allocations so far, and how often it had to give back free blocks.
    traffic_bytes: int = 0
    retries: int = 0
    # How many segments it has given back to the driver, for anyone's reason.
    frees: int = 0


class Allocator:
    """The caching allocator of one device, if that has any."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)

    @property
    def _is_native_cuda(self) -> bool:
        is_cuda = self._device.type == "cuda"
        return is_cuda and torch.cuda.get_allocator_backend() == "native"

    def statistics(self) -> Statistics | None:
        read = getattr(self._module, "memory_stats_as_nested_dict", None)
        if not (stats := read and read(self._device)):
            return None
        allocated = stats["allocated_bytes"]["all"]
        return Statistics(
            allocated["current"],
            allocated["peak"],
            stats["reserved_bytes"]["all"]["current"],
            allocated["allocated"],
            stats.get("num_alloc_retries", 0),
            stats.get("num_device_free", 0),
        )

    def obtainable_bytes(self) -> int | None:
        """The most that it could hold now, if the device says."""
        module, device = self._module, self._device
        if not hasattr(module, "mem_get_info"):
            return None
        # Neither the driver's own memory nor that of other processes is free.
        free_bytes, total = module.mem_get_info(device)
        share = getattr(module, "get_per_process_memory_fraction", lambda _: 1)(device)
        return min(free_bytes + module.memory_reserved(device), int(share * total))

    def bytes_below(self, nbytes: int) -> int | None:
        """What it may yet reserve, if its device is the current accelerator."""
        module, device = self._module, self._device
        if device.type == "cpu" or module.current_device() != device.index:
            return None
        return nbytes - module.memory_reserved(device)

    def largest_free_segment_bytes(self) -> int:
        """After a step, that of its largest tensor. One that can expand does not count."""
        sizes = (
            segment["total_size"]
            for segment in (
                torch.cuda.memory_snapshot() if self._is_native_cuda else ()
            )
            if segment["device"] == self._device.index
            and not (segment["allocated_size"] or segment["is_expandable"])
        )
        return max(sizes, default=0)

    def release_cache(self) -> None:
        """Give back the free blocks, whose sizes suit the plans that ran so far."""
        if hasattr(self._module, "empty_cache"):
            self._module.empty_cache()

    def ceiling(self, nbytes: int) -> "Ceiling | None":
        return Ceiling(self._device, nbytes) if self._is_native_cuda else None


class LargestBlocks:
    """
    Keeps the blocks in an allocator's cache from being those of a smaller batch.

    Such blocks are of no use to a larger one, which would reserve all that it needs beside
    them. A smaller batch does fit in a larger one's, so they are given back only a few times.
    """

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        # By graph, the largest call since the count of frees was this.
        self._volumes: dict[str, int] = {}
        self._frees = 0

    def before_batch(self, graph: str, volume: int, most_bytes: int) -> None:
        """The cache is kept if the allocator holds no more than ``most_bytes``."""
        if (stats := self._allocator.statistics()) is None:
            return
        if stats.frees != self._frees:
            self._volumes = {}
        if volume > self._volumes.get(graph, 0):
            if stats.reserved_bytes > most_bytes:
                self._allocator.release_cache()
                stats = self._allocator.statistics() or stats
            self._volumes[graph] = volume
        self._frees = stats.frees


def fullest_device() -> torch.device:
    """The accelerator on which this process has allocated the most, or else the CPU."""
    totals = {torch.device("cpu"): 0}
    accelerator = torch.accelerator.current_accelerator()
    module = accelerator and torch.get_device_module(accelerator)
    if accelerator and getattr(module, "is_initialized", bool)():
        for index in range(torch.accelerator.device_count()):
            stats = Allocator(
                device := torch.device(accelerator.type, index)
            ).statistics()
            totals[device] = stats.allocated_bytes if stats else 0
    return max(totals, key=totals.__getitem__)


def total_bytes(device: torch.device) -> int:
    """Of an accelerator."""
    return torch.get_device_module(device).get_device_properties(device).total_memory


def settings() -> tuple[str | None, ...]:
    """They decide how much it fragments."""
    return tuple(map(os.getenv, ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")))


class Ceiling:
    """
    Has CUDA's allocator give back free blocks before it reserves more than ``nbytes``.

    It does so for its share of the device, but raises if that is not enough. So the share
    is lowered only for calls that can be made again, and not after one has had to be.
    """

    def __init__(self, device: torch.device, nbytes: int) -> None:
        self._device, self._share = device, nbytes / total_bytes(device)
        self._users_share = torch.cuda.get_per_process_memory_fraction(device)

    @property
    def is_lowered(self) -> bool:
        return self._share < self._users_share

    def call(self, function: Callable[[], _T], is_random: bool = False) -> _T:
        state = torch.cuda.get_rng_state(self._device) if is_random else None
        torch.cuda.set_per_process_memory_fraction(self._share, self._device)
        try:
            return function()
        except torch.OutOfMemoryError:
            self._share = self._users_share
        finally:
            torch.cuda.set_per_process_memory_fraction(self._users_share, self._device)
        if state is not None:
            torch.cuda.set_rng_state(state, self._device)
        return function()
