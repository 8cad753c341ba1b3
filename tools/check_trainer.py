"""
Fine-tunes a pretrained model with LoRA through Trainer, in bfloat16 and on padded text:
first with gradient checkpointing, and then under a share of the memory that took.
"""

import argparse
import contextlib
import functools
import sys
import tempfile
import time
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import peft
import transformers
from activation_benchmark.arms import Settings
from activation_benchmark.isolation import run_isolated
from activation_benchmark.total import total_peak

import torch
from torch_knapsack.hf import limit_memory


class Run(NamedTuple):
    losses: list[float]
    peak_bytes: list[int]


class _Meter(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.peaks: list[int] = []
        self._step = contextlib.ExitStack()

    def on_step_begin(self, args: Any, *_: Any, **__: Any) -> None:
        self._step.enter_context(total_peak(self.peaks, args.device))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._step.close()


def _examples(tokenizer: Any, args: argparse.Namespace) -> Any:
    """The topics of Python's language reference, some of which are short."""
    texts = [topics[name] for name in sorted(topics)][: args.steps * args.batch_size]
    return [tokenizer(text, truncation=True, max_length=args.seq_len) for text in texts]


def _train(args: argparse.Namespace, limit_bytes: int | None) -> Run:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    with tempfile.TemporaryDirectory() as folder:
        trainer = transformers.Trainer(
            adapted,
            transformers.TrainingArguments(
                folder,
                max_steps=args.steps,
                per_device_train_batch_size=args.batch_size,
                learning_rate=1e-3,
                bf16=True,
                use_cpu=not torch.cuda.is_available(),
                gradient_checkpointing=limit_bytes is None,
                logging_steps=1,
                save_strategy="no",
            ),
            transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            _examples(tokenizer, args),
        )
        limit = limit_memory(trainer, limit_bytes) if limit_bytes else None
        trainer.add_callback(meter := _Meter())
        trainer.train()
    if limit:
        print(limit)
    history = trainer.state.log_history
    return Run([entry["loss"] for entry in history if "loss" in entry], meter.peaks)


def _in_a_process(args: argparse.Namespace, limit_bytes: int | None) -> Run:
    start = time.monotonic()
    run = run_isolated(functools.partial(_train, args, limit_bytes), Settings())
    print(f"Took {time.monotonic() - start:.0f} s", flush=True)
    return run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--share", type=float, default=0.6)
    parser.add_argument("--tolerance", type=float, default=0.01, help="per loss")
    args = parser.parse_args()

    theirs = _in_a_process(args, None)
    limit_bytes = int(args.share * max(theirs.peak_bytes))
    ours = _in_a_process(args, limit_bytes)
    print("step  checkpointing: loss, MiB  limit_memory: loss, MiB")
    for step, (a, a_bytes, b, b_bytes) in enumerate(zip(*theirs, *ours), 1):
        print(
            f"{step:4}  {a:18.4f} {a_bytes / 2**20:5.0f}  {b:17.4f} {b_bytes / 2**20:5.0f}"
        )
    gaps = [abs(b / a - 1) for a, b in zip(theirs.losses, ours.losses, strict=True)]
    print(
        f"The limit is {limit_bytes / 2**20:.0f} MiB, and the losses are {max(gaps):.2%} apart"
    )
    holds = max(ours.peak_bytes) <= limit_bytes
    return int(not (holds and all(gap <= args.tolerance for gap in gaps)))


if __name__ == "__main__":
    sys.exit(main())
