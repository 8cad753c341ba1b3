"""What an expert does by hand: checkpoint each layer, and take the loss in slices."""

from __future__ import annotations

import functools
from typing import Any, TYPE_CHECKING

from activation_benchmark.arms import InvalidStep

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint


if TYPE_CHECKING:
    from collections.abc import Callable

    from activation_benchmark.arms import Arm, Step


SLICES = 16


class _Logits:
    """
    Stands for the head's output until the cross entropy, so that no model is rewritten.

    It follows what is usually done to logits in between, by doing it to the head's input.
    """

    def __init__(
        self, summed: Callable[..., Tensor], hidden: Tensor, classes: int
    ) -> None:
        self.summed, self.hidden, self.classes = summed, hidden, classes

    def _of(self, hidden: Tensor) -> _Logits:
        return _Logits(self.summed, hidden, self.classes)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.hidden.shape[:-1], self.classes)

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    def size(self, dim: int) -> int:
        return self.shape[dim]

    def float(self) -> _Logits:
        return self  # Every slice is widened.

    contiguous = float

    def flatten(self, start: int, end: int) -> _Logits:
        return self._of(self.hidden.flatten(start, end))

    def reshape(self, *shape: int) -> _Logits:
        return self._of(self.hidden.reshape(*shape[:-1], self.hidden.shape[-1]))

    view = reshape

    def __getitem__(self, index: Any) -> _Logits:
        return self._of(self.hidden[index])

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not F.cross_entropy:
            return NotImplemented
        return args[0].cross_entropy(args[1], kwargs or {})

    def cross_entropy(self, labels: Tensor, options: dict[str, Any]) -> Tensor:
        if options.get("weight") is not None or options.get("reduction") == "none":
            raise NotImplementedError("the expert slices an unweighted sum or mean")

        total: Any = 0
        for part in zip(self.hidden.chunk(SLICES), labels.chunk(SLICES)):
            total = total + self.summed(*part, options)
        if options.get("reduction") == "sum":
            return total
        return total / (labels != options.get("ignore_index", -100)).sum()


def _summed(
    head: Callable[[Tensor], Tensor],
    hidden: Tensor,
    labels: Tensor,
    options: dict[str, Any],
) -> Tensor:
    options = {**options, "reduction": "sum"}
    return F.cross_entropy(head(hidden).float(), labels, **options)


def _defer(summed: Callable[..., Tensor], classes: int, hidden: Tensor) -> _Logits:
    return _Logits(summed, hidden, classes)


# Dynamo skips the code in torch/utils, and this must compile with the model.
for _function in (_defer, _summed, *vars(_Logits).values()):
    _function = getattr(_function, "fget", getattr(_function, "__func__", _function))
    if hasattr(_function, "__code__"):
        _function.__code__ = _function.__code__.replace(co_filename="<sliced loss>")


def apply(step: Step, arm: Arm, wrap: Callable[[Any], Any] = lambda x: x) -> None:
    """Edit the model of ``step`` as ``arm`` says. ``wrap`` is given a slice's loss."""
    for layer in step.layers() if arm.checkpoint else ():
        layer.forward = functools.partial(
            checkpoint, layer.forward, use_reentrant=False
        )
    if arm.sliced_loss:
        if step.head is None:
            raise InvalidStep("the expert needs the name of the model's head")
        head: Any = step.model.get_submodule(step.head)
        summed = functools.partial(
            checkpoint, _summed, head.forward, use_reentrant=False
        )
        head.forward = functools.partial(_defer, wrap(summed), head.out_features)
