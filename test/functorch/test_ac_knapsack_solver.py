# Owner(s): ["module: functorch"]
import contextlib
import itertools
import math
import random
import unittest
from unittest import mock

from hypothesis import given, seed, settings, strategies as st

import torch
from torch._functorch._activation_checkpointing import knapsack
from torch._functorch._activation_checkpointing.knapsack import (
    dp_knapsack,
    dp_knapsack_sliding_hirschberg,
    ProvedOptimal,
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

# The kinds of row, each with the function that runs on it.
ROWS = {"dense": "_split_dense", "list": "_split_list", "bits": "solve_bits"}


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


def spy(name, module=knapsack):
    return mock.patch.object(module, name, wraps=getattr(module, name))


@contextlib.contextmanager
def force_row(row):
    """Price ``row`` at nothing wherever it applies, and yield a spy on its function."""

    def cheapest_row(problem):
        applies = row != "bits" or knapsack.is_subset_sum(problem.items)
        return 0, row if applies else "list"

    overrides = {"_cheapest_row": cheapest_row, "_CACHE_BLOCK_CELLS": 64}
    with mock.patch.multiple(knapsack, **overrides), spy(ROWS[row]) as function:
        yield function


@st.composite
def problems(draw):
    top = draw(st.sampled_from([4, 1000, 2**40, 2**80]))
    item = st.tuples(st.integers(0, top), st.integers(0, top))
    kinds = draw(st.lists(item, min_size=1, max_size=12))
    items = draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=12))
    weights, values = map(list, zip(*items))
    return weights, values, draw(st.integers(0, sum(weights)))


class KnapsackTestCase(TestCase):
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

    def assertExactOnEveryFamily(self, function):
        for family, top, index in itertools.product(FAMILIES, (20, 400), range(10)):
            weights, values, capacity = generate(family, 13, top, index)
            repeated = weights[:3] * 4, values[:3] * 4, capacity // 2
            for problem in ((weights, values, capacity), repeated):
                self.assertSolves(problem, brute_force(*problem), work_limit=None)
        self.assertGreater(function.call_count, 5)

    def assertTellsOneFromATrillion(self, function):
        for index in range(10):
            weights, noise, capacity = generate("uncorrelated", 12, 50, index)
            values = [w * 10**15 + v for w, v in zip(weights, noise)]
            problem = weights, values, capacity
            self.assertSolves(problem, brute_force(*problem))
        function.assert_called()

    def assertIgnoresTorchState(self, function):
        problem = generate("weak", 40, 1000)
        expected = solve_knapsack(*problem)
        for context in (
            FakeTensorMode(),
            torch.device("meta"),
            set_default_dtype(torch.bfloat16),
            torch.inference_mode(),
        ):
            function.reset_mock()
            with context:
                actual = solve_knapsack(*problem)
            function.assert_called()
            self.assertTupleEqual(actual, expected)


@instantiate_parametrized_tests
class TestKnapsackSolver(KnapsackTestCase):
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

    @parametrize("row", ROWS)
    def test_each_row_is_exact(self, row):
        with force_row(row) as function:
            self.assertExactOnEveryFamily(function)

    def test_lists_of_many_items_are_split_again(self):
        # One odd weight and an unreachable capacity leave every item in doubt.
        weights = [4, *range(6, 450, 3)]
        with force_row("list") as function:
            self.assertSolves((weights, weights, 2000), 1999)
        self.assertGreater(function.call_count, 1)

    @parametrize("row", ["dense", "list"])
    def test_rows_tell_one_from_a_trillion(self, row):
        with force_row(row) as function:
            self.assertTellsOneFromATrillion(function)

    def test_proves_the_largest_size_of_the_paper(self):
        weights, values, _ = generate("uncorrelated", 2000, 760_000)
        self.assertTrue(self.solve(weights, values, 380_000_000)[0].proved_optimal)

    def test_transformer_needs_little_work(self):
        # Two sequence lengths, an odd vocabulary and many ops that are priced at 1.
        matmuls = [577 * 1024] * 48 + [577 * 4096] * 12 + [577 * 50257]
        matmuls += [77 * 1024] * 48 + [77 * 4096] * 12
        weights = matmuls + [577 * 4] * 50 + [8]
        values = [weight * 2048 for weight in matmuls] + [1] * 51
        for tenths in range(1, 8):
            problem = weights, values, sum(weights) * tenths // 10
            with mock.patch.object(
                knapsack, "cut_into_tiers", lambda groups, _: [groups]
            ):
                optimum = self.solve(*problem, work_limit=None)[1]
            self.assertSolves(problem, optimum, work_limit=10**7)

    def test_equally_good_large_items_leave_room_for_small_ones(self):
        solution = solve_knapsack([4, 6, 7, 3], [5000, 3000, 8000, 1], 10)
        self.assertEqual(solution.saved, [2, 3])

    def test_tensor_memory_is_flat_in_item_count(self):
        def peak_bytes(n):
            weights, values, _ = generate("strong", n, 400_000 // n)
            items = [(w, v, 0, 1) for w, v in zip(weights, values)]
            problem = knapsack.Problem(knapsack.by_density(items), 100_000, 0)
            with torch.autograd.profiler.profile(profile_memory=True) as profile:
                knapsack._hirschberg([problem], knapsack._split_dense)
            events = sorted(profile.kineto_results.events(), key=lambda e: e.start_ns())
            return max(itertools.accumulate(event.nbytes() for event in events))

        row_bytes = 4 * 100_000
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
        with spy("_search") as search:
            solution, _ = self.solve(*problem, work_limit=3 * 10**8)
        self.assertFalse(solution.proved_optimal)
        self.assertLess(search.call_args.args[2].spent, 6 * 10**8)

    def test_a_list_stops_growing_unless_work_is_unlimited(self):
        problem = generate("equal", 14, 2**40)
        with force_row("list"), mock.patch.object(knapsack, "MAX_ROW_CELLS", 256):
            self.assertFalse(self.solve(*problem)[0].proved_optimal)
            self.assertSolves(problem, brute_force(*problem), work_limit=None)

    def test_only_a_proved_answer_has_the_type_that_says_so(self):
        problem = [6, 5, 5], [7, 5, 5], 10
        proved = dp_knapsack_sliding_hirschberg(*problem)
        self.assertIsInstance(proved, ProvedOptimal)
        self.assertTupleEqual(proved, (10.0, [1, 2], [0]))
        with self.assertLogs(knapsack.log):
            greedy = dp_knapsack_sliding_hirschberg(*problem, work_limit=0)
        self.assertIs(type(greedy), tuple)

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

    def test_ambient_torch_state_changes_nothing(self):
        with force_row("dense") as function:
            self.assertIgnoresTorchState(function)


if __name__ == "__main__":
    run_tests()
