"""Predict the longest sequence that a LoRA step of Llama 3 8B fits into a card.

Nothing runs: the model is made of fake tensors, in bfloat16, with the CPU's kernels. An
eager arm's bytes are counted as its ops are called, and a compiled arm's are its plan's.
Weights, and AdamW's state for the adapters, are added to both.
"""

import argparse
import math
import sys
import weakref
from collections.abc import Callable
from typing import Any

import common
import models
import planning
from common import arms, by_hand, UsageError

import torch
from torch._functorch import partitioners
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


_ARMS = (
    arms.Arm(),
    arms.Arm(checkpoint=True),
    arms.Arm(checkpoint=True, sliced_loss=True),
    arms.Arm("aot_eager", solver="peak_aware", budget=0.0),
)
_TOKENS = 1024  # Lengths are multiples of this.


class _LiveBytes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self.seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def _free(self, nbytes: int) -> None:
        self.live -= nbytes

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def storages(values: Any) -> list[torch.UntypedStorage]:
            return [
                t.untyped_storage() for t in tree_leaves(values) if torch.is_tensor(t)
            ]

        self.seen.update(storages((args, kwargs)))
        result = func(*args, **(kwargs or {}))
        for storage in storages(result):
            if storage not in self.seen:
                self.seen.add(storage)
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result


def total_bytes(arm: arms.Arm, tokens: int, layers: int | None) -> int:
    torch.set_default_dtype(torch.bfloat16)
    with FakeTensorMode(allow_non_fake_inputs=True):
        step = models.build_step("lora", "full", 1, layers=layers, length=tokens)
        torch.set_default_dtype(torch.float32)
        model: Any = step.model
        model.net.set_attn_implementation(models.attention_without_masks())
        held = sum(t.nbytes for t in step.tensors()) + 8 * sum(
            t.numel() for t in step.trained()
        )
        by_hand.apply(step, arm)
        if arm.backend == "eager":
            with _LiveBytes() as counted:
                step.loss().backward()
            return held + counted.peak
        with common.planning.configured(arm) as planned:
            planning.on_joint_graph(
                step.loss, partitioners.min_cut_rematerialization_partition
            )
        return held + planned.plans[0].predicted_peak_bytes


def longest(bytes_at: Callable[[int], int], card_bytes: int) -> tuple[int, int]:
    """The most multiples of ``_TOKENS`` found to fit, to 1%, and their bytes."""
    low, high = (1, bytes_at(_TOKENS)), (8, bytes_at(8 * _TOKENS))
    if low[1] > card_bytes:
        return 0, low[1]
    best = high if high[1] <= card_bytes else low
    too_long = math.inf if best is high else high[0]
    while True:
        # Bytes are nearly linear in the length, so a secant takes few steps.
        slope = max((high[1] - low[1]) / (high[0] - low[0]), 1)
        guess = int(min(high[0] + (card_bytes - high[1]) / slope, too_long - 1))
        if too_long < math.inf:
            guess = max(guess, int(1.01 * best[0]) + 1)
        if guess >= too_long or guess <= 1.01 * best[0]:
            return best[0] * _TOKENS, best[1]
        low, high = high, (guess, bytes_at(guess * _TOKENS))
        if high[1] <= card_bytes:
            best = high
        else:
            too_long = guess


def main(argv: list[str]) -> int:
    from torch._functorch._activation_checkpointing.peak_limit import parse_bytes

    parser = argparse.ArgumentParser(prog="run.py longest", description=__doc__)
    parser.add_argument("--memory", default="80GB", help="default: 80GB")
    parser.add_argument("--layers", type=common.positive_int)
    args = parser.parse_args(argv)
    common.check_solvers(["peak_aware"])
    try:
        card_bytes = parse_bytes(args.memory)
    except ValueError as error:
        raise UsageError(f"--memory: {error}") from error

    rows = []
    for arm in _ARMS:

        def bytes_at(tokens: int, arm: arms.Arm = arm) -> int:
            nbytes = total_bytes(arm, tokens, args.layers)
            print(f"{arm}, {tokens} tokens: {nbytes / 1e9:.1f} GB", file=sys.stderr)
            return nbytes

        tokens, nbytes = longest(bytes_at, card_bytes)
        rows.append([str(arm), f"{tokens:,}", f"{nbytes / 1e9:.1f}"])
    print(common.markdown_table(["arm", "predicted tokens", "predicted GB"], rows))
    return 0
