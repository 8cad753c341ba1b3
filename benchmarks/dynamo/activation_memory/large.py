"""Train a model that is larger than the card, and print what each step held on either side.

It is placed from the CPU, and trains in bfloat16 with fused AdamW and clipping. The run fails
if a step exceeds a limit. No weight is initialized, so on a mock driver none takes RAM.
"""

import argparse
import time
from typing import Any

import common
import gpu_step
import models
import start_full
from gpu_step import gib

import torch


# The family, the widths of the layers and their MLPs, layers, heads and words.
_SHAPES = {
    "llama-3b": ("llama", 3072, 8192, 28, 24, 128256),
    "llama-8b": ("llama", 4096, 14336, 32, 32, 128256),
    "qwen-32b": ("qwen3", 5120, 25600, 64, 64, 151936),
    "llama-70b": ("llama", 8192, 28672, 80, 64, 128256),
}


def _language_model(args: argparse.Namespace) -> Any:
    import peft
    import transformers

    family, width, mlp, layers, heads, words = _SHAPES[args.model]
    config = transformers.AutoConfig.for_model(
        family,
        hidden_size=width,
        intermediate_size=mlp,
        num_hidden_layers=args.layers or layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=words,
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16
        )
    model.to_empty(device="cpu").set_attn_implementation(
        models.attention_without_masks()
    )
    lora = peft.LoraConfig(r=16, target_modules="all-linear")
    return peft.get_peft_model(model, lora) if args.lora else model


def main(argv: list[str]) -> int:
    from torch_knapsack.by_layer import LossByLayer

    parser = argparse.ArgumentParser(prog="run.py large", description=__doc__)
    add = parser.add_argument
    add("model", choices=[*_SHAPES, "flux"], help="flux always has LoRA")
    add("--lora", action="store_true")
    add("--batch-size", type=common.positive_int, default=1)
    add("--length", type=common.positive_int, default=4096, help="in tokens")
    add("--accumulate", type=common.positive_int, default=1)
    add("--layers", type=common.positive_int)
    add("--steps", type=common.positive_int, default=6)
    add("--limit", default="90%")
    add("--host", required=True)
    args = parser.parse_args(argv)
    limit = gpu_step.memory_limit(args.limit, args.host)

    if args.model == "flux":
        model = limit.place(start_full.flux_lora(args.layers, "cpu"))
        loss_of = LossByLayer(model, start_full.flux_error)
        batch = start_full.flux_batch(args.length)
    else:
        loss_of = LossByLayer(model := limit.place(_language_model(args)))
        ids = torch.ones(args.batch_size, args.length, dtype=torch.long, device="cuda")
        batch = {"input_ids": ids, "labels": ids}
    trained = [x for x in model.train().parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)

    header = ["step", "allocated GiB", "reserved GiB", "pinned GiB", "CPU s"]
    print(common.markdown_table(header, []))
    is_over = False
    for step in range(1, args.steps + 1):
        start = time.process_time()
        with limit:
            for _ in range(args.accumulate):
                loss_of(**batch).backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        allocated, reserved = (
            torch.cuda.max_memory_allocated(),
            torch.cuda.max_memory_reserved(),
        )
        pinned = torch.cuda.host_memory_stats().get("allocated_bytes.peak", 0)
        seconds = round(time.process_time() - start)
        gpu_step.print_row(step, *map(gib, (allocated, reserved, pinned)), seconds)
        status = limit._controller.status()
        is_over |= reserved > status.limit_bytes or pinned > status.host_limit_bytes
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.reset_peak_host_memory_stats()
    print(f"\n{limit}")
    return int(is_over)
