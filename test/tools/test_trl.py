# Owner(s): ["module: functorch"]

import tempfile

import datasets
import peft
import tokenizers
import transformers
import trl
from ac_common_limit import MemoryLimitTestCase
from test_hf import llama, train, VOCABULARY
from trl.kernels import ChunkedLogProbFunction

import torch
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
)
from torch_knapsack.hf import limit_memory
from torch_knapsack.trainers.trl_head import head


def tokenizer():
    names = {f"w{i}": i for i in range(VOCABULARY)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(names, unk_token="w2"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", eos_token="w1"
    )


def text(length, seed):
    return "".join(f" w{1000 + (7 * i + seed) % 1000}" for i in range(length)) + " "


def texts(**lengths):
    """Four rows, each shorter than the last."""
    return datasets.Dataset.from_list(
        [
            {key: text(n - row, row + n) for key, n in lengths.items()}
            for row in range(4)
        ]
    )


def reward(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def make_trainer(kind, folder, lora=False, trainer_type=None, **options):
    """With TRL's defaults, but in float32, so that losses can be compared closely."""
    model, extra = llama(), {}
    settings = dict(
        max_steps=3,
        per_device_train_batch_size=4,
        learning_rate=0.01,
        logging_steps=1,
        save_strategy="no",
        bf16=False,
        use_cpu=True,
    )
    if lora:
        extra["peft_config"] = peft.LoraConfig(task_type="CAUSAL_LM")
    if kind == "SFT":
        data = texts(text=128)
    elif kind == "DPO":
        data = texts(prompt=8, chosen=56, rejected=40)
        extra["ref_model"] = None if lora else llama()
    else:
        data, extra["reward_funcs"] = texts(prompt=120), reward
        settings |= dict(num_generations=2, max_completion_length=4)
    trainer = (trainer_type or getattr(trl, f"{kind}Trainer"))(
        model,
        args=getattr(trl, f"{kind}Config")(folder, **settings | options),
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer(),
        **extra,
    )
    return trainer


@instantiate_parametrized_tests
class TestTRL(MemoryLimitTestCase):
    def trainer(self, kind, **options):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        return make_trainer(kind, folder.name, **options)

    @parametrize(
        "kind,options",
        [
            subtest(("SFT", {}), "sft"),
            subtest(("DPO", dict(lora=True)), "dpo_lora", [slowTest]),
            subtest(("GRPO", {}), "grpo", [slowTest]),
            subtest(("GRPO", dict(lora=True, beta=0.1)), "grpo_lora", [slowTest]),
            subtest(("DPO", {}), "dpo", [slowTest]),
            subtest(
                ("SFT", dict(lora=True, packing=True, max_length=512)),
                "sft_lora_packed",
                [slowTest],
            ),
        ],
    )
    def test_three_fifths_of_the_defaults_hold_with_their_logs(self, kind, options):
        plain = self.trainer(kind, **options)
        _, total = train(plain)
        expected = plain.state.log_history[:-1]
        del plain
        trainer = self.trainer(kind, torch_compile_backend="aot_eager", **options)
        limit = limit_memory(trainer, int(0.6 * total))
        _, peak = train(trainer)
        self.assertLessEqual(peak, 0.6 * total)
        for wanted, logged in zip(expected, trainer.state.log_history):
            wanted.pop("step_time", None)
            same = {key: logged[key] for key in wanted}
            self.assertEqual(same, wanted, atol=1e-3, rtol=1e-3)
        self.assertEqual(logged["memory_peak_gib"] * 2**30, limit.peak_bytes)
        self.assertRegex(
            str(limit), r"(?s)\nLlamaDecoderLayer.forward .*\nhead_and_loss "
        )
        self.assertTrue(trainer.model.is_activation_checkpointing)

    def test_with_memory_to_spare_nothing_is_recomputed(self):
        trainer = self.trainer("SFT", torch_compile_backend="aot_eager", max_steps=2)
        limit = limit_memory(trainer, "1GiB")
        trainer.train()
        self.assertEqual(limit.recomputed_share, 0)
        self.assertNotIn("checkpoint()", str(limit))

    def test_the_head_is_trls(self):
        hidden, weight, bias = (
            torch.randn(shape, requires_grad=True) for shape in [(9, 8), (32, 8), (32,)]
        )
        targets = torch.cat(
            [torch.randint(32, (8,)), (hidden @ weight.T + bias)[8:].argmax(1)]
        )
        outputs = "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"
        operands = hidden, weight, bias, targets, 0.7
        theirs = ChunkedLogProbFunction.apply(*operands, 16, 30.0, 0.5, outputs)
        ours = head(*operands, 30.0, 0.5, outputs)
        self.assertEqual(ours, theirs)
        gradients = (
            torch.autograd.grad((x[0] + x[1].square()).sum(), operands[:3])
            for x in (ours, theirs)
        )
        self.assertEqual(*gradients)


if __name__ == "__main__":
    run_tests()
