# Owner(s): ["module: functorch"]
import importlib
from unittest import mock

import torch
from torch._functorch import partitioners
from torch.testing._internal.common_activation_budget import (
    BudgetTestCase,
    run_step,
    Stack,
)
from torch.testing._internal.common_utils import run_tests


AC = "torch._functorch._activation_checkpointing"
RELEASED = {
    f"{AC}.budget_settings": "check_budget_settings check_item_indices",
    f"{AC}.buffer_graph": "Buffer BufferGraph Op",
    f"{AC}.joint_graph_utils": "aliased_input backward_needs BackwardNeeds "
    "get_argument is_checkpointed is_saveable nested_nodes size_hint storage_bytes "
    "storage_root",
    f"{AC}.kernel_memory": "is_copied_by_inductor is_inlined shares_kernel_call "
    "workspace_bytes",
    f"{AC}.knapsack": "DEFAULT_WORK_LIMIT KnapsackSolution solve_knapsack",
    f"{AC}.liveness": "LivenessModel Peak predict_peak",
    f"{AC}.op_flops": "count_flops is_costly",
    f"{AC}.op_profiler": "profile_node",
    f"{AC}.peak_limit": "get_peak_limit parse_bytes",
    f"{AC}.peak_planner": "choose_peak_aware_saved_values PeakPlanner",
    f"{AC}.plan_summary": "log plan_log PlanSummary report_plan",
    f"{AC}.recompute_rules": "cheapest_safe_cut find_unrecomputable is_safe "
    "obey_recompute_rules",
    f"{AC}.safe_rewrites": "expose_random_masks find_mutated_inputs "
    "snapshot_mutated_inputs",
    f"{AC}.saved_bytes_budget": "log MemoryBudget",
    "torch._inductor.planned_order": "keep_planned_order PlannedOrder "
    "would_delay_planned_op",
    "torch.testing._internal.activation_memory": "eager_flops peak_bytes "
    "recomputed_share relative_error saved_bytes StepFlops",
    "torch.testing._internal.activation_memory_arms": "Arm ArmFailed configured "
    "InvalidStep is_patched Planning Result run_isolated Runner Settings Step",
    "torch.testing._internal.activation_memory_plot": "Panel Point RECOMPUTE_LABEL "
    "save_figure",
}


class TestReleasedPaths(BudgetTestCase):
    def test_every_released_name_imports(self):
        for path, names in RELEASED.items():
            module = importlib.import_module(path)
            self.assertEqual([n for n in names.split() if not hasattr(module, n)], [])

    def test_released_steps_make_the_plan_that_the_pipeline_makes(self):
        from torch._functorch._activation_checkpointing import (
            peak_planner,
            plan_summary,
            recompute_rules,
            saved_bytes_budget,
        )

        choose = partitioners.choose_saved_values_set

        def by_hand(graph, node_info, memory_budget):
            budget = saved_bytes_budget.MemoryBudget(
                graph, node_info, memory_budget, partitioners.estimate_runtime
            )
            budget.default_plan = default = choose(graph, node_info, 1)
            saved = peak_planner.choose_peak_aware_saved_values(budget, default, None)
            plan_summary.report_plan(budget, saved)
            return recompute_rules.obey_recompute_rules(graph, node_info, saved)

        args = (Stack(depth=8), [torch.randn(256, 16)], 0.2, "peak_aware")
        with mock.patch.object(partitioners, "choose_saved_values_set", by_hand):
            step = run_step(*args)
        # The pipeline's budgets start from a lower peak, so it is given the bytes.
        limit = step.plans[-1].summary.predicted_peak_bytes
        expected = run_step(
            *args[:2], 1.0, "peak_aware", activation_memory_peak_limit=limit
        )
        self.assertSameStep(step, expected)
        self.assertEqual(step.saved_bytes, expected.saved_bytes)
        self.assertEqual(
            step.plans[-1].summary.predicted_peak_bytes,
            expected.plans[0].summary.predicted_peak_bytes,
        )


if __name__ == "__main__":
    run_tests()
