# Owner(s): ["module: functorch"]
import itertools
import random
from unittest import mock

from torch._functorch._activation_checkpointing._knapsack import multiple_choice
from torch._functorch._activation_checkpointing._knapsack.multiple_choice import (
    solve_multiple_choice,
)
from torch.testing._internal.common_utils import run_tests, TestCase


def problems(count):
    rng = random.Random(0)
    for _ in range(count):
        most = rng.choice([8, 2**40])
        groups = [
            [(rng.randrange(most), rng.randrange(20)) for _ in range(rng.randint(1, 4))]
            for _ in range(rng.randint(1, 5))
        ]
        yield groups, rng.randrange(most * len(groups))


def totals(options):
    return tuple(map(sum, zip(*options)))


def lowest_price(groups, capacity):
    pairs = map(totals, itertools.product(*groups))
    return min((price for weight, price in pairs if weight <= capacity), default=None)


class TestMultipleChoice(TestCase):
    def price_within(self, groups, capacity):
        if (chosen := solve_multiple_choice(groups, capacity)) is None:
            return None
        weight, price = totals(g[i] for g, i in zip(groups, chosen, strict=True))
        self.assertLessEqual(weight, capacity)
        return price

    def test_price_is_that_of_exhaustive_search(self):
        for problem in problems(300):
            self.assertEqual(self.price_within(*problem), lowest_price(*problem))

    def test_one_byte_decides(self):
        groups = [[(0, 5.0), (2**40, 0.0)], [(0, 4.0), (2**40 + 1, 0.0)]]
        self.assertEqual(solve_multiple_choice(groups, 2**41), [1, 0])
        self.assertEqual(solve_multiple_choice(groups, 2**41 + 1), [1, 1])

    def test_thinned_rows_still_give_an_answer_that_fits(self):
        with mock.patch.object(multiple_choice, "_MAX_ROW_STATES", 2):
            for problem in problems(200):
                found, best = self.price_within(*problem), lowest_price(*problem)
                self.assertEqual(found is None, best is None)


if __name__ == "__main__":
    run_tests()
