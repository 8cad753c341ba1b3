"""What the benchmark's commands share: the measuring code and the CSV's format."""

import argparse
import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch.testing._internal


# An unpatched PyTorch lacks the measuring modules; it finds them in this tree.
torch.testing._internal.__path__.append(
    str(Path(__file__).resolve().parents[3] / "torch" / "testing" / "_internal")
)

from torch.testing._internal import (
    activation_memory as measure,
    activation_memory_arms as arms,
    activation_memory_plot as plot,
)


__all__ = ["arms", "measure", "plot"]

Row = dict[str, str]

KNAPSACK = "dp_knapsack_sliding_hirschberg"

COLUMNS = (
    # As in the other dynamo benchmarks: milliseconds, seconds and gigabytes.
    "dev",
    "name",
    "batch_size",
    "speedup",
    "abs_latency",
    "compilation_latency",
    "compression_ratio",
    "eager_peak_mem",
    "dynamo_peak_mem",
    "solver",
    "budget",
    "saved_bytes",
    "predicted_peak_bytes",
    "recomputed_share",
    "solve_ms",
    "gradient_error",
    "peak_bytes",
    "peak_limit",
    "budget_bytes",
    "proved_optimal",
    "graphs",
    "arm",
    "backend",
    "build",
    "torch_version",
    "variant",
    "mode",
    "status",
    "detail",
)


class UsageError(Exception):
    """A mistake in the command line or in the files that it names."""


def read_rows(path: Path) -> list[Row]:
    with path.open(newline="", errors="replace") as file:
        reader = csv.DictReader(file)
        if reader.fieldnames is not None and tuple(reader.fieldnames) != COLUMNS:
            raise UsageError(f"{path} does not have this benchmark's columns")
        # A run that was killed while writing leaves a short row.
        return [row for row in reader if None not in row.values()]


def append_row(path: Path, values: Mapping[str, object]) -> Row:
    row = {column: cell(values.get(column)) for column in COLUMNS}
    existing = path.read_bytes() if path.exists() else b""
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, lineterminator="\n")
    if not existing:
        writer.writeheader()
    elif not existing.endswith(b"\n"):
        text.write("\n")
    writer.writerow(row)
    with path.open("a", newline="") as file:
        file.write(text.getvalue())
    return row


def cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def fraction(text: str) -> float:
    value = float(text)
    if not 0 <= value <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and 1")
    return value


def positive_int(text: str) -> int:
    value = int(text)
    if value < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return value


def solvers() -> list[str]:
    """Every solver of the running PyTorch."""
    stock = ["dp", "greedy", "ilp", "dynamic_memory_budget_dp", KNAPSACK]
    return [*stock, "peak_aware"] if arms.is_patched() else stock


def check_solvers(names: Sequence[str]) -> None:
    for name in names:
        if name not in solvers():
            raise UsageError(
                f"this PyTorch has no solver {name!r}; it has {', '.join(solvers())}"
            )


def check_device(device: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise UsageError("-d cuda: this PyTorch finds no CUDA device")
