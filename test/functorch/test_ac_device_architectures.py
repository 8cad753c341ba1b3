# Owner(s): ["module: functorch"]
"""
Wherever eager mode trains an architecture, a tight MemoryLimit trains it too, holds at
every step, and gives the gradients of plain torch.compile.

AC_ARCHITECTURES=llama,bert chooses among them.
"""

import contextlib
import importlib.util
import logging
import os
import re
import unittest
from typing import NamedTuple

import numpy as np
from ac_architectures import ARCHITECTURES, build
from ac_common import budget_config, has_values
from ac_common_limit import MemoryLimitTestCase
from activation_benchmark.measure import relative_error
from activation_benchmark.total import total_peak

import torch
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize, run_tests, slowTest
from torch.utils.memory_limit import MemoryLimit


class Precision(NamedTuple):
    weights: torch.dtype
    autocast: torch.dtype | None
    # Tiles sum in another order, and Inductor rounds only what it stores.
    tolerance: float


PRECISIONS = {
    "float32": Precision(torch.float32, None, 1e-4),
    "autocast": Precision(torch.float32, torch.bfloat16, 2e-2),
    "bfloat16": Precision(torch.bfloat16, None, 2e-2),
    "scaler": Precision(torch.float32, torch.float16, 4e-3),
}
ONE_OF_EACH_KIND = "llama", "roberta", "t5", "mixtral", "mamba2", "vit", "whisper"
CASES = [
    *(
        (name, p, "aot_eager")
        for name in ARCHITECTURES
        for p in ("float32", "autocast")
    ),
    *(
        (name, p, "aot_eager")
        for name in ONE_OF_EACH_KIND
        for p in ("bfloat16", "scaler")
    ),
    *((name, "autocast", "inductor") for name in ("llama", "bert", "convnext")),
]
CHOSEN = os.environ.get("AC_ARCHITECTURES", ",".join(ARCHITECTURES)).split(",")
# The limit leaves this share of what a plain step allocates.
TIGHT = 0.6


class Step(NamedTuple):
    start_bytes: int
    peak_bytes: int
    # The loss and the gradients, as arrays, which no limit counts.
    results: list


def _is_settling(limit, device_type, steps):
    """The room for CUDA's allocator is corrected both ways, and each plan is checked."""
    return limit and device_type == "cuda" and not limit.settled and steps < 14


def train(name, precision, backend, device, steps, limit=None):
    """Steps on the same weights, batch and random numbers. Eager without a backend."""
    weights, autocast, _ = PRECISIONS[precision]
    model, batch = build(name)
    model.to(device, weights)
    kind = torch.device(device).type
    # On a GPU, enough rows to dwarf workspaces and the allocator's rounding.
    copies = 1 if kind == "cpu" else 256
    batch = {
        key: torch.cat([x] * copies).to(
            device, weights if x.is_floating_point() else None
        )
        for key, x in batch.items()
    }
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    scaler = torch.GradScaler(kind, 2**10, enabled=autocast is torch.float16)
    loss_of = torch.compile(
        lambda: model(**batch).loss, backend=backend or "eager", disable=not backend
    )
    done = []
    while len(done) < steps or _is_settling(limit, kind, len(done)):
        torch.manual_seed(1)
        np.random.seed(1)  # Speech models mask their input by it.
        peaks = []
        with total_peak(peaks, device):
            pass
        with total_peak(peaks, device), limit or contextlib.nullcontext():
            with torch.autocast(kind, autocast, enabled=autocast is not None):
                loss = loss_of()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        results = loss, *(p.grad for p in model.parameters() if p.grad is not None)
        done.append(
            Step(*peaks, [x.detach().cpu().float().numpy().copy() for x in results])
        )
        del loss, results
        optimizer.zero_grad()
    return done


def error(step, expected):
    """That of the loss or that of the gradients, whichever is larger."""
    ours, theirs = ([*map(torch.from_numpy, s.results)] for s in (step, expected))
    return max(relative_error(ours[p], theirs[p]) for p in (slice(1), slice(1, None)))


@unittest.skipUnless(importlib.util.find_spec("transformers"), "needs transformers")
class TestArchitectures(MemoryLimitTestCase):
    def train_within(self, nbytes, *case):
        with (
            budget_config(1.0, "dp"),
            self.assertNoLogs("torch.utils", logging.WARNING),
        ):
            steps = train(*case, steps=4, limit=(limit := MemoryLimit(nbytes)))
        self.assertTrue(limit.settled)
        self.assertLessEqual(max(step.peak_bytes for step in steps), nbytes)
        return steps

    @slowTest
    @parametrize(
        "name,precision,backend",
        [case for case in CASES if case[0] in CHOSEN],
        name_fn=lambda *case: "_".join(case).replace("-", "_"),
    )
    def test_tight_limit(self, device, name, precision, backend):
        case = name, precision, backend, device
        try:
            with budget_config(1.0, "dp"):
                plain = train(*case, steps=2)[-1]
        except RuntimeError:
            # The planner is part of plain torch.compile too, so that excuses nothing.
            try:
                train(name, precision, None, device, steps=1)
            except RuntimeError as error:
                self.skipTest(f"eager mode raises: {error}")
            raise

        step_bytes = plain.peak_bytes - plain.start_bytes
        nbytes, steps = plain.start_bytes + int(TIGHT * step_bytes), None
        try:
            steps = self.train_within(nbytes, *case)
        except torch.OutOfMemoryError as refusal:
            nbytes = int(
                re.search(r"lowest total is .*?\((\d+) bytes", str(refusal))[1]
            )
        if steps is None:
            print(f"{case} needs {(nbytes - plain.start_bytes) / step_bytes:.0%}")
            self.assertLess(nbytes, plain.peak_bytes)
            # The figure lacks a CPU kernel's own few bytes, and an allocator's rounding.
            nbytes += 1024 if device == "cpu" else nbytes // 32
            steps = self.train_within(nbytes, *case)

        if has_values(device):
            self.assertSameResults(steps, plain, *case)

    def assertSameResults(self, steps, plain, name, precision, backend, device):
        expected, tolerance = plain, PRECISIONS[precision].tolerance
        if precision != "float32" and error(steps[0], plain) > tolerance:
            # Some kernels sum in half precision, which a tile's few rows suffer less from.
            with budget_config(1.0, "dp"):
                (expected,) = train(name, "float32", backend, device, steps=1)
            tolerance = error(plain, expected)
        for step in steps:
            self.assertLessEqual(error(step, expected), tolerance)


instantiate_device_type_tests(TestArchitectures, globals(), only_for=("cpu", "cuda"))


if __name__ == "__main__":
    run_tests()
