"""Small models with different memory profiles, and their planned and true peaks."""

import copy
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn, Tensor
from torch._functorch import partitioners
from torch._functorch._activation_checkpointing import plan_summary
from torch._functorch._activation_checkpointing.buffer_graph import BufferGraph
from torch.testing._internal.activation_memory import peak_bytes
from torch.testing._internal.common_activation_budget import budget_config


class Residual(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(self.norm(x))))


class TiedLanguageModel(nn.Module):
    """Its logits are larger than any layer, and its layers are unequal."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(256, 32)
        self.layers = nn.Sequential(*(Residual(32, n) for n in (128, 64, 192, 128)))

    def forward(self, ids: Tensor) -> Tensor:
        return F.cross_entropy(self.layers(self.table(ids)) @ self.table.weight.T, ids)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(nn.Conv2d(16, 16, 3, padding=1) for _ in range(3))
        self.up = nn.ModuleList(nn.Conv2d(32, 16, 3, padding=1) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for conv in self.down:
            skips.append(F.silu(conv(x)))
            x = F.avg_pool2d(skips[-1], 2)
        for conv in self.up:
            x = F.interpolate(x, scale_factor=2.0)
            x = F.silu(conv(torch.cat([x, skips.pop()], 1)))
        return x


Workload = tuple[nn.Module, list[Tensor]]

WORKLOADS: dict[str, Callable[[], Workload]] = {
    "residual": lambda: (
        nn.Sequential(*(Residual(32, 128) for _ in range(6))),
        [torch.randn(1024, 32)],
    ),
    "tied_logits": lambda: (TiedLanguageModel(), [torch.randint(256, (1024,))]),
    "unet": lambda: (UNet(), [torch.randn(4, 16, 32, 32)]),
}


class _WithLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = copy.deepcopy(model)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(*inputs).square().mean()


def plan_and_measure(
    model: nn.Module,
    inputs: Sequence[Tensor],
    budget: float = 1.0,
    solver: str = "dp",
    backend: str = "aot_eager",
    dynamic: bool = False,
    **options: Any,
) -> tuple[plan_summary.PlanSummary, int]:
    """Compile a step as one graph. Return the logged plan and the allocator's peak."""
    model = _WithLoss(model)
    with (
        budget_config(budget, solver, **options),
        mock.patch.object(plan_summary, "plan_log") as plan_log,
    ):
        loss = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)
        loss(*inputs).backward()
    model.zero_grad()
    return plan_log.debug.call_args.args[1], peak_bytes(
        lambda: loss(*inputs).backward()
    )


def trace_buffer_graph(model: nn.Module, inputs: Sequence[Tensor]) -> BufferGraph:
    with mock.patch.object(
        partitioners,
        "choose_saved_values_set",
        wraps=partitioners.choose_saved_values_set,
    ) as choose:
        plan_and_measure(model, inputs)
    return BufferGraph(*choose.call_args.args)
