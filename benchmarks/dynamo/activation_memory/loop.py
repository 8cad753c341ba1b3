"""Train under a MemoryLimit in each kind of loop, and measure all memory at every step.

The limit lies a share of the way from the total with checkpoint() on each layer to the
total with the default plan. Each arm and each rank has a process of its own.
"""

import argparse
import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import common
import models
import trainers
from common import arms, by_hand, isolation, measure

import torch
import torch.distributed as dist


_LOOPS = (
    "whole",
    "per_layer",
    "breaks",
    "accumulation",
    "lengths",
    "ddp",
    "fsdp2",
    *trainers.KINDS,
)
_BY_LAYER = "per_layer", "fsdp2"
_DISTRIBUTED = "ddp", "fsdp2"
_STEPS = 6
# In eighths of the full length. The last step is the longest.
_LENGTHS = 4, 2, 6, 1, 8, 3, 8, 5, 7, 8, 8, 8


class _Case(NamedTuple):
    loop: str
    model: str
    layers: int | None
    backend: str
    pretrained: str | None
    length: int | None
    checkpoint: bool = False
    limit_bytes: int | None = None


class _Figures:
    """Of one run. FLOPs are those of its last step."""

    def __init__(self, steps: int) -> None:
        self.steps, self.flops = steps, 0
        self.peaks: list[int] = []
        self.losses: list[float] = []

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        from activation_benchmark.total import total_peak

        if len(self.peaks) < self.steps - 1:
            with total_peak(self.peaks):
                yield
        else:
            with total_peak(self.peaks), measure.FlopCount() as counted:
                yield
            self.flops = counted.flops


def _break_graph(*_: object) -> None:
    torch._dynamo.graph_break()


def _prepare(case: _Case, step: arms.Step) -> Any:
    """The model as this kind of loop calls it."""
    by_hand.apply(step, arms.Arm(checkpoint=case.checkpoint))
    model: Any = step.model
    layers, compiles = step.layers(), case.backend != "eager"
    if case.loop == "breaks":
        model.net.model.register_forward_hook(_break_graph)
        layers[len(layers) // 2].register_forward_hook(_break_graph)
    for layer in layers if compiles and case.loop in _BY_LAYER else ():
        layer.compile(backend=case.backend)
    if case.loop == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif case.loop == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*layers, model):
            fully_shard(module, mesh=mesh)
    if compiles and case.loop not in _BY_LAYER:
        model = torch.compile(model, backend=case.backend)
    return model


