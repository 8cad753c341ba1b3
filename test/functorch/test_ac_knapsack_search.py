# Owner(s): ["module: functorch"]
import contextlib
import json
import math
import os
import unittest
from pathlib import Path
from unittest import mock

from test_ac_knapsack_solver import generate, KnapsackTestCase, spy

from torch._functorch._activation_checkpointing import knapsack
from torch._functorch._activation_checkpointing._knapsack import (
    core,
    items,
    search,
    subset_sum,
)
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
)


# The function that must run, and the costs and sizes that send small problems to it.
NO_DENSE = {(search, "_dense_work"): lambda *_: math.inf}
ROWS = {(core, "_MAX_STATES"): 0, (search, "_MAX_LATTICE_WORK"): 0}
SPLIT = {
    **ROWS,
    (search, "_MAX_TABLE_CELLS"): 0,
    (knapsack, "_CACHE_BLOCK_CELLS"): 64,
}
SPARSE = {**ROWS, **NO_DENSE}
THINNED = {**SPARSE, (search, "_FIRST_ROW_STATES"): 2}
METHODS = {
    "core": ("expand_core", NO_DENSE),
    "lattice": ("solve_lattice", {(subset_sum, "_MAX_LATTICE_CELLS"): 100}),
    "table": ("_solve_table", ROWS),
    "bit_table": ("solve_bits", ROWS),
    "dense_split": ("_split_dense", SPLIT),
    "bit_split": ("split_bits", SPLIT),
    "sparse_split": ("split_sparse", SPARSE),
    "thinned_split": ("split_sparse", THINNED),
    "sample": ("sample_core", {**SPARSE, (search, "_FIRST_SAMPLE_ITEMS"): 4}),
    "cardinality": ("cardinality_bound", SPARSE),
    "dominance": ("drop_dominated", SPARSE),
    "big_split": ("split_big", {**THINNED, (items, "TENSOR_BITS"): 0}),
}


@contextlib.contextmanager
def force_method(method):
    """Make every problem look hard, and yield a spy on the function of ``method``."""
    function, overrides = METHODS[method]
    hard = {(knapsack, "_cheapest_row"): lambda _: (math.inf, "list")}
    with contextlib.ExitStack() as stack:
        for (module, name), value in {**hard, **overrides}.items():
            stack.enter_context(mock.patch.object(module, name, value))
        yield stack.enter_context(
            spy(function, knapsack if function == "_split_dense" else search)
        )


@instantiate_parametrized_tests
class TestKnapsackSearch(KnapsackTestCase):
    @parametrize("method", METHODS)
    def test_each_method_is_exact(self, method):
        with force_method(method) as function:
            self.assertExactOnEveryFamily(function)

    @parametrize("method", ["table", "dense_split", "sparse_split"])
    def test_rows_tell_one_from_a_trillion(self, method):
        with force_method(method) as function:
            self.assertTellsOneFromATrillion(function)

    @parametrize("method", ["table", "dense_split", "thinned_split"])
    def test_ambient_torch_state_changes_nothing(self, method):
        with force_method(method) as function:
            self.assertIgnoresTorchState(function)

    def test_a_decoder_needs_no_search(self):
        # The matmuls of a 7B Llama on 4096 tokens, as (output width, input width).
        shapes = [(4096, 4096)] * 128 + [(11008, 4096)] * 64 + [(4096, 11008)] * 32
        shapes.append((32000, 4096))
        weights = [2 * 4096 * width for width, _ in shapes]
        values = [2 * 4096 * width * depth for width, depth in shapes]
        with spy("search") as searched:
            for tenths in range(1, 10):
                solution, _ = self.solve(weights, values, sum(weights) * tenths // 10)
                self.assertTrue(solution.proved_optimal)
        searched.assert_not_called()

    @parametrize("family", ["weak", "strong", "inverse", "equal"])
    def test_proves_the_largest_size_of_the_paper(self, family):
        weights, values, _ = generate(family, 2000, 760_000)
        if family == "inverse":
            weights = [value + 76_000 for value in values]
        self.assertTrue(self.solve(weights, values, 380_000_000)[0].proved_optimal)

    @parametrize("bits", [50, 100])
    def test_a_hopeless_search_ends_near_the_bound(self, bits):
        problem = generate("equal", 150, 2**bits)
        solution, _ = self.solve(*problem, work_limit=3 * 10**8)
        greedy, _ = self.solve(*problem, work_limit=0)
        self.assertFalse(solution.proved_optimal)
        self.assertGreater(solution.value, greedy.value)
        self.assertGreater(solution.value, 0.9999 * solution.upper_bound)

    @unittest.skipUnless(
        os.environ.get("KNAPSACK_INSTANCES"),
        "set KNAPSACK_INSTANCES to a folder of public instances in JSON",
    )
    @slowTest
    def test_public_instances(self):
        paths = sorted(Path(os.environ["KNAPSACK_INSTANCES"]).glob("*.json"))
        self.assertTrue(paths, "KNAPSACK_INSTANCES holds no JSON files")
        for path in paths:
            data = json.loads(path.read_text())
            problem = data["weights"], data["values"], data["capacity"]
            with self.subTest(path.stem):
                if data["capacity"] <= 10**6:
                    self.assertSolves(problem, data["optimum"])
                else:
                    solution, value = self.solve(*problem, work_limit=2 * 10**9)
                    self.assertGreaterEqual(value, 0.9999 * data["optimum"])
                    self.assertGreaterEqual(solution.upper_bound, data["optimum"])


if __name__ == "__main__":
    run_tests()
