# Owner(s): ["module: functorch"]
import random

import torch
from torch._dynamo.memory_limit.host.link import Link
from torch._dynamo.memory_limit.host.pool import host_bytes_for, HostPool
from torch.testing._internal.common_utils import run_tests, TestCase


MiB = 2**20
CPU = torch.device("cpu")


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
        link, base = Link(CPU, HostPool(MiB, False)), torch.randn(64, 64)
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
        (held,) = self.sent(Link(CPU, HostPool(MiB, False)), tensor)
        self.assertEqual(held().data_ptr(), tensor.data_ptr())

    def test_what_the_host_has_no_room_for_stays(self):
        (held,) = self.sent(link := Link(CPU, HostPool(MiB, False)), torch.ones(MiB))
        self.assertEqual((held().sum(), link.pool.held_bytes), (MiB, 0))

    def test_a_write_raises_as_autograd_does_and_a_later_call_gets_the_new_values(self):
        link, tensor = Link(CPU, HostPool(MiB, False)), torch.zeros(64)
        (old,) = self.sent(link, tensor)
        (new,) = self.sent(link, tensor.add_(1))
        del tensor
        self.assertRaisesRegex(RuntimeError, "modified by an inplace operation", old)
        self.assertEqual(new(), torch.ones(64))


if __name__ == "__main__":
    run_tests()
