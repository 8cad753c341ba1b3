"""What a device says about its own memory."""

import os
from typing import NamedTuple

import torch


class Statistics(NamedTuple):
    allocated_bytes: int
    # The most ever allocated. It is the user's to reset.
    highest_bytes: int
    # Free parts of blocks that are in use, which the allocator cannot give back.
    stranded_bytes: int


def statistics(device: torch.device) -> Statistics | None:
    """Those of the caching allocator, if the device has one."""
    read = getattr(torch.get_device_module(device), "memory_stats", None)
    if not (stats := read and read(device)):
        return None
    return Statistics(
        stats["allocated_bytes.all.current"],
        stats["allocated_bytes.all.peak"],
        stats.get("inactive_split_bytes.all.current", 0),
    )


def total_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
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


def release_cache(device: torch.device) -> None:
    """Give back the free blocks, whose sizes suit the plans that ran so far."""
    if hasattr(module := torch.get_device_module(device), "empty_cache"):
        module.empty_cache()
