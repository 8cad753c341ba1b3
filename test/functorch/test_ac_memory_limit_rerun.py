# Owner(s): ["module: functorch"]
from ac_common import BudgetTestCase, Stack
from ac_common_limit import Layer, Model, tokens
from ac_common_peak import trace_problem
from activation_benchmark.measure import peak_bytes

import torch
import torch.nn.functional as F
from torch._dynamo.memory_limit.compile.cuts import gradient_cuts
from torch._dynamo.memory_limit.compile.layers import layer_cuts
from torch._dynamo.memory_limit.compile.rerun import Rerun, rerun_inputs
from torch._dynamo.memory_limit.compile.stages import copy_of, kinds_of, split
from torch._dynamo.memory_limit.plan.graphs import RerunInputs
from torch._functorch._aot_autograd.node_hooks import collecting_nodes
from torch.testing._internal.common_utils import run_tests
from torch.utils.checkpoint import checkpoint


def dropping(function, args, inputs):
    run = torch.compile(function, backend="aot_eager")
    rerun = Rerun(lambda: run, args, inputs, "ab", {})
    with collecting_nodes() as nodes:
        output = run(*args)
    rerun.attach(nodes[0])
    rerun.drop_saved()
    return output


class TestRerun(BudgetTestCase):
    def test_it_holds_only_inputs_and_gives_the_same_gradient(self):
        def forward(x, count):
            return F.dropout(x * count.add_(1).clone()).exp().sum()

        def results(run):
            x, count, losses = torch.ones(2**16, requires_grad=True), torch.ones(()), []
            run(x, count)
            torch.manual_seed(0)
            nbytes = peak_bytes(lambda: losses.extend(run(x, count) for _ in range(16)))
            return (*torch.autograd.grad(losses, x), count, torch.rand(1)), nbytes

        inputs = RerunInputs((1,), (0,))
        actual, nbytes = results(lambda *args: dropping(forward, args, inputs))
        expected, kept_bytes = results(forward)
        self.assertEqual(actual, expected)
        self.assertLess(nbytes, kept_bytes / 6)

    def test_an_input_that_was_changed_raises(self):
        x = torch.ones(4, requires_grad=True).clone()
        y = dropping(lambda x: x.exp(), [x], RerunInputs((), (0,)))
        x.zero_()
        self.assertRaisesRegex(RuntimeError, "inplace operation", y.sum().backward)

    def test_what_forward_overwrites_is_copied(self):
        problem = trace_problem(Stack(torch.nn.BatchNorm1d(16), 1), [torch.ones(8, 16)])
        self.assertEqual(len(rerun_inputs(problem).copied), 3)

    def test_a_draw_that_has_a_generator_of_its_own_cannot_be_rerun(self):
        model = Stack(lambda x: checkpoint(F.dropout, x, use_reentrant=False), 1)
        self.assertIsNone(rerun_inputs(trace_problem(model, [torch.ones(8, 16)])))


def kinds(model, x, cuts_of):
    """Those of the model's stages. Each call runs the first stage of its kind."""
    found = []

    def backend(gm, inputs):
        def run_stage(position, args):
            return parts[found[position]].module(*args)

        run, parts = split(copy_of(gm), inputs, cuts_of(gm), run_stage)
        found.extend(kinds_of(parts))
        return run

    torch._dynamo.reset()
    torch.testing.assert_close(torch.compile(model, backend=backend)(x), model(x))
    return found


class Scaled(Layer):
    def __init__(self, factor=1.0):
        super().__init__(32)
        self.factor = factor

    def forward(self, x):
        return super().forward(x) * self.factor


class TestSplit(BudgetTestCase):
    def test_a_graph_is_cut_only_if_its_gradients_are_large_beside_the_limit(self):
        model, x = Stack(depth=4, width=64), torch.randn(2, 64)
        counts = [
            len(kinds(model, x, lambda gm: gradient_cuts(gm, limit_bytes)))
            for limit_bytes in (2**30, 2**18)
        ]
        self.assertEqual(counts, [1, 4])

    def test_a_layer_is_not_cut_if_all_its_calls_would_hold_more_than_that_spares(self):
        model, x = Stack(depth=4, width=64), torch.randn(2, 64)
        counts = [
            len(kinds(model, x, lambda gm: gradient_cuts(gm, 2**18, calls)))
            for calls in (2, 200)
        ]
        self.assertEqual(counts, [4, 1])

    def test_layers_are_of_one_kind_only_if_one_can_run_for_the_other(self):
        model = Model(depth=0)
        model.layers.extend(Scaled(x) for x in (1.0, 1.0, 2.0, 1.0, 1.0, 1.0, 2.0))
        model.layers[3].up.requires_grad_(False)
        model.layers[4].norm.eps = 1.0
        found = kinds(model, tokens(8), lambda gm: tuple(layer_cuts(gm)))
        self.assertEqual(found, [0, 1, 1, 3, 4, 5, 1, 3, 8])


if __name__ == "__main__":
    run_tests()
