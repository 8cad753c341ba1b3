# Owner(s): ["module: functorch"]
import functools

from ac_common import budget_config, BudgetTestCase, run_step, Stack

import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
)
from torch.utils.checkpoint import (
    checkpoint,
    CheckpointPolicy,
    create_selective_checkpoint_contexts,
)


def attend(x, dropout_p):
    heads = x.view(1, 2, -1, 16)
    mixed = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=dropout_p)
    return mixed.reshape(x.shape)


@torch.library.custom_op(
    "test_ac::jitter", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,)
)
def jitter(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


@torch.library.custom_op("test_ac::next_ticket", mutates_args=())
def next_ticket(x: torch.Tensor) -> torch.Tensor:
    TICKETS.append(len(TICKETS) + 1)
    return torch.full_like(x, TICKETS[-1])


TICKETS = []
jitter.register_fake(torch.empty_like)
next_ticket.register_fake(torch.empty_like)
_register_effectful_op(torch.ops.test_ac.next_ticket.default, _EffectType.ORDERED)

RANDOM_OPS = {
    "dropout": lambda x: F.dropout(x, 0.25),
    "attention_dropout": lambda x: attend(x, 0.25),
    "randn": lambda x: x * torch.randn(x.shape),
    "bernoulli": lambda x: x * torch.empty_like(x).bernoulli_(0.5),
    "randperm": lambda x: x[torch.randperm(x.shape[0])],
    "rrelu": lambda x: F.rrelu(x, training=True),
    "stochastic_depth": lambda x: x * (torch.rand(x.shape[0], 1) < 0.5),
    "custom_op": lambda x: x * jitter(x.detach()),
    "inside_cond": lambda x: (
        x * torch.cond(x.sum() > 0, torch.rand_like, torch.randn_like, (x.detach(),))
    ),
}


class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys = nn.Buffer(torch.randn(16, 16))

    def forward(self, x):
        scores = x @ self.keys.clone()
        self.keys[:4] = x.detach()[:4]
        return scores


class MovingAverage(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Buffer(torch.randn(2, 16))

    def forward(self, x):
        centered = (x - self.mean[0]).sin()
        self.mean.lerp_(x.detach().mean(0), 0.5)
        return centered


class OverwritesItsInput(Stack):
    def forward(self, x, scale):
        out = super().forward(x * scale.exp())
        scale.add_(1)
        return out


MUTATING_MODELS = {
    "queue": lambda: nn.Sequential(Stack(depth=1), Queue(), Stack(depth=2)),
    "ema": lambda: nn.Sequential(Stack(depth=1), MovingAverage(), Stack(depth=2)),
    "batch_norm": lambda: Stack(nn.BatchNorm1d(16)),
    "spectral_norm": lambda: nn.Sequential(
        nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)), Stack(depth=2)
    ),
}


class Checkpointed(Stack):
    def __init__(self, between=lambda x: x, **kwargs):
        super().__init__(between)
        self.kwargs = kwargs

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False, **self.kwargs)


def save_matmuls(ctx, op, *args, **kwargs):
    if op is torch.ops.aten.addmm.default:
        return CheckpointPolicy.MUST_SAVE
    return CheckpointPolicy.PREFER_RECOMPUTE


