"""Train a model that is larger than the card, and print what each step held on either side.

It is placed from the CPU, and trains in bfloat16 with fused AdamW and clipping. The run fails
if a step exceeds a limit. No weight is initialized, so on a mock driver none takes RAM.

The rival runs eagerly with the library's checkpointing, and has all layers on the host: by
FSDP2's CPUOffloadPolicy, or for flux by diffusers' group offloading. What that copies to
the CPU or updates there does take RAM.

--start compares the CPU time of the first steps with that of a plain run, which has each
layer checkpointed and compiled. The card must hold that one, so give --limit as a size.
"""

import argparse
import contextlib
import functools
import gc
import time
from collections.abc import Callable
from typing import Any

import common
import gpu_step
import models
import start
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
# A share of a step.
_WAITING_ERROR = 0.15


def _language_model(args: argparse.Namespace, device: str) -> Any:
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
    model.to_empty(device=device).set_attn_implementation(
        models.attention_without_masks()
    )
    lora = peft.LoraConfig(r=16, target_modules="all-linear")
    return peft.get_peft_model(model, lora) if args.lora else model


def _ours(args: argparse.Namespace, limit: Any) -> tuple[Any, Any]:
    from torch_knapsack.by_layer import LossByLayer

    if args.model == "flux":
        model = limit.place(start_full.flux_lora(args.layers, "cpu"))
        return model, LossByLayer(model, start_full.flux_error)
    return (model := limit.place(_language_model(args, "cpu"))), LossByLayer(model)


def _rival(args: argparse.Namespace) -> tuple[Any, Any]:
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from torch_knapsack.trainers.layers import layers_of

    if args.model == "flux":
        model = start_full.flux_lora(args.layers, "cpu")
        model.enable_gradient_checkpointing()
        model.enable_group_offload(torch.device("cuda"), num_blocks_per_group=1)
        return model, lambda **batch: start_full.flux_error(model(**batch))
    torch.distributed.init_process_group(
        "fake", store=FakeStore(), rank=0, world_size=1
    )
    model, mesh = (
        _language_model(args, "meta"),
        torch.distributed.init_device_mesh("cuda", (1,)),
    )
    model.gradient_checkpointing_enable()
    for module in (*layers_of(model), model):
        # Pinning copies each weight, which takes RAM and changes no peak.
        fully_shard(
            module, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=False)
        )
    for buffer in model.to_empty(device="cpu").buffers():
        buffer.data = buffer.cuda()
    return model, lambda **batch: model(**batch, use_cache=False).loss


def _plain(args: argparse.Namespace) -> tuple[Any, Any]:
    from torch_knapsack.trainers.layers import layers_of

    if is_flux := args.model == "flux":
        (
            model := start_full.flux_lora(args.layers, "cuda")
        ).enable_gradient_checkpointing()
    else:
        (model := _language_model(args, "cuda")).gradient_checkpointing_enable()
    for layer in layers_of(model):
        layer.compile()
    if is_flux:
        return model, lambda **batch: start_full.flux_error(model(**batch))
    return model, lambda **batch: model(**batch, use_cache=False).loss


def _batch(args: argparse.Namespace) -> dict[str, torch.Tensor]:
    if args.model == "flux":
        return start_full.flux_batch(args.length)
    ids = torch.ones(args.batch_size, args.length, dtype=torch.long, device="cuda")
    return {"input_ids": ids, "labels": ids}


def _step_of(args: argparse.Namespace, limit: Any) -> Callable[[], None]:
    if limit:
        model, loss_of = _ours(args, limit)
    else:
        model, loss_of = _rival(args) if args.rival else _plain(args)
    trained = [x for x in model.train().parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=not args.rival or None)
    batch = _batch(args)

    def step() -> None:
        with limit or contextlib.nullcontext():
            for _ in range(args.accumulate):
                loss_of(**batch).backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()

    return step


def _start(
    args: argparse.Namespace, _: Any, steps: int, size: str | None
) -> start_full.Start:
    step = _step_of(args, limit := size and gpu_step.memory_limit(size, args.host))
    return start_full.timed(lambda: [step() for _ in range(steps)], limit)


def _train(args: argparse.Namespace, limit: Any) -> tuple[bool, float]:
    """Whether a step was over a limit, and the seconds of the last."""
    take_step = _step_of(args, limit)
    header = ["step", "allocated GiB", "reserved GiB", "pinned GiB", "seconds"]
    print(common.markdown_table(header, []))
    is_over, seconds = False, 0.0
    for step in range(1, args.steps + 1):
        began = time.perf_counter()
        take_step()
        seconds = time.perf_counter() - began
        allocated = torch.cuda.max_memory_allocated()
        reserved = torch.cuda.max_memory_reserved()
        pinned = torch.cuda.host_memory_stats().get("allocated_bytes.peak", 0)
        gpu_step.print_row(
            step, *map(gib, (allocated, reserved, pinned)), f"{seconds:.2f}"
        )
        if limit:
            status = limit._controller.status()
            is_over |= reserved > status.limit_bytes or pinned > status.host_limit_bytes
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.reset_peak_host_memory_stats()
    print(f"\n{limit or ''}")
    return is_over, seconds


def main(argv: list[str]) -> int:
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
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--host")
    add("--rival", action="store_true", help="train the rival instead")
    parser.add_argument(
        "--waiting",
        action="store_true",
        help="then train with the whole card, and fail if the link cost more than predicted",
    )
    parser.add_argument("--start", action="store_true", help="time the first steps")
    args = parser.parse_args(argv)
    if args.start and args.rival:
        parser.error("--start needs --host")
    if not torch.cuda.is_available():
        raise common.UsageError("this command needs a CUDA device, or the mock of one")
    if args.start:
        train = functools.partial(_start, args)
        return start.compare_full(train, args.layers, args.steps, args.limit)
    limit: Any = args.host and gpu_step.memory_limit(args.limit, args.host)
    try:
        is_over, seconds = _train(args, limit)
    except torch.OutOfMemoryError as error:
        print(f"\nIt does not fit. {error}")
        return 1
    if not (limit and args.waiting):
        return int(is_over)
    work = limit._controller.work
    del limit
    torch._dynamo.reset()
    gc.collect()
    _, resident_seconds = _train(args, gpu_step.memory_limit("90%", None))
    recomputing = (work.added_seconds - work.waiting_seconds) / work.seconds
    waiting = 1 - resident_seconds * (1 + recomputing) / seconds
    print(f"Waiting: {waiting:.1%} of a step, and {work.waiting_share:.1%} predicted")
    return int(is_over or waiting > work.waiting_share + _WAITING_ERROR)
