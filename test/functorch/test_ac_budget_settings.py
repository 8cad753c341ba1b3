# Owner(s): ["module: functorch"]
import torch
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters
from torch._functorch import config
from torch._inductor.custom_graph_pass import CustomKnapsackSolver
from torch._inductor.utils import fresh_cache
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)


class FixedSolver(CustomKnapsackSolver):
    def __init__(self, answer):
        self.answer, self.calls = answer, 0

    def __call__(self, *args):
        self.calls += 1
        return self.answer

    def uuid(self):
        return None


def train(budget, backend="aot_eager", **settings):
    torch._dynamo.reset()
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(4)))
    options = {f"activation_memory_budget_{k}": v for k, v in settings.items()}
    with config.patch(activation_memory_budget=budget, **options):
        torch.compile(model, backend=backend)(torch.ones(64, 4)).sum().backward()
    return model


@instantiate_parametrized_tests
class TestBudgetSettings(TestCase):
    @parametrize("budget", [-0.1, 1.5, float("nan"), "0.5", None])
    def test_bad_budget_names_the_setting(self, budget):
        with self.assertRaisesRegex(
            BackendCompilerFailed,
            rf"is {budget!r}\..*config\.activation_memory_budget ",
        ):
            train(budget)

    @parametrize("budget", [0, 1])
    def test_integer_budget_works(self, budget):
        self.assertIsNotNone(train(budget)[0].weight.grad)

    @parametrize("budget", [0.0, 0.3, 0.99])
    def test_unknown_name_lists_the_valid_ones_at_any_budget(self, budget):
        with self.assertRaisesRegex(BackendCompilerFailed, "'DP'.*'dp'.*'greedy'"):
            train(budget, solver="DP")
        with self.assertRaisesRegex(BackendCompilerFailed, "'FLOPS'.*'flops'"):
            train(budget, runtime_estimator="FLOPS")

    @parametrize("index", [100, -1, 0.0, True, "first"])
    def test_custom_solver_bad_index_raises(self, index):
        for role, answer in (("saved", ([index], [])), ("recomputed", ([], [index]))):
            with self.assertRaisesRegex(
                BackendCompilerFailed, rf"{role} indices .* integers in range\(\d\)"
            ):
                train(0.3, solver=FixedSolver(answer))

    def test_custom_solver_may_give_partial_lists(self):
        solver = FixedSolver(([], [torch.tensor(0), 1]))
        self.assertIsNotNone(train(0.3, solver=solver)[0].weight.grad)
        self.assertEqual(solver.calls, 1)

    @config.patch(enable_autograd_cache=True)
    @torch._inductor.config.patch(fx_graph_cache=True)
    def test_solver_and_estimator_names_are_in_the_cache_key(self):
        def is_hit(**settings):
            counters.clear()
            train(0.3, "inductor", **settings)
            return counters["aot_autograd"]["autograd_cache_hit"] > 0

        with fresh_cache():
            self.assertFalse(is_hit())
            self.assertTrue(is_hit())
            self.assertFalse(is_hit(solver="greedy"))
            self.assertFalse(is_hit(runtime_estimator="testing"))
            with self.assertRaisesRegex(BackendCompilerFailed, "no_such_solver"):
                is_hit(solver="no_such_solver")


if __name__ == "__main__":
    run_tests()
