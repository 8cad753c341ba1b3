"""A language model's training at full size on CUDA, for the commands that read its allocator.

Weights are in bfloat16, the optimizer is fused AdamW, and the loss is taken in float32.
Nothing here needs values, so it runs on a mock driver too.
"""

import argparse
import contextlib
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import common
import models
from common import arms, by_hand, measure

import torch
import torch.nn.functional as F


class Case(NamedTuple):
    model: str
    batch_size: int
    length: int
    size: str = "full"
    layers: int | None = None
    # One graph, or else one for each layer and one for the head with its loss.
    whole: bool = False
    lora_dropout: float = 0.0


class Figures(NamedTuple):
    allocated_bytes: int
    reserved_bytes: int
    pinned_bytes: int
    seconds: float
    # Only a mock driver counts these.
    launches: int | None


def add_arguments(parser: argparse.ArgumentParser, whole: bool = False) -> None:
    add = parser.add_argument
    add("--layers", type=common.positive_int)
    add("--host", help="pinned memory to offload to, such as 128GiB")
    add("--backend", choices=("aot_eager", "inductor"), default="inductor")
    add("--lora-dropout", type=common.fraction, default=0.0)
    add(
        "--whole",
        action=argparse.BooleanOptionalAction,
        default=whole,
        help="one graph, not one for each layer",
    )


def memory_limit(limit: int | str, host: str | None, strict: bool = True) -> Any:
    from torch.utils.memory_limit import MemoryLimit

    if not torch.cuda.is_available():
        raise common.UsageError("this command needs a CUDA device, or the mock of one")
    try:
        return MemoryLimit(limit, host=host, strict=strict)
    except ValueError as error:
        raise common.UsageError(error) from None


def _launches() -> int | None:
    if os.getenv("PYTORCH_TEST_WITH_MOCK_GPU") != "1":
        return None
    import mock_gpu

    return mock_gpu.launches()


class Training:
    """``around_forward`` makes a context, such as that of ``save_on_cpu``."""

    def __init__(
        self,
        case: Case,
        arm: arms.Arm,
        limit: Any = None,
        around_forward: Callable[[], Any] = contextlib.nullcontext,
        liger: bool = False,
    ) -> None:
        default_dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.bfloat16)
        try:
            step = models.build_step(
                case.model,
                case.size,
                case.batch_size,
                0,
                "cuda",
                case.layers,
                case.length,
            )
        finally:
            torch.set_default_dtype(default_dtype)
        for module in step.model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = case.lora_dropout
        net: Any = step.model.net
        net.set_attn_implementation(models.attention_without_masks())
        head = _ligers_head(net) if liger else None
        by_hand.apply(step, arm)
        self._loss = _loss_function(step, arm.backend, case.whole, head)
        # Of all layers, in bfloat16.
        self.input_bytes = len(net.model.layers) * 2 * net.config.hidden_size
        self.input_bytes *= case.batch_size * case.length
        self._optimizer = torch.optim.AdamW(step.trained(), fused=True)
        self._limit = limit or contextlib.nullcontext()
        self._around_forward = around_forward

    def step(self) -> Figures:
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.reset_peak_host_memory_stats()
        torch.cuda.synchronize()
        before, start = _launches(), time.perf_counter()
        with self._limit:
            with self._around_forward():
                loss = self._loss()
            loss.backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
        torch.cuda.synchronize()
        return Figures(
            torch.cuda.max_memory_allocated(),
            torch.cuda.max_memory_reserved(),
            torch.cuda.host_memory_stats().get("allocated_bytes.peak", 0),
            time.perf_counter() - start,
            None if before is None else (_launches() or 0) - before,
        )

    def flops(self) -> int:
        """Of one more step."""
        with measure.FlopCount() as counted:
            self.step()
        return counted.flops


def _ligers_head(net: Any) -> Callable[..., torch.Tensor]:
    """It also puts Liger's kernels into the layers."""
    from liger_kernel import transformers as liger  # type: ignore[import-not-found]

    liger.apply_liger_kernel_to_llama(fused_linear_cross_entropy=False, model=net)
    loss = liger.LigerFusedLinearCrossEntropyLoss()
    return lambda x, labels: loss(net.lm_head.weight, x.flatten(0, 1), labels.flatten())


def _loss_function(
    step: arms.Step, backend: str, whole: bool, own_head: Callable[..., Any] | None
) -> Callable[[], Any]:
    net: Any = step.model.net
    ids, labels = step.args

    def plain_head(hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = net.lm_head(hidden).float()
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    head = own_head or plain_head

    def loss() -> torch.Tensor:
        return head(net.model(ids).last_hidden_state, labels)

    if backend == "eager":
        return loss
    if whole:
        return torch.compile(loss, backend=backend)
    for module in (*net.model.layers, net.model.norm):
        module.compile(backend=backend)
    head = torch.compile(head, backend=backend)
    return loss


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(common.cell, cells))} |", flush=True)


def gib(nbytes: int) -> str:
    return f"{nbytes / 2**30:.2f}"
