# Owner(s): ["module: functorch"]
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._functorch import config
from torch._inductor.utils import fresh_cache
from torch.testing._internal.common_utils import run_tests, TestCase


class TestBudgetCacheKey(TestCase):
    @config.patch(enable_autograd_cache=True, activation_memory_budget=0.3)
    @torch._inductor.config.patch(fx_graph_cache=True)
    def test_solver_and_estimator_names_are_in_the_cache_key(self):
        model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(4)))

        def is_hit(**settings):
            torch._dynamo.reset()
            counters.clear()
            with config.patch(settings):
                torch.compile(model)(torch.ones(64, 4)).sum().backward()
            return counters["aot_autograd"]["autograd_cache_hit"] > 0

        with fresh_cache():
            self.assertFalse(is_hit())
            self.assertTrue(is_hit())
            self.assertFalse(is_hit(activation_memory_budget_solver="greedy"))
            self.assertFalse(
                is_hit(activation_memory_budget_runtime_estimator="testing")
            )


if __name__ == "__main__":
    run_tests()
