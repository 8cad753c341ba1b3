# Owner(s): ["module: functorch"]

import contextlib
import tempfile

import peft
import transformers
from ac_common_limit import MemoryLimitTestCase
from activation_benchmark.total import total_peak

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
)
from torch_knapsack.hf import limit_memory
from torch_knapsack.trainers.largest import largest_batch


VOCABULARY = 2048


def llama(**sizes):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **dict(num_hidden_layers=1, hidden_size=32, intermediate_size=64) | sizes,
        num_attention_heads=2,
        vocab_size=VOCABULARY,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def rows(*lengths):
    texts = ([(7 * i + n) % VOCABULARY for i in range(n)] for n in lengths)
    return [{"input_ids": text, "labels": text} for text in texts]


def pad(batch):
    def column(values, filler):
        tensors = [torch.tensor(value) for value in values]
        return torch.nn.utils.rnn.pad_sequence(tensors, True, filler)

    texts = [row["input_ids"] for row in batch]
    mask = column([[1] * len(text) for text in texts], 0)
    return dict(
        input_ids=column(texts, 0), labels=column(texts, -100), attention_mask=mask
    )


def train(trainer, **options):
    """The losses, and the most that was alive in any step."""
    peaks, step = [], contextlib.ExitStack()
    begin, end = transformers.TrainerCallback(), transformers.TrainerCallback()
    begin.on_step_begin = lambda *_, **__: step.enter_context(total_peak(peaks))
    end.on_step_end = lambda *_, **__: step.close()
    trainer.callback_handler.callbacks.insert(0, begin)
    trainer.add_callback(end)
    with step:
        trainer.train(**options)
    history = trainer.state.log_history
    return [row["loss"] for row in history if "loss" in row], max(peaks)


