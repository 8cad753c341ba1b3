"""Present a sweep's results: the table, the CSV file, the plot and the best config."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

from activation_benchmark import plot
from activation_benchmark.arms import Arm, Result
from activation_benchmark.results import arm_cells, CsvFile, result_cells

from ..errors import ToolError


Results = Mapping[Arm, Result]

_MIB = 2**20
_HEADER = (
    ("", "", "saved", "allowed", "peak", "recomputed", "step", "solve", "gradient"),
    ("", "budget", "MiB", "MiB", "MiB", "FLOPs", "ms", "ms", "error"),
)
_LABELS = {
    "default": "compiled",
    "checkpoint": "checkpoint() per layer, eager",
    "compiled_checkpoint": "checkpoint() per layer, compiled",
    "expert": "that and a sliced loss, eager",
    "compiled_expert": "that and a sliced loss, compiled",
}
_LEGEND = """\
saved: activations kept for backward. allowed: what the budget grants a knapsack
solver; peak_aware budgets the peak instead. peak: most bytes live in the step, with
gradients, without parameters. recomputed: share of forward FLOPs. skipped: the plan
needed no solver. gradient error: against budget 1; for eager rows, against eager.
A knapsack solver saves what it cannot recompute, such as a dropout mask, at any budget."""


def _number(value: float | None, spec: str, unit: int = 1) -> str:
    return "-" if value is None else format(value / unit, spec)


def _cells(arm: Arm, result: Result) -> tuple[str, ...]:
    if arm.peak_limit is not None:
        budget = f"{arm.peak_limit / _MIB:.1f} MiB"
    else:
        budget = "-" if arm.backend == "eager" or arm.checkpoint else f"{arm.budget:g}"
    ran = result.peak_bytes is not None
    skipped = ran and arm.solver is not None and result.solve_ms is None
    return (
        _LABELS.get(arm.name, arm.name),
        budget,
        _number(result.saved_bytes, ".2f", _MIB),
        _number(result.budget_bytes, ".2f", _MIB),
        _number(result.peak_bytes, ".1f", _MIB) if ran else result.status,
        _number(result.recomputed_share, ".0%"),
        _number(result.step_ms, ".0f"),
        "skipped" if skipped else _number(result.solve_ms, ".1f"),
        "0" if result.gradient_error == 0 else _number(result.gradient_error, ".0e"),
    )


def table(results: Results) -> str:
    rows = [*_HEADER, *(_cells(arm, result) for arm, result in results.items())]
    first, *widths = (max(map(len, column)) for column in zip(*rows))
    lines = [
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)])
        for name, *cells in rows
    ]
    notes = [
        f"{arm}: saves {result.saved_bytes:,} bytes where {allowed:,} are allowed"
        for arm, result in results.items()
        if (allowed := result.budget_bytes) is not None
        and result.saved_bytes is not None
        and result.saved_bytes > allowed
    ]
    if (graphs := max(result.graphs or 0 for result in results.values())) > 1:
        notes.append(
            f"The step compiles as {graphs} graphs. Each has its own budget, and none "
            "covers the tensors between them; TORCH_LOGS=graph_breaks says why."
        )
    notes += [f"{arm}: {r.detail}" for arm, r in results.items() if r.detail]
    return "\n\n".join(filter(None, ["\n".join(lines), _LEGEND, "\n".join(notes)]))


def write_csv(results: Results, path: Path) -> None:
    measured = [field.name for field in dataclasses.fields(Result)]
    file = CsvFile(path, ["arm", "backend", "budget", "peak_limit", *measured])
    file.clear()
    for arm, result in results.items():
        file.append({**arm_cells(arm), **result_cells(result)})


def save_plot(results: Results, path: Path, title: str) -> None:
    def panel(label: str, cost_of: Callable[[Result], float | None]) -> plot.Panel:
        series = defaultdict(list)
        for arm, result in results.items():
            cost, peak = cost_of(result), result.peak_bytes
            if result.status == "ok" and cost is not None and peak is not None:
                name = arm.name if arm.peak_limit is None else str(arm)
                series[name].append(plot.Point(cost, peak, arm.budget))
        return plot.Panel("", label, series)

    def percent(result: Result) -> float | None:
        share = result.recomputed_share
        return None if share is None else 100 * share

    panels = [
        panel(plot.RECOMPUTE_LABEL, percent),
        panel("step time, ms", lambda result: result.step_ms),
    ]
    drawn = [panel for panel in panels if panel.series]
    if not drawn:
        raise ToolError("nothing to plot: no setting ran")
    plot.save_figure(drawn, str(path), title)


def config_that_fits(results: Results, limit_bytes: int) -> str:
    """The config lines of the fastest compiled setting whose peak is in the limit."""
    candidates = [
        (arm, result.peak_bytes, result.step_ms)
        for arm, result in results.items()
        if arm.backend != "eager" and not arm.checkpoint and result.status == "ok"
        if result.peak_bytes is not None and result.step_ms is not None
    ]
    if not candidates:
        raise ToolError("no compiled setting passed, so none can be said to fit")
    fitting = [candidate for candidate in candidates if candidate[1] <= limit_bytes]
    if not fitting:
        arm, peak, _ = min(candidates, key=lambda candidate: candidate[1])
        raise ToolError(
            f"no measured setting fits in {limit_bytes:,} bytes; the lowest peak is "
            f"{peak:,} bytes ({peak / _MIB:.1f} MiB), with {arm}"
        )
    arm, peak, step_ms = min(fitting, key=lambda candidate: candidate[2])
    lines = [
        f"# The fastest measured setting within {limit_bytes / _MIB:.1f} MiB: "
        f"peak {peak / _MIB:.1f} MiB, {step_ms:.0f} ms a step.",
        "import torch._functorch.config",
    ]
    for name, value in arm.config().items():
        literal = f'"{value}"' if isinstance(value, str) else value
        lines.append(f"torch._functorch.config.{name} = {literal}")
    return "\n".join(lines)
