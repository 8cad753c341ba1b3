# Owner(s): ["module: functorch"]
"""From one generator state a function draws the same numbers, with gradients or without."""

import contextlib

from ac_common import budget_config, has_values, needs_values
from ac_common_limit import MemoryLimitTestCase

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import (
    parametrize,
    run_tests,
    slowTest,
    subtest,
)
from torch.utils.checkpoint import checkpoint
from torch.utils.memory_limit import MemoryLimit


class Block(nn.Module):
    """Inductor draws a seed for the dropout, and leaves the permutation to ATen."""

    def __init__(self, width):
        super().__init__()
        self.linear, self.activations = nn.Linear(width, width, bias=False), 1

    def forward(self, x):
        x = F.dropout(self.linear(x), 0.2)
        for _ in range(self.activations):
            x = x.tanh()
        return x[torch.randperm(len(x), device=x.device)]


def encoder(device, frozen=0):
    """Its gradients are so large a part of the limit that it runs in stages."""
    torch.manual_seed(0)
    width = 256 if device == "cpu" else 4096
    with torch.device(device):
        model = nn.Sequential(*(Block(width) for _ in range(3)))
        model[:frozen].requires_grad_(False)
        x = torch.randn(16, width)
    return model, x, MemoryLimit((12 if device == "cpu" else 16) * width**2 * 4)


def generator_state(device):
    """On CUDA that is the seed and the offset, which the mock advances too."""
    module = torch if device == "cpu" else torch.cuda
    return module.get_rng_state()


class TestDraws(MemoryLimitTestCase):
    def draw(self, run, x):
        torch.manual_seed(1)
        output = run(x)
        state = generator_state(x.device.type)
        if output.requires_grad:
            output.sum().backward()
            self.assertEqual(generator_state(x.device.type), state)
        return state, output.detach() if has_values(x.device) else None

    @parametrize("backend", ["aot_eager", subtest("inductor", decorators=[slowTest])])
    def test_stages_draw_what_the_whole_graph_does(self, device, backend):
        model, x, limit = encoder(device)
        run = torch.compile(model, backend=backend)
        with torch.no_grad():
            expected = self.draw(run, x)
        for _ in range(4):
            with limit:
                with torch.no_grad():
                    self.assertEqual(self.draw(run, x), expected)
                self.assertEqual(self.draw(run, x), expected)
                model.zero_grad()
        self.assertRegex(str(limit), r"\] +1 +[23] ")

    @slowTest
    def test_a_stage_that_trains_nothing_takes_its_seeds_too(self, device):
        model, x, _ = encoder(device, frozen=1)
        for block in model:  # Enough work for a host to have the graph cut by layers.
            block.activations = 4
        run = torch.compile(model)
        with torch.no_grad():
            expected = self.draw(run, x)
        with MemoryLimit("4GiB", host="64MiB") as limit:
            self.assertEqual(self.draw(run, x), expected)
        self.assertRegex(str(limit), r"\] +1 +2 ")

    @slowTest
    @needs_values
    def test_a_reentrant_checkpoint_gets_the_gradients_of_its_forward(self, device):
        model, x, limit = encoder(device)
        run = torch.compile(model)

        def gradient(forward, context):
            torch.manual_seed(1)
            with context:
                forward(given := x.clone().requires_grad_()).square().sum().backward()
                model.zero_grad()
            return given.grad

        expected = gradient(run, contextlib.nullcontext())
        for _ in range(4):
            found = gradient(lambda x: checkpoint(run, x, use_reentrant=True), limit)
            self.assertEqual(found, expected)

    @slowTest
    @parametrize("solver", ["dp", "peak_aware"])
    def test_a_budget_moves_no_draw_past_another(self, device, solver):
        model, x, _ = encoder(device)
        with budget_config(0.0, solver):
            run = torch.compile(model)
            with torch.no_grad():
                expected = self.draw(run, x)
            self.assertEqual(self.draw(run, x), expected)


instantiate_device_type_tests(TestDraws, globals(), only_for=("cpu", "cuda"))


if __name__ == "__main__":
    run_tests()
