# Owner(s): ["module: functorch"]
import importlib.util
import os
import tempfile
import unittest
from unittest import mock

from ac_common import BudgetTestCase, run_step, Stack

import torch
import torch.nn.functional as F
from torch import nn
from torch._functorch._activation_checkpointing.search import accounting
from torch._inductor.custom_graph_pass import CustomKnapsackSolver
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
)


SOLVER = "dp_knapsack_sliding_hirschberg"
ACTIVATION_BYTES = 64 * 16 * 4


class SaveEverything(CustomKnapsackSolver):
    def __call__(self, memory, *args):
        return list(range(len(memory))), []

    def uuid(self):
        return None


def attend(x):
    heads = x.view(1, 1, -1, 16)
    return F.scaled_dot_product_attention(heads, heads, heads).view(x.shape)


@instantiate_parametrized_tests
class TestMemoryBudget(BudgetTestCase):
    def setUp(self):
        super().setUp()
        self.inputs = [torch.randn(64, 16, requires_grad=True)]

    def check_within_budget(self, model, inputs, budgets, solver="dp"):
        full = run_step(model, inputs)
        for budget in budgets:
            step = run_step(model, inputs, budget, solver)
            self.assertSameStep(step, full)
            self.assertLessEqual(step.saved_bytes[0], budget * full.saved_bytes[0])
        return step

    @slowTest
    @parametrize("solver", ["dp", "greedy", SOLVER])
    def test_transformer_keeps_no_more_than_the_budget(self, solver):
        model = nn.TransformerEncoderLayer(16, 2, 48, 0.0, batch_first=True)
        inputs = [torch.randn(2, 24, 16, requires_grad=True)]
        step = self.check_within_budget(model, inputs, [0.01, 0.1, 0.25], solver)
        self.assertEqual(step.solver_calls, 1)
        self.assertGreater(step.saved_bytes[0], 0)

    def test_answer_over_the_budget_is_repaired_and_not_emptied(self):
        model = Stack(depth=8)
        step = self.check_within_budget(model, self.inputs, [0.5], SaveEverything())
        self.assertEqual(step.saved_bytes, [4 * 64 * 16 * 4])

    def test_saved_view_is_charged_for_its_whole_storage(self):
        model = Stack(lambda x: x.repeat(1, 4).sin()[:, :16] * x, depth=4)
        self.check_within_budget(model, self.inputs, [0.1, 0.3, 0.6])

    @parametrize("frozen", [True, False])
    def test_large_embedding_does_not_loosen_the_budget(self, frozen):
        table = nn.Embedding(4096, 16).requires_grad_(not frozen)
        model = nn.Sequential(table, Stack(depth=6))
        step = self.check_within_budget(model, [torch.arange(64)], [0.4])
        self.assertEqual(step.solver_calls, 1)

    def test_what_must_be_saved_is_charged_first(self):
        model = Stack(lambda x: F.dropout(x, 0.5), depth=6)
        masks, activation = 6 * 64 * 16, 64 * 16 * 4
        budget = (masks + 2.5 * activation) / run_step(model, self.inputs).saved_bytes[
            0
        ]
        with self.assertNoLogs(accounting.log):
            step = run_step(model, self.inputs, budget)
        self.assertEqual(step.saved_bytes, [masks + 2 * activation])

    def test_unreachable_budget_warns_once_with_both_figures(self):
        model = Stack(lambda x: F.dropout(x, 0.5))
        with self.assertLogs(accounting.log) as logs:
            steps = [run_step(model, self.inputs, 0.1) for _ in range(2)]
        self.assertEqual(steps[0].saved_bytes, [3 * 64 * 16])
        self.assertEqual(len(logs.records), 1)
        self.assertExpectedInline(
            logs.records[0].getMessage().split(" because")[0],
            """activation_memory_budget=0.1 allows 1536 bytes, but 3072 bytes must be saved""",
        )

    def test_dynamic_memory_budget_dp_stays_within_the_budget(self):
        model = Stack(depth=8)
        with self.assertLogs("torch._functorch.partitioners") as logs:
            step = self.check_within_budget(
                model, self.inputs, [0.5], "dynamic_memory_budget_dp"
            )
        self.assertIn("experimental solver", logs.output[0])
        self.assertEqual(step.solver_calls, 1)
        # It is dp at a smaller budget, the knee of the trade-off.
        plain = run_step(model, self.inputs, 0.5)
        self.assertLessEqual(step.saved_bytes[0], plain.saved_bytes[0])
        self.assertGreater(step.saved_bytes[0], 0)

    def test_one_byte_decides(self):
        total = 5 * ACTIVATION_BYTES
        for limit, kept in ((2 * ACTIVATION_BYTES, 2), (2 * ACTIVATION_BYTES - 1, 1)):
            step = run_step(Stack(depth=5), self.inputs, (limit + 0.5) / total, SOLVER)
            self.assertEqual(step.saved_bytes, [kept * ACTIVATION_BYTES])

    @unittest.skipUnless(importlib.util.find_spec("matplotlib"), "needs matplotlib")
    def test_pareto_plot_takes_the_solver(self):
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch("matplotlib.pyplot.show"),
            mock.patch("matplotlib.pyplot.plot") as plot,
        ):
            run_step(
                Stack(depth=2),
                self.inputs,
                0.5,
                SOLVER,
                visualize_memory_budget_pareto=True,
                memory_budget_pareto_dir=folder,
            )
            self.assertEqual(len(os.listdir(folder)), 1)
        flops = 2 * 64 * 16 * 16
        points = sorted(set(zip(*plot.call_args.args)))
        self.assertEqual(points, [(0.0, 2 * flops), (0.5, flops), (1.0, 0)])

    def test_attention_is_kept_in_preference_to_cheaper_matmuls(self):
        inputs = [torch.randn(256, 16, requires_grad=True)]
        step = run_step(Stack(attend), inputs, 0.45)
        self.assertEqual(step.count_in_backward("attention_for_cpu.default"), 0)
        self.assertGreater(step.count_in_backward("addmm"), 0)

    def test_dynamic_shapes_are_not_specialized(self):
        counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
        model = torch.compile(Stack(attend), backend=counter, dynamic=True)
        with torch._functorch.config.patch(activation_memory_budget=0.3):
            for rows in (24, 40):
                model(torch.randn(rows, 16)).sum().backward()
        self.assertEqual(counter.frame_count, 1)


if __name__ == "__main__":
    run_tests()
