# Owner(s): ["module: functorch"]
from ac_common import BudgetTestCase, Stack
from ac_common_peak import trace_problem
from activation_benchmark.measure import peak_bytes

import torch
import torch.nn.functional as F
from torch._dynamo.memory_limit.rerun import Rerun, rerun_inputs, RerunInputs
from torch._dynamo.memory_limit.split import choose_cuts, compile_in_stages
from torch._functorch._aot_autograd.node_hooks import collecting_nodes
from torch.testing._internal.common_utils import run_tests
from torch.utils.checkpoint import checkpoint


def dropping(function, args, inputs):
    run = torch.compile(function, backend="aot_eager")
    rerun = Rerun(lambda _: run, args, inputs, "ab", {})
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


class TestSplit(BudgetTestCase):
    def test_a_graph_is_cut_only_if_its_gradients_are_large_beside_the_limit(self):
        def stages(limit_bytes):
            compiled = []

            def backend(gm, inputs):
                cuts = choose_cuts(gm, limit_bytes)
                return compile_in_stages(
                    gm, cuts, lambda g, _: compiled.append(g) or g, inputs
                )

            torch._dynamo.reset()
            self.assertEqual(torch.compile(model, backend=backend)(x), model(x))
            return len(compiled)

        model, x = Stack(depth=4, width=64), torch.randn(2, 64)
        self.assertEqual([stages(2**30), stages(2**18)], [1, 4])


if __name__ == "__main__":
    run_tests()
