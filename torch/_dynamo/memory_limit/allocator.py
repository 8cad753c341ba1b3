"""What a device says about its own memory, and what its allocator can be told."""

import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple, Protocol, TypeVar

import torch
from . import machine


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


class Model(Protocol):
    """Stands for the allocator of a card that is not there."""

    def statistics(self) -> Statistics: ...

    def largest_free_segment_bytes(self) -> int: ...

    def release_cache(self) -> None: ...


# During a dry run, it answers for every device.
model: ContextVar[Model | None] = ContextVar("model", default=None)


def statistics(device: torch.device) -> Statistics | None:
    """Those of the caching allocator, if the device has one."""
    if own := model.get():
        return own.statistics()
    read = getattr(torch.get_device_module(device), "memory_stats_as_nested_dict", None)
    if not (stats := read and read(device)):
        return None
    allocated = stats["allocated_bytes"]["all"]
    return Statistics(
        allocated["current"],
        allocated["peak"],
        stats["reserved_bytes"]["all"]["current"],
        allocated["allocated"],
        stats.get("num_alloc_retries", 0),
    )


def fullest_device() -> torch.device:
    """The accelerator on which this process has allocated the most, or else the CPU."""
    totals = {torch.device("cpu"): 0}
    accelerator = torch.accelerator.current_accelerator()
    module = accelerator and torch.get_device_module(accelerator)
    if accelerator and getattr(module, "is_initialized", bool)():
        for index in range(torch.accelerator.device_count()):
            stats = statistics(device := torch.device(accelerator.type, index))
            totals[device] = stats.allocated_bytes if stats else 0
    return max(totals, key=totals.__getitem__)


def total_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return machine.total_bytes()
    return torch.get_device_module(device).get_device_properties(device).total_memory


def obtainable_bytes(device: torch.device) -> int | None:
    """The most that the allocator could hold now, if the device says."""
    module = torch.get_device_module(device)
    if not hasattr(module, "mem_get_info"):
        return None
    # Neither the driver's own memory nor that of other processes is free.
    free_bytes, total = module.mem_get_info(device)
    share = getattr(module, "get_per_process_memory_fraction", lambda _: 1)(device)
    return min(free_bytes + module.memory_reserved(device), int(share * total))


def settings() -> tuple[str | None, ...]:
    """They decide how much it fragments."""
    return tuple(map(os.getenv, ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")))


def largest_free_segment_bytes(device: torch.device) -> int:
    """After a step, that of its largest tensor. One that can expand does not count."""
    if own := model.get():
        return own.largest_free_segment_bytes()
    if device.type != "cuda" or torch.cuda.get_allocator_backend() != "native":
        return 0
    sizes = (
        segment["total_size"]
        for segment in torch.cuda.memory_snapshot()
        if segment["device"] == device.index
        and not (segment["allocated_size"] or segment["is_expandable"])
    )
    return max(sizes, default=0)


def release_cache(device: torch.device) -> None:
    """Give back the free blocks, whose sizes suit the plans that ran so far."""
    if own := model.get():
        own.release_cache()
    elif hasattr(module := torch.get_device_module(device), "empty_cache"):
        module.empty_cache()


class Ceiling:
    """
    Has CUDA's allocator give back free blocks before it reserves more than ``nbytes``.

    It does so for its share of the device, but raises if that is not enough. So the share
    is lowered only for calls that can be made again, and not after one has had to be.
    """

    def __init__(self, device: torch.device, nbytes: int) -> None:
        self._device, self._share = device, nbytes / total_bytes(device)
        self._users_share = 0.0
        if device.type == "cuda" and torch.cuda.get_allocator_backend() == "native":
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
