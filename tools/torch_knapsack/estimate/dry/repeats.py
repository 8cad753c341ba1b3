"""
Spares a step without a limit the layers that repeat what an earlier one did.

In a stack of equal layers, memory rises and falls evenly, so its peaks are in the first and
the last. Those run. Each of the others only holds as many bytes as a layer was seen to add,
gives its weights their gradients, and counts for that layer's time.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Any, TYPE_CHECKING

import torch
from torch.utils._pytree import tree_flatten, tree_leaves
from torch_knapsack.trainers.layers import kind_of
from torch_knapsack.trainers.shadow import replaced


if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from torch import nn
    from torch._dynamo.memory_limit.trace.storages import LiveStorages
    from .cuda_ops import EagerKernels


class _Skipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, nbytes: int, weights: int, *tensors: Any) -> Any:
        ctx.weights, ctx.held = (
            tensors[:weights],
            torch.empty(nbytes, dtype=torch.uint8),
        )
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in tensors[weights:])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        del ctx.held
        return None, None, *map(torch.empty_like, ctx.weights), *gradients


@dataclasses.dataclass
class _Record:
    """Of a call whose results were the next one's arguments."""

    start_bytes: int
    forward_seconds: float
    added_bytes: int = 0
    # The clock as its backward began, and as that of the call before it did.
    began: float | None = None
    ended: float | None = None


def _identity(x: Any) -> object:
    return (x.untyped_storage()._cdata, x.shape) if torch.is_tensor(x) else None


def _signature(x: Any) -> object:
    if torch.is_tensor(x):
        return x.shape, x.dtype, x.requires_grad
    return x if isinstance(x, (bool, str)) else type(x)


class Repeats:
    def __init__(
        self, layers: Sequence[nn.Module], storages: LiveStorages, kernels: EagerKernels
    ) -> None:
        self._kinds = {layer: kind_of(layer) for layer in layers}
        self._last = {
            x for x, y in zip(layers, [*layers[1:], None]) if type(x) is not type(y)
        }
        self._storages, self._kernels = storages, kernels
        self._records: dict[object, _Record] = {}

    @contextlib.contextmanager
    def skipping(self) -> Iterator[None]:
        """Around one batch's passes."""
        # The last call: its key and record, its results' identities, and their structure.
        self._previous: Any = None
        self._skipped: list[_Record] = []
        with contextlib.ExitStack() as stack:
            for layer in self._kinds:
                call = functools.partial(self._call, layer, layer.forward)
                stack.enter_context(replaced(layer, "forward", call))
            yield
        for record in self._skipped:
            # A frozen layer has no backward, and neither has one whose result is dropped.
            if record.began is not None and record.ended is not None:
                self._kernels.add(record.ended - record.began, is_backward=True)

    def _call(
        self, layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        inputs = tree_leaves((args, kwargs))
        given = {_identity(x): x for x in filter(torch.is_tensor, inputs)}
        key = self._kinds[layer], *map(_signature, inputs)
        last_key, record, identities, others, structure = self._previous or [None] * 5
        follows = identities and all(x is None or x in given for x in identities)
        if follows and record and last_key not in self._records:
            record.added_bytes = max(self._storages.live_bytes - record.start_bytes, 0)
            self._records[last_key] = record
        carried = [given[x] for x in identities if x] if follows else []
        if not follows:  # The model may hold the first one's input for its own ends.
            outputs, record = forward(*args, **kwargs), None
        elif key in self._records and layer not in self._last:
            passed = iter(self._skip(layer, self._records[key], carried))
            leaves = [
                next(passed) if x else other for x, other in zip(identities, others)
            ]
            outputs, record = structure.unflatten(leaves), None
        else:
            outputs, record = self._measure(
                functools.partial(forward, *args, **kwargs), carried
            )
        leaves, structure = tree_flatten(outputs)
        others = [None if torch.is_tensor(x) else x for x in leaves]
        self._previous = key, record, [*map(_identity, leaves)], others, structure
        return outputs

    def _skip(self, layer: nn.Module, record: _Record, tensors: list[Any]) -> list[Any]:
        self._skipped.append(record)
        self._kernels.add(record.forward_seconds)
        weights = [x for x in layer.parameters() if x.requires_grad]
        carried = [x for x in tensors if x.requires_grad]
        results = iter(
            _Skipped.apply(record.added_bytes, len(weights), *weights, *carried)
        )
        return [next(results) if x.requires_grad else x for x in tensors]

    def _measure(self, run: Any, carried: list[Any]) -> tuple[Any, _Record | None]:
        kernels, nbytes = self._kernels, self._storages.live_bytes
        seconds, outputs = kernels.seconds, run()
        record = _Record(nbytes, kernels.seconds - seconds)
        results = list(filter(torch.is_tensor, tree_leaves(outputs)))
        if list(map(_signature, results)) != list(map(_signature, carried)):
            return outputs, None

        def note(name: str, _: Any) -> None:
            if getattr(record, name) is None:
                setattr(record, name, kernels.seconds)

        for name, tensors in (("began", results), ("ended", carried)):
            for x in tensors:
                if x.requires_grad:
                    x.register_hook(functools.partial(note, name))
        return outputs, record
