"""Train under a MemoryLimit on CUDA, and print what the allocator held in each step.

The run fails if a step exceeds the limit or the host's. With --expert, our last step is
compared with the compiled expert's.
"""

import argparse
import gc
import time

import common
import gpu_step
from common import arms
from gpu_step import gib

import torch


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="run.py steps", description=__doc__)
    add = parser.add_argument
    add("--model", choices=("llama_long", "llama", "lora"), default="llama_long")
    add("--size", choices=("full", "1b"), default="full", help="1b: Llama 3.2 1B")
    add("--batch-size", type=common.positive_int, default=4)
    add("--length", type=common.positive_int, default=8192)
    add("--steps", type=common.positive_int, default=6)
    add("--limit", default="90%")
    add("--expert", action="store_true")
    gpu_step.add_arguments(parser)
    args = parser.parse_args(argv)
    if args.size == "1b" and args.model == "llama":
        raise common.UsageError("--size 1b is for llama_long and lora")
    limit = gpu_step.memory_limit(args.limit, args.host)
    case = gpu_step.Case(*(getattr(args, name) for name in gpu_step.Case._fields))

    training = gpu_step.Training(case, arms.Arm(args.backend), limit)
    header = [
        "step",
        "allocated GiB",
        "reserved GiB",
        "pinned GiB",
        "launches",
        "CPU s",
    ]
    print(common.markdown_table(header, []))
    is_over, launches = False, None
    for step in range(1, args.steps + 1):
        start = time.process_time()
        allocated, reserved, pinned, _, launches = training.step()
        seconds = round(time.process_time() - start)
        gpu_step.print_row(
            step, *map(gib, (allocated, reserved, pinned)), launches, seconds
        )
        status = limit._controller.status()
        is_over |= reserved > status.limit_bytes or pinned > status.host_limit_bytes > 0
    print(f"\n{limit}")

    if args.expert:
        flops = training.flops()
        del training, limit
        gc.collect()
        torch.cuda.empty_cache()
        expert = gpu_step.Training(case, arms.Arm(args.backend, True, sliced_loss=True))
        try:
            _, theirs = expert.step(), expert.step()
        except torch.OutOfMemoryError:
            print("\nThe compiled expert runs out of memory.")
            return int(is_over)
        print(f"\nThe compiled expert allocates {gib(theirs.allocated_bytes)} GiB.")
        print(f"Our FLOPs over its: {flops / expert.flops():.2f}")
        if launches and theirs.launches:
            print(f"Our launches over its: {launches / theirs.launches:.2f}")
    return int(is_over)
