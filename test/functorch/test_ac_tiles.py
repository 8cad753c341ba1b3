# Owner(s): ["module: functorch"]
import copy
import functools
import re

from ac_common import budget_config
from ac_common_peak import Residual, WORKLOADS
from ac_common_tiles import (
    batch,
    cross_entropy,
    LanguageModel,
    train,
    VOCABULARY,
    WIDTH,
)
from activation_benchmark.measure import relative_error

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters
from torch._functorch import config
from torch._inductor.utils import fresh_cache
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
    TestCase,
)
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode


WEIGHTS = torch.linspace(0.5, 2, VOCABULARY)

LOSSES = {
    "mean": cross_entropy,
    "sum": functools.partial(cross_entropy, reduction="sum"),
    "none": functools.partial(cross_entropy, reduction="none"),
    "class_weights": functools.partial(cross_entropy, weight=WEIGHTS),
    "smoothing": functools.partial(cross_entropy, label_smoothing=0.1),
    "smoothing_weights": functools.partial(
        cross_entropy, label_smoothing=0.1, weight=WEIGHTS, reduction="sum"
    ),
    "classes_second": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "shifted": lambda z, y: cross_entropy(z[:, :-1], y[:, 1:]),
    "soft_cap": lambda z, y: cross_entropy(3 * (z / 3).tanh(), y),
    "z_loss": lambda z, y: cross_entropy(z, y) + z.logsumexp(-1).square().mean() / 8,
    "log_probs": lambda z, y: z.log_softmax(-1).gather(-1, y.abs()[..., None]).sum(1),
    "row_maxima": lambda z, y: z.amax(-1).sum() + z.norm(float("inf"), -1).sum(),
    "mean_of_all": lambda z, y: z.sigmoid().square().mean(),
}


def preference(logits, labels):
    chosen, rejected = LOSSES["log_probs"](logits, labels).chunk(2)
    return -F.logsigmoid((chosen - rejected) / 64)


# The gradient of a row depends on other rows.
POOLED = {
    "perplexity": lambda z, y: cross_entropy(z, y).exp(),
    "flooding": lambda z, y: (cross_entropy(z, y) - 2).abs() + z.square().mean(),
    "preference": lambda z, y: preference(z, y).mean(),
    "by_sequence": lambda z, y: (LOSSES["log_probs"](z, y) / 512).exp().mean(),
    "variance": lambda z, y: LOSSES["none"](z, y).var(),
    "balance": lambda z, y: z.softmax(-1).mean((0, 1)).square().sum(),
}


class Distilled(LanguageModel):
    def __init__(self, loss):
        super().__init__(loss)
        self.teacher = LanguageModel()
        self.teacher.body = nn.Sequential(*(Residual(WIDTH, WIDTH) for _ in range(3)))
        self.teacher.requires_grad_(False)

    def forward(self, ids, labels):
        return self.loss(self.logits(ids), self.teacher.logits(ids))


def kl_divergence(student, teacher):
    student, teacher = ((z / 2).flatten(0, 1) for z in (student, teacher))
    return F.kl_div(student.log_softmax(-1), teacher.softmax(-1), reduction="batchmean")


class Mixes(nn.Module):
    def forward(self, x):
        return x.cumsum(0).cumsum(1) / x[..., 0].numel()


class TwoHeads(LanguageModel):
    def __init__(self, ahead):
        super().__init__()
        self.ahead, self.second = ahead, nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids, labels):
        hidden = self.body(self.table(ids))
        later = self.second(hidden[:, : ids.shape[1] - self.ahead])
        loss = cross_entropy(self.head(hidden), labels)
        return loss + cross_entropy(later, labels[:, self.ahead :])


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(WIDTH, 2), nn.Linear(2, VOCABULARY))

    def forward(self, x):
        return self.base(x) + self.adapter(x)


class ClipsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-3, 1e-3) + gradient * gradient


