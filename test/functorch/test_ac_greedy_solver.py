# Owner(s): ["module: functorch"]
from torch._functorch._activation_checkpointing.knapsack import greedy_knapsack
from torch.testing._internal.common_utils import run_tests, TestCase


class TestGreedySolver(TestCase):
    def test_greedy_saves_an_empty_tensor(self):
        answer = greedy_knapsack([0.5, 0.0, 0.4], [1.0, 2.0, 3.0], 0.4)
        self.assertEqual(answer, (5.0, [1, 2], [0]))


if __name__ == "__main__":
    run_tests()
