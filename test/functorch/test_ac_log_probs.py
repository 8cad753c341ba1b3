# Owner(s): ["module: functorch"]
from ac_common import BudgetTestCase
from ac_common_tiles import train

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
)


BATCH, LENGTH, VOCABULARY = 4, 128, 2048


def picked(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]


def by_arange(logits, labels):
    rows = logits.flatten(0, 1).log_softmax(-1)
    # Every other label counts from the end.
    labels = labels.flatten() - VOCABULARY * (torch.arange(len(rows)) % 2)
    return rows[torch.arange(len(rows)), labels]


def by_two_aranges(logits, labels):
    batch, tokens = map(torch.arange, labels.shape)
    return logits.log_softmax(-1)[batch[:, None], tokens, labels].mean(1).sigmoid()


def by_halves(logits, labels):
    chosen, rejected = picked(logits[:2], labels[:2]), picked(logits[2:], labels[2:])
    return F.logsigmoid(chosen.mean(1) - rejected.mean(1))


def by_rows(logits, labels):
    log_probs = torch.stack([picked(*row) for row in zip(logits / 0.7, labels)])
    return (log_probs - log_probs.detach()).exp() * torch.arange(BATCH)[:, None]


def by_last_tokens(logits, labels):
    return picked(logits[:, -100:], labels[:, -100:])


WAYS = by_arange, by_two_aranges, by_halves, by_rows, by_last_tokens


class Policy(nn.Linear):
    def __init__(self, way):
        super().__init__(16, VOCABULARY, bias=False)
        self.way = way

    def forward(self, hidden, labels):
        return self.way(super().forward(hidden), labels).mean()


@instantiate_parametrized_tests
class TestLogProbs(BudgetTestCase):
    def compare(self, way, backend="aot_eager", **options):
        inputs = (
            torch.randn(BATCH, LENGTH, 16),
            torch.randint(VOCABULARY, (BATCH, LENGTH)),
        )
        model = Policy(way)
        actual, expected = (
            train(model, inputs, 0.0, backend, **options),
            train(model, inputs),
        )
        self.assertEqual(actual.result, expected.result)
        self.assertEqual(actual.gradients, expected.gradients, atol=1e-6, rtol=1e-4)
        return actual.peak_bytes / (4 * BATCH * LENGTH * VOCABULARY)

    @parametrize("way", WAYS, name_fn=lambda way: way.__name__)
    @parametrize("backend", ["aot_eager", subtest("inductor", decorators=[slowTest])])
    def test_the_peak_is_a_fraction_of_the_logits(self, way, backend):
        self.assertLess(self.compare(way, backend), 0.25)

    def test_arange_with_dynamic_sizes(self):
        self.assertLess(self.compare(by_arange, dynamic=True), 0.25)

    @parametrize("rows", ["shifted", "reversed", "fewer"])
    def test_other_rows_are_no_gather(self, rows):
        def way(logits, labels):
            n = labels.numel()
            index = {
                "shifted": torch.arange(-1, n - 1),
                "reversed": torch.arange(n - 1, -1, -1),
                "fewer": torch.arange(n // 2),
            }[rows]
            return logits.flatten(0, 1).log_softmax(-1)[
                index, labels.flatten()[: len(index)]
            ]

        self.compare(way)


if __name__ == "__main__":
    run_tests()
