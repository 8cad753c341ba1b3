# Owner(s): ["module: functorch"]
"""Custom ops without tags, which may or may not draw random numbers."""

import collections
import random
from unittest import mock

import numpy as np
from ac_common import BudgetTestCase, run_step, Stack

import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import nn, Tensor
from torch._higher_order_ops import generator_replay
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
)


SOURCES = {
    "torch": lambda shape: torch.randn(shape),
    "numpy": lambda shape: torch.from_numpy(np.random.randn(*shape)).float(),
    "python": lambda shape: torch.full(shape, random.random()),
}
CALLS = []


@torch.library.custom_op("test_ac::add_noise", mutates_args=())
def add_noise(x: Tensor, *, source: str = "torch") -> Tensor:
    return x + SOURCES[source](x.shape)


@torch.library.custom_op("test_ac::draw_two", mutates_args=())
def draw_two(like: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    return torch.rand_like(like), torch.rand(columns)


@torch.library.custom_op("test_ac::fill_untagged", mutates_args=("out",))
def fill_untagged(out: Tensor) -> None:
    out.uniform_()


@torch.library.custom_op("test_ac::dequantize", mutates_args=())
def dequantize(packed: Tensor, scale: Tensor) -> Tensor:
    CALLS.append(packed.stride())
    return (packed * scale).contiguous()


OWN = random.Random(0)
STATEFUL = {
    "always": lambda x: x + OWN.random(),
    "now_and_then": lambda x: x + (OWN.random() < 0.2),
    "small": lambda x: x * (1 + OWN.random() / 100),
    "rounding": lambda x: x * (1 + OWN.random() * 1e-7),
    "unwritten": lambda x: x.clone(),
}


@torch.library.custom_op("test_ac::stateful", mutates_args=())
def stateful(x: Tensor, *, kind: str) -> tuple[Tensor, Tensor]:
    scratch = torch.empty(2, dtype=torch.int64)
    if kind != "unwritten":
        scratch.zero_()
    elif not torch.are_deterministic_algorithms_enabled():
        scratch.fill_(OWN.getrandbits(32))  # What the allocator's block last held.
    return STATEFUL[kind](x), scratch


stateful.register_fake(lambda x, kind: (x.clone(), torch.empty(2, dtype=torch.int64)))
stateful.register_autograd(lambda ctx, gradient, _: gradient)
add_noise.register_fake(lambda x, source="torch": torch.empty_like(x))
add_noise.register_autograd(lambda ctx, gradient: gradient)
draw_two.register_fake(lambda like, n: (torch.empty_like(like), torch.empty(n)))
dequantize.register_fake(lambda packed, scale: scale.new_empty(packed.shape))


def with_two(x):
    factor, term = draw_two(x.detach(), x.shape[1])
    return x * factor + term


def with_filled(x):
    fill_untagged(noise := torch.empty_like(x))
    return x * noise


def in_cond(x):
    return x * torch.cond(x.sum() > 0, add_noise, add_noise, (x.detach(),))


USES = {
    "torch": lambda x: add_noise(x),
    "numpy": lambda x: add_noise(x, source="numpy"),
    "python": lambda x: add_noise(x, source="python"),
    "two_results": with_two,
    "fills_its_argument": with_filled,
    "in_cond": in_cond,
}


class Branches(nn.Module):
    """The traced order of its draws is not that of one tower after the other."""

    def __init__(self):
        super().__init__()
        self.left, self.right = Stack(depth=3).layers, Stack(depth=3).layers

    def forward(self, x):
        y = x
        for left, right in zip(self.left, self.right):
            x, y = add_noise(left(x)).tanh(), F.dropout(right(y), 0.2).tanh()
        return x * y


class Quantized(nn.Module):
    def __init__(self, transposed=False):
        super().__init__()
        self.packed = nn.Buffer(torch.randint(-8, 8, (64, 64), dtype=torch.int8))
        self.scale = nn.Buffer(torch.rand(64, 1) / 32)
        self.transposed = transposed

    def forward(self, x):
        packed = (self.packed + 1).T if self.transposed else self.packed
        return (x @ dequantize(packed, self.scale)).tanh()


def seeded_step(*args, **kwargs):
    """The step, and what each generator gives after it."""
    random.seed(0)
    np.random.seed(0)
    step = run_step(*args, **kwargs)
    return step, [draw((2,)) for draw in SOURCES.values()]


@instantiate_parametrized_tests
class TestCustomOps(BudgetTestCase):
    def check_against_eager(self, model, inputs, *settings, **options):
        expected, expected_next = seeded_step(model, inputs, backend=None)
        step, actual_next = seeded_step(model, inputs, *settings, **options)
        self.assertSameStep(step, expected)
        if options.get("backend") != "inductor":  # Compiling may draw.
            self.assertEqual(actual_next, expected_next)
        return step

    @parametrize("use", USES)
    @parametrize("solver", ["dp", "peak_aware"])
    def test_backward_sees_the_numbers_that_forward_drew(self, use, solver):
        model, inputs = Stack(USES[use], depth=4), [torch.randn(512, 16)]
        step = self.check_against_eager(model, inputs, 0.0, solver)
        if use != "in_cond":
            self.assertGreater(step.count_in_backward("run_with_generators"), 0)

    @slowTest
    @parametrize("use", ["torch", "two_results", "fills_its_argument"])
    def test_inductor_replays_too(self, use):
        model, inputs = Stack(USES[use], depth=2), [torch.randn(64, 16)]
        replay = mock.Mock(wraps=generator_replay.drawing_from)
        with mock.patch.object(generator_replay, "drawing_from", replay):
            self.check_against_eager(model, inputs, 0.0, backend="inductor")
        replay.assert_called()

    def test_op_that_is_recomputed_twice_is_replayed_twice(self):
        model, inputs = Stack(with_two, depth=16), [torch.randn(1024, 16)]
        step = self.check_against_eager(model, inputs, 0.0, "peak_aware")
        self.assertGreater(step.count_in_backward("run_with_generators"), 16)

    def test_draws_keep_their_order_when_branches_are_taken_apart(self):
        inputs = [torch.randn(2048, 16)]
        self.check_against_eager(Branches(), inputs, 0.0, "peak_aware")

    @parametrize("kind", STATEFUL)
    def test_a_replay_raises_if_the_op_has_state_of_its_own(self, kind):
        model = Stack(lambda x: stateful(x, kind=kind)[0], depth=12)
        inputs, message = [torch.randn(512, 16)], "stateful.*nondeterministic_seeded"
        OWN.seed(1)
        if kind in ("rounding", "unwritten"):
            self.check_against_eager(model, inputs, 0.0)
        else:
            self.assertRaisesRegex(RuntimeError, message, run_step, model, inputs, 0.0)

    def test_states_go_with_the_graph(self):
        run_step(Stack(USES["torch"]), [torch.randn(8, 16)], 0.0)
        self.assertEqual(
            generator_replay._records.keys(), set(generator_replay._hooked)
        )

    def test_ticket_may_be_copied_by_a_hook(self):
        model, inputs = Stack(USES["torch"]), [torch.randn(8, 16)]
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
            self.check_against_eager(model, inputs, 0.0)
            with (
                mock.patch.object(generator_replay, "_MOST_HOOKED", 0),
                mock.patch.object(generator_replay, "_hooked", collections.deque()),
                self.assertRaisesRegex(RuntimeError, "add_noise.* Give it the tag"),
            ):
                run_step(model, inputs, 0.0)

    def test_dequantized_weights_are_neither_saved_nor_copied(self):
        model = nn.Sequential(Quantized(), Quantized())
        inputs = [torch.randn(8, 64, requires_grad=True)]
        step = self.check_against_eager(model, inputs, 0.0)
        self.assertEqual(step.count_in_backward("run_with_generators"), 2)
        self.assertEqual(step.saved_bytes, [2 * 8])  # A ticket for each.

    @slowTest
    def test_inductor_gives_a_replay_the_strides_of_eager_mode(self):
        inputs = [torch.randn(8, 64, requires_grad=True)]
        CALLS.clear()
        self.check_against_eager(Quantized(True), inputs, 0.0, backend="inductor")
        self.assertEqual(CALLS, [(1, 64)] * 3)

    @slowTest
    @torch._inductor.config.patch({"triton.cudagraphs": True})
    def test_op_is_saved_where_the_backend_cannot_replay(self):
        model, inputs = Stack(USES["torch"], depth=2), [torch.randn(64, 16)]
        self.check_against_eager(model, inputs, 0.0, backend="inductor")

    def test_budget_one_leaves_the_op_as_it_is(self):
        step = run_step(Stack(USES["torch"]), [torch.randn(8, 16)])
        self.assertEqual(step.count_in_backward("generators"), 0)
        self.assertEqual(step.saved_bytes, [3 * 8 * 16 * 4])


if __name__ == "__main__":
    run_tests()
