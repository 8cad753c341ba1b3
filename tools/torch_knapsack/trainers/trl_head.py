"""
Puts a head that can be planned in the place of TRL's.

TRL's head is an autograd function with chunks of its own, which no compiler sees into.
This one is plain ops. Under a limit it gets the tiles that the limit needs, and keeps
its logits if there is memory for them.
"""

import contextlib
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from .shadow import replaced


# The first parameters of the forward of TRL's head.
_PARAMETERS = [
    "ctx",
    "hidden",
    "weight",
    "bias",
    "targets",
    "temperature",
    "chunk_size",
    "final_logit_softcapping",
    "logit_scale",
    "outputs",
]


def _utils() -> Any:
    return sys.modules.get("trl.trainer.utils")


def is_trls(trainer: object) -> bool:
    return any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)


def check_head() -> None:
    """Its names are private, so any release may change them."""
    theirs = getattr(_utils(), "_ChunkedLogProbFunction", None)
    names = list(inspect.signature(theirs.forward).parameters) if theirs else []
    if names[: len(_PARAMETERS)] != _PARAMETERS or not hasattr(_utils(), "_use_triton"):
        raise ImportError(
            f"torch-knapsack does not support trl {sys.modules['trl'].__version__}, whose "
            "head it cannot replace: install an older trl, or a newer torch-knapsack"
        )


def head(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    softcap: float | None,
    scale: float,
    outputs: tuple[str, ...],
) -> tuple[Tensor | None, ...]:
    """For each token, what TRL's gives, in its order. Only ``outputs`` are computed."""
    if not torch.is_autocast_enabled(hidden.device.type):
        weight = weight.to(hidden.dtype)
        bias = None if bias is None else bias.to(hidden.dtype)
    logits = F.linear(hidden, weight, bias).float()
    if scale != 1:
        logits = logits * scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    if temperature != 1:
        logits = logits / temperature
    log_probs = logits.log_softmax(-1)
    return (
        log_probs.gather(-1, targets[:, None]).squeeze(-1),
        -(log_probs.exp() * log_probs).sum(-1) if "entropy" in outputs else None,
        (2 * log_probs.detach()).logsumexp(-1)
        if "log_sum_sq_probs" in outputs
        else None,
        logits.detach().mean(-1) if "mean_logits" in outputs else None,
        logits.argmax(-1) == targets if "is_top1" in outputs else None,
        None,
    )


@contextlib.contextmanager
def plain_head() -> Iterator[None]:
    theirs = _utils()._ChunkedLogProbFunction

    def apply(*args: Any) -> Any:
        hidden, weight, bias, targets, temperature, _, *options = args[:9]
        # Sampling masks and teachers' candidates are left to TRL.
        if any(ids is not None for ids in args[9:]):
            return theirs.apply(*args)
        return head(hidden, weight, bias, targets, temperature, *options)

    with (
        replaced(
            _utils(), "_ChunkedLogProbFunction", types.SimpleNamespace(apply=apply)
        ),
        # With Triton it selects the labelled tokens, whose number no plan could know.
        replaced(_utils(), "_use_triton", lambda device: False),
    ):
        yield
