"""Time a step on CUDA: each rival, and then a MemoryLimit within what that one reserved.

Our predicted peak and time stand beside the measured ones. One more arm has its limit
lowered by all layers' inputs, and a host to take them. Each row is written as it ends.
"""

import argparse
import functools
import importlib.util
import statistics
import tempfile
from pathlib import Path
from typing import Any

import common
import gpu_step
from common import arms


COLUMNS = (
    "arm",
    "limit_bytes",
    "allocated_bytes",
    "predicted_bytes",
    "reserved_bytes",
    "pinned_bytes",
    "ms",
    "predicted_ms",
    "recomputed_share",
    "rival",
    "over_rival",
    "status",
)
# Past these a limit that has not settled is timed as it is.
_MOST_STEPS_TO_SETTLE = 8

Row = dict[str, Any]


def _measure(
    args: argparse.Namespace, arm: arms.Arm, limits: tuple[Any, ...], liger: bool
) -> Row:
    limit = gpu_step.memory_limit(*limits) if limits else None
    case = gpu_step.Case(
        "llama_long", args.batch_size, args.length, "1b", args.layers, args.whole
    )
    training = gpu_step.Training(case, arm, limit, liger=liger)
    for step in range(_MOST_STEPS_TO_SETTLE):
        training.step()
        if limit.settled if limit else step:
            break
    steps = [training.step() for _ in range(args.repeat)]
    row: Row = steps[-1]._asdict()
    row |= {"ms": 1e3 * statistics.median(step.seconds for step in steps)}
    row |= {"input_bytes": training.input_bytes, "status": "ok"}
    if limit:
        controller = limit._controller
        row |= {
            "limit_bytes": controller.limits.nbytes,
            "predicted_bytes": controller.predicted_bytes,
            "predicted_ms": 1e3 * controller.work.total_seconds,
            "recomputed_share": limit.recomputed_share,
        }
        if row["reserved_bytes"] > controller.limits.nbytes:
            row["status"] = "over the limit"
    return row


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="run.py gpu-time", description=__doc__)
    add, count = parser.add_argument, common.positive_int
    add("--batch-size", type=count, default=2)
    add("--length", type=count, default=8192)
    add("-n", "--repeat", type=count, default=5, help="timed steps (default: 5)")
    add("--output", type=Path, default=Path("gpu-time.csv"), help="is overwritten")
    gpu_step.add_arguments(parser)
    args = parser.parse_args(argv)
    host = args.host or "25%"
    gpu_step.memory_limit(
        "100%", host
    )  # Bad input is refused before anything is built.
    args.output.parent.mkdir(parents=True, exist_ok=True)
    (output := common.results.CsvFile(args.output, COLUMNS)).clear()
    print(common.markdown_table(COLUMNS, []))
    rows: list[Row] = []
    kernels = tempfile.TemporaryDirectory()
    settings = arms.Settings(kernel_cache=kernels.name)

    def run(name: str, arm: arms.Arm, *limits: Any, rival: Row | None = None) -> Row:
        work = functools.partial(_measure, args, arm, limits, name == "liger")
        try:
            row = common.isolation.run_isolated(work, settings)
        except common.isolation.ArmFailed as error:
            row = {"status": " ".join(error.args)}
        if rival and "ms" in row:
            row |= {"rival": rival["arm"], "over_rival": row["ms"] / rival["ms"]}
        rows.append(row := row | {"arm": name})
        gpu_step.print_row(*output.append(row).values())
        return row

    def within(rival: Row) -> Row:
        if "ms" not in rival:
            return rival
        name = f"limit_of_{rival['arm']}"
        return run(
            name, arms.Arm(args.backend), rival["reserved_bytes"], None, rival=rival
        )

    with kernels:
        within(run("checkpoint", arms.Arm(args.backend, checkpoint=True)))
        ours = within(run("expert", arms.Arm(args.backend, True, sliced_loss=True)))
        if "ms" in ours:
            nbytes = ours["limit_bytes"] - ours["input_bytes"]
            run("offloading", arms.Arm(args.backend), nbytes, host, rival=ours)
        if importlib.util.find_spec("liger_kernel"):
            within(run("liger", arms.Arm(checkpoint=True)))
    return int(any(row["status"] != "ok" for row in rows))
