"""
Runs a layer that cannot be compiled, so that it can still give up what it saves.

Such a layer has two plans: to keep all that eager mode saves, or to keep its inputs and run
again in backward, as under ``checkpoint``. Unlike that, a call can change from the first to the
second at any time before its backward, so nothing is recomputed while there is room.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import weakref
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch._higher_order_ops.generator_replay import drawing_from, generator_states
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from ..trace.calls import in_backward, keeps_graph
from ..trace.storages import check_unchanged
from .rerun import Autocast
from .writes import Watch


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator


# A buffer of up to so many elements is copied, as forward may update it.
_MOST_COPIED = 2**16


class EagerLayer(NamedTuple):
    module: torch.nn.Module
    forward: Callable[..., Any]
    # Layers that save the same for inputs of one size have the same.
    key: str
    # Why it is not compiled.
    reason: str
    # Whether its forward moves or casts its weights, and so must run again for backward.
    moves_weights: bool = False


class _Saved:
    """It lives for as long as autograd needs the tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape = tensor.shape
        self.keep(tensor)

    def keep(self, tensor: torch.Tensor) -> None:
        self.tensor: torch.Tensor | None = tensor.detach()
        self.version = tensor._version


class _AllRestored(Exception):
    pass


class _SharingTensors(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_copy = func is torch.Tensor.__deepcopy__
        return _as_input(args[0]) if is_copy else func(*args, **(kwargs or {}))


def _as_input(value: Any) -> Any:
    """As it is now, and without its history. Forward may add to an object, as to a cache."""
    if isinstance(value, torch.nn.Parameter):
        return value
    if torch.is_tensor(value):
        return value.detach().requires_grad_(value.requires_grad)
    if callable(value) or not hasattr(value, "__dict__"):
        return value
    with _SharingTensors():
        return copy.deepcopy(value)


class EagerCall:
    """``on_backward`` is called when backward first needs something that it has saved."""

    def __init__(self, layer: EagerLayer, on_backward: Callable[[], None]) -> None:
        self._layer, self._on_backward = layer, on_backward
        self._saved: list[weakref.ref[_Saved]] = []
        self._has_returned = self._has_dropped = False

    def forward(self, args: Any, kwargs: Any, may_drop: bool) -> Any:
        if may_drop:
            self._prepare_rerun(args, kwargs)
        with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
            outputs = self._layer.forward(*args, **kwargs)
        self._has_returned = True
        return outputs

    def saved_tensors(self) -> list[torch.Tensor]:
        return [x.tensor for x in self._alive() if x.tensor is not None]

    def drop_saved(self) -> None:
        # Once its backward has begun, they are about to be needed.
        if self._has_returned:
            self._has_dropped = True
            for saved in self._alive():
                saved.tensor = None

    def _alive(self) -> Iterator[_Saved]:
        return filter(None, (reference() for reference in self._saved))

    def _prepare_rerun(self, args: Any, kwargs: Any) -> None:
        module = self._layer.module
        self._arguments = tree_map(_as_input, (args, kwargs))
        tensors = list(filter(torch.is_tensor, tree_leaves((args, kwargs))))
        self._states = generator_states({str(x.device) for x in tensors})
        self._autocast = Autocast(tensors)
        self._buffers = [
            (owner._buffers, name, buffer.clone())
            for owner in module.modules()
            for name, buffer in owner._buffers.items()
            if buffer is not None and buffer.numel() <= _MOST_COPIED
            if not self._layer.moves_weights
        ]
        weights = () if self._layer.moves_weights else module.named_parameters()
        kind = type(module).__name__
        named = [(f"an input of {kind}", x) for x in tensors]
        named += [(f"{kind}.{name}", x) for name, x in weights]
        names, watched = zip(*named)
        self._watch = Watch(watched, range(len(named)), names)

    def _pack(self, tensor: torch.Tensor) -> _Saved:
        self._saved.append(weakref.ref(saved := _Saved(tensor)))
        return saved

    def _unpack(self, saved: _Saved) -> torch.Tensor:
        if self._has_returned:
            self._has_returned = False
            self._on_backward()
        if saved.tensor is None:
            self._run_again()
        tensor: Any = saved.tensor
        check_unchanged(saved.shape, tensor._version, saved.version)
        if self._has_dropped and keeps_graph():
            saved.tensor = None
        return tensor

    @torch.compiler.disable
    def _run_again(self) -> None:
        if in_backward():
            self._watch.check()
        missing = {
            number: saved
            for number, reference in enumerate(self._saved)
            if (saved := reference()) and saved.tensor is None
        }
        numbers = itertools.count()

        def restore(tensor: torch.Tensor) -> torch.Tensor:
            if saved := missing.get(number := next(numbers)):
                if tensor.shape != saved.shape:
                    raise self._differs()
                saved.keep(tensor)
                del missing[number]
            if not missing:
                raise _AllRestored
            return tensor.detach()

        args, kwargs = tree_map(_as_input, self._arguments)
        with contextlib.ExitStack() as stack:
            for buffers, name, first in self._buffers:
                stack.callback(buffers.__setitem__, name, buffers[name])
                buffers[name] = first.clone()
            with (
                contextlib.suppress(_AllRestored),
                torch.enable_grad(),
                self._autocast.restored(),
                drawing_from(self._states),
                torch.autograd.graph.saved_tensors_hooks(restore, lambda x: x),
            ):
                self._layer.forward(*args, **kwargs)
        if missing:
            raise self._differs()

    def _differs(self) -> RuntimeError:
        return RuntimeError(
            f"MemoryLimit: {type(self._layer.module).__name__} was run again in backward to "
            "keep to the limit, and did not do as in forward. Keep the state that it reads "
            "unchanged until backward, or raise the limit until nothing is recomputed."
        )
