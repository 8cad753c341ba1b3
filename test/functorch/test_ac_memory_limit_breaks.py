# Owner(s): ["module: functorch"]
import itertools
import logging

from ac_common_limit import MemoryLimitTestCase
from activation_benchmark.total import total_peak

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters
from torch._functorch._activation_checkpointing.compat import size_hint
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, ShapeEnv
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
)
from torch.utils.memory_limit import MemoryLimit


log = logging.getLogger(__name__)

BACKENDS = "aot_eager", subtest("inductor", decorators=[slowTest])
LOGITS_BYTES = 4 * 1024 * 2048


class Head(nn.Linear):
    def __init__(self, between=lambda logits: None):
        super().__init__(8, 2048)
        self.between = between

    def forward(self, x, labels):
        logits = super().forward(x)
        self.between(logits)
        return F.cross_entropy(logits, labels)


class MaskedHead(Head):
    def forward(self, x, labels):
        mask = labels % 4 != 0
        return F.cross_entropy(F.linear(x[mask], self.weight, self.bias), labels[mask])


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(8, 3)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 8))
            for _ in range(3)
        )

    def forward(self, x, labels):
        # Were the noise drawn again, backward would follow other routes.
        scores, out = self.router(x) + torch.rand(len(x), 3), x
        chosen = scores.topk(2).indices
        for number, expert in enumerate(self.experts):
            rows = (chosen == number).any(-1).nonzero()[:, 0]
            out = out.index_add(0, rows, expert(x[rows]) * scores[rows, number, None])
        return out.square().mean()


def warn(logits):
    log.warning("the logits have %s columns", logits.size(1))


def stop(logits):
    torch._dynamo.graph_break()


def batch():
    torch.manual_seed(0)
    return torch.randn(1024, 8), torch.randint(2048, (1024,))


