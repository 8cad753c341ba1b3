"""
Runs an optimizer's own step on a few parameters at a time.

A fused kernel passes over each tensor once, and does that where the tensor lives. PyTorch's
other implementations pass several times, and make temporaries as large as all parameters.
They treat each parameter by itself, so parts give the same bits. Any other optimizer may
couple its parameters, and runs whole.
"""

from __future__ import annotations

import contextlib
import inspect
from typing import Any, TYPE_CHECKING

import torch
from torch._functorch._activation_checkpointing.analysis.ops import tensor_bytes
from torch.utils._pytree import tree_leaves
from .homes import home_of, movable


if TYPE_CHECKING:
    from collections.abc import Iterator

    from .homes import Mover


def has_parts(optimizer: torch.optim.Optimizer) -> bool:
    return (
        inspect.unwrap(type(optimizer).step).__module__.startswith("torch.optim.")
        and not isinstance(optimizer, torch.optim.LBFGS)
        and not any(
            x.get("fused") or x.get("differentiable") for x in optimizer.param_groups
        )
    )


def least_state(optimizer: torch.optim.Optimizer) -> Iterator[tuple[Any, int]]:
    """Each weight that it trains, and how many of that size it is sure to hold for it."""
    for group in getattr(optimizer, "param_groups", ()):
        if isinstance(optimizer, torch.optim.Adam):
            copies = 2 + bool(group["amsgrad"])
        else:
            copies = isinstance(optimizer, torch.optim.SGD) and bool(group["momentum"])
        yield from ((x, copies) for x in group["params"] if x.requires_grad)


def _with_groups(optimizer: Any, groups: list[dict[str, Any]]) -> Any:
    """It shares the optimizer's state, and all else."""
    other = object.__new__(type(optimizer))
    vars(other).update(vars(optimizer), param_groups=groups)
    return other


def _parts(group: dict[str, Any], most_bytes: int) -> Iterator[list[torch.Tensor]]:
    part, nbytes = [], 0
    for weight in (x for x in group["params"] if x.grad is not None):
        if part and nbytes + tensor_bytes(weight) > most_bytes:
            yield part
            part, nbytes = [], 0
        part.append(weight)
        nbytes += tensor_bytes(weight)
    if part:
        yield part


def step_in_parts(
    mover: Mover, part_bytes: int, args: Any, kwargs: Any
) -> tuple[Any, Any]:
    """The last pre-hook of a step. It returns arguments that leave nothing to update."""
    optimizer, loss = args[0], None
    closure = kwargs.get("closure", next(iter(args[1:]), None))
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
    step = type(optimizer).step.__wrapped__
    for group in optimizer.param_groups:
        for part in _parts(group, part_bytes):
            states = [optimizer.state.get(x) for x in part]
            tensors = tree_leaves((part, [x.grad for x in part], states))
            with contextlib.ExitStack() as stack:
                for storage in filter(home_of, movable(tensors, mover.arena.device)):
                    stack.enter_context(mover.on_device(storage))
                step(_with_groups(optimizer, [{**group, "params": part}]))
    return (_with_groups(optimizer, []), closure and (lambda: loss)), {}
