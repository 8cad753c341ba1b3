# Owner(s): ["module: functorch"]

import tempfile

import transformers
import trl
from ac_common import has_values
from ac_common_limit import MemoryLimitTestCase
from test_trl import texts, tokenizer

import torch
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize, run_tests, slowTest
from torch_knapsack.hf import limit_memory


LENGTH, VOCABULARY = 2048, 128256


class TestTRL(MemoryLimitTestCase):
    def train(self, kind, limit_bytes=None):
        """With TRL's defaults. Return the losses, the peak and the limit."""

        def llama():
            torch.manual_seed(0)
            sizes = dict(hidden_size=256, intermediate_size=1024, num_attention_heads=4)
            config = transformers.LlamaConfig(
                vocab_size=VOCABULARY, num_hidden_layers=2, **sizes
            )
            return transformers.LlamaForCausalLM(config)

        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        config = getattr(trl, f"{kind}Config")(
            folder.name,
            max_steps=4,
            max_length=LENGTH,
            logging_steps=1,
            save_strategy="no",
        )
        config._n_gpu = 1
        data, extra = texts(text=LENGTH), {}
        if kind == "DPO":
            data = texts(prompt=8, chosen=LENGTH // 2, rejected=LENGTH // 2)
            extra["ref_model"] = llama()
        trainer = getattr(trl, f"{kind}Trainer")(
            llama(),
            args=config,
            train_dataset=data,
            processing_class=tokenizer(),
            **extra,
        )
        limit = limit_bytes and limit_memory(trainer, limit_bytes)
        torch.cuda.reset_peak_memory_stats()
        trainer.train()
        losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
        return losses, torch.cuda.max_memory_allocated(), limit

    @slowTest
    @parametrize("kind", ["SFT", "DPO"])
    def test_the_head_is_planned_in_place_of_the_triton_one(self, device, kind):
        logits_bytes = 2 * 4 * LENGTH * VOCABULARY
        losses, peak_bytes, limit = self.train(kind, logits_bytes)
        self.assertLessEqual(peak_bytes, logits_bytes)
        self.assertRegex(str(limit), r"\nhead_and_loss .* [1-9]\d*(\n|$)")
        if has_values(device):
            self.assertEqual(losses, self.train(kind)[0], atol=0, rtol=2e-2)


instantiate_device_type_tests(TestTRL, globals(), only_for="cuda")


if __name__ == "__main__":
    run_tests()
