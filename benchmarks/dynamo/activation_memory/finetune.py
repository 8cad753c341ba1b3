"""Fine-tune a pretrained model with dropout on, and compare loss curves with budget 1.

Equal gradients on one step leave room for a fault that shows only over several, such
as random state that drifts.
"""

import argparse
import functools
import math
import sys
from pathlib import Path
from typing import Any, NamedTuple

import common
from common import arms, by_hand, UsageError

import torch
import torch.nn.functional as F


class _Curve(NamedTuple):
    losses: list[float]
    saved_bytes: int
    peak_bytes: int


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="run.py finetune", description=__doc__)
    count, add = common.positive_int, parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a causal language model")
    add("--text", type=Path, help="default: the Python language reference")
    add("--steps", type=count, default=30)
    add("--batch-size", type=count, default=2)
    add("--seq-len", type=count, default=64)
    add("--backend", default="aot_eager", choices=("inductor", "aot_eager"))
    add("--solvers", nargs="+", default=[common.KNAPSACK])
    add("--budgets", nargs="+", type=common.fraction, default=[0.1])
    add("--expert", action="store_true", help="also measure the expert's recipe")
    add("--tolerance", type=common.fraction, default=1e-4, help="relative, per loss")
    add("-d", "--device", default="cpu", choices=("cpu", "cuda"))
    add("-t", "--threads", type=count)
    add("--output", type=Path, help="write the curves to this CSV file")
    return parser


def _train(args: argparse.Namespace, text: str, arm: arms.Arm) -> _Curve:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(text, verbose=False).input_ids
    shape = (args.steps, args.batch_size, args.seq_len)
    if len(tokens) < math.prod(shape):
        raise arms.InvalidStep(
            f"the text has {len(tokens)} tokens and the run needs {math.prod(shape)}"
        )
    batches = torch.tensor(tokens[: math.prod(shape)], device=args.device).view(shape)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.to(args.device).train()
    layers = getattr(model, "_no_split_modules", None) or ()
    by_hand.apply(
        arms.Step(model, layer_classes=layers, head=arms.find_head(model)), arm
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)

    # The model's own loss logs a warning, which would split the graph in two.
    @torch.compile(backend=arm.backend, disable=arm.backend == "eager")
    def loss_of(batch: torch.Tensor) -> torch.Tensor:
        logits = model(input_ids=batch, use_cache=False).logits
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch[:, 1:].flatten())

    losses = []
    torch.manual_seed(0)
    with common.planning.configured(arm):
        for step, batch in enumerate(batches, 1):
            loss = loss_of(batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            print(f"{arm}: step {step}/{args.steps}, loss {losses[-1]:.4f}", flush=True)
        state = [*model.parameters(), *model.buffers(), batches]
        saved = common.measure.saved_bytes(lambda: loss_of(batches[0]), state)[1]
        peak = common.measure.peak_bytes(
            lambda: loss_of(batches[0]).backward(), args.device
        )
    return _Curve(losses, saved, peak)


def largest_gap(losses: list[float], reference: list[float]) -> float:
    """The largest relative difference on any step; infinity if a loss is NaN."""
    return max(
        common.measure.relative_error([got], [want])
        for got, want in torch.tensor([losses, reference], dtype=torch.float64).T
    )


def _default_text() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    common.check_solvers(args.solvers)
    common.check_device(args.device)
    if args.output and not args.output.parent.is_dir():
        raise UsageError(f"--output: there is no folder {args.output.parent}")
    text = args.text.read_text(errors="replace") if args.text else _default_text()
    settings = arms.Settings(
        threads=args.threads, preload=["transformers.modeling_utils"]
    )

    reference = arms.Arm(args.backend)
    chosen = [reference]
    for solver in args.solvers:
        chosen += [arms.Arm(args.backend, False, solver, b) for b in args.budgets]
    if args.expert:
        chosen.append(arms.Arm(checkpoint=True, sliced_loss=True))
    curves: dict[arms.Arm, _Curve] = {}
    table = []
    for arm in chosen:
        try:
            work = functools.partial(_train, args, text, arm)
            losses, saved, peak = curves[arm] = common.isolation.run_isolated(
                work, settings
            )
        except arms.ArmFailed as failure:
            print(f"{arm}: {failure.status}, {failure.detail}", file=sys.stderr)
            if arm == reference:
                return 1
            table.append([str(arm), "", "", "", "", "", failure.status])
            continue
        gap = largest_gap(losses, curves[reference].losses)
        # Eager mode and Inductor draw different masks.
        is_comparable = arm.backend == reference.backend or args.backend == "aot_eager"
        status = "ok" if gap <= args.tolerance or not is_comparable else "mismatch"
        ends = [f"{losses[0]:.4f}", f"{losses[-1]:.4f}"]
        sizes = [f"{nbytes / 2**20:.1f}" for nbytes in (saved, peak)]
        table.append([str(arm), *sizes, *ends, f"{gap:.1e}", status])

    header = [
        "arm",
        "saved MiB",
        "peak MiB",
        "first loss",
        "last loss",
        "largest gap",
        "status",
    ]
    print(common.markdown_table(header, table))
    if args.output:
        columns = ["step", *map(str, curves)]
        file = common.results.CsvFile(args.output, columns)
        file.clear()
        losses_by_arm = [map(repr, curve.losses) for curve in curves.values()]
        for values in zip(range(1, args.steps + 1), *losses_by_arm):
            file.append(dict(zip(columns, values)))
    return int(any(row[-1] != "ok" for row in table))
