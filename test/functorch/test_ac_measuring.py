# Owner(s): ["module: functorch"]
import math

from ac_common import BudgetTestCase
from activation_benchmark import measure
from activation_benchmark.total import total_peak

import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.utils.checkpoint import checkpoint


@instantiate_parametrized_tests
class TestMeasuring(BudgetTestCase):
    def test_peak_is_the_most_bytes_live_at_once(self):
        def step():
            kept = torch.empty(1000, dtype=torch.uint8)
            torch.empty(5000, dtype=torch.uint8)
            torch.empty(3000, dtype=torch.uint8)
            return kept

        self.assertEqual(measure.peak_bytes(step), 6000)

    def test_peak_ignores_the_freeing_of_an_older_block(self):
        blocks = []
        measure.peak_bytes(lambda: blocks.append(torch.empty(4000, dtype=torch.uint8)))

        def step():
            blocks.clear()
            torch.empty(1000, dtype=torch.uint8)

        self.assertEqual(measure.peak_bytes(step), 1000)

    def test_saved_bytes_counts_each_live_storage_once_and_in_full(self):
        x = torch.randn(100, requires_grad=True)

        def forward():
            x.exp()  # Saves its result, but is dropped before backward.
            hidden = x.sin()
            return (hidden[:10] * hidden[10:20]).sum()

        self.assertEqual(measure.saved_bytes(forward, [x])[1], 400)
        self.assertEqual(measure.saved_bytes(forward, [])[1], 800)

    def test_saved_bytes_sees_into_a_compiled_graph(self):
        x, w = (torch.randn(10, 10, requires_grad=True) for _ in range(2))
        compiled = torch.compile(lambda: (x @ w @ w).sum(), backend="aot_eager")
        compiled()
        self.assertEqual(measure.saved_bytes(compiled, [x, w])[1], 400)

    @parametrize("backend", [None, "aot_eager", "inductor"])
    def test_recomputed_share_includes_fused_attention(self, backend):
        x = torch.randn(1, 2, 32, 16, requires_grad=True)
        linear = nn.Linear(16, 16, bias=False)

        def attend(h):
            return F.scaled_dot_product_attention(h, h, h)

        eager = measure.eager_flops(lambda: attend(linear(x)).sum())
        matmul, attention = 2 * 64 * 16 * 16, 4 * 64 * 32 * 16
        self.assertEqual(eager.forward, matmul + attention)

        def forward():
            return checkpoint(attend, linear(x), use_reentrant=False)

        if backend is not None:
            forward = torch.compile(forward, backend=backend)
        forward().sum().backward()
        share = measure.added_share(lambda: forward().sum(), eager)
        self.assertEqual(share, attention / (matmul + attention))

    def test_flops_on_fake_tensors_are_not_counted(self):
        with measure.FlopCount() as counted:
            torch.ones(2, 2) @ torch.ones(2, 2)
            with FakeTensorMode():
                torch.ones(8, 8) @ torch.ones(8, 8)
        self.assertEqual(counted.flops, 16)

    def test_total_peak_counts_what_was_alive_before(self):
        peaks = []
        with total_peak(peaks):
            pass
        held = torch.ones(1000)
        with total_peak(peaks):
            held.clone()
        self.assertEqual(peaks[1] - peaks[0], 2 * held.nbytes)

    def test_relative_error_takes_one_norm_and_rejects_nan(self):
        expected = [torch.tensor([3.0]), torch.tensor([4.0, 0.0])]
        actual = [torch.tensor([3.0]), torch.tensor([4.0, 1.0])]
        self.assertEqual(measure.relative_error(actual, expected), 0.2)
        actual[0][0] = math.nan
        self.assertEqual(measure.relative_error(actual, expected), math.inf)
        with self.assertRaisesRegex(ValueError, "got 1 tensors, expected 2"):
            measure.relative_error(actual[:1], expected)


if __name__ == "__main__":
    run_tests()
