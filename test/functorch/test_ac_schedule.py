# Owner(s): ["module: functorch"]
from ac_common_peak import Residual
from ac_common_tiles import train
from activation_benchmark.measure import relative_error

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
    TestCase,
)


class Loss(nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().mean()


class Towers(nn.Module):
    """Their ops alternate, and so they do in autograd's order."""

    def __init__(self, towers):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.ModuleList(nn.Linear(*shape) for _ in range(towers))
            for shape in [(8, 256), (256, 8)] * 3
        )

    def forward(self, x):
        xs = [x + index for index in range(len(self.layers[0]))]
        for layers in self.layers:
            xs = [layer(x) for layer, x in zip(layers, xs)]
            xs = [F.gelu(x) for x in xs]
        return torch.stack(xs).prod(0).sum()


class Noisy(nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.noise, self.layer = noise, Residual(16, 16)

    def forward(self, x):
        return x + self.layer(self.noise(x))


NOISES = {
    "dropout": lambda x: F.dropout(x, 0.2),
    "transposed_dropout": lambda x: F.dropout(x.T, 0.2).T,
    "gaussian": lambda x: x * torch.randn_like(x),
}


@instantiate_parametrized_tests
class TestSchedule(TestCase):
    def lowest(self, model, x, tiling=False):
        actual = train(model, [x], 0.0, activation_memory_tiling=tiling)
        expected = train(model, [x])
        self.assertEqual(actual.result, expected.result)
        self.assertLess(relative_error(actual.gradients, expected.gradients), 1e-5)
        return actual

    @parametrize("tiling", [False, True])
    @slowTest
    def test_memory_grows_as_the_root_of_the_depth(self, tiling):
        x = torch.randn(8, 1024, 8)
        model = Loss(*(Residual(8, 8 if tiling else 32) for _ in range(25)))
        shallow, deep = (self.lowest(model[:n], x, tiling) for n in (4, 25))
        # Twice the root grows by 6. Keeping each layer's input would add 21.
        self.assertLess(deep.peak_bytes - shallow.peak_bytes, 8 * x.nbytes)
        summary = deep.plans[0].summary
        self.assertGreater(summary.recomputed_flops, summary.forward_flops)

    def test_branches_are_not_rebuilt_together(self):
        x = torch.randn(4096, 8)
        one, two = (self.lowest(Towers(n), x) for n in (1, 2))
        self.assertLess(two.peak_bytes, 1.15 * one.peak_bytes)

    @parametrize(
        "noise", [subtest(x, decorators=[slowTest] * (x != "dropout")) for x in NOISES]
    )
    def test_random_op_is_replayed_rather_than_saved(self, noise):
        x = torch.randn(8192, 16)
        noisy, plain = (
            self.lowest(Loss(*(Noisy(f) for _ in range(8))), x).plans[0].summary
            for f in (NOISES[noise], torch.sin)
        )
        # The masks alone would be twice the size of x.
        self.assertLess(noisy.saved_bytes, plain.saved_bytes + 1.1 * x.nbytes)

    def test_replay_leaves_the_generator_where_budget_one_does(self):
        model, x = (
            Loss(*(Noisy(NOISES["dropout"]) for _ in range(4))),
            torch.randn(4096, 16),
        )
        states = []
        for budget in (0.0, 1.0):
            train(model, [x], budget, activation_memory_tiling=False)
            states.append(torch.get_rng_state())
        self.assertEqual(*states)


if __name__ == "__main__":
    run_tests()
