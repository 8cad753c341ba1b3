# Owner(s): ["module: dynamo"]
from unittest import mock

import torch
from torch._dynamo import compile_scope
from torch._dynamo.testing import CompileCounter
from torch.testing._internal.common_utils import run_tests, TestCase


class Scaling:
    """Multiplies results by its factor, so that each shows whose code made it."""

    def __init__(self, factor):
        self.factor = factor

    def wants_inference(self):
        return True

    def compile(self, compiler, gm, inputs):
        run, factor = compiler(gm, inputs), self.factor
        return compile_scope.ScopedCode(lambda *args: [factor * x for x in run(*args)])


class TestCompileScope(TestCase):
    def setUp(self):
        super().setUp()
        torch._dynamo.reset()
        self.counter = CompileCounter()
        self.double = torch.compile(lambda x: x + x, backend=self.counter)

    def call(self, scope, trains=True):
        with mock.patch.object(compile_scope, "active", scope):
            return self.double(torch.ones((), requires_grad=trains)).item()

    def test_code_serves_only_where_it_was_compiled(self):
        scopes = [None, Scaling(3), Scaling(5)] * 2
        self.assertEqual(list(map(self.call, scopes)), [2, 6, 10] * 2)
        self.assertEqual(self.counter.frame_count, 3)

    @torch._dynamo.config.patch(recompile_limit=1, fail_on_recompile_limit_hit=True)
    def test_a_scope_takes_none_of_anothers_recompiles(self):
        for factor in range(1, 4):
            self.assertEqual(self.call(Scaling(factor)), 2 * factor)
        self.assertEqual(self.call(None), 2)

    def test_a_graph_that_does_not_train_is_shared(self):
        self.assertEqual(
            [self.call(s, trains=False) for s in (Scaling(3), None)], [2, 2]
        )
        self.assertEqual(self.counter.frame_count, 1)


if __name__ == "__main__":
    run_tests()
