"""Train under a MemoryLimit on CUDA, and print what the allocator held in each step.

The run fails if a step's allocated or reserved bytes exceed the limit. With --expert, the
compiled expert's last step is printed beside ours.
"""

import argparse
import gc
import time

import common
import gpu_step
from common import arms
from gpu_step import gib

import torch


def _print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(common.cell, cells))} |", flush=True)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="run.py steps", description=__doc__)
    add = parser.add_argument
    add("--model", choices=("llama_long", "llama", "lora"), default="llama_long")
    add("--size", choices=("full", "1b"), default="full", help="1b: Llama 3.2 1B")
    add("--batch-size", type=common.positive_int, default=4)
    add("--length", type=common.positive_int, default=8192)
    add("--steps", type=common.positive_int, default=6)
    add("--expert", action="store_true")
    gpu_step.add_arguments(parser)
    args = parser.parse_args(argv)
    if args.size == "1b" and args.model == "llama":
        raise common.UsageError("--size 1b is for llama_long and lora")
    limit = gpu_step.memory_limit(args)
    case = gpu_step.Case(*(getattr(args, name) for name in gpu_step.Case._fields))

    training = gpu_step.Training(case, arms.Arm(args.backend), limit)
    header = ["step", "allocated GiB", "reserved GiB", "launches", "CPU s"]
    print(common.markdown_table(header, []))
    most_bytes = 0
    for step in range(1, args.steps + 1):
        start = time.process_time()
        allocated, reserved, launches = training.step()
        seconds = round(time.process_time() - start)
        _print_row(step, gib(allocated), gib(reserved), launches, seconds)
        most_bytes = max(most_bytes, allocated, reserved)
    print(f"\n{limit}")
    is_over = most_bytes > limit._controller.limit_bytes

    if args.expert:
        flops = training.flops()
        del training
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
