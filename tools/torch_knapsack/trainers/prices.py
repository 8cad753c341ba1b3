"""Tells PyTorch the FLOPs of libraries' matmuls, which a plan would take for cheap ops."""

import math
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry, register_flop_formula


def _gemm_4bit_flops(x: Any, packed: Any, shape: Any, *_: Any, **__: Any) -> int:
    return 2 * math.prod(x[:-1]) * math.prod(shape)


def price_known_ops() -> None:
    """Those of the libraries that have been imported."""
    op = getattr(torch.ops.bitsandbytes, "gemm_4bit", None)
    if op is not None and op not in flop_registry:
        register_flop_formula(op)(_gemm_4bit_flops)
