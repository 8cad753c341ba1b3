"""A step on fake tensors, with all that training puts around it."""

import contextlib
import functools
import gc
import itertools
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from activation_benchmark import by_hand
from activation_benchmark.arms import Arm, Step

import torch
import torch.distributed as dist
from torch import nn, Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.hooks import RemovableHandle
from torch_knapsack.by_layer import LossByLayer
from torch_knapsack.trainers.compiler import Compiler
from torch_knapsack.trainers.layers import kind_of, layers_of
from torch_knapsack.trainers.shadow import replaced
from .adapters import lora_targets, with_adapters
from .anatomy import Anatomy
from .dry.backend import compile_without_code
from .dry.shards import Shards
from .dry.tensors import FakeWorld, reading_elements
from .optimizers import OPTIMIZERS
from .setup import check_layers, EstimateError, Setup
from .sources import Source


# Every later batch of a step runs beside the same gradients as the second.
_MOST_BATCHES = 2
_MOST_WEIGHTS = 2**17
_OPTIONS: dict[str, Any] = {"backend": compile_without_code, "dynamic": False}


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
        check_layers(len(layers_of(step.model)), f"the depth of {source.name}", 0)
        targets = lora_targets(step.model, setup)
        if setup.lora or source.adapter:
            step = with_adapters(self.world, step, source, setup)
        self.layers = layers = layers_of(step.model)
        self.model, self._root = step.model, _Root(step)
        self.has_head = step.head is not None
        self.anatomy = Anatomy.of(step.model, layers, targets)
        self._step = step._replace(layer_classes=[type(x).__name__ for x in layers])
        trained = step.trained()
        if setup.cards > 1:
            with self.world.building():
                shards = Shards(layers, self._root, setup.cards)
            trained = [shards.of.get(x, x) for x in trained]
        self._optimizer = OPTIMIZERS[setup.optimizer].make(trained)

    def compile(self) -> None:
        step = self._step
        if self._setup.compile == "whole":
            self._root.loss = functools.partial(Compiler(**_OPTIONS)(Step.loss), step)
        else:
            loss = LossByLayer(step.model, step.loss_fn or _unchanged, **_OPTIONS)
            self._root.loss = functools.partial(loss, *step.args, **step.kwargs)

    @contextlib.contextmanager
    def by_hand(self, arm: Arm) -> Iterator[None]:
        """Meanwhile the step is that of ``arm``, with no limit."""
        step, compiler = self._step, Compiler(**_OPTIONS)

        def compiled(function: Any, role: object) -> Any:
            run = compiler.calling(role)
            return lambda *args, **kwargs: run(function, args, kwargs)

        with contextlib.ExitStack() as stack:
            head = [step.model.get_submodule(step.head)] if step.head else []
            for module in (*self.layers, *head):
                stack.enter_context(replaced(module, "forward", module.forward))
            if arm.backend == "eager":
                by_hand.apply(step, arm)
            else:
                # As torchtitan has it. Dynamo would otherwise leave the layer to eager mode.
                stack.enter_context(
                    torch._dynamo.config.patch(
                        skip_fwd_side_effects_in_bwd_under_checkpoint=True
                    )
                )
                by_hand.apply(step, arm, functools.partial(compiled, role="loss"))
                for layer in self.layers:
                    layer.forward = compiled(layer.forward, kind_of(layer))
            stack.enter_context(replaced(self._root, "loss", step.loss))
            yield

    def passes(self) -> None:
        dtype = self._setup.autocast
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = self._root()
        if not (torch.is_tensor(loss) and loss.numel() == 1):
            raise EstimateError(
                "the step's result is not one number. Return a loss_fn that makes it so."
            )
        loss.backward()

    @property
    def batches(self) -> int:
        return min(self._setup.accumulate, _MOST_BATCHES)

    def update(self) -> None:
        self._optimizer.step()
        self._optimizer.zero_grad()


def counting_weights(source: Source) -> RemovableHandle:
    """Building a model takes as long as it has weights, whatever gives it so many."""
    numbers = itertools.count()

    def count(*_: Any) -> None:
        if next(numbers) > _MOST_WEIGHTS:
            raise EstimateError(
                f"{source.name} has over {_MOST_WEIGHTS:,} tensors of weights"
            )

    return register_module_parameter_registration_hook(count)


@contextlib.contextmanager
def fake_training(source: Source, setup: Setup) -> Iterator[FakeTraining]:
    if dist.is_available() and dist.is_initialized():
        raise EstimateError("estimate cannot run inside a distributed job")
    # What is frozen is not looked at when the step's tensors are searched for.
    gc.collect()
    gc.freeze()
    with contextlib.ExitStack() as stack:
        torch.default_generator.manual_seed(0)  # A draw may drop a layer.
        if setup.images:
            stack.enter_context(reading_elements())
        with counting_weights(source):
            training = FakeTraining(source, setup)
        if utils := sys.modules.get("transformers.utils.import_utils"):
            # It would build the attention masks that it skips for real tensors.
            stack.enter_context(replaced(utils, "is_fake_tensor", lambda _: False))
            # Only its path for the CPU has that.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Dynamo detected a call to a .*lru_cache")
        yield training


def why_not_sharded(source: Source, setup: Setup) -> str | None:
    """What FSDP2 cannot take, as its sharded tensors lack the ops of bitsandbytes."""
    if setup.load_in_4bit or source.quantization:
        return "--load-in-4bit" if setup.load_in_4bit else "quantized weights"
    return (
        f"--optimizer {setup.optimizer}"
        if OPTIMIZERS[setup.optimizer].is_8bit
        else None
    )
