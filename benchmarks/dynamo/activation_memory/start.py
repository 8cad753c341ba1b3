"""Compare the CPU time of a run's first steps under a MemoryLimit with plain torch.compile's.

Each figure is from a new process, and includes the compilers that it starts. A limit is a
share of the total that eager mode takes. --sft and --flux take a LoRA run at full size on
CUDA instead.
"""

import argparse
import contextlib
import functools
import os
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import common
import models
import start_full
from activation_benchmark.total import total_peak
from common import arms, isolation

import torch
import torch._functorch.config
import torch._inductor.config


class _Case(NamedTuple):
    model: str
    backend: str
    share: float
    # Whether the same has run before, in the same cache.
    is_warm: bool = False


_CASES = {
    "roomy": _Case("llama", "inductor", 4),
    "tight": _Case("llama", "inductor", 0.4),
    "warm": _Case("llama", "inductor", 0.4, is_warm=True),
    "deep": _Case("llama32", "aot_eager", 0.4),
}


class _Figures(NamedTuple):
    seconds: float
    # Of one more step.
    total_bytes: int
    # How often Dynamo compiled, and Inductor generated a forward or a backward.
    compiles: int
    generated: int


def _train(
    name: str, layers: int | None, backend: str | None, steps: int, limit_bytes: int
) -> _Figures:
    from torch._dynamo.utils import counters
    from torch.utils.memory_limit import MemoryLimit

    torch._inductor.config.fx_graph_cache = True
    torch._functorch.config.enable_autograd_cache = True
    step = models.build_step(name, "real", layers=layers)
    optimizer = torch.optim.AdamW(step.model.parameters())

    start = sum(os.times()[:4])
    model = torch.compile(step.model, backend=backend) if backend else step.model
    limit = MemoryLimit(limit_bytes) if limit_bytes else contextlib.nullcontext()

    def run() -> None:
        with limit:
            model(*step.args).backward()
            optimizer.step()
            optimizer.zero_grad()

    for _ in range(steps):
        run()
    seconds, peaks = sum(os.times()[:4]) - start, []
    with total_peak(peaks):
        run()
    generated = counters["inductor"]["fxgraph_cache_miss"]
    return _Figures(seconds, peaks[0], counters["stats"]["unique_graphs"], generated)


def compare_full(
    train: Callable[..., start_full.Start], layers: int | None, steps: int, limit: str
) -> int:
    if not torch.cuda.is_available():
        raise common.UsageError(
            "--sft and --flux need a CUDA device, or the mock of one"
        )
    header = "caches", "plain s", "limit s", "ratio", "reserved / limit", "compiles"
    print(common.markdown_table(header, []), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for caches in ("cold", "warm"):
            (plain, *_), (ours, share, compiles) = (
                isolation.run_isolated(
                    functools.partial(train, layers, steps, own),
                    arms.Settings(threads=1, kernel_cache=f"{folder}/{bool(own)}"),
                )
                for own in (None, limit)
            )
            cells = f"{plain:.1f} | {ours:.1f} | {ours / plain:.2f} | {share:.2f}"
            print(f"| {caches} | {cells} | {compiles} |", flush=True)
    return 0


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="run.py start", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_CASES, default=list(_CASES))
    parser.add_argument(
        "--steps", type=common.positive_int, help="8; 20 with --sft, and 12 with --flux"
    )
    parser.add_argument("--layers", type=common.positive_int)
    parser.add_argument("--sft", nargs="?", const="90%", metavar="LIMIT")
    parser.add_argument("--flux", nargs="?", const="90%", metavar="LIMIT")
    args = parser.parse_args(argv)
    common.check_solvers(["peak_aware"])
    if args.sft:
        return compare_full(start_full.sft, args.layers, args.steps or 20, args.sft)
    if args.flux:
        return compare_full(start_full.flux, args.layers, args.steps or 12, args.flux)

    header = ["case", "plain s", "limit s", "ratio", "last step / limit"]
    print(
        common.markdown_table([*header, "compiles", "graphs generated"], []), flush=True
    )
    with tempfile.TemporaryDirectory() as folder:

        @functools.cache
        def run(
            model: str, backend: str | None, limit_bytes: int, is_warm: bool
        ) -> _Figures:
            if is_warm:
                run(model, backend, limit_bytes, False)
            cache = os.path.join(folder, f"{model}-{backend}-{limit_bytes}")
            preload = ["transformers.modeling_utils"]
            settings = arms.Settings(threads=1, kernel_cache=cache, preload=preload)
            steps = (args.steps or 8) if backend else 1
            work = functools.partial(
                _train, model, args.layers, backend, steps, limit_bytes
            )
            return isolation.run_isolated(work, settings)

        for name in args.only:
            model, backend, share, is_warm = _CASES[name]
            try:
                limit_bytes = int(share * run(model, None, 0, False).total_bytes)
                plain, ours = (
                    run(model, backend, n, is_warm) for n in (0, limit_bytes)
                )
            except arms.ArmFailed as error:
                print(f"| {name} | {error.detail} |")
                return 1
            ratios = ours.seconds / plain.seconds, ours.total_bytes / limit_bytes
            cells = f"{plain.seconds:.1f} | {ours.seconds:.1f} | " + " | ".join(
                f"{x:.2f}" for x in ratios
            )
            print(
                f"| {name} | {cells} | {ours.compiles} | {ours.generated} |", flush=True
            )
    return 0
