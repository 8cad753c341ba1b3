# Owner(s): ["module: functorch"]
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import partitioners
from torch._functorch._activation_checkpointing.graph.flops import (
    count_flops,
    is_costly,
)
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.common_utils import run_tests, TestCase


aten = torch.ops.aten


def node_for(target, *shapes):
    graph = torch.fx.Graph()
    args = [graph.placeholder(f"arg{i}") for i in range(len(shapes))]
    with FakeTensorMode():
        for arg, shape in zip(args, shapes):
            arg.meta["val"] = torch.empty(shape)
    return graph.call_function(target, tuple(args))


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
