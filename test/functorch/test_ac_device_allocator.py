# Owner(s): ["module: functorch"]
"""What a limit leaves to a caching allocator, and what it says of that."""

import re

from ac_common_limit import MemoryLimitTestCase, Model, tokens

import torch
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import run_tests
from torch.utils.memory_limit import MemoryLimit


MiB, GiB = 2**20, 2**30


def row(limit, name):
    found = re.search(rf"{name} +([\d.]+) (\w+)", str(limit))
    units = {"B": 1, "KiB": 2**10, "MiB": MiB, "GiB": GiB}
    return float(found[1]) * units[found[2]] if found else 0


class TestAllocator(MemoryLimitTestCase):
    def step(self, model, limit, length, before=lambda: None):
        with limit:
            before()
            model(tokens(length, self.get_primary_device())).backward()
            model.zero_grad()

    def test_room_that_only_the_first_steps_needed_is_given_back(self, device):
        model, limit = Model(depth=2).to(device), MemoryLimit(4 * GiB)
        model.compile(backend="aot_eager")

        def leave_free_blocks():
            """Each belongs to a stream that the step does not run on."""
            for _ in range(4):
                with torch.cuda.stream(torch.cuda.Stream(device)):
                    torch.empty(GiB // 4, dtype=torch.uint8, device=device)

        self.step(model, limit, 2**17)
        self.step(model, limit, 2**17, leave_free_blocks)
        self.assertGreater(row(limit, "left for the allocator"), 0.9 * GiB)
        for _ in range(2):
            self.step(model, limit, 2**17)
        self.assertTrue(limit.settled)
        self.assertLess(row(limit, "left for the allocator"), 0.4 * GiB)

    def test_a_shorter_batchs_blocks_are_given_back_for_a_longer_one(self, device):
        model, limit = Model(depth=24).to(device), MemoryLimit(3 * GiB)
        for layer in model.layers:
            layer.compile(backend="aot_eager", dynamic=True)
        while not limit.settled:
            self.step(model, limit, 2**16)
        left_bytes = row(limit, "left for the allocator")
        torch.cuda.empty_cache()
        for sixteenths in (12, 14, 16, 9, 15, 16):
            torch.cuda.reset_peak_memory_stats()
            self.step(model, limit, 2**12 * sixteenths)
            self.assertLessEqual(torch.cuda.max_memory_reserved(), 3 * GiB)
        self.assertEqual(row(limit, "left for the allocator"), left_bytes)

    def test_blocks_that_no_plan_can_spare_are_given_back_in_every_step(self, device):
        model, limit = Model(depth=1).to(device), MemoryLimit(GiB)
        model.compile(backend="aot_eager")
        streams = [torch.cuda.Stream(device) for _ in range(3)]

        def use_three_pools():
            for stream in streams:
                with torch.cuda.stream(stream):
                    torch.empty(GiB // 2, dtype=torch.uint8, device=device)

        reserved = []
        with self.assertWarnsRegex(UserWarning, "give back free blocks"):
            # It first tries two leaner plans, each with more room for the allocator.
            for _ in range(16):
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats(device)
                self.step(model, limit, 2**17, use_three_pools)
                reserved.append(torch.cuda.max_memory_reserved(device))
        self.assertLessEqual(max(reserved[-4:]), GiB)

    def test_a_longer_batch_that_is_not_tracked_is_booked_as_activations(self, device):
        model, limit = Model(depth=2).to(device), MemoryLimit(8 * GiB)
        model.compile(backend="aot_eager", dynamic=True)
        torch.cuda.reset_peak_memory_stats(device)
        for length in (2**18, 2**15, 2**15, 2**15):
            self.step(model, limit, length)
        self.assertTrue(limit.settled)
        torch.cuda.reset_peak_memory_stats(device)
        self.step(model, limit, 2**18)
        self.assertEqual(limit.peak_bytes, torch.cuda.max_memory_allocated(device))
        self.assertGreater(row(limit, "activations"), limit.peak_bytes / 2)
        self.assertLess(row(limit, "workspaces and rounding"), 100 * MiB)


instantiate_device_type_tests(TestAllocator, globals(), only_for="cuda")


if __name__ == "__main__":
    run_tests()
