"""The head and loss whose peak Liger-Kernel publishes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


_WIDTH, _VOCABULARY = 4096, 128256


def make_step(batch_size: int = 4096) -> Any:
    head, rival = (
        nn.Linear(_WIDTH, _VOCABULARY, bias=False, dtype=torch.bfloat16) for _ in "ab"
    )
    # Its benchmark has the other implementation's weight on the card too.
    head.register_buffer("unused", rival.weight.detach())
    x = torch.randn(batch_size, _WIDTH, dtype=torch.bfloat16, requires_grad=True)
    labels = torch.randint(_VOCABULARY, (batch_size,))
    return head, x, lambda logits: F.cross_entropy(logits, labels)
