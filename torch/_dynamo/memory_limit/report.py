"""Puts a limit's measurements and plans into words."""

from __future__ import annotations

import math
import re
from collections import Counter
from typing import Any, NamedTuple, TYPE_CHECKING

from torch._functorch._activation_checkpointing.summary import format_bytes
from .plan.predict import calls_by_plan, Work
from .trace.storages import Use


if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence

    import torch
    from torch._functorch._activation_checkpointing.plan import PlanSpec
    from .host.pool import HostPool
    from .plan.graphs import Graph, Stage
    from .plan.limits import Limits
    from .plan.step_plan import GraphPlan, StepPlan
    from .trace.causes import WholeTensor
    from .trace.storages import Snapshot


CUDAGRAPHS_OFF = (
    "MemoryLimit: CUDA graphs are off for the graphs that run under this limit. Their "
    "pool would hold each graph's memory for the whole step."
)

_STATE = "weights, gradients and optimizer state"
_MODULES_SHOWN = 6
_UNITS = (2**10, "KiB"), (2**20, "MiB"), (2**30, "GiB")
# The least share of a peak that is worth advice.
_NOTABLE = 0.01
# The least share of a peak for which one tensor is named.
_LARGE = 0.1
_IN_A_LIBRARY = re.compile(r"[^\n]*?[/\\](site|dist)-packages[/\\]")
_ALWAYS_SHOWN = Use.WEIGHTS, Use.OPTIMIZER, Use.GRADIENTS, Use.EAGER


class Status(NamedTuple):
    device: torch.device
    limit_bytes: int
    fragmentation_bytes: int
    # Those that have run, or that it took to settle.
    steps: int
    is_settled: bool
    peak: Snapshot | None
    # Each with the id of its first compile.
    graphs: Mapping[Graph, Any]
    plan: StepPlan
    notes: Sequence[str]
    # The largest that each graph hands on, and that eager code made.
    outputs: Sequence[WholeTensor]
    largest_eager: WholeTensor | None
    host_limit_bytes: int
    host_bytes: int
    # What lives on the host now.
    away: Mapping[Use, int]


class Unmet(NamedTuple):
    """A step that could not keep to the limit."""

    lowest: Snapshot
    # The host memory with which it would, if any.
    host_bytes: int | None = None
    is_for_state: bool = False


