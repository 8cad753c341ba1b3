# Owner(s): ["module: functorch"]
"""
At the peak that Trainer reaches with its own checkpointing, limit_memory trains, with the
same losses. AC_ARCHITECTURES=llama,bert chooses among the architectures.
"""

import os
import tempfile

import peft
import transformers
from ac_architectures import ARCHITECTURES, build
from ac_common_limit import MemoryLimitTestCase
from test_hf import train

import torch
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
)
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


@instantiate_parametrized_tests
class TestNeverWorse(MemoryLimitTestCase):
    def trainer(self, name, adapter, **options):
        model, batch = build(name)
        if adapter:
            model = peft.get_peft_model(model, ADAPTERS[adapter]())
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        rows = [dict(zip(batch, row)) for row in zip(*batch.values())]
        args = transformers.TrainingArguments(
            folder.name,
            max_steps=4,
            per_device_train_batch_size=len(rows),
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
        return transformers.Trainer(model, args, train_dataset=rows)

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

    @parametrize(
        "adapter",
        [subtest(x, decorators=[slowTest] * (x != "dora")) for x in ADAPTERS],
    )
    def test_adapter(self, adapter):
        self.check("llama", adapter)


if __name__ == "__main__":
    run_tests()
