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
from dataclasses import replace
from typing import NamedTuple

from ac_common import budget_config
from ac_common_limit import MemoryLimitTestCase
from ac_random_programs import Model, Program
from activation_benchmark.measure import peak_bytes, relative_error
from activation_benchmark.total import total_peak

import torch
import torch._inductor.config
from torch._functorch._activation_checkpointing.search.peak import LimitOutOfReach
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
)
from torch.utils.memory_limit import MemoryLimit


SOLVERS = ["dp", "dp_knapsack_sliding_hirschberg", "greedy", *["peak_aware"] * 4]
ROOM = {"aot_eager": 1.03, "inductor": 1.05}
# A refusal is needless if the program ran in this share of the limit.
NEEDLESS = 0.85
CHECKS = "limit_of_a_step", *["limit_of_a_graph", "budget"] * 2, "budget", "budget"
DEFAULT_SEEDS = {"aot_eager": range(28), "inductor": range(3)}
# Two rounds of the checks are quick tests. A long run takes all that it names.
SLOW_SEEDS = () if os.environ.get("AC_RANDOM_PROGRAMS") else range(14, 28)


def seeds(backend):
    if chosen := os.environ.get("AC_RANDOM_PROGRAMS"):
        return range(*map(int, chosen.split(":")))
    return DEFAULT_SEEDS[backend]


class Run(NamedTuple):
    # As arrays, which no limit counts.
    losses: list
    gradients: list
    buffers: list
    peak: int


def arrays(tensors):
    return [x.detach().float().numpy().copy() for x in tensors if x is not None]


def compiled(model, backend):
    dynamic = model.program.dynamic
    return torch.compile(model, backend=backend, dynamic=dynamic) if backend else model


def accumulate(model, forward, inputs):
    loss = model.loss_of(inputs[1], *forward(*inputs))
    loss.backward()
    return loss.detach().nan_to_num() if model.program.sums_loss else loss.detach()


def gradients_of(model, inputs):
    return arrays(leaf.grad for leaf in (inputs[0], *model.parameters()))


def run(program, backend, measure=False):
    """Run a step, and then one that is measured, has fewer rows, or has no labels."""
    model, losses, gradients, peak = Model(program), [], [], 0
    forward = compiled(model, backend)

    def step():
        losses.append(accumulate(model, forward, inputs))

    rows, length = program.shape
    for index in range(2 if measure or program.dynamic or program.sums_loss else 1):
        inputs = model.inputs((rows - 2 * index * program.dynamic, length), not index)
        model.zero_grad()
        torch.manual_seed(index)
        if index and measure:
            peak = peak_bytes(step)
        else:
            step()
        gradients += gradients_of(model, inputs)
    return Run(arrays(losses), gradients, arrays(model.buffers()), peak)


def references(program, backend, measure=False):
    """Budget 1's run. Eager's needs no compile, and is mostly that of "aot_eager"."""
    if backend == "aot_eager":
        yield run(program, None, measure)
    with budget_config(1.0, "dp"):
        expected = run(program, backend, measure)
    yield expected


def run_loop(program, backend, limit=None):
    """Four steps. Each accumulates two batches, of which the second may lack labels."""
    model, losses, gradients, peaks = Model(program), [], [], []
    forward = compiled(model, backend)
    for index in range(4):
        x, labels = model.inputs(program.shape)
        batches = (x, labels), (x, model.inputs(program.shape, False)[1])
        model.zero_grad()
        torch.manual_seed(index)
        with total_peak(peaks), limit or contextlib.nullcontext():
            pair = [accumulate(model, forward, batch) for batch in batches]
        losses += arrays(pair)
        gradients += gradients_of(model, batches[0])
        del x, labels, batches, pair
    return Run(losses, gradients, arrays(model.buffers()), max(peaks))


def by_hand(program):
    """The same program with a checkpoint around each block that can have one."""
    blocks = ((op, skip, kind or "checkpoint") for op, skip, kind in program.blocks)
    return replace(program, blocks=tuple(blocks))


def lowest_in(refusal):
    return int(re.search(r"lowest (?:peak|total).*? \(?(\d+) bytes", str(refusal))[1])


def check_of(seed):
    return CHECKS[seed % len(CHECKS)]


