"""Knows the parameters of one device, what belongs to each, and the calls that read them."""

from __future__ import annotations

import weakref
from collections import Counter
from typing import Any, TYPE_CHECKING

import torch
from torch._functorch._activation_checkpointing.analysis.ops import tensor_bytes
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary
from ..plan.placement import Inventory, Reader, Weight
from ..trace.storages import storages_of, Use
from .gradients import storage_of_gradient
from .homes import movable
from .update import least_state


if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Sequence

    from ..trace.points import StageId
    from ..trace.storages import LiveStorages


# In the order of a Placement's fields.
USES = Use.WEIGHTS, Use.GRADIENTS, Use.OPTIMIZER
# What is fetched, under way or being updated is up to so many times the largest weight.
_STAYING = 8


def total_bytes(storages: Iterable[torch.UntypedStorage]) -> int:
    return sum(storage.nbytes() for storage in storages)


def layers_first(sizes: Sequence[int]) -> list[int]:
    """The positions of weights, as they are to leave before any step has shown their use."""
    counts = Counter(sizes)
    # Layers repeat. A head is large, and the buffer would have to hold it.
    return sorted(range(len(sizes)), key=lambda i: (counts[sizes[i]] <= 2, -sizes[i]))


class Census:
    """A weight is known by a number, which it keeps."""

    def __init__(self, storages: LiveStorages) -> None:
        self._storages, self._device = storages, storages.device
        self._weights: list[weakref.ref[Any]] = []
        self._numbers = WeakTensorKeyDictionary()
        # FSDP moves its own shards, and resizes what it gathers.
        self.is_sharded = False
        # Each call's weights, by their numbers, with its stage if it has a backward.
        self._readers: dict[tuple[int, ...], StageId | None] = {}
        # In the order of their coming, with their bytes.
        self._gradients: dict[int, int] = {}
        self._late: set[int] = set()
        self._accumulations: Counter[int] = Counter()
        self._batches = 1

    def enroll(self, values: Iterable[Any]) -> tuple[int, ...]:
        numbers = set()
        for x in values:
            if not isinstance(x, torch.nn.Parameter):
                continue
            self.is_sharded |= hasattr(x, "device_mesh") or hasattr(x, "_is_flat_param")
            storages = storages_of([x], with_pooled=True)
            if x not in self._numbers and any(
                s.device == self._device for s in storages
            ):
                self._numbers[x] = len(self._weights)
                self._weights.append(weakref.ref(x))
                self._storages.meet([x], Use.WEIGHTS)
            numbers.add(self._numbers.get(x))
        return tuple(sorted(numbers - {None}))

    def weights(self, numbers: Iterable[int] | None = None) -> dict[int, Any]:
        """Those that are alive."""
        numbers = range(len(self._weights)) if numbers is None else numbers
        found = ((i, self._weights[i]()) for i in numbers)
        return {} if self.is_sharded else {i: x for i, x in found if x is not None}

    def storages(self, weight: Any, use: Use) -> list[torch.UntypedStorage]:
        if use is Use.GRADIENTS:
            storage = storage_of_gradient(weight)
            return [] if storage is None else [storage]
        if use is Use.WEIGHTS:
            return movable([weight], self._device)
        states = (
            getattr(x, "state", {}).get(weight) for x in self._storages.optimizers
        )
        return movable(tree_leaves([*states]), self._device)

    def everything(self) -> Iterator[tuple[int, Use, torch.UntypedStorage]]:
        """What can move: first that which a step uses least."""
        weights = list(self.weights().items())
        order = layers_first(
            [total_bytes(self.storages(x, USES[0])) for _, x in weights]
        )
        for use in reversed(USES):
            for number, weight in map(weights.__getitem__, order):
                yield from ((number, use, x) for x in self.storages(weight, use))

    def least_bytes(self) -> int:
        """Of what can move, and will be alive at once when the optimizers take a step."""
        copies: Counter[int] = Counter()
        for optimizer in self._storages.optimizers:
            for weight, count in least_state(optimizer):
                # An optimizer in a hook frees each gradient as it comes.
                count += not weight._post_accumulate_grad_hooks
                copies |= Counter(dict.fromkeys(self.enroll([weight]), count))
        return sum(
            nbytes + copies[number] * tensor_bytes(weight)
            for number, weight in self.weights().items()
            if (nbytes := total_bytes(self.storages(weight, Use.WEIGHTS)))
        )

    def staying_bytes(self) -> int:
        """About what the device needs if all else is on the host."""
        sizes = [tensor_bytes(x) for x in self.weights().values()]
        return _STAYING * max(sizes, default=0)

    def note_call(self, numbers: tuple[int, ...], stage: StageId | None) -> None:
        self._readers[numbers] = stage or self._readers.get(numbers)

    def neighbors(
        self, numbers: tuple[int, ...], is_backward: bool
    ) -> list[tuple[int, ...]]:
        """The calls that are likely to come next, the nearest first."""
        calls = list(self._readers)[:: -1 if is_backward else 1]
        return calls[calls.index(numbers) + 1 :]

    def note_gradient(
        self, number: int, weight: Any, last_call: tuple[int, ...]
    ) -> None:
        self._gradients[number] = total_bytes(self.storages(weight, Use.GRADIENTS))
        self._accumulations[number] += 1
        if number not in last_call and any(number in x for x in self._readers):
            self._late.add(number)

    def is_late(self, number: int) -> bool:
        return number in self._late

    def end_step(self) -> None:
        self._batches = max(self._accumulations.values(), default=self._batches)
        self._accumulations.clear()

    def inventory(self) -> Inventory:
        weights = [Weight(0)] * len(self._weights)
        for number, weight in self.weights().items():
            weights[number] = Weight(
                total_bytes(self.storages(weight, Use.WEIGHTS)),
                self._gradients.get(number, 0),
                total_bytes(self.storages(weight, Use.OPTIMIZER)),
            )
        readers = [Reader(stage, numbers) for numbers, stage in self._readers.items()]
        order = [number for number in self._gradients if weights[number].gradient_bytes]
        return Inventory(weights, readers, order, frozenset(self._late), self._batches)
