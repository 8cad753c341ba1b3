# Owner(s): ["module: functorch"]
import itertools
from unittest import mock

import torch
from torch import nn
from torch._functorch import config, partitioners
from torch._functorch._activation_checkpointing.graph_info_provider import (
    GraphInfoProvider,
)
from torch._functorch._activation_checkpointing.knapsack import (
    dp_knapsack_sliding_hirschberg,
)
from torch._functorch._activation_checkpointing.knapsack_evaluator import (
    KnapsackEvaluator,
)
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)


SOLVER = "dp_knapsack_sliding_hirschberg"
HALF = {
    "activation_memory_budget": 0.5,
    "activation_memory_budget_solver": SOLVER,
    "enable_autograd_cache": False,
}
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
class TestKnapsackWiring(TestCase):
    def setUp(self):
        super().setUp()
        torch._dynamo.reset()
        self.model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(6)))
        self.x = torch.randn(64, 16)

    def gradients(self, forward):
        return torch.autograd.grad(forward(self.x).sum(), self.model.parameters())

    @parametrize("backend", ["aot_eager", "inductor"])
    @config.patch(HALF)
    def test_solver_gets_whole_bytes_and_gradients_match(self, backend):
        with (
            mock.patch.object(
                partitioners, SOLVER, wraps=getattr(partitioners, SOLVER)
            ) as solve,
            mock.patch.object(
                GraphInfoProvider,
                "_create_recomputable_node_only_graph_with_larger_graph_context",
            ) as cubic_reduction,
        ):
            gradients = self.gradients(torch.compile(self.model, backend=backend))
        solve.assert_called_once()
        cubic_reduction.assert_not_called()
        memory, _, capacity = solve.call_args.args
        self.assertEqual(repr(memory), repr([ACTIVATION_BYTES] * 5))
        self.assertIsInstance(capacity, int)
        self.assertEqual(capacity // ACTIVATION_BYTES, 2)
        self.assertEqual(gradients, self.gradients(self.model))

    @config.patch(HALF)
    def test_identical_items_that_backward_frees_first_are_saved(self):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            torch.compile(self.model, backend="aot_eager")(self.x)
        outputs = [self.model[:depth](self.x) for depth in range(1, 6)]
        kept = [any(map(output.equal, saved)) for output in outputs]
        self.assertEqual(kept, [False, False, False, True, True])

    def test_capacity_is_rounded_down_to_a_byte(self):
        provider = chain([1 / 3, 1 / 3], [1, 1])

        def count(share):
            solver = dp_knapsack_sliding_hirschberg
            return len(provider.solve_knapsack_in_bytes(solver, share, 3 * 49)[1])

        self.assertEqual([count(n / (3 * 49)) for n in (49, 97.9, 98)], [1, 1, 2])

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


if __name__ == "__main__":
    run_tests()
