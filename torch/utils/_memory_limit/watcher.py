"""Shows a meter each tensor as it is made. A user's profiler can run beside it."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any, TYPE_CHECKING

import torch
from torch.utils._python_dispatch import (
    is_traceable_wrapper_subclass_type as is_wrapper,
    TorchDispatchMode,
)


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    from torch.utils._memory_limit.allocator import Ceiling
    from torch.utils._memory_limit.meter import Meter


@functools.cache
def _only_makes_results(op: torch._ops.OpOverload) -> bool:
    return op.namespace == "aten" and not (op.is_view or op._schema.is_mutable)


class Watcher(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or Dynamo would leave everything to eager mode.

    def __init__(self, meter: Meter, device: torch.device, ceiling: Ceiling) -> None:
        super().__init__()
        self._meter, self._ceiling = meter, ceiling
        self._allocator_name = f"empty_strided_{device.type}"
        self._allocators: dict[Any, Callable[..., torch.Tensor]] = {}
        self._last_module = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        resize = torch.UntypedStorage.resize_

        # FSDP frees and refills storages this way, which is no op.
        def resize_and_note(storage: torch.UntypedStorage, nbytes: int) -> Any:
            result = resize(storage, nbytes)
            self._meter.resized(storage)
            return result

        torch.UntypedStorage.resize_ = resize_and_note  # type: ignore[method-assign]
        try:
            with self:
                yield
        finally:
            del torch.UntypedStorage.resize_
            for module, allocate in self._allocators.items():
                setattr(module, self._allocator_name, allocate)

    def watch_generated_code(self) -> None:
        """Inductor's wrappers allocate past the dispatcher, through a global name."""
        codecache = sys.modules.get("torch._inductor.codecache")
        modules = codecache.PyCodeCache.modules if codecache else ()
        if not modules or modules[-1] is self._last_module:
            return
        self._last_module = modules[-1]
        for module in modules:
            allocate = getattr(module, self._allocator_name, None)
            if allocate and module not in self._allocators:
                self._allocators[module] = allocate
                noted = functools.partial(self._allocate, allocate)
                setattr(module, self._allocator_name, noted)

    def _allocate(self, allocate: Callable[..., Any], *args: Any) -> torch.Tensor:
        tensor = self._ceiling.call(lambda: allocate(*args))
        self._meter.allocated([tensor])
        return tensor

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        is_op = isinstance(func, torch._ops.OpOverload)
        if is_op and any(map(is_wrapper, types)):
            return NotImplemented  # Its ops on the inner tensors come here in turn.
        self.watch_generated_code()
        has_generator = any(
            isinstance(x, torch.Generator) for x in (*args, *kwargs.values())
        )
        if is_op and _only_makes_results(func) and not has_generator:
            is_random = torch.Tag.nondeterministic_seeded in func.tags
            result = self._ceiling.call(lambda: func(*args, **kwargs), is_random)
        else:
            result = func(*args, **kwargs)
        self._meter.ran(func, args, result)
        self._meter.allocated((*args, *kwargs.values(), result))
        return result
