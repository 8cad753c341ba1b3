"""Run every arm on every model, and append one CSV row for each as it ends.

Rows that the output file already holds are not run again, so the same command resumes
a run. The other commands are check, finetune, longest, planning, report and step-time.
"""

import argparse
import functools
import itertools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import common
import models
from common import arms, planning, results, Row, runner, UsageError

import torch


_BASELINES = ("eager", "default", "checkpoint", "compiled_checkpoint")
# For language models only.
_HEAD_BASELINES = ("expert", "compiled_expert", "auto_chunker")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="run.py", description=__doc__)
    count, fraction = common.positive_int, common.fraction

    add = parser.add_argument_group("as in the other dynamo benchmarks").add_argument
    add("--training", action="store_true", help="implied: every arm trains")
    add("--performance", action="store_true", help="also time the step")
    add("--accuracy", action="store_true", help="also compare gradients")
    add("--backend", default="inductor", choices=("inductor", "aot_eager"))
    add("--only", nargs="+", choices=models.MODELS, help="run just these models")
    add("-k", "--filter", action="append", help="run models that match this regex")
    add("-d", "--devices", "--device", action="append", choices=("cpu", "cuda"))
    add("-n", "--repeat", type=count, default=5, help="timed steps (default: 5)")
    add("-t", "--threads", type=count)
    add("--batch-size", type=count)
    add("--bfloat16", action="store_true", help="cast the model and its inputs")
    add("--timeout", type=count, help="seconds that one arm may take")
    add("--output", type=Path, default=Path("activation_memory.csv"))

    add = parser.add_argument_group("models").add_argument
    add("--size", choices=models.SIZES, default="small")
    add("--layers", type=count, help="override the number of layers")
    add("--dropout", type=fraction, default=0.0)
    add("--per-layer", action="store_true", help="compile each layer on its own")

    add = parser.add_argument_group("arms").add_argument
    baselines = _BASELINES + _HEAD_BASELINES
    add("--baselines", nargs="*", choices=baselines, default=_BASELINES)
    add("--solvers", nargs="*", help="default: dp and the patched solvers")
    add("--budgets", nargs="*", type=fraction, default=[0, 0.05, 0.1, 0.2, 0.3, 0.5])
    add("--peak-limits", nargs="+", default=[], help="such as 50000000 or 12GiB")
    add(
        "--peak-limit-shares",
        nargs="+",
        type=fraction,
        default=[],
        help="limits as shares of the peak measured at budget 1",
    )
    add(
        "--peak-limits-of",
        nargs="+",
        choices=baselines,
        default=[],
        help="the peaks that these baselines measure, as limits",
    )
    add("--stock-python", help="also run the solvers of this unpatched interpreter")
    add("--stock-solvers", nargs="+", help="default: all that it has")
    add("--stock-budgets", nargs="+", type=fraction, help="default: --budgets")
    add("--as-stock", action="store_true", help=argparse.SUPPRESS)

    add = parser.add_argument_group("running").add_argument
    add("--tolerance", type=fraction, default=1e-4, help="for --accuracy")
    add("--kernel-cache", help="a folder in which arms share Inductor's kernels")
    add("--retry-failed", action="store_true", help="run again what did not pass")
    return parser


def _model_names(args: argparse.Namespace) -> list[str]:
    names = args.only or list(models.MODELS)
    try:
        pattern = re.compile("|".join(args.filter or []), re.IGNORECASE)
    except re.error as error:
        raise UsageError(f"-k is not a regular expression: {error}") from error
    chosen = [name for name in names if pattern.search(name)]
    if not chosen:
        raise UsageError(f"-k matches none of {', '.join(names)}")
    return chosen


