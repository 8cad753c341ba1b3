# Owner(s): ["module: functorch"]
import itertools
import re

from ac_common import budget_config, BudgetTestCase, run_step, Stack
from ac_common_peak import plan_and_measure, Residual, trace_buffer_graph, WORKLOADS
from activation_benchmark.measure import peak_bytes

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters
from torch._functorch import config
from torch._functorch._activation_checkpointing import report
from torch._functorch._activation_checkpointing.analysis.flops import count_flops
from torch._functorch._activation_checkpointing.memory.liveness import LivenessModel
from torch._functorch._activation_checkpointing.peak_limit import parse_bytes
from torch._functorch._activation_checkpointing.search.saved_set import SavedSetSearch
from torch._inductor.utils import fresh_cache
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
)
from torch.utils.checkpoint import checkpoint


def plan(workload, budget=1.0, limit=None, **kwargs):
    return plan_and_measure(
        *workload, budget, "peak_aware", activation_memory_peak_limit=limit, **kwargs
    )


def mlp(*widths):
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*(m for p in pairs for m in (nn.Linear(*p), nn.Tanh())))


class TransformerLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(32), Residual(32, 128)
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unsqueeze(1).chunk(3, -1)
        mixed = F.scaled_dot_product_attention(q, k, v).squeeze(1)
        return self.mlp(x + self.out(mixed))


SMALL_MODELS = {
    "even": lambda: mlp(16, 16, 16, 16, 16, 16, 16),
    "uneven": lambda: mlp(16, 64, 8, 48, 24, 96, 8),
    "residual": lambda: nn.Sequential(Residual(16, 64), mlp(16, 40, 8)),
}


@instantiate_parametrized_tests
class TestPeakAware(BudgetTestCase):
    def test_budget_one_is_the_default_plan(self):
        model, inputs = WORKLOADS["residual"]()
        steps = [run_step(model, inputs, 1.0, name) for name in ("dp", "peak_aware")]
        self.assertEqual(*(str(step.backward_graphs[0]) for step in steps))

    @parametrize(
        "workload",
        [subtest(x, decorators=[slowTest] * (x != "unet")) for x in WORKLOADS],
    )
    def test_budgets_interpolate_the_measured_peak(self, workload):
        workload = WORKLOADS[workload]()
        budgets = (0.0, 0.3, 0.6, 1.0)
        plans, peaks = zip(*(plan(workload, budget) for budget in budgets))
        self.assertLess(peaks[0], 0.9 * peaks[-1])
        for budget, peak in zip(budgets, peaks):
            self.assertLess(peak, 1.03 * (peaks[0] + budget * (peaks[-1] - peaks[0])))
        flops = [summary.recomputed_flops for summary in plans]
        self.assertEqual(flops, sorted(flops, reverse=True))

    def test_lowest_peak_is_no_higher_than_checkpointing_each_layer(self):
        model, inputs = WORKLOADS["residual"]()

        def by_hand():
            x = inputs[0]
            for layer in model:
                x = checkpoint(layer, x, use_reentrant=False)
            x.square().mean().backward()

        _, measured = plan((model, inputs), 0.0)
        self.assertLessEqual(measured, peak_bytes(by_hand))

    @slowTest
    def test_another_layer_adds_only_its_input_to_the_lowest_peak(self):
        x = torch.randn(64, 128, 32)
        model = nn.Sequential(*(TransformerLayer() for _ in range(12)))
        shallow, deep = (
            plan((model[:n], [x]), 0.0, activation_memory_tiling=False)[1]
            for n in (4, 12)
        )
        self.assertLessEqual(deep - shallow, (12 - 4) * x.nbytes)

    @parametrize("name", SMALL_MODELS)
    def test_search_is_close_to_exhaustive_search(self, name):
        graph = trace_buffer_graph(SMALL_MODELS[name](), [torch.randn(512, 16)])
        flops = [count_flops(op.node) for op in graph.ops]
        free = [i for i, b in enumerate(graph.buffers) if b.saveable and b.nbytes > 4]
        oracle = LivenessModel(graph, (), flops)
        outcomes = {(oracle.peak_bytes(), oracle.recompute_cost)}
        for code in range(1, 2 ** len(free)):  # A Gray code: one change per subset.
            oracle.toggle([free[(code & -code).bit_length() - 1]])
            outcomes.add((oracle.peak_bytes(), oracle.recompute_cost))
        lowest, highest = min(outcomes)[0], min(p for p, cost in outcomes if not cost)

        for share in (0, 0.25, 0.5, 0.75, 1):
            planner = SavedSetSearch(graph, count_flops)
            reached = planner.minimize_peak()
            self.assertEqual(reached, lowest, rtol=0.02, atol=0)
            limit = reached + int(share * (highest - reached)) + 4  # And the loss.
            planner.spend(limit)
            oracle.set_saved(planner.model.kept())
            self.assertLessEqual(oracle.peak_bytes(), limit)
            best = min(cost for peak, cost in outcomes if peak <= limit)
            forward = sum(n for n, op in zip(flops, graph.ops) if op.in_forward)
            self.assertLessEqual(oracle.recompute_cost, best + 0.05 * forward)

    @parametrize(
        "backend,slack",
        [("aot_eager", 1.03), subtest(("inductor", 1.1), decorators=[slowTest])],
    )
    def test_lowest_peak_in_the_error_is_a_limit_that_holds(self, backend, slack):
        workload = WORKLOADS["tied_logits"]()
        with self.assertRaisesRegex(BackendCompilerFailed, "lowest peak") as raised:
            plan(workload, limit="1KiB", backend=backend)
        lowest = int(re.search(r"graph is (\d+) bytes", str(raised.exception))[1])
        summary, measured = plan(workload, limit=lowest, backend=backend)
        self.assertLessEqual(summary.predicted_peak_bytes, lowest)
        self.assertLessEqual(measured, slack * lowest)

    def test_knapsack_that_does_not_lower_the_peak_names_this_solver(self):
        with self.assertLogs(report.log) as logs:
            plan_and_measure(*WORKLOADS["residual"](), 0.0)
        self.assertIn("'peak_aware'", logs.output[0])

    @slowTest
    def test_tighter_of_budget_and_limit_wins(self):
        workload = WORKLOADS["residual"]()
        low, high = (plan(workload, b)[0].predicted_peak_bytes for b in (0.1, 0.8))
        self.assertLess(low, high)
        self.assertLessEqual(plan(workload, 0.1, high)[0].predicted_peak_bytes, low)
        self.assertLessEqual(plan(workload, 0.8, low)[0].predicted_peak_bytes, low)

    def test_dynamic_shapes_plan_at_their_hints_without_guards(self):
        model, inputs = SMALL_MODELS["residual"](), [torch.randn(512, 16)]
        _, static = plan((model, inputs), 0.0)
        dynamic = plan((model, inputs), 0.0, dynamic=True)[1]
        self.assertEqual(dynamic, static, atol=0, rtol=0.03)
        compiled = torch.compile(model, backend="aot_eager", dynamic=True)
        with budget_config(0.2, "peak_aware"):
            compiled(torch.randn(100, 16)).sum().backward()
            with torch.compiler.set_stance("fail_on_recompile"):
                compiled(torch.randn(300, 16)).sum().backward()

    @parametrize("backend", ["aot_eager", subtest("inductor", decorators=[slowTest])])
    def test_dropout_gives_the_gradients_of_budget_one(self, backend):
        model = Stack(lambda x: F.dropout(x, 0.25).sin(), depth=4)
        inputs = [torch.randn(256, 16, requires_grad=True)]
        self.assertSameStep(
            run_step(model, inputs, 0.0, "peak_aware", backend),
            run_step(model, inputs, backend=backend),
        )


