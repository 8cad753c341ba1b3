# Owner(s): ["module: functorch"]
import itertools
import json
import math
import os
import random
import unittest
from pathlib import Path
from unittest import mock

from hypothesis import given, seed, settings, strategies as st

import torch
from torch._functorch._activation_checkpointing import knapsack
from torch._functorch._activation_checkpointing.knapsack import (
    dp_knapsack,
    dp_knapsack_sliding_hirschberg,
    solve_knapsack,
)
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    set_default_dtype,
    TEST_NUMPY,
    TestCase,
)


FAMILIES = {
    "uncorrelated": lambda rng, weight, top: rng.randint(1, top),
    "weak": lambda rng, weight, top: weight + rng.randint(0, top // 10),
    "strong": lambda rng, weight, top: weight + top // 10,
    "inverse": lambda rng, weight, top: max(1, weight - top // 10),
    "equal": lambda rng, weight, top: 3 * weight,
    "tiered": lambda rng, weight, top: rng.choice((1, 2, weight << 10)),
}

# The function that must run, and the prices and sizes that send small problems to it.
ROWS = {"_MAX_CORE_STATES": 0, "_MAX_LATTICE_WORK": 0}
SPLIT = {**ROWS, "_MAX_TABLE_CELLS": 0, "_DENSE_BLOCK_CELLS": 64}
SPARSE = {**ROWS, "_dense_work": lambda *_: math.inf}
PATHS = {
    "core": ("_search_core", {"_dense_work": lambda *_: math.inf}),
    "lattice": ("_solve_lattice", {"_MAX_LATTICE_CELLS": 100}),
    "table": ("_solve_table", ROWS),
    "bit_table": ("_solve_bits", ROWS),
    "dense_split": ("_split_dense", SPLIT),
    "bit_split": ("_split_bits", SPLIT),
    "sparse_split": ("_split_sparse", SPARSE),
    "thinned_split": ("_split_sparse", {**SPARSE, "_FIRST_WIDTH": 2}),
    "sample": ("_search_sample", {**SPARSE, "_FIRST_SAMPLE": 4}),
    "dominance": ("_drop_dominated", SPARSE),
    "big_split": ("_split_big", {**SPARSE, "_TENSOR_BITS": 0, "_FIRST_WIDTH": 4}),
}


def generate(family, n, top, index=0):
    rng = random.Random(f"{family} {n} {top} {index}")
    weights = [rng.randint(1, top) for _ in range(n)]
    values = [FAMILIES[family](rng, weight, top) for weight in weights]
    return weights, values, int(sum(weights) * rng.uniform(0.1, 0.8))


def brute_force(weights, values, capacity):
    subsets = [(0, 0)]
    for weight, value in zip(weights, values):
        subsets += [(w + weight, v + value) for w, v in subsets]
    return max(value for weight, value in subsets if weight <= capacity)


def spy(name):
    return mock.patch.object(knapsack, name, wraps=getattr(knapsack, name))


@st.composite
def problems(draw):
    top = draw(st.sampled_from([4, 1000, 2**40, 2**80]))
    item = st.tuples(st.integers(0, top), st.integers(0, top))
    kinds = draw(st.lists(item, min_size=1, max_size=12))
    items = draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=12))
    weights, values = map(list, zip(*items))
    return weights, values, draw(st.integers(0, sum(weights)))


