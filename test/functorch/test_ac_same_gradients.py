# Owner(s): ["module: functorch"]
from ac_common import budget_config, BudgetTestCase, run_step, Stack
from activation_benchmark.measure import relative_error

import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import nn
from torch._functorch import config
from torch._inductor import metrics
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
)
from torch.utils.checkpoint import checkpoint


SOLVERS = ["dp_knapsack_sliding_hirschberg", "peak_aware"]


@torch.library.custom_op(
    "test_ac::fill_randomly",
    mutates_args=("out",),
    tags=(torch.Tag.nondeterministic_seeded,),
)
def fill_randomly(out: torch.Tensor) -> None:
    out.uniform_()


def scatter_maxima(x):
    groups = (torch.arange(x.shape[1]) % 2)[None, :, None].expand_as(x)
    found = x.new_zeros(len(x), 2, x.shape[2])
    return found.scatter_reduce(1, groups, x, "amax", include_self=False).sum(1)


DECISIONS = {
    "amax": lambda x: x.amax(1),
    "infinity_norm": lambda x: torch.linalg.vector_norm(x, float("inf"), 1),
    "top_threshold": lambda x: (x * (x >= x.topk(2, 1).values[:, -1:])).sum(1),
    "scatter": scatter_maxima,
}


class Pooled(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.pool = pool
        self.layers = nn.ModuleList(nn.Linear(16, 16, bias=False) for _ in range(3))

    def forward(self, x):
        pooled = 0
        for layer in self.layers:
            pooled = pooled + self.pool(x)
            x = x + 0.3 * layer(x)
        return x + pooled[:, None]


@instantiate_parametrized_tests
class TestSameGradients(BudgetTestCase):
    @parametrize(
        "decision, solver",
        [
            subtest((name, solver), decorators=[slowTest] * ((i, j) != (0, 0)))
            for i, name in enumerate(DECISIONS)
            for j, solver in enumerate(SOLVERS)
            if j == 0 or i % 2 == 0
        ],
    )
    def test_backward_decides_as_forward_did_in_bfloat16(self, decision, solver):
        model = Pooled(DECISIONS[decision]).bfloat16()
        inputs = [torch.randn(8, 32, 16).bfloat16()]
        step = run_step(model, inputs, 0.0, solver, "inductor")
        eager = run_step(model, inputs, backend=None)
        self.assertLess(relative_error(step.gradients, eager.gradients), 0.05)

    @parametrize("solver", SOLVERS)
    @parametrize("viewed", [False, True])
    def test_an_output_may_be_overwritten_as_at_budget_one(self, solver, viewed):
        first, second = Stack(depth=1), Stack()
        head = nn.Linear(16, 16)
        parameters = [*first.parameters(), *head.parameters(), *second.parameters()]

        def model(x):
            hidden = head(first(x))
            returned = hidden.view(-1) if viewed else hidden
            return returned, second(hidden + 1).sum()

        def gradients(run):
            hidden, loss = run(x)
            return torch.autograd.grad(loss + hidden.mul_(2).sum(), parameters)

        x = torch.randn(4, 64, 16)
        for budget in (0.0, 0.3):
            with budget_config(budget, solver, activation_memory_tiling=False):
                actual = gradients(torch.compile(model, backend="aot_eager"))
            self.assertEqual(actual, gradients(model))

    @parametrize("budget", [0.0, 1.0])
    def test_checkpoint_does_not_refill_a_random_buffer(self, budget):
        def noisy(x):
            noise = torch.empty_like(x)
            fill_randomly(noise)
            return (x * noise).sin()

        model = Stack(lambda x: checkpoint(noisy, x, use_reentrant=False))
        inputs = [torch.randn(8, 16)]
        self.assertSameStep(
            run_step(model, inputs, budget), run_step(model, inputs, backend=None)
        )

    @parametrize("solver", SOLVERS)
    def test_an_input_may_change_its_shape_in_place(self, solver):
        stack = Stack()

        def model(x):
            loss = stack(x + 1).sum()
            x.t_().unsqueeze_(0)
            return loss + stack(x.mT * 2).sum()

        def gradients(run):
            return torch.autograd.grad(run(x.clone()), list(stack.parameters()))

        x = torch.randn(16, 16)
        with budget_config(0.0, solver):
            actual = gradients(torch.compile(model, backend="aot_eager"))
        self.assertEqual(actual, gradients(model))

    @slowTest
    @parametrize("solver", SOLVERS)
    @torch._inductor.config.patch({"auto_chunker.enable": True})
    def test_a_graph_from_the_auto_chunker_is_planned(self, solver):
        stack, head = Stack(width=64), torch.randn(64, 4096, requires_grad=True)
        x, labels = torch.randn(4096, 64), torch.randint(4096, (4096,))
        parameters = [*stack.parameters(), head]

        def model(x):
            return F.cross_entropy(stack(x) @ head, labels)

        metrics.reset()
        with budget_config(0.3, solver):
            actual = torch.autograd.grad(torch.compile(model)(x), parameters)
        self.assertEqual(metrics.num_auto_chunking, 1)
        self.assertEqual(actual, torch.autograd.grad(model(x), parameters))

    @config.patch(aggressive_recomputation=True)
    def test_aggressive_recomputation_reruns_at_budget_one_what_stock_does(self):
        model = Stack(lambda x: torch.baddbmm(x, x, x[:, :16]))
        step = run_step(model, [torch.randn(2, 64, 16)])
        self.assertEqual(step.count_in_backward("baddbmm"), 3)


if __name__ == "__main__":
    run_tests()
