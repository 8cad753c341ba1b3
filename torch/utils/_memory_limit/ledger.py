"""Keeps account of the storages that are alive on one device, and of whose they are."""

from __future__ import annotations

import dataclasses
import enum
import gc
import itertools
import weakref
from collections import Counter
from typing import Any, TYPE_CHECKING

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


if TYPE_CHECKING:
    from collections.abc import Hashable, Iterable, Iterator


class Kind(enum.Enum):
    WEIGHTS = "weights"
    OPTIMIZER = "optimizer state"
    GRADIENTS = "gradients"
    OTHER = "other tensors from before the step"
    UNSEEN = "workspaces and rounding"
    EAGER = "eager code, and inputs and outputs of graphs"
    UPDATE = "temporaries of the optimizer's step"
    WORKING = "working memory of the running graph"


@dataclasses.dataclass(eq=False)
class Entry:
    storage: weakref.ref[torch.UntypedStorage]
    # A Kind, or the stage that saved it for backward.
    owner: Hashable
    serial: int
    # 0 once it is freed.
    nbytes: int = 0


def storages_of(values: Iterable[Any]) -> Iterator[torch.UntypedStorage]:
    """Those of the real tensors among ``values``, and inside lists and subclasses."""
    for value in values:
        if issubclass(type(value), (list, tuple)):
            yield from storages_of(value)
        if not issubclass(type(value), torch.Tensor):
            continue
        with torch._C.DisableTorchFunction():
            if is_traceable_wrapper_subclass(value):
                inner = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
                found = list(storages_of(inner))
            elif torch._C._dispatch_keys(value).has(torch._C.DispatchKey.Python):
                continue
            elif value.is_sparse:
                found = list(storages_of((value._indices(), value._values())))
            elif torch._C._has_storage(value) and not torch._is_functional_tensor(
                value
            ):
                found = [value.untyped_storage()]
            else:
                continue
        yield from found


@dataclasses.dataclass
class Census:
    """What Python can reach between steps."""

    tensors: list[torch.Tensor]
    optimizers: list[torch.optim.Optimizer]

    @classmethod
    def take(cls) -> Census:
        gc.collect()
        wanted = torch.Tensor, torch.optim.Optimizer
        found = [x for x in gc.get_objects() if issubclass(type(x), wanted)]
        return cls(
            [x for x in found if isinstance(x, torch.Tensor)],
            [x for x in found if isinstance(x, torch.optim.Optimizer)],
        )

    @property
    def parameters(self) -> list[torch.Tensor]:
        return [x for x in self.tensors if isinstance(x, torch.nn.Parameter)]


class Ledger:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.live_bytes = 0
        self.bytes_of: Counter[Hashable] = Counter()
        self.entries: dict[int, Entry] = {}
        self._serials = itertools.count()

    def next_serial(self) -> int:
        """Later than that of any entry so far, and earlier than any to come."""
        return next(self._serials)

    def note(self, storage: torch.UntypedStorage, owner: Hashable) -> Entry | None:
        """Bring a storage's size up to date. If it is new, it is ``owner``'s."""
        if (entry := self.entries.get(key := storage._cdata)) is None:
            if storage.device != self.device:
                return None
            reference = weakref.ref(storage, lambda _: self._free(key))
            entry = self.entries[key] = Entry(reference, owner, self.next_serial())
        self._resize(entry, storage.nbytes())
        return entry

    def hand_over(self, entry: Entry, owner: Hashable) -> None:
        self.bytes_of[entry.owner] -= entry.nbytes
        self.bytes_of[owner] += entry.nbytes
        entry.owner = owner

    def set_unseen(self, allocated_bytes: int) -> None:
        """Account for what an allocator has handed out beyond the entries."""
        change = max(allocated_bytes - self.live_bytes, -self.bytes_of[Kind.UNSEEN])
        self.bytes_of[Kind.UNSEEN] += change
        self.live_bytes += change

    def _resize(self, entry: Entry, nbytes: int) -> None:
        self.live_bytes += nbytes - entry.nbytes
        self.bytes_of[entry.owner] += nbytes - entry.nbytes
        entry.nbytes = nbytes

    def _free(self, key: int) -> None:
        self._resize(self.entries.pop(key), 0)
