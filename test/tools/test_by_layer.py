# Owner(s): ["module: functorch"]

import types
from unittest import mock

import accelerate
import peft
import transformers
from ac_common_limit import Layer, MemoryLimitTestCase, Model, tokens, train
from test_hf import llama

import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    subtest,
)
from torch.utils.memory_limit import MemoryLimit
from torch_knapsack.by_layer import LossByLayer


def lora():
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(llama(), config)


def t5():
    config = transformers.T5Config(
        vocab_size=64, d_model=16, d_ff=32, d_kv=8, num_layers=1, num_heads=2
    )
    config.decoder_start_token_id = 0
    return transformers.T5ForConditionalGeneration(config).eval()


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return [loss, *(x.grad for x in model.parameters())]


@instantiate_parametrized_tests
class TestLossByLayer(MemoryLimitTestCase):
    def test_the_hubs_elementwise_kernels_are_set_aside_and_others_stay(self):
        model, calls = llama(), []

        def kernel(module, *args):
            calls.append(type(module).kernel_layer_name)
            return type(module).forward(module, *args)

        layer = model.model.layers[0]
        scan = type(
            "Scan", (torch.nn.Identity,), {"kernel_layer_name": "mamba_scan_forward"}
        )
        layer.post_attention_layernorm = scan()
        norm = type(layer.input_layernorm)
        modules = (
            model.model.norm,
            layer.input_layernorm,
            layer.post_attention_layernorm,
        )
        for module in modules:  # As kernelize() does.
            module.forward = types.MethodType(kernel, module)
        ids = torch.randint(1, 60, (2, 7))
        # The classes have it only if the kernels package is installed.
        with mock.patch.object(norm, "kernel_layer_name", "RMSNorm", create=True):
            loss = LossByLayer(model, backend="eager")(input_ids=ids, labels=ids)
            self.assertEqual(calls, ["mamba_scan_forward"])
            self.assertEqual(loss, model(input_ids=ids, labels=ids).loss)
        self.assertEqual(calls.count("RMSNorm"), 2)

    @parametrize("make", [subtest(f, name=f.__name__) for f in (llama, lora, t5)])
    def test_gradients_are_the_models_and_no_graph_returns_logits(self, make):
        model, counter = make(), CompileCounterWithBackend("eager")
        model.config.use_cache = True
        loss_of = LossByLayer(model, backend=counter)
        for step in range(3):
            ids = torch.randint(1, 60, (2, 7))
            expected = gradients(model, model(input_ids=ids, labels=ids).loss)
            found = gradients(model, loss_of(input_ids=ids, labels=ids))
            self.assertEqual(found, expected)
            if step == 0:
                count = counter.frame_count
        self.assertEqual(counter.frame_count, count)
        (result,) = counter.graphs[-1].graph.output_node().all_input_nodes
        self.assertEqual(result.meta["example_value"].shape, ())
        self.assertTrue(model.config.use_cache)
        self.assertEqual([x for x in model.modules() if "forward" in vars(x)], [])

    def test_equal_layers_are_one_graph(self):
        model, counter = Model(depth=12), CompileCounterWithBackend("eager")
        loss = LossByLayer(model, lambda x: x, backend=counter)(tokens(8))
        self.assertEqual(loss, model(tokens(8)))
        self.assertEqual(counter.frame_count, 2)  # And the head.

    def test_forward_runs_once_however_often_it_calls_the_model(self):
        class Preference(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.model, self.runs = llama(), 0

            def forward(self, ids):
                self.runs += 1
                hidden = ids.masked_fill(torch.rand(ids.shape) < 0.5, 0)
                first, second = (self.model(x, labels=ids).loss for x in (hidden, ids))
                return (first - second).sigmoid()

        model, ids, results = Preference(), torch.randint(60, (2, 7)), []
        for run in (model, LossByLayer(model, lambda x: x, backend="aot_eager")):
            torch.manual_seed(0)
            results.append(gradients(model, run(ids)))
        self.assertEqual(*results)
        self.assertEqual(model.runs, 2)

    def test_lengths_up_to_the_largest_compile_once_and_more_keeps_the_limit(self):
        loss_of = LossByLayer(
            Model(depth=4), lambda x: x, largest=[1024], backend="aot_eager"
        )
        lengths = [300, 200, 400, 500, 1024, 700, 1000, 1400]
        run = train(loss_of, lengths, limit := MemoryLimit(4 * 2**20))
        self.assertEqual(run.compiles[3:-1], [0] * 4)
        self.assertLessEqual(max(run.peaks), 4 * 2**20)
        self.assertGreater(run.peaks[4], 3.2 * 2**20)
        self.assertGreater(limit.recomputed_share, 0)

    def test_largest_that_is_no_shape_of_the_batch_is_named(self):
        with self.assertRaisesRegex(ValueError, "is a shape, such as .* not 2048"):
            LossByLayer(llama(), largest=2048)
        with self.assertRaisesRegex(ValueError, r"first input has the shape \(1, 8\)"):
            LossByLayer(llama(), largest=[2048])(input_ids=tokens(8)[None])

    @parametrize("cause", ["break", "recompile_limit", "hook"])
    def test_a_layer_that_is_not_compiled_keeps_the_limit_and_says_why(self, cause):
        class Odd(Layer):
            def forward(self, x):
                if cause == "break":
                    torch._dynamo.graph_break()
                return super().forward(x) / len(self.name)

        def model():
            made = Model(depth=0)
            made.layers.extend(Odd(32) for _ in range(8))
            for number, layer in enumerate(made.layers):
                layer.name = "n" * (1 + number * (cause == "recompile_limit"))
                if cause == "hook":
                    accelerate.cpu_offload(layer.norm.requires_grad_(False), "cpu")
            return made

        expected = train(model(), [1024] * 4)
        loss_of = LossByLayer(model(), lambda x: x, backend="aot_eager")
        with torch._dynamo.config.patch(recompile_limit=1):
            run = train(loss_of, [1024] * 4, limit := MemoryLimit(6 * 2**20))
        self.assertEqual(run.losses, expected.losses)
        self.assertLessEqual(max(run.peaks), 6 * 2**20)
        self.assertRegex(str(limit), f"Odd.forward runs eagerly: .*{cause}")

    @parametrize("reshards", [False, True])
    def test_a_head_that_fsdp2_shards_apart_waits_for_its_loss(self, reshards):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        self.addCleanup(dist.destroy_process_group)
        model, ids = llama(), torch.randint(60, (2, 7))
        expected = gradients(model, model(ids, labels=ids).loss)
        model, mesh = llama(), dist.init_device_mesh("cpu", (1,))
        for part in (*model.model.layers, model.lm_head, model):
            fully_shard(part, mesh=mesh, reshard_after_forward=reshards)
        counter = CompileCounterWithBackend("aot_eager")
        loss_of = LossByLayer(model, backend=counter)
        for _ in range(2):
            model.zero_grad()  # After forward, it would reach the gathered weights.
            loss, *sharded = gradients(model, loss_of(ids, labels=ids))
            self.assertEqual([loss, *(x.full_tensor() for x in sharded)], expected)
        (result,) = counter.graphs[-1].graph.output_node().all_input_nodes
        self.assertEqual(result.meta["example_value"].shape, ())

    def test_a_forward_that_is_set_or_removed_meanwhile_stays_so(self):
        model = Model(depth=2)
        first, second = model.layers
        second.forward = second.forward

        def change(loss):
            first.forward = torch.sin
            del second.forward
            return loss

        LossByLayer(model, change, backend="eager")(tokens(8))
        self.assertIs(first.forward, torch.sin)
        self.assertNotIn("forward", vars(second))

    def test_a_model_without_layers_is_one_graph(self):
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), Layer(8))
        counter, x = CompileCounterWithBackend("eager"), torch.randn(4, 8)
        loss_of = LossByLayer(model, torch.sum, backend=counter)
        self.assertEqual(loss_of(x), model(x).sum())
        self.assertEqual(counter.frame_count, 1)

    def test_model_without_labels_is_told_so(self):
        with self.assertRaisesRegex(ValueError, "pass labels"):
            LossByLayer(t5().encoder, backend="eager")(input_ids=tokens(8)[None] % 64)


if __name__ == "__main__":
    run_tests()
