# Owner(s): ["module: functorch"]

import os
import re
import tempfile
import warnings

import accelerate
import peft
import pytorch_lightning as pl
import transformers
import trl
from ac_common_limit import MemoryLimitTestCase
from test_estimate import save_llama
from test_hf import llama, pad, rows
from test_lightning import Task
from test_trl import texts, tokenizer
from tool_fixtures import ROOT

import torch
import torch.distributed as dist
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
)
from torch.utils.memory_limit import MemoryLimit
from torch_knapsack.hf import limit_memory


def examples(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


(OF_ESTIMATE,) = examples("docs/estimate.md")
EXAMPLES = examples("docs/fitting.md") + examples("docs/larger.md")
# Two are measured, and then the plans are chosen and checked.
STEPS = 4


@instantiate_parametrized_tests
class TestManual(MemoryLimitTestCase):
    def test_readme_starts_with_examples_that_are_run(self):
        self.assertEqual(examples("README.md")[:2], [EXAMPLES[5], EXAMPLES[0]])

    @slowTest
    def test_example_of_estimate_fits(self):
        with tempfile.TemporaryDirectory() as folder:
            save_llama(folder)
            exec(OF_ESTIMATE.replace("./my-model", folder), names := {})
        self.assertTrue(names["answer"].fits)

    @parametrize("number", range(len(EXAMPLES)))
    def test_example_plans_a_compiled_graph_under_its_limit(self, number):
        source, model = EXAMPLES[number], llama()
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        args = transformers.TrainingArguments(
            folder.name, max_steps=STEPS, use_cpu=True
        )
        names = {
            **globals(),
            "args": args,
            "dataset": rows(8),
            "loader": [pad(rows(8))] * STEPS * (2 if "batches" in source else 1),
            "model": model,
            "optimizer": torch.optim.AdamW(model.parameters()),
            "trainer": transformers.Trainer(model, args, train_dataset=rows(8)),
            "limit_memory": limit_memory,
            "MemoryLimit": MemoryLimit,
            "peft": peft,
            "pl": pl,
            "trl": trl,
        }
        if "trl." in source:
            config = trl.SFTConfig(
                folder.name, max_steps=STEPS, use_cpu=True, bf16=False
            )
            names |= dict(config=config, texts=texts(text=8), tokenizer=tokenizer())
        elif "pl." in source:
            names |= dict(task=Task(), loader=iter([torch.arange(8)] * STEPS))
            self.addCleanup(os.chdir, os.getcwd())
            os.chdir(folder.name)  # Its logs go there.
        elif "accelerator" in source:
            names["accelerator"] = accelerate.Accelerator(cpu=True)
        elif "no_grad" in source:
            # It is one step, and plans as it compiles: these logits alone take 8 MiB.
            source = source.replace("70GiB", "4MiB")
            names["loader"] = [pad(rows(*[64] * 16))]
        if "Distributed" in source or "fsdp" in source:
            dist.init_process_group(
                "gloo", store=dist.HashStore(), rank=0, world_size=1
            )
            self.addCleanup(dist.destroy_process_group)
        with torch.compiler.set_stance(force_backend="aot_eager"):
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "MemoryLimit: nothing")
                exec(source, names)
        limit = names["limit"]
        if "no_grad" in source:
            self.assertLessEqual(limit.peak_bytes, 4 * 2**20)
        else:
            self.assertTrue(limit.settled)
            self.assertRegex(str(limit), r"\ngraph +calls")


if __name__ == "__main__":
    run_tests()
