"""Keeps account of the storages that are alive on one device, and of whose they are."""

from __future__ import annotations

import dataclasses
import enum
import gc
import itertools
import weakref
from collections import Counter
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch._dynamo.compile_scope import is_stand_in
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary


if TYPE_CHECKING:
    from collections.abc import Hashable, Iterable, Iterator

    from .allocator import Allocator


class Use(enum.Enum):
    WEIGHTS = "weights"
    OPTIMIZER = "optimizer state"
    GRADIENTS = "gradients"
    OTHER = "other tensors from before the step"
    FETCHED = "weights that are fetched from the host"
    UNSEEN = "workspaces and rounding"
    EAGER = "eager code, and inputs and outputs of graphs"
    UPDATE = "temporaries of the optimizer's step"
    WORKING = "working memory of the running graph"


LASTING = Use.WEIGHTS, Use.OPTIMIZER, Use.OTHER, Use.FETCHED, Use.UNSEEN
_ORDINARY = torch.Tensor, torch.nn.Parameter


@dataclasses.dataclass(eq=False)
class Entry:
    storage: weakref.ref[torch.UntypedStorage]
    # A Use, or the stage that saved it for backward.
    owner: Hashable
    serial: int
    # 0 once it is freed.
    nbytes: int = 0


class Snapshot(NamedTuple):
    """Whose the bytes were at one moment."""

    nbytes: int
    bytes_of: Counter[Hashable]
    # Later than that of any entry by then.
    serial: int = 0

    @property
    def saved_bytes(self) -> int:
        """Those that stages keep for their backward."""
        return sum(n for use, n in self.bytes_of.items() if not isinstance(use, Use))

    def grown_to(self, nbytes: int) -> Snapshot:
        """As a larger batch would have it, in a step that was not tracked."""
        fixed = *LASTING, Use.GRADIENTS, Use.UPDATE
        parts = {use: n for use, n in (+self.bytes_of).items() if use not in fixed}
        bytes_of, total_bytes = self.bytes_of.copy(), sum(parts.values())
        for use, own_bytes in parts.items():
            bytes_of[use] += (nbytes - self.nbytes) * own_bytes // total_bytes
        bytes_of[Use.EAGER] += nbytes - bytes_of.total()
        return Snapshot(nbytes, bytes_of)


def is_plain(value: object) -> bool:
    """Whether it is a tensor that is no parameter, and no subclass."""
    return type(value) is torch.Tensor or (
        is_stand_in(value) and not isinstance(value, torch.nn.Parameter)
    )


def mark_as_pooled(storage: torch.UntypedStorage, is_pooled: bool = True) -> None:
    """It is the host's, and is not counted even where the CPU is the device."""
    vars(storage)["_is_pooled"] = is_pooled


def _is_pooled(storage: torch.UntypedStorage) -> bool:
    return vars(storage).get("_is_pooled", False)


def _has_own_storage(tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor) and not torch._is_functional_tensor(tensor)


def storages_of(
    values: Iterable[Any], with_pooled: bool = False
) -> Iterator[torch.UntypedStorage]:
    """Those of the real tensors among ``values``, and inside lists and subclasses."""
    for value in values:
        kind = type(value)
        if issubclass(kind, (list, tuple)):
            yield from storages_of(value, with_pooled)
        if not issubclass(kind, torch.Tensor):
            continue
        # This runs several times for each op of a tracked step.
        if kind in _ORDINARY and _has_own_storage(value):
            with torch._C.DisableTorchFunction():
                storage = value.untyped_storage()
            if with_pooled or not _is_pooled(storage):
                yield storage
            continue
        with torch._C.DisableTorchFunction():
            if is_traceable_wrapper_subclass(value):
                inner = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
                found = list(storages_of(inner, with_pooled))
            elif is_stand_in(value):
                found = [value.untyped_storage()]
            elif torch._C._dispatch_keys(value).has(torch._C.DispatchKey.Python):
                continue
            elif value.is_sparse:
                found = list(storages_of((value._indices(), value._values())))
            elif _has_own_storage(value):
                found = [value.untyped_storage()]
            else:
                continue
        yield from found if with_pooled else itertools.filterfalse(_is_pooled, found)


