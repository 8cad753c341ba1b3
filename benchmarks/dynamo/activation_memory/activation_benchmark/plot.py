"""Draw measured peak memory against its cost, one line for each solver.

Needs matplotlib, which is imported only when a figure is drawn.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Point(NamedTuple):
    cost: float
    peak_bytes: float
    # Written beside a point of a solver's line.
    budget: float = 1.0


class Panel(NamedTuple):
    title: str
    cost_label: str
    # By the arm's name. A solver's points come in order of budget.
    series: Mapping[str, Sequence[Point]]


RECOMPUTE_LABEL = "recomputed, % of forward FLOPs"

# The colours are Okabe and Ito's, which colour-blind readers can tell apart.
_STYLES: dict[str, dict[str, Any]] = {
    "eager": {"color": "#777777", "marker": "P", "linestyle": "none"},
    "default": {"color": "#000000", "marker": "o", "label": "budget 1"},
    "stock dp": {"color": "#D55E00", "marker": "s"},
    "dp": {"color": "#E69F00", "marker": "s"},
    "dp_knapsack_sliding_hirschberg": {"color": "#009E73", "marker": "^"},
    "peak_aware": {"color": "#0072B2", "marker": "o", "linewidth": 2.5},
    "checkpoint": {
        "color": "#000000",
        "marker": "*",
        "markersize": 13,
        "label": "checkpoint() on each layer",
    },
    "compiled_checkpoint": {
        "color": "#CC79A7",
        "marker": "*",
        "markersize": 13,
        "label": "checkpoint() on each layer, compiled",
    },
    "expert": {
        "color": "#000000",
        "marker": "D",
        "label": "the same, and the loss in 16 slices",
    },
    "compiled_expert": {
        "color": "#CC79A7",
        "marker": "D",
        "label": "the same, and the loss in 16 slices, compiled",
    },
}


def save_figure(panels: Sequence[Panel], path: str, title: str) -> None:
    from matplotlib.figure import Figure

    columns = len(panels) if len(panels) <= 3 else min(4, (len(panels) + 1) // 2)
    rows = -(-len(panels) // columns)
    size = (max(4 * columns, 7.5), 3.2 * rows + 1.3)
    figure = Figure(figsize=size, layout="constrained")
    legend = {}
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(rows, columns, index + 1)
        for name, points in panel.series.items():
            style: dict[str, Any] = {"label": name, "marker": "."}
            style.update(_STYLES.get(name, {}))
            if len(points) == 1:
                style.update(linestyle="none", zorder=3)
            costs = [point.cost for point in points]
            peaks = [point.peak_bytes / 2**20 for point in points]
            (line,) = axes.plot(costs, peaks, **style)
            legend[style["label"]] = line
            for point, position in zip(points, zip(costs, peaks)):
                if point.budget < 1:
                    axes.annotate(
                        f"{point.budget:g}",
                        position,
                        xytext=(0, -12 if name == "peak_aware" else 6),
                        textcoords="offset points",
                        ha="center",
                        fontsize=7.5,
                        color=line.get_color(),
                    )
        axes.set(title=panel.title, xlabel=panel.cost_label)
        axes.set_ylabel("measured peak, MiB")
        axes.set_ylim(0, 1.08 * axes.dataLim.ymax)
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    figure.legend(
        list(legend.values()),
        list(legend),
        loc="outside lower center",
        ncols=max(columns, 2),
        title="the number at a point is its budget",
        title_fontsize="small",
        frameon=False,
    )
    figure.savefig(path, dpi=150)
