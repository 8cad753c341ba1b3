"""
Fake tensors for a whole program, from building its model to the optimizer's step.

Eager code reads values: whether a mask is all ones, a step count, a draw that drops a
layer. So a small tensor that depends only on other such tensors is also computed.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import warnings
import weakref
from typing import Any, TYPE_CHECKING

import torch
from torch._dynamo.compile_scope import is_stand_in
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
)
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import (
    _disable_current_modes,
    is_traceable_wrapper_subclass,
    TorchDispatchMode,
)
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch_knapsack.trainers.shadow import replaced
from .memo import RepeatingMode


if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence


aten = torch.ops.aten
_DEVICE_OF, _META = torch.ops.prim.device.default, torch.device("meta")

# The most elements that are computed: of rows of tokens, and of anything else.
MOST_VALUES, _MOST_NUMBERS = 2**24, 2**10


class NeedsValues(RuntimeError):
    """Eager code has asked for a value that only a real step has."""


class TransparentMode(TorchDispatchMode):
    """It lets compiled code run, and sees a subclass's ops on the inner tensors."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        # Most calls are this one, which would pass through every mode below.
        if func is _DEVICE_OF and is_stand_in(x := args[0]):
            return _META if x.fake_mode.in_kernel_invocation else x.fake_device
        if not isinstance(func, torch._ops.OpOverload) or func.namespace == "prim":
            return func(*args, **(kwargs or {}))
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented
        return self.run(func, args, kwargs or {})

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def _tensors(values: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


def _is_small(tensor: torch.Tensor, op: Any = None) -> bool:
    is_mask = op is aten.ones.default
    are_tokens = (is_mask or not tensor.is_floating_point()) and tensor.dim() <= 2
    are_tokens |= tensor.dtype is torch.long
    return tensor.numel() <= (MOST_VALUES if are_tokens else _MOST_NUMBERS)


def written(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    given = dict(zip((x.name for x in op._schema.arguments), args), **kwargs)
    return _tensors([given.get(x.name) for x in op._schema.arguments if x.is_write])


@functools.cache
def _makes_values(op: Any) -> bool:
    is_view = op.is_view and op is not aten.lift_fresh.default
    return op.namespace == "aten" and not (is_view or torch.Tag.inplace_view in op.tags)


class _Values(TransparentMode):
    """They are kept by storage, so that views share them."""

    def __init__(self) -> None:
        super().__init__()
        self._known: weakref.WeakKeyDictionary[Any, torch.UntypedStorage] = (
            weakref.WeakKeyDictionary()
        )

    def _has_value(self, x: torch.Tensor) -> bool:
        return x.untyped_storage() in self._known if is_stand_in(x) else not x.is_meta

    def _value(self, x: torch.Tensor) -> torch.Tensor:
        if not is_stand_in(x):
            return x
        view = x.storage_offset(), x.size(), x.stride()
        empty = torch.empty(0, dtype=x.dtype, device="cpu")
        return empty.set_(self._known[x.untyped_storage()], *view)

    def _compute(self, op: Any, *arguments: Any) -> Any:
        with _disable_current_modes(), torch.no_grad():
            args, kwargs = tree_map_only(torch.Tensor, self._value, arguments)
            return op(*args, **kwargs)

    def _keep(self, fake: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        if is_stand_in(fake) and not self._has_value(fake):
            with _disable_current_modes():
                nbytes = fake.untyped_storage().nbytes()
                self._known[fake.untyped_storage()] = torch.UntypedStorage(nbytes)
                self._value(fake).copy_(real)
        return fake

    def _is_worth(self, op: Any, args: Sequence[Any], result: torch.Tensor) -> bool:
        """A small result is computed, and so is one that a known mask or image shrinks to."""
        first = args[0] if args else None
        return _is_small(result, op) or (
            type(first) is FakeTensor
            and not result.is_floating_point()
            and result.numel() <= first.numel()
            and self._has_value(first)
        )

    def _is_idle(self, op: Any, args: Sequence[Any], result: Any) -> bool:
        """Whether it neither gets a value nor loses one."""
        return type(result) is FakeTensor and not (
            self._is_worth(op, args, result) or self._has_value(result)
        )

    def stand_in(self, real: torch.Tensor) -> torch.Tensor:
        fake = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype)
        is_kept = _is_small(real) or real.dtype is torch.bool
        return self._keep(fake, real) if is_kept and not real.is_meta else fake

    def ones(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        with _disable_current_modes():
            real = torch.ones((), dtype=dtype).expand(shape)
        return self._keep(torch.empty(shape, dtype=dtype), real)

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            result = op(*args, **kwargs)
        except (DataDependentOutputException, DynamicOutputShapeException):
            return self._read(op, args, kwargs)
        if not _makes_values(op) or self._is_idle(op, args, result):
            return result
        operands, results = _tensors((args, kwargs)), _tensors(result)
        if (
            "empty" not in op.__name__
            and all(map(self._has_value, operands))
            and all(is_stand_in(x) and self._is_worth(op, args, x) for x in results)
            and all(is_stand_in(x) or _is_small(x) for x in operands)
        ):
            # The CPU lacks some of CUDA's kernels.
            with contextlib.suppress(NotImplementedError):
                for pair in zip(results, _tensors(self._compute(op, args, kwargs))):
                    self._keep(*pair)
                return result
        for tensor in written(op, args, kwargs) if op._schema.is_mutable else ():
            self._known.pop(tensor.untyped_storage(), None)
        return result

    def _read(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if all(map(self._has_value, _tensors((args, kwargs)))):
            result = self._compute(op, args, kwargs)
            return tree_map_only(torch.Tensor, self.stand_in, result)
        if op is not aten.index.Tensor:
            is_item = op is aten._local_scalar_dense.default
            reader = "item(), or a branch on a tensor," if is_item else op
            raise NeedsValues(f"{reader} needs values that only a real step has")
        # Only the masks' values decide the result's size.
        indices = []
        for index in args[1]:
            if index is not None and index.dtype is torch.bool:
                indices += self._read(aten.nonzero.default, [index], {}).unbind(1)
            else:
                indices.append(index)
        return op(args[0], indices)


def _on_cpu(value: Any) -> Any:
    is_name = isinstance(value, (str, torch.device))
    return "cpu" if is_name and str(value).partition(":")[0] == "cuda" else value


class _CpuForCuda(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        if func is torch.Tensor.to:
            args = tree_map(_on_cpu, args)
        if kwargs and "device" in kwargs:
            kwargs = {**kwargs, "device": _on_cpu(kwargs["device"])}
        return func(*args, **(kwargs or {}))


def _take_data(parameter: torch.Tensor, converted: torch.Tensor) -> None:
    parameter.data = converted


def reading_elements() -> contextlib.AbstractContextManager[None]:
    """Meanwhile ``torch.tensor`` takes a list of fake tensors, which it reads past all modes."""
    make = torch.tensor

    def tensor(data: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        if isinstance(data, (list, tuple)) and not torch.compiler.is_compiling():
            data = tree_map_only(torch.Tensor, lambda x: x.tolist(), data)
        return make(data, *args, **kwargs)

    return replaced(torch, "tensor", tensor)


class FakeWorld:
    """The tensors of one program."""

    def __init__(self) -> None:
        self.mode = RepeatingMode()
        self._values = _Values()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self.mode, self._values:
            yield

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """As ``running``, where code may also move tensors to CUDA and convert modules."""
        # Module.to() swaps a fake parameter, which fails since its mode refers to it.
        swapping = replaced(torch.utils, "swap_tensors", _take_data)
        with self.running(), _CpuForCuda(), swapping, warnings.catch_warnings():
            # deepcopy() asks whether there is one.
            warnings.filterwarnings("ignore", "Accessing the data pointer")
            yield

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        """A fake like ``tensor``, which was made elsewhere or on the meta device."""
        if is_stand_in(tensor) and not tensor.is_meta:
            return tensor
        with self.mode:
            fake = self._values.stand_in(tensor)
            if isinstance(tensor, torch.nn.Parameter):
                return torch.nn.Parameter(fake, tensor.requires_grad)
            return fake.requires_grad_(tensor.requires_grad)

    def ones(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """While it is running. Eager code can read them, however many they are."""
        return self._values.ones(shape, dtype)

    def adopt_module(self, module: Any, is_ours: bool = False) -> torch.nn.Module:
        """With fake tensors. It is a copy, unless they are fake already or ``is_ours``."""
        places = [
            (holder, name, x)
            for own in module.modules()
            for holder in (own._parameters, own._buffers, vars(own))
            for name, x in holder.items()
            if torch.is_tensor(x)
        ]
        fakes = {id(x): self.adopt(x) for x in dict.fromkeys(x for *_, x in places)}
        if not (is_ours or all(fakes[id(x)] is x for *_, x in places)):
            return copy.deepcopy(module, fakes)
        for holder, name, x in places:
            holder[name] = fakes[id(x)]
        return module

    def tensors(self) -> list[torch.Tensor]:
        """All that are alive."""
        gc.collect()
        found = (x for x in gc.get_objects() if issubclass(type(x), torch.Tensor))
        return [x for x in found if self.owns(x)]

    def owns(self, tensor: Any) -> bool:
        if is_traceable_wrapper_subclass(tensor):
            names, _ = tensor.__tensor_flatten__()
            return any(self.owns(getattr(tensor, name)) for name in names)
        return type(tensor) is FakeTensor and tensor.fake_mode is self.mode
