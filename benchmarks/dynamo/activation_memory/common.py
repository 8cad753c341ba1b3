"""What the benchmark's commands share: the measuring code and the CSV's format."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

from activation_benchmark import (
    arms,
    by_hand,
    isolation,
    measure,
    planning,
    plot,
    results,
    runner,
)
from activation_benchmark.results import cell, Row

import torch


__all__ = [
    "arms",
    "by_hand",
    "cell",
    "isolation",
    "measure",
    "planning",
    "plot",
    "results",
    "Row",
    "runner",
]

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
    try:
        return results.CsvFile(path, COLUMNS).read()
    except ValueError as error:
        raise UsageError(str(error)) from error


def append_row(path: Path, values: Mapping[str, object]) -> Row:
    return results.CsvFile(path, COLUMNS).append(values)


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
    return [*stock, "peak_aware"] if planning.is_patched() else stock


def check_solvers(names: Sequence[str]) -> None:
    for name in names:
        if name not in solvers():
            raise UsageError(
                f"this PyTorch has no solver {name!r}; it has {', '.join(solvers())}"
            )


def check_device(device: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise UsageError("-d cuda: this PyTorch finds no CUDA device")
