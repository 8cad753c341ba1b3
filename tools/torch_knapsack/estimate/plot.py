"""Draws predicted step time against memory. It needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .answer import Cost, Estimate


_GIB = 2**30
_MARKERS = {"nothing": "P", "checkpointing": "*", "expert": "D", "compiled_expert": "s"}


def draw(answer: Estimate, curve: Sequence[Cost]) -> Figure:
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.add_subplot()

    def mark(costs: Sequence[Cost], style: str, label: str, **more: Any) -> None:
        peaks = [cost.peak_bytes / _GIB for cost in costs]
        axes.plot(peaks, [cost.seconds for cost in costs], style, label=label, **more)

    front: list[Cost] = []
    for cost in sorted(curve, key=lambda x: (x.peak_bytes, x.seconds)):
        if not front or cost.seconds < front[-1].seconds:
            front.append(cost)
    mark(front, "o-", "MemoryLimit")
    for name, cost in answer.rivals.items():
        if cost:
            label = (
                "expert, compiled" if name == "compiled_expert" else f"{name}, eager"
            )
            mark([cost], _MARKERS[name], label, color="black", markersize=9)
    axes.axvline(answer.card_bytes / _GIB, color="#D55E00", label=answer.card)
    axes.axvline(answer.limit_bytes / _GIB, color="#D55E00", ls=":", label="limit")
    axes.set(xlabel="predicted peak, GiB", ylabel="predicted step time, s")
    axes.set_title(f"{answer.model}\n{answer.step}", fontsize="medium", wrap=True)
    axes.set_xlim(left=0)
    axes.set_ylim(0, 1.1 * axes.dataLim.ymax)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    return figure


def save(answer: Estimate, curve: Sequence[Cost], path: Path) -> None:
    draw(answer, curve).savefig(path, dpi=150)
