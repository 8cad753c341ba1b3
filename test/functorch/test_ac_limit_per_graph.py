# Owner(s): ["module: functorch"]
import torch
from torch._dynamo.utils import counters
from torch._functorch import config
from torch._inductor.utils import fresh_cache
from torch.testing._internal.common_memory_limit import (
    MemoryLimitTestCase,
    Model,
    tokens,
)
from torch.testing._internal.common_utils import run_tests
from torch.utils._activation_benchmark.measure import peak_bytes
from torch.utils.checkpoint import checkpoint


LIMIT = 3 * 2**20
LOGGER = "torch.utils._memory_limit.hooks"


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


if __name__ == "__main__":
    run_tests()
