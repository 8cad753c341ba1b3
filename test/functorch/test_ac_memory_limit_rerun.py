# Owner(s): ["module: functorch"]
from ac_common import BudgetTestCase, Stack
from ac_common_peak import trace_problem
from activation_benchmark.measure import saved_bytes

import torch
import torch.nn.functional as F
from torch._dynamo.memory_limit.rerun import (
    rerun_inputs,
    RerunInputs,
    run_dropping_saved,
)
from torch._dynamo.memory_limit.split import choose_cuts, compile_in_stages
from torch.testing._internal.common_utils import run_tests
from torch.utils.checkpoint import checkpoint


class TestRerun(BudgetTestCase):
    def test_it_holds_only_inputs_and_gives_the_same_gradient(self):
        def forward(x, count):
            return F.dropout(x * count.add_(1).clone()).exp().sum()

        def dropping(*args):
            return run_dropping_saved(
                forward, args, RerunInputs((1,), (0,)), lambda: None, {}
            )

        def results(run):
            torch.manual_seed(0)
            x, count = torch.ones(64, requires_grad=True), torch.ones(())
            loss, nbytes = saved_bytes(lambda: run(x, count), [x])
            return (*torch.autograd.grad(loss, x), count, torch.rand(1)), nbytes

        (actual, nbytes), (expected, _) = results(dropping), results(forward)
        self.assertEqual((actual, nbytes), (expected, 0))

    def test_an_input_that_was_changed_raises(self):
        x = torch.ones(4, requires_grad=True).clone()
        y = run_dropping_saved(torch.exp, [x], RerunInputs((), (0,)), lambda: None, {})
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
