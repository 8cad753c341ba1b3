# Owner(s): ["module: functorch"]

from unittest import mock

from test_estimate import GIB, InAFolder, save_llama

import torch
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
    TestCase,
)
from torch_knapsack.estimate import estimate
from torch_knapsack.estimate.anatomy import Anatomy, Weights
from torch_knapsack.estimate.arguments import read_setup
from torch_knapsack.estimate.cards import find_card
from torch_knapsack.estimate.dry.run import Seconds
from torch_knapsack.estimate.speed import step_time


class Scaling(torch.nn.Sequential):
    def forward(self, x):
        return super().forward(x.expand(16, 4096))


class TestSpeed(TestCase):
    def time(self, card, batch_seconds, **counts):
        """Of 16 GB of weights, in 32 layers."""
        counts = dict.fromkeys(("batch_size", "accumulate", "cards"), 1) | counts
        unset = dict.fromkeys(("seq_len", "images", "frames", "lora"))
        setup = read_setup(
            None, None, None, "adamw", (), False, None, None, **counts, **unset
        )
        anatomy = Anatomy(
            *[Weights(16 * 10**9)] * 2, *[None] * 3, 5 * 10**8, (0, 0), *[None] * 4
        )
        seconds = Seconds(batch_seconds / 3, 2 * batch_seconds / 3, 0.01, 0.1)
        return step_time(seconds, setup, anatomy, find_card(card))

    def test_batches_add_up_and_the_update_counts_once(self):
        self.assertEqual(self.time("4090", 1, accumulate=4), (4.13, 0.1, 0))
        self.assertGreater(self.time("H100", 1, accumulate=4).total, 1.05 * 4.13)

    def test_nvlink_hides_what_pcie_does_not(self):
        self.assertLess(self.time("H100", 1, cards=8).communication, 0.01)
        # The weights cross three times, at about 15 GB/s.
        self.assertEqual(self.time("4090", 1, cards=8).total, 3.45, atol=0.1, rtol=0)
        self.assertLess(self.time("4090", 10, cards=8).communication, 0.1)


@instantiate_parametrized_tests
class TestAdvice(InAFolder):
    def assertFollows(self, asked, change):
        answer = estimate(**asked | change.options)
        self.assertTrue(answer.fits)
        self.assertEqual(answer.seconds, change.seconds, atol=0, rtol=0.02)

    @slowTest
    @parametrize(
        "width,batch_size,same,other",
        [
            # Where activations fill the card, LoRA is not enough. Where state does, no
            # smaller batch is.
            subtest(
                (1024, 48, {"batch_size", "host", "cards"}, set()), name="activations"
            ),
            subtest((2048, 1, {"host"}, {"cards", "optimizer", "lora"}), name="state"),
        ],
    )
    def test_each_change_fits_at_its_speed(self, width, batch_size, same, other):
        save_llama("llama", width, layers=24)
        asked = {"model": "llama", "card": "8GiB", "batch_size": batch_size}
        changes = estimate(**asked).changes
        kinds = [next(iter(change.options)) for change in changes]
        self.assertEqual(
            (set(kinds[: len(same)]), set(kinds[len(same) :])), (same, other)
        )
        self.assertEqual([x.keeps_result for x in changes], [x in same for x in kinds])
        for change in changes:
            self.assertFollows(asked, change)

    @slowTest
    def test_two_changes_are_named_if_neither_is_enough(self):
        save_llama("llama", 2048, layers=24)
        asked = {"model": "llama", "card": "8GiB", "batch_size": 32}
        changes = estimate(**asked).changes
        (pair,) = (
            x for x in changes if x.options.keys() >= {"optimizer", "batch_size"}
        )
        self.assertEqual(pair.options["batch_size"] * pair.options["accumulate"], 32)
        self.assertFollows(asked, pair)

    @slowTest
    def test_a_host_that_is_hopeless_alone_is_tried_with_lora(self):
        save_llama("llama", 2048, layers=8)  # Its weights take 0.7 GiB.
        with mock.patch("torch_knapsack.estimate.changes._MOST_HOST_BYTES", 2 * GIB):
            changes = estimate("llama", "L4", seq_len=64, limit="300MiB").changes
        self.assertEqual(
            [[*x.options] for x in changes if "host" in x.options], [["lora", "host"]]
        )

    @slowTest
    def test_a_smaller_batch_is_named_if_it_spares_much_recomputing(self):
        save_llama("llama", layers=8)
        asked = {"model": "llama", "card": "H100", "batch_size": 32, "limit": 4 * GIB}
        answer = estimate(**asked)
        (change,) = answer.faster
        self.assertTrue(change.keeps_result and change.options["batch_size"] < 32)
        self.assertLess(change.seconds, answer.seconds / 1.15)
        self.assertFollows(asked, change)
        self.assertEqual(estimate(**asked | change.options).faster, [])

    def test_float32_is_told_of_autocast(self):
        answer = estimate("mine:make_step", "L4", batch_size=2**14)
        self.assertRegex(
            str(answer), r"faster with .*\n  --autocast bfloat16 .* another\n"
        )

    @slowTest
    def test_a_small_batch_is_told_to_grow(self):
        asked = {"model": "llama", "card": "H100", "seq_len": 64}
        for accumulate, options in {
            1: {"batch_size": 8},
            16: {"batch_size": 8, "accumulate": 2},
        }.items():
            (change,) = estimate(**asked, accumulate=accumulate).faster
            self.assertEqual(
                (change.options, change.keeps_result), (options, accumulate > 1)
            )
        self.assertFollows(asked, change)

    @slowTest
    def test_a_step_that_is_mostly_its_update_is_told_to_accumulate(self):
        def step():
            """Its input has no batch to enlarge."""
            model = torch.nn.Linear(4096, 4096, dtype=torch.bfloat16)
            return Scaling(model), torch.ones((), dtype=torch.bfloat16), torch.sum

        (change,) = estimate(step, "H100").faster
        self.assertEqual(
            (change.options, change.keeps_result), ({"accumulate": 8}, False)
        )
        self.assertFollows({"model": step, "card": "H100"}, change)


if __name__ == "__main__":
    run_tests()
