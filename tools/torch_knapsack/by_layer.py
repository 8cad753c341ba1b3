"""Compiles a model layer by layer in a plain loop, as the integrations with trainers do."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn, Tensor
from torch_knapsack.trainers.largest import first_shape
from torch_knapsack.trainers.planned import PlannedModel


__all__ = ["LossByLayer"]


def own_loss(output: Any) -> Tensor:
    if (loss := getattr(output, "loss", None)) is None:
        raise ValueError("the model returned no loss: pass labels, or give a loss_fn")
    return loss


class LossByLayer(nn.Module):
    """
    Takes the model's arguments, and returns ``loss_fn`` of its output, by default ``.loss``.

    Each kind of layer is a graph, and a head is one with its loss, so that the logits need
    not exist whole. If batches differ, ``largest`` is the shape of the largest one's
    ``input_ids``, or of its first input. ``options`` are those of ``torch.compile``.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[[Any], Tensor] = own_loss,
        *,
        largest: Sequence[int] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.model, self._loss_fn = model, loss_fn
        self._planned, self._largest = PlannedModel([model], **options), largest
        if largest is not None:
            if not isinstance(largest, Sequence) or not all(
                isinstance(size, int) and size > 0 for size in largest
            ):
                raise ValueError(
                    f"largest is a shape, such as (8, 2048), and not {largest!r}"
                )
            self._planned.expect(largest)

    def _loss(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._loss_fn(self.model(*args, **kwargs))

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if self._largest is not None:
            shape = first_shape(args) or first_shape(kwargs)
            if len(shape) != len(self._largest):
                raise ValueError(
                    f"largest is {tuple(self._largest)}, but the batch's first input has "
                    f"the shape {shape}"
                )
            self._planned.note_batch(shape)
        return self._planned.loss(self._loss, *args, **kwargs)
