# Owner(s): ["module: functorch"]
import os
import re
from unittest import mock

from ac_common_limit import Layer, MemoryLimitTestCase, Model, tokens, train

import torch
from torch._dynamo.memory_limit.compile.layers import layer_cuts
from torch._functorch import config
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
)
from torch.utils.memory_limit import MemoryLimit


MiB = 2**20
# A layer's input is then 256 KiB.
LENGTH = 2048


def compiled(per_layer, backend="aot_eager", depth=8):
    model = Model(depth=depth)
    if not per_layer:
        return torch.compile(model, backend=backend)
    for layer in model.layers:
        layer.compile(backend=backend)
    return model


def row(limit, name):
    number, unit = re.search(rf"{name} +([\d.]+) (\w+)", str(limit)).groups()
    return float(number) * {"B": 1, "KiB": 2**10, "MiB": MiB}[unit]


@instantiate_parametrized_tests
class TestOffload(MemoryLimitTestCase):
    def refusal(self, model, limit):
        with self.assertRaises(torch.OutOfMemoryError) as caught:
            train(model, [LENGTH] * 3, limit)
        return str(caught.exception)

    @config.patch(activation_memory_tiling=False)
    @parametrize("per_layer", [subtest(False, decorators=[slowTest]), True])
    @parametrize("backend", ["aot_eager", subtest("inductor", decorators=[slowTest])])
    def test_the_host_that_a_refusal_names_makes_it_fit(self, per_layer, backend):
        def model():
            return compiled(per_layer, backend, depth=12 if per_layer else 30)

        message = self.refusal(model(), MemoryLimit("1MiB"))
        self.assertNotIn("host", message)
        nbytes = int(0.95 * int(re.search(r"\((\d+) bytes", message)[1]))
        message = self.refusal(model(), MemoryLimit(nbytes))
        host = re.search('It would fit with host="(.*?)"', message)[1]
        run = train(model(), [LENGTH] * 5, limit := MemoryLimit(nbytes, host=host))
        self.assertLessEqual(max(run.peaks), nbytes)
        self.assertTrue(limit.settled)
        self.assertGreater(row(limit, "taken"), 0)
        self.assertLessEqual(row(limit, "taken"), row(limit, "host limit"))

    @config.patch(activation_memory_tiling=False)
    @parametrize("per_layer", [False, True])
    @parametrize("batches", [1, 2])
    def test_gradients_are_the_same_to_the_bit(self, per_layer, batches):
        def gradients(limit):
            model, found = compiled(per_layer, depth=10), []

            def update():
                found.append([x.grad for x in model.parameters()])
                found[-1] = [x.numpy().tobytes() for x in found[-1]]
                model.zero_grad()

            return found, train(model, [LENGTH] * 5, limit, batches, update).peaks

        expected, _ = gradients(None)
        found, peaks = gradients(limit := MemoryLimit(6 * MiB, host="64MiB"))
        self.assertTrue(found == expected)
        self.assertLessEqual(max(peaks), 6 * MiB)
        self.assertGreaterEqual(row(limit, "offloaded at once"), MiB / 2)

    @config.patch(activation_memory_tiling=False)
    def test_a_lean_plan_that_fits_is_left_for_one_that_recomputes_less(self):
        # The lean plan fits unaided. Half of its recomputation goes for one input sent.
        limit = MemoryLimit(6 * MiB, host="64MiB")
        self.assertLessEqual(
            max(train(compiled(False), [LENGTH] * 4, limit).peaks), 6 * MiB
        )
        recomputed = re.search(r"Model.forward \[.* (\d+)% ", str(limit))[1]
        self.assertLess(int(recomputed), 60)

    @slowTest
    @config.patch(activation_memory_tiling=False)
    def test_the_lowest_total_with_a_host_is_met(self):
        message = self.refusal(compiled(False), MemoryLimit("1MiB", host="64MiB"))
        nbytes = int(re.search(r"\((\d+) bytes", message)[1]) + 2**15
        run = train(compiled(False), [LENGTH] * 4, MemoryLimit(nbytes, host="64MiB"))
        self.assertLessEqual(max(run.peaks), nbytes)

    def test_with_room_on_the_device_the_host_is_given_back(self):
        train(
            compiled(True, depth=3), [256] * 4, limit := MemoryLimit("1GiB", host="1%")
        )
        self.assertEqual((row(limit, "taken"), row(limit, "offloaded at once")), (0, 0))

    @config.patch(activation_memory_tiling=False)
    def test_a_graph_that_is_retained_runs_backward_twice(self):
        model = compiled(True, depth=4)
        limit = MemoryLimit(8 * MiB, host="64MiB", strict=False)
        for _ in range(3):
            with limit:
                loss = model(tokens(LENGTH))
                leaves = list(model.parameters())
                first = torch.autograd.grad(loss, leaves, retain_graph=True)
                second = torch.autograd.grad(loss, leaves)
            self.assertEqual(first, second, atol=0, rtol=0)

    def test_a_model_is_cut_around_its_layers_and_a_layer_is_not_cut(self):
        def cuts(module, x):
            found = []
            backend = lambda gm, _: found.append(layer_cuts(gm)) or gm  # noqa: E731
            torch.compile(module, backend=backend)(x)
            return list(found[0].values())

        self.assertEqual(cuts(Model(depth=3), tokens(8)), [8 * 32 * 4] * 4)
        self.assertEqual(cuts(Layer(32), torch.randn(8, 32)), [])

    def test_more_than_the_machine_has_is_refused_at_once(self):
        with self.assertRaisesRegex(ValueError, "more than this machine has"):
            MemoryLimit("1GiB", host="900TiB")
        with self.assertRaisesRegex(ValueError, 'host: 128 has no unit.*"128GiB"'):
            MemoryLimit("1GiB", host=128)
        with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE=str(2**20)):
            with self.assertRaisesRegex(
                ValueError, "1.0 GiB for each of 1048576 ranks"
            ):
                MemoryLimit("1GiB", host="1GiB")


if __name__ == "__main__":
    run_tests()
