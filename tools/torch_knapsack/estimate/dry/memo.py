"""
A fake mode that repeats what an op gave for operands of the same sizes.

A deep model runs the same few ops tens of thousands of times. FakeTensorMode's own cache
allows for symbolic sizes, and takes several times as long to answer.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch._dynamo.compile_scope import StandInMode
from torch._subclasses.fake_tensor import FakeTensor


if TYPE_CHECKING:
    from collections.abc import Hashable, Sequence


_CPU, _META = torch.device("cpu"), torch.device("meta")
_PLAIN = {bool, int, float, str, type(None)}
_PLAIN |= {torch.device, torch.dtype, torch.layout, torch.memory_format}


class _Unusual(Exception):
    pass


def _describe(values: Any, tensors: list[Any]) -> Hashable:
    parts: list[Any] = []
    for x in values:
        if (kind := type(x)) in _PLAIN:
            parts.append((kind, x))
        elif kind is FakeTensor and x.constant is None and x.layout is torch.strided:
            parts.append((x.dtype, x.shape, x.stride(), x.storage_offset()))
            tensors.append(x)
        elif kind is list or kind is tuple:
            parts.append(_describe(x, tensors))
        else:
            raise _Unusual
    return tuple(parts)


def describe_call(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Hashable | None, list[Any]]:
    """A key, unless an operand is unusual, and the tensors among them."""
    tensors: list[Any] = []
    try:
        operands = _describe((*args, *kwargs.values()), tensors)
        return (op, torch.get_default_dtype(), *kwargs, operands), tensors
    except _Unusual:
        return None, tensors


@functools.cache
def _is_repeatable(op: Any) -> bool:
    """Whether it leaves its operands' sizes and storages as they are."""
    return (
        isinstance(op, torch._ops.OpOverload)
        and op.namespace == "aten"
        and torch.Tag.inplace_view not in op.tags
        and not any(x.is_out for x in op._schema.arguments)
        and op.overloadpacket is not torch.ops.aten.set_
    )


class _Made(NamedTuple):
    # The operand whose storage it has, and whether it is that operand.
    base: int | None
    is_base: bool
    dtype: torch.dtype
    storage_bytes: int
    # The offset, the sizes and the strides.
    view: tuple[Any, ...]


def _recipe(result: Any, operands: list[Any]) -> Any:
    if result is None:
        return None
    if type(result) in (list, tuple):
        return [type(result), *(_recipe(x, operands) for x in result)]
    _, tensors = describe_call(None, [result], {})
    if not tensors or result.is_conj() or result.is_neg() or result.fake_device != _CPU:
        raise _Unusual
    storage = result.untyped_storage()
    base = next(
        (i for i, x in enumerate(operands) if x.untyped_storage() is storage), None
    )
    view = result.storage_offset(), result.shape, result.stride()
    is_base = base is not None and operands[base] is result
    return _Made(base, is_base, result.dtype, storage.nbytes(), view)


class RepeatingMode(StandInMode):
    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        # Its keys would keep alive each storage that is an operand.
        self.cache_enabled = False
        self._recipes: dict[Hashable, Any] = {}

    def __deepcopy__(self, _: object) -> RepeatingMode:
        """A copy of a module belongs to the same program."""
        return self

    def dispatch(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        key, operands = None, []
        if _is_repeatable(func) and not self.in_kernel_invocation:
            key, operands = describe_call(func, args, kwargs or {})
        if key in self._recipes:
            return self._repeat(self._recipes[key], operands)
        result = super().dispatch(func, types, args, kwargs or {})
        # With one storage twice, a view could be of either.
        if key and len({x.untyped_storage() for x in operands}) == len(operands):
            try:
                self._recipes[key] = _recipe(result, operands)
            except _Unusual:
                pass
        return result

    def _repeat(self, recipe: Any, operands: list[Any]) -> Any:
        if recipe is None:
            return None
        if type(recipe) is list:
            return recipe[0]([self._repeat(x, operands) for x in recipe[1:]])
        if recipe.is_base:
            return operands[recipe.base]
        if recipe.base is None:
            storage = torch.UntypedStorage(recipe.storage_bytes, device=_META)
        else:
            storage = operands[recipe.base].untyped_storage()
        return self.over(storage, recipe.dtype, *recipe.view)

    def over(
        self, storage: Any, dtype: torch.dtype, offset: int, *view: Any
    ) -> FakeTensor:
        """A tensor of that storage, with these sizes and strides. No mode sees it made."""
        nbytes = storage.nbytes()
        with torch._C._DisableTorchDispatch():
            meta = torch.empty(0, dtype=dtype, device=_META).set_(
                storage, offset, *view
            )
            # set_() grows one that FSDP2 has emptied, which taking a view does not.
            if storage.nbytes() != nbytes:
                storage.resize_(nbytes)
            return FakeTensor(self, meta, _CPU)
