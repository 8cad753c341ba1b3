# Owner(s): ["module: functorch"]
from ac_common import BudgetTestCase, needs_values, run_step, Stack

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.common_device_type import (
    dtypes,
    instantiate_device_type_tests,
)
from torch.testing._internal.common_utils import parametrize, run_tests, slowTest


def attend(x, dropout_p):
    heads = x.view(1, 2, -1, 16)
    mixed = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=dropout_p)
    return mixed.reshape(x.shape)


# Each device has kernels of its own for these.
OPS = {
    "dropout": lambda: lambda x: F.dropout(x, 0.3),
    "attention": lambda: lambda x: attend(x, 0.25) + attend(x, 0.0),
    "batch_norm": lambda: nn.BatchNorm1d(16),
}
TARGETS = ((0.0, "dp"), (0.4, "dp_knapsack_sliding_hirschberg"), (0.0, "peak_aware"))


class TestGradients(BudgetTestCase):
    def check(self, model, x, backend, targets=TARGETS):
        expected = run_step(model, [x], backend=backend)
        for budget, solver in targets:
            # Sums across tiles round differently, and have tests of their own.
            step = run_step(
                model, [x], budget, solver, backend, activation_memory_tiling=False
            )
            self.assertGreater(step.plans[0].summary.recomputed_flops, 0)
            self.assertSameStep(step, expected)

    @dtypes(torch.float32, torch.bfloat16)
    @parametrize("op", OPS)
    @needs_values
    def test_atens_kernels_give_the_gradients_of_budget_one(self, device, dtype, op):
        model = Stack(OPS[op](), depth=3).to(device, dtype)
        self.check(model, torch.randn(256, 16, device=device, dtype=dtype), "aot_eager")

    # In half precision Inductor rounds only what it stores, which a plan changes.
    @slowTest
    @needs_values
    def test_inductor_gives_the_gradients_of_budget_one(self, device):
        norm, drop = nn.BatchNorm2d(8), nn.Dropout(0.3)
        model = nn.Sequential(
            nn.Conv2d(8, 8, 3), norm, nn.Tanh(), drop, nn.Conv2d(8, 8, 3), nn.Tanh()
        )
        x = torch.randn(8, 8, 16, 16, device=device)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            self.check(model.to(device), x, "inductor", TARGETS[:1])


instantiate_device_type_tests(TestGradients, globals(), only_for=("cpu", "cuda"))


if __name__ == "__main__":
    run_tests()
