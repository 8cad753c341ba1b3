"""
Fit each card's ``Kernels`` to measured times, and print them for cards.py.

FOLDER has matmul.csv and attention.csv. An error is the median of |predicted / measured - 1|.
Each half of the rows is judged by a fit to the other. The exit status is 1 if the constants
in cards.py are further off than the fit's.
"""

import argparse
import csv
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

import torch
from torch._functorch._activation_checkpointing.analysis import timing
from torch._functorch._activation_checkpointing.cards import Card, CARDS, Kernels
from torch._functorch._activation_checkpointing.device import describe_card


# A row that is off by more than this share weighs less in the fit.
_OUTLIER = 0.05
# What rounding the constants may add to an error.
_ROUNDING = 0.01

Rows = dict[str, Any]
Model = Callable[[Card, Rows], Any]


def read(path: Path) -> dict[str, Rows]:
    """By card, each column of numbers as an array."""
    found: Any = defaultdict(lambda: defaultdict(list))
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            for name in row.keys() - {"card", "kernel"}:
                found[row["card"]][name].append(float(row[name]))
    return {card: {k: np.array(v) for k, v in x.items()} for card, x in found.items()}


def _matmuls(card: Card, rows: Rows) -> Any:
    m, n, k, device = rows["m"], rows["n"], rows["k"], describe_card(card)
    nbytes, rate = 2 * (m * n + m * k + n * k), device.flops_in(torch.bfloat16)
    return timing.matmul_seconds(2 * m * n * k, m * n, nbytes, rate, device).total


def _attention(card: Card, rows: Rows) -> Any:
    length, device = rows["length"], describe_card(card)
    count, rate = (
        rows["batch"] * rows["heads"] * length,
        device.flops_in(torch.bfloat16),
    )
    return timing.attention_seconds(
        count, length / 2, rows["head_dim"], rate, device
    ).total


_FITS = (
    ("matmul.csv", _matmuls, Kernels._fields[:4]),
    ("attention.csv", _attention, Kernels._fields[4:]),
)


def _ratios(model: Model, card: Card, rows: Rows) -> Any:
    return 1000 * model(card, rows) / rows["milliseconds"]


def _fitted(model: Model, fields: tuple[str, ...], card: Card, rows: Rows) -> Card:
    def with_logarithms(values: Any) -> Card:
        constants = dict(zip(fields, np.exp(values)))
        return card._replace(kernels=card.kernels._replace(**constants))

    found = least_squares(
        lambda values: np.log(_ratios(model, with_logarithms(values), rows)),
        np.log([getattr(card.kernels, field) for field in fields]),
        # No kernel computes faster than the peak.
        bounds=(-np.inf, [0 if "arithmetic" in field else np.inf for field in fields]),
        loss="soft_l1",
        f_scale=_OUTLIER,
    )
    return with_logarithms(found.x)


def _error(*ratios: Any) -> float:
    return float(np.median(abs(np.concatenate(ratios) - 1)))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m check_estimate.fit", description=__doc__
    )
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args(argv).folder
    tables, is_stale = {name: read(folder / name) for name, *_ in _FITS}, False
    print("card | matmuls: in use, held out | attention: in use, held out | fit")
    for name in tables["matmul.csv"]:
        card, cells = CARDS[name], [name]
        for table, model, fields in _FITS:
            rows = tables[table][name]
            halves = [{k: x[i::2] for k, x in rows.items()} for i in (0, 1)]
            fits = (_fitted(model, fields, card, half) for half in reversed(halves))
            held_out = _error(*(_ratios(model, *pair) for pair in zip(fits, halves)))
            card = _fitted(model, fields, card, rows)
            in_use, best = (
                _error(_ratios(model, x, rows)) for x in (CARDS[name], card)
            )
            is_stale |= in_use > best + _ROUNDING
            cells.append(f"{in_use:.1%}, {held_out:.1%}")
        constants = ", ".join(f"{float(f'{x:.3g}'):g}" for x in card.kernels)
        print(*cells, f"Kernels({constants})", sep=" | ")
    return int(is_stale)


if __name__ == "__main__":
    sys.exit(main())
