# Owner(s): ["module: functorch"]
"""A run compiles and searches as little as it can, and its first steps are still safe."""

import contextlib
import gc
import random
import weakref
from unittest import mock

from ac_common_limit import MemoryLimitTestCase, Model, train

import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._functorch._activation_checkpointing import problem
from torch._functorch._activation_checkpointing.search.frontier import FrontierSearch
from torch.compiler._cache import CacheArtifactManager
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
)
from torch.utils.memory_limit import MemoryLimit


MiB = 2**20


@contextlib.contextmanager
def counting_searches():
    searched = []

    def counted(name):
        def search(self, *args, real=getattr(FrontierSearch, name)):
            searched.append(self.problem.graph_key)
            return real(self, *args)

        return mock.patch.object(FrontierSearch, name, search)

    with counted("within"), counted("leanest"), counted("sweep"):
        yield searched


def start(nbytes=4 * MiB, backend="aot_eager", **options):
    """As a new process would. Return the run, and the graph of each search."""
    torch._dynamo.reset()
    model = torch.compile(Model(depth=3, **options), backend=backend)
    with counting_searches() as searched:
        return train(model, [1024] * 4, MemoryLimit(nbytes)), searched


@torch.library.custom_op("test_ac_start::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    return x * random.random()


jitter.register_fake(torch.empty_like)
jitter.register_autograd(lambda _, gradient: gradient)


class Stateful(nn.Module):
    """Running its forward twice would show."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.last = (
            nn.Linear(8, 8),
            nn.BatchNorm1d(8),
            nn.Linear(8, 8),
        )

    def forward(self, x):
        x = nn.functional.dropout(self.norm(self.first(x)))
        return self.last(jitter(x)).square().mean()


@torch._functorch.config.patch(enable_autograd_cache=True)
@instantiate_parametrized_tests
class TestStart(MemoryLimitTestCase):
    def test_with_memory_to_spare_nothing_is_searched(self):
        run, searched = start(2**30)
        self.assertEqual((run.compiles, searched), ([1, 0, 0, 0], []))

    def test_a_whole_step_is_compiled_once_under_a_tight_limit(self):
        run, _ = start()
        self.assertEqual(run.compiles, [1, 0, 0, 0])
        self.assertLessEqual(max(run.peaks), 4 * MiB)
        self.assertGreater(run.peaks[-1], 3.6 * MiB)

    @slowTest
    def test_the_first_step_holds_though_it_calls_the_graph_again(self):
        model, calls = torch.compile(Model(depth=3), backend="aot_eager"), nn.Module()
        calls.inner, calls.forward = model, lambda x: sum(model(x) for _ in range(3))
        run = train(calls, [1024] * 4, MemoryLimit(4 * MiB))
        self.assertLessEqual(max(run.peaks), 4 * MiB)

    def test_the_first_step_holds_though_eager_code_follows_the_graph(self):
        model = torch.compile(Model(depth=3), backend="aot_eager")
        outer = nn.Module()
        outer.inner = model
        outer.forward = lambda x: model(x) + torch.zeros(3 * MiB // 4).sum()
        run = train(outer, [1024] * 4, MemoryLimit(4 * MiB))
        self.assertLessEqual(max(run.peaks), 4 * MiB)

    def test_a_whole_graph_compiles_one_of_each_kind_of_layer(self):
        def run(depth, limit=None):
            torch._dynamo.reset()
            model = torch.compile(Model(depth=depth), backend="aot_eager")
            return train(model, [1024] * 5, limit)

        found = run(16, limit := MemoryLimit(10 * MiB))
        # The embedding, the layer and the head, and then two more plans at most.
        self.assertEqual(found.compiles[0], 3)
        self.assertLessEqual(sum(found.compiles), 5)
        self.assertRegex(str(limit), r"\[0/0\] +1 +18 ")
        self.assertLessEqual(max(found.peaks), 10 * MiB)
        self.assertGreater(found.peaks[-1], 9 * MiB)
        self.assertEqual(found.losses, train(Model(depth=16), [1024] * 5).losses)

    def test_a_graph_stays_whole_if_its_layers_inputs_would_fill_the_limit(self):
        model = torch.compile(Model(depth=8), backend="aot_eager")
        run = train(model, [1024] * 3, limit := MemoryLimit(4 * MiB))
        self.assertRegex(str(limit), r"\[0/0\] +1 +1 ")
        self.assertLessEqual(max(run.peaks), 4 * MiB)

    @torch._dynamo.config.patch(recompile_limit=1, fail_on_recompile_limit_hit=True)
    def test_dynamo_traces_once_for_all_plans(self):
        model = Model(depth=8)
        for layer in model.layers:
            layer.compile(backend="aot_eager")
        counters.clear()
        run = train(model, [1024] * 4, MemoryLimit(6 * MiB))
        self.assertGreater(sum(run.compiles[2:]), 0)
        self.assertEqual(counters["stats"]["unique_graphs"], 1)

    def test_code_for_a_later_plan_serves_only_the_sizes_that_it_assumed(self):
        short, compiled = [], []

        def backend(gm, inputs):
            run = torch._dynamo.lookup_backend("aot_eager")(gm, inputs)
            length = next(x for x in inputs if isinstance(x, torch.SymInt))
            assumes = bool(compiled) and bool(length < 1000)
            compiled.append(assumes)

            def noting(*args):
                short.extend(x for x in args if assumes and isinstance(x, int))
                return run(*args)

            return noting

        model = Model(depth=8)
        for layer in model.layers:
            layer.compile(backend=backend, dynamic=True)
        lengths = [900] * 4 + [1024, 1024, 900]
        run = train(model, lengths, MemoryLimit(6 * MiB))
        self.assertEqual(set(short) - {32}, {900})
        self.assertEqual(run.losses, train(Model(depth=8), lengths).losses)

    def test_running_forward_again_leaves_no_trace(self):
        def results(limit):
            model, x = Stateful(), torch.randn(64, 8)
            run = torch.compile(model, backend="aot_eager")
            random.seed(0)
            for _ in range(3):
                with limit:
                    loss = run(x)
                    loss.backward(retain_graph=True)
                    loss.backward()
            gradients = [parameter.grad for parameter in model.parameters()]
            return gradients, list(model.buffers()), torch.rand(1), random.random()

        actual = results(limit := MemoryLimit("1GiB"))
        self.assertEqual(actual, results(contextlib.nullcontext()), atol=0, rtol=0)
        self.assertIsNone(limit._controller.trained_graphs[0].lean)

    def test_identical_layers_are_searched_once(self):
        model = Model(depth=3)
        for index, layer in enumerate(model.layers):
            # Code of its own, with other names, makes it a graph of its own.
            scope = {"layer": layer}
            exec(
                f"def run(x{index}): return type(layer).forward(layer, x{index})", scope
            )
            layer.forward = torch.compile(scope["run"], backend="aot_eager")
        with counting_searches() as searched:
            train(model, [1024] * 3, limit := MemoryLimit(4 * MiB))
        self.assertEqual(len(limit._controller.trained_graphs), 3)
        self.assertEqual(len(set(searched)), 1)
        frontiers = limit._controller.frontiers.known.values()
        leans = sum(frontier.lean is not None for frontier in frontiers)
        self.assertEqual(len(searched), leans + sum(len(f.answers) for f in frontiers))
        self.assertLessEqual(leans, 2)  # The last one's output goes to eager code.

    def test_a_layers_frontier_comes_from_one_sweep(self):
        model = torch.compile(Model(depth=12), backend="aot_eager")
        train(model, [1024] * 3, limit := MemoryLimit(8 * MiB))
        frontiers = limit._controller.frontiers.known.values()
        (layers,) = (frontier for frontier in frontiers if frontier.samples)
        samples = sorted((x.phase_bytes.saved_bytes, -x.cost) for x in layers.samples)
        self.assertGreater(len(samples), 1)
        self.assertLess(samples[0][1], samples[-1][1])
        self.assertLessEqual(len(layers.answers), 4)

    @parametrize("breaks", [False, True])
    def test_a_restart_searches_nothing(self, breaks):
        cold, searched = start(breaks=breaks)
        self.assertTrue(searched)
        warm, searched = start(breaks=breaks)
        self.assertEqual(searched, [])
        self.assertEqual(warm.losses, cold.losses)
        self.assertEqual(warm.peaks[-1], cold.peaks[-1])
        self.assertLessEqual(max(warm.peaks), 4 * MiB)

    @slowTest
    def test_a_restart_under_inductor_compiles_nothing(self):
        start(3 * MiB, "inductor")
        counters.clear()
        run, _ = start(3 * MiB, "inductor")
        self.assertEqual(sum(run.compiles), 0)
        self.assertEqual(counters["aot_autograd"]["autograd_cache_miss"], 0)
        self.assertLessEqual(max(run.peaks), 3 * MiB)

        # The stored plan no longer fits, and there is no joint graph to search.
        ballast = torch.empty(MiB, dtype=torch.uint8)
        torch._dynamo.reset()
        run = train(torch.compile(Model(depth=3)), [1024] * 7, MemoryLimit(3 * MiB))
        self.assertLessEqual(max(run.peaks), 3 * MiB)
        self.assertGreater(run.peaks[-1], 2.6 * MiB)
        del ballast

    def test_a_stored_graph_is_traced_again_if_its_joint_graph_is_another(self):
        start()
        ballast = torch.empty(MiB, dtype=torch.uint8)
        described = problem.describe_graph
        with mock.patch.object(problem, "describe_graph", lambda x: [described(x)]):
            run, searched = start()
        self.assertTrue(searched)
        self.assertLessEqual(max(run.peaks), 4 * MiB)
        del ballast

    @slowTest
    def test_a_stored_plan_is_checked_against_the_step(self):
        start()
        ballast = torch.empty(MiB, dtype=torch.uint8)
        self.assertLessEqual(max(start()[0].peaks), 4 * MiB)
        del ballast

    @parametrize(
        "change", ["limit", "setting", "allocator", "model", "damage", "disabled"]
    )
    def test_an_entry_is_a_miss_after(self, change):
        start()
        for path in self.cache_dir.iterdir() if change == "damage" else ():
            path.write_bytes(path.read_bytes()[:-1] + b"!")
        allocator = {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:96"}
        with (
            mock.patch.dict("os.environ", allocator if change == "allocator" else {}),
            torch._functorch.config.patch(activation_memory_tiling=change != "setting"),
            torch.compiler.config.patch(force_disable_caches=change == "disabled"),
        ):
            nbytes = 4 * MiB - (change == "limit")
            run, searched = start(nbytes, width=32 + 8 * (change == "model"))
        self.assertTrue(searched)
        self.assertLessEqual(max(run.peaks), nbytes)

    def test_plans_travel_with_the_cache_artifacts(self):
        with CacheArtifactManager.with_fresh_cache():
            start()
            artifacts, _ = torch.compiler.save_cache_artifacts()
        for path in self.cache_dir.iterdir():
            path.unlink()
        torch.compiler.load_cache_artifacts(artifacts)
        self.assertEqual(start()[1], [])


class TestLeavesTheProcessAlone(MemoryLimitTestCase):
    def test_code_from_before_still_runs_outside(self):
        model = torch.compile(Model(depth=3), backend="aot_eager")
        before = train(model, [1024] * 2).peaks[-1]
        train(model, [1024] * 3, MemoryLimit(3 * MiB))
        with torch._dynamo.config.patch(error_on_recompile=True):
            self.assertEqual(train(model, [1024] * 2).peaks[-1], before)

    @slowTest
    @torch._dynamo.config.patch(recompile_limit=1, fail_on_recompile_limit_hit=True)
    def test_plans_take_none_of_the_users_recompiles(self):
        model = torch.compile(Model(depth=2, breaks=True), backend="aot_eager")
        for nbytes in (3 * MiB, 2 * MiB):
            run = train(model, [1024] * 4, MemoryLimit(nbytes))
            self.assertLessEqual(max(run.peaks), nbytes)
        self.assertGreater(train(model, [1024]).peaks[0], 3 * MiB)

    def test_a_limit_that_is_dropped_is_freed(self):
        model = torch.compile(Model(depth=1), backend="aot_eager")
        train(model, [64] * 3, limit := MemoryLimit("1GiB"))
        dispatcher = weakref.ref(limit._controller.dispatcher)
        del limit
        gc.collect()
        self.assertIsNone(dispatcher())


if __name__ == "__main__":
    run_tests()
