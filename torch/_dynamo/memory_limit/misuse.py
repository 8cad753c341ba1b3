"""Notices the two ways to write a loop in which a limit never gets to plan."""

from __future__ import annotations

import warnings
from collections import Counter
from typing import Any, TYPE_CHECKING

import torch


if TYPE_CHECKING:
    from collections.abc import Callable, Mapping


# One optimizer makes fewer updates in a step, even a critic's.
_UPDATES_OF_A_LOOP = 6
# So many limits in a row that each take one step are made by a loop.
_LIMITS_OF_A_LOOP = 3


def update_counter() -> Callable[..., None]:
    """A hook for the optimizers of one block. It warns at once, as that may run for days."""
    updates: Counter[int] = Counter()

    @torch.compiler.disable
    def after_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        updates[id(optimizer)] += 1
        if updates[id(optimizer)] == _UPDATES_OF_A_LOOP:
            warnings.warn(
                f"MemoryLimit: an optimizer has made {_UPDATES_OF_A_LOOP} updates in one "
                "`with` block. A block is one step, and nothing is planned until steps have "
                "ended. If it is around the training loop, put it inside: `for batch in "
                "loader: with limit: ...`. For a Trainer, call "
                "torch_knapsack.hf.limit_memory(trainer, ...) before trainer.train().",
                stacklevel=4,
            )

    return after_update


class FirstSteps:
    """Those of equal limits in a row, each of which has compiled the same graph again."""

    def __init__(self) -> None:
        self._last: dict[tuple[str, str], Any] = {}
        self._count = 0

    def after_step(
        self, limit: str, steps: int, compile_ids: Mapping[str, Any]
    ) -> str | None:
        """Return a warning, if one is due."""
        own = {(limit, key): x for key, x in compile_ids.items() if steps == 1}
        is_again = any(
            (last := self._last.get(key))
            and last.frame_id == compile_id.frame_id
            and last.frame_compile_id < compile_id.frame_compile_id
            for key, compile_id in own.items()
        )
        self._last, self._count = own, self._count * is_again + 1
        if self._count != _LIMITS_OF_A_LOOP:
            return None
        return (
            "MemoryLimit: each step has had a limit of its own, which compiles the model "
            f"again and never gets to plan. Write `limit = {limit}` before the loop, and "
            "`with limit:` in it."
        )
