# Owner(s): ["module: functorch"]
"""
At the peak that a model reaches with its library's own checkpointing, it trains under a
limit, with the same losses. AC_ARCHITECTURES=llama,bert chooses among the architectures.
"""

import contextlib
import os
import tempfile

import diffusers
import peft
import transformers
from ac_architectures import ARCHITECTURES, build
from ac_common_limit import MemoryLimitTestCase
from activation_benchmark.total import total_peak
from test_hf import train

import torch
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
)
from torch.utils.memory_limit import MemoryLimit
from torch_knapsack.by_layer import LossByLayer
from torch_knapsack.hf import limit_memory


CHOSEN = os.environ.get("AC_ARCHITECTURES", ",".join(ARCHITECTURES)).split(",")
LORA = dict(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(**LORA),
    "dora": lambda: peft.LoraConfig(use_dora=True, **LORA),
    "prefix": lambda: peft.PrefixTuningConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=8
    ),
}
TEXT = dict(
    vocab_size=640,
    hidden_size=32,
    intermediate_size=96,
    num_hidden_layers=3,
    num_attention_heads=2,
    num_key_value_heads=1,
    bos_token_id=1,
    eos_token_id=2,
)
IMAGE_TOKEN = 3


def text_with_image(rows, image_tokens):
    ids = torch.randint(10, TEXT["vocab_size"], (rows, 96))
    ids[:, 1 : 1 + image_tokens] = IMAGE_TOKEN
    return dict(input_ids=ids, labels=ids.masked_fill(ids == IMAGE_TOKEN, -100))


def llava():
    vision = transformers.CLIPVisionConfig(
        hidden_size=32,
        intermediate_size=96,
        num_hidden_layers=3,
        num_attention_heads=2,
        image_size=48,
        patch_size=8,
    )
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=transformers.LlamaConfig(**TEXT),
        image_token_index=IMAGE_TOKEN,
    )
    batch = dict(text_with_image(4, 36), pixel_values=torch.randn(4, 3, 48, 48))
    return transformers.LlavaForConditionalGeneration(config), batch


def qwen2_vl():
    rope = dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 3, 3])
    config = transformers.Qwen2VLConfig(
        text_config=dict(TEXT, rope_parameters=rope),
        vision_config=dict(
            depth=3, embed_dim=32, hidden_size=32, num_heads=2, patch_size=4
        ),
        image_token_id=IMAGE_TOKEN,
    )
    batch = text_with_image(4, 16)
    batch |= dict(
        mm_token_type_ids=(batch["input_ids"] == IMAGE_TOKEN).long(),
        pixel_values=torch.randn(4 * 64, 3 * 2 * 4 * 4),
        image_grid_thw=torch.tensor([[1, 8, 8]] * 4),
    )
    return transformers.Qwen2VLForConditionalGeneration(config), batch


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=2,
        num_single_layers=4,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 6, 6),
    )
    return model, dict(
        hidden_states=torch.randn(4, 192, 16),
        encoder_hidden_states=torch.randn(4, 24, 32),
        pooled_projections=torch.randn(4, 32),
        timestep=torch.rand(4),
        img_ids=torch.rand(192, 3),
        txt_ids=torch.zeros(24, 3),
    )


def wan():
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=24,
        in_channels=4,
        out_channels=4,
        text_dim=16,
        freq_dim=32,
        ffn_dim=128,
        num_layers=4,
        rope_max_seq_len=32,
    )
    return model, dict(
        hidden_states=torch.randn(4, 4, 3, 16, 16),
        timestep=torch.arange(4) * 200,
        encoder_hidden_states=torch.randn(4, 12, 16),
    )


def by_name(*functions):
    return [subtest(function, name=function.__name__) for function in functions]


@instantiate_parametrized_tests
class TestNeverWorse(MemoryLimitTestCase):
    def trainer(self, name, adapter, **options):
        torch.manual_seed(0)
        model, batch = name() if callable(name) else build(name)
        if adapter:
            model = peft.get_peft_model(model, ADAPTERS[adapter]())
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        args = transformers.TrainingArguments(
            folder.name,
            max_steps=4,
            # PEFT refuses it for prefix tuning.
            gradient_checkpointing=model.supports_gradient_checkpointing
            and adapter != "prefix",
            optim="sgd",
            learning_rate=0.1,
            logging_steps=1,
            save_strategy="no",
            use_cpu=True,
            **options,
        )
        return transformers.Trainer(
            model, args, lambda _: dict(batch), train_dataset=[0]
        )

    def check(self, name, adapter=None):
        expected, nbytes = train(self.trainer(name, adapter))
        torch._dynamo.reset()
        trainer = self.trainer(name, adapter, torch_compile_backend="aot_eager")
        limit_memory(trainer, nbytes)
        losses, peak_bytes = train(trainer)
        self.assertLessEqual(peak_bytes, nbytes)
        self.assertEqual(losses, expected, atol=1e-4, rtol=1e-3)

    @slowTest
    @parametrize("name", CHOSEN, name_fn=lambda name: name.replace("-", "_"))
    def test_architecture(self, name):
        self.check(name)

    @slowTest
    @parametrize("make", by_name(llava, qwen2_vl))
    def test_model_of_images_and_text(self, make):
        self.check(make)

    @slowTest
    @parametrize("make", by_name(flux, wan))
    def test_diffusion_transformer_in_a_plain_loop(self, make):
        def error(output):
            return output.sample.square().mean()

        def run(limit):
            torch.manual_seed(0)
            model, batch = make()
            model.enable_gradient_checkpointing()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            loss_of = LossByLayer(model, error, backend="aot_eager")
            losses, peaks = [], []
            for _ in range(4):
                with total_peak(peaks), limit or contextlib.nullcontext():
                    loss = loss_of(**batch) if limit else error(model(**batch))
                    loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
                losses.append(loss.item())
            return losses, max(peaks)

        expected, nbytes = run(None)
        losses, peak_bytes = run(limit := MemoryLimit(nbytes))
        self.assertLessEqual(peak_bytes, nbytes)
        self.assertEqual(losses, expected, atol=1e-4, rtol=1e-3)
        self.assertNotIn("runs eagerly", str(limit))

    @parametrize(
        "adapter",
        [subtest(x, decorators=[slowTest] * (x != "dora")) for x in ADAPTERS],
    )
    def test_adapter(self, adapter):
        self.check("llama", adapter)


if __name__ == "__main__":
    run_tests()
