"""The start of SFTTrainer's LoRA run on Qwen3 8B's shape, on CUDA or the mock of it."""

import os
import random
import tempfile
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.config


_LONGEST, _ROWS = 2048, 64


def train(layers: int, steps: int, limit: str | None) -> tuple[float, float, int]:
    """
    The CPU seconds of the steps, their peak over the limit, and the graphs compiled. Without
    a limit each layer is under plain torch.compile, and the trainer has its defaults.
    """
    import datasets
    import peft
    import tokenizers
    import transformers
    import trl

    from torch._dynamo.utils import counters
    from torch_knapsack.hf import limit_memory

    torch._inductor.config.fx_graph_cache = True
    torch._functorch.config.enable_autograd_cache = True
    config = transformers.Qwen3Config(
        hidden_size=4096,
        intermediate_size=12288,
        num_hidden_layers=layers,
        num_key_value_heads=8,
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16
        )
    words = tokenizers.models.WordLevel({"pad": 0, "end": 1}, unk_token="pad")
    lengths = random.Random(0).choices(range(_LONGEST // 8, _LONGEST), k=_ROWS)
    with tempfile.TemporaryDirectory() as folder:
        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig(
                folder,
                per_device_train_batch_size=2,
                max_length=_LONGEST,
                max_steps=steps,
                save_strategy="no",
                disable_tqdm=True,
                dataloader_pin_memory=False,
            ),
            train_dataset=datasets.Dataset.from_dict(
                {"input_ids": [[2] * length for length in lengths]}
            ),
            processing_class=transformers.PreTrainedTokenizerFast(
                tokenizer_object=tokenizers.Tokenizer(words),
                pad_token="pad",
                eos_token="end",
            ),
            peft_config=peft.LoraConfig(r=16, target_modules="all-linear"),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        memory_limit: Any = limit and limit_memory(trainer, limit)
        for layer in () if limit else model.model.layers:
            layer.compile()
        start = sum(os.times()[:4])
        trainer.train()
        seconds = sum(os.times()[:4]) - start
    share = 0.0
    if memory_limit:
        limit_bytes = memory_limit._controller.limit_bytes
        share = torch.cuda.max_memory_reserved() / limit_bytes
    return seconds, share, counters["stats"]["unique_graphs"]
