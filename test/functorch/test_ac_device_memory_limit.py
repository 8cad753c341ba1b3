# Owner(s): ["module: functorch"]
import warnings
from unittest import mock

import torch
from torch.testing._internal.common_activation_budget import has_values
from torch.testing._internal.common_device_type import (
    instantiate_device_type_tests,
    onlyCUDA,
)
from torch.testing._internal.common_memory_limit import (
    a_third_of_the_way,
    MemoryLimitTestCase,
    Model,
    tokens,
    train,
)
from torch.testing._internal.common_utils import (
    parametrize,
    run_tests,
    slowTest,
    subtest,
)
from torch.utils.memory_limit import MemoryLimit


class TestMemoryLimit(MemoryLimitTestCase):
    @parametrize("backend", ["aot_eager", subtest("inductor", decorators=[slowTest])])
    def test_limit_holds_at_every_step(self, device, backend):
        # On a GPU, large enough to dwarf workspaces and the allocator's rounding.
        length = 1024 if device == "cpu" else 2**19
        nbytes = a_third_of_the_way(length, device)
        expected = train(Model().to(device), [length] * 4)
        model = torch.compile(Model().to(device), backend=backend)
        run = train(model, [length] * 4, limit := MemoryLimit(nbytes))
        self.assertLessEqual(max(run.peaks), nbytes)
        # On a GPU, up to a quarter is left for the allocator.
        self.assertGreater(run.peaks[-1], (0.75 if device == "cpu" else 0.65) * nbytes)
        self.assertEqual(limit.peak_bytes, run.peaks[-1], atol=0, rtol=0.05)
        if has_values(device):
            self.assertEqual(run.losses, expected.losses, atol=0, rtol=1e-4)
        self.assertTrue(limit.settled)

        if device != "cpu":
            torch.empty(2 * nbytes, dtype=torch.uint8, device=device)
            with MemoryLimit("90%"):
                model(tokens(8, device)).backward()
            self.assertGreaterEqual(torch.cuda.max_memory_allocated(device), 2 * nbytes)

    @onlyCUDA
    @parametrize("short_by", ["others", "fraction"])
    def test_limit_above_the_card_trains_within_it_and_warns_once(
        self, device, short_by
    ):
        # The default plan needs twice what is left.
        card_bytes = torch.cuda.memory_reserved(device) + 2**30
        total_bytes = torch.cuda.mem_get_info(device)[1]
        torch.cuda.reset_peak_memory_stats(device)

        def mem_get_info(device):
            return card_bytes - torch.cuda.memory_reserved(device), total_bytes

        if short_by == "others":
            patch = mock.patch.object(torch.cuda, "mem_get_info", mem_get_info)
            patch.start()
            self.addCleanup(patch.stop)
        else:
            torch.cuda.set_per_process_memory_fraction(card_bytes / total_bytes, device)
            self.addCleanup(torch.cuda.set_per_process_memory_fraction, 1.0, device)
        model = torch.compile(Model(depth=2).to(device), backend="aot_eager")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            limit = MemoryLimit(total_bytes + 2**31)
            for _ in range(5):
                with limit:
                    model(tokens(2**19, device)).backward()
        ours = [w.filename for w in caught if "give this process" in str(w.message)]
        self.assertEqual(ours, [__file__])
        self.assertLessEqual(torch.cuda.max_memory_reserved(device), card_bytes)
        self.assertTrue(limit.settled)

    @onlyCUDA
    def test_a_measured_step_gives_back_free_blocks_before_it_exceeds(self, device):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        nbytes = torch.cuda.memory_reserved(device) + 2**30
        with MemoryLimit(nbytes, device):
            # No block that is freed suits the next size.
            for mib in range(300, 900, 100):
                torch.empty(mib * 2**20, dtype=torch.uint8, device=device)
        self.assertLessEqual(torch.cuda.max_memory_reserved(device), nbytes)
        self.assertEqual(torch.cuda.get_per_process_memory_fraction(device), 1)

    @onlyCUDA
    def test_an_op_that_exceeds_the_limit_still_runs_and_draws_once(self, device):
        def state_after_a_draw():
            torch.manual_seed(0)
            torch.rand(2**28, device=device)
            return torch.cuda.get_rng_state(device)

        expected = state_after_a_draw()
        with self.assertWarnsRegex(UserWarning, "cannot be met"):
            with MemoryLimit("512MiB", device, strict=False):
                self.assertEqual(state_after_a_draw(), expected)


instantiate_device_type_tests(TestMemoryLimit, globals(), only_for=("cpu", "cuda"))


if __name__ == "__main__":
    run_tests()
