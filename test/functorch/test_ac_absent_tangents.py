# Owner(s): ["module: functorch"]
import re

from ac_common import budget_config, BudgetTestCase
from ac_common_tiles import (
    batch,
    cross_entropy,
    LanguageModel,
    train,
    VOCABULARY,
    WIDTH,
)

import torch
from torch import nn
from torch._dynamo import compiled_autograd
from torch._dynamo.exc import BackendCompilerFailed
from torch._functorch._activation_checkpointing import report
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
)
from torch.utils.flop_counter import FlopCounterMode


def with_logits(logits, labels):
    return cross_entropy(logits, labels), logits


def first_only(results):
    results[0].backward()


class AddsOne(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return first + (second + 1).sqrt()


class TwoHeads(LanguageModel):
    def __init__(self):
        super().__init__()
        self.other = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, ids, labels):
        hidden = self.body(self.table(ids))
        return cross_entropy(self.head(hidden), labels), self.other(hidden).softmax(-1)


@instantiate_parametrized_tests
class TestAbsentTangents(BudgetTestCase):
    @parametrize("budget", [0.0, 0.9])
    def test_returned_logits_cost_what_detached_ones_do(self, budget):
        returned = LanguageModel(with_logits)
        detached = LanguageModel(lambda z, y: (cross_entropy(z, y), z.detach()))
        detached.load_state_dict(returned.state_dict())
        inputs = batch(4, 128)
        actual, expected = (
            train(m, inputs, budget, backward=first_only) for m in (returned, detached)
        )
        self.assertEqual(actual.gradients, expected.gradients)
        self.assertLess(actual.peak_bytes, 1.05 * expected.peak_bytes)

    def test_branch_that_gets_no_gradient_does_no_work(self):
        counter = FlopCounterMode(display=False)

        def counted(results):
            with counter:
                results[0].backward()

        model, inputs = TwoHeads(), batch(4, 128)
        expected, flops = (
            train(model, inputs, backward=counted),
            counter.get_total_flops(),
        )
        limit = {"activation_memory_peak_limit": "1GiB"}
        actual = train(model, inputs, 1.0, backward=counted, **limit)
        self.assertEqual(actual.gradients, expected.gradients)
        self.assertEqual(counter.get_total_flops(), flops)

    @parametrize(
        "backend,dynamic",
        [
            ("aot_eager", False),
            ("aot_eager", True),
            subtest(("inductor", False), decorators=[slowTest]),
        ],
    )
    def test_any_outputs_may_get_gradients_in_any_step(self, backend, dynamic):
        model, inputs = LanguageModel(with_logits), batch(4, 128)
        compiled = torch.compile(model, backend=backend, dynamic=dynamic)
        with budget_config(0.1, "peak_aware"):
            for used in ([0], [0, 1], [1], [0]):
                actual, expected = (
                    torch.autograd.grad(
                        sum(results[i].square().mean() for i in used),
                        list(model.parameters()),
                    )
                    for results in (compiled(*inputs), model(*inputs))
                )
                self.assertEqual(actual, expected)

    def test_backward_that_is_not_linear_gets_zeros(self):
        model = LanguageModel(lambda z, y: [x.sum() for x in AddsOne.apply(z)])
        inputs = batch(2, 8)
        actual, expected = (
            train(model, inputs, b, backward=lambda r: r[0].backward())
            for b in (0.0, None)
        )
        self.assertEqual(actual.gradients, expected.gradients, atol=1e-3, rtol=1e-4)

    @slowTest
    def test_compiled_autograd_gets_zeros(self):
        def backward(results):
            with compiled_autograd._enable(torch.compile(backend="aot_eager")):
                results[0].backward()

        model, inputs = LanguageModel(with_logits), batch(4, 128)
        actual = train(model, inputs, 0.1, backward=backward)
        self.assertTrue(actual.tile_counts)
        self.assertEqual(
            actual.gradients, train(model, inputs, backward=first_only).gradients
        )

    def test_limit_that_needs_the_logits_freed_says_so_and_holds(self):
        model = LanguageModel(lambda z, y: list(with_logits(z, y)))
        model.body = nn.Sequential(nn.Linear(WIDTH, 2048), nn.Linear(2048, WIDTH))

        def loss_alone(results):
            del results[1]
            results[0].backward()

        def step(limit):
            options = {"activation_memory_peak_limit": limit}
            return train(model, batch(4, 128), 1.0, backward=loss_alone, **options)

        with self.assertRaises(BackendCompilerFailed) as raised:
            step(1)
        lowest = int(re.search(r"graph is (\d+) bytes", str(raised.exception))[1])
        with self.assertLogs(report.log) as logs:
            self.assertLessEqual(step(lowest).peak_bytes, 1.03 * lowest)
        self.assertIn("Keep only the loss", logs.output[0])


if __name__ == "__main__":
    run_tests()
