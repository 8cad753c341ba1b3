"""The command line of torch-knapsack."""

import argparse
import sys
from pathlib import Path

from . import estimate_cli
from .errors import ToolError
from .install.checkout import Checkout
from .install.installed import Install
from .install.patchset import bundled_directory, PatchSet
from .install.wheel import find_site
from .sweep import cli as sweep_cli


_SERIES_COMMANDS = {
    "apply": "patch the installed PyTorch, or upgrade an older series",
    "status": "say whether the series is applied",
    "revert": "restore PyTorch's own files",
}


def _run_series_command(args: argparse.Namespace) -> int:
    target = Checkout(args.into) if args.into else Install(args.site or find_site())
    if args.command == "revert":
        print(target.revert())
        return 0
    patchset = PatchSet.load(args.patches or bundled_directory())
    if args.command == "apply":
        print(target.apply(patchset, untested=args.untested))
    else:
        print(target.status(patchset))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torch-knapsack",
        description="Patches PyTorch's activation memory planner, and measures it.",
    )
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, summary in _SERIES_COMMANDS.items():
        command = subparsers.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=_run_series_command)
        where = command.add_mutually_exclusive_group()
        where.add_argument(
            "--into",
            type=Path,
            metavar="DIR",
            help="act on a git checkout of PyTorch, with one commit per patch",
        )
        where.add_argument(
            "--site",
            type=Path,
            metavar="DIR",
            help="act on the PyTorch in another site-packages directory",
        )
        if name != "revert":
            command.add_argument(
                "--patches",
                type=Path,
                metavar="DIR",
                help="use this series instead of the bundled one",
            )
        if name == "apply":
            command.add_argument(
                "--untested",
                action="store_true",
                help="take any version on which every hunk matches; an install must "
                "then pass a self-check, or is put back as it was",
            )
    estimate_cli.add_command(subparsers)
    sweep_cli.add_commands(subparsers)
    return parser


def main(argv: list[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return args.run(args)
    except (ToolError, OSError) as error:
        print(f"torch-knapsack: error: {error}", file=sys.stderr)
        return getattr(error, "exit_status", 1)
    except KeyboardInterrupt:
        print("torch-knapsack: interrupted", file=sys.stderr)
        return 130
