# Owner(s): ["module: functorch"]
import logging
import random
import re

import torch
from torch import nn
from torch._functorch._activation_checkpointing import plan_summary
from torch._functorch._activation_checkpointing.liveness import LivenessModel
from torch.testing._internal.common_activation_budget import (
    BudgetTestCase,
    run_step,
    Stack,
)
from torch.testing._internal.common_activation_peak import (
    plan_and_measure,
    trace_buffer_graph,
    WORKLOADS,
)
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


@instantiate_parametrized_tests
class TestLiveness(BudgetTestCase):
    @parametrize("workload", WORKLOADS)
    @parametrize("budget", [0.0, 0.3, 1.0])
    def test_predicted_peak_is_the_allocators(self, workload, budget):
        plan, measured = plan_and_measure(*WORKLOADS[workload](), budget)
        self.assertEqual(plan.predicted_peak_bytes, measured, rtol=0.03, atol=0)

    def test_inductors_channels_last_copies_are_predicted(self):
        model = nn.Sequential(nn.Conv2d(32, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3))
        inputs = [torch.randn(4, 32, 64, 64)]
        plan, measured = plan_and_measure(model, inputs, backend="inductor")
        self.assertEqual(plan.predicted_peak_bytes, measured, rtol=0.1, atol=0)

    def test_dynamic_shapes_are_predicted_at_their_hints(self):
        plan, measured = plan_and_measure(*WORKLOADS["residual"](), 0.3, dynamic=True)
        self.assertEqual(plan.predicted_peak_bytes, measured, rtol=0.03, atol=0)

    def test_edits_give_what_a_fresh_model_gives(self):
        graph = trace_buffer_graph(*WORKLOADS["tied_logits"]())
        rng = random.Random(0)
        for op in graph.ops:  # Cover the paths that fusion takes as well.
            op.inlined_in_backward = len(op.writes) == 1 and rng.random() < 0.3
        costs = [rng.randint(1, 9) for _ in graph.ops]
        saveable = [i for i, buffer in enumerate(graph.buffers) if buffer.saveable]
        model = LivenessModel(graph, costs, ())
        for _ in range(100):
            move = rng.sample(saveable, rng.randint(1, 3))
            adds_only = not any(model.saved[index] for index in move)
            expected_cost = model.recompute_cost - sum(
                costs[op]
                for op in model.ops_spared_by(move)
                if graph.ops[op].in_forward
            )
            steps = model.toggle(move)
            fresh = LivenessModel(
                graph, costs, filter(model.saved.__getitem__, saveable)
            )
            self.assertEqual(model.peak()[:3], fresh.peak()[:3])
            self.assertEqual(model.recompute_cost, fresh.recompute_cost)
            self.assertEqual(
                model.peak_bytes(steps),
                max(fresh.peak_bytes((s, s)) for s in range(steps[0], steps[1] + 1)),
            )
            if adds_only:
                self.assertEqual(model.recompute_cost, expected_cost)


class TestPlanSummary(BudgetTestCase):
    def test_artifact_prints_the_plan(self):
        torch._logging.set_logs(activation_memory_plan=True)
        self.addCleanup(torch._logging.set_logs)
        self.assertTrue(plan_summary.plan_log.isEnabledFor(logging.DEBUG))
        with self.assertLogs(plan_summary.plan_log, logging.DEBUG) as logs:
            inputs = [torch.randn(64, 16, requires_grad=True)]
            run_step(Stack(depth=4), inputs, 0.6, "dp_knapsack_sliding_hirschberg")
        (record,) = logs.records
        self.assertExpectedInline(
            re.sub(r"at \S*[/\\](\w+\.py):\d+", r"at \1:N", record.getMessage()),
            """\
Activation memory plan: budget 0.6, solver dp_knapsack_sliding_hirschberg
  saved: 8.0 KiB of 9.6 KiB allowed
  predicted peak: 29.1 KiB, in recomputation of tanh_1 at common_activation_budget.py:N: x = self.between(layer(x)).tanh()
  recomputed: 50.0% of forward FLOPs
  optimum: proved
  largest saved tensors:
    4.0 KiB tanh_2 at common_activation_budget.py:N: x = self.between(layer(x)).tanh()
    4.0 KiB tanh_3 at common_activation_budget.py:N: x = self.between(layer(x)).tanh()""",
        )

    def test_only_the_exact_solver_claims_a_proof(self):
        model, inputs = Stack(depth=4), [torch.randn(64, 16)]
        self.assertIs(plan_and_measure(model, inputs, 0.5)[0].proved_optimal, False)
        self.assertIsNone(plan_and_measure(model, inputs)[0].proved_optimal)

    def test_budget_that_does_not_lower_the_peak_warns_once(self):
        with self.assertLogs(plan_summary.log, logging.WARNING) as logs:
            for budget in (0.0, 0.01):
                plan_and_measure(*WORKLOADS["residual"](), budget)
        (record,) = logs.records
        self.assertIn("'peak_aware'", record.getMessage())

    def test_budget_that_lowers_the_peak_does_not_warn(self):
        with self.assertNoLogs(plan_summary.log, logging.WARNING):
            plan_and_measure(*WORKLOADS["residual"](), 0.3)

    def test_graph_that_saves_only_inputs_does_not_warn(self):
        with self.assertNoLogs(plan_summary.log, logging.WARNING):
            run_step(nn.Linear(16, 16), [torch.randn(64, 16)], 0.0)


if __name__ == "__main__":
    run_tests()
