# Owner(s): ["module: functorch"]
from unittest import mock

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import partitioners
from torch._functorch._activation_checkpointing.analysis.flops import (
    count_flops,
    is_costly,
)
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.common_utils import run_tests, TestCase
from torch.utils.flop_counter import flop_registry


aten = torch.ops.aten


def node_for(target, *args, **kwargs):
    """A tuple among ``args`` stands for a tensor of that shape."""
    graph = torch.fx.Graph()

    def argument(value):
        if not isinstance(value, tuple):
            return value
        node = graph.placeholder(f"arg{len(graph.nodes)}")
        node.meta["val"] = torch.empty(value)
        return node

    with FakeTensorMode():
        return graph.call_function(target, tuple(map(argument, args)), kwargs)


class TestOpFlops(TestCase):
    def test_costly_ops_are_priced(self):
        qkv = [(2, 4, 32, 8)] * 3
        attention = 2 * 2 * (2 * 4 * 32 * 32 * 8)
        for target, shapes, flops in [
            (aten._scaled_dot_product_flash_attention_for_cpu.default, qkv, attention),
            (aten._scaled_dot_product_cudnn_attention.default, qkv, attention),
            (torch.ops.higher_order.flex_attention, qkv, attention),
            (aten._grouped_mm.default, [(64, 16), (4, 16, 8)], 2 * 64 * 16 * 8),
            (aten._grouped_mm.default, [(4, 6, 16), (4, 16, 8)], 2 * 4 * 6 * 16 * 8),
            (aten.baddbmm.default, [(1,), (4, 6, 16), (4, 16, 8)], 2 * 4 * 6 * 16 * 8),
        ]:
            node = node_for(target, *shapes)
            self.assertTrue(is_costly(node), target)
            self.assertEqual(partitioners.estimate_runtime(node), flops, target)
        self.assertFalse(is_costly(node_for(aten.tanh.default, (4,))))

    def test_arguments_are_read_as_the_kernels_read_them(self):
        # Batch, tokens, heads and width, with four times as many keys as queries.
        qkv = (2, 32, 4, 8), (2, 128, 4, 8), (2, 128, 4, 8)
        attention = 2 * 2 * (2 * 4 * 32 * 128 * 8)
        packed = (64, 4, 8), (256, 4, 8), (256, 4, 8), (3,), (3,)
        for target, args, flops in [
            (aten._efficient_attention_forward.default, (*qkv, None, None), attention),
            (aten._flash_attention_forward.default, (*qkv, None, None), attention),
            (aten._flash_attention_forward.default, packed, attention),
            (aten.bmm.dtype, ((4, 6, 16), (4, 16, 8), torch.float), 2 * 4 * 6 * 16 * 8),
            (aten.addmm.dtype, ((8,), (6, 16), (16, 8), torch.float), 2 * 6 * 16 * 8),
        ]:
            self.assertEqual(count_flops(node_for(target, *args)), flops, target)

    def test_a_formula_that_raises_gives_a_matmuls_price(self):
        def formula(*args, **kwargs):
            raise ValueError("unexpected shapes")

        with mock.patch.dict(flop_registry, {aten.addcmul: formula}):
            node = node_for(aten.addcmul.default, (6, 16), (16, 8), (6, 8))
            self.assertEqual(count_flops(node), 2 * 6 * 16 * 8)

    def test_a_triton_kernels_formula_is_found_inside_its_autotuner(self):
        kernel = object()
        index = kernel_side_table.add_kernel(mock.Mock(spec=["fn"], fn=kernel))
        wrapper = torch.ops.higher_order.triton_kernel_wrapper_functional
        node = node_for(wrapper, kernel_idx=index)
        self.assertFalse(is_costly(node))
        with mock.patch.dict(flop_registry, {kernel: lambda **kwargs: 123}):
            self.assertEqual(partitioners.estimate_runtime(node), 123)

    def test_flex_attention_is_priced_in_a_traced_graph(self):
        priced = []

        def record(gm, example_inputs):
            priced.extend(filter(None, map(count_flops, gm.graph.nodes)))
            return gm

        backend = aot_autograd(fw_compiler=record)
        heads = torch.randn(1, 2, 16, 16)
        torch.compile(flex_attention, backend=backend)(heads, heads, heads)
        self.assertEqual(priced, [2 * 2 * (2 * 16 * 16 * 16)])


if __name__ == "__main__":
    run_tests()
