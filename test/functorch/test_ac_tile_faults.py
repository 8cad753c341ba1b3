# Owner(s): ["module: functorch"]
"""What tiles must survive: the planner's errors, infinite gradients, and being watched."""

import warnings
from unittest import mock

from ac_common import BudgetTestCase
from ac_common_peak import Residual
from ac_common_tiles import batch, cross_entropy, LanguageModel, train
from activation_benchmark.measure import relative_error

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch._functorch._activation_checkpointing.tiles import (
    blocks,
    fallback,
    options,
    regions,
    tiler,
)
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
)
from torch.utils.flop_counter import FlopCounterMode


STAGES = {
    "blocks": (blocks, "_bottlenecks"),
    "finding": (regions.RegionFinder, "_members"),
    "ranking": (options.OptionFinder, "_rank"),
    "costing": (options.OptionFinder, "_overhead"),
    "tracing": (tiler, "trace_loop"),
    "building": (tiler, "TiledGraph"),
}


def failing(stage, when=lambda *args: True):
    owner, name = STAGES[stage]
    real = getattr(owner, name)

    def stand_in(*args):
        return {}[stage] if when(*args) else real(*args)

    return mock.patch.object(owner, name, stand_in)


class PostNorm(nn.Module):
    """A norm's output is kept, and it runs again for its statistics."""

    def __init__(self):
        super().__init__()
        self.project, self.mix = nn.Linear(32, 96), nn.Linear(32, 32)
        self.mlp = Residual(32, 128)

    def forward(self, x):
        heads = self.project(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, dropout_p=0.1)
        x = x + F.dropout(self.mix(mixed.transpose(1, 2).flatten(2)), 0.1)
        return F.layer_norm(self.mlp(F.layer_norm(x, (32,))), (32,))


@instantiate_parametrized_tests
class TestTileFaults(BudgetTestCase):
    def setUp(self):
        super().setUp()
        fallback.warn_once.cache_clear()

    def train_with_warnings(self, model, inputs):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            actual = train(model, inputs, 0.0)
        expected = train(model, inputs)
        self.assertLess(relative_error(actual.gradients, expected.gradients), 1e-5)
        (warning,) = (w for w in caught if w.category is fallback.TilingWarning)
        self.assertRegex(str(warning.message), r"KeyError at .*test_ac_tile_faults.py")
        return actual

    @parametrize("stage", STAGES)
    def test_an_error_costs_tiles_and_one_warning(self, stage):
        with failing(stage):
            actual = self.train_with_warnings(LanguageModel(), batch(4, 128))
        self.assertEqual(actual.tile_counts, [])

    def test_an_error_in_one_region_leaves_the_others(self):
        def is_the_mlp(finder, step, placements):
            return any("gelu" in str(placed.target) for placed in placements)

        model = LanguageModel()
        model.body = nn.Sequential(Residual(16, 128), nn.BatchNorm1d(128))
        with failing("finding", is_the_mlp):
            (plan,) = self.train_with_warnings(model, batch(4, 128)).plans
        tiled = {str(op.target) for loop in plan.tiles for op in loop.ops}
        self.assertIn("aten._log_softmax.default", tiled)
        self.assertNotIn("aten.gelu.default", tiled)

    def test_an_error_raises_in_tests(self):
        with (
            failing("finding"),
            self.assertRaisesRegex(BackendCompilerFailed, "KeyError"),
        ):
            train(LanguageModel(), batch(4, 128), 0.0)

    @slowTest
    @parametrize("shape", [(8, 256, 32), (64, 16, 32)])
    def test_steps_of_a_block_come_after_all_that_they_read(self, shape):
        model, found = nn.Sequential(PostNorm(), PostNorm()), []
        inputs, backward = [torch.randn(shape)], lambda y: y.sin().sum().backward()

        def recorded(program):
            found.append(blocks.Blocks(program))
            return found[-1]

        with mock.patch.object(tiler, "Blocks", recorded):
            actual = train(model, inputs, 0.0, backward=backward)
        expected = train(model, inputs, backward=backward)
        self.assertLess(relative_error(actual.gradients, expected.gradients), 1e-4)
        for block in found[0].all:
            for index, step in enumerate(block.steps):
                makers = set(found[0].program.producers(step))
                self.assertEqual(makers.intersection(block.steps[index:]), set())

    @parametrize("backend", ["aot_eager", subtest("inductor", decorators=[slowTest])])
    @parametrize("scale", [torch.inf, torch.nan])
    def test_batch_without_labels_gives_zeros_whatever_the_scale(self, backend, scale):
        def backward(loss):
            (loss * scale).backward()

        model = LanguageModel(lambda z, y: cross_entropy(z, y, reduction="sum"))
        ids, labels = batch(4, 256)
        inputs = [ids, torch.full_like(labels, -100)]
        actual = train(model, inputs, 0.1, backend, backward)
        self.assertEqual(len(actual.tile_counts), 1)  # Forward's, with the gradients.
        self.assertEqual(
            actual.gradients, list(map(torch.zeros_like, actual.gradients))
        )

        # With labels, a scaler must still see the overflow.
        actual = train(model, [ids, labels], 0.1, backend, backward)
        self.assertFalse(any(x.isfinite().all() for x in actual.gradients))

    @parametrize("backend", ["aot_eager", subtest("inductor", decorators=[slowTest])])
    def test_flop_counter_counts_what_backward_runs(self, backend):
        counts = []

        def backward(result):
            with FlopCounterMode(display=False) as counter:
                result.square().mean().backward()
            counts.append(counter.get_total_flops())

        # The counter has global module hooks, and is a dispatch mode.
        layers = nn.Linear(16, 256), nn.GELU(), nn.Dropout(), nn.Linear(256, 16)
        model, inputs = nn.Sequential(*layers), [torch.randn(1024, 16)]
        actual = train(model, inputs, 0.0, backend, backward)
        self.assertTrue(actual.tile_counts)
        # Three products give the gradients, and the first layer runs again.
        self.assertEqual(counts[0], 4 * (2 * 1024 * 16 * 256))


if __name__ == "__main__":
    run_tests()
