# Owner(s): ["module: functorch"]
import copy

from ac_common import has_values, needs_values
from ac_common_tiles import (
    batch,
    cross_entropy,
    LanguageModel,
    train,
    VOCABULARY,
    WIDTH,
)
from activation_benchmark.measure import relative_error

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import (
    parametrize,
    run_tests,
    slowTest,
    subtest,
    TestCase,
)


def workload(device, loss=cross_entropy):
    """Rows that do not divide, and on a GPU enough for tiles to be worth their calls."""
    inputs = batch(7, 101 if device == "cpu" else 10007, device=device)
    return LanguageModel(loss).to(device), inputs


def everything(logits, labels):
    logits = 3 * (logits.float() / 3).tanh()
    weight = torch.linspace(0.5, 2, VOCABULARY, device=logits.device)
    loss = cross_entropy(logits, labels, weight=weight, label_smoothing=0.1)
    return loss + logits.logsumexp(-1).square().mean() / 8


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(64, 768), nn.Linear(256, 64)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 64)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2)).float().square().sum()


class Experts(nn.Module):
    """Rows come sorted by their expert, of which one gets none."""

    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(4, 1024, 16) / 4)
        self.down = nn.Parameter(torch.randn(4, 16, 512) / 16)
        self.scale = nn.Parameter(torch.ones(512))

    def forward(self, x, ends):
        gate, up = torch._grouped_mm(x, self.up.mT, ends).chunk(2, -1)
        out = torch._grouped_mm(F.silu(gate) * up * self.scale, self.down.mT, ends)
        return out.flip(0).float().square().mean()  # Back in the tokens' order.


class TestTiles(TestCase):
    def assertSameInLess(self, actual, expected, share=0.5, tolerance=1e-4):
        self.assertTrue(actual.tile_counts)
        self.assertLess(actual.peak_bytes, share * expected.peak_bytes)
        if has_values(self.device_type):
            self.assertEqual(actual.result, expected.result, atol=0, rtol=tolerance)
            error = relative_error(actual.gradients, expected.gradients)
            self.assertLess(error, tolerance)

    @slowTest
    @parametrize("dynamic", [False, True])
    def test_loss_under_inductor_is_eagers(self, device, dynamic):
        model, inputs = workload(device, cross_entropy if dynamic else everything)
        actual = train(model, inputs, 0.0, "inductor", dynamic=dynamic)
        self.assertSameInLess(actual, train(model, inputs))

    @parametrize("dtype,scale", [(torch.bfloat16, 1), (torch.float16, 2**14)])
    @needs_values
    def test_error_in_half_precision_is_at_most_twice_eagers(
        self, device, dtype, scale
    ):
        def scaled(loss):
            (loss * scale).backward()

        model, inputs = workload(device, lambda z, y: cross_entropy(z.float(), y))
        exact = copy.deepcopy(model.to(dtype)).double()
        exact.loss = cross_entropy
        exact = train(exact, inputs, backward=scaled)
        tiled, eager = (train(model, inputs, b, backward=scaled) for b in (0.0, None))
        self.assertGreaterEqual(max(tiled.tile_counts), 8)
        for ours, theirs, right in zip(*(s.gradients for s in (tiled, eager, exact))):
            error = relative_error([ours], [right])
            self.assertLessEqual(error, 2 * relative_error([theirs], [right]))

    @parametrize("backend", ["aot_eager", subtest("inductor", decorators=[slowTest])])
    def test_dropout_in_a_region_has_the_masks_of_budget_one(self, device, backend):
        model, inputs = workload(device)
        model.head = nn.Sequential(
            nn.Linear(WIDTH, 64), nn.Dropout(0.3), nn.Linear(64, VOCABULARY)
        ).to(device)
        actual, expected = (train(model, inputs, b, backend) for b in (0.0, 1.0))
        self.assertSameInLess(actual, expected)

    @parametrize("dynamic", [False, True])
    @parametrize("backend", ["aot_eager", subtest("inductor", decorators=[slowTest])])
    def test_grouped_matmuls(self, device, backend, dynamic):
        dtype, rows = torch.bfloat16, 2003 if device == "cpu" else 200003
        ends = torch.tensor([700, 700, 1501, rows], device=device, dtype=torch.int32)
        model = Experts().to(device, dtype)
        inputs = torch.randn(rows, 16, device=device, dtype=dtype), ends
        actual = train(model, inputs, 0.0, backend, dynamic=dynamic)
        self.assertSameInLess(actual, train(model, inputs), 0.2, tolerance=2e-2)

    def test_attention(self, device):
        dtype, tolerance = (
            (torch.float, 1e-4) if device == "cpu" else (torch.half, 1e-2)
        )
        x = torch.randn(16, 64 if device == "cpu" else 2048, 64, device=device).to(
            dtype
        )
        model = SelfAttention().to(device, dtype)
        actual, expected = train(model, [x], 0.0), train(model, [x])
        self.assertSameInLess(actual, expected, tolerance=tolerance)


instantiate_device_type_tests(TestTiles, globals(), only_for=("cpu", "cuda"))


if __name__ == "__main__":
    run_tests()
