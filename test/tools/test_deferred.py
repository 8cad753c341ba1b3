# Owner(s): ["module: functorch"]
"""Whatever is done with a head's result gives the values and gradients of eager mode."""

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounter, EagerAndRecordGraphs
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch_knapsack.trainers.compiler import Compiler
from torch_knapsack.trainers.deferred import Deferral, Deferred, resolved


WORDS = 64


def entropy(logits, labels):
    return F.cross_entropy(logits.view(-1, WORDS), labels.view(-1))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0].square()


def smoothed(logits, labels):
    log_probs = -logits[:, :-1].contiguous().log_softmax(-1)
    own = log_probs.gather(-1, labels[:, 1:, None])
    own.masked_fill_(labels[:, 1:, None] == 0, 0)
    return 0.9 * own.mean() + 0.1 * log_probs.mean()


def writes_through_a_view(logits, labels):
    logits /= 2
    logits[..., :3] = -9.0
    logits.view(-1)[5:9].mul_(3)
    return entropy(logits, labels)


def labels_change_later(logits, labels):
    loss = (logits.sum(-1) + labels).square().mean()
    labels.zero_()
    return loss + entropy(logits, labels)


def reads_a_value_halfway(logits, labels):
    loss = entropy(logits, labels)
    return loss * logits.mean().item() + logits.square().mean()


def adds_to_a_real_tensor(logits, labels):
    total = torch.zeros(())
    total += entropy(logits, labels)
    return total


def under_other_modes(logits, labels):
    with torch.no_grad():
        weight = logits.sigmoid().mean()
    with torch.autocast("cpu"):
        return (logits @ torch.ones(WORDS, 2)).float().mean() * weight


def with_a_hook(logits, labels):
    logits.register_hook(lambda gradient: 2 * gradient)
    return entropy(logits, labels)


def with_a_penalty(logits, labels):
    loss = entropy(logits, labels)
    return loss + torch.autograd.grad(loss, logits, retain_graph=True)[0].sum()


NARROW = {
    "entropy": entropy,
    "smoothed": smoothed,
    "mask": lambda x, labels: F.cross_entropy(x[labels > 9], labels[labels > 9]),
    "several": lambda x, y: (entropy(x, y), x.max(-1).indices, x.mT[:, 0].sum()),
    "like": lambda x, y: (x.sum(-1) * y.type_as(x).view_as(x[..., 0])).mean(),
    "view": writes_through_a_view,
    "labels": labels_change_later,
    "item": reads_a_value_halfway,
    "total": adds_to_a_real_tensor,
    "modes": under_other_modes,
}
WHOLE = {
    "returned": lambda x, y: (entropy(x, y), x),
    "dropout": lambda x, y: entropy(F.dropout(x), y) * torch.rand(()),
    "function": lambda x, y: Cube.apply(x).mean(),
    "checkpoint": lambda x, y: checkpoint(entropy, x, y, use_reentrant=False),
    "reentrant": lambda x, y: checkpoint(entropy, x, y, use_reentrant=True),
    "compiled": lambda x, y: torch.compile(entropy, backend="eager")(x, y),
    "numpy": lambda x, y: x.mean() * float(x.detach().numpy().max()),
    "hook": with_a_hook,
    "penalty": with_a_penalty,
}


@instantiate_parametrized_tests
class TestDeferred(TestCase):
    def setUp(self):
        super().setUp()
        torch._dynamo.reset()
        self.head, self.backend = nn.Linear(8, WORDS), EagerAndRecordGraphs()
        self.deferral = Deferral(Compiler(backend=self.backend), None)

    def step(self, loss_of, deferral=None, length=5):
        torch.manual_seed(0)
        hidden = torch.randn(3, length, 8, requires_grad=True)
        labels = torch.randint(WORDS, (3, length))
        if deferral:
            with deferral.scope():
                results = loss_of(self.head(hidden), labels)
        else:
            results = loss_of(self.head(hidden), labels)
        results = tree_leaves(resolved(results))
        self.head.zero_grad()
        results[0].backward()
        return results, hidden.grad, self.head.weight.grad, self.head.bias.grad

    @parametrize("name", NARROW)
    def test_logits_exist_only_inside_of_graphs(self, name):
        self.assertEqual(
            self.step(NARROW[name], self.deferral), self.step(NARROW[name])
        )
        self.assertEqual(len(self.backend.graphs), 2 if name == "item" else 1)
        for gm in self.backend.graphs:
            ends = [*gm.graph.find_nodes(op="placeholder")]
            ends += gm.graph.output_node().all_input_nodes
            sizes = [node.meta["example_value"].numel() for node in ends]
            self.assertNotIn(3 * 5 * WORDS, sizes)

    @parametrize("name", WHOLE)
    def test_what_cannot_wait_gets_the_real_logits(self, name):
        self.assertEqual(self.step(WHOLE[name], self.deferral), self.step(WHOLE[name]))

    def test_a_reference_models_head_stays_a_graph_without_gradients(self):
        hidden, scale = torch.randn(5, 8), torch.ones((), requires_grad=True)
        with self.deferral.scope():
            with torch.no_grad():
                reference = self.head(hidden).logsumexp(-1)
            loss = (scale * reference).sum()
        self.assertEqual(loss, self.head(hidden).logsumexp(-1).sum())
        (gm,) = self.backend.graphs
        self.assertNotIn("mul", gm.code)

    def test_sizes_that_are_known_to_vary_are_compiled_once(self):
        def loss_of(logits, labels):
            return logits.sum(-1).view(labels.shape).mean() + entropy(logits, labels)

        compiler = Compiler(backend=(counter := CompileCounter()))
        compiler.sizes_vary = True
        for length in (5, 7, 12):
            found = self.step(loss_of, Deferral(compiler, None), length)
            self.assertEqual(found, self.step(loss_of, length=length))
        self.assertEqual(counter.frame_count, 1)

    def test_logits_are_those_from_before_an_optimizers_step(self):
        hidden, optimizer = (
            torch.randn(5, 8),
            torch.optim.SGD(self.head.parameters(), 1),
        )
        expected = self.head(hidden).square().mean()
        with self.deferral.scope():
            logits = self.head(hidden)
            self.assertIsInstance(logits, Deferred)
            logits.sum().backward()
            optimizer.step()
            self.assertEqual(logits.square().mean().item(), expected.item())

    def test_a_write_that_was_not_seen_is_an_error(self):
        hidden = torch.randn(5, 8)
        with self.assertRaisesRegex(RuntimeError, r"size \[5, 8\].* was modified"):
            with self.deferral.scope():
                loss = self.head(hidden).sum()
                with torch._C.DisableTorchFunction():
                    hidden.zero_()
                loss.backward()

    def test_an_error_is_eager_modes_own(self):
        with self.assertRaisesRegex(RuntimeError, "shape '.7.' is invalid"):
            self.step(lambda logits, _: logits.view(7), self.deferral)

    def test_inference_mode(self):
        hidden, labels = torch.randn(5, 8), torch.arange(5)
        with torch.inference_mode(), self.deferral.scope():
            loss = entropy(self.head(hidden * 1).div_(2), labels)
        self.assertEqual(resolved(loss), entropy(self.head(hidden) / 2, labels))
        self.assertEqual(len(self.backend.graphs), 1)


if __name__ == "__main__":
    run_tests()
