"""The training step that a user's function returns, as ``sweep`` takes it."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from activation_benchmark.arms import find_head, InvalidStep, Step

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch_knapsack.sweep.step import find_function, step_from
from ..dry.tensors import FakeWorld
from ..setup import check_tokens, EstimateError, Setup
from .source import Lines, Source


_SIZES = "batch_size", "seq_len"


def _sizes_of(step: Step) -> tuple[int | None, int | None]:
    """Those of its first input. Only tokens are known to have a sequence."""
    inputs = tree_leaves((step.args, dict(step.kwargs)))
    first = next((x for x in inputs if torch.is_tensor(x) and x.dim()), None)
    if first is None:
        return None, None
    are_tokens = first.dim() == 2 and not first.is_floating_point()
    return len(first), first.size(1) if are_tokens else None


def _resized(shape: torch.Size, old: Any, new: Any) -> tuple[int, ...]:
    for count in (2, 1):
        if shape[:count] == old[:count]:
            return (*new[:count], *shape[count:])
    is_flattened = old[1] and shape[:1] == (old[0] * old[1],)
    return (new[0] * new[1], *shape[1:]) if is_flattened else shape


class FromFunction(Source):
    """
    The function is given ``batch_size`` and ``seq_len`` if it takes them. Otherwise its
    inputs and labels are given those sizes afterwards.
    """

    def __init__(self, function: str | Callable[..., Any]) -> None:
        is_name = isinstance(function, str)
        name = getattr(function, "__name__", "the step")
        super().__init__(function if is_name else name)
        try:
            self._function = find_function(function) if is_name else function
        except InvalidStep as error:
            raise EstimateError(error) from error
        self._parameters = inspect.signature(self._function).parameters

    def complete(self, setup: Setup) -> Setup:
        self.refuse(setup, "makes its own inputs", "image_size", "images", "frames")
        sizes = {name: getattr(setup, name) for name in _SIZES}
        for name in self._parameters.keys() & sizes.keys():
            default = self._parameters[name].default
            sizes[name] = sizes[name] or (default if type(default) is int else None)
        found = _sizes_of(self._call(FakeWorld(), sizes))
        for name, size in zip(_SIZES, found):
            if sizes[name] and not size and name not in self._parameters:
                raise EstimateError(
                    f"cannot tell where the inputs of {self.name} have their {name}. "
                    "Give the function a parameter of that name."
                )
            sizes[name] = sizes[name] or size
        rows, length = (size or 1 for size in sizes.values())
        check_tokens(rows * length, f"{rows:,} x {length:,}")
        default = "whole" if setup.cards == 1 else "layers"
        return replace(setup, compile=setup.compile or default, **sizes)

    def lines(self, setup: Setup) -> Lines:
        module, _, function = self.name.rpartition(":")
        sizes = {x: getattr(setup, x) for x in _SIZES if x in self._parameters}
        given = ", ".join(f"{name}={size}" for name, size in sizes.items() if size)
        call = f"{self.name.replace(':', '.')}({given})"
        loading = [
            f"model, _, loss_fn = {call}" if self._has_loss else f"model, _ = {call}"
        ]
        if self._is_step:
            loading = [f"step = {call}", "model, loss_fn = step.model, step.loss_fn"]
        if setup.dtype:
            loading.append(f"model.to({setup.dtype})")
        shape = " x ".join(str(n) for n in (setup.batch_size, setup.seq_len) if n)
        return Lines(
            loading,
            f"inputs like those of {function}{shape and f', for {shape}'}",
            "loss_fn" if self._has_loss else "lambda loss: loss",
            self._arguments,
            (module,) if module else (),
        )

    def _call(self, world: FakeWorld, sizes: dict[str, Any]) -> Step:
        given = {k: v for k, v in sizes.items() if v and k in self._parameters}
        with world.building():
            made = functools.cache(functools.partial(self._function, **given))
            step = step_from(made, self.name)
        self._is_step, self._has_loss = made() is step, step.loss_fn is not None
        is_one = not self._is_step and torch.is_tensor(made()[1])
        self._arguments = "**batch" if step.kwargs else "batch" if is_one else "*batch"
        made.cache_clear()
        # What it did not make itself is real, and must be left as it is.
        args, kwargs = tree_map_only(
            torch.Tensor, world.adopt, (step.args, step.kwargs)
        )
        model = world.adopt_module(step.model)
        return Step(
            model, args, kwargs, step.loss_fn, head=step.head or find_head(model)
        )

    def build(self, world: FakeWorld, setup: Setup) -> Step:
        sizes = {name: getattr(setup, name) for name in _SIZES}
        step = self._call(world, sizes)
        old = _sizes_of(step)
        new = [n if k in self._parameters else sizes[k] for k, n in zip(_SIZES, old)]
        state = {*step.model.parameters(), *step.model.buffers()}
        if tuple(new) != old:
            self.notes = [
                f"{self.name} does not take the sizes that were asked for, so the tensors "
                "that it makes were resized."
            ]
        with world.building():
            # Labels may be anywhere, such as in the closure of the loss.
            for x in world.tensors() if tuple(new) != old else ():
                if x not in state and (shape := _resized(x.shape, old, new)) != x.shape:
                    x.data = x.new_ones(shape)
            if setup.dtype:
                step.model.to(setup.dtype)
                for x in tree_leaves((step.args, dict(step.kwargs))):
                    if torch.is_tensor(x) and x.is_floating_point():
                        x.data = x.to(setup.dtype)
        if not step.trained():
            raise EstimateError(f"{self.name}: no parameter requires a gradient")
        return step