class Attention(nn.Module):
    def __init__(self, kv_heads, masked):
        super().__init__()
        self.q, self.out = nn.Linear(32, 128), nn.Linear(128, 32)
        self.k, self.v = nn.Linear(32, 16 * kv_heads), nn.Linear(32, 16 * kv_heads)
        self.masked = masked

    def forward(self, x):
        q, k, v = (
            linear(x).unflatten(-1, (-1, 16)).transpose(1, 2)
            for linear in (self.q, self.k, self.v)
        )
        at = torch.arange(x.shape[1])
        mask = (at[:, None] - at).abs() < 9 if self.masked else None
        mixed = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=not self.masked, enable_gqa=True
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


def convolutions(norm):
    return nn.Sequential(
        nn.Conv2d(16, 64, 3, padding=1),
        norm,
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(64, 16, 1),
    )


LAYERS = {
    "mlp": lambda: (Residual(16, 256), (3, 171, 16)),
    "attention_by_batch": lambda: (Attention(8, False), (16, 32, 32)),
    "attention_by_head": lambda: (Attention(4, False), (1, 512, 32)),
    "attention_by_query": lambda: (Attention(1, True), (1, 1021, 32)),
    "convolution": lambda: (convolutions(nn.GroupNorm(4, 64)), (9, 16, 32, 32)),
    "batch_norm": lambda: (convolutions(nn.BatchNorm2d(64)), (8, 16, 32, 32)),
}


def uneven_backward(result):
    """An upstream gradient that is not 1, and differs by element."""
    result.backward(torch.linspace(3, -2, result.numel()).view_as(result))


class TilesTestCase(TestCase):
    def assertTiled(self, model, inputs, share=0.5, expected=None, **kwargs):
        """The step is eager's, or ``expected``, in at most ``share`` of its memory."""
        expected = expected or train(model, inputs, backward=uneven_backward)
        actual = train(model, inputs, share / 8, backward=uneven_backward, **kwargs)
        self.assertTrue(actual.tile_counts)
        self.assertEqual(actual.result, expected.result, atol=1e-5, rtol=1e-4)
        self.assertLess(relative_error(actual.gradients, expected.gradients), 1e-5)
        self.assertLess(actual.peak_bytes, share * expected.peak_bytes)
        return actual


