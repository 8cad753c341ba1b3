# Owner(s): ["module: functorch"]
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch._functorch import partitioners
from torch._functorch._activation_checkpointing import (
    recompute_rules,
    saved_bytes_budget,
)
from torch._functorch._activation_checkpointing.op_flops import count_flops, is_costly
from torch._inductor.custom_graph_pass import CustomKnapsackSolver
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.common_activation_budget import (
    BudgetTestCase,
    run_step,
    Stack,
)
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


aten = torch.ops.aten


class SaveEverything(CustomKnapsackSolver):
    def __call__(self, memory, *args):
        return list(range(len(memory))), []

    def uuid(self):
        return None


def attend(x):
    heads = x.view(1, 1, -1, 16)
    return F.scaled_dot_product_attention(heads, heads, heads).view(x.shape)


def node_for(target, *shapes):
    graph = torch.fx.Graph()
    args = [graph.placeholder(f"arg{i}") for i in range(len(shapes))]
    with FakeTensorMode():
        for arg, shape in zip(args, shapes):
            arg.meta["val"] = torch.empty(shape)
    return graph.call_function(target, tuple(args))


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

    @parametrize("solver", ["dp", "greedy", "dp_knapsack_sliding_hirschberg"])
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
        with self.assertNoLogs(saved_bytes_budget.log):
            step = run_step(model, self.inputs, budget)
        self.assertEqual(step.saved_bytes, [masks + 2 * activation])

    def test_unreachable_budget_warns_once_with_both_figures(self):
        model = Stack(lambda x: F.dropout(x, 0.5))
        with self.assertLogs(saved_bytes_budget.log) as logs:
            steps = [run_step(model, self.inputs, 0.1) for _ in range(2)]
        self.assertEqual(steps[0].saved_bytes, [3 * 64 * 16])
        self.assertEqual(len(logs.records), 1)
        self.assertExpectedInline(
            logs.records[0].getMessage().split(" because")[0],
            """activation_memory_budget=0.1 allows 1536 bytes, but 3072 bytes must be saved""",
        )

    def test_budget_one_is_the_min_cut_untouched(self):
        cuts, plans = [], []
        solve, choose = partitioners.solve_min_cut, partitioners.choose_saved_values_set

        def record_plan(joint_graph, node_info, memory_budget):
            before = str(joint_graph)
            with mock.patch.object(
                recompute_rules, "find_unrecomputable", lambda _: {}
            ):
                options = partitioners.MinCutOptions(True, True, True, True, True)
                cuts.append(solve(joint_graph, node_info, options)[0])
            plans.append(choose(joint_graph, node_info, memory_budget))
            self.assertEqual(str(joint_graph), before)
            return plans[-1]

        model = Stack(nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(0.5)))
        with mock.patch.object(partitioners, "choose_saved_values_set", record_plan):
            run_step(model, self.inputs)
        self.assertEqual(len(plans), 1)
        self.assertEqual(plans, cuts)

    def test_attention_is_kept_in_preference_to_cheaper_matmuls(self):
        inputs = [torch.randn(256, 16, requires_grad=True)]
        step = run_step(Stack(attend), inputs, 0.45)
        self.assertEqual(step.count_in_backward("attention_for_cpu.default"), 0)
        self.assertGreater(step.count_in_backward("addmm"), 0)

    def test_costly_ops_are_priced(self):
        qkv = [(2, 4, 32, 8)] * 3
        attention = 2 * 2 * (2 * 4 * 32 * 32 * 8)
        for target, shapes, flops in [
            (aten._scaled_dot_product_flash_attention_for_cpu.default, qkv, attention),
            (aten._scaled_dot_product_cudnn_attention.default, qkv, attention),
            (torch.ops.higher_order.flex_attention, qkv, attention),
            (aten._grouped_mm.default, [(64, 16), (4, 16, 8)], 2 * 64 * 16 * 8),
            (aten._grouped_mm.default, [(4, 6, 16), (4, 16, 8)], 2 * 4 * 6 * 16 * 8),
            (aten.baddbmm.default, [(1,), (4, 6, 16), (4, 16, 8)], 2 * 4 * 6 * 16 * 8),
        ]:
            node = node_for(target, *shapes)
            self.assertTrue(is_costly(node), target)
            self.assertEqual(partitioners.estimate_runtime(node), flops, target)
        self.assertFalse(is_costly(node_for(aten.tanh.default, (4,))))

    def test_flex_attention_is_priced_in_a_traced_graph(self):
        priced = []

        def record(gm, example_inputs):
            priced.extend(filter(None, map(count_flops, gm.graph.nodes)))
            return gm

        backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=record)
        heads = torch.randn(1, 2, 16, 16)
        torch.compile(flex_attention, backend=backend)(heads, heads, heads)
        self.assertEqual(priced, [2 * 2 * (2 * 16 * 16 * 16)])

    def test_dynamic_shapes_are_not_specialized(self):
        counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
        model = torch.compile(Stack(attend), backend=counter, dynamic=True)
        with torch._functorch.config.patch(activation_memory_budget=0.3):
            for rows in (24, 40):
                model(torch.randn(rows, 16)).sum().backward()
        self.assertEqual(counter.frame_count, 1)


if __name__ == "__main__":
    run_tests()