@instantiate_parametrized_tests
class TestRecomputeRules(BudgetTestCase):
    def setUp(self):
        super().setUp()
        self.inputs = [torch.randn(32, 16, requires_grad=True)]

    def check_every_exit(self, model, inputs, expected, **kwargs):
        # Budget 0, the solver, an early return, and the aggressive default plan.
        for budget in (0.0, 0.3, 0.9):
            self.assertSameStep(run_step(model, inputs, budget, **kwargs), expected)
        step = run_step(model, inputs, aggressive_recomputation=True, **kwargs)
        self.assertSameStep(step, expected)

    @parametrize("op", RANDOM_OPS)
    def test_random_op_is_not_drawn_again(self, op):
        model = Stack(RANDOM_OPS[op], depth=2)
        self.check_every_exit(model, self.inputs, run_step(model, self.inputs))

    def test_random_op_is_not_drawn_again_when_there_are_no_items(self):
        model = Stack(RANDOM_OPS["randn"], depth=1)
        model.layers[0] = nn.Identity()
        step = run_step(model, self.inputs, 0.1)
        self.assertSameStep(step, run_step(model, self.inputs))

    @parametrize("op", ["dropout", "bernoulli"])
    def test_only_a_boolean_mask_is_saved(self, op):
        step = run_step(Stack(RANDOM_OPS[op]), self.inputs, 0.0)
        self.assertEqual(step.saved_bytes, [3 * 32 * 16])

    @parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
    def test_dropout_from_its_mask_is_equal_to_the_bit(self, dtype):
        model = Stack(lambda x: F.dropout(x, 0.3)).to(dtype)
        inputs = [torch.randn(32, 16, dtype=dtype)]
        step, expected = run_step(model, inputs, 0.0), run_step(model, inputs)
        self.assertEqual(step.gradients, expected.gradients, atol=0, rtol=0)

    @slowTest
    def test_inductor_saves_only_the_seeds(self):
        model = Stack(RANDOM_OPS["dropout"], depth=2)
        step = run_step(model, self.inputs, 0.0, backend="inductor")
        self.assertSameStep(step, run_step(model, self.inputs, backend="inductor"))
        given, saved = {t.data_ptr() for t in (*self.inputs, *model.parameters())}, []
        with (
            budget_config(0.0, "dp"),
            torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None),
        ):
            torch.compile(model)(*self.inputs)
        kept = [t for t in saved if t.data_ptr() not in given]
        self.assertEqual({t.dtype for t in kept}, {torch.int64})
        self.assertEqual(sum(t.numel() for t in kept), 2)

    def test_attention_without_dropout_stays_recomputable(self):
        step = run_step(Stack(lambda x: attend(x, 0.0)), self.inputs, 0.0)
        self.assertEqual(step.saved_bytes, [0])

    def test_random_op_inside_checkpoint_is_replayed(self):
        model = Checkpointed(RANDOM_OPS["dropout"])
        step = run_step(model, self.inputs, 0.0)
        self.assertEqual(step.count_in_backward("run_with_rng_state"), 3)
        self.assertSameStep(step, run_step(model, self.inputs))

    @parametrize("name", MUTATING_MODELS)
    @parametrize("keep_input_mutations", [True, False])
    def test_mutated_buffer_is_not_read_again(self, name, keep_input_mutations):
        model = MUTATING_MODELS[name]()
        eager = run_step(model, self.inputs, backend=None)
        self.check_every_exit(
            model, self.inputs, eager, keep_input_mutations=keep_input_mutations
        )

    @parametrize("budget", [0.0, 1.0])
    def test_mutated_buffer_is_not_read_again_under_inductor(self, budget):
        model = nn.Sequential(Queue(), MovingAverage())
        self.assertSameStep(
            run_step(model, self.inputs, budget, backend="inductor"),
            run_step(model, self.inputs, backend=None),
        )

    def test_mutated_input_is_not_read_again(self):
        model, inputs = OverwritesItsInput(), [*self.inputs, torch.randn(16)]
        self.check_every_exit(model, inputs, run_step(model, inputs, backend=None))

    def test_small_mutated_buffer_is_copied_rather_than_its_readers_saved(self):
        step = run_step(MUTATING_MODELS["ema"](), self.inputs, 0.0)
        self.assertLessEqual(step.saved_bytes[0], 2 * 16 * 4)

    @parametrize("budget", [0.0, 0.3, 0.9])
    def test_op_with_effects_runs_once(self, budget):
        TICKETS.clear()
        run_step(Stack(lambda x: x * next_ticket(x.detach())), self.inputs, budget)
        self.assertEqual(TICKETS, [1, 2, 3])

    @parametrize("budget", [0.0, 0.1])
    def test_must_save_is_not_recomputed(self, budget):
        contexts = functools.partial(create_selective_checkpoint_contexts, save_matmuls)
        step = run_step(Checkpointed(context_fn=contexts), self.inputs, budget)
        self.assertEqual(step.count_in_backward("addmm"), 0)
        self.assertEqual(step.saved_bytes, [3 * 32 * 16 * 4])


if __name__ == "__main__":
    run_tests()