def check_unchanged(shape: torch.Size, version: int, expected: int) -> None:
    """Autograd leaves this check to whoever gives it hooks."""
    if version != expected:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified "
            f"by an inplace operation: a tensor of size {list(shape)} is at "
            f"version {version}; expected version {expected}."
        )


class Shell:
    """A tensor without its bytes. It has the layout, and shares the version counter."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.dtype, self.shape = tensor.dtype, tensor.shape
        self._offset, self._stride = tensor.storage_offset(), tensor.stride()
        self._witness = tensor.detach()
        self._witness.data = tensor.new_empty(0)
        self.first_version = self.version

    @property
    def version(self) -> int:
        return 0 if self._witness.is_inference() else self._witness._version

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        empty = self._witness.new_empty(0)
        return empty.set_(storage, self._offset, self.shape, self._stride)


class LiveStorages:
    """
    An accelerator's total is its allocator's, and storages only say whose the bytes are.
    The CPU has no such total, so there it is that of the storages.
    """

    def __init__(self, device: torch.device, allocator: Allocator) -> None:
        self.device, self.allocator = device, allocator
        self.live_bytes = 0
        self.bytes_of: Counter[Hashable] = Counter()
        self.entries: dict[int, Entry] = {}
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._parameters = WeakTensorKeyDictionary()
        self._serials = itertools.count()
        # The part of Use.OTHER that only the allocator knows of.
        self._unmet_bytes = 0
        # FSDP frees and refills storages in place, which is no op.
        self._resizing: set[int] = set()
        # Whose a storage is shows only later, but holds for these moments too.
        self.snapshots: dict[str, Snapshot] = {}
        # What lives on the host, and by how much that has changed what lasts in this step.
        self.away: Counter[Use] = Counter()
        self.moved_bytes = 0

    def begin_step(self) -> None:
        self.snapshots, self.moved_bytes = {}, 0
        for entry in list(self.entries.values()):
            if entry.owner not in (Use.WEIGHTS, Use.OPTIMIZER, Use.FETCHED):
                self.hand_over(entry, Use.OTHER)
        if (stats := self.allocator.statistics()) is None:
            gc.collect()
            self.meet(self.scan_heap(), Use.OTHER)
        self.refresh()
        if stats:
            self._add_unmet(max(stats.allocated_bytes - self.live_bytes, 0))
            self.agree_with(stats.allocated_bytes)
        self.assign_state()

    def scan_heap(self) -> list[Any]:
        """Take note of all optimizers, and return all tensors."""
        wanted = torch.Tensor, torch.optim.Optimizer
        found = [x for x in gc.get_objects() if issubclass(type(x), wanted)]
        self.optimizers.update(x for x in found if not isinstance(x, torch.Tensor))
        return found

    @property
    def expects_state(self) -> bool:
        """Whether an optimizer has yet to make its state."""
        return any(
            not getattr(own, "state", None)
            and (type(own) is not torch.optim.SGD or own.defaults["momentum"])
            for own in self.optimizers
        )

    def meet(self, values: Iterable[Any], owner: Use) -> None:
        """Take note of tensors that exist already. Those that are new are ``owner``'s."""
        for value in values:
            if isinstance(value, torch.nn.Parameter) and value not in self._parameters:
                self._parameters[value] = None
                self.assign([value], Use.WEIGHTS)
            if issubclass(type(value), (torch.Tensor, list, tuple)):
                for storage in storages_of([value]):
                    self._met(storage, owner)

    def _met(self, storage: torch.UntypedStorage, owner: Use) -> Entry | None:
        entry, nbytes = self.entries.get(storage._cdata), storage.nbytes()
        if entry and entry.nbytes == nbytes:
            return entry
        is_new = entry is None and storage.device == self.device
        if is_new and owner is Use.WEIGHTS and not self._unmet_bytes:
            # gc.freeze() hides it from the scan, but it was there all along.
            self._add_unmet(nbytes)
            for name, (total_bytes, bytes_of, serial) in self.snapshots.items():
                bytes_of[Use.OTHER] += nbytes
                self.snapshots[name] = Snapshot(total_bytes + nbytes, bytes_of, serial)
        if not (is_new and nbytes <= self._unmet_bytes):
            return self.note(storage, owner)
        self._add_unmet(-nbytes)
        met: Any = self.note(storage, Use.OTHER)
        met.serial = -1
        return met

    def note(self, storage: torch.UntypedStorage, owner: Hashable) -> Entry | None:
        """Bring a storage's size up to date. If it is new, it is ``owner``'s."""
        if (entry := self.entries.get(key := storage._cdata)) is None:
            if storage.device != self.device:
                return None
            reference = weakref.ref(storage, lambda _: self._free(key))
            entry = self.entries[key] = Entry(reference, owner, next(self._serials))
        elif entry.nbytes != storage.nbytes():
            self._resizing.add(key)
        self._resize(entry, storage.nbytes())
        return entry

    def has_left(self, storage: torch.UntypedStorage) -> None:
        """It lives on the host now, or is about to be freed."""
        if entry := self.entries.get(storage._cdata):
            self.moved_bytes -= entry.nbytes * (entry.owner in LASTING)
            self._free(storage._cdata)

    def has_come(self, storage: torch.UntypedStorage, owner: Use) -> None:
        self.note(storage, owner)
        self.moved_bytes += storage.nbytes() * (owner in LASTING)

    def refresh(self, only_resizing: bool = False) -> None:
        for key in list(self._resizing if only_resizing else self.entries):
            entry = self.entries.get(key)
            storage = entry.storage() if entry else None
            if entry and storage is not None and storage.nbytes() != entry.nbytes:
                self.note(storage, entry.owner)

    def assign(self, tensors: Iterable[Any], owner: Use) -> None:
        for storage in storages_of(tensors):
            if entry := self._met(storage, owner):
                self.hand_over(entry, owner)

    def assign_state(self) -> None:
        leaves = [x for x in self._parameters if x.is_leaf]
        self.assign((x.grad for x in leaves), Use.GRADIENTS)
        for optimizer in self.optimizers:
            self.assign_optimizer(optimizer)

    def assign_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizers.add(optimizer)
        state = list(getattr(optimizer, "state", {}).values())
        self.assign(tree_leaves(state), Use.OPTIMIZER)

    def hand_over(self, entry: Entry, owner: Hashable) -> None:
        if entry.owner == owner:
            return
        for _, bytes_of, serial in self.snapshots.values():
            if entry.serial < serial:
                owners = entry.owner, Use.WORKING
                old = next((o for o in owners if bytes_of[o] >= entry.nbytes), owner)
                bytes_of[old] -= entry.nbytes
                bytes_of[owner] += entry.nbytes
        self.move(entry, owner)

    def move(self, entry: Entry, owner: Hashable) -> None:
        """It is ``owner``'s from now on, but was not before."""
        self.bytes_of[entry.owner] -= entry.nbytes
        self.bytes_of[owner] += entry.nbytes
        entry.owner = owner

    def snapshot(self, name: str, nbytes: int, bytes_of: Counter[Hashable]) -> None:
        bytes_of = bytes_of.copy()
        bytes_of[Use.UNSEEN] += nbytes - bytes_of.total()
        self.snapshots[name] = Snapshot(nbytes, bytes_of, next(self._serials))

    def agree_with(self, allocated_bytes: int) -> None:
        """Account for what an allocator has handed out beyond the entries."""
        change = max(allocated_bytes - self.live_bytes, -self.bytes_of[Use.UNSEEN])
        self.bytes_of[Use.UNSEEN] += change
        self.live_bytes += change
        self._add_unmet(max(allocated_bytes - self.live_bytes, -self._unmet_bytes))

    def reserve(self, nbytes: int) -> None:
        """Count bytes of eager code's that no storage will show."""
        self.bytes_of[Use.EAGER] += nbytes
        self.live_bytes += nbytes

    def _add_unmet(self, nbytes: int) -> None:
        self._unmet_bytes += nbytes
        self.bytes_of[Use.OTHER] += nbytes
        self.live_bytes += nbytes

    def _resize(self, entry: Entry, nbytes: int) -> None:
        self.live_bytes += nbytes - entry.nbytes
        self.bytes_of[entry.owner] += nbytes - entry.nbytes
        entry.nbytes = nbytes

    def _free(self, key: int) -> None:
        self._resizing.discard(key)
        if entry := self.entries.pop(key, None):
            self._resize(entry, 0)
