"""Time training steps side by side: hand-made arms, and peak_aware within their peaks.

All arms are compiled in one process and take turns, a step each, so that a machine whose
speed drifts slows them alike. A ratio is the median over the rounds of each round's.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import common
import models
from common import arms, by_hand

import torch


class _Ready(NamedTuple):
    step: Callable[[], float]
    peak_bytes: int


def _prepare(args: argparse.Namespace, name: str, arm: arms.Arm) -> _Ready:
    print(f"{name}: {arm}", file=sys.stderr, flush=True)
    step = models.build_step(
        name, args.size, args.batch_size, device=args.device, layers=args.layers
    )
    by_hand.apply(step, arm)
    forward = step.loss
    if arm.backend != "eager":
        # A backend of its own, or Dynamo would run another arm's code.
        def backend(*inputs: Any) -> Any:
            return torch._dynamo.lookup_backend(arm.backend)(*inputs)

        forward = torch.compile(forward, backend=backend, dynamic=False, fullgraph=True)

    def timed_step() -> float:
        start = time.perf_counter()
        forward().backward()
        torch.get_device_module(args.device).synchronize()
        seconds = time.perf_counter() - start
        step.model.zero_grad()
        return seconds

    with common.planning.configured(arm):
        timed_step()
    return _Ready(timed_step, common.measure.peak_bytes(timed_step, args.device))


def _measure(args: argparse.Namespace, name: str) -> list[list[str]]:
    torch._dynamo.reset()
    has_head = models.has_head(name)
    default, checkpoint = (arms.Arm(args.backend, flag) for flag in (False, True))
    # Each hand-made arm, and the arm whose peak is the limit for ours beside it.
    rivals = {checkpoint: checkpoint}
    if has_head:
        expert = arms.Arm(args.backend, True, sliced_loss=True)
        rivals[expert] = arms.Arm(checkpoint=True, sliced_loss=True)

    ready = {default: _prepare(args, name, default)}
    if has_head and args.backend == "inductor":
        chunked = arms.Arm(args.backend, auto_chunker=True)
        ready[chunked] = _prepare(args, name, chunked)
    versus = {}
    for rival, sets_limit in rivals.items():
        for arm in dict.fromkeys([sets_limit, rival]):
            ready[arm] = _prepare(args, name, arm)
        limit = ready[sets_limit].peak_bytes
        ours = arms.Arm(args.backend, solver="peak_aware", peak_limit=limit)
        ready[ours], versus[ours] = _prepare(args, name, ours), rival

    rounds = [{arm: ready[arm].step() for arm in ready} for _ in range(args.repeat)]

    def ratio(arm: arms.Arm, other: arms.Arm) -> str:
        return f"{statistics.median(r[arm] / r[other] for r in rounds):.2f}"

    return [
        [
            name,
            str(arm),
            f"{ready[arm].peak_bytes / 2**20:.1f}",
            f"{1e3 * statistics.median(r[arm] for r in rounds):.0f}",
            ratio(arm, default),
            f"{ratio(arm, versus[arm])} of {versus[arm]}" if arm in versus else "",
        ]
        for arm in ready
    ]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="run.py step-time", description=__doc__)
    count, add = common.positive_int, parser.add_argument
    add("--only", nargs="+", choices=models.MODELS, default=["llama"])
    add("--size", choices=models.SIZES, default="real")
    add("--batch-size", type=count)
    add("--layers", type=count)
    add("--backend", default="inductor", choices=("inductor", "aot_eager"))
    add("-d", "--device", default="cpu", choices=("cpu", "cuda"))
    add("-n", "--repeat", type=count, default=15, help="rounds (default: 15)")
    add("-t", "--threads", type=count)
    args = parser.parse_args(argv)
    common.check_solvers(["peak_aware"])
    common.check_device(args.device)
    if args.threads:
        torch.set_num_threads(args.threads)
    rows = [row for name in args.only for row in _measure(args, name)]
    header = ["model", "arm", "peak MiB", "step ms", "over default", "over its rival"]
    print(common.markdown_table(header, rows))
    return 0
