"""Says which regions of a plan run in tiles, and why a wide tensor does not."""

from __future__ import annotations

import operator
from collections import Counter
from typing import TYPE_CHECKING

from ..analysis.axis_rules import splits_of
from ..analysis.names import describe_value, known_by, source_line
from ..analysis.values import is_view, LOOP
from ..memory.liveness import LivenessModel
from ..safety.recompute_rules import is_pure


if TYPE_CHECKING:
    from torch import fx
    from ..memory.buffers import BufferGraph
    from ..memory.records import Buffer
    from ..plan import Plan
    from ..problem import Problem


# A tensor is wide if it is this share of the peak.
_WIDE = 0.25


def tiled_regions(problem: Problem) -> tuple[str, ...]:
    """One line for the loops of each phase, count of tiles and line of source."""
    found: Counter[tuple[str, int, str]] = Counter()
    for node in problem.joint_graph.nodes:
        if loop := node.meta.get(LOOP):
            phase = "forward" if problem.node_info.is_required_fw(node) else "backward"
            found[phase, loop.count, source_line(known_by(node))] += 1
    return tuple(
        f"{count} tiles in {phase}"
        + (f", {times} times," if times > 1 else "")
        + (f" at {line}" if line else "")
        for (phase, count, line), times in found.items()
    )


def _obstacle(graph: BufferGraph, buffer: Buffer) -> str | None:
    if buffer.held_from_forward:
        return "the function returns it"
    nodes: list[fx.Node] = [graph.ops[i].node for i in (buffer.writer, *buffer.readers)]
    for node in nodes:
        if LOOP in node.meta or is_view(node) or node.target is operator.getitem:
            continue
        if not is_pure(node):
            return f"{node.target} must run once, on all of it"
        if not splits_of(node):
            return f"{node.target} has no rule for tiles"
    return None


def untiled_tensors(problem: Problem, plan: Plan) -> tuple[tuple[int, str], ...]:
    """The wide tensors that stand in the way of a lower peak, with the reason."""
    graph = problem.buffers
    model = LivenessModel(graph, graph.buffers_of(plan.saved))
    peak = model.peak()
    # With memory to spare, a tensor may be whole only because that is faster.
    otherwise = (
        "it is needed whole, or along several axes" if plan.spec.is_lowest else None
    )
    return tuple(
        (buffer.nbytes, f"{describe_value(buffer.node)} ({why})")
        for buffer in map(graph.buffers.__getitem__, model.live_at(peak.step))
        if buffer.nbytes >= _WIDE * peak.nbytes and not buffer.held_from_backward
        if (why := _obstacle(graph, buffer) or otherwise)
    )
