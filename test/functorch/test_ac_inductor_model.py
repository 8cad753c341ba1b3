# Owner(s): ["module: functorch"]
from ac_common import BudgetTestCase
from ac_common_peak import plan_and_measure

import torch
from torch import nn
from torch._functorch import partitioners
from torch._functorch._activation_checkpointing.memory.buffers import BufferGraph
from torch._inductor import config, inductor_prims
from torch._inductor.activation_memory import InductorModel
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
)


def draw_and_comparison(joint, planned):
    inputs = torch.ones(64), torch.tensor([0]), torch.ones(64)
    module = make_fx(joint, tracing_mode="fake")(*inputs)
    module.graph.set_codegen(torch.fx.graph.CodeGen())
    *_, tangent = module.graph.find_nodes(op="placeholder")
    tangent.target = "tangents_1"
    node_info = partitioners.classify_nodes(module, [], 1)
    model = InductorModel(False)
    ops = BufferGraph(module.graph, node_info, model, keeps_order=planned).ops
    return [op for op in ops if op.node.name in ("inductor_random", "gt")]


def uniform(seeds):
    return inductor_prims.random([64], inductor_prims.lookup_seed(seeds, 0), "rand")


@instantiate_parametrized_tests
class TestInductorModel(BudgetTestCase):
    @slowTest
    def test_inductors_channels_last_copies_are_predicted(self):
        model = nn.Sequential(nn.Conv2d(128, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3))
        inputs = [torch.randn(4, 128, 64, 64)]
        plan, measured = plan_and_measure(model, inputs, backend="inductor")
        self.assertEqual(plan.predicted_peak_bytes, measured, rtol=0.1, atol=0)

    # A copy would add 8 MiB. Only a limit measures oneDNN's workspace: the rule's figure
    # for it puts the prediction 5.6% too high.
    @parametrize(
        "limit,rtol",
        [
            subtest(("1GiB", 0.05), name="probed"),
            subtest((None, 0.1), name="by_rule", decorators=[slowTest]),
        ],
    )
    def test_there_are_none_where_inductor_keeps_the_layout(self, limit, rtol):
        model, inputs = nn.Conv2d(128, 8, 3), [torch.randn(4, 128, 64, 64)]
        with config.patch(layout_optimization=False):
            plan, measured = plan_and_measure(
                model,
                inputs,
                solver="peak_aware" if limit else "dp",
                backend="inductor",
                activation_memory_peak_limit=limit,
            )
        self.assertEqual(plan.predicted_peak_bytes, measured, rtol=rtol, atol=0)

    @slowTest
    @parametrize(
        "budget,limit", [(1.0, "1GiB"), subtest((0.0, None), decorators=[slowTest])]
    )
    def test_graph_without_a_forward_convolution_keeps_the_layout(self, budget, limit):
        first, second = (nn.Conv2d(32, 32, 3, padding=1, groups=32) for _ in range(2))
        plan, measured = plan_and_measure(
            nn.Sequential(first, nn.ReLU(), second, nn.ReLU()),
            [torch.randn(16, 32, 32, 32)],
            budget,
            "peak_aware",
            "inductor",
            activation_memory_peak_limit=limit,
        )
        self.assertEqual(bool(plan.tiled), limit is None)
        self.assertEqual(plan.predicted_peak_bytes, measured, rtol=0.05, atol=0)

    def test_gradient_that_is_reshaped_for_a_convolution_is_copied(self):
        def backward(grad, x, weight):
            grad = grad.neg().view(x.shape)
            args = ([1, 1], [0, 0], [1, 1], False, [0, 0], 1, [True, True, False])
            return torch.ops.aten.convolution_backward(grad, x, weight, None, *args)

        shapes = [(2, 2, 2, 64), (2, 4, 8, 8), (4, 4, 1, 1)]
        graph = make_fx(backward, tracing_mode="fake")(*map(torch.ones, shapes)).graph
        neg, view = list(graph.nodes)[3:5]
        for channels_last in (False, True):
            model = InductorModel(channels_last)
            self.assertEqual(model.copies_view(view), channels_last)
            self.assertEqual(model.is_inlined(neg, [view], [neg], 1), not channels_last)

    @parametrize("dtype", [torch.float32, torch.bfloat16])
    @parametrize("planned", [False, True])
    def test_a_mask_with_two_readers_is_stored_as_floats_unless_planned(
        self, dtype, planned
    ):
        def joint(x, seeds, tangents_1):
            numbers = uniform(seeds)
            if dtype is not torch.float32:
                numbers = torch.ops.prims.convert_element_type(numbers, dtype)
            mask = numbers > 0.5
            return [mask * x], [mask * tangents_1, None]

        draw, compare = draw_and_comparison(joint, planned)
        self.assertTrue(draw.inlined_in_forward)
        self.assertEqual(draw.inlined_in_backward, planned)
        self.assertEqual(compare.inlined_in_backward, not planned)

    @parametrize("reduces", [False, True])
    def test_forward_stores_a_mask_only_beside_a_reduction(self, reduces):
        def joint(x, seeds, tangents_1):
            x = x / x.sum(-1) if reduces else x
            mask = uniform(seeds) > 0.5
            return [mask * x], [mask * tangents_1, None]

        _, compare = draw_and_comparison(joint, planned=True)
        self.assertEqual(compare.inlined_in_forward, not reduces)

    def test_inlining_stops_where_inductors_config_says(self):
        graph = make_fx(lambda x: x.neg().abs(), tracing_mode="fake")(
            torch.ones(4)
        ).graph
        _, neg, reader, _ = graph.nodes

        def largest_inlined():
            model = InductorModel(channels_last=False)
            sizes = range(1, 100)
            return (
                max(n for n in sizes if model.is_inlined(neg, [reader], [neg], n)),
                max(n for n in sizes if model.is_inlined(neg, [reader], [neg] * n, 1)),
            )

        with config.patch(realize_acc_reads_threshold=5, realize_opcount_threshold=7):
            self.assertEqual(largest_inlined(), (5, 7))
        if config.realize_opcount_threshold is None:  # It then depends on the device.
            with config.patch(
                realize_cpu_acc_reads_threshold=13, realize_cpu_opcount_threshold=51
            ):
                self.assertEqual(largest_inlined(), (13, 51))


if __name__ == "__main__":
    run_tests()
