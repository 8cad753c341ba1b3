"""The ``demo`` and ``sweep`` commands. Torch is imported only once one of them runs."""

import argparse
import functools
from pathlib import Path
from typing import Any

from ..errors import (
    check_file_path,
    check_plot_path,
    require,
    require_patched,
    ToolError,
)


SOLVERS = ("dp", "dp_knapsack_sliding_hirschberg", "peak_aware")
_OTHER_SOLVERS = ("greedy", "ilp", "dynamic_memory_budget_dp")
_ESTIMATED_TOKENS = 2**18


def add_commands(subparsers: Any) -> None:
    about = "measure a model's training step under each solver and several budgets"
    demo = subparsers.add_parser("demo", help=about, description=about)
    add = demo.add_argument
    add("--model", help="a Hugging Face id (default: a built-in Llama-style decoder)")
    add("--batch-size", type=_positive, help="default: 8, or 4 with --model")
    add("--seq-len", type=_positive, default=256, help="default: %(default)s")
    _add_shared_options(demo, "aot_eager", [0, 0.1, 0.3], repeat=1, tolerance=1e-4)
    demo.set_defaults(run=_demo)

    about = "measure your own training step under each solver and several budgets"
    sweep = subparsers.add_parser("sweep", help=about, description=about)
    add = sweep.add_argument
    add(
        "step",
        metavar="MODULE:FUNCTION",
        help="a function that returns (model, inputs) or (model, inputs, loss_fn)",
    )
    add(
        "--layer-class",
        nargs="+",
        default=[],
        metavar="NAME",
        help="also measure checkpoint() around every module of these classes",
    )
    add(
        "--head",
        metavar="PATH",
        help="with --layer-class, also measure the expert: the cross entropy of this "
        "linear layer, such as lm_head, in 16 checkpointed slices",
    )
    _add_shared_options(sweep, "inductor", [0, 0.1, 0.3, 0.5], repeat=5, tolerance=1e-2)
    sweep.set_defaults(run=_sweep)


def _add_shared_options(
    parser: argparse.ArgumentParser,
    backend: str,
    budgets: list[float],
    repeat: int,
    tolerance: float,
) -> None:
    add, default = parser.add_argument, "default: %(default)s"
    add("--backend", choices=("aot_eager", "inductor"), default=backend, help=default)
    add(
        "--solvers",
        nargs="+",
        choices=SOLVERS + _OTHER_SOLVERS,
        default=SOLVERS,
        metavar="SOLVER",
        help=f"default: {' '.join(SOLVERS)}",
    )
    add("--budgets", nargs="+", type=_fraction, default=budgets, help=default)
    add("--fit", metavar="BYTES", help="print the fastest setting within, say, 8GiB")
    add("--output", type=Path, metavar="CSV", help="write the table to this file")
    add("--plot", type=Path, metavar="IMAGE", help="draw peak against cost here")
    add(
        "-n",
        "--repeat",
        type=_positive,
        default=repeat,
        help=f"steps to time ({default})",
    )
    add(
        "--tolerance",
        type=_fraction,
        default=tolerance,
        help=f"the largest gradient error that passes ({default})",
    )
    add("--threads", type=_positive, help="CPU threads (default: PyTorch's choice)")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def _fraction(text: str) -> float:
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text} is not a number from 0 to 1")


def _check_environment(args: argparse.Namespace) -> None:
    """Fail now on whatever would otherwise fail after minutes of measuring."""
    if args.output is not None:
        check_file_path("--output", args.output)
    if args.plot is not None:
        check_plot_path(args.plot)
    require_patched()


def _demo(args: argparse.Namespace) -> int:
    _check_environment(args)
    from . import demo_loop, demo_models
    from .run import run

    if args.model is None:
        shape = (args.batch_size or 8, args.seq_len)
        build = functools.partial(demo_models.decoder_step, *shape)
        title, preload = "Llama-style decoder", []
    else:
        require("transformers", "--model")
        shape = (args.batch_size or 4, args.seq_len)
        build = functools.partial(demo_models.hugging_face_step, args.model, *shape)
        title, preload = args.model, ["transformers.modeling_utils"]
    title += f", {shape[0]} x {shape[1]} tokens, training mode"
    code = run(args, build, title, checkpoint=True, preload=preload, expert=True)
    loop = demo_loop.run(build, args.backend)
    card = _estimate(args.model or f"{demo_models.__name__}:decoder_step", args.seq_len)
    print(
        "\nWhat was shown:\n"
        "1. The first table measured one step's peak under each budget, beside "
        "checkpointing by hand.\n"
        f"2. {loop}\n3. {card}"
    )
    return code


def _estimate(model: str, seq_len: int) -> str:
    """Return what it has shown, in a sentence."""
    from ..estimate import estimate

    batch_size = max(_ESTIMATED_TOKENS // seq_len, 1)
    print(
        "\nWould a far larger batch fit a card that is not here?\n\n"
        f"$ torch-knapsack estimate {model} --card L4 --batch-size {batch_size} "
        f"--seq-len {seq_len}",
        flush=True,
    )
    print(answer := estimate(model, "L4", batch_size=batch_size, seq_len=seq_len))
    return (
        f"With no GPU, estimate predicted that {batch_size} x {seq_len} tokens "
        f"{'fit' if answer.fits else 'do not fit'} an L4, at "
        f"{answer.peak_bytes / 2**30:.1f} GiB."
    )


def _sweep(args: argparse.Namespace) -> int:
    _check_environment(args)
    from .run import run
    from .step import load_step

    if args.output is None:
        args.output = _unused_csv_name()
    if args.head and not args.layer_class:
        raise ToolError("--head needs --layer-class: the expert checkpoints each layer")
    build = functools.partial(load_step, args.step, args.layer_class, args.head)
    checkpoint, expert = bool(args.layer_class), bool(args.head)
    return run(args, build, args.step, checkpoint, expert=expert)


def _unused_csv_name() -> Path:
    path, number = Path("sweep.csv"), 1
    while path.exists():
        number += 1
        path = Path(f"sweep-{number}.csv")
    return path
