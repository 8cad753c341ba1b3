"""A language model's head under the losses that people write, and a way to train it."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ac_common import budget_config
from activation_benchmark.measure import peak_bytes

import torch
import torch.nn.functional as F
from torch import nn, Tensor
from torch._functorch._activation_checkpointing.plan import Plan, register_plan_observer


WIDTH, VOCABULARY = 16, 512


def cross_entropy(logits: Tensor, labels: Tensor, **options: Any) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)


class LanguageModel(nn.Module):
    """``loss(logits, labels)`` over one small layer, so that the logits set the peak."""

    def __init__(self, loss: Callable[[Tensor, Tensor], Any] = cross_entropy) -> None:
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, WIDTH)
        self.body = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
        self.head: nn.Module = nn.Linear(WIDTH, VOCABULARY)
        self.loss = loss

    def logits(self, ids: Tensor) -> Tensor:
        return self.head(self.body(self.table(ids)))

    def forward(self, ids: Tensor, labels: Tensor) -> Any:
        return self.loss(self.logits(ids), labels)


def batch(*shape: int, device: str = "cpu") -> list[Tensor]:
    """Tokens and labels, of which the first third of each row are ignored."""
    ids, labels = torch.randint(VOCABULARY, (2, *shape), device=device)
    labels[..., : shape[-1] // 3] = -100
    return [ids, labels]


class Trained(NamedTuple):
    result: Any
    gradients: list[Tensor]
    peak_bytes: int
    plans: list[Plan]

    @property
    def tile_counts(self) -> list[int]:
        return [loop.count for plan in self.plans for loop in plan.tiles]


def train(
    model: nn.Module,
    inputs: Sequence[Tensor],
    budget: float | None = None,
    backend: str = "aot_eager",
    backward: Callable[[Any], object] = Tensor.backward,
    dynamic: bool = False,
    **options: Any,
) -> Trained:
    """A seeded step on a copy of ``model``: under "peak_aware", or eager without a budget."""
    model, plans = copy.deepcopy(model), []
    forward: Any = model
    if budget is not None:
        forward = torch.compile(model, backend=backend, dynamic=dynamic, fullgraph=True)
    with (
        budget_config(1.0 if budget is None else budget, "peak_aware", **options),
        register_plan_observer(plans.append),
    ):
        torch.manual_seed(0)
        result = forward(*inputs)
        backward(result)
        trained = [p for p in model.parameters() if p.requires_grad]
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in trained]
        model.zero_grad()
        peak = peak_bytes(lambda: backward(forward(*inputs)), inputs[0].device)
    return Trained(result, gradients, peak, plans)
