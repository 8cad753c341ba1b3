"""
Lets the calls of a measured step keep what they save, for as long as there is room.

Nobody knows yet what the rest of the step needs. So each op and each call says what it is
about to allocate, and the first that would not fit has all calls drop what they have saved.
If that is not enough, state leaves for the host.
"""

from __future__ import annotations

import weakref
from typing import Any, Protocol, TYPE_CHECKING

from .storages import storages_of


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from .op_memory import OpMemory


# The workspace of an op whose operands are below this share of the limit is left out.
_NEGLIGIBLE = 0.002


class Droppable(Protocol):
    def drop_saved(self) -> None: ...


class Room:
    """Of one step. Calls keep what they save while no more than ``most_bytes`` are alive."""

    def __init__(
        self, limit_bytes: int, most_bytes: int, ops: OpMemory, has_kernels: bool
    ) -> None:
        self.limit_bytes, self._most_bytes = limit_bytes, most_bytes
        self._ops, self._has_kernels = ops, has_kernels
        self.is_left = True
        # Moves state to the host, until so many more bytes fit.
        self.spill: Callable[[int], None] | None = None
        self._calls: weakref.WeakSet[Droppable] = weakref.WeakSet()

    def lend(self, call: Droppable) -> None:
        self._calls.add(call)
        if not self.is_left:
            call.drop_saved()

    def make(self, live_bytes: int, nbytes: int) -> None:
        """``nbytes`` are about to be allocated."""
        if self.is_left and self._calls and live_bytes + nbytes > self._most_bytes:
            self.is_left = False
            for call in list(self._calls):
                call.drop_saved()
        if self.spill:
            self.spill(nbytes)

    def before_op(
        self,
        op: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        live_bytes: int,
        is_eager: bool,
    ) -> int:
        """Return an op's workspace. A graph's call has made room for its own ops."""
        is_large = self._has_kernels and (
            sum(x.nbytes() for x in storages_of(args)) > _NEGLIGIBLE * self.limit_bytes
        )
        needs_room = is_eager and (self.spill or (self.is_left and self._calls))
        if not (is_large or needs_room):
            return 0
        nbytes = self._ops.of(op, args, kwargs, self.limit_bytes - live_bytes)
        if needs_room:
            self.make(live_bytes, sum(nbytes))
        return nbytes.workspace_bytes * self._has_kernels
