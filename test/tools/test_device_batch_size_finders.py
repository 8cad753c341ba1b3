# Owner(s): ["module: functorch"]

from ac_common import budget_config
from ac_common_limit import MemoryLimitTestCase, Model, tokens, train
from accelerate.utils import find_executable_batch_size
from pytorch_lightning.utilities.memory import is_oom_error

import torch
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import run_tests, slowTest
from torch.utils.memory_limit import MemoryLimit


class TestBatchSizeFinders(MemoryLimitTestCase):
    @slowTest
    def test_accelerate_finds_a_batch_that_trains_as_if_it_came_first(self, device):
        # On a GPU, large enough to dwarf workspaces and the allocator's rounding.
        rows = 1024 if device == "cpu" else 2**19
        model = torch.compile(Model(depth=1).to(device), backend="aot_eager")
        nbytes = int(1.02 * max(train(Model(depth=1).to(device), [rows] * 2).peaks))
        limit, tried = MemoryLimit(nbytes, device), []
        smaller = iter([32 * rows, rows])

        def fit(length):
            tried.append(length)
            return train(model, [length] * 4, limit)

        run = find_executable_batch_size(fit, 64 * rows, lambda: next(smaller))()
        self.assertEqual(tried, [64 * rows, 32 * rows, rows])
        self.assertLessEqual(max(run.peaks), nbytes)
        self.assertLessEqual(limit.peak_bytes, nbytes)
        self.assertGreater(run.peaks[-1], 1.5 * run.peaks[1])

    def test_lightning_takes_a_refusal_for_running_out_of_memory(self, device):
        model = torch.compile(Model(depth=1).to(device), backend="aot_eager")
        with self.assertRaisesRegex(RuntimeError, "cannot be met") as caught:
            train(model, [64], MemoryLimit("10KiB", device))
        self.assertTrue(is_oom_error(caught.exception))

    def test_both_take_the_refusal_of_one_graphs_limit_so(self, device):
        errors = []

        @find_executable_batch_size(starting_batch_size=1)
        def fit(length):
            try:
                torch.compile(Model(depth=1).to(device), backend="aot_eager")(
                    tokens(64, device)
                )
            except RuntimeError as error:
                errors.append(error)
                raise

        with budget_config(1.0, "peak_aware", activation_memory_peak_limit="2KiB"):
            self.assertRaisesRegex(RuntimeError, "No executable batch size", fit)
        self.assertIn("lowest peak reachable", str(errors[0]))
        self.assertTrue(is_oom_error(errors[0]))


instantiate_device_type_tests(TestBatchSizeFinders, globals(), only_for=("cpu", "cuda"))


if __name__ == "__main__":
    run_tests()