@instantiate_parametrized_tests
class TestTiledLosses(TilesTestCase):
    def assertNoWholeLogits(self, model):
        ids, labels = batch(4, 256)
        peak_bytes = self.assertTiled(model, [ids, labels], share=0.2).peak_bytes
        self.assertLess(peak_bytes, 4 * ids.numel() * VOCABULARY / 2)

    @parametrize("loss", LOSSES)
    def test_loss_is_eagers(self, loss):
        # Neither count of rows divides, and some tiles hold only ignored labels.
        self.assertTiled(LanguageModel(LOSSES[loss]), batch(7, 101))

    @slowTest
    @parametrize("sequences,dynamic", [(1, False), (2, False), (2, True)])
    def test_shifted_logits_are_tiled_by_token(self, sequences, dynamic):
        def loss(logits, labels):
            logits = (logits / 3).tanh()
            return LOSSES["shifted"](logits, labels) + logits[:, :-1].square().mean()

        model = LanguageModel(loss)
        self.assertTiled(model, batch(sequences, 700), share=0.1, dynamic=dynamic)

    @slowTest
    @parametrize("loss", POOLED)
    def test_loss_that_pools_rows_before_it_bends(self, loss):
        self.assertNoWholeLogits(LanguageModel(POOLED[loss]))

    def test_head_is_not_recomputed_for_a_function_of_the_mean_loss(self):
        (plan,) = train(LanguageModel(POOLED["perplexity"]), batch(4, 128), 0.1).plans
        self.assertTrue(plan.tiles)
        self.assertLess(plan.summary.recomputed_flops, plan.summary.forward_flops / 2)

    def test_rows_as_many_as_the_width_and_the_vocabulary(self):
        self.assertTiled(LanguageModel(), batch(WIDTH, VOCABULARY // WIDTH))

    @parametrize("loss", ["mean", "sum", "class_weights"])
    def test_batch_of_only_ignored_labels(self, loss):
        ids, labels = batch(4, 128)
        self.assertTiled(LanguageModel(LOSSES[loss]), [ids, labels.fill_(-100)])

    @parametrize("loss", [kl_divergence, F.mse_loss], name_fn=lambda f: f.__name__)
    def test_distillation(self, loss):
        self.assertTiled(Distilled(loss), batch(4, 128))

    def test_students_logits_do_not_live_through_the_teacher(self):
        # That backward is not linear, so nothing ties the head to its gradients.
        model = Distilled(lambda z, soft: kl_divergence(ClipsGradient.apply(z), soft))
        model.teacher.body.insert(1, Mixes())
        self.assertNoWholeLogits(model)

    def test_logits_that_the_gradient_reads_through_other_ops(self):
        def loss(student, teacher):
            targets = teacher.softmax(-1).flatten(0, 1)
            return F.cross_entropy(student.flatten(0, 1), targets)

        model = Distilled(loss)
        model.teacher.body = nn.Identity()
        self.assertNoWholeLogits(model)

    @slowTest
    @parametrize("ahead", [0, 32])
    def test_two_heads(self, ahead):
        self.assertNoWholeLogits(TwoHeads(ahead))

    @parametrize("backend", ["aot_eager", subtest("inductor", decorators=[slowTest])])
    def test_contrastive_loss_over_rows_and_columns(self, backend):
        class Towers(nn.Linear):
            def forward(self, pairs):
                left, right = F.normalize(super().forward(pairs), dim=-1)
                scores = left @ right.T * self.bias[0].exp()
                labels = torch.arange(len(scores))
                return sum(F.cross_entropy(x, labels) for x in (scores, scores.T))

        self.assertTiled(Towers(8, 8), [torch.randn(2, 512, 8)], 0.3, backend=backend)

    def test_maximum_of_all_is_found_again_in_backward(self):
        model = LanguageModel(lambda z, y: cross_entropy(z / z.max(), y))
        self.assertTiled(model, batch(3, 203), share=1)

    def test_tied_head(self):
        model = LanguageModel()
        model.head.weight = model.table.weight
        self.assertTiled(model, batch(4, 128))

    @slowTest
    @parametrize("scaled", [False, True])
    def test_tied_gradients_are_added_without_a_table_more(self, scaled):
        model, inputs = LanguageModel(), batch(1, 16)
        padding = inputs[0][0, -1].item()
        model.table = nn.Embedding(8192, WIDTH, padding, scale_grad_by_freq=scaled)
        # With these gradients, the peak is at the end of backward.
        model.body = nn.Sequential(*(Residual(WIDTH, 1024) for _ in range(8)))
        model.head = nn.Linear(WIDTH, 8192)
        model.head.weight = model.table.weight
        actual, expected = (train(model, inputs, budget) for budget in (0.0, None))
        self.assertEqual(actual.gradients, expected.gradients)
        extra = actual.peak_bytes - sum(p.nbytes for p in model.parameters())
        self.assertLess(extra / model.table.weight.nbytes, 1.5 if scaled else 0.5)

    def test_frozen_head_gets_no_gradient_buffer(self):
        model = LanguageModel()
        model.head.requires_grad_(False)
        (plan,) = self.assertTiled(model, batch(4, 128)).plans
        sizes = [
            result.meta["val"].numel()
            for loop in plan.tiles
            for result in loop.body.graph.output_node().args[0]
        ]
        self.assertLess(max(sizes), model.head.weight.numel())

    def test_head_with_an_adapter(self):
        model = LanguageModel()
        model.head = Adapted(model.head)
        self.assertTiled(model, batch(4, 128))

    @parametrize("dtype", [torch.float32, torch.float16])
    def test_head_is_recomputed_only_where_a_loss_scale_may_come(self, dtype):
        model = LanguageModel(lambda z, y: cross_entropy(z.float(), y)).to(dtype)
        (plan,) = train(model, batch(4, 128), 0.2).plans
        share = plan.summary.recomputed_flops / plan.summary.forward_flops
        self.assertTrue(plan.tiles)
        self.assertEqual(share > 0.5, dtype == torch.float16)

    def test_backward_that_is_not_linear_gets_the_real_gradient(self):
        model = LanguageModel(lambda z, y: cross_entropy(ClipsGradient.apply(z), y))
        self.assertTiled(model, batch(4, 128))

    def test_second_backward(self):
        def twice(loss):
            loss.backward(retain_graph=True)
            (2 * loss).backward()

        model, inputs = LanguageModel(), batch(4, 128)
        actual, expected = (
            train(model, inputs, b, backward=twice) for b in (0.1, None)
        )
        self.assertTrue(actual.tile_counts)
        self.assertEqual(actual.gradients, expected.gradients)


@torch.library.custom_op("test_ac_tiles::center", mutates_args=())
def center(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean((0, 1))


center.register_fake(torch.empty_like)
center.register_autograd(lambda ctx, gradient: center(gradient))


@instantiate_parametrized_tests
class TestTiles(TilesTestCase):
    @parametrize("layer", LAYERS)
    def test_layer_is_eagers(self, layer):
        model, shape = LAYERS[layer]()
        self.assertTiled(model, [torch.randn(shape)], share=0.75)

    def test_write_to_a_tile_does_not_copy_the_whole(self):
        class Overwrites(nn.Linear):
            def forward(self, x):
                x = x.slice_scatter(self.bias.expand(len(x), -1), 1, 0, 2)
                return super().forward(x.tanh())

        self.assertTiled(Overwrites(512, 2), [torch.randn(1024, 512)], share=0.2)

    @slowTest
    def test_backward_reads_a_dynamic_stride_of_a_recomputed_tensor(self):
        class Overwrites(nn.Sequential):
            def forward(self, x, labels):
                hidden = self[0](x)
                x = hidden.clone()
                x[..., :4] = hidden[..., 4:8].sin()
                logits = self[1](x.tanh())
                return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

        model = Overwrites(nn.Linear(16, 16), nn.Linear(16, 96))
        inputs = [torch.randn(5, 331, 16), torch.randint(96, (5, 331))]
        actual, expected = train(model, inputs, 0.0, dynamic=True), train(model, inputs)
        self.assertTrue(actual.tile_counts)
        self.assertLess(relative_error(actual.gradients, expected.gradients), 1e-5)

    def test_checkpointed_layers(self):
        model = LanguageModel(
            lambda z, y: checkpoint(cross_entropy, z.tanh(), y, use_reentrant=False)
        )
        self.assertTiled(model, batch(4, 128))

    @slowTest
    def test_only_as_far_as_the_limit_needs(self):
        model, inputs = LanguageModel(), batch(8, 256)
        default = train(model, inputs, 1.0).peak_bytes
        counts = []
        for share in (1.01, 0.6, 0.2, 0.08):
            limit = int(share * default)
            step = train(model, inputs, 1.0, activation_memory_peak_limit=limit)
            self.assertLessEqual(step.peak_bytes, 1.03 * limit)
            counts.append(max(step.tile_counts, default=1))
        self.assertEqual(counts, [1, 2, 8, 32])

    def test_no_tiles_where_recomputing_a_little_is_enough(self):
        model, inputs = WORKLOADS["residual"]()
        self.assertFalse(
            train(model, inputs, 0.6, backward=uneven_backward).tile_counts
        )

    def test_setting_turns_tiles_off(self):
        model, inputs = LanguageModel(), batch(4, 128)
        step = train(model, inputs, 0.0, activation_memory_tiling=False)
        self.assertFalse(step.tile_counts)
        limit = 2 * train(model, inputs, 0.1).peak_bytes
        with self.assertRaisesRegex(BackendCompilerFailed, "activation_memory_tiling"):
            options = {"activation_memory_peak_limit": limit}
            train(model, inputs, 1.0, activation_memory_tiling=False, **options)

    def test_equal_layers_share_their_bodies(self):
        model = nn.Sequential(*(Residual(16, 256) for _ in range(8)))
        (plan,) = self.assertTiled(model, [torch.randn(1024, 16)], share=0.2).plans
        self.assertGreaterEqual(len(plan.tiles), 16)
        self.assertLessEqual(len({loop.body for loop in plan.tiles}), 6)

    @slowTest
    def test_dynamic_sizes_need_no_recompile(self):
        model = LanguageModel(LOSSES["z_loss"])
        eager = copy.deepcopy(model)
        self.assertTiled(model, batch(5, 128), dynamic=True)
        compiled = torch.compile(model, backend="aot_eager", dynamic=True)
        with budget_config(0.0, "peak_aware"):
            compiled(*batch(5, 128))
            for inputs in (batch(5, 128), batch(3, 301), batch(2, 3)):
                with torch.compiler.set_stance("fail_on_recompile"):
                    compiled(*inputs).backward()
                eager(*inputs).backward()
        for actual, expected in zip(model.parameters(), eager.parameters()):
            self.assertEqual(actual.grad, expected.grad)

    def test_dispatch_modes_see_the_ops_of_every_tile(self):
        counter = FlopCounterMode(display=False)

        def counted(loss):
            with counter:
                uneven_backward(loss)

        model, inputs = LanguageModel(LOSSES["none"]), batch(4, 128)
        train(model, inputs, backward=counted)
        eager = counter.get_total_flops()
        (plan,) = train(model, inputs, 0.1, backward=counted).plans
        self.assertEqual(
            counter.get_total_flops(), eager + plan.summary.recomputed_flops
        )

    @slowTest
    @config.patch(enable_autograd_cache=True, activation_memory_budget=0.1)
    @config.patch(activation_memory_budget_solver="peak_aware")
    @torch._inductor.config.patch(fx_graph_cache=True)
    def test_loops_come_back_from_the_cache(self):
        weight, x = torch.randn(4, 512, requires_grad=True), torch.randn(512, 4)

        def step():
            torch._dynamo.reset()
            counters.clear()
            loss = torch.compile(lambda: (x @ weight).sin().sum())()
            return torch.autograd.grad(loss, weight)

        with fresh_cache():
            first, second = step(), step()
            self.assertEqual(counters["aot_autograd"]["autograd_cache_hit"], 1)
            with config.patch(activation_memory_tiling=False):
                untiled = step()
            self.assertEqual(counters["aot_autograd"]["autograd_cache_hit"], 0)
        self.assertEqual(first, second)
        self.assertEqual(first, untiled, atol=1e-3, rtol=1e-4)


class TestTilesInTheLog(TestCase):
    def log(self, loss, backward=torch.Tensor.backward):
        (plan,) = train(
            LanguageModel(loss), batch(4, 128), 0.1, backward=backward
        ).plans
        text = re.sub(r"\S+[/\\](\S+):\d+", r"\1", str(plan.summary))
        return text.partition("  in tiles:\n")[2]

    def test_regions_are_named_by_their_source(self):
        self.assertExpectedInline(
            self.log(cross_entropy),
            """\
    16 tiles in forward at ac_common_tiles.py: return self.head(self.body(self.table(ids)))""",
        )

    def test_tensor_that_is_returned(self):
        log = self.log(lambda z, y: (cross_entropy(z, y), z), lambda r: r[0].backward())
        self.assertRegex(
            log, r"not be tiled:\s+1.0 MiB .*head.*the function returns it"
        )

    def test_op_without_a_rule_ends_a_region(self):
        log = self.log(lambda z, y: cross_entropy(center(z), y))
        self.assertIn("test_ac_tiles.center.default has no rule for tiles", log)


if __name__ == "__main__":
    run_tests()
