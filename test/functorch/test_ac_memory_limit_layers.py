# Owner(s): ["module: functorch"]
"""A limit plans each call of a layer, whether that is compiled or runs eagerly."""

import contextlib
import functools
import re
import types

from ac_common_limit import Layer, MemoryLimitTestCase, Model, OpLog, tokens, train

import torch
from torch import nn
from torch._dynamo import compile_scope
from torch._dynamo.memory_limit.compile.eager import EagerLayer
from torch._dynamo.memory_limit.plan.foresight import Foresight
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)
from torch.utils.memory_limit import MemoryLimit


MiB = 2**20


def run_eagerly(layer, *args, **kwargs):
    forward = types.MethodType(type(layer).forward, layer)
    if compile_scope.active is None:
        return forward(*args, **kwargs)
    own = EagerLayer(layer, forward, "layer", "the test says so")
    return compile_scope.active.run_eagerly(own, args, kwargs)


def eager_model(layer=Layer, depth=8):
    model = Model(depth=0)
    model.layers.extend(layer(32) for _ in range(depth))
    for own in model.layers:
        own.forward = functools.partial(run_eagerly, own)
    return model


def calls_in(limit):
    """Those of each row of the table."""
    return list(map(int, re.findall(r"(?:\]|last calls) +(\d+)", str(limit))))


class Stateful(Layer):
    """Its forward draws, updates a buffer that it reads, and adds to its argument."""

    def __init__(self, width):
        super().__init__(width)
        self.batch_norm, self.count = nn.BatchNorm1d(width), nn.Buffer(torch.ones(()))

    def forward(self, x, cache):
        cache.values.append(x.mean(0))
        self.count += 1
        x = x * torch.stack(cache.values).sum(0).cos() * self.count.sin()
        return super().forward(nn.functional.dropout(self.batch_norm(x)))


@instantiate_parametrized_tests
class TestLayers(MemoryLimitTestCase):
    def test_the_last_calls_of_a_compiled_layer_use_up_the_limit(self):
        def model(compiles):
            made = Model(depth=8)
            for layer in made.layers if compiles else ():
                layer.compile(backend="aot_eager")
            return made

        expected = train(model(False), [1024] * 5)
        run = train(model(True), [1024] * 5, limit := MemoryLimit(6 * MiB))
        self.assertEqual(run.losses, expected.losses)
        self.assertLessEqual(max(run.peaks), 6 * MiB)
        self.assertGreater(run.peaks[-1], 0.9 * 6 * MiB)
        first, last = calls_in(limit)
        self.assertEqual(first + last, 8)
        self.assertTrue(limit.settled)

    def test_as_few_eager_calls_run_again_as_the_limit_needs(self):
        expected = train(eager_model(), [1024] * 5)
        run = train(eager_model(), [1024] * 5, limit := MemoryLimit(8 * MiB))
        self.assertGreater(max(expected.peaks), 8 * MiB)
        self.assertEqual(run.losses, expected.losses, atol=0, rtol=0)
        self.assertLessEqual(max(run.peaks), 8 * MiB)
        # A call saves 1.1 MiB.
        self.assertGreater(run.peaks[-1], 6.8 * MiB)
        self.assertEqual(limit.recomputed_share, calls_in(limit)[0] / 8)
        self.assertIn("Layer.forward runs eagerly: the test says so", str(limit))

    def test_with_room_no_eager_call_runs_again(self):
        def matmuls(limit):
            with OpLog() as log:
                train(eager_model(), [64] * 4, limit)
            return sum("mm" in str(op) for op, _ in log.ops)

        self.assertEqual(matmuls(MemoryLimit("1GiB")), matmuls(None))

    def test_a_longer_batch_keeps_the_limit(self):
        lengths = [256] * 4 + [1024] * 4
        run = train(eager_model(), lengths, MemoryLimit(6 * MiB))
        self.assertLessEqual(max(run.peaks), 6 * MiB)

    @parametrize("autocast", [False, True])
    def test_running_an_eager_call_again_leaves_no_trace(self, autocast):
        def results(limit):
            torch.manual_seed(0)
            model = eager_model(Stateful, depth=6)
            for _ in range(4):
                with limit:
                    x, cache = torch.randn(1024, 32), types.SimpleNamespace(values=[])
                    with torch.autocast("cpu", enabled=autocast):
                        for layer in model.layers:
                            x = layer(x, cache=cache)
                    x.square().mean().backward(retain_graph=True)
                    x.mean().backward()
            gradients = [x.grad for x in model.layers.parameters()]
            return gradients, list(model.buffers()), len(cache.values), torch.rand(())

        found = results(limit := MemoryLimit(4 * MiB, strict=False))
        self.assertGreater(limit.recomputed_share, 0)
        self.assertEqual(found, results(contextlib.nullcontext()), atol=0, rtol=0)

    def test_a_write_to_an_eager_layers_weight_is_named(self):
        model = eager_model()
        with self.assertRaisesRegex(RuntimeError, r"Layer.up.weight .* was modified"):
            with MemoryLimit(4 * MiB):
                loss = model(tokens(1024))
                model.layers[0].up.weight.data.add_(1)
                loss.backward()

    @parametrize("folder", ["project", "site-packages"])
    def test_only_a_break_in_the_users_code_is_to_be_removed(self, folder):
        source = (
            "def forward(x):\n x = head(x)\n graph_break()\n return x.square().mean()"
        )
        names = {"head": nn.Linear(8, 512), "graph_break": torch._dynamo.graph_break}
        exec(compile(source, f"/{folder}/model.py", "exec"), names)
        with self.assertRaises(torch.OutOfMemoryError) as refusal, MemoryLimit(MiB):
            loss_of = torch.compile(names["forward"], backend="aot_eager")
            loss_of(torch.randn(1024, 8)).backward()
        message = str(refusal.exception)
        self.assertIn("A graph break makes", message)
        self.assertEqual("Remove the break" in message, folder == "project")

    @torch._dynamo.config.patch(recompile_limit=3)
    def test_graphs_without_gradients_leave_a_frame_its_training_graphs(self):
        layer = Layer(32)
        run = torch.compile(lambda x, key: layer(x) * len(key), backend="aot_eager")
        x = torch.randn(8, 32)
        with MemoryLimit("1GiB") as limit:
            with torch.no_grad():
                for count in range(1, 6):
                    self.assertEqual(run(x, "k" * count), layer(x) * count)
            run(x, "k").sum().backward()
        self.assertEqual(calls_in(limit), [1])


@instantiate_parametrized_tests
class TestForesight(TestCase):
    @parametrize(
        "dims, sizes, expected",
        [
            (((2, 2), (300, 2048)), (2, 300), (2, 2048)),
            # Labels are shifted, and rows flattened.
            (((4, 8), (300, 2048)), (299, 1196), (2048, 16384)),
            # A prefix is put in front.
            (((2, 2), (300, 2048)), (310,), (2058,)),
            # Patches of an image.
            (((2, 2), (3, 3), (512, 1024), (768, 1024)), (2, 1536), (2, 4096)),
            ((), (5, 7), (5, 7)),
        ],
        name_fn=lambda dims, sizes, expected: "_".join(map(str, sizes)),
    )
    def test_sizes_follow_the_batchs(self, dims, sizes, expected):
        self.assertEqual(Foresight(1, dims).largest(sizes), expected)


if __name__ == "__main__":
    run_tests()
