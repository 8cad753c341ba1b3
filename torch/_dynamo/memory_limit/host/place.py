"""Takes a model to a device that may be too small for it, one module at a time."""

from __future__ import annotations

import ctypes
import sys
from typing import Any, TYPE_CHECKING

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from ..trace.allocator import Allocator
from ..trace.storages import storages_of, Use
from .census import layers_first, total_bytes
from .homes import home_of, movable


if TYPE_CHECKING:
    from .arena import Arena
    from .homes import Mover


# Shares of the room: a model below the first stays whole, and any other takes the second.
_WHOLE, _PART = 0.75, 0.5
# So much of a model may have moved before the system gets its memory back.
_FREED = 0.02


def bytes_to_place(model: torch.nn.Module, device: torch.device | None = None) -> int:
    """All but what lives on the host already, or only what is on ``device``."""
    storages = {
        x._cdata: x for x in storages_of((*model.parameters(), *model.buffers()))
    }
    return total_bytes(x for x in storages.values() if device in (None, x.device))


def _bytes_to_send(nbytes: int, room_bytes: int, arena: Arena) -> int:
    """A guess. Steps show what else needs the room, and then more leaves, or some comes back."""
    is_small = nbytes <= _WHOLE * room_bytes
    return 0 if is_small else min(nbytes - int(_PART * room_bytes), arena.free_bytes)


def _with_own_memory(x: torch.Tensor) -> torch.Tensor:
    """What was loaded on the CPU may be a file's mapping, or a reader's buffer."""
    return x if all(own.resizable() for own in storages_of([x])) else x.clone()


def _return_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MiB, of which a model may consist."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def keep_loaded_state(mover: Mover, limit_bytes: int, state: dict[Any, Any]) -> None:
    """An optimizer has loaded one weight's ``state``, of which there may be much more."""
    device = mover.arena.device
    stats = Allocator(device).statistics()
    state.update(tree_map_only(torch.Tensor, _with_own_memory, state))
    if stats is None or stats.allocated_bytes > _WHOLE * limit_bytes:
        for storage in movable(tree_leaves(state), device):
            if not home_of(storage):
                mover.move(storage, Use.OPTIMIZER)


def place(model: torch.nn.Module, mover: Mover, room_bytes: int) -> None:
    """Weights that crowd the device go on to the host. Each is freed where it was as it moves."""
    nbytes = _bytes_to_send(
        model_bytes := bytes_to_place(model), room_bytes, mover.arena
    )
    weights, device = list(model.named_parameters()), mover.link.device
    sizes = [total_bytes(storages_of([x])) for _, x in weights]
    leaving = set()
    for index in layers_first(sizes):
        if nbytes > 0:
            leaving.add(weights[index][0])
            nbytes -= sizes[index]
    del weights

    freed_bytes = 0
    for path, module in model.named_modules():
        module._apply(lambda x: _with_own_memory(x.to(device)), recurse=False)
        freed_bytes += total_bytes(storages_of(module.parameters(recurse=False)))
        if freed_bytes > _FREED * model_bytes:
            _return_freed_memory()
            freed_bytes = 0
        for name, weight in module.named_parameters(path, recurse=False):
            for storage in movable([weight] * (name in leaving), mover.arena.device):
                if not home_of(storage):
                    mover.move(storage, Use.WEIGHTS)
    mover.arena.shrink()