def _train(case: _Case, step: arms.Step) -> _Figures:
    from torch.utils.memory_limit import MemoryLimit

    model = _prepare(case, step)
    optimizer = torch.optim.AdamW(model.parameters())
    limit = case.limit_bytes and MemoryLimit(case.limit_bytes)
    lengths = _LENGTHS if case.loop == "lengths" else [8] * _STEPS
    figures = _Figures(len(lengths))
    for eighths in lengths:
        inputs = [x[:, : x.size(1) * eighths // 8].clone() for x in step.args]
        if dist.is_initialized():
            inputs = [x.roll(dist.get_rank(), 1) for x in inputs]
        with figures.step(), limit or contextlib.nullcontext():
            for _ in range(2 if case.loop == "accumulation" else 0):
                model(*inputs).backward()
            (loss := model(*inputs)).backward()
            optimizer.step()
            optimizer.zero_grad()
        figures.losses.append(loss.item())
    if case.loop == "ddp":  # Its buckets, which only C++ holds.
        bucket_bytes = sum(x.nbytes for x in step.trained())
        figures.peaks = [nbytes + bucket_bytes for nbytes in figures.peaks]
    return figures


def _model_and_tokens(case: _Case) -> tuple[Any, torch.Tensor]:
    if case.pretrained is None:
        step = _build_step(case)
        return step.model.get_submodule("net"), step.args[0]
    import peft
    import transformers

    torch.manual_seed(0)
    load = transformers.AutoModelForCausalLM.from_pretrained
    net: Any = load(case.pretrained, dtype=torch.float32, use_cache=False)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    tokens = torch.randint(net.config.vocab_size, (1, case.length or 512))
    return peft.get_peft_model(net, lora), tokens


def _build_step(case: _Case) -> arms.Step:
    return models.build_step(case.model, "real", layers=case.layers, length=case.length)


def _train_with_library(case: _Case, folder: str) -> _Figures:
    import transformers

    figures, (net, tokens) = _Figures(_STEPS), _model_and_tokens(case)
    tokenizer = case.pretrained and transformers.AutoTokenizer.from_pretrained(
        case.pretrained
    )
    options = case.backend, case.checkpoint, case.limit_bytes, folder, figures.step
    job = trainers.Job(case.loop, net, tokens, tokenizer, _STEPS, *options)
    figures.losses = trainers.train(job)
    return figures


def _run_rank(case: _Case, rank: int, folder: str, _: Callable[[], None]) -> _Figures:
    if case.loop in trainers.KINDS:
        return _train_with_library(case, folder)
    step = _build_step(case)
    if case.loop not in _DISTRIBUTED:
        return _train(case, step)
    store = dist.FileStore(os.path.join(folder, "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    figures = _train(case, step)
    dist.destroy_process_group()
    return figures


def _run(case: _Case) -> _Figures:
    settings = arms.Settings(threads=1, preload=["transformers.modeling_utils"])
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        jobs = [
            stack.enter_context(
                isolation.Job(
                    functools.partial(_run_rank, case, rank, folder), settings
                )
            )
            for rank in range(2 if case.loop in _DISTRIBUTED else 1)
        ]
        runs = [job.result() for job in jobs]
    fullest = max(runs, key=lambda run: max(run.peaks))
    # Ranks have different batches, and the fullest is not the same in every arm.
    fullest.losses = [loss for run in runs for loss in run.losses]
    return fullest


def _compare(
    case: _Case, share: float, of_checkpoint: list[float]
) -> Iterator[list[str]]:
    # TRL checkpoints and recomputes its head, unless a limit has memory to spare.
    is_trl = case.loop in trainers.TRL
    default = _run(case._replace(limit_bytes=2**40) if is_trl else case)
    checkpoint = _run(case._replace(backend="eager", checkpoint=True))
    low, high = max(checkpoint.peaks), max(default.peaks)
    expected = checkpoint.losses if is_trl else default.losses
    limits = [part * low for part in of_checkpoint] or [low + share * (high - low)]
    for limit_bytes in map(int, limits):
        limited = _run(case._replace(limit_bytes=limit_bytes))
        gaps = (abs(a / b - 1) for a, b in zip(limited.losses, expected, strict=True))
        added = limited.flops - default.flops
        yield [
            case.loop,
            *(f"{nbytes / 2**20:.1f}" for nbytes in (high, low, limit_bytes)),
            f"{max(limited.peaks) / limit_bytes:.2f}",
            f"{limited.peaks[-1] / limit_bytes:.2f}",
            f"{added / (checkpoint.flops - default.flops):.2f}",
            f"{max(gaps):.0e}",
        ]


def _print_row(row: list[str]) -> None:
    print(f"| {' | '.join(row)} |", flush=True)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="run.py loop", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=_LOOPS)
    add("--backend", choices=("aot_eager", "inductor"), default="aot_eager")
    add("--model", choices=("llama", "llama_long", "moe"), default="llama")
    add("--layers", type=common.positive_int)
    add("--share", type=common.fraction, default=1 / 3, help="default: a third")
    add(
        "--of-checkpoint",
        type=common.fraction,
        nargs="+",
        default=[],
        help="shares of its total instead",
    )
    add("--pretrained", help="a Hugging Face id, for a trainer to train with LoRA")
    add("--length", type=common.positive_int, help="tokens in a sequence")
    args = parser.parse_args(argv)
    loops = args.only or (["trainer"] if args.pretrained else _LOOPS)
    if args.pretrained and not set(loops) <= set(trainers.KINDS):
        parser.error(f"--pretrained takes only the loops {', '.join(trainers.KINDS)}")
    common.check_solvers(["peak_aware"])

    header = ["loop", "default MiB", "`checkpoint` MiB", "limit MiB"]
    header += ["highest step / limit", "last step / limit"]
    header += ["recomputed / `checkpoint`'s", "loss gap"]
    print(common.markdown_table(header, []), flush=True)
    failures = 0
    for loop in loops:
        options = args.model, args.layers, args.backend, args.pretrained, args.length
        try:
            for row in _compare(_Case(loop, *options), args.share, args.of_checkpoint):
                _print_row(row)
        except arms.ArmFailed as error:
            _print_row([loop, error.detail])
            failures += 1
    return int(failures > 0)
