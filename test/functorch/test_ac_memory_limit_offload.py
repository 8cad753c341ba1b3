# Owner(s): ["module: functorch"]
import os
import random
import re
from unittest import mock

from ac_common_limit import Layer, MemoryLimitTestCase, Model, tokens, train

import torch
from torch._dynamo.memory_limit.host_pool import host_bytes_for, HostPool
from torch._dynamo.memory_limit.layers import layer_cuts
from torch._dynamo.memory_limit.link import Link
from torch._functorch import config
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
    TestCase,
)
from torch.utils.memory_limit import MemoryLimit


MiB = 2**20
CPU = torch.device("cpu")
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


class TestHostPool(TestCase):
    def test_no_byte_is_lost_and_none_is_taken_twice(self):
        rng, pool = random.Random(0), HostPool(1_000_000, is_pinned=False)
        self.assertGreater(pool.capacity_bytes, 0.98 * 1_000_000)
        taken = {}
        for value in range(1, 250):
            nbytes = rng.randint(1, 200_000)
            free_bytes = pool.capacity_bytes - sum(n for _, n in taken.values())
            extents = pool.take(nbytes)
            self.assertEqual(extents is not None, nbytes <= free_bytes)
            if extents:
                taken[value] = extents, nbytes
                for part in pool.parts(extents):
                    part.fill_(value)
            else:
                extents, nbytes = taken.pop(old := rng.choice(list(taken)))
                expected = torch.full((nbytes,), old, dtype=torch.uint8)
                self.assertTrue(torch.cat(pool.parts(extents)).equal(expected))
                pool.give_back(extents)
        self.assertLessEqual(pool.held_bytes, 1_000_000)

    def test_it_shrinks_to_what_is_needed_and_in_use(self):
        pool = HostPool(64 * MiB, is_pinned=False)
        _, second = pool.take(2 * MiB), pool.take(9 * MiB)
        pool.shrink(0)
        self.assertEqual(pool.held_bytes, 11 * MiB)
        pool.give_back(second)
        pool.shrink(3 * MiB)
        self.assertEqual(pool.held_bytes, 3 * MiB)

    def test_the_limit_for_so_many_bytes_holds_them(self):
        for nbytes in (1, 5000, MiB + 1, 3 * 2**30 - 1, 147 * 2**30):
            pool = HostPool(host_bytes_for(nbytes), is_pinned=False)
            self.assertGreaterEqual(pool.capacity_bytes, nbytes)


class TestLink(TestCase):
    def sent(self, link, *tensors):
        held = [link.hold(tensor) for tensor in tensors]
        for each in held:
            each.slot.send()
            each.slot.release()
        return held

    def test_views_come_back_as_they_were_and_share_one_copy(self):
        link, base = Link(CPU, MiB), torch.randn(64, 64)
        views = [base.t(), base[3:, ::2], base[1].expand(4, 64), base.view(torch.int32)]
        expected = [(x.clone(), x.stride(), x.storage_offset()) for x in views]
        freed = torch.multiprocessing.reductions.StorageWeakRef(base.untyped_storage())
        held = self.sent(link, *views)
        del base, views
        self.assertTrue(freed.expired())
        back = [each() for each in held]
        found = [(x, x.stride(), x.storage_offset()) for x in back]
        self.assertEqual(found, expected, atol=0, rtol=0)
        self.assertEqual(len({x.untyped_storage().data_ptr() for x in back}), 1)

    def test_a_storage_that_something_else_kept_is_not_copied_back(self):
        tensor = torch.randn(64)
        (held,) = self.sent(Link(CPU, MiB), tensor)
        self.assertEqual(held().data_ptr(), tensor.data_ptr())

    def test_what_the_host_has_no_room_for_stays(self):
        (held,) = self.sent(link := Link(CPU, MiB), torch.ones(MiB))
        self.assertEqual((held().sum(), link.pool.held_bytes), (MiB, 0))

    def test_a_write_raises_as_autograd_does_and_a_later_call_gets_the_new_values(self):
        link, tensor = Link(CPU, MiB), torch.zeros(64)
        (old,) = self.sent(link, tensor)
        (new,) = self.sent(link, tensor.add_(1))
        del tensor
        self.assertRaisesRegex(RuntimeError, "modified by an inplace operation", old)
        self.assertEqual(new(), torch.ones(64))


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
            model, found = compiled(per_layer, depth=10 if per_layer else 8), []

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
    def test_the_lowest_total_with_a_host_is_met(self):
        message = self.refusal(compiled(False), MemoryLimit("1MiB", host="64MiB"))
        nbytes = int(re.search(r"\((\d+) bytes", message)[1]) + 2**15
        run = train(compiled(False), [LENGTH] * 4, MemoryLimit(nbytes, host="64MiB"))
        self.assertLessEqual(max(run.peaks), nbytes)

    def test_with_room_on_the_device_the_host_is_given_back(self):
        train(compiled(True, depth=3), [256] * 4, limit := MemoryLimit("1GiB", host="1%"))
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

    def test_a_model_is_cut_before_its_layers_and_a_layer_is_not_cut(self):
        def cuts(module, x):
            found = []
            backend = lambda gm, _: found.append(layer_cuts(gm)) or gm  # noqa: E731
            torch.compile(module, backend=backend)(x)
            return list(found[0].values())

        self.assertEqual(cuts(Model(depth=3), tokens(8)), [8 * 32 * 4] * 3)
        self.assertEqual(cuts(Layer(32), torch.randn(8, 32)), [])

    def test_more_than_the_machine_has_is_refused_at_once(self):
        with self.assertRaisesRegex(ValueError, "more than this machine has"):
            MemoryLimit("1GiB", host="900TiB")
        with self.assertRaisesRegex(ValueError, 'host: 128 has no unit.*"128GiB"'):
            MemoryLimit("1GiB", host=128)
        with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE=str(2**20)):
            with self.assertRaisesRegex(ValueError, "1.0 GiB for each of 1048576 ranks"):
                MemoryLimit("1GiB", host="1GiB")


if __name__ == "__main__":
    run_tests()
