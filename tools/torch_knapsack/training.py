"""What the integrations with trainers share."""

import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.memory_limit import MemoryLimit


# A step that has taken so many seconds explains itself.
_PATIENCE = 5.0


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Shadow an attribute, and afterwards leave no trace on ``owner``."""
    own = vars(owner).copy()
    vars(owner)[name] = value
    try:
        yield
    finally:
        if name in own:
            vars(owner)[name] = own[name]
        else:
            del vars(owner)[name]


def _call(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return fn(*args, **kwargs)


class Compiler:
    """
    Compiles a function once for each role that it is called in. Training, evaluation and
    a reference model then do not use up each other's recompiles.
    """

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._compiled: dict[object, Callable[..., Any]] = {}

    def __call__(self, function: Any, *role: object) -> Callable[..., Any]:
        key = function, torch.is_grad_enabled(), role
        if key not in self._compiled:
            own = types.FunctionType(function.__code__.replace(), function.__globals__)
            self._compiled[key] = torch.compile(own, **self._options)
        return self._compiled[key]

    def calling(self, *role: object) -> Callable[[Any, Any, Any], Any]:
        """A compiled ``lambda fn, args, kwargs: fn(*args, **kwargs)``."""
        return self(_call, *role)


class LimitedSteps(contextlib.ExitStack):
    """The ``with limit:`` block of a loop that tells of its steps by callbacks."""

    def __init__(self, limit: MemoryLimit, speaks: bool) -> None:
        super().__init__()
        self.limit, self.is_open, self._speaks = limit, False, speaks

    def open(self) -> None:
        """Begin a step, unless one is running. ``close`` ends it."""
        if self.is_open:
            return
        if self._speaks and not self.limit.settled:
            timer = threading.Timer(_PATIENCE, self._explain)
            timer.start()
            self.callback(timer.cancel)
        self.enter_context(self.limit)
        self.enter_context(replaced(self, "is_open", True))

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Under the limit, which is in force already between the batches of a step."""
        with contextlib.nullcontext() if self.is_open else self:
            self.open()
            yield

    def metrics(self) -> dict[str, float]:
        if (peak_bytes := self.limit.peak_bytes) is None:
            return {}
        return {
            "memory_peak_gib": peak_bytes / 2**30,
            "memory_recomputed": self.limit.recomputed_share or 0.0,
        }

    def _explain(self) -> None:
        from tqdm.auto import tqdm  # Every trainer has it.

        self._speaks = False
        message = (
            f"{self.limit!r}: compiling the model, and planning what to recompute. "
            "The first three steps are slow, and less so after a restart."
        )
        tqdm.write(message, file=sys.stderr)
