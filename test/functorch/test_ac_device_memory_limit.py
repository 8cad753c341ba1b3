# Owner(s): ["module: functorch"]
import warnings
from unittest import mock

from ac_common import has_values
from ac_common_limit import (
    a_third_of_the_way,
    MemoryLimitTestCase,
    Model,
    tokens,
    train,
)
from activation_benchmark.total import total_peak

import torch
from torch._dynamo.memory_limit import controller
from torch.testing._internal.common_device_type import (
    instantiate_device_type_tests,
    onlyCPU,
    onlyCUDA,
)
from torch.testing._internal.common_utils import (
    parametrize,
    run_tests,
    slowTest,
    subtest,
)
from torch.utils.memory_limit import MemoryLimit


GiB = 2**30


class TestMemoryLimit(MemoryLimitTestCase):
    @parametrize("backend", ["aot_eager", subtest("inductor", decorators=[slowTest])])
    def test_limit_holds_at_every_step(self, device, backend):
        # On a GPU, large enough to dwarf workspaces and the allocator's rounding.
        length = 1024 if device == "cpu" else 2**19
        nbytes = a_third_of_the_way(length, device)
        # There, a plan that leaves the allocator too little is tightened after step 3, and
        # its successor has to be checked for two steps.
        lengths = [length] * (4 if device == "cpu" else 6)
        expected = train(Model().to(device), lengths)
        model = torch.compile(Model().to(device), backend=backend)
        run = train(model, lengths, limit := MemoryLimit(nbytes))
        self.assertLessEqual(max(run.peaks), nbytes)
        # On a GPU, up to a quarter is left for the allocator's free blocks, so 0.75 is
        # the most that a plan may take. The next leaner ones take 0.72 to 0.74.
        self.assertGreater(run.peaks[-1], (0.75 if device == "cpu" else 0.7) * nbytes)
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

    def settled(self, device, nbytes):
        model = torch.compile(Model(depth=3).to(device), backend="aot_eager")
        limit = MemoryLimit(nbytes)

        def peaks(count, also=lambda: None):
            found = []
            for _ in range(count):
                with total_peak(found, device), limit:
                    loss = model(tokens(2**19, device))
                    also()
                    loss.backward()
            return found

        self.assertGreater(peaks(5)[-1], 0.7 * nbytes)
        self.assertTrue(limit.settled)
        return limit, peaks

    @onlyCUDA
    def test_a_tensor_that_is_made_between_steps_is_seen_at_once(self, device):
        limit, peaks = self.settled(device, 2 * GiB)
        ballast = torch.empty(GiB // 2, dtype=torch.uint8, device=device)
        found = peaks(5)
        self.assertLessEqual(max(found), 2 * GiB)
        self.assertEqual(limit.peak_bytes, found[-1], atol=0, rtol=0.03)
        self.assertRegex(str(limit), "before the step +51[23]")
        del ballast

    @onlyCUDA
    @parametrize("resets_peak", [True, False])
    def test_new_eager_code_exceeds_the_limit_for_a_step_or_two(
        self, device, resets_peak
    ):
        _, peaks = self.settled(device, 2 * GiB)

        def allocate():
            torch.empty(GiB, dtype=torch.uint8, device=device)

        if resets_peak:
            self.assertLessEqual(max(peaks(5, allocate)[1:]), 2 * GiB)
            return
        # An old record hides the peak of every step.
        torch.empty(4 * GiB, dtype=torch.uint8, device=device)
        with mock.patch.object(torch.cuda, "reset_peak_memory_stats"):
            peaks(2, allocate)
        self.assertLessEqual(max(peaks(3, allocate)), 2 * GiB)

    @onlyCUDA
    def test_after_the_allocators_error_steps_fit_what_is_left(self, device):
        limit, peaks = self.settled(device, 2 * GiB)
        torch.cuda.empty_cache()
        total_bytes = torch.cuda.mem_get_info(device)[1]
        torch.cuda.set_per_process_memory_fraction(1.4 * GiB / total_bytes, device)
        self.addCleanup(torch.cuda.set_per_process_memory_fraction, 1.0, device)
        self.assertRaisesRegex(torch.OutOfMemoryError, "Tried to allocate", peaks, 1)
        with self.assertWarnsRegex(UserWarning, "only 1.4 GiB"):
            self.assertGreater(peaks(5)[-1], 0.9 * GiB)
        self.assertTrue(limit.settled)

    @onlyCUDA
    def test_cuda_graphs_are_turned_off_with_one_message(self, device):
        model = torch.compile(Model(depth=1).to(device), mode="reduce-overhead")
        with (
            warnings.catch_warnings(record=True) as caught,
            mock.patch.object(torch.cuda, "CUDAGraph", side_effect=SystemExit),
        ):
            warnings.simplefilter("always")
            train(model, [1024] * 4, limit := MemoryLimit(GiB))
        self.assertEqual(
            sum("CUDA graphs are off" in str(w.message) for w in caught), 1
        )
        self.assertTrue(limit.settled)

    @onlyCUDA
    @parametrize("how", ["weights", "autocast", "evaluation"])
    def test_bfloat16_that_inductor_would_skip_is_refused(self, device, how):
        def as_on_a_t4(including_emulation=True):
            return including_emulation

        dtype = torch.float32 if how == "autocast" else torch.bfloat16
        model = Model(depth=1).to(device, dtype)
        with (
            mock.patch.object(torch.cuda, "is_bf16_supported", as_on_a_t4),
            torch.autocast("cuda", torch.bfloat16, enabled=how == "autocast"),
            torch.set_grad_enabled(how != "evaluation"),
        ):
            with self.assertRaisesRegex(RuntimeError, "cannot plan bfloat16 on the"):
                with MemoryLimit(GiB):
                    torch.compile(model)(tokens(8, device))
            with MemoryLimit(GiB):
                torch.compile(model, backend="aot_eager")(tokens(8, device))

    @onlyCPU
    def test_mps_is_refused(self, device):
        with self.assertRaisesRegex(NotImplementedError, "does not support MPS"):
            MemoryLimit("90%", "mps")
        mps = torch.device("mps", 0)
        with mock.patch.object(controller, "fullest_device", return_value=mps):
            with self.assertRaisesRegex(NotImplementedError, "does not support MPS"):
                with MemoryLimit("90%"):
                    pass

    @onlyCUDA
    def test_the_device_is_that_of_the_first_graph(self, device):
        elsewhere = torch.empty(2**24, device=device)
        train(
            torch.compile(Model(), backend="aot_eager"), [8], limit := MemoryLimit(GiB)
        )
        self.assertRegex(str(limit), "^MemoryLimit on cpu")
        self.assertLess(limit.peak_bytes, elsewhere.nbytes)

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
