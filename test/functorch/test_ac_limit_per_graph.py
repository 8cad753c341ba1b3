# Owner(s): ["module: functorch"]
from ac_common_limit import MemoryLimitTestCase, Model, tokens
from activation_benchmark.measure import peak_bytes

import torch
from torch._dynamo.utils import counters
from torch._functorch import config
from torch._inductor.utils import fresh_cache
from torch.testing._internal.common_utils import run_tests
from torch.utils.checkpoint import checkpoint


LIMIT = 3 * 2**20
LOGGER = "torch._dynamo.activation_budget"


@config.patch(
    activation_memory_budget_solver="peak_aware",
    activation_memory_peak_limit=LIMIT,
    activation_memory_tiling=False,
)
class TestLimitPerGraph(MemoryLimitTestCase):
    def peak(self, model, ids):
        model(ids).backward()
        model.zero_grad()
        return peak_bytes(lambda: model(ids).backward())

    def test_limit_holds_for_a_longer_batch_than_a_dynamic_graph_was_planned_for(self):
        model = torch.compile(Model(depth=3), backend="aot_eager", dynamic=True)
        for length in (200, 1024, 200):
            self.assertLessEqual(self.peak(model, tokens(length)), 1.03 * LIMIT)

    def test_declared_range_is_planned_at_its_maximum(self):
        model = torch.compile(Model(depth=3), backend="aot_eager")
        for length in (200, 1024):
            torch._dynamo.mark_dynamic(ids := tokens(length), 0, min=2, max=1024)
            with torch._dynamo.config.patch(error_on_recompile=True):
                self.assertLessEqual(self.peak(model, ids), 1.03 * LIMIT)

    def test_graph_from_the_cache_serves_only_the_sizes_planned_for(self):
        def too_long_at_last(*lengths):
            torch._dynamo.reset()
            model = torch.compile(lambda x: x.sin().sum(), dynamic=True)
            for length in lengths:
                model(torch.zeros(length, requires_grad=True)).backward()

        counters.clear()
        with fresh_cache(), config.patch(enable_autograd_cache=True):
            too_long_at_last(1000)
            with self.assertRaisesRegex(RuntimeError, "lowest peak reachable"):
                too_long_at_last(1000, LIMIT)
        self.assertEqual(counters["aot_autograd"]["autograd_cache_hit"], 1)

    def test_several_calls_for_one_backward_warn_once(self):
        model = torch.compile(Model(depth=1), backend="aot_eager")
        with self.assertNoLogs(LOGGER):
            for _ in range(2):
                model(tokens(8)).backward()
                model(tokens(8))
        with self.assertLogs(LOGGER) as logs:
            sum(model(tokens(8)) for _ in range(3)).backward()
        self.assertEqual(len(logs.output), 1)
        self.assertIn("MemoryLimit", logs.output[0])

    def test_recompile_does_not_break_a_checkpoint_around_the_graph(self):
        def gradient(compiles):
            model = Model(depth=2)
            run = torch.compile(model, backend="aot_eager", disable=not compiles)
            losses = (checkpoint(run, tokens(n), use_reentrant=False) for n in (99, 50))
            sum(losses).backward()
            return model.table.weight.grad

        with config.patch(activation_memory_budget=0.1):
            self.assertEqual(gradient(True), gradient(False))

    def test_a_graph_does_not_yield_to_that_of_another_backend(self):
        def function(x):
            return x.sin().sum()

        counters.clear()
        for backend in ("eager", "aot_eager") * 3:
            torch.compile(function, backend=backend)(torch.ones(4, requires_grad=True))
        self.assertEqual(counters["stats"]["unique_graphs"], 2)

    def test_a_budget_leaves_dynamos_cache_in_its_own_order(self):
        def newest_first(budget):
            def double(x):
                return x + x

            with config.patch(activation_memory_budget=budget):
                train = torch.compile(lambda x: x.sin(), backend="aot_eager")
                train(torch.ones(4, requires_grad=True))
            for dtype in (torch.float32, torch.int64):
                torch.compile(double, backend="eager")(torch.ones(4, dtype=dtype))
            entries = torch._dynamo.eval_frame._debug_get_cache_entry_list(double)
            return [entry.compile_id.frame_compile_id for entry in entries]

        self.assertEqual(newest_first(0.5), [1, 0])


if __name__ == "__main__":
    run_tests()
