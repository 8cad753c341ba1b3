# Owner(s): ["module: functorch"]
"""Inputs that the caller overwrites between forward and backward."""

import contextlib

from ac_common import budget_config, run_step, Stack
from ac_common_limit import MemoryLimitTestCase

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
)
from torch.utils.memory_limit import MemoryLimit


HOLDERS = {
    "buffer": nn.Buffer,
    "attribute": lambda table: table,
    "frozen": lambda table: nn.Parameter(table, requires_grad=False),
    "trained": nn.Parameter,
}


class Quantizer(nn.Module):
    def __init__(self, holder, rows=32, is_heavy=False):
        super().__init__()
        self.encode, self.decode = Stack(depth=2), Stack(depth=2)
        self.table = HOLDERS[holder](torch.randn(rows, 16) / 4)
        # Gradients this large have a limit cut the graph into stages.
        self.banks = nn.ParameterList(
            torch.randn(2**14, 16) for _ in range(2 * is_heavy)
        )

    def forward(self, x):
        z = self.encode(x + sum(bank.mean(0) for bank in self.banks[:1]))
        codes = F.embedding((z.detach() @ self.table[:32].T).argmax(1), self.table)
        output = self.decode(z + (codes - z).detach())
        output = output + sum(bank.mean(0) for bank in self.banks[1:])
        return F.mse_loss(output, x) + F.mse_loss(z, codes)

    def changing(self):
        return self.table


class Distilled(nn.Module):
    """A teacher that follows its student."""

    def __init__(self):
        super().__init__()
        self.student, self.teacher = Stack(), Stack().requires_grad_(False)

    def forward(self, x):
        return F.mse_loss(self.student(x), self.teacher(x))

    def changing(self):
        return self.teacher.layers[1].weight


class Shifted(Stack):
    def __init__(self, shape):
        super().__init__()
        self.shift = [torch.randn(shape)]  # No module owns it.

    def forward(self, x):
        return self.loss(x, self.shift[0])

    def loss(self, x, shift):
        return super().forward(x + shift).square().mean()

    def changing(self):
        return self.shift[0]


def gradients(make_model, backend=None, through_data=True, limit=None, steps=1):
    torch.manual_seed(0)
    model, x = make_model(), torch.randn(1024, 16)
    forward = torch.compile(model, backend=backend) if backend else model
    if isinstance(model, Shifted):
        loss_of = torch.compile(model.loss, backend=backend) if backend else model.loss
        forward = lambda x: loss_of(x, model.changing())  # noqa: E731
    for _ in range(steps):
        with limit or contextlib.nullcontext():
            loss = forward(x)
            with torch.no_grad():
                (model.changing().data if through_data else model.changing()).mul_(-1)
            loss.backward()
    return [p.grad for p in model.parameters()]


MODELS = {
    "buffer": lambda: Quantizer("buffer"),
    "large_buffer": lambda: Quantizer("buffer", rows=2**14),
    "attribute": lambda: Quantizer("attribute"),
    "frozen": lambda: Quantizer("frozen"),
    "teacher": Distilled,
    "small_argument": lambda: Shifted(16),
}
MODELS_UNDER_A_LIMIT = {
    "buffer": MODELS["buffer"],
    "trained": lambda: Quantizer("trained"),
    "argument": lambda: Shifted((1024, 16)),
}


@instantiate_parametrized_tests
class TestChangingInputs(MemoryLimitTestCase):
    @parametrize("name", MODELS)
    @parametrize("solver, through_data", [("dp", False), ("peak_aware", True)])
    def test_budget_zero_gives_eagers_gradients(self, name, solver, through_data):
        with budget_config(0.0, solver):
            actual = gradients(MODELS[name], "aot_eager", through_data)
        self.assertEqual(actual, gradients(MODELS[name]))

    @slowTest
    @parametrize("name", ["buffer", "teacher"])
    def test_inductor_keeps_the_copy(self, name):
        with budget_config(0.0, "dp"):
            actual = gradients(MODELS[name], "inductor")
        self.assertEqual(actual, gradients(MODELS[name]))

    @parametrize("name", MODELS_UNDER_A_LIMIT)
    def test_limit_gives_eagers_gradients_from_the_first_step(self, name):
        model = MODELS_UNDER_A_LIMIT[name]
        actual = gradients(model, "aot_eager", limit=MemoryLimit("1GiB"), steps=3)
        self.assertEqual(actual, gradients(model, steps=3))

    def test_stage_knows_a_large_buffer_from_an_argument(self):
        def model():
            return Quantizer("buffer", rows=2**13, is_heavy=True)

        limit = MemoryLimit("9MiB", strict=False)
        actual = gradients(model, "aot_eager", limit=limit)
        self.assertGreater(len(limit._controller.trained_graphs[0].stages), 1)
        self.assertEqual(actual, gradients(model))

    @parametrize("rows, saved_bytes", [(32, 32 * 16 * 4), (2**14, 1024 * 16 * 4)])
    def test_the_smaller_is_saved_of_a_copy_and_its_rows(self, rows, saved_bytes):
        class Lookup(Quantizer):
            def forward(self, x):
                return self.decode(F.embedding(x.argmax(1), self.table))

        step = run_step(Lookup("buffer", rows), [torch.randn(1024, 16)], 0.0)
        self.assertEqual(step.saved_bytes, [saved_bytes])

    def test_an_input_that_is_a_leaf_makes_no_weight_of_a_buffer(self):
        class Shifting(Stack):
            def __init__(self):
                super().__init__(depth=1)
                self.table = nn.Buffer(torch.randn(16, 16))

            def forward(self, x):
                return super().forward(x + x.detach() @ self.table)

        step = run_step(Shifting(), [torch.randn(1024, 16, requires_grad=True)], 0.0)
        self.assertEqual(step.saved_bytes, [16 * 16 * 4])

    def test_the_base_of_an_adapter_is_not_copied(self):
        model = Stack().requires_grad_(False)
        model.layers[1].bias.requires_grad_()
        self.assertEqual(run_step(model, [torch.randn(1024, 16)], 0.0).saved_bytes, [0])

    @parametrize("trains", [True, False])
    def test_weights_are_not_copied_under_autocast(self, trains):
        class Cast(Stack):
            def forward(self, x):
                with torch.autocast("cpu"):
                    return super().forward(x)

        inputs = [torch.randn(1024, 16, requires_grad=True)]
        step = run_step(Cast().requires_grad_(trains), inputs, 0.0)
        self.assertEqual(step.saved_bytes, [0])


if __name__ == "__main__":
    run_tests()
