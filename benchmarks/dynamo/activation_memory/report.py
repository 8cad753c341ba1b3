"""Turn the benchmark's CSV files into Markdown tables and a plot.

Every comparison is between measured rows. One that lacks its rows is left out.
"""

import argparse
import importlib.util
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import common
from common import plot, Row, UsageError


# For each backend, the arm that checkpoints each layer by hand.
_CHECKPOINT_ARMS = {"aot_eager": "checkpoint", "inductor": "compiled_checkpoint"}
_COMPARED_BUDGETS = (0.2, 0.3)
# Shares of FLOPs this close are equal: they differ by a rotary embedding's matmul.
_SAME_RECOMPUTE = 1e-3


class _Run(NamedTuple):
    arm: str
    budget: float
    limit: int | None
    peak: int
    recompute: float

    def __str__(self) -> str:
        return f"{self.peak / 2**20:.1f} / {100 * self.recompute:.0f}"


class _Model(NamedTuple):
    """The runs of one model on one backend, with its eager runs."""

    name: str
    runs: list[_Run]

    def by_budget(self, arm: str) -> list[_Run]:
        runs = (run for run in self.runs if run.arm == arm and run.limit is None)
        return sorted(runs, key=lambda run: run.budget)

    def at(self, arm: str, budget: float = 1.0) -> _Run | None:
        return next((run for run in self.by_budget(arm) if run.budget == budget), None)

    def curve(self, solver: str) -> list[_Run]:
        """A solver's runs by budget, ending in budget 1, which all solvers share."""
        runs = self.by_budget(solver)
        return runs and runs + self.by_budget("default")

    def lowest(self, recompute: float = float("inf")) -> _Run | None:
        """The lowest peak of peak_aware at no more than this recomputation."""
        runs = [run for run in self.runs if run.arm == "peak_aware"]
        allowed = (run for run in runs if run.recompute <= recompute + _SAME_RECOMPUTE)
        return min(allowed, key=lambda run: (run.peak, run.recompute), default=None)


def _arm_name(row: Row) -> str:
    stock_solver = row["solver"] and row["build"] == "stock"
    return f"stock {row['arm']}" if stock_solver else row["arm"]


def _latest_rows(paths: Sequence[Path]) -> list[Row]:
    """Of several rows for one arm, as after a retry, the last one read counts."""
    key = ("dev", "name", "batch_size", "variant", "backend", "budget", "peak_limit")
    latest = {}
    for path in paths:
        for row in common.read_rows(path):
            latest[_arm_name(row), tuple(row[column] for column in key)] = row
    return list(latest.values())


def _models(rows: Sequence[Row], backend: str) -> list[_Model]:
    runs = defaultdict(list)
    for row in rows:
        measured = row["status"] == "ok" and row["recomputed_share"]
        if measured and row["backend"] in (backend, "eager"):
            runs[row["name"], row["dev"], row["batch_size"], row["variant"]].append(
                _Run(
                    _arm_name(row),
                    float(row["budget"] or 1),
                    int(row["peak_limit"]) if row["peak_limit"] else None,
                    int(row["peak_bytes"]),
                    float(row["recomputed_share"]),
                )
            )
    names = [name for name, *_ in runs]
    models = []
    for (name, device, batch_size, variant), model_runs in runs.items():
        if names.count(name) > 1:
            name = f"{name} ({device}, batch {batch_size}, {variant})"
        if any(run.arm not in ("eager", "checkpoint", "expert") for run in model_runs):
            models.append(_Model(name, model_runs))
    return models


def _section(
    title: str, header: Sequence[str], rows: Sequence[Sequence[str]], note: str = ""
) -> str:
    if not rows:
        return ""
    parts = [f"### {title}", common.markdown_table(header, rows), note]
    return "\n\n".join(filter(None, parts))


def _all_runs(models: Sequence[_Model], backend: str) -> str:
    settings = {(r.arm, r.budget) for m in models for r in m.runs if r.limit is None}
    rows = [
        [arm, f"{budget:g}", *(str(model.at(arm, budget) or "") for model in models)]
        for arm, budget in sorted(settings, key=lambda s: (s[1] < 1, s))
    ]
    header = ["arm", "budget", *(model.name for model in models)]
    return _section("Peak MiB / recomputed % of forward FLOPs", header, rows)


def _monotonic(models: Sequence[_Model], backend: str) -> str:
    def rise(runs: Sequence[_Run]) -> float:
        pairs = itertools.combinations(runs, 2)
        return max(0.0, *(lower.peak / higher.peak - 1 for lower, higher in pairs))

    rows = []
    for model in models:
        ours, stock = model.curve("peak_aware"), model.curve("stock dp")
        if len(ours) > 1:
            rows.append(
                [
                    model.name,
                    f"{rise(stock):.1%}" if len(stock) > 1 else "",
                    f"{rise(ours):.1%}",
                ]
            )
    header = ["model", "stock `dp`", "`peak_aware`"]
    return _section("Largest rise in peak from lowering the budget", header, rows)


def _against_checkpoint(models: Sequence[_Model], backend: str) -> str:
    arm = _CHECKPOINT_ARMS[backend]
    return _against_hand(models, arm, "`checkpoint`", "`checkpoint` on each layer")


def _against_expert(models: Sequence[_Model], backend: str) -> str:
    return _against_hand(models, "expert", "expert", "the expert")


