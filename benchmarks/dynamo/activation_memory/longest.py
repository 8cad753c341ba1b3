"""Find the longest sequence that a LoRA step of Llama 3 8B's shape fits into a card.

Each trial trains on CUDA, or on a mock of it, and reads the allocator's peak. With
--length there is no search, and each arm is tried at that length.
"""

import argparse
import functools
import math
import sys
import warnings
from collections.abc import Callable

import common
import gpu_step
from common import arms, UsageError
from gpu_step import gib

import torch


_EXPERT = arms.Arm(checkpoint=True, sliced_loss=True)
_RIVALS = {
    "checkpoint": (arms.Arm(checkpoint=True), False),
    "expert": (_EXPERT, False),
    "expert_save_on_cpu": (_EXPERT, True),
}
_OURS = "memory_limit"
_TOKENS = 1024  # Lengths are multiples of this.


def longest(bytes_at: Callable[[int], float], card_bytes: int) -> int:
    """The most multiples of ``_TOKENS`` found to fit, to 1%. Bytes may be infinite."""
    known = [(count, bytes_at(count * _TOKENS)) for count in (1, 8)]
    while True:
        fits = max((n for n, nbytes in known if nbytes <= card_bytes), default=0)
        fails = min((n for n, nbytes in known if nbytes > card_bytes), default=math.inf)
        if (least := int(1.01 * fits) + 1) >= fails:
            return fits * _TOKENS
        # Bytes are nearly linear in the length, so a secant takes few steps.
        (a, a_bytes), (b, b_bytes) = known[-2:]
        slope = (b_bytes - a_bytes) / (b - a)
        guess = b + (card_bytes - b_bytes) / slope if 0 < slope < math.inf else math.inf
        if guess >= fails:
            guess = min((fits + fails) / 2, 2 * fits)
        count = max(int(guess), least)
        known.append((count, bytes_at(count * _TOKENS)))


def _trial(args: argparse.Namespace, name: str, length: int) -> gpu_step.Figures | None:
    """The most of any step, or None if the allocator refuses."""
    case = gpu_step.Case(
        "lora", 1, length, "full", args.layers, args.whole, args.lora_dropout
    )
    # Rivals need a step with the optimizer's state, and we one that is planned.
    if name == _OURS:
        limit = gpu_step.memory_limit(args.memory, args.host, strict=False)
        training, steps = gpu_step.Training(case, arms.Arm(args.backend), limit), 4
    elif _RIVALS[name][1]:
        on_host = functools.partial(torch.autograd.graph.save_on_cpu, pin_memory=True)
        training, steps = gpu_step.Training(case, _EXPERT, around_forward=on_host), 2
    else:
        training, steps = gpu_step.Training(case, _RIVALS[name][0]), 2
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "MemoryLimit")
            found = [training.step()._replace(launches=0) for _ in range(steps)]
    except torch.OutOfMemoryError:
        return None
    return gpu_step.Figures(*map(max, zip(*found)))


def main(argv: list[str]) -> int:
    from torch._functorch._activation_checkpointing.peak_limit import parse_bytes

    parser = argparse.ArgumentParser(prog="run.py longest", description=__doc__)
    add, names = parser.add_argument, [*_RIVALS, _OURS]
    add("--memory", default="80GB", help="default: 80GB")
    add("--only", nargs="+", choices=names, default=names)
    add("--length", type=common.positive_int)
    gpu_step.add_arguments(parser, whole=True)
    args = parser.parse_args(argv)
    try:
        card_bytes = parse_bytes(args.memory)
    except ValueError as error:
        raise UsageError(f"--memory: {error}") from error
    host_bytes = gpu_step.memory_limit(args.memory, args.host)._host_bytes or math.inf

    header = ["arm", "tokens", "allocated GiB", "reserved GiB", "pinned GiB", "fits"]
    print(common.markdown_table(header, []))
    for name in args.only:

        @functools.cache
        def trial(length: int, name: str = name) -> gpu_step.Figures | None:
            print(f"{name}, {length} tokens", file=sys.stderr, flush=True)
            # A step that runs out of memory leaves tensors behind.
            work = functools.partial(_trial, args, name, length)
            return common.isolation.run_isolated(work, arms.Settings())

        def bytes_at(length: int) -> float:
            figures = trial(length)
            is_out = figures is None or figures.pinned_bytes > host_bytes
            return math.inf if is_out else figures.allocated_bytes

        length = args.length or longest(bytes_at, card_bytes) or _TOKENS
        sizes = map(gib, figures[:3]) if (figures := trial(length)) else ["", "", ""]
        fits = "yes" if bytes_at(length) <= card_bytes else "no"
        gpu_step.print_row(name, f"{length:,}", *sizes, fits)
    return 0
