"""Opens and closes a limit's block for a loop that is not the user's."""

import contextlib
import sys
import threading
from collections.abc import Iterator

import torch
from torch.utils.memory_limit import MemoryLimit
from .shadow import replaced


# A step that has taken so many seconds explains itself.
_PATIENCE = 5.0


def as_limit(
    limit: MemoryLimit | int | float | str,
    device: torch.device | str | None,
    strict: bool,
    host: int | float | str | None,
    default_device: torch.device | None = None,
) -> MemoryLimit:
    if not isinstance(limit, MemoryLimit):
        return MemoryLimit(limit, device or default_device, strict=strict, host=host)
    if device or host or not strict:
        raise TypeError(f"give device, strict and host to {limit!r}, and not beside it")
    return limit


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
