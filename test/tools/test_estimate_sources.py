# Owner(s): ["module: functorch"]

import json
import re
from pathlib import Path

import diffusers
import peft
import transformers
from test_estimate import InAFolder, save_llama

import torch
import torch.distributed as dist
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
)
from torch.utils._pytree import tree_leaves
from torch_knapsack.estimate import estimate, EstimateError
from torch_knapsack.estimate.arguments import read_setup
from torch_knapsack.estimate.cards import find_card
from torch_knapsack.estimate.dry.run import on_card
from torch_knapsack.estimate.sources import find_source
from torch_knapsack.estimate.training import fake_training


MIB = 2**20
KL = {"block_out_channels": [128, 256, 512, 512]}
TEXT = {"num_hidden_layers": 1, "hidden_size": 256, "num_attention_heads": 2}
TEXT |= {"num_key_value_heads": 2}
ROPE = {"rope_parameters": {"rope_theta": 1e6, "mrope_section": [16, 24, 24]}}


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content))


def save_pipeline(kind, vae, **config):
    part = "unet" if "UNet" in kind else "transformer"
    write("pipeline/model_index.json", {part: ["diffusers", kind]})
    write(f"pipeline/{part}/config.json", {"_class_name": kind, **config})
    write("pipeline/vae/config.json", vae)


def eager_step(model, image_size=None, **counts):
    """One on fake tensors, which takes no compiling. Return its inputs."""
    counts = (
        dict.fromkeys(("batch_size", "seq_len", "images", "frames", "lora")) | counts
    )
    setup = read_setup(
        image_size,
        None,
        None,
        "sgd",
        (),
        False,
        None,
        None,
        accumulate=1,
        cards=1,
        **counts,
    )
    source = find_source(model, False)
    with (
        on_card(find_card("H100").card),
        fake_training(source, source.complete(setup)) as training,
    ):
        with training.world.running():
            training.passes()
            inputs = training._step.kwargs
            ids = inputs["input_ids"].tolist() if "input_ids" in inputs else None
        trained = sum(x.grad is not None for x in training.model.parameters())
    return inputs, ids, trained / len(list(training.model.parameters()))


def row(answer, name):
    number, unit = re.search(rf"\n  {name} +([\d.]+) (\w+)", answer.table).groups()
    return float(number) * {"B": 1, "KiB": 2**10, "MiB": MIB, "GiB": 2**30}[unit]


