# Owner(s): ["module: functorch"]
from ac_common_limit import MemoryLimitTestCase, Model, tokens, train
from activation_benchmark.measure import peak_bytes

import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
)
from torch.utils.memory_limit import MemoryLimit


MiB = 2**20


def evaluate(model, length):
    """The loss, and what it adds to the live bytes."""
    losses, ids = [], tokens(length)
    model(ids)
    nbytes = peak_bytes(lambda: losses.append(model(ids)), ids.device)
    return losses[0], nbytes


@instantiate_parametrized_tests
class TestInference(MemoryLimitTestCase):
    @parametrize("backend", ["aot_eager", subtest("inductor", decorators=[slowTest])])
    @parametrize("mode", ["no_grad", "inference_mode"])
    def test_a_loss_runs_in_tiles_inside_the_block_alone(self, backend, mode):
        model = Model(depth=1)
        compiled = torch.compile(model, backend=backend)
        with getattr(torch, mode)():
            expected, whole_bytes = evaluate(compiled, 2**14)
            with MemoryLimit(whole_bytes):
                loss, nbytes = evaluate(compiled, 2**14)
            self.assertEqual(evaluate(compiled, 2**14)[1], whole_bytes)
        self.assertEqual(loss, expected)
        self.assertLess(nbytes, 0.6 * whole_bytes)

    def test_growing_sizes_are_planned_again(self):
        model, counter = Model(depth=1), CompileCounterWithBackend("aot_eager")
        compiled = torch.compile(model, backend=counter, dynamic=True)
        limit = MemoryLimit(16 * MiB)
        for length in (64, 100, 2**14, 12345, 64):
            with torch.no_grad(), limit:
                loss, nbytes = evaluate(compiled, length)
            self.assertLess(nbytes, 10 * MiB)
            self.assertEqual(loss, model(tokens(length)))
        self.assertLessEqual(counter.frame_count, 3)
        self.assertGreater(evaluate(torch.no_grad()(model), 2**14)[1], 16 * MiB)

    def test_attention_that_was_compiled_on_a_short_batch_is_planned_again(self):
        qkv, limit = torch.nn.Linear(16, 48), MemoryLimit(8 * MiB)

        @torch.compile(backend="aot_eager", dynamic=True)
        def loss(x):
            q, k, v = qkv(x).chunk(3, -1)
            return ((q @ k.mT).softmax(-1) @ v).square().mean()

        for length in (12, 100, 400, 1024):
            x = torch.randn(2, length, 16)
            with torch.no_grad(), limit:
                loss(x)
                self.assertLess(peak_bytes(lambda: loss(x)), 2 * MiB)

    def test_an_evaluation_that_cannot_fit_is_refused_the_first_time(self):
        model, limit = Model(depth=1), MemoryLimit(4 * MiB)
        train(torch.compile(model, backend="aot_eager"), [64] * 3, limit)
        logits_of = torch.compile(
            lambda ids: model.head(model.table(ids)), backend="aot_eager", dynamic=True
        )
        with torch.no_grad():
            for length in (1024, 4096):
                with limit:
                    logits_of(tokens(length))
            with self.assertRaisesRegex(torch.OutOfMemoryError, "cannot be met"), limit:
                logits_of(tokens(8000))

    def test_evaluation_leaves_the_plans_settled(self):
        model, limit = (
            torch.compile(Model(depth=1), backend="aot_eager"),
            MemoryLimit(5 * MiB),
        )
        train(model, [2048] * 3, limit)
        before = limit.peak_bytes
        with torch.no_grad(), limit:
            model(tokens(2048))
        self.assertTrue(limit.settled)
        self.assertEqual(train(model, [2048], limit).compiles, [0])
        self.assertEqual(limit.peak_bytes, before)

    def test_dropout_draws_what_eager_does(self):
        net = torch.nn.Sequential(
            torch.nn.Linear(8, 512), torch.nn.Dropout(), torch.nn.Linear(512, 1)
        )
        x = torch.randn(2048, 8)
        with torch.no_grad():
            torch.manual_seed(0)
            expected = net(x)
            torch.manual_seed(0)
            with MemoryLimit(16 * MiB):
                actual = torch.compile(net, backend="aot_eager")(x)
        self.assertEqual(actual, expected)


if __name__ == "__main__":
    run_tests()
