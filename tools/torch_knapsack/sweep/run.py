"""Measure one training step under each solver and budget, and report the results."""

import argparse
import contextlib
import sys
import tempfile
import time
from collections.abc import Callable, Sequence

from activation_benchmark.arms import Arm, Result, Settings, Step
from activation_benchmark.runner import Runner

from torch._functorch._activation_checkpointing.peak_limit import parse_bytes
from ..errors import ToolError
from . import report


def run(
    args: argparse.Namespace,
    build: Callable[[], Step],
    title: str,
    checkpoint: bool,
    preload: Sequence[str] = (),
    expert: bool = False,
) -> int:
    limit_bytes = None if args.fit is None else _parse_fit(args.fit)
    arms = _arms(args, checkpoint, limit_bytes, expert)
    title = f"{title}, on {args.backend}"
    print(f"Measuring {title}", file=sys.stderr, flush=True)

    results: dict[Arm, Result] = {}
    with contextlib.ExitStack() as stack:
        settings = Settings(
            timed_steps=args.repeat,
            tolerance=args.tolerance,
            threads=args.threads,
            kernel_cache=stack.enter_context(tempfile.TemporaryDirectory()),
            preload=preload,
        )
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        runner = Runner(build, settings, scratch)

        def announce(arm: Arm) -> None:
            number = len(results) + 1
            print(f"[{number}/{len(arms)}] {arm}", file=sys.stderr, flush=True)

        start = time.monotonic()
        for arm, result in runner.run_all(arms, announce):
            results[arm] = result
            if result.status == "invalid":
                raise ToolError(result.detail)
            if result.status == "failed" and arm == Arm():
                raise ToolError(f"the step fails without compiling: {result.detail}")
            seconds, start = time.monotonic() - start, time.monotonic()
            print(f"      {result.status} after {seconds:.0f} s", file=sys.stderr)
            # After every arm, so that an interrupted sweep keeps what it measured.
            if args.output is not None:
                report.write_csv(results, args.output)

    print(f"\n{title}\n\n{report.table(results)}")
    if args.output is not None:
        print(f"\nWrote {args.output}")
    if args.plot is not None:
        report.save_plot(results, args.plot, title)
        print(f"Wrote {args.plot}")
    if limit_bytes is not None:
        print(f"\n{report.config_that_fits(results, limit_bytes)}")
        return 0
    # Some settings are expected not to fit in memory; finding them is the point.
    statuses = {result.status for result in results.values()}
    return int("ok" not in statuses or not statuses <= {"ok", "oom"})


def _parse_fit(text: str) -> int:
    try:
        return parse_bytes(text)
    except ValueError as error:
        raise ToolError(f"--fit: {error}") from error


def _arms(
    args: argparse.Namespace, checkpoint: bool, limit_bytes: int | None, expert: bool
) -> list[Arm]:
    arms = [Arm(), Arm(args.backend)]
    if checkpoint:
        arms += [Arm(checkpoint=True), Arm(args.backend, checkpoint=True)]
    if expert:
        arms += [Arm(b, True, sliced_loss=True) for b in ("eager", args.backend)]
    for budget in sorted(args.budgets, reverse=True):
        arms += [Arm(args.backend, False, solver, budget) for solver in args.solvers]
    if limit_bytes is not None:
        arms.append(Arm(args.backend, solver="peak_aware", peak_limit=limit_bytes))
    return list(dict.fromkeys(arms))