@instantiate_parametrized_tests
class TestSources(InAFolder):
    @parametrize(
        "kind,vae,config,size,shape",
        [
            subtest(case, name=case[0][:6], decorators=[slowTest] * bool(number))
            for number, case in enumerate(
                [
                    (
                        "FluxTransformer2DModel",
                        KL,
                        {"num_single_layers": 1, "guidance_embeds": True},
                        {},
                        (4096, 64),
                    ),
                    (
                        "Flux2Transformer2DModel",
                        KL,
                        {"num_single_layers": 1},
                        {},
                        (4096, 128),
                    ),
                    (
                        "QwenImageTransformer2DModel",
                        {},
                        {},
                        {"image_size": "512x256"},
                        (512, 64),
                    ),
                    ("SD3Transformer2DModel", KL, {}, {}, (16, 128, 128)),
                    (
                        "PixArtTransformer2DModel",
                        KL,
                        {"caption_channels": 4096},
                        {},
                        (4, 128, 128),
                    ),
                    (
                        "SanaTransformer2DModel",
                        {"encoder_block_out_channels": [1] * 6},
                        {},
                        {},
                        (32, 32, 32),
                    ),
                    ("DiTTransformer2DModel", KL, {}, {}, (4, 32, 32)),
                    (
                        "WanTransformer3DModel",
                        {"temperal_downsample": [0, 1, 1]},
                        {},
                        {"image_size": "832x480", "frames": 81},
                        (16, 21, 60, 104),
                    ),
                    (
                        "HunyuanVideoTransformer3DModel",
                        KL,
                        {"num_single_layers": 1},
                        {"image_size": 512, "frames": 9},
                        (16, 3, 64, 64),
                    ),
                    (
                        "CogVideoXTransformer3DModel",
                        KL,
                        {},
                        {"image_size": "720x480", "frames": 49},
                        (13, 16, 60, 90),
                    ),
                    (
                        "LTXVideoTransformer3DModel",
                        {
                            "spatio_temporal_scaling": [1, 1, 1, 0],
                            "patch_size": 4,
                            "patch_size_t": 1,
                        },
                        {},
                        {"image_size": 512, "frames": 17},
                        (768, 128),
                    ),
                    (
                        "UNet2DConditionModel",
                        KL,
                        {
                            "sample_size": 64,
                            "addition_embed_type": "text_time",
                            "addition_time_embed_dim": 256,
                            "projection_class_embeddings_input_dim": 2816,
                        },
                        {},
                        (4, 64, 64),
                    ),
                ]
            )
        ],
    )
    def test_a_pipeline_gets_the_latents_of_its_size(
        self, kind, vae, config, size, shape
    ):
        save_pipeline(
            kind, vae, **config, **({} if "UNet" in kind else {"num_layers": 1})
        )
        inputs, _, trained = eager_step("pipeline", batch_size=2, **size)
        self.assertEqual(
            inputs.get("sample", inputs.get("hidden_states")).shape, (2, *shape)
        )
        self.assertGreater(trained, 0.7)

    def test_what_a_pipeline_cannot_take_is_named(self):
        save_pipeline("WanTransformer3DModel", KL)
        for model in ("pipeline", "pipeline/transformer"):
            self.assertRaisesRegex(EstimateError, "--frames 81", estimate, model, "L4")
        with self.assertRaisesRegex(EstimateError, "multiples of 8"):
            estimate("pipeline", "L4", image_size=100, frames=5)
        with self.assertRaisesRegex(EstimateError, "tokens, and the most"):
            estimate("pipeline", "L4", image_size=8192, frames=1000)
        save_pipeline("NoSuchModel", KL)
        self.assertRaisesRegex(
            EstimateError, "no such model", estimate, "pipeline", "L4"
        )

    @parametrize(
        "kind,text,vision,size,tokens",
        [
            subtest(("llava", {}, {}, None, 576), name="llava"),
            *(
                subtest(case, name=case[0], decorators=[slowTest])
                for case in [
                    ("gemma3", {}, {"image_size": 896, "patch_size": 14}, None, 256),
                    ("qwen2_5_vl", ROPE, {"out_hidden_size": 256}, "560x280", 200),
                    ("qwen3_vl", ROPE, {"out_hidden_size": 256}, 512, 256),
                    ("idefics3", {}, {"image_size": 256, "patch_size": 16}, None, 64),
                    ("internvl", {}, {}, None, 256),
                ]
            ),
        ],
    )
    def test_each_image_gets_its_tokens_and_the_tower_trains(
        self, kind, text, vision, size, tokens
    ):
        config = transformers.AutoConfig.for_model(kind).to_dict()
        config["text_config"] |= TEXT | text
        config["text_config"].pop("layer_types", None)
        config["vision_config"] |= vision
        write("vlm/config.json", config)
        _, ids, trained = eager_step("vlm", size, images=2, batch_size=2)
        marker = transformers.AutoConfig.from_pretrained("vlm").image_token_id
        self.assertEqual([own.count(marker) for own in ids], [2 * tokens] * 2)
        self.assertGreater(trained, 0.8)
        with self.assertRaisesRegex(EstimateError, "images take .* of a row's 128"):
            estimate("vlm", "H100", images=2, image_size=size, seq_len=128)

    @slowTest
    @parametrize(
        "stored,bits",
        [
            subtest(({"load_in_4bit": True}, 4.5), name="nf4"),
            subtest(
                ({"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, 4.127),
                name="double",
            ),
            subtest(
                ({"quant_method": "bitsandbytes", "load_in_8bit": True}, 8), name="int8"
            ),
            subtest(
                ({"quant_method": "gptq", "bits": 4, "group_size": 32}, 4.625),
                name="gptq",
            ),
            subtest(({"quant_method": "fp8"}, 16), name="fp8"),
        ],
    )
    def test_a_quantized_checkpoint_takes_its_stored_bytes(self, stored, bits):
        save_llama("llama", quantization_config=stored)
        answer = estimate("llama", "H100", lora=1, lora_modules=["q_proj"])
        # bitsandbytes' scales are no parameters.
        nbytes = row(answer, "weights") + row(
            answer, "other tensors from before the step"
        )
        # The layers have 20 Mi weights, and the table and the head 16 Mi.
        self.assertEqual(nbytes / MIB, 32 + 20 * bits / 8, atol=0.15, rtol=0)
        self.assertEqual("dequantize=True" in answer.script, bits == 16)
        save_llama("llama")
        plain = estimate("llama", "H100", lora=1, lora_modules=["q_proj"])
        self.assertEqual(answer.seconds / plain.seconds, 1, atol=0.1, rtol=0)

    def test_what_a_quantized_checkpoint_cannot_take_is_named(self):
        save_llama("llama", quantization_config={"quant_method": "awq"})
        self.assertRaisesRegex(
            EstimateError, "quantized .* --lora", estimate, "llama", "L4"
        )
        save_llama("llama", quantization_config={"quant_method": "hqq"})
        self.assertRaisesRegex(EstimateError, "by hqq", estimate, "llama", "L4")

    def test_an_adapter_is_read_with_its_base_model(self):
        def save(base):
            peft.LoraConfig(
                r=64,
                target_modules=["q_proj"],
                base_model_name_or_path=base,
                inference_mode=True,
            ).save_pretrained("adapter")

        save("llama")
        answer = estimate("adapter", "H100", batch_size=4)
        self.assertEqual(row(answer, "optimizer state"), 2 * MIB)
        self.assertRegex(
            answer.script, r'(?s)from_pretrained\("llama".*model, "adapter", is_t'
        )
        self.assertRaisesRegex(
            EstimateError, "adapter already", estimate, "adapter", "L4", lora=8
        )
        save("./gone")
        self.assertRaisesRegex(
            EstimateError, "base model .* ./gone", estimate, "adapter", "L4"
        )


@instantiate_parametrized_tests
class TestScript(InAFolder):
    def run_script(self, answer, batch, batches=1):
        names = {"loader": [batch() for _ in range(3 * batches)]}
        script = answer.script.replace('"cuda"', '"cpu"')
        with torch.compiler.set_stance(force_backend="aot_eager"):
            exec(script, names)
        self.assertEqual(names["limit"]._controller.steps, 3)
        self.assertRegex(str(names["limit"]), r"\ngraph +calls")
        return names

    def assertSameState(self, answer, names):
        state = tree_leaves(list(names["optimizer"].state.values()))
        held = {"weights": names["model"].parameters(), "optimizer state": state}
        for name, tensors in held.items():
            nbytes = sum(x.nbytes for x in set(filter(torch.is_tensor, tensors)))
            self.assertEqual(nbytes, row(answer, name), atol=2**12, rtol=0.02)

    @parametrize(
        "options",
        [
            subtest(
                {"lora": 8, "accumulate": 2, "optimizer": "adamw_torch"}, name="lora"
            ),
            *(
                subtest(options, name=name, decorators=[slowTest])
                for name, options in {
                    "whole": {"compile": "whole", "host": "1g"},
                    "mixed": {"dtype": "fp32", "autocast": "fp16", "optimizer": "sgd"},
                    "adafactor": {"optimizer": "adafactor"},
                    "8bit": {"optimizer": "adamw_8bit"},
                    "4bit": {"lora": 8, "load_in_4bit": True},
                }.items()
            ),
        ],
    )
    def test_it_trains_the_state_that_was_estimated(self, options):
        save_llama("llama", width=128)
        config = transformers.AutoConfig.from_pretrained("llama")
        transformers.LlamaForCausalLM(config).save_pretrained("llama")
        answer = estimate("llama", "4g", seq_len=16, **options)
        ids = torch.ones(1, 16, dtype=torch.long)
        batches = options.get("accumulate", 1)
        names = self.run_script(
            answer, lambda: {"input_ids": ids, "labels": ids}, batches
        )
        self.assertSameState(answer, names)

    @slowTest
    def test_it_shards_the_layers(self):
        save_llama("llama", width=128)
        config = transformers.AutoConfig.from_pretrained("llama")
        transformers.LlamaForCausalLM(config).save_pretrained("llama")
        answer, ids = (
            estimate("llama", "4g", seq_len=16, cards=2),
            torch.ones(1, 16).long(),
        )
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        self.addCleanup(dist.destroy_process_group)
        self.run_script(answer, lambda: {"input_ids": ids, "labels": ids})
        self.assertIn("(*model.model.layers.children(), loss_of)", answer.script)

    @slowTest
    @parametrize("how", ["whole", "layers"])
    def test_it_calls_the_users_function(self, how):
        answer = estimate("mine:sized", "4g", batch_size=7, dtype="bf16", compile=how)
        self.assertIn("mine.sized(batch_size=7, seq_len=5)", answer.script)
        names = self.run_script(
            answer, lambda: torch.ones(5, 7, 64, dtype=torch.bfloat16)
        )
        self.assertSameState(answer, names)

    @slowTest
    def test_it_trains_a_diffusion_model(self):
        sizes = {"num_attention_heads": 2, "attention_head_dim": 64, "num_layers": 2}
        model = diffusers.DiTTransformer2DModel(**sizes, sample_size=8)
        model.save_pretrained("pipeline/transformer")
        write("pipeline/model_index.json", {"transformer": []})
        answer = estimate("pipeline", "4g", lora=4)
        self.assertIn(
            "hidden_states of 1 x 4 x 8 x 8, timestep, class_labels and target",
            answer.script,
        )
        self.assertIsNone(answer.tokens_per_second)

        def batch():
            latents, one = torch.randn(1, 4, 8, 8), torch.ones(1, dtype=torch.long)
            inputs = {"hidden_states": latents.bfloat16(), "target": latents}
            return inputs | {"timestep": one, "class_labels": one}

        self.assertSameState(answer, self.run_script(answer, batch))


if __name__ == "__main__":
    run_tests()
