# Owner(s): ["module: functorch"]
import torch
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch._functorch import config
from torch._inductor.custom_graph_pass import CustomKnapsackSolver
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


def train(budget, **settings):
    """Run four layers. Return those whose outputs were saved for backward."""
    torch._dynamo.reset()
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(4)))
    options = {f"activation_memory_budget_{k}": v for k, v in settings.items()}
    x, saved = torch.randn(64, 4), []

    def pack(tensor):
        saved.append(tensor.detach())
        return saved[-1]

    with (
        config.patch(activation_memory_budget=budget, **options),
        torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor),
    ):
        torch.compile(model, backend="aot_eager")(x).sum().backward()
    outputs = [model[: layer + 1](x) for layer in range(4)]
    return [i for i, out in enumerate(outputs) if any(map(out.equal, saved))]


@instantiate_parametrized_tests
class TestBudgetSettings(TestCase):
    @parametrize("budget", [-0.1, 1.5, float("nan"), "0.5", None])
    def test_bad_budget_names_the_setting(self, budget):
        with self.assertRaisesRegex(
            BackendCompilerFailed,
            rf"is {budget!r}\..*config\.activation_memory_budget ",
        ):
            train(budget)

    def test_integer_budgets_save_nothing_and_everything(self):
        self.assertEqual(train(0), [])
        self.assertEqual(train(1), [0, 1, 2])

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

    def test_item_that_a_custom_solver_does_not_list_is_saved(self):
        for recomputed, saved in (([torch.tensor(0), 1], [2]), ([0, 2], [1])):
            solver = FixedSolver(([], recomputed))
            self.assertEqual(train(0.5, solver=solver), saved)
            self.assertEqual(solver.calls, 1)


if __name__ == "__main__":
    run_tests()
