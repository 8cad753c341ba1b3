# Owner(s): ["module: functorch"]
import gc

from ac_common_limit import MemoryLimitTestCase, Model, tokens, train

import torch
from torch import nn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.utils.memory_limit import MemoryLimit


def heavy(**options):
    """Its gradients outweigh its activations."""
    return Model(width=256, **options)


def step_in_backward(model):
    for parameter in model.parameters():
        optimizer = torch.optim.SGD([parameter], lr=0.01)

        def step(parameter, optimizer=optimizer):
            optimizer.step()
            optimizer.zero_grad()

        parameter.register_post_accumulate_grad_hook(step)


class Awkward(nn.Module):
    """No cut may separate the ops that each of its forms is about."""

    def __init__(self, form):
        super().__init__()
        torch.manual_seed(0)
        self.form = form
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))

    def forward(self, x):
        a, b, c, d = self.layers
        x = a(x)
        if self.form == "mutation":
            view = x[:2]
            y = b(x.tanh())
            view.mul_(2)
            x = c(y) + x
        elif self.form == "no_grad":
            with torch.no_grad():
                y = c(b(x))
            x = x + y
        elif self.form == "autocast":
            with torch.autocast("cpu", torch.bfloat16):
                x = c(b(x))
            x = x.float()
        elif self.form == "shared":
            x = a(c(b(x)))
        else:
            x = c(nn.functional.dropout(b(nn.functional.dropout(x))))
        return d(x).square().mean()


@instantiate_parametrized_tests
class TestStages(MemoryLimitTestCase):
    @parametrize("loop", ["accumulation", "optimizer_in_backward"])
    def test_limit_just_above_eager_checkpointing_holds(self, loop):
        def run(model, limit=None):
            if loop == "accumulation":
                return train(model, [32] * 4, limit, batches=2)
            step_in_backward(model)
            return train(model, [32] * 4, limit, update=lambda: None)

        expected = run(heavy(checkpoints=True))
        gc.freeze()  # Hooks keep that model alive.
        nbytes = int(1.05 * max(expected.peaks))
        actual = run(torch.compile(heavy(), backend="aot_eager"), MemoryLimit(nbytes))
        self.assertLessEqual(max(actual.peaks), nbytes)
        self.assertEqual(actual.losses, expected.losses, atol=1e-5, rtol=1e-4)

    def test_saved_tensors_are_unpacked_stage_by_stage(self):
        model, events = torch.compile(heavy(depth=2), backend="aot_eager"), []
        model.head.weight.register_hook(lambda _: events.append("gradient"))

        def unpack(tensor):
            events.append("unpack")
            return tensor

        with MemoryLimit("16MiB"):
            with torch.autograd.graph.saved_tensors_hooks(torch.detach, unpack):
                loss = model(tokens(8))
            loss.backward()
        self.assertIn("unpack", events[events.index("gradient") :])

    @parametrize("form", ["mutation", "no_grad", "autocast", "shared", "dropout"])
    def test_gradients_are_eagers(self, form):
        def gradients(model, run):
            torch.manual_seed(1)
            run(torch.randn(4, 64)).backward()
            return [parameter.grad for parameter in model.parameters()]

        model = Awkward(form)
        with MemoryLimit("260KiB") as limit:
            actual = gradients(model, torch.compile(model, backend="aot_eager"))
        self.assertEqual(actual, gradients(model := Awkward(form), model))
        self.assertRegex(str(limit), r"\[0/0\] +1 +[234] ")


if __name__ == "__main__":
    run_tests()
