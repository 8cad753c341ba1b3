# Owner(s): ["module: functorch"]

import contextlib
import tempfile

import peft
import transformers
from ac_common_limit import MemoryLimitTestCase
from activation_benchmark.total import total_peak

import torch
from torch.testing._internal.common_utils import run_tests
from torch_knapsack.hf import limit_memory


VOCABULARY = 2048


def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        num_hidden_layers=1,
        hidden_size=32,
        intermediate_size=64,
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
        self.assertIn("_loss_alone", str(limit))

        resumed.save_model()
        saved = (resumed.args.output_dir, checkpoint)
        self.assertEqual(*(list(peft.load_peft_weights(path)) for path in saved))

    def test_custom_loss_gets_the_logits_and_a_refusal_ends_the_step(self):
        shapes = []

        class Custom(transformers.Trainer):
            def compute_loss(self, model, inputs, **_):
                shapes.append((logits := model(**inputs).logits).shape)
                return logits.square().mean()

        trainer = self.trainer(
            llama(), rows(8), Custom, torch_compile_backend="aot_eager"
        )
        limit_memory(trainer, "10KiB")
        with self.assertRaisesRegex(torch.OutOfMemoryError, "lowest total"):
            trainer.train()
        self.assertEqual(shapes, [(1, 8, VOCABULARY)])
        limit = limit_memory(trainer, "1GiB")
        trainer.args.max_steps = 1
        trainer.train()
        self.assertLess(limit.peak_bytes, 2**30)

    def test_what_is_no_trainer_is_named(self):
        with self.assertRaisesRegex(TypeError, "Trainer, got LlamaForCausalLM"):
            limit_memory(llama(), "1GiB")


if __name__ == "__main__":
    run_tests()
