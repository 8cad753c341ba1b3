# Owner(s): ["module: functorch"]
import logging
import operator
import re
from unittest import mock

from ac_common import budget_config, BudgetTestCase, run_step, Stack
from ac_common_peak import plan_and_measure, trace_buffer_graph, WORKLOADS

import torch
import torch.nn.functional as F
from torch import nn
from torch._functorch import config, partitioners
from torch._functorch._activation_checkpointing import knapsack, report, settings
from torch._functorch._activation_checkpointing.plan import register_plan_observer
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


EXACT = "dp_knapsack_sliding_hirschberg"


def names(nodes):
    return [
        n.name
        for n in nodes
        if n.op == "call_function" and n.target is not operator.getitem
    ]


@instantiate_parametrized_tests
class TestPlan(BudgetTestCase):
    def setUp(self):
        super().setUp()
        self.inputs = [torch.randn(64, 16, requires_grad=True)]

    @parametrize("budget", [0.0, 0.4, 1.0])
    def test_backward_runs_in_the_plans_order(self, budget):
        model = Stack(lambda x: F.dropout(F.layer_norm(x, (16,))) + x, depth=4)
        step = run_step(model, self.inputs, budget)
        (plan,), (backward,) = step.plans, step.backward_graphs
        self.assertEqual(names(plan.backward_order), names(backward.nodes))

    def test_observer_sees_the_plan_that_the_ranks_agreed_on(self):
        def save_only_inputs(joint_graph, saved):
            return [n for n in joint_graph.nodes if n.name.startswith("primals")]

        with mock.patch.object(
            partitioners, "_sync_decision_cross_ranks", save_only_inputs
        ):
            step = run_step(Stack(), self.inputs, _sync_decision_cross_ranks=True)
        summary = step.plans[0].summary
        self.assertEqual([summary.saved_bytes, *step.saved_bytes], [0, 0])
        self.assertEqual(summary.recomputed_flops, summary.forward_flops)

    def test_describing_a_plan_does_not_solve_again(self):
        with mock.patch.object(
            knapsack, "solve_knapsack", wraps=knapsack.solve_knapsack
        ) as solve:
            step = run_step(Stack(depth=4), self.inputs, 0.6, EXACT)
        self.assertIs(step.plans[0].summary.proved_optimal, True)
        solve.assert_called_once()

    def test_observer_is_called_while_registered_and_wanted(self):
        seen, unwanted = [], []
        with (
            register_plan_observer(seen.append),
            register_plan_observer(unwanted.append, when=lambda: False),
        ):
            run_step(Stack(), self.inputs)
        run_step(Stack(), self.inputs)
        self.assertEqual((len(seen), len(unwanted)), (1, 0))

    @parametrize("workload", WORKLOADS)
    @parametrize("budget", [0.0, 0.3, 1.0])
    def test_predicted_peak_is_the_allocators(self, workload, budget):
        plan, measured = plan_and_measure(*WORKLOADS[workload](), budget)
        self.assertEqual(plan.predicted_peak_bytes, measured, rtol=0.03, atol=0)

    def test_dynamic_shapes_are_predicted_at_their_hints(self):
        plan, measured = plan_and_measure(*WORKLOADS["residual"](), 0.3, dynamic=True)
        self.assertEqual(plan.predicted_peak_bytes, measured, rtol=0.03, atol=0)

    def test_convolution_in_half_precision_is_not_underrated(self):
        model = nn.Sequential(*(nn.Conv2d(16, 16, 3, padding=1) for _ in range(2)))
        inputs = [torch.randn(4, 16, 32, 32, dtype=torch.bfloat16)]
        plan, measured = plan_and_measure(model.bfloat16(), inputs)
        self.assertLess(measured, 1.25 * plan.predicted_peak_bytes)

    def test_thread_count_changes_no_rule(self):
        model = nn.Sequential(*(nn.Conv2d(16, 16, 1) for _ in range(3)))
        inputs, workspace = [torch.randn(4, 16, 32, 32)], []
        self.addCleanup(torch.set_num_threads, torch.get_num_threads())
        for threads in (1, 2):
            torch.set_num_threads(threads)
            ops = trace_buffer_graph(model, inputs).ops
            workspace.append([op.workspace_bytes for op in ops])
        self.assertEqual(*workspace)