@instantiate_parametrized_tests
class TestTrainer(MemoryLimitTestCase):
    def trainer(self, model, data, kind=transformers.Trainer, **options):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        defaults = dict(max_steps=4, logging_steps=1, save_strategy="no", use_cpu=True)
        args = transformers.TrainingArguments(
            folder.name, per_device_train_batch_size=4, **defaults | options
        )
        return kind(model, args, pad, train_dataset=data, eval_dataset=data[:2])

    def test_three_fifths_of_checkpointing_hold_with_the_same_losses(self):
        data, options = rows(*[128] * 8), dict(gradient_accumulation_steps=2)
        model = llama()
        model.gradient_checkpointing_enable()
        expected, total = train(self.trainer(model, data, **options))
        del model
        options["torch_compile_backend"] = "aot_eager"
        trainer = self.trainer(llama(), data, **options)
        limit = limit_memory(trainer, int(0.6 * total))
        losses, peak = train(trainer)
        self.assertLessEqual(peak, 0.6 * total)
        self.assertEqual(losses, expected, atol=1e-3, rtol=0)
        self.assertTrue(limit.settled)
        self.assertEqual(trainer.predict(data[:2]).predictions.shape[-1], VOCABULARY)

    def test_lora_in_bfloat16_with_padding_is_saved_and_resumed(self):
        def trainer(**options):
            model = peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM"))
            options |= dict(bf16=True, learning_rate=0.05, max_steps=2)
            return self.trainer(model, rows(9, 12, 16, 5), **options)

        plain = trainer(save_strategy="steps", save_steps=1)
        expected, _ = train(plain)
        resumed = trainer(torch_compile_backend="aot_eager")
        limit = limit_memory(resumed, "1GiB")
        checkpoint = f"{plain.args.output_dir}/checkpoint-1"
        losses, _ = train(resumed, resume_from_checkpoint=checkpoint)
        self.assertEqual(losses, expected, atol=5e-3, rtol=0)
        self.assertIn("LlamaDecoderLayer.forward", str(limit))

        resumed.save_model()
        saved = (resumed.args.output_dir, checkpoint)
        self.assertEqual(*(list(peft.load_peft_weights(path)) for path in saved))

    @parametrize(
        "how", ["subclass", "smoothing", subtest("ddp", decorators=[slowTest])]
    )
    def test_a_loss_of_the_trainers_own_gets_tiles(self, how):
        class Custom(transformers.Trainer):
            def compute_loss(self, model, inputs, return_outputs=False, **_):
                labels, outputs = inputs.pop("labels"), model(**inputs)
                losses = F.cross_entropy(
                    outputs.logits.flatten(0, 1), labels.flatten(), reduction="none"
                )
                loss = (losses * (1 - (-losses).exp()).square()).mean()
                return (loss, outputs) if return_outputs else loss

            def _wrap_model(self, model, *args, **kwargs):
                if how != "ddp":
                    return model
                return DistributedDataParallel(model, find_unused_parameters=True)

        def trainer(**options):
            options |= dict(
                max_steps=2, label_smoothing_factor=0.1 * (how == "smoothing")
            )
            kind = transformers.Trainer if how == "smoothing" else Custom
            return self.trainer(llama(), rows(*[128] * 4), kind, **options)

        if how == "ddp":
            dist.init_process_group(
                "gloo", store=dist.HashStore(), rank=0, world_size=1
            )
            self.addCleanup(dist.destroy_process_group)
        expected, _ = train(trainer())
        limited = trainer(torch_compile_backend="aot_eager")
        limit_memory(limited, 4 * 2**20)
        losses, peak = train(limited)
        self.assertEqual(losses, expected, atol=1e-4, rtol=0)
        self.assertLess(peak, 4 * 2**20)  # The logits alone take that.

    def test_evaluation_of_the_loss_keeps_the_limit(self):
        trainer = self.trainer(
            llama(), rows(512, 512), torch_compile_backend="aot_eager"
        )
        expected, peaks = trainer.evaluate()["eval_loss"], []
        limit_memory(trainer, "6MiB")
        with total_peak(peaks):
            self.assertEqual(
                trainer.evaluate()["eval_loss"], expected, atol=1e-4, rtol=0
            )
        self.assertLess(peaks[0], 6 * 2**20)

    def test_metrics_of_reduced_logits_keep_the_limit_in_a_subclass(self):
        class Own(transformers.Trainer):
            def prediction_step(self, *args, **kwargs):
                return super().prediction_step(*args, **kwargs)

        data, peaks = rows(512, 512), []
        trainer = self.trainer(llama(), data, Own, torch_compile_backend="aot_eager")
        trainer.preprocess_logits_for_metrics = lambda logits, _: logits.argmax(-1)
        trainer.compute_metrics = lambda found: {"sum": found.predictions.sum()}
        expected = trainer.evaluate()
        limit_memory(trainer, "6MiB")
        with total_peak(peaks):
            found = trainer.evaluate()
        for key in ("eval_loss", "eval_sum"):
            self.assertEqual(found[key], expected[key], atol=1e-4, rtol=0)
        self.assertLess(peaks[0], 6 * 2**20)

    def test_the_largest_batch_is_known_before_it_comes(self):
        self.assertEqual(
            largest_batch(self.trainer(llama(), rows(*range(5, 30)))), (4, 29)
        )
        self.assertIsNone(largest_batch(self.trainer(llama(), rows(*[9] * 8))))

    def test_a_refusal_ends_the_step_and_gives_checkpointing_back(self):
        model = llama()
        model.gradient_checkpointing_enable()
        trainer = self.trainer(
            model, rows(8), torch_compile_backend="aot_eager", max_steps=1
        )
        limit_memory(trainer, "10KiB")
        with self.assertRaisesRegex(torch.OutOfMemoryError, "lowest total"):
            trainer.train()
        self.assertTrue(model.model.layers[0].gradient_checkpointing)
        self.assertTrue(model._require_grads_hooks)
        limit = limit_memory(trainer, "1GiB")
        trainer.train()
        self.assertEqual(
            trainer.state.log_history[0]["memory_peak_gib"] * 2**30, limit.peak_bytes
        )

    @slowTest
    def test_a_mixture_with_its_routers_loss_gets_tiles(self):
        def mixture():
            torch.manual_seed(0)
            sizes = dict(
                hidden_size=32,
                moe_intermediate_size=32,
                num_attention_heads=2,
                num_key_value_heads=1,
            )
            config = transformers.Qwen3MoeConfig(
                vocab_size=VOCABULARY,
                num_hidden_layers=1,
                num_experts=4,
                num_experts_per_tok=2,
                output_router_logits=True,
                **sizes,
            )
            return transformers.Qwen3MoeForCausalLM(config)

        data = rows(*[128] * 4)
        expected, _ = train(self.trainer(mixture(), data))
        trainer = self.trainer(mixture(), data, torch_compile_backend="aot_eager")
        limit = limit_memory(trainer, "5MiB")
        losses, peak = train(trainer)
        self.assertNotIn("eagerly", str(limit))
        self.assertEqual(losses, expected, atol=1e-4, rtol=0)
        self.assertLess(peak, 5 * 2**20)

    @slowTest
    def test_qlora_dequantizes_less_than_a_layer_at_once(self):
        def trainer(**options):
            bits = transformers.BitsAndBytesConfig(load_in_4bit=True)
            model = transformers.AutoModelForCausalLM.from_pretrained(
                folder, quantization_config=bits, device_map="cpu"
            )
            torch.manual_seed(0)
            lora = peft.LoraConfig(
                task_type="CAUSAL_LM", target_modules="all-linear", r=1
            )
            return self.trainer(
                peft.get_peft_model(model, lora), rows(8), learning_rate=0.01, **options
            )

        model = llama(num_hidden_layers=3, hidden_size=128, intermediate_size=512)
        layer_bytes = sum(x.nbytes for x in model.model.layers[0].parameters())
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            del model
            expected, _ = train(trainer())
            limited = trainer(torch_compile_backend="aot_eager")
        limit_memory(limited, "1GiB")
        losses, peak = train(limited)
        self.assertEqual(losses, expected, atol=1e-3, rtol=0)
        with total_peak(at_rest := []):
            pass
        self.assertLess(peak - at_rest[0], layer_bytes)

    def test_deepspeed_is_refused(self):
        trainer = self.trainer(llama(), rows(8))
        # Trainer sets this from its arguments, and from `accelerate launch`.
        trainer.is_deepspeed_enabled = True
        with self.assertRaisesRegex(ValueError, "does not work with DeepSpeed"):
            limit_memory(trainer, "1GiB")

    def test_what_is_no_trainer_is_named(self):
        with self.assertRaisesRegex(TypeError, "Trainer, got LlamaForCausalLM"):
            limit_memory(llama(), "1GiB")


if __name__ == "__main__":
    run_tests()
