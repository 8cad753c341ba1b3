# Owner(s): ["module: functorch"]
import importlib.util
import random
import unittest

from torch._functorch._activation_checkpointing.knapsack import ilp_knapsack
from torch.testing._internal.common_utils import run_tests, TestCase


class TestIlpSolver(TestCase):
    @unittest.skipUnless(importlib.util.find_spec("scipy"), "needs scipy")
    def test_ilp_lists_the_items_behind_its_value(self):
        rng = random.Random(0)
        for _ in range(40):
            memory = [rng.uniform(0.01, 0.1) for _ in range(25)]
            runtimes = [size * 1e6 + rng.uniform(0, 1e4) for size in memory]
            value, saved, _ = ilp_knapsack(memory, runtimes, 0.5)
            self.assertAlmostEqual(sum(runtimes[i] for i in saved) / value, 1, 5)


if __name__ == "__main__":
    run_tests()
