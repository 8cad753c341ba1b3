"""A step on fake tensors, with all that training puts around it."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from activation_benchmark import by_hand
from activation_benchmark.arms import Arm, find_head, Step

import torch
import torch.distributed as dist
from torch import nn, Tensor
from torch_knapsack.by_layer import LossByLayer
from torch_knapsack.errors import require
from torch_knapsack.trainers.compiler import Compiler
from torch_knapsack.trainers.layers import layers_of
from torch_knapsack.trainers.shadow import replaced
from .dry.backend import compile_without_code
from .dry.tensors import FakeWorld
from .setup import EstimateError, Setup, Source


OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": functools.partial(torch.optim.AdamW, fused=True),
    "adamw-foreach": functools.partial(torch.optim.AdamW, foreach=True),
    "sgd": functools.partial(torch.optim.SGD, foreach=True),
    "sgd-momentum": functools.partial(torch.optim.SGD, momentum=0.9, foreach=True),
}
# Every later batch of a step runs beside the same gradients as the second.
_MOST_BATCHES = 2
_NF4_BLOCK = 64


class _Linear4bit(nn.Linear):
    """As bitsandbytes' own, whose parameter cannot be a fake tensor."""

    quant_state: Any

    def forward(self, input: Tensor) -> Tensor:
        import bitsandbytes

        return bitsandbytes.matmul_4bit(
            input, self.weight, self.quant_state, bias=self.bias
        )


def _quantize(linear: Any) -> None:
    from bitsandbytes.functional import QuantState

    weight = linear.weight
    packed, absmax = torch.ops.bitsandbytes.quantize_4bit(
        weight, _NF4_BLOCK, "nf4", torch.uint8
    )
    linear.__class__, linear.weight = _Linear4bit, nn.Parameter(packed, False)
    linear.quant_state = QuantState(
        absmax, weight.shape, None, _NF4_BLOCK, "nf4", weight.dtype
    )


def _with_lora(world: FakeWorld, step: Step, rank: int, setup: Setup) -> Step:
    require("peft", "--lora", EstimateError)
    import peft

    layers = layers_of(step.model) or [step.model]
    linear = {x for layer in layers for x in layer.modules() if type(x) is nn.Linear}
    paths = [path for path, x in step.model.named_modules() if x in linear]
    is_hf = hasattr(step.model, "config")
    config = peft.LoraConfig(
        r=rank,
        target_modules=list(setup.lora_modules) or ("all-linear" if is_hf else paths),
        init_lora_weights=False,
    )
    with world.building(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        try:
            model = peft.get_peft_model(step.model, config)
        except ValueError as error:
            raise EstimateError(f"--lora: {error}") from error
        if setup.load_in_4bit:
            require("bitsandbytes", "--load-in-4bit", EstimateError)
            for module in linear:
                _quantize(module)
    return step._replace(model=model, head=find_head(model))


@contextlib.contextmanager
def _process_group(cards: int) -> Iterator[None]:
    """Its collectives do nothing."""
    if dist.is_available() and dist.is_initialized():
        raise EstimateError("estimate cannot run inside a distributed job")
    if cards == 1:
        yield
        return
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=cards)
    try:
        yield
    finally:
        dist.destroy_process_group()


class _Root(nn.Module):
    """What FSDP2 goes around, however the loss is taken."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self.model, self.loss = step.model, step.loss

    def forward(self) -> Tensor:
        return self.loss()


def _unchanged(loss: Tensor) -> Tensor:
    return loss


class FakeTraining:
    """It is eager until ``compile`` is called."""

    def __init__(self, source: Source, setup: Setup) -> None:
        self.world, self._setup = FakeWorld(), setup
        step = source.build(self.world, setup)
        if setup.lora:
            step = _with_lora(self.world, step, setup.lora, setup)
        layers = layers_of(step.model)
        self.model, self._root = step.model, _Root(step)
        self.can_checkpoint, self.has_head = bool(layers), step.head is not None
        if setup.cards > 1:
            self._shard([*layers, self._root])
        self._step = step._replace(layer_classes=[type(x).__name__ for x in layers])
        trained: list[Any] = step.trained()
        if setup.cards > 1 and setup.optimizer == "adamw":
            # DTensor's dispatch is quadratic in a list's length, and fused kernels take
            # no more memory in groups.
            trained = [{"params": [x]} for x in trained]
        self._optimizer = OPTIMIZERS[setup.optimizer](trained)

    def _shard(self, modules: list[nn.Module]) -> None:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh("cpu", (self._setup.cards,))
        with self.world.building():
            for module in modules:
                fully_shard(module, mesh=mesh)

    def compile(self) -> None:
        step, options = self._step, {"backend": compile_without_code, "dynamic": False}
        if self._setup.compile == "whole":
            self._root.loss = functools.partial(Compiler(**options)(Step.loss), step)
        else:
            loss = LossByLayer(step.model, step.loss_fn or _unchanged, **options)
            self._root.loss = functools.partial(loss, *step.args, **step.kwargs)

    def run_eagerly(self, arm: Arm) -> None:
        """What an arm adds to the model stays."""
        by_hand.apply(self._step, arm)
        self._root.loss = self._step.loss

    def passes(self) -> None:
        dtype = self._setup.autocast
        for _ in range(self.batches):
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                loss = self._root()
            if not (torch.is_tensor(loss) and loss.numel() == 1):
                raise EstimateError(
                    "the step's result is not one number. Return a loss_fn that makes "
                    "it so."
                )
            loss.backward()

    @property
    def batches(self) -> int:
        return min(self._setup.accumulate, _MOST_BATCHES)

    def update(self) -> None:
        self._optimizer.step()
        self._optimizer.zero_grad()


@contextlib.contextmanager
def fake_training(source: Source, setup: Setup) -> Iterator[FakeTraining]:
    with _process_group(setup.cards), contextlib.ExitStack() as stack:
        training = FakeTraining(source, setup)
        if utils := sys.modules.get("transformers.utils.import_utils"):
            # It would build the attention masks that it skips for real tensors.
            stack.enter_context(replaced(utils, "is_fake_tensor", lambda _: False))
            # Only its path for the CPU has that.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Dynamo detected a call to a .*lru_cache")
        yield training