@instantiate_parametrized_tests
class TestKnapsackSolver(TestCase):
    def solve(self, weights, values, capacity, **kwargs):
        """Check what every answer promises. Returns it with its exact value."""
        solution = solve_knapsack(weights, values, capacity, **kwargs)
        saved = solution.saved
        value = sum(values[i] for i in saved)
        self.assertListEqual(saved, sorted(set(saved)))
        self.assertLessEqual(sum(weights[i] for i in saved), capacity)
        self.assertEqual(solution.value, float(value), atol=0, rtol=1e-15)
        self.assertIs(solution.upper_bound == solution.value, solution.proved_optimal)
        return solution, value

    def assertSolves(self, problem, optimum, **kwargs):
        solution, value = self.solve(*problem, **kwargs)
        self.assertEqual(value - optimum, 0, msg=str(problem))
        self.assertTrue(solution.proved_optimal)

    @seed(0)
    @settings(max_examples=200, deadline=None, database=None)
    @given(problems())
    def test_matches_brute_force(self, problem):
        self.assertSolves(problem, brute_force(*problem))

    @parametrize("family", FAMILIES)
    def test_matches_dp_knapsack(self, family):
        for index in range(4):
            weights, values, capacity = problem = generate(family, 60, 300, index)
            memory = [weight / 10_000 for weight in weights]
            expected = dp_knapsack(memory, values, capacity / 10_000)[0]
            self.assertSolves(problem, expected)
            actual = dp_knapsack_sliding_hirschberg(memory, values, capacity / 10_000)
            self.assertEqual(actual[0], expected, atol=0, rtol=0)

    @parametrize("path", PATHS)
    def test_each_path_is_exact(self, path):
        name, overrides = PATHS[path]
        with mock.patch.multiple(knapsack, **overrides), spy(name) as function:
            for family, top, index in itertools.product(FAMILIES, (20, 400), range(10)):
                problem = generate(family, 13, top, index)
                self.assertSolves(problem, brute_force(*problem), work_limit=None)
        self.assertGreater(function.call_count, 5)

    @parametrize("path", ["table", "dense_split", "sparse_split"])
    def test_rows_tell_one_from_a_trillion(self, path):
        name, overrides = PATHS[path]
        with mock.patch.multiple(knapsack, **overrides), spy(name) as function:
            for index in range(10):
                weights, noise, capacity = generate("uncorrelated", 12, 50, index)
                values = [w * 10**15 + v for w, v in zip(weights, noise)]
                problem = weights, values, capacity
                self.assertSolves(problem, brute_force(*problem))
        function.assert_called()

    @parametrize("family", ["uncorrelated", "weak", "strong", "inverse", "equal"])
    def test_proves_the_largest_size_of_the_paper(self, family):
        weights, values, _ = generate(family, 2000, 760_000)
        if family == "inverse":
            weights = [value + 76_000 for value in values]
        self.assertTrue(self.solve(weights, values, 380_000_000)[0].proved_optimal)

    def test_transformer_needs_little_work(self):
        # Two sequence lengths, an odd vocabulary and many ops that are priced at 1.
        matmuls = [577 * 1024] * 48 + [577 * 4096] * 12 + [577 * 50257]
        matmuls += [77 * 1024] * 48 + [77 * 4096] * 12
        weights = matmuls + [577 * 4] * 50 + [8]
        values = [weight * 2048 for weight in matmuls] + [1] * 51
        for tenths in range(1, 8):
            problem = weights, values, sum(weights) * tenths // 10
            with mock.patch.object(knapsack, "_tiers", lambda groups, _: [groups]):
                optimum = self.solve(*problem, work_limit=None)[1]
            self.assertSolves(problem, optimum, work_limit=10**7)

    def test_equally_good_large_items_leave_room_for_small_ones(self):
        solution = solve_knapsack([4, 6, 7, 3], [5000, 3000, 8000, 1], 10)
        self.assertEqual(solution.saved, [2, 3])

    def test_tensor_memory_is_flat_in_item_count(self):
        def peak_bytes(n):
            weights, values, _ = generate("strong", n, 400_000 // n)
            problem = knapsack._Problem(
                knapsack._by_density([(w, v, 0, 1) for w, v in zip(weights, values)]),
                100_000,
                0,
            )
            with torch.autograd.profiler.profile(profile_memory=True) as profile:
                knapsack._hirschberg(problem, None, knapsack._Work(math.inf))
            events = sorted(profile.kineto_results.events(), key=lambda e: e.start_ns())
            return max(itertools.accumulate(event.nbytes() for event in events))

        row_bytes = 4 * 100_000
        with mock.patch.object(knapsack, "_MAX_TABLE_CELLS", 10_000):
            for n in (30, 300):
                self.assertTrue(row_bytes < peak_bytes(n) < 4 * row_bytes)

    @parametrize("work_limit", [0, 10**4, 10**6])
    def test_work_limit_keeps_the_answer_feasible_and_the_bound_true(self, work_limit):
        cut_short = 0
        for family, index in itertools.product(FAMILIES, range(5)):
            problem = generate(family, 22, 10**7, index)
            solution, value = self.solve(*problem, work_limit=work_limit)
            optimum = self.solve(*problem, work_limit=None)[1]
            self.assertGreaterEqual(solution.upper_bound, optimum)
            self.assertTrue(value == optimum or not solution.proved_optimal)
            cut_short += value < optimum
        self.assertGreater(cut_short, 0)

    @parametrize("bits", [50, 100])
    def test_work_limit_ends_a_hopeless_search(self, bits):
        problem = generate("equal", 150, 2**bits)
        with spy("_hirschberg") as passes:
            solution, _ = self.solve(*problem, work_limit=3 * 10**8)
        self.assertFalse(solution.proved_optimal)
        self.assertLess(passes.call_args.args[2].spent, 6 * 10**8)
        self.assertGreater(solution.value, 0.9999 * solution.upper_bound)

    def test_only_the_wrapper_warns_and_only_without_proof(self):
        problem = [6, 5, 5], [7, 5, 5], 10
        with self.assertNoLogs(knapsack.log):
            solve_knapsack(*problem, work_limit=0)
            dp_knapsack_sliding_hirschberg(*problem)
        with self.assertLogs(knapsack.log, "WARNING") as logs:
            dp_knapsack_sliding_hirschberg(*problem, work_limit=0)
        self.assertExpectedInline(
            logs.records[0].getMessage().replace(". ", ".\n"),
            """\
dp_knapsack_sliding_hirschberg reached work_limit=0.
Its choice fits the budget and is within 36.4% of the optimum.""",
        )

    def test_result_order_and_ties(self):
        result = dp_knapsack_sliding_hirschberg([2, 9, 2, 2, 0], [3, 1, 3, 3, 1], 5)
        self.assertExpectedInline(str(result), """(7.0, [0, 2, 4], [3, 1])""")

    def test_degenerate_inputs(self):
        self.assertEqual(dp_knapsack_sliding_hirschberg([], [], 0.5), (0.0, [], []))
        self.assertEqual(solve_knapsack([0, 0.1], [1, 1], 0).saved, [0])
        self.assertEqual(solve_knapsack([0, 1, 1, 1], [0, 0, -1, 2], 9).saved, [3])

    def test_whole_weights_are_exact_at_any_size(self):
        for big in (2**53, 2**64, 10**400):
            weights, values = [big + 1, big, big], [3, 2, 2]
            self.assertEqual(solve_knapsack(weights, values, 2 * big).saved, [1, 2])
            self.assertEqual(solve_knapsack(weights, values, 2 * big + 1).saved, [0, 1])

    def test_float_weights_are_read_to_twelve_places(self):
        def count(weights, capacity):
            return len(solve_knapsack(weights, [1.0] * len(weights), capacity).saved)

        self.assertEqual(count([0.1, 0.2], 0.3), 2)
        self.assertEqual(count([0.1, 0.200000000001], 0.3), 1)
        self.assertEqual(count([100000.1, 200000.2], 300000.3), 2)
        self.assertEqual(count([1.4e-4] * 2000, 0.1), 714)
        self.assertEqual(count([1e11, 1, 1.0], 1e11 + 1.5), 2)

    def test_small_values_count_beside_large_ones(self):
        for small, large in ((1, 1e12), (1e-3, 1e12), (1, 10**30)):
            values = [large, small, 2 * small, large]
            self.assertEqual(solve_knapsack([5, 1, 1, 5], values, 11).saved, [0, 2, 3])
        # An item that cannot fit takes no precision from the others.
        self.assertEqual(solve_knapsack([9, 1, 1], [1e30, 0.25, 0.5], 1).saved, [2])

    @parametrize("family", ["weak", "strong", "equal"])
    def test_fractional_values(self, family):
        for index in range(10):
            weights, values, capacity = generate(family, 12, 1000, index)
            problem = weights, [value * 0.37e-3 for value in values], capacity
            optimum = brute_force(*problem)
            self.assertEqual(self.solve(*problem)[1], optimum, atol=0, rtol=1e-14)
            bound = solve_knapsack(*problem, work_limit=0).upper_bound
            self.assertTrue(optimum * (1 - 1e-14) <= bound < 2 * optimum)

    @unittest.skipIf(not TEST_NUMPY, "requires numpy")
    def test_numpy_scalars_do_not_overflow(self):
        import numpy as np

        weights = np.array([2**62 + 1, 2**62, 2**62])
        values = [np.float32(1.5), np.float64(1), np.int8(1)]
        self.assertEqual(solve_knapsack(weights, values, 2**63).saved, [1, 2])

    def test_invalid_inputs_name_the_argument(self):
        messages = []
        for args, work_limit in (
            (([1, 1, math.nan], [1, 1, 1], 1), 0),
            (([1, -2], [1, 1], 1), 0),
            (([1, 1], [1, math.inf], 1), 0),
            (([1], [1], -0.5), 0),
            (([], [], math.inf), 0),
            (([1], [1, 2], 1), 0),
            (([1], [1], 1), -1),
        ):
            with self.assertRaises(ValueError) as caught:
                dp_knapsack_sliding_hirschberg(*args, work_limit=work_limit)
            messages.append(str(caught.exception))
        self.assertExpectedInline(
            "\n".join(messages),
            """\
memory[2] must be finite and non-negative, but got nan
memory[1] must be finite and non-negative, but got -2
runtime[1] must be finite, but got inf
max_memory must be finite and non-negative, but got -0.5
max_memory must be finite and non-negative, but got inf
memory and runtime must have the same length, but got 1 and 2
work_limit must be non-negative, but got -1""",
        )

    @parametrize("path", ["table", "dense_split", "thinned_split"])
    def test_ambient_torch_state_changes_nothing(self, path):
        name, overrides = PATHS[path]
        problem = generate("weak", 40, 1000)
        with mock.patch.multiple(knapsack, **overrides):
            expected = solve_knapsack(*problem)
            for context in (
                FakeTensorMode(),
                torch.device("meta"),
                set_default_dtype(torch.bfloat16),
                torch.inference_mode(),
            ):
                with context, spy(name) as function:
                    actual = solve_knapsack(*problem)
                function.assert_called()
                self.assertTupleEqual(actual, expected)

    @unittest.skipUnless(
        os.environ.get("KNAPSACK_INSTANCES"),
        "set KNAPSACK_INSTANCES to a folder of public instances in JSON",
    )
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
