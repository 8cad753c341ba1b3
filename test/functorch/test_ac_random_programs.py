# Owner(s): ["module: functorch"]
"""
Plans random programs, and checks gradients against budget 1 and peaks against limits.

AC_RANDOM_PROGRAMS=start:stop chooses the seeds for each backend, for a long run.
"""

import contextlib
import itertools
import os
import random
import re
import warnings
from dataclasses import replace
from typing import NamedTuple

from ac_random_programs import Model, Program

import torch
import torch._inductor.config
from torch.testing._internal.common_activation_budget import budget_config
from torch.testing._internal.common_memory_limit import MemoryLimitTestCase
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
)
from torch.utils._activation_benchmark.measure import peak_bytes, relative_error
from torch.utils._activation_benchmark.total import total_peak
from torch.utils.memory_limit import MemoryLimit


SOLVERS = ["dp", "dp_knapsack_sliding_hirschberg", "greedy", *["peak_aware"] * 4]
ROOM = {"aot_eager": 1.03, "inductor": 1.05}


def seeds(default):
    return range(*map(int, os.environ.get("AC_RANDOM_PROGRAMS", default).split(":")))


class Run(NamedTuple):
    losses: list
    gradients: list
    buffers: list
    peak: int


def run(program, backend, measure=False):
    """Run a step, and then one that is measured or has fewer rows."""
    model, losses, gradients, peak = Model(program), [], [], 0
    compiled = torch.compile(
        model, backend=backend or "eager", dynamic=program.dynamic, disable=not backend
    )

    def step():
        loss = model.loss_of(*compiled(*inputs))
        loss.backward()
        losses.append(loss.detach())

    rows, length = program.shape
    for index in range(2 if measure or program.dynamic else 1):
        inputs = model.inputs((rows - 2 * index * program.dynamic, length))
        model.zero_grad()
        torch.manual_seed(index)
        if index and measure:
            peak = peak_bytes(step)
        else:
            step()
        leaves = inputs[0], *model.parameters()
        gradients += [leaf.grad for leaf in leaves if leaf.grad is not None]
    return Run(losses, gradients, list(model.buffers()), peak)


def references(program, backend, measure=False):
    """Budget 1's run. Eager's needs no compile, and is mostly that of "aot_eager"."""
    if backend == "aot_eager":
        yield run(program, None, measure)
    with budget_config(1.0, "dp"):
        expected = run(program, backend, measure)
    yield expected


def run_loop(program, backend, limit=None):
    """Four steps, each of which accumulates two batches."""
    model, losses, peaks = Model(program), [], []
    compiled = torch.compile(model, backend=backend, dynamic=program.dynamic)
    for index in range(4):
        inputs = model.inputs(program.shape)
        model.zero_grad()
        torch.manual_seed(index)
        with total_peak(peaks), limit or contextlib.nullcontext():
            for _ in range(2):
                loss = model.loss_of(*compiled(*inputs))
                loss.backward()
                losses.append(loss.detach())
    leaves = inputs[0], *model.parameters()
    gradients = [leaf.grad for leaf in leaves if leaf.grad is not None]
    return Run(losses, gradients, list(model.buffers()), max(peaks))


@instantiate_parametrized_tests
class TestRandomPrograms(MemoryLimitTestCase):
    def assertSameRun(self, program, actual, candidates):
        # Tiles sum in another order, and Inductor rounds only what it stores.
        tolerance = 1e-4 if program.precision == "float32" else 0.1
        for expected in candidates:
            errors = {
                name: relative_error(getattr(actual, name), getattr(expected, name))
                for name in ("losses", "gradients", "buffers")
            }
            if all(error < tolerance for error in errors.values()):
                return
        if not all(gradient.isfinite().all() for gradient in expected.gradients):
            self.skipTest("stock's plan gives NaN, as Inductor's can for a maximum")
        self.fail(f"the errors against budget 1 are {errors}: {program}")

    def assertWithin(self, program, backend, peak, limit_bytes):
        message = f"the peak is {peak / limit_bytes:.3f} of the limit: {program}"
        self.assertLessEqual(peak, ROOM[backend] * limit_bytes, message)

    def check_budget(self, program, backend, rng):
        budget, solver = rng.choice([0.0, 0.0, 0.1, 0.3, 0.6]), rng.choice(SOLVERS)
        with budget_config(budget, solver):
            actual = run(program, backend)
        self.assertSameRun(program, actual, references(program, backend))

    def check_limit_of_a_graph(self, program, backend, rng):
        # It does not cover other graphs, or a gradient for what the loss is made from.
        program = replace(program, graph_break=False)
        others = references(program, backend, measure=True)
        expected = next(others)

        def run_within(nbytes):
            with budget_config(1.0, "peak_aware", activation_memory_peak_limit=nbytes):
                return run(program, backend, measure=True)

        limit_bytes = int(rng.uniform(0.5, 1) * expected.peak)
        try:
            actual = run_within(limit_bytes)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            if not (lowest := re.search(r"lowest peak .* is (\d+) bytes", str(error))):
                raise
            actual = run_within(limit_bytes := int(lowest[1]))
        self.assertSameRun(program, actual, itertools.chain([expected], others))
        self.assertWithin(program, backend, actual.peak, limit_bytes)

    def check_limit_of_a_step(self, program, backend, rng):
        program = replace(program, is_heavy=True, blocks=program.blocks[:3])
        with budget_config(1.0, "dp"):
            expected = run_loop(program, backend)
        # Its tensors stay alive, and count.
        held_bytes = sum(x.nbytes for x in (*expected.gradients, *expected.buffers))
        limit_bytes = int(rng.uniform(0.8, 1) * expected.peak) + held_bytes
        limit = MemoryLimit(limit_bytes, strict=False)
        with budget_config(1.0, "dp"), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            actual = run_loop(program, backend, limit)
        # Under Inductor, stages draw other random numbers than a whole graph.
        if backend != "inductor" or not program.random_ops:
            self.assertSameRun(program, actual, [expected])
        if not any("cannot be met" in str(warning.message) for warning in caught):
            self.assertWithin(program, backend, actual.peak, limit_bytes)

    def skip_if_stock_raises(self, error, program, backend):
        # Some ops are traced with other strides than their kernels give.
        if (message := "view size is not compatible") not in str(error):
            return
        torch._dynamo.reset()
        try:
            with budget_config(1.0, "dp"):
                run(program, backend)
        except RuntimeError as stocks:
            if message in str(stocks):
                self.skipTest("stock's plan raises too")

    def check(self, seed, backend):
        rng = random.Random(seed)
        checks = (
            self.check_budget,
            self.check_limit_of_a_graph,
            self.check_limit_of_a_step,
        )
        (check,) = rng.choices(checks, weights=(60, 37, 3))
        program = Program.draw(rng)
        # Inductor draws the seeds of its own random ops before or after one of ATen's.
        with torch._inductor.config.patch(fallback_random=len(program.random_ops) > 1):
            try:
                check(program, backend, rng)
            except RuntimeError as error:
                self.skip_if_stock_raises(error, program, backend)
                raise

    @parametrize("seed", seeds("0:30"))
    def test_aot_eager(self, seed):
        self.check(seed, "aot_eager")

    @slowTest
    @parametrize("seed", seeds("0:2"))
    def test_inductor(self, seed):
        self.check(seed, "inductor")


if __name__ == "__main__":
    run_tests()
