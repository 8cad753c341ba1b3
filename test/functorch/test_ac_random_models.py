# Owner(s): ["module: functorch"]
import functools
import importlib.util
import os
import unittest

from ac_common import BudgetTestCase, run_step
from ac_random_programs import Block, OPS, WIDTH
from hypothesis import given, HealthCheck, Phase, seed, settings, strategies as st

import torch
from torch import nn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
)


EXAMPLES_PER_SOLVER = int(os.environ.get("AC_RANDOM_MODELS_EXAMPLES", "8"))
SOLVERS = ["dp", "dp_knapsack_sliding_hirschberg", "greedy", "ilp", "peak_aware"]


class Model(nn.Module):
    def __init__(self, blocks, autocast, graph_break):
        super().__init__()
        blocks = [Block(*block) for block in blocks]
        self.first, self.rest = blocks[0], nn.Sequential(*blocks[1:])
        self.autocast, self.graph_break = autocast, graph_break

    def forward(self, x):
        with torch.autocast("cpu", enabled=self.autocast):
            x = self.first(x)
        if self.graph_break:
            torch._dynamo.graph_break()
        with torch.autocast("cpu", enabled=self.autocast):
            return self.rest(x)


sometimes = st.sampled_from([False, False, False, True])
blocks = st.tuples(
    st.sampled_from(list(OPS)),
    st.booleans(),
    st.sampled_from([None, None, None, "checkpoint", "selective"]),
)


example_settings = settings(
    max_examples=EXAMPLES_PER_SOLVER,
    deadline=None,
    database=None,
    # An example takes seconds to compile, and is small as it is.
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


@instantiate_parametrized_tests
class TestRandomModels(BudgetTestCase):
    @slowTest
    def test_tiles_give_the_same_step(self):
        tiled = []

        @seed(0)
        @example_settings
        @given(
            blocks=st.lists(blocks, min_size=2, max_size=4),
            budget=st.sampled_from([0.0, 0.1, 0.3]),
            shape=st.sampled_from([(7, 211), (1, 509), (64, 32)]),
            dynamic=sometimes,
        )
        def check(blocks, budget, shape, dynamic):
            torch.manual_seed(0)
            wide = nn.Linear(WIDTH, 96), nn.GELU(), nn.Linear(96, WIDTH)
            model = Model(blocks, autocast=False, graph_break=False)
            model.rest.insert(1, nn.Sequential(*wide))
            inputs = [torch.randn(*shape, WIDTH, requires_grad=True)]
            run = functools.partial(run_step, model, inputs, dynamic=dynamic)
            step = run(budget, "peak_aware")
            self.assertSameStep(step, run())
            tiled.append(any(plan.tiles for plan in step.plans))

        check()
        self.assertGreater(sum(tiled), len(tiled) / 2)

    @slowTest
    @parametrize("solver", SOLVERS)
    def test_any_budget_gives_the_same_step_within_its_bytes(self, solver):
        if solver == "ilp" and importlib.util.find_spec("scipy") is None:
            raise unittest.SkipTest("the ilp solver needs scipy")

        @seed(SOLVERS.index(solver))
        @example_settings
        @given(
            blocks=st.lists(blocks, min_size=2, max_size=3),
            budget=st.sampled_from([0.3, 0.0, 0.05, 0.15, 0.5, 0.7, 0.9]),
            autocast=sometimes,
            graph_break=sometimes,
            dynamic=sometimes,
        )
        def check(blocks, budget, autocast, graph_break, dynamic):
            torch.manual_seed(0)
            model = Model(blocks, autocast, graph_break)
            inputs = [torch.randn(3, 5, WIDTH, requires_grad=True)]
            run = functools.partial(run_step, model, inputs, dynamic=dynamic)
            full, step = run(), run(budget, solver)
            self.assertSameStep(step, full)
            if solver == "peak_aware":  # It limits the peak, not saved bytes.
                return
            limits = [budget * nbytes for nbytes in full.saved_bytes]
            if any(kept > limit for kept, limit in zip(step.saved_bytes, limits)):
                required = (run(0.0, solver) if budget else step).saved_bytes
                limits = list(map(max, limits, required))
            for kept, limit in zip(step.saved_bytes, limits, strict=True):
                self.assertLessEqual(kept, limit)

        check()


if __name__ == "__main__":
    run_tests()
