# Owner(s): ["module: dynamo"]
import torch
from torch._dynamo.testing import CompileCounter
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    subtest,
    TestCase,
)


TOKENS = torch.arange(4)


def global_first(labels):
    return TOKENS * 10 + labels


def argument_first(labels):
    return labels * 10 + TOKENS


@instantiate_parametrized_tests
class TestGlobalAlias(TestCase):
    @parametrize(
        "function", [subtest(f, f.__name__) for f in (global_first, argument_first)]
    )
    def test_argument_that_was_a_global_may_be_another_tensor(self, function):
        compiled = torch.compile(function, backend=(counter := CompileCounter()))
        for labels in (TOKENS, TOKENS, torch.zeros_like(TOKENS), TOKENS.flip(0)):
            self.assertEqual(compiled(labels), function(labels))
        self.assertEqual(counter.frame_count, 2)


if __name__ == "__main__":
    run_tests()