@instantiate_parametrized_tests
class TestBreaks(MemoryLimitTestCase):
    def assertFits(self, model, nbytes, backend="aot_eager", steps=3):
        weights = list(model.parameters())
        expected = torch.autograd.grad(model(*batch()), weights)
        compiled, limit = torch.compile(model, backend=backend), MemoryLimit(nbytes)
        peaks = []
        for _ in range(steps):
            with total_peak(peaks), limit:
                actual = torch.autograd.grad(compiled(*batch()), weights)
            self.assertEqual(actual, expected, atol=1e-5, rtol=1e-3)
        self.assertLessEqual(max(peaks), nbytes)
        return limit

    def test_a_warning_is_logged_at_each_call_and_breaks_no_graph(self):
        with self.assertLogs(log) as logs:
            self.assertFits(Head(warn), LOGITS_BYTES // 2, steps=2)
        messages = [record.getMessage() for record in logs.records]
        self.assertEqual(messages, ["the logits have 2048 columns"] * 3)

    @parametrize(
        "model", [lambda: Head(warn), Mixture], name_fn=lambda m: m.__name__.strip("<>")
    )
    def test_outside_the_block_they_break_as_ever(self, model):
        counters.clear()
        torch.compile(model(), backend="eager")(*batch())
        self.assertTrue(counters["graph_break"] or counters["unimplemented"])

    @parametrize("backend", BACKENDS)
    def test_a_head_on_selected_rows_runs_in_tiles(self, backend):
        self.assertFits(MaskedHead(), LOGITS_BYTES // 2, backend)

    @parametrize("backend", BACKENDS)
    @torch._inductor.config.patch(fallback_random=True)
    def test_a_loop_over_experts_is_one_graph_and_keeps_its_routes(self, backend):
        limit = self.assertFits(Mixture(), 7 * 2**20, backend)
        self.assertRegex(str(limit), r"regions\nMixture.forward .*$")
        self.assertGreater(limit.recomputed_share, 0)

    @slowTest
    def test_experts_in_a_loop_run_in_tiles(self):
        # That is what one expert's GELU reads and writes, if it gets all rows.
        self.assertFits(Mixture(), 2 * 4 * 1024 * 512)

    def test_a_size_that_depends_on_data_is_planned_at_its_bound(self):
        with FakeTensorMode(shape_env=ShapeEnv()):
            rows = torch.empty(10**6, dtype=torch.bool).nonzero()
        self.assertEqual(size_hint(3 * rows.size(0)), 3 * 10**6)


def by_runs(x, mask):
    """As Qwen2-VL finds the images among its tokens."""
    kinds = x[mask][:, 0].gt(0).long().tolist()
    return x.sum() * len([kind for kind, _ in itertools.groupby(kinds)])


def has_data_sizes(graph):
    values = (node.meta.get("val") for node in graph.nodes)
    return bool(free_unbacked_symbols(list(filter(torch.is_tensor, values))))


# None can be traced for all counts of rows.
NEEDS_THE_COUNT = {
    "list": by_runs,
    "broadcast": lambda x, mask: (x * x[mask]).sum(),
    "expand": lambda x, mask: x[mask].expand(4, 8).sum(),
    "squeeze": lambda x, mask: x[mask.nonzero().squeeze()].sum(0).square().sum(),
}


@instantiate_parametrized_tests
class TestFallingBack(MemoryLimitTestCase):
    """A size is captured in a loop. What runs outside the block must still run."""

    def assertTrainsAsEager(self, part, backend="aot_eager"):
        layer, x = nn.Linear(8, 8), torch.randn(4, 8)

        def loss(mask):
            hidden, total = layer(x), 0
            for scale in (1, 2):
                total = total + scale * part(hidden, mask)
            return total

        compiled, limit = torch.compile(loss, backend=backend), MemoryLimit("1GiB")
        for rows in (4, 1):
            mask = torch.arange(4) < rows
            with limit:
                actual = torch.autograd.grad(compiled(mask), layer.weight)
            self.assertEqual(actual, torch.autograd.grad(loss(mask), layer.weight))

    @parametrize("name", NEEDS_THE_COUNT)
    def test_code_that_needs_the_count_of_rows_runs(self, name):
        self.assertTrainsAsEager(NEEDS_THE_COUNT[name])

    @parametrize("stage", ["partition_fn", "fw_compiler", "bw_compiler"])
    def test_a_backend_that_fails_on_such_a_size_gets_none(self, stage):
        stages = {
            "partition_fn": min_cut_rematerialization_partition,
            "fw_compiler": boxed_nop,
            "bw_compiler": boxed_nop,
        }
        refused = []

        def refusing(gm, *args, **kwargs):
            if has_data_sizes(gm.graph):
                refused.append(gm)
                raise NotImplementedError
            return stages[stage](gm, *args, **kwargs)

        backend = aot_autograd(**stages | {stage: refusing})
        self.assertTrainsAsEager(lambda x, mask: x[mask].square().sum(), backend)
        self.assertTrue(refused)

    @slowTest
    def test_so_does_inductor_if_it_fails_in_backward(self):
        refused = []

        def refusing(graph):
            names = (node.name for node in graph.find_nodes(op="placeholder"))
            if "tangents_1" in names and has_data_sizes(graph):
                refused.append(graph)
                raise NotImplementedError

        with torch._inductor.config.patch(post_grad_custom_post_pass=refusing):
            self.assertTrainsAsEager(lambda x, mask: x[mask].sin().sum(), "inductor")
        self.assertTrue(refused)

    def test_an_error_with_another_cause_is_raised(self):
        def broken(gm, inputs):
            raise NotImplementedError("not today")

        with self.assertRaisesRegex(BackendCompilerFailed, "not today"):
            self.assertTrainsAsEager(lambda x, mask: x.sin()[mask].sum(), broken)


class TestAdvice(MemoryLimitTestCase):
    def refusal(self, loss):
        with self.assertRaises(torch.OutOfMemoryError) as raised:
            with MemoryLimit(LOGITS_BYTES // 2):
                loss(*batch()).backward()
        return str(raised.exception)

    def test_a_break_is_named_with_the_tensor_that_crosses_it(self):
        self.assertRegex(
            self.refusal(torch.compile(Head(stop), backend="aot_eager")),
            r"A graph break .*\n +tensor: 8.0 MiB float32\[1024, 2048\] from .*\.py:\d+: .*\n"
            r" +break: .*breaks\.py:\d+: torch._dynamo.graph_break\(\)",
        )

    def test_a_returned_tensor_is_named(self):
        head = nn.Linear(8, 2048)
        logits_of = torch.compile(lambda x: head(x), backend="aot_eager")
        self.assertRegex(
            self.refusal(lambda x, y: F.cross_entropy(logits_of(x), y)),
            r"return the loss alone.\n +tensor: 8.0 MiB .*breaks\.py:\d+: logits_of = ",
        )

    def test_so_is_one_that_an_evaluation_returns(self):
        head = nn.Linear(8, 4096)
        logits_of = torch.compile(lambda x: head(x), backend="aot_eager")
        named = r"returns this tensor.*\n.*float32\[512, 4096\]"
        with self.assertRaisesRegex(torch.OutOfMemoryError, named):
            with torch.no_grad(), MemoryLimit(LOGITS_BYTES // 2):
                logits_of(torch.ones(512, 8))

    def test_eager_code_is_named(self):
        self.assertRegex(
            self.refusal(Head()),
            r"Eager code .*\n +tensor: 8.0 MiB .*breaks\.py:\d+: logits = super",
        )

    def test_weights_that_do_not_fit_blame_no_tensor(self):
        self.ballast = torch.empty(LOGITS_BYTES)
        self.assertNotIn(
            "tensor:", self.refusal(torch.compile(Head(), backend="aot_eager"))
        )


if __name__ == "__main__":
    run_tests()