def _fixed_arms(args: argparse.Namespace) -> list[arms.Arm]:
    """All arms but those whose limit depends on a measurement."""
    baselines = [
        arms.Arm(backend, checkpoint)
        for checkpoint in (False, True)
        for backend in ("eager", args.backend)
    ]
    baselines += [arms.Arm(b, True, sliced_loss=True) for b in ("eager", args.backend)]
    baselines.append(arms.Arm("inductor", auto_chunker=True))
    chosen = [
        arm
        for arm in baselines
        if arm.name in (*args.baselines, *args.peak_limits_of)
        or (arm.name == "default" and args.peak_limit_shares)
    ]

    solvers = args.solvers
    if solvers is None:
        ours = ["dp", common.KNAPSACK, "peak_aware"]
        solvers = ours if planning.is_patched() else common.solvers()
    common.check_solvers(solvers)
    for solver in solvers:
        chosen += [arms.Arm(args.backend, False, solver, b) for b in args.budgets]

    limits = args.peak_limits or args.peak_limit_shares or args.peak_limits_of
    if limits and not planning.is_patched():
        raise UsageError("peak limits need a patched PyTorch")
    return chosen + [
        arms.Arm(args.backend, solver="peak_aware", peak_limit=_limit_bytes(text))
        for text in args.peak_limits
    ]


def _limit_bytes(text: str) -> int:
    from torch._functorch._activation_checkpointing.peak_limit import parse_bytes

    try:
        return parse_bytes(text)
    except ValueError as error:
        raise UsageError(f"--peak-limits: {error}") from error


def _build_step(args: argparse.Namespace, name: str, device: str) -> arms.Step:
    step = models.build_step(
        name, args.size, args.batch_size, args.dropout, device, args.layers
    )
    if not args.bfloat16:
        return step
    step.model.bfloat16()
    inputs = tuple(t.bfloat16() if t.is_floating_point() else t for t in step.args)
    return step._replace(args=inputs)


def _describe_model(args: argparse.Namespace, name: str, device: str) -> Row:
    variant = [args.size]
    if args.layers:
        variant.append(f"layers={args.layers}")
    if args.dropout:
        variant.append(f"dropout={args.dropout:g}")
    if args.bfloat16:
        variant.append("bfloat16")
    if args.per_layer:
        variant.append("per-layer")
    modes = [mode for mode in ("performance", "accuracy") if getattr(args, mode)]
    batch_size = args.batch_size or models.default_batch_size(name, args.size)
    return {
        "dev": device,
        "name": name,
        "batch_size": str(batch_size),
        "variant": " ".join(variant),
        "mode": " ".join(["memory", *modes]),
    }


def _describe_arm(arm: arms.Arm) -> Row:
    return {
        **results.arm_cells(arm),
        "build": "patched" if planning.is_patched() else "stock",
        "torch_version": torch.__version__,
    }


def _upstream_columns(
    result: arms.Result, eager: Row | None
) -> dict[str, float | None]:
    def of_eager(column: str) -> float | None:
        return float(eager[column]) if eager and eager[column] else None

    def ratio(top: float | None, bottom: float | None) -> float | None:
        return top / bottom if top is not None and bottom else None

    return {
        "speedup": ratio(of_eager("abs_latency"), result.step_ms),
        "abs_latency": result.step_ms,
        "compilation_latency": result.first_step_s,
        "compression_ratio": ratio(of_eager("peak_bytes"), result.peak_bytes),
        "eager_peak_mem": ratio(of_eager("peak_bytes"), 1e9),
        "dynamo_peak_mem": ratio(result.peak_bytes, 1e9),
    }


def _latest(path: Path, wanted: Mapping[str, str]) -> Row | None:
    rows = common.read_rows(path) if path.exists() else []
    matches = (row for row in reversed(rows) if wanted.items() <= row.items())
    return next(matches, None)


def record(path: Path, model: Row, arm: arms.Arm, result: arms.Result) -> Row:
    """Append the row of one arm of ``model``."""
    if arm.name == "eager":
        eager = {
            "abs_latency": common.cell(result.step_ms),
            "peak_bytes": common.cell(result.peak_bytes),
        }
    else:
        eager = _latest(path, {**model, "arm": "eager"})
    measured = {**results.result_cells(result), **_upstream_columns(result, eager)}
    return common.append_row(path, {**model, **_describe_arm(arm), **measured})


def summary(result: arms.Result) -> str:
    parts = [] if result.status == "ok" else [result.status]
    if result.peak_bytes is not None:
        parts.append(f"peak {result.peak_bytes / 2**20:.1f} MiB")
    if result.recomputed_share is not None:
        parts.append(f"recomputed {result.recomputed_share:.0%}")
    if result.step_ms is not None:
        parts.append(f"{result.step_ms:.0f} ms")
    if result.gradient_error is not None and result.status == "ok":
        parts.append(f"gradient error {result.gradient_error:.0e}")
    if result.detail:
        parts.append(result.detail)
    return ", ".join(parts)


