# Owner(s): ["module: functorch"]
import torch
import torch.nn.functional as F
from torch._functorch._activation_checkpointing.analysis.flops import count_flops
from torch._functorch._activation_checkpointing.analysis.timing import (
    cheap_op_seconds,
    costly_op_seconds,
)
from torch._functorch._activation_checkpointing.cards import CARDS
from torch._functorch._activation_checkpointing.device import describe_card
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_utils import run_tests, TestCase


H100 = describe_card(CARDS["NVIDIA H100 80GB HBM3"])
KERNELS = CARDS["NVIDIA H100 80GB HBM3"].kernels


def seconds(function, *shapes, dtype=torch.bfloat16, device=H100):
    with FakeTensorMode():
        graph = make_fx(function)(*(torch.empty(x, dtype=dtype) for x in shapes)).graph
    node = max(graph.nodes, key=count_flops)
    return costly_op_seconds(node, count_flops(node), device)


def matmul_seconds(rows, width=4096, **options):
    return seconds(torch.mm, (rows, width), (width, width), **options)


class TestTiming(TestCase):
    def assertClose(self, actual, expected):
        self.assertEqual(actual, expected, atol=0, rtol=0.03)

    def test_a_large_matmul_runs_at_the_rate_of_its_dtype(self):
        flops = 2 * 2**16 * 4096**2 / KERNELS.arithmetic
        self.assertClose(matmul_seconds(2**16), flops / 989e12)
        self.assertClose(matmul_seconds(2**16, dtype=torch.float32), flops / 67e12)
        with_tf32 = describe_card(CARDS["NVIDIA H100 80GB HBM3"], allows_tf32=True)
        actual = matmul_seconds(2**16, dtype=torch.float32, device=with_tf32)
        self.assertClose(actual, flops / 495e12)

    def test_a_few_rows_take_as_long_as_reading_the_weight(self):
        expected = 2 * 32768**2 / (3350e9 * KERNELS.traffic)
        self.assertClose(matmul_seconds(16, width=32768), expected)

    def test_a_tiny_matmul_takes_a_kernels_latency(self):
        self.assertClose(matmul_seconds(2, width=2), 1e-6 * KERNELS.latency)

    def test_thinner_parts_of_a_matmul_take_longer_in_all(self):
        totals = [parts * matmul_seconds(2**14 // parts) for parts in (1, 4, 16, 64)]
        self.assertEqual(totals, sorted(totals))
        self.assertGreater(totals[-1], 1.3 * totals[0])

    def test_causal_attention_takes_half(self):
        def attention(is_causal):
            def attend(x):
                return F.scaled_dot_product_attention(x, x, x, is_causal=is_causal)

            return seconds(attend, (1, 32, 2**16, 128))

        self.assertClose(attention(True), attention(False) / 2)

    def test_attentions_backward_takes_two_and_a_half_forwards(self):
        def attend(x):
            return torch.ops.aten._scaled_dot_product_flash_attention(x, x, x)[0]

        def gradient(x):
            return torch.autograd.grad(y := attend(x.requires_grad_()), x, y)

        shape = 4, 32, 8192, 128
        self.assertClose(seconds(gradient, shape), 2.5 * seconds(attend, shape))

    def test_an_eager_op_takes_what_it_reads_and_writes(self):
        def traffic(function, *shapes):
            with FakeTensorMode():
                graph = make_fx(function)(*map(torch.empty, shapes)).graph
            total = sum(cheap_op_seconds(node, H100, False) for node in graph.nodes)
            return total * H100.memory_bandwidth / (4 * 2**30)

        shape = 2**15, 2**15
        self.assertClose(traffic(torch.add, shape, shape), 3)
        self.assertClose(traffic(lambda x: x.sum(1), shape), 1)


if __name__ == "__main__":
    run_tests()
