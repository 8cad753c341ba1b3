# Owner(s): ["module: functorch"]
import torch
from torch.testing._internal.common_activation_budget import has_values
from torch.testing._internal.common_device_type import instantiate_device_type_tests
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
        self.assertGreater(run.peaks[-1], 0.75 * nbytes)
        self.assertEqual(limit.peak_bytes, run.peaks[-1], atol=0, rtol=0.05)
        if has_values(device):
            self.assertEqual(run.losses, expected.losses, atol=0, rtol=1e-4)
        self.assertTrue(limit.settled)

        if device != "cpu":
            torch.empty(2 * nbytes, dtype=torch.uint8, device=device)
            with MemoryLimit("90%"):
                model(tokens(8, device)).backward()
            self.assertGreaterEqual(torch.cuda.max_memory_allocated(device), 2 * nbytes)


instantiate_device_type_tests(TestMemoryLimit, globals(), only_for=("cpu", "cuda"))


if __name__ == "__main__":
    run_tests()