def columns(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    for name, *cells in rows:
        figures = (cell.rjust(width) for cell, width in zip(cells, widths[1:]))
        yield "  ".join((name.ljust(widths[0]), *figures)).rstrip()


def _composition(status: Status, snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    # A stage's measured bytes are divided as its plan's are.
    modules: Counter[str] = Counter()
    for graph in status.graphs:
        for number, own in graph.under(status.plan).stages.items():
            planned = Counter(dict(own.plan.saved_by_module) or [""])
            saved_bytes = snapshot.bytes_of[graph.stages[number].id]
            for module, nbytes in planned.items():
                modules[module or graph.name] += saved_bytes * nbytes // planned.total()
    for use in Use:
        if use is Use.WORKING:
            yield "  activations", format_bytes(modules.total())
            for module, nbytes in (+modules).most_common(_MODULES_SHOWN):
                yield f"    {module}", format_bytes(nbytes)
        if use in _ALWAYS_SHOWN or snapshot.bytes_of[use] > 0:
            yield f"  {use.value}", format_bytes(snapshot.bytes_of[use])


def _row(
    name: str, calls: int, parts: Sequence[tuple[Stage, PlanSpec, int]]
) -> list[str]:
    """``parts`` has the calls of stages that so many calls of a graph make."""
    saved_bytes = sum(count * n for _, x, count in parts for _, n in x.saved_by_module)
    recomputed = sum(count * plan.recomputed_flops for _, plan, count in parts)
    flops = sum(count * stage.forward_flops for stage, _, count in parts)
    return [
        name,
        str(calls),
        str(sum(count for *_, count in parts) // calls),
        format_bytes(saved_bytes // calls),
        f"{recomputed / max(flops, 1):.0%}",
        str(sum(count * plan.tiled_regions for _, plan, count in parts) // calls),
    ]


def _graph_rows(graph: Graph, plan: GraphPlan, compile_id: Any) -> list[list[str]]:
    name = f"{graph.name} [{'eager' if graph.eager else compile_id}]"
    parts = [part for part in calls_by_plan(graph, plan) if part[2]]
    if graph.cuts:
        return [_row(name, max(graph.most_calls, 1), parts)]
    return [
        _row(x, part[2], [part]) for x, part in zip((name, "  its last calls"), parts)
    ]


def _what_to_change(status: Status, peak: Snapshot) -> Iterator[str]:
    """Advice on the large tensors that no plan can shrink."""

    def is_large(tensor: WholeTensor) -> bool:
        return tensor.nbytes >= _LARGE * peak.nbytes

    def named(tensor: WholeTensor) -> str:
        return f"{format_bytes(tensor.nbytes)} {tensor.description}"

    if output := max(
        filter(is_large, status.outputs), default=None, key=lambda x: x[0]
    ):
        if output.graph_break:
            advice = "Remove the break, or move it behind the loss."
            if _IN_A_LIBRARY.match(output.graph_break):
                advice = "torch_knapsack.by_layer.LossByLayer works around it."
            yield (
                f"A graph break makes this tensor exist whole. {advice}"
                f"\n  tensor: {named(output)}\n  break:  {output.graph_break}"
            )
        else:
            yield (
                "A compiled function returns this tensor, so it must exist whole. Compute "
                "the loss inside that function, and return the loss alone."
                f"\n  tensor: {named(output)}"
            )
    # A layer that runs eagerly has a note of its own.
    has_eager_layers = any(graph.eager for graph in status.graphs)
    if status.largest_eager and is_large(status.largest_eager) and not has_eager_layers:
        yield (
            "Eager code makes this tensor, and is not planned. Compile that code, or see "
            "TORCH_LOGS=graph_breaks for why Dynamo left it out."
            f"\n  tensor: {named(status.largest_eager)}"
        )


def _on_host(status: Status, work: Work) -> Iterator[tuple[str, str]]:
    placement = status.plan.placement
    # No gradient lasts from one step to the next.
    for use, nbytes in {**status.away, Use.GRADIENTS: placement.gradient_bytes}.items():
        if nbytes:
            yield f"  {use.value} on the host", format_bytes(nbytes)
    if placement.link_bytes:
        yield (
            "state that crosses the link in a step",
            format_bytes(placement.link_bytes),
        )
        yield "predicted waiting for the link", f"{work.waiting_share:.1%}"


def table(status: Status, card: str | None = None) -> str:
    """With the name of a card, the steps were those of a dry run on that."""
    state = "settled" if status.is_settled else "measuring"
    lines = [f"MemoryLimit on {status.device}, {state} after step {status.steps}"]
    if card:
        lines = [f"MemoryLimit on {card}" + ", leanest plans" * (not status.is_settled)]
    work = Work.of(status.graphs, status.plan)
    rows = [("limit", format_bytes(status.limit_bytes))]
    if status.fragmentation_bytes:
        rows.append(
            ("left for the allocator", format_bytes(status.fragmentation_bytes))
        )
    if status.peak:
        how = "predicted" if card else "measured"
        rows.append((f"{how} peak", format_bytes(status.peak.nbytes)))
        rows += _composition(status, status.peak)
    if status.host_limit_bytes:
        rows += [
            ("host limit", format_bytes(status.host_limit_bytes)),
            ("  taken", format_bytes(status.host_bytes)),
            ("  offloaded at once", format_bytes(status.plan.sent_bytes)),
            *_on_host(status, work),
        ]
    if status.graphs:
        rows.append(("predicted slowdown", f"{work.slowdown:.0%}"))
    lines += columns(rows)
    if status.graphs:
        header = (
            "graph",
            "calls",
            "stages",
            "saved per call",
            "recomputed",
            "tiled regions",
        )
        cells = (
            row
            for graph, compile_id in status.graphs.items()
            for row in _graph_rows(graph, graph.under(status.plan), compile_id)
        )
        lines += ["", *columns([header, *cells])]
    notes = [note.partition("\n")[0] for note in status.notes]
    notes += [
        f"{x.name} runs eagerly: {x.eager.reason}" for x in status.graphs if x.eager
    ]
    if any(
        x.has_checkpoints and x.under(status.plan).is_default for x in status.graphs
    ):
        notes.append(
            "checkpoint() recomputes more than this limit needs. Without it, or with "
            "gradient_checkpointing off, the step would be faster."
        )
    # With nothing recomputed there is nothing to gain.
    if status.peak and (notes or work.recomputed_flops):
        notes += _what_to_change(status, status.peak)
    return "\n".join([*lines, *([""] if notes else ()), *notes])


def _as_argument(nbytes: int) -> str:
    scale, unit = max((x for x in _UNITS if x[0] <= nbytes), default=_UNITS[0])
    return f"{math.ceil(10 * nbytes / scale) / 10:g}{unit}"


def state_refusal(
    device: torch.device,
    limits: Limits,
    nbytes: int,
    host_bytes: int,
    what: str = _STATE,
) -> str:
    return (
        f"MemoryLimit of {format_bytes(limits.nbytes)} cannot be met on {device}: {what} "
        f"take {format_bytes(nbytes)}, and the host may hold {format_bytes(limits.host_bytes)}. "
        f'With host="{_as_argument(host_bytes)}" it could hold them all.'
    )


def refusal(status: Status, unmet: Unmet) -> str:
    lowest, host_bytes, is_for_state = unmet
    head = (
        f"MemoryLimit of {format_bytes(status.limit_bytes)} cannot be met on {status.device}: "
        f"the lowest total is {format_bytes(lowest.nbytes)} ({lowest.nbytes} bytes)."
    )
    changes = list(_what_to_change(status, lowest))
    if host_bytes:
        size = _as_argument(host_bytes)
        what = _STATE if is_for_state else "saved tensors"
        changes.append(f'It would fit with host="{size}", to keep {what} there.')
    verb = "Or else raise" if changes else "Raise"
    otherwise = f"{verb} the limit, use a smaller batch, or pass strict=False to go on."
    advice = "\n".join([*changes, otherwise])
    if lowest.bytes_of[Use.UPDATE] > _NOTABLE * lowest.nbytes:
        advice = "\n".join(
            changes[-1:] * is_for_state
            + [
                "The temporaries of the optimizer's step set this peak, and a smaller batch "
                "will not lower it. With foreach=True, the default on CUDA, they are as large "
                "as the parameters. Give the optimizer fused=True, which needs none, or else "
                "foreach=False. Or raise the limit, or pass strict=False to go on."
            ]
        )
    return "\n".join([head, *columns(list(_composition(status, lowest))), advice])


def lowered(device: torch.device, limit_bytes: int, asked_bytes: int) -> str:
    return (
        f"MemoryLimit: {device} can give this process only {format_bytes(limit_bytes)}, "
        f"so that is the limit in place of {format_bytes(asked_bytes)}."
    )


def exceeded(step: int, nbytes: int, limit_bytes: int) -> str:
    return (
        f"MemoryLimit: step {step} took {format_bytes(nbytes)} under a limit of "
        f"{format_bytes(limit_bytes)}, since it needed what no step before it had. The "
        "next steps are planned for that."
    )


def reserved_over(nbytes: int) -> str:
    return (
        f"MemoryLimit: the allocator has held {format_bytes(nbytes)} beside the leanest "
        "plans, as it can where each stream keeps blocks of its own. From now on every "
        "step has it give back free blocks, which takes time. A higher limit avoids that."
    )


def host_is_short(pool: HostPool, asked_bytes: int) -> str:
    return (
        f"MemoryLimit: the host's memory ran out after {format_bytes(pool.taken_bytes)} of the "
        f"{format_bytes(asked_bytes)} that `host` allows had been pinned, so plans keep to "
        f"that. It is not the device's memory, whatever this says: {pool.failure}"
    )


def predicted_over(nbytes: int) -> str:
    return (
        "MemoryLimit: the largest sizes seen so far are predicted to need "
        f"{format_bytes(nbytes)} even on the leanest plans."
    )


def coverage(
    eager_flops: int, compiled_flops: int, graphs: Sequence[Graph]
) -> str | None:
    """A warning, if the limit can plan little of a step."""
    if not graphs:
        return (
            "MemoryLimit: nothing in this step was compiled for training, so it has no "
            "activations to recompute. Use torch.compile with the inductor or aot_eager "
            "backend, and call the model inside the `with` block."
        )
    if eager_flops <= compiled_flops:
        return None
    return (
        f"MemoryLimit: {eager_flops / (eager_flops + compiled_flops):.0%} of forward's "
        "FLOPs ran in eager mode, where it cannot recompute activations. "
        "TORCH_LOGS=graph_breaks,recompiles shows what Dynamo left out."
    )
