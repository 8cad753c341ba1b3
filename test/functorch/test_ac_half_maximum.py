# Owner(s): ["module: inductor"]
import torch
from functorch.compile import aot_function, min_cut_rematerialization_partition, nop
from torch._inductor.fx_passes import exact_comparisons
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
    TestCase,
)
from torch.utils.checkpoint import checkpoint


def scatter_maxima(x):
    groups = (torch.arange(len(x)) % 2)[:, None].expand_as(x)
    found = x.new_zeros(2, x.shape[1])
    return found.scatter_reduce(0, groups, x, "amax", include_self=False)


SELECTIONS = {
    "amax": lambda x: x.amax(1),
    "amin": lambda x: x.amin(0, keepdim=True),
    "max": lambda x: x.max(),
    "median": lambda x: x.median(),
    "infinity_norm": lambda x: torch.linalg.vector_norm(x, float("inf"), 1),
    "scatter": scatter_maxima,
    "checkpointed": lambda x: checkpoint(
        lambda y: (y * 1.3).amax(1), x, use_reentrant=False
    ),
}


def gradient(function, x):
    return torch.autograd.grad(function(x).sum(), x)[0]


@instantiate_parametrized_tests
class TestMaximumInHalfPrecision(TestCase):
    def setUp(self):
        super().setUp()
        torch._dynamo.reset()

    @parametrize(
        "name, dtype",
        [
            ("amax", torch.bfloat16),
            subtest(("amax", torch.float16), decorators=[slowTest]),
            *(
                subtest((name, torch.bfloat16), decorators=[slowTest])
                for name in list(SELECTIONS)[1:]
            ),
        ],
    )
    def test_backward_finds_a_fused_operand(self, name, dtype):
        # Far enough apart that rounding makes no ties.
        x = (1.05 ** torch.randperm(63).view(7, 9)).to(dtype).requires_grad_()

        def function(x):
            return SELECTIONS[name](x * 1.7)

        self.assertEqual(gradient(torch.compile(function), x), gradient(function, x))

    @parametrize(
        "function, dtype, tagged",
        [
            subtest((lambda x: (x * 3).amax(1), torch.bfloat16, True), "fused"),
            subtest((lambda x: (x * 3).amax(1), torch.float32, False), "float32"),
            subtest((lambda x: x.amax(1), torch.bfloat16, False), "input"),
            subtest((lambda x: (x @ x).amax(1), torch.bfloat16, False), "matmul"),
            subtest((lambda x: x.maximum(x * x), torch.bfloat16, False), "pairwise"),
        ],
    )
    def test_only_a_comparison_that_could_fail_is_tagged(self, function, dtype, tagged):
        tags = []

        def partition(joint, *args, **kwargs):
            exact_comparisons.save_compared_values(joint.graph)
            tags.extend(node.meta.get("partitioner_tag") for node in joint.graph.nodes)
            return min_cut_rematerialization_partition(joint, *args, **kwargs)

        x = torch.randn(4, 4, dtype=dtype, requires_grad=True)
        aot_function(function, nop, partition_fn=partition)(x)
        self.assertEqual("must_be_in_backward" in tags, tagged)


if __name__ == "__main__":
    run_tests()