def _run_model(
    args: argparse.Namespace,
    model: Row,
    measurer: runner.Runner,
    fixed: list[arms.Arm],
    progress: Iterator[str],
) -> Iterator[arms.Result]:
    def announce(arm: arms.Arm) -> None:
        label = f"{model['dev']} {model['name']} {_describe_arm(arm)['build']} {arm}"
        print(f"[{next(progress)}] {label}: ", end="", flush=True)

    def recall(arm: arms.Arm) -> arms.Result | None:
        row = _latest(args.output, {**model, **_describe_arm(arm)})
        if row is None or (row["status"] != "ok" and args.retry_failed):
            return None
        return results.read_result({**row, "step_ms": row["abs_latency"]})

    limits_from = {
        arm: args.backend for arm in fixed if arm.name in args.peak_limits_of
    }
    for arm, result in measurer.run_all(
        fixed, announce, args.peak_limit_shares, recall, limits_from
    ):
        if recall(arm) is None:
            record(args.output, model, arm, result)
            print(summary(result), flush=True)
        else:
            print(f"{summary(result)} (from {args.output})", flush=True)
        yield result


def _run_models(args: argparse.Namespace) -> list[arms.Result]:
    devices = args.devices or ["cuda" if torch.cuda.is_available() else "cpu"]
    for device in devices:
        common.check_device(device)
    cases = [(name, device) for device in devices for name in _model_names(args)]
    all_fixed = _fixed_arms(args)
    fixed = {
        name: [
            a
            for a in all_fixed
            if models.has_head(name) or a.name not in _HEAD_BASELINES
        ]
        for name, _ in cases
    }
    total = len(cases) * len(args.peak_limit_shares) + sum(
        1 + (arm.name in args.peak_limits_of)
        for name, _ in cases
        for arm in fixed[name]
    )
    uses_transformers = any(name != "unet" for name, _ in cases)
    settings = arms.Settings(
        timed_steps=args.repeat if args.performance else 0,
        tolerance=args.tolerance if args.accuracy else None,
        threads=args.threads,
        timeout_s=args.timeout,
        kernel_cache=args.kernel_cache,
        per_layer=args.per_layer,
        preload=["transformers.modeling_utils"] if uses_transformers else [],
    )
    # Find out now, not after the first arm, that the file cannot be written.
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.open("a").close()
    common.read_rows(args.output)

    measured: list[arms.Result] = []
    progress = (f"{number}/{total}" for number in itertools.count(1))
    for name, device in cases:
        model = _describe_model(args, name, device)
        build = functools.partial(_build_step, args, name, device)
        with tempfile.TemporaryDirectory() as scratch:
            measurer = runner.Runner(build, settings, scratch)
            measured += _run_model(args, model, measurer, fixed[name], progress)
    return measured


def _run_stock(python: str, argv: list[str]) -> int:
    # PYTHONPATH may be what puts the patched PyTorch in front of this process.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    script = Path(__file__).with_name("run.py")
    return subprocess.call([python, script, *argv, "--as-stock"], env=env)


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    if args.as_stock:
        if planning.is_patched():
            raise UsageError(f"--stock-python: {sys.executable} has a patched PyTorch")
        args.solvers = args.stock_solvers
        args.budgets = args.stock_budgets or args.budgets
        args.baselines = args.peak_limits = args.peak_limit_shares = []
        args.peak_limits_of = []
        args.stock_python = None
    elif args.stock_python is None:
        if args.stock_solvers or args.stock_budgets:
            raise UsageError("--stock-solvers and --stock-budgets need --stock-python")
    elif shutil.which(args.stock_python) is None:
        raise UsageError(f"--stock-python: {args.stock_python} is not an executable")

    rows = _run_models(args)
    bad = sum(row.status != "ok" for row in rows)
    print(
        f"{len(rows) - bad} of {len(rows)} arms passed; see {args.output}", flush=True
    )
    stock_code = _run_stock(args.stock_python, argv) if args.stock_python else 0
    return stock_code or int(bad > 0)
