"""The ``activation_memory_peak_limit`` setting."""

import math
import numbers
import re
from fractions import Fraction

import torch
from torch._functorch import config


_UNITS = {
    "": 1,
    "b": 1,
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)},
}


def parse_bytes(value: object) -> int:
    """Read a positive size: an int, or a string such as "12GiB" or "1.5 GB"."""
    nbytes = 0
    if isinstance(value, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", value.lower())
        if match and match[2] in _UNITS:
            amount = Fraction(match[1]) * _UNITS[match[2]]
            # "1.5" or 0.5 is a share or lacks its unit: it is no number of bytes.
            if match[2] or amount.denominator == 1:
                nbytes = int(amount)
    elif isinstance(value, float):
        # 0.9 * total_memory has a fraction too, but is far above any share.
        is_size = value.is_integer() or 1024 < value < math.inf
        nbytes = int(value) if is_size else 0
    elif isinstance(value, numbers.Integral) and not isinstance(value, bool):
        nbytes = int(value)
    if nbytes <= 0:
        raise ValueError(
            "expected a positive whole number of bytes, or a string such as '12GiB' "
            "or '1.5 GB' (units: B, kB, MB, GB, TB, KiB, MiB, GiB, TiB), "
            f"got {value!r}"
        )
    return nbytes


def get_peak_limit() -> int | None:
    """The configured limit in bytes. Raises if it is malformed or would be ignored."""
    limit = config.activation_memory_peak_limit
    if limit is None:
        return None
    setting = "torch._functorch.config.activation_memory_peak_limit"
    try:
        nbytes = parse_bytes(limit)
    except ValueError as e:
        raise ValueError(f"{setting}: {e}") from None
    solver = config.activation_memory_budget_solver
    if solver != "peak_aware":
        raise RuntimeError(
            f"{setting} needs activation_memory_budget_solver = 'peak_aware'. The "
            f"solver is {solver!r}, which knows saved bytes but not the peak."
        )
    return nbytes


def as_out_of_memory(device: torch.device) -> str:
    """The sentence that ends a refusal. Batch size finders go by an error's words."""
    error = "CUDA out of memory"
    if device.type != "cuda":
        error = "DefaultCPUAllocator: can't allocate memory"
    return f'Like "{error}", this counts as running out of memory.'
