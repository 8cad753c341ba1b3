# Owner(s): ["module: functorch"]
"""Tiles along a size that data decides, as the rows of ``hidden[mask]``."""

import contextlib

from ac_common import budget_config
from ac_common_limit import MemoryLimitTestCase
from activation_benchmark.total import total_peak

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._functorch._activation_checkpointing.plan import register_plan_observer
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
)
from torch.utils.memory_limit import MemoryLimit


ROWS, WORDS = 512, 2048
LOGITS_BYTES = 4 * ROWS * WORDS
# The first batches have few labels, and must not decide the plan.
COUNTS = 20, 20, 20, 0, 1, 333, ROWS


def cross_entropy(head, x, labels, mask):
    return F.cross_entropy(head(x[mask]), labels[mask])


def mean_of_all(head, x, labels, mask):
    """Its gradient is divided by the count."""
    return head(x[mask]).tanh().mean()


def log_probs(head, x, labels, mask):
    """A result for each row, which is squared, so backward has a loop of its own."""
    rows = mask.flatten().nonzero()[:, 0]
    logits = head(x.flatten(0, 1)[rows])
    picked = logits.log_softmax(-1)[torch.arange(len(rows)), labels.flatten()[rows]]
    return picked.sum().square() / ROWS**2


def two_selections(head, x, labels, mask):
    return cross_entropy(head, x, labels, mask) + head(x[~mask]).cos().mean()


class Selecting(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.body, self.head, self.loss = nn.Linear(8, 8), nn.Linear(8, WORDS), loss

    def forward(self, x, labels, mask):
        return self.loss(self.head, self.body(x).tanh(), labels, mask)


def batch(count, rows=ROWS):
    x, labels = torch.randn(4, rows // 4, 8), torch.randint(WORDS, (4, rows // 4))
    return x, labels, torch.randperm(rows).view(4, -1) < count


def slow(value):
    name = getattr(value, "__name__", value)
    return subtest(value, name=name, decorators=[slowTest])


@instantiate_parametrized_tests
class TestDataSizes(MemoryLimitTestCase):
    def peak_of_step(self, model, compiled, inputs, limit=None):
        def step(forward):
            return (loss := forward(*inputs)), torch.autograd.grad(loss, weights)

        weights, peaks = list(model.parameters()), []
        with total_peak(peaks), limit or contextlib.nullcontext():
            actual = step(compiled)
        self.assertEqual(actual, step(model), atol=1e-4, rtol=1e-3)
        return peaks[0]

    @parametrize("backend", ["aot_eager", slow("inductor")])
    @parametrize(
        "loss",
        [
            subtest(cross_entropy, name="cross_entropy"),
            subtest(mean_of_all, name="mean_of_all"),
            slow(log_probs),
            slow(two_selections),
        ],
    )
    def test_limit_holds_for_any_count_of_rows(self, backend, loss):
        model, limit = Selecting(loss), MemoryLimit(LOGITS_BYTES // 2)
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        for count in COUNTS:
            peak_bytes = self.peak_of_step(model, compiled, batch(count), limit)
            self.assertLessEqual(peak_bytes, LOGITS_BYTES // 2)

    @parametrize("backend", [slow("aot_eager"), slow("inductor")])
    def test_bound_follows_a_dynamic_size(self, backend):
        model, limit = Selecting(cross_entropy), MemoryLimit(LOGITS_BYTES // 2)
        compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
        for count, rows in [(20, ROWS)] * 3 + [(ROWS, ROWS), (0, 400), (400, 400)]:
            peak_bytes = self.peak_of_step(model, compiled, batch(count, rows), limit)
            self.assertLessEqual(peak_bytes, LOGITS_BYTES // 2)

    def test_what_has_room_at_a_dynamic_bound_is_not_recomputed(self):
        model, limit = Selecting(cross_entropy), MemoryLimit(4 * LOGITS_BYTES)
        compiled = torch.compile(
            model, backend="aot_eager", fullgraph=True, dynamic=True
        )
        with register_plan_observer((plans := []).append):
            for _ in range(3):
                self.peak_of_step(model, compiled, batch(20), limit)
        self.assertEqual(plans[-1].tiles, ())
        self.assertGreater(plans[-1].summary.predicted_peak_bytes, 2 * LOGITS_BYTES)

    @parametrize("backend", [slow("aot_eager"), slow("inductor")])
    def test_one_graph_serves_every_count_under_a_budget(self, backend):
        model, counter = Selecting(cross_entropy), CompileCounterWithBackend(backend)
        compiled = torch.compile(model, backend=counter, fullgraph=True)
        with budget_config(0.0, "peak_aware"):
            for count in COUNTS[2:]:
                peak_bytes = self.peak_of_step(model, compiled, batch(count))
                self.assertLess(peak_bytes, LOGITS_BYTES // 2)
        self.assertEqual(counter.frame_count, 1)

    @parametrize("backend", ["aot_eager", slow("inductor")])
    @torch.no_grad()
    def test_evaluation_keeps_the_limit(self, backend):
        model, limit = Selecting(cross_entropy), MemoryLimit(LOGITS_BYTES // 2)
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        for count in COUNTS[2:]:
            inputs, peaks = batch(count), []
            with total_peak(peaks), limit:
                actual = compiled(*inputs)
            self.assertEqual(actual, model(*inputs))
            self.assertLessEqual(peaks[0], LOGITS_BYTES // 2)


if __name__ == "__main__":
    run_tests()
