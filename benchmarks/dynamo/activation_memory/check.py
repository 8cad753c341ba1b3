"""Measure every model in bfloat16 under Inductor, at a size that fills the device.

Writes one CSV file, and fails if an arm fails, has wrong gradients, or takes much more
memory than peak_aware predicted. All arms compile side by side, and then take turns.
"""

import argparse
import contextlib
import functools
import itertools
import math
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import common
import harness
import models
from common import arms, runner

import torch
import torch._inductor.config


class _Size(NamedTuple):
    batch_size: int
    layers: int | None = None


# On a card of 80 GiB the default plan then takes about half. Llama and T5 keep their
# widths and lose depth, which would cost minutes of compiling.
_CARD_BYTES = 80 * 2**30
_CUDA_SIZES = {
    "llama": _Size(16, layers=8),
    "gpt2": _Size(96),
    "bert": _Size(128),
    "t5": _Size(128, layers=6),
    "vit": _Size(512),
    "resnet": _Size(1024),
    "unet": _Size(160),
    "lora": _Size(8, layers=4),
}
_CPU_SIZE = _Size(2, layers=1)

_DEFAULT = arms.Arm("inductor")
# Its distance from the default arm is what rounding alone does to the gradients.
_EAGER = arms.Arm(checkpoint=True)
_ARMS = (
    _EAGER,
    _DEFAULT,
    arms.Arm("inductor", checkpoint=True),
    arms.Arm("inductor", solver="peak_aware", budget=0.0),
)
# Compiling is mostly Python on one core, and a waiting arm holds a CUDA context.
_ARMS_PER_CORE = 2
_ROOM_OVER_PREDICTION = 1.1
# For small unmodelled allocations, which show only at the CPU's sizes.
_ROOM_BYTES = 2**18


def judge(arm: arms.Arm, result: arms.Result, rounding_error: float) -> None:
    """Set the status of a result that ran and is not good enough."""
    if result.status != "ok":
        return
    allowed = max(2 * rounding_error, torch.finfo(torch.bfloat16).eps)
    error = result.gradient_error
    peak, predicted = result.peak_bytes, result.predicted_peak_bytes
    allowed_bytes = _ROOM_OVER_PREDICTION * (predicted or 0) + _ROOM_BYTES
    if arm != _DEFAULT and error is None:
        result.status = "failed"  # Its detail says why none was taken.
    elif error is not None and not (math.isfinite(error) and error <= allowed):
        result.status = "mismatch"
        result.detail = f"gradient error {error:.1e} is above {allowed:.1e}"
    elif arm.solver and peak and peak > allowed_bytes:
        result.status = "mismatch"
        result.detail = f"the peak is {peak} bytes, and {predicted} were predicted"


def _size(name: str, device: str) -> _Size:
    if device == "cpu":
        return _CPU_SIZE
    share = torch.cuda.get_device_properties(device).total_memory / _CARD_BYTES
    batch_size, layers = _CUDA_SIZES[name]
    # Larger batches would take a convolution's operands past 32-bit indices.
    return _Size(max(1, round(batch_size * min(round(share, 1), 1))), layers)


def _build_step(name: str, device: str, size: _Size) -> arms.Step:
    # Inductor would time each matmul with and without padding, on real tensors and
    # beside the other arms. They could run out of memory, or decide differently.
    torch._inductor.config.force_shape_pad = True
    torch.set_default_dtype(torch.bfloat16)
    step = models.build_step(
        name, _scale(device), size.batch_size, device=device, layers=size.layers
    )
    torch.set_default_dtype(torch.float32)
    return step


def _scale(device: str) -> str:
    return "small" if device == "cpu" else "full"


def _describe(name: str, device: str, size: _Size) -> common.Row:
    layers = [f"layers={size.layers}"] if size.layers else []
    return {
        "dev": device,
        "name": name,
        "batch_size": str(size.batch_size),
        "variant": " ".join([_scale(device), *layers, "bfloat16"]),
        "mode": "memory performance accuracy",
    }


def _measure(
    names: list[str], device: str, folder: Path
) -> Iterator[tuple[common.Row, arms.Arm, arms.Result]]:
    settings = arms.Settings(
        timed_steps=3,
        tolerance=math.inf,
        threads=1,
        kernel_cache=str(folder / "kernels"),
        preload=["transformers.modeling_utils"],
        reference=_DEFAULT,
        count_flops=False,
    )
    with contextlib.ExitStack() as stack:
        cases, jobs = [], []
        for name in names:
            size = _size(name, device)
            build = functools.partial(_build_step, name, device, size)
            scratch = stack.enter_context(tempfile.TemporaryDirectory(dir=folder))
            measurer = runner.Runner(build, settings, scratch)
            cases.append((_describe(name, device, size), measurer))
            for arm in _ARMS:
                jobs.append(stack.enter_context(measurer.compiling_ahead(arm)))
        for job in jobs:
            job.wait()
        for model, measurer in cases:
            rounding_error = measurer.run(_EAGER).gradient_error or 0.0
            for arm in _ARMS:
                result = measurer.run(arm)
                judge(arm, result, rounding_error)
                yield model, arm, result


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="run.py check", description=__doc__)
    add = parser.add_argument
    add("-d", "--device", choices=("cpu", "cuda"), default="cuda")
    add("--only", nargs="+", choices=_CUDA_SIZES, default=list(_CUDA_SIZES))
    add("--output", type=Path, default=Path("check.csv"), help="is overwritten")
    args = parser.parse_args(argv)
    common.check_device(args.device)
    common.check_solvers(["peak_aware"])
    args.output.parent.mkdir(parents=True, exist_ok=True)
    common.results.CsvFile(args.output, common.COLUMNS).clear()

    start, statuses = time.monotonic(), []
    at_once = max(1, _ARMS_PER_CORE * (os.cpu_count() or 1) // len(_ARMS))
    remaining = iter(dict.fromkeys(args.only))
    with tempfile.TemporaryDirectory() as folder:
        while names := list(itertools.islice(remaining, at_once)):
            print(f"Compiling {', '.join(names)}", flush=True)
            for model, arm, result in _measure(names, args.device, Path(folder)):
                harness.record(args.output, model, arm, result)
                statuses.append(result.status)
                label = f"[{time.monotonic() - start:.0f} s] {model['name']} {arm}"
                print(f"{label}: {harness.summary(result)}", flush=True)
    passed = statuses.count("ok")
    print(f"{passed} of {len(statuses)} arms passed; see {args.output}")
    return int(passed < len(statuses))
