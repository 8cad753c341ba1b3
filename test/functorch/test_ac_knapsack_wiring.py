# Owner(s): ["module: functorch"]
import importlib.util
import itertools
import os
import tempfile
import unittest
from unittest import mock

import torch
from torch._functorch import partitioners
from torch._functorch._activation_checkpointing.graph_info_provider import (
    GraphInfoProvider,
)
from torch._functorch._activation_checkpointing.knapsack import (
    dp_knapsack_sliding_hirschberg,
)
from torch._functorch._activation_checkpointing.knapsack_evaluator import (
    KnapsackEvaluator,
)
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


SOLVER = "dp_knapsack_sliding_hirschberg"
ACTIVATION_BYTES = 64 * 16 * 4


def chain(memory, runtimes):
    names = [f"n{i}" for i in range(len(memory))]
    return GraphInfoProvider(
        graph_nodes_in_order=names,
        graph_edges=list(itertools.pairwise(names)),
        all_recomputable_banned_nodes=names,
        recorded_knapsack_input_memories=memory,
        recorded_knapsack_input_runtimes=runtimes,
    )


@instantiate_parametrized_tests
class TestKnapsackWiring(BudgetTestCase):
    def setUp(self):
        super().setUp()
        self.inputs = [torch.randn(64, 16, requires_grad=True)]

    @parametrize("backend", ["aot_eager", "inductor"])
    def test_solver_gets_whole_bytes_and_gradients_match(self, backend):
        model = Stack(depth=4)
        with (
            mock.patch.object(
                partitioners, SOLVER, wraps=getattr(partitioners, SOLVER)
            ) as solve,
            mock.patch.object(
                GraphInfoProvider,
                "_create_recomputable_node_only_graph_with_larger_graph_context",
            ) as cubic_reduction,
        ):
            step = run_step(model, self.inputs, 0.6, SOLVER, backend)
        solve.assert_called_once()
        cubic_reduction.assert_not_called()
        memory, _, capacity = solve.call_args.args
        self.assertEqual(repr(memory), repr([ACTIVATION_BYTES] * 4))
        self.assertEqual(repr(capacity), repr(int(0.6 * 4 * ACTIVATION_BYTES)))
        self.assertSameStep(step, run_step(model, self.inputs, backend=None))

    def test_one_byte_decides(self):
        total = 5 * ACTIVATION_BYTES
        for limit, kept in ((2 * ACTIVATION_BYTES, 2), (2 * ACTIVATION_BYTES - 1, 1)):
            step = run_step(Stack(depth=5), self.inputs, (limit + 0.5) / total, SOLVER)
            self.assertEqual(step.saved_bytes, [kept * ACTIVATION_BYTES])

    def test_identical_items_that_backward_frees_first_are_saved(self):
        step = run_step(Stack(depth=5), self.inputs, 0.4, SOLVER)
        recomputed = [
            n.name for n in step.backward_graphs[0].nodes if "addmm" in n.name
        ]
        self.assertExpectedInline(
            str(recomputed), """['addmm', 'addmm_1', 'addmm_2']"""
        )

    def test_ties_move_only_among_identical_items(self):
        provider = chain([1, 2, 1, 1, 2], [5, 5, 5, 6, 5])
        self.assertEqual(provider.prefer_items_freed_first([0, 1]), ([2, 4], [3, 1, 0]))

    def test_evaluator_takes_the_solver(self):
        evaluator = KnapsackEvaluator(chain([0.1, 0.2, 0.2], [100.0, 50.0, 51.0]))
        results = evaluator.evaluate_distribution_of_results_for_knapsack_algo(
            dp_knapsack_sliding_hirschberg, [0.0, 0.1, 0.3, 0.5]
        )
        recomputed = [result["recomputation_runtime"] for result in results]
        self.assertEqual(recomputed, [201, 101, 50, 0])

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


if __name__ == "__main__":
    run_tests()