@instantiate_parametrized_tests
class TestRandomPrograms(MemoryLimitTestCase):
    def assertSameRun(self, program, actual, candidates):
        # Tiles sum in another order, and Inductor rounds only what it stores.
        tolerance = 1e-4 if program.precision == "float32" else 0.1
        for expected in candidates:
            errors = {
                name: relative_error(
                    *(
                        [*map(torch.from_numpy, getattr(r, name))]
                        for r in (actual, expected)
                    )
                )
                for name in ("losses", "gradients", "buffers")
            }
            if all(error < tolerance for error in errors.values()):
                return
        self.fail(f"the errors against budget 1 are {errors}: {program}")

    def assertWithin(self, program, peak, limit_bytes):
        message = f"the peak is {peak / limit_bytes:.3f} of the limit: {program}"
        self.assertLessEqual(peak, limit_bytes, message)

    def assertRightlyRefused(self, program, limit_bytes, **peaks):
        """No way to run the program may have stayed well within the refused limit."""
        for way, peak in peaks.items():
            message = (
                f"{way} takes {peak / limit_bytes:.3f} of a refused limit: {program}"
            )
            self.assertGreater(peak, NEEDLESS * limit_bytes, message)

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

        def run_within(nbytes, program=program):
            with budget_config(1.0, "peak_aware", activation_memory_peak_limit=nbytes):
                return run(program, backend, measure=True)

        limit_bytes = int(rng.uniform(0.5, 1) * expected.peak)
        try:
            actual = run_within(limit_bytes)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            if not isinstance(error.inner_exception, LimitOutOfReach):
                raise
            actual = run_within(lowest_bytes := lowest_in(error))
            witness, peak = program, actual.peak
            if program.output == "unused":  # The plan must have room for its gradient.
                witness = replace(program, output="used")
                peak = run_within(lowest_bytes, witness).peak
            # This loop frees the output and its gradient early, which another may not.
            held_bytes = 2 * Model(program).inputs(program.shape)[0].nbytes
            self.assertRightlyRefused(
                program,
                limit_bytes - held_bytes * bool(program.output),
                our_plan=peak,
                checkpoint=run(by_hand(witness), None, measure=True).peak,
            )
            limit_bytes = lowest_bytes
        self.assertSameRun(program, actual, itertools.chain([expected], others))
        self.assertWithin(program, actual.peak, ROOM[backend] * limit_bytes)

    def check_limit_of_a_step(self, program, backend, rng):
        program = replace(
            program, is_heavy=rng.random() < 0.5, blocks=program.blocks[:3]
        )
        with budget_config(1.0, "dp"):
            expected = run_loop(program, backend)

        def run_within(nbytes):
            with budget_config(1.0, "dp"):
                return run_loop(program, backend, MemoryLimit(nbytes))

        limit_bytes, actual = int(rng.uniform(0.7, 1) * expected.peak), None
        try:
            actual = run_within(limit_bytes)
        except torch.OutOfMemoryError as refusal:
            # A few of the refused run's scalars may outlive it.
            lowest_bytes = lowest_in(refusal) + 1024
        if actual is None:  # Out here, the refused run's tensors are gone.
            actual = run_within(lowest_bytes)
            self.assertRightlyRefused(
                program,
                limit_bytes,
                our_plan=actual.peak,
                checkpoint=run_loop(by_hand(program), None).peak,
            )
            limit_bytes = lowest_bytes
        self.assertSameRun(program, actual, [expected])
        self.assertWithin(program, actual.peak, limit_bytes)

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
        rng, check = random.Random(seed), check_of(seed)
        program = Program.draw(rng)
        # Inductor draws the seeds of a graph's random ops in one go. So their numbers
        # depend on where stages are cut, and on where an op of ATen's comes.
        most_random_ops = 0 if check == "limit_of_a_step" else 1
        falls_back = len(program.random_ops) > most_random_ops
        with torch._inductor.config.patch(fallback_random=falls_back):
            try:
                getattr(self, f"check_{check}")(program, backend, rng)
            except RuntimeError as error:
                self.skip_if_stock_raises(error, program, backend)
                raise

    @parametrize(
        "seed",
        [
            subtest(x, decorators=[slowTest] * (x in SLOW_SEEDS))
            for x in seeds("aot_eager")
        ],
    )
    def test_aot_eager(self, seed):
        self.check(seed, "aot_eager")

    @slowTest
    @parametrize("seed", seeds("inductor"))
    def test_inductor(self, seed):
        self.check(seed, "inductor")

    def test_limit_holds_where_an_output_gets_no_gradient(self):
        # What was saved for that gradient is then never read.
        blocks = (("bernoulli", True, None),)
        program = Program(blocks, "unused", False, "float32", (5, 331), False, False)
        nbytes = int(0.873 * run_loop(program, "aot_eager").peak)
        torch._dynamo.reset()
        actual = run_loop(program, "aot_eager", MemoryLimit(nbytes))
        self.assertWithin(program, actual.peak, nbytes)

    @parametrize("backend", DEFAULT_SEEDS)
    def test_default_seeds_reach_every_check(self, backend):
        self.assertEqual(set(map(check_of, DEFAULT_SEEDS[backend])), set(CHECKS))


if __name__ == "__main__":
    run_tests()
