# Owner(s): ["module: functorch"]
import re
from unittest import mock

from ac_common import budget_config, BudgetTestCase, Stack

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch._functorch._activation_checkpointing.plan import register_plan_observer
from torch._inductor import config
from torch._inductor.activation_memory import InductorModel
from torch._inductor.utils import fresh_cache, run_and_get_code
from torch.testing._internal.common_utils import run_tests, slowTest


def generated_code(fn, planned, shapes=((32, 32), (32, 32))):
    """What Inductor makes of ``fn``, with its ops in the order written."""
    torch._dynamo.reset()
    mark = InductorModel(channels_last=False).keep_order if planned else None
    with config.patch(
        post_grad_custom_pre_pass=mark, reorder_for_locality=False, fx_graph_cache=False
    ):
        _, (code,) = run_and_get_code(torch.compile(fn), *map(torch.randn, shapes))
    return code


class TestPlannedOrder(BudgetTestCase):
    def test_fusion_stops_at_a_matmul(self):
        def fn(x, w):
            return x.sin() @ w, x.cos()

        self.assertIn("fused_cos_sin", generated_code(fn, planned=False))
        self.assertNotIn("fused_cos_sin", generated_code(fn, planned=True))

    def test_mm_is_folded_only_into_the_add_beside_it(self):
        def distant(x, w):
            early = x @ w
            return early + (w @ x).sin()

        def beside(x, w):
            return (w @ x).sin() + x @ w

        self.assertIn("kernels.addmm", generated_code(distant, planned=False))
        self.assertNotIn("kernels.addmm", generated_code(distant, planned=True))
        self.assertIn("kernels.addmm", generated_code(beside, planned=True))

    def test_dead_buffer_is_not_held_for_a_later_kernel(self):
        def fn(x, w):
            narrow = (x @ w) @ w[:, :8]
            narrow = narrow @ w[:8, :4] @ w[:4, :2]
            return narrow @ w[:2] @ w

        def reuses(planned):
            return len(re.findall(r"# reuse", generated_code(fn, planned)))

        self.assertEqual((reuses(planned=False), reuses(planned=True)), (1, 0))

    def test_ops_are_not_reordered_for_inductors_own_estimate(self):
        def fn(x, w):
            first, second = x @ w, w @ x
            return first @ w[:, :2], second @ w[:, :2]

        def order(planned):
            return re.findall(r"out=(buf\d)", generated_code(fn, planned))

        self.assertNotEqual(order(planned=False), sorted(order(planned=False)))
        self.assertEqual(order(planned=True), ["buf0", "buf1", "buf2", "buf3"])

    def test_what_a_convolution_and_its_backward_read_is_stored_once(self):
        def fn(x, w):
            y = x.sin()
            args = ([1, 1], [0, 0], [1, 1], False, [0, 0], 1, [False, True, False])
            grad = F.conv2d(y, w).cos()
            return torch.ops.aten.convolution_backward(grad, y, w, None, *args)[1]

        def buffers(planned):
            code = generated_code(fn, planned, [(2, 8, 16, 16), (8, 8, 3, 3)])
            return code.count("empty_strided_cpu((2, 8, 16, 16)")

        self.assertEqual((buffers(planned=False), buffers(planned=True)), (2, 1))

    def compile_and_count_hits(self, budget, solver, **options):
        model = nn.Sequential(nn.Linear(4, 256), nn.GELU(), nn.Linear(256, 4))
        x, plans = torch.randn(64, 4), []

        def towers():
            return model(x).square().sum() + model(x + 1).square().sum()

        counters.clear()
        with (
            budget_config(budget, solver, **options),
            config.patch(fx_graph_cache=True),
            register_plan_observer(plans.append),
        ):
            torch.compile(towers)().backward()
        return plans[0], counters["inductor"]["fxgraph_cache_hit"]

    @slowTest
    def test_planned_graph_and_its_unplanned_twin_share_no_code(self):
        with fresh_cache():
            plan, _ = self.compile_and_count_hits(0.0, "peak_aware")
            self.assertTrue(plan.spec.keeps_order)
            self.assertEqual(self.compile_and_count_hits(0.0, "peak_aware")[1], 2)
            with mock.patch.object(InductorModel, "keep_order"):
                self.assertEqual(self.compile_and_count_hits(0.0, "peak_aware")[1], 0)

    @slowTest
    def test_limit_just_above_the_default_plans_peak_keeps_the_order(self):
        def plan_within(nbytes):
            model, plans = Stack(width=16, depth=2), []
            with (
                budget_config(1.0, "peak_aware", activation_memory_peak_limit=nbytes),
                register_plan_observer(plans.append),
            ):
                torch.compile(model)(torch.randn(256, 16))
            return plans[0]

        roomy = plan_within("1GiB")
        tight = plan_within(roomy.summary.predicted_peak_bytes + 1)
        self.assertEqual(
            (roomy.spec.keeps_order, tight.spec.keeps_order), (False, True)
        )

    @slowTest
    def test_default_plan_that_meets_a_limit_gets_the_default_code(self):
        with fresh_cache():
            self.compile_and_count_hits(1.0, "dp")
            _, hits = self.compile_and_count_hits(
                1.0, "peak_aware", activation_memory_peak_limit="1GiB"
            )
        self.assertEqual(hits, 2)


if __name__ == "__main__":
    run_tests()
