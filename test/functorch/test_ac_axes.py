# Owner(s): ["module: functorch"]
import operator

import torch
import torch.nn.functional as F
import torch.utils._pytree as pytree
from torch import fx
from torch._functorch._activation_checkpointing.analysis.axes import (
    Axis,
    into_view,
    out_of_view,
)
from torch._functorch._activation_checkpointing.analysis.axis_rules import splits_of
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)


# Every dim has this size, so that no rule can be right by looking at sizes.
N = 4
IDS = torch.tensor([[1, 3, 0, 3], [2, 2, 1, 0], [0, 1, 3, 2], [3, 0, 0, 1]])
MASK = torch.ones(N, N, dtype=torch.bool).tril()

# By name: the ranks of the arguments, and a function whose forward and backward are cut.
PROGRAMS = {
    "broadcast": ((3, 1), lambda x, y: torch.where(x > y, x * y[:, None], y).tanh()),
    "permute": ((3,), lambda x: x.permute(2, 0, 1).transpose(0, -1)[0].t().sin()),
    "reduce": ((3,), lambda x: x.sum(1).amax(0) + x.mean((0, 2)) + x.var(-1).max(0)[0]),
    "keepdim": ((3,), lambda x: x.logsumexp(1, True) * x.norm(dim=0) * x.mean()),
    "softmax": ((3,), lambda x: x.softmax(1) * x.log_softmax(-1) * x.cumsum(0)),
    "join": ((2, 2), lambda x, y: torch.cat([x, y], 1).sum() * torch.stack([x, y], 1)),
    "part": ((3,), lambda x: x[:, 1:3].sum() * x[..., 2] * x.unbind(1)[3] * x.flip(0)),
    "split": ((2,), lambda x: operator.mul(*x.chunk(2, 1)).exp()),
    "pad": ((3,), lambda x: F.pad(x, (0, 0, 1, -1))),
    "gather": (
        (2,),
        lambda x: x.gather(1, IDS) + x.scatter(0, IDS, 0.5) + x.sort(0)[0],
    ),
    "index": ((3,), lambda x: x[:, IDS].sum(1) + x[IDS[0]] + x[:, IDS, IDS[0]]),
    "embedding": ((2,), lambda w: F.embedding(IDS, w)),
    "matmul": ((2, 2, 1), lambda x, w, b: F.linear(x, w, b) @ x),
    "square": ((3,), lambda x: torch.baddbmm(x[0], x, x)),
    "nll": ((2, 1), lambda x, w: F.nll_loss(x, IDS[0], w.detach(), reduction="none")),
    "nll_mean": ((2,), lambda x: F.nll_loss(x, IDS[0], ignore_index=3)),
    "nll_2d": ((4,), lambda x: F.nll_loss(x, IDS.expand(N, N, N), reduction="none")),
    "mse": ((2, 2), lambda x, y: F.mse_loss(x, y) * F.huber_loss(x, y, "none")),
    "layer_norm": ((3, 1, 1), lambda x, w, b: F.layer_norm(x, (N,), w, b)),
    "batch_norm": ((4, 1, 1), lambda x, w, b: F.batch_norm(x, None, None, w, b, True)),
    "convolution": ((4, 4, 1), lambda x, w, b: F.conv2d(x, w, b, padding=2)),
    "pool": ((4,), lambda x: F.max_pool2d(x, 3, 1, 1) + F.avg_pool2d(x, 3, 1, 1)),
    "attention": ((4, 4, 4), lambda *qkv: F.scaled_dot_product_attention(*qkv, MASK)),
    "causal": (
        (4, 4, 4),
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=True),
    ),
}


def trace(ranks, function):
    """Forward and backward as a graph, and the value of each node."""

    def joint(*args):
        result = function(*args)
        seed = torch.arange(result.numel()).view(result.shape).double().cos()
        return torch.autograd.grad(result, args, seed, allow_unused=True)

    args = [torch.randn([N] * r, dtype=torch.double).requires_grad_() for r in ranks]
    module = make_fx(joint)(*args)
    interpreter = fx.Interpreter(module, garbage_collect_values=False)
    with torch.no_grad():
        interpreter.run(*args)
    return module.graph, interpreter.env


def run_on_half(node, split, values, half):
    dims = dict(split.reads)

    def part(arg):
        if arg not in dims:
            return values[arg]
        return values[arg].chunk(2, dims[arg])[half].clone()

    args, kwargs = fx.map_arg((node.args, node.kwargs), part)
    args = list(args)
    for index, argument in enumerate(node.target._schema.arguments):
        if argument.name in ("size", "input_sizes"):
            args[index] = list(values[node].chunk(2, split.writes[0])[half].shape)
    return pytree.tree_leaves(node.target(*args, **kwargs))


def join(kind, first, second):
    if isinstance(kind, int):
        return torch.cat([first, second], kind)
    return {"same": first, "sum": first + second, "mean": (first + second) / 2}[kind]


@instantiate_parametrized_tests
class TestAxisRules(TestCase):
    @parametrize("name", PROGRAMS)
    @torch.no_grad()
    def test_halves_give_the_whole(self, name):
        with torch.enable_grad():
            graph, values = trace(*PROGRAMS[name])
        checked = 0
        for node in graph.nodes:
            for split in splits_of(node):
                whole = pytree.tree_leaves(values[node])
                cut = [values[arg].shape[dim] for arg, dim in split.reads] + [
                    result.shape[dim]
                    for result, dim in zip(whole, split.writes)
                    if isinstance(dim, int) and result is not None
                ]
                if node.target._schema.is_mutable or any(size % 2 for size in cut):
                    continue
                halves = [run_on_half(node, split, values, half) for half in (0, 1)]
                for kind, expected, *parts in zip(split.writes, whole, *halves):
                    if expected is not None:
                        self.assertEqual(
                            join(kind, *parts), expected, f"{node} {split}"
                        )
                checked += 1
        self.assertGreater(checked, 1)

    def test_op_without_a_rule_has_no_split(self):
        graph = make_fx(torch.fft.fft)(torch.randn(N, N)).graph
        self.assertEqual([splits_of(node) for node in graph.nodes], [[]] * 3)


class TestViews(TestCase):
    def view(self, function, *shape):
        return make_fx(function)(torch.randn(shape)).graph.output_node().args[0]

    def test_axis_is_followed_into_a_merged_dim_and_out_again(self):
        merged = self.view(lambda x: x.view(24, 4), 4, 6, 4)
        self.assertEqual(into_view(merged, Axis(0), 4), Axis(0, 1))
        self.assertEqual(into_view(merged, Axis(1), 6), Axis(0, 4))
        self.assertEqual(out_of_view(merged, Axis(0, 4), 6), (merged.args[0], Axis(1)))

    def test_axis_that_a_view_cuts_in_two_is_lost(self):
        self.assertIsNone(into_view(self.view(lambda x: x.view(4, 6), 24), Axis(0), 24))
        self.assertIsNone(into_view(self.view(lambda x: x[1:], 8, 8), Axis(0), 8))

    def test_tile_of_a_broadcast_needs_all_of_its_source(self):
        wide = self.view(lambda x: x.expand(8, 8), 1, 8)
        self.assertEqual(out_of_view(wide, Axis(0), 8), (wide.args[0], None))


if __name__ == "__main__":
    run_tests()