def _against_hand(models: Sequence[_Model], arm: str, label: str, title: str) -> str:
    rows = []
    for model in models:
        hand, lowest = model.at(arm), model.lowest()
        if hand and lowest:
            rows.append([model.name, str(hand)])
            for run in (lowest, model.lowest(hand.recompute)):
                ratio = f"{run.peak / hand.peak:.2f}" if run else ""
                rows[-1] += [str(run or "none"), ratio]
    header = ["model", label, "`peak_aware`, lowest", "ratio"]
    header += ["lowest at no more recompute", "ratio"]
    return _section(f"Lowest peak against {title}", header, rows)


def _limits(models: Sequence[_Model], backend: str) -> str:
    rows = [
        [
            model.name,
            f"{run.limit / 2**20:.1f}",
            str(run),
            f"{run.peak / run.limit - 1:+.1%}",
        ]
        for model in models
        for run in model.runs
        if run.limit
    ]
    header = ["model", "limit MiB", "measured", "over the limit"]
    return _section("Measured peak against a limit in bytes", header, rows)


def _stock_runs(models: Sequence[_Model]) -> Iterator[tuple[_Model, _Run]]:
    for model, budget in itertools.product(models, _COMPARED_BUDGETS):
        if stock := model.at("stock dp", budget):
            yield model, stock


def _mean_and_largest(ratios: Sequence[float]) -> str:
    if not ratios:
        return ""
    mean = statistics.geometric_mean(ratios)
    return f"Geometric mean {mean:.2f} over {len(ratios)} pairs; largest {max(ratios):.2f}."


def _against_stock(models: Sequence[_Model], backend: str) -> str:
    rows, ratios = [], []
    for model, stock in _stock_runs([model for model in models if model.lowest()]):
        # Budget 1 is peak_aware's too, and stands in if no other run is as cheap.
        if ours := model.lowest(stock.recompute) or model.at("default"):
            ratios.append(ours.peak / stock.peak)
        cells = [str(ours), f"{ratios[-1]:.2f}"] if ours else ["none", ""]
        rows.append([model.name, f"{stock.budget:g}", str(stock), *cells])
    header = ["model", "budget", "stock `dp`", "`peak_aware`", "ratio"]
    title = "`peak_aware` against stock `dp`, at no more recompute"
    return _section(title, header, rows, _mean_and_largest(ratios))


def _knapsack(models: Sequence[_Model], backend: str) -> str:
    rows, ratios = [], []
    for model, stock in _stock_runs(models):
        if ours := model.at(common.KNAPSACK, stock.budget):
            ratios.append(ours.peak / stock.peak)
            budget, ratio = f"{stock.budget:g}", f"{ratios[-1]:.2f}"
            rows.append([model.name, budget, str(stock), str(ours), ratio])
    header = ["model", "budget", "stock `dp`", "ours", "ratio"]
    title = f"`{common.KNAPSACK}` against stock `dp`, at the same budget"
    return _section(title, header, rows, _mean_and_largest(ratios))


def _failures(rows: Sequence[Row]) -> str:
    columns = ("budget", "peak_limit", "status", "detail")
    failed = [
        [row["name"], row["backend"], _arm_name(row)]
        + [row[column].replace("|", "\\|") for column in columns]
        for row in rows
        if row["status"] != "ok"
    ]
    header = ["model", "backend", "arm", *columns]
    return _section("Arms that did not pass, left out above", header, failed)


_SECTIONS: list[Callable[[Sequence[_Model], str], str]] = [
    _all_runs,
    _monotonic,
    _against_checkpoint,
    _against_expert,
    _limits,
    _against_stock,
    _knapsack,
]


def tables(rows: Sequence[Row]) -> str:
    parts = []
    for backend in _CHECKPOINT_ARMS:
        if models := _models(rows, backend):
            parts.append(f"## `{backend}`")
            parts += [section(models, backend) for section in _SECTIONS]
    parts.append(_failures(rows))
    return "\n\n".join(part for part in parts if part)


def _save_plot(rows: Sequence[Row], args: argparse.Namespace) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError("--plot needs matplotlib")
    backend = args.plot_backend
    models = {model.name: model for model in _models(rows, backend)}
    if not models:
        raise UsageError(f"no {backend} rows to plot; see --plot-backend")
    panels = []
    for name in args.plot_models or models:
        if name not in models:
            raise UsageError(f"no {backend} rows for {name}; found {', '.join(models)}")
        series = {solver: models[name].curve(solver) for solver in args.plot_solvers}
        for arm in ("default", _CHECKPOINT_ARMS[backend], "expert"):
            series[arm] = models[name].by_budget(arm)
        points = {
            arm: [plot.Point(100 * r.recompute, r.peak, r.budget) for r in runs]
            for arm, runs in series.items()
            if runs
        }
        panels.append(plot.Panel(name, plot.RECOMPUTE_LABEL, points))
    title = f"Peak memory of a training step on {backend}: lower left is better"
    plot.save_figure(panels, args.plot, title)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="run.py report", description=__doc__)
    add = parser.add_argument
    add("csv", nargs="+", type=Path)
    add("--plot", help="draw peak against recomputation into this image file")
    add("--plot-backend", choices=_CHECKPOINT_ARMS, default="aot_eager")
    add("--plot-models", nargs="+", help="default: all")
    add("--plot-solvers", nargs="+", default=["stock dp", "peak_aware"])
    args = parser.parse_args(argv)

    rows = _latest_rows(args.csv)
    text = tables(rows)
    if not text:
        raise UsageError("the files hold no compiled arm")
    print(text)
    if args.plot:
        _save_plot(rows, args)
    return 0
