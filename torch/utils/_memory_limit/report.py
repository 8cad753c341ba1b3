"""Puts a limit's measurements and plans into words."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from torch._functorch._activation_checkpointing.graph.names import module_of
from torch._functorch._activation_checkpointing.graph.values import storage_bytes
from torch._functorch._activation_checkpointing.summary import format_bytes
from torch.utils._memory_limit.ledger import Kind


if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from torch._functorch._activation_checkpointing.plan import Plan, Problem
    from torch.utils._memory_limit.graphs import Graph
    from torch.utils._memory_limit.loop import Loop
    from torch.utils._memory_limit.meter import Snapshot


_MODULES_SHOWN = 6
# The least share of a peak that is worth advice.
_NOTABLE = 0.01
_ALWAYS_SHOWN = Kind.WEIGHTS, Kind.OPTIMIZER, Kind.GRADIENTS, Kind.EAGER


def saved_by_module(problem: Problem, plan: Plan) -> Counter[str]:
    totals: Counter[str] = Counter()
    for node in (plan.draft or problem).kept_storages(plan.saved):
        totals[module_of(node)] += storage_bytes(node)
    return +totals


def _columns(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    for name, *cells in rows:
        figures = (cell.rjust(width) for cell, width in zip(cells, widths[1:]))
        yield "  ".join((name.ljust(widths[0]), *figures)).rstrip()


def _composition(loop: Loop, snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    # A stage's measured bytes are divided as its plan's are.
    modules: Counter[str] = Counter()
    for graph in loop.graphs:
        for compiled in graph.compiled_stages:
            planned = compiled.saved_by_module or Counter([""])
            for module, nbytes in planned.items():
                share = snapshot.bytes_of[compiled.stage] * nbytes // planned.total()
                modules[module or graph.source.name] += share
    for kind in Kind:
        if kind is Kind.WORKING:
            yield "  activations", format_bytes(modules.total())
            for module, nbytes in (+modules).most_common(_MODULES_SHOWN):
                yield f"    {module}", format_bytes(nbytes)
        if kind in _ALWAYS_SHOWN or snapshot.bytes_of[kind] > 0:
            yield f"  {kind.value}", format_bytes(snapshot.bytes_of[kind])


def _graph_row(graph: Graph) -> list[str]:
    summaries = [c.summary for c in graph.compiled_stages if c.summary]
    recomputed = sum(summary.recomputed_flops for summary in summaries)
    forward = sum(summary.forward_flops for summary in summaries)
    return [
        f"{graph.source.name} [{graph.source.compile_id}]",
        str(graph.most_calls),
        str(len(summaries)),
        format_bytes(sum(summary.saved_bytes for summary in summaries)),
        f"{recomputed / max(forward, 1):.0%}",
        str(sum(len(summary.tiled) for summary in summaries)),
    ]


def _checkpoints_in_vain(graph: Graph) -> bool:
    """Whether the limit has room that a graph's hand checkpointing keeps it from using."""
    checkpointed = graph.under_checkpoint or graph.source.has_checkpoints
    return checkpointed and all(stage.is_default for stage in graph.compiled_stages)


def table(loop: Loop) -> str:
    state = "settled" if loop.is_settled else "measuring"
    lines = [f"MemoryLimit on {loop.device}, {state} after step {loop.steps}"]
    rows = [("limit", format_bytes(loop.limit_bytes))]
    if loop.stranded_bytes:
        rows.append(("left for the allocator", format_bytes(loop.stranded_bytes)))
    if loop.peak:
        rows.append(("measured peak", format_bytes(loop.peak.nbytes)))
        rows += _composition(loop, loop.peak)
    lines += _columns(rows)
    if loop.graphs:
        header = (
            "graph",
            "calls",
            "stages",
            "saved per call",
            "recomputed",
            "tiled regions",
        )
        lines += ["", *_columns([header, *map(_graph_row, loop.graphs)])]
    notes = [note.partition("\n")[0] for note in loop.notes.values()]
    if any(map(_checkpoints_in_vain, loop.graphs)):
        notes.append(
            "checkpoint() recomputes more than this limit needs. Without it, or with "
            "gradient_checkpointing off, the step would be faster."
        )
    return "\n".join([*lines, *([""] if notes else ()), *notes])


def refusal(loop: Loop, lowest: Snapshot) -> str:
    head = (
        f"MemoryLimit of {format_bytes(loop.limit_bytes)} cannot be met on {loop.device}: "
        f"the lowest total is {format_bytes(lowest.nbytes)} ({lowest.nbytes} bytes)."
    )
    advice = "Raise the limit, use a smaller batch, or pass strict=False to go on."
    if lowest.bytes_of[Kind.UPDATE] > _NOTABLE * lowest.nbytes:
        advice = (
            "The temporaries of the optimizer's step set this peak, and a smaller batch "
            "will not lower it. With foreach=True, the default on CUDA, they are as large "
            "as the parameters. Give the optimizer fused=True, which needs none, or else "
            "foreach=False. Or raise the limit, or pass strict=False to go on."
        )
    return "\n".join([head, *_columns(list(_composition(loop, lowest))), advice])
