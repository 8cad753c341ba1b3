"""Train under a MemoryLimit on CUDA, and print what the allocator held in each step.

The model is at full size in bfloat16, with fused AdamW and its loss in float32. The run
fails if a step's allocated or reserved bytes exceed the limit.
"""

import argparse
from collections.abc import Callable
from typing import Any

import common
import models

import torch
import torch.nn.functional as F


def _loss_function(args: argparse.Namespace) -> tuple[Any, Callable[[], torch.Tensor]]:
    default_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)
    try:
        model, (ids, labels), _ = models.build(
            args.model, "full", args.batch_size, 0, "cuda", args.layers, args.length
        )
    finally:
        torch.set_default_dtype(default_dtype)
    net: Any = model.net
    net.set_attn_implementation(models.attention_without_masks())

    def head(hidden: torch.Tensor) -> torch.Tensor:
        logits = net.lm_head(hidden).float()
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    def loss() -> torch.Tensor:
        return head(net.model(ids).last_hidden_state)

    if args.whole:
        return net, torch.compile(loss, backend=args.backend)
    for layer in net.model.layers:
        layer.compile(backend=args.backend)
    head = torch.compile(head, backend=args.backend)
    return net, loss


def main(argv: list[str]) -> int:
    from torch.utils.memory_limit import MemoryLimit

    parser = argparse.ArgumentParser(prog="run.py steps", description=__doc__)
    add = parser.add_argument
    add("--model", choices=("llama_long", "llama", "lora"), default="llama_long")
    add("--layers", type=common.positive_int)
    add("--batch-size", type=common.positive_int, default=4)
    add("--length", type=common.positive_int, default=8192)
    add("--limit", default="90%")
    add("--whole", action="store_true", help="one graph, not one for each layer")
    add("--backend", choices=("aot_eager", "inductor"), default="inductor")
    add("--steps", type=common.positive_int, default=6)
    args = parser.parse_args(argv)
    common.check_device("cuda")
    try:
        limit = MemoryLimit(args.limit)
    except ValueError as error:
        raise common.UsageError(error) from None

    net, loss = _loss_function(args)
    trained = [x for x in net.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)
    print(common.markdown_table(["step", "allocated GiB", "reserved GiB"], []))
    most_bytes = 0
    for step in range(1, args.steps + 1):
        torch.cuda.reset_peak_memory_stats()
        with limit:
            loss().backward()
            optimizer.step()
            optimizer.zero_grad()
        peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        print(
            f"| {step} | {peaks[0] / 2**30:.2f} | {peaks[1] / 2**30:.2f} |", flush=True
        )
        most_bytes = max(most_bytes, *peaks)
    print(f"\n{limit}")
    return int(most_bytes > limit._controller.limit_bytes)  # type: ignore[union-attr]
