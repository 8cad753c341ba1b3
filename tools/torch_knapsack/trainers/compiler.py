"""Calls ``torch.compile``, so that no use of a function takes another's recompiles."""

import types
from collections.abc import Callable, Iterable
from typing import Any

import torch


def _call(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return fn(*args, **kwargs)


class Compiler:
    """Compiles a function once for each role that it is called in."""

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._compiled: dict[object, Callable[..., Any]] = {}
        # Whether batches are known to differ, so that no static graph is worth making.
        self.sizes_vary = False

    def __call__(
        self, function: Any, *role: object, name: str | None = None
    ) -> Callable[..., Any]:
        key = function, torch.is_grad_enabled(), role
        if key not in self._compiled:
            code = function.__code__
            fields = (
                x for x in ("co_name", "co_qualname") if name and hasattr(code, x)
            )
            code = code.replace(**dict.fromkeys(fields, name))
            own = types.FunctionType(code, function.__globals__)
            self._compiled[key] = torch.compile(own, **self._options)
        return self._compiled[key]

    def calling(
        self, *role: object, name: str | None = None
    ) -> Callable[[Any, Any, Any], Any]:
        """A compiled ``lambda fn, args, kwargs: fn(*args, **kwargs)``."""
        return self(_call, *role, name=name)

    def mark_sizes(self, values: Iterable[Any]) -> None:
        """A size that meets a weight's becomes static again while it is traced."""
        if self.sizes_vary and self._options.get("dynamic") is None:
            for value in values:
                if torch.is_tensor(value) and not is_weight(value):
                    torch._dynamo.maybe_mark_dynamic(value, [*range(value.dim())])


def is_weight(tensor: torch.Tensor) -> bool:
    return any(isinstance(x, torch.nn.Parameter) for x in (tensor, tensor._base))
