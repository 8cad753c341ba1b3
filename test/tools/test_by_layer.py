# Owner(s): ["module: functorch"]

import peft
import transformers
from ac_common_limit import MemoryLimitTestCase, Model, tokens
from test_hf import llama

import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    subtest,
)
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

    def test_model_without_labels_is_told_so(self):
        with self.assertRaisesRegex(ValueError, "pass labels"):
            LossByLayer(t5().encoder, backend="eager")(input_ids=tokens(8)[None] % 64)


if __name__ == "__main__":
    run_tests()