@instantiate_parametrized_tests
class TestPeakLimit(BudgetTestCase):
    def test_sizes_are_read_exactly(self):
        for value, nbytes in [
            ("12GiB", 12 * 2**30),
            ("1.5 GB", 1_500_000_000),
            (" 0.1gb ", 100_000_000),
            ("64 MiB", 64 * 2**20),
            ("4096", 4096),
            (4096, 4096),
            (8e9, 8_000_000_000),
        ]:
            self.assertEqual(parse_bytes(value), nbytes, atol=0, rtol=0)

    def test_bad_sizes_are_refused(self):
        for value in ("", "12G", "GiB", "-1GB", "1,5 GB", "1.5", 0.5, 0, -1, True):
            with self.assertRaisesRegex(ValueError, f"got {re.escape(repr(value))}"):
                parse_bytes(value)

    def test_bad_limit_names_the_setting(self):
        with self.assertRaisesRegex(BackendCompilerFailed, "peak_limit: .*'lots'"):
            plan((Stack(), [torch.randn(8, 16)]), limit="lots")

    @parametrize("budget", [0.5, 1.0])
    def test_limit_with_another_solver_names_this_one(self, budget):
        inputs = [torch.randn(8, 16)]
        with self.assertRaisesRegex(BackendCompilerFailed, "'peak_aware'.*'dp'"):
            run_step(Stack(), inputs, budget, activation_memory_peak_limit="1GiB")

    @config.patch(
        enable_autograd_cache=True, activation_memory_budget_solver="peak_aware"
    )
    @torch._inductor.config.patch(fx_graph_cache=True)
    def test_limit_is_in_the_cache_key(self):
        def is_hit(limit):
            torch._dynamo.reset()
            counters.clear()
            with config.patch(activation_memory_peak_limit=limit):
                model = torch.compile(nn.Linear(4, 4, bias=False))
                model(torch.ones(8, 4)).sum().backward()
            return counters["aot_autograd"]["autograd_cache_hit"] > 0

        with fresh_cache():
            hits = [is_hit(limit) for limit in ("1GiB", "1GiB", "2GiB")]
        self.assertEqual(hits, [False, True, False])


if __name__ == "__main__":
    run_tests()
