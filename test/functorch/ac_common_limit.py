"""A small language model, and training loops of it whose every step is measured."""

import contextlib
import gc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ac_common import BudgetTestCase
from activation_benchmark.total import total_peak

import torch
import torch.nn.functional as F
from torch import nn, Tensor
from torch._functorch._activation_checkpointing.plan import register_plan_observer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.memory_limit import MemoryLimit


VOCABULARY = 128


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(
        self,
        width: int = 32,
        depth: int = 4,
        checkpoints: bool = False,
        breaks: bool = False,
    ) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(Layer(width) for _ in range(depth))
        self.head = nn.Linear(width, VOCABULARY)
        self.checkpoints, self.breaks = checkpoints, breaks

    def hidden(self, x: Tensor, layers: Sequence[nn.Module]) -> Tensor:
        for layer in layers:
            x = (
                checkpoint(layer, x, use_reentrant=False)
                if self.checkpoints
                else layer(x)
            )
        return x

    def forward(self, ids: Tensor) -> Tensor:
        layers = list(self.layers)
        x = self.hidden(self.table(ids), layers[:2])
        if self.breaks:
            torch._dynamo.graph_break()
        return F.cross_entropy(self.head(self.hidden(x, layers[2:])), ids)


def tokens(count: int, device: str = "cpu") -> Tensor:
    return torch.arange(count, device=device) * 7 % VOCABULARY


class MemoryLimitTestCase(BudgetTestCase):
    def setUp(self) -> None:
        super().setUp()
        torch._dynamo.reset()
        if torch.cuda.is_initialized():
            # A workspace may have been cut from a large block, which then stays reserved.
            gc.unfreeze()
            gc.collect()
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
        # This hides what earlier tests left alive, and makes each collection quick.
        gc.freeze()
        self.addCleanup(gc.unfreeze)


class OpLog(TorchDispatchMode):
    """Each op that runs, compiled or not, with the elements of its first tensor."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[tuple[Any, int]] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        sizes = (x.numel() for x in tree_leaves(args) if torch.is_tensor(x))
        self.ops.append((func, next(sizes, 0)))
        return func(*args, **(kwargs or {}))


class Run(NamedTuple):
    losses: list[float]
    peaks: list[int]
    # For each step, the number of graphs that were partitioned in it.
    compiles: list[int]


def train(
    model: Any,
    lengths: Sequence[int],
    limit: MemoryLimit | None = None,
    batches: int = 1,
    update: Callable[[], object] | None = None,
) -> Run:
    """An AdamW step for each length. ``update`` stands in for the optimizer."""
    optimizer = None if update else torch.optim.AdamW(model.parameters())
    device = str(next(model.parameters()).device)
    run = Run([], [], [])
    for length in lengths:
        plans: list[None] = []
        with (
            register_plan_observer(lambda _: plans.append(None)),
            total_peak(run.peaks, device),
            limit or contextlib.nullcontext(),
        ):
            for _ in range(batches - 1):
                model(tokens(length, device)).backward()
            (loss := model(tokens(length, device))).backward()
            if optimizer:
                optimizer.step()
                optimizer.zero_grad()
            elif update:
                update()
        run.losses.append(loss.item())
        run.compiles.append(len(plans))
    return run


def a_third_of_the_way(length: int, device: str = "cpu", batches: int = 1) -> int:
    """A limit between the totals of ``Model`` with checkpoints and without."""
    low, high = (
        train(Model(checkpoints=on).to(device), [length] * 2, batches=batches).peaks[1]
        for on in (True, False)
    )
    return low + (high - low) // 3
