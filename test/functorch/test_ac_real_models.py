# Owner(s): ["module: functorch"]
import importlib.util
import os
import tempfile
import unittest
from unittest import mock

from ac_common import budget_config, BudgetTestCase, run_step, Stack

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._functorch._activation_checkpointing.plan import register_plan_observer
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
)


EXACT = "dp_knapsack_sliding_hirschberg"


class HuggingFaceModel(nn.Module):
    """One layer of the named architecture, with its default dropout of 0.1."""

    def __init__(self, name):
        import transformers

        super().__init__()
        sizes = {
            "gpt2": {"n_embd": 32, "n_head": 2, "n_layer": 1},
            "bert": {
                "hidden_size": 32,
                "intermediate_size": 64,
                "num_attention_heads": 2,
                "num_hidden_layers": 1,
            },
            "t5": {"d_model": 32, "d_ff": 64, "num_heads": 2, "num_layers": 1},
        }
        config = transformers.AutoConfig.for_model(
            name, vocab_size=64, use_cache=False, **sizes[name]
        )
        self.net = transformers.AutoModel.from_config(config).train()

    def forward(self, ids):
        extra = {"decoder_input_ids": ids} if self.net.config.is_encoder_decoder else {}
        # The mean square of a normalized output is constant, and has no gradient.
        return self.net(ids, **extra).last_hidden_state.exp()


@unittest.skipUnless(importlib.util.find_spec("transformers"), "needs transformers")
@instantiate_parametrized_tests
class TestHuggingFaceModels(BudgetTestCase):
    @parametrize(
        "name,backend",
        [
            ("gpt2", "aot_eager"),
            subtest(("bert", "aot_eager"), decorators=[slowTest]),
            subtest(("t5", "aot_eager"), decorators=[slowTest]),
            subtest(("gpt2", "inductor"), decorators=[slowTest]),
        ],
    )
    def test_dropout_gives_the_gradients_of_budget_one(self, name, backend):
        model, inputs = HuggingFaceModel(name), [torch.randint(64, (4, 32))]
        self.assertNotEqual(model(*inputs), model(*inputs))
        expected = run_step(model, inputs, backend=backend)
        for budget, solver in ((0.0, "dp"), (0.1, "peak_aware"), (0.5, EXACT)):
            step = run_step(model, inputs, budget, solver, backend)
            self.assertSameStep(step, expected)


def train_on_rank(rank, wrapper, budget, solver):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = Stack(lambda x: F.dropout(x, 0.25), depth=6)
    plans = []

    def record(plan):
        plans.append([node.name for node in plan.saved])

    with budget_config(budget, solver), register_plan_observer(record):
        wrapped = model
        if wrapper == "ddp":
            wrapped = nn.parallel.DistributedDataParallel(model)
        elif wrapper == "fsdp2":
            fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        torch.manual_seed(1 + rank)
        x = torch.randn(128, 16)
        torch.compile(wrapped, backend="aot_eager")(x).square().sum().backward()
    grads = [p.grad for p in model.parameters()]
    return plans, [g.full_tensor() if wrapper == "fsdp2" else g for g in grads]


class Gathering(Stack):
    def forward(self, x):
        group = dist.group.WORLD.group_name
        gather = torch.ops._c10d_functional.all_gather_into_tensor
        x = torch.ops._c10d_functional.wait_tensor(gather(x.detach(), 2, group))
        return super().forward(x)


def check_rank(rank, store):
    test = BudgetTestCase()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    default_plans, expected = train_on_rank(rank, None, 1.0, "dp")
    for grad in expected:
        dist.all_reduce(grad)
        grad /= 2
    for wrapper in ("ddp", "fsdp2"):
        for budget, solver in ((0.0, "dp"), (0.4, EXACT), (0.0, "peak_aware")):
            plans, grads = train_on_rank(rank, wrapper, budget, solver)
            test.assertEqual(grads, expected)
            test.assertTrue(plans and plans != default_plans)
            on_each_rank = [None, None]
            dist.all_gather_object(on_each_rank, plans)
            test.assertEqual(*on_each_rank)
    step = run_step(Gathering(), [torch.randn(8, 16)], 0.0)
    test.assertEqual(step.count_in_backward("c10d"), 0)
    test.assertGreater(step.count_in_backward("addmm"), 0)
    dist.destroy_process_group()


@unittest.skipUnless(dist.is_available() and dist.is_gloo_available(), "needs gloo")
class TestTwoRanks(BudgetTestCase):
    @slowTest
    def test_ranks_agree_on_the_plan_and_get_the_right_gradients(self):
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"),
        ):
            store = os.path.join(folder, "store")
            torch.multiprocessing.spawn(check_rank, (store,), nprocs=2)


if __name__ == "__main__":
    run_tests()
