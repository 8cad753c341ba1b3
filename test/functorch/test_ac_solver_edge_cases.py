# Owner(s): ["module: functorch"]
import importlib.util
import random
import unittest

import torch
from torch._functorch import config
from torch._functorch._activation_checkpointing.knapsack import (
    greedy_knapsack,
    ilp_knapsack,
)
from torch._functorch.partitioners import estimate_runtime
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)


@instantiate_parametrized_tests
class TestSolverEdgeCases(TestCase):
    def test_greedy_saves_an_empty_tensor(self):
        answer = greedy_knapsack([0.5, 0.0, 0.4], [1.0, 2.0, 3.0], 0.4)
        self.assertEqual(answer, (5.0, [1, 2], [0]))

    @unittest.skipUnless(importlib.util.find_spec("scipy"), "needs scipy")
    def test_ilp_lists_the_items_behind_its_value(self):
        rng = random.Random(0)
        for _ in range(40):
            memory = [rng.uniform(0.01, 0.1) for _ in range(25)]
            runtimes = [size * 1e6 + rng.uniform(0, 1e4) for size in memory]
            value, saved, _ = ilp_knapsack(memory, runtimes, 0.5)
            self.assertAlmostEqual(sum(runtimes[i] for i in saved) / value, 1, 5)

    @parametrize("tracing_mode", ["fake", "symbolic"])
    @config.patch(activation_memory_budget_runtime_estimator="profile")
    def test_profile_times_cpu_ops_and_leaves_the_generator_alone(self, tracing_mode):
        def fn(table, ids):
            rows = table[ids]
            return rows @ rows.T

        graph = make_fx(fn, tracing_mode=tracing_mode)(
            torch.randn(8, 4), torch.randint(8, (32,))
        ).graph
        state = torch.get_rng_state()
        for target in (torch.ops.aten.index.Tensor, torch.ops.aten.mm.default):
            (node,) = graph.find_nodes(op="call_function", target=target)
            with node.meta["val"].fake_mode:
                self.assertGreater(estimate_runtime(node), 0)
        self.assertEqual(torch.get_rng_state(), state)


if __name__ == "__main__":
    run_tests()