@instantiate_parametrized_tests
class TestPlanSummary(BudgetTestCase):
    def test_artifact_prints_the_plan(self):
        torch._logging.set_logs(activation_memory_plan=True)
        self.addCleanup(torch._logging.set_logs)
        self.assertTrue(report.plan_log.isEnabledFor(logging.DEBUG))
        with self.assertLogs(report.plan_log, logging.DEBUG) as logs:
            inputs = [torch.randn(64, 16, requires_grad=True)]
            run_step(Stack(depth=4), inputs, 0.6, "dp_knapsack_sliding_hirschberg")
        (record,) = logs.records
        self.assertExpectedInline(
            re.sub(r"at \S*[/\\](\w+\.py):\d+", r"at \1:N", record.getMessage()),
            """\
Activation memory plan: budget 0.6, solver dp_knapsack_sliding_hirschberg
  saved: 8.0 KiB of 9.6 KiB allowed
  predicted peak: 29.1 KiB, in recomputation of tanh at ac_common.py:N: x = self.between(layer(x)).tanh()
  recomputed: 50.0% of forward FLOPs
  optimum: proved
  largest saved tensors:
    8.0 KiB 2 x float32[64, 16] at ac_common.py:N: x = self.between(layer(x)).tanh()
  alive at the peak:
    16.0 KiB 4 x float32[64, 16] at ac_common.py:N: x = self.between(layer(x)).tanh()
    8.0 KiB 2 x float32[64, 16] in layers.* at ac_common.py:N: x = self.between(layer(x)).tanh()
    5.1 KiB gradients of the graph's inputs and outputs""",
        )

    def test_what_is_alive_at_the_peak_is_named_by_module_and_shape(self):
        plan, _ = plan_and_measure(*WORKLOADS["residual"]())
        nbytes, what = plan.alive_at_peak[0]
        self.assertEqual(nbytes, 6 * 1024 * 128 * 4)
        self.assertRegex(what, r"6 x float32\[1024, 128\] in model.\*.up at .*self.up")

    @parametrize(
        "setting", ["activation_memory_peak_limit", "activation_memory_budget"]
    )
    def test_a_partitioner_that_does_not_read_a_setting_warns(self, setting):
        def compile_with(backend):
            value = 10**9 if "limit" in setting else 0.5
            with budget_config(1.0, "peak_aware"), config.patch({setting: value}):
                torch.compile(Stack(), backend=backend)(torch.randn(4, 16))

        with self.assertNoLogs(settings.log, logging.WARNING):
            compile_with("aot_eager")
        with self.assertLogs(settings.log, logging.WARNING) as logs:
            compile_with("aot_eager_default_partitioner")
        self.assertIn(f"{setting} has no effect", logs.output[0])

    def test_only_the_exact_solver_claims_a_proof(self):
        model, inputs = Stack(depth=4), [torch.randn(64, 16)]
        self.assertIs(plan_and_measure(model, inputs, 0.5)[0].proved_optimal, False)
        self.assertIsNone(plan_and_measure(model, inputs)[0].proved_optimal)

    def test_budget_that_does_not_lower_the_peak_warns_once(self):
        with self.assertLogs(report.log, logging.WARNING) as logs:
            for budget in (0.0, 0.01):
                plan_and_measure(*WORKLOADS["residual"](), budget)
        (record,) = logs.records
        self.assertIn("not its predicted peak", record.getMessage())

    def test_budget_that_lowers_the_peak_does_not_warn(self):
        with self.assertNoLogs(report.log, logging.WARNING):
            plan_and_measure(*WORKLOADS["residual"](), 0.3)

    def test_graph_that_saves_only_inputs_does_not_warn(self):
        with self.assertNoLogs(report.log, logging.WARNING):
            run_step(nn.Linear(16, 16), [torch.randn(64, 16)], 0.0)


if __name__ == "__main__":
    run_tests()
