"""What a step teaches of its graphs. Each function returns new ones."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any, TYPE_CHECKING

from ..trace.points import volume, within


if TYPE_CHECKING:
    from collections.abc import Mapping

    from torch._functorch._activation_checkpointing.plan import PhaseBytes
    from ..trace.calls import CallLog
    from ..trace.points import StageId, Trace
    from ..trace.tracker import Tracker
    from .graphs import Graph
    from .step_plan import StepPlan

    Graphs = Mapping[str, Graph]


def _change(graphs: dict[str, Graph], stage: StageId, **changes: Any) -> None:
    graph = graphs[stage.graph]
    graphs[stage.graph] = graph.with_stage(graph.stages[stage.number], **changes)


def with_excess(
    graph: Graph, number: int, predicted: PhaseBytes, found: PhaseBytes
) -> Graph:
    stage = graph.stages[number]
    return graph.with_stage(stage, padding=stage.padding.covering(predicted, found))


def from_calls(
    known: Graphs, log: CallLog, plan: StepPlan
) -> tuple[dict[str, Graph], bool]:
    """Also return whether sizes have outgrown ``plan``."""
    graphs, has_outgrown = dict(known), False
    for call in log.graph_calls:
        graph = graphs[key := call.situation.graph]
        if key in plan.graphs and not within(call.sizes, plan.graphs[key].sizes):
            graphs[key] = graph = replace(graph, larger_calls=graph.larger_calls + 1)
            has_outgrown |= graph.wants_bound(plan)
            has_outgrown |= not within(call.sizes, graph.largest)
        if not within(call.sizes, graph.largest):
            largest = tuple(map(max, graph.largest, call.sizes))
            graphs[key] = replace(graph, largest=largest)
    for key, calls in Counter(x.situation.graph for x in log.graph_calls).items():
        if calls > graphs[key].most_calls:
            graphs[key] = replace(graphs[key], most_calls=calls)
    for stage, calls in log.most_waiting.items():
        if calls > graphs[stage.graph].stages[stage.number].most_waiting:
            _change(graphs, stage, most_waiting=calls)
    return graphs, has_outgrown


def from_inputs(known: Graphs, tracker: Tracker) -> dict[str, Graph]:
    graphs = dict(known)
    for stage_id, inputs in tracker.inputs.own_inputs().items():
        stage = graphs[stage_id.graph].stages[stage_id.number]
        _change(
            graphs,
            stage_id,
            own_inputs=(stage.own_inputs or inputs).then(inputs),
            is_hooked=stage.is_hooked or stage_id in tracker.inputs.hooked,
        )
    return graphs


def from_training(known: Graphs, tracker: Tracker) -> dict[str, Graph]:
    graphs = dict(known)
    for (key, number), predicted, found in tracker.findings:
        graphs[key] = with_excess(graphs[key], number, predicted, found)
    for stage in tracker.feeding:
        _change(graphs, stage, feeds_a_stage=True)
    for key, _ in tracker.replayed:
        graphs[key] = replace(graphs[key], has_checkpoints=True)
    return graphs


def from_trace(
    known: Graphs, trace: Trace, plan: StepPlan, host_bytes: int
) -> dict[str, Graph]:
    """What is alive beside each stage, for the calls that no plan covers."""
    volumes = {key: volume(graph.under(plan).sizes) for key, graph in known.items()}
    transient: dict[StageId, int] = {}
    for point, base_bytes in trace.constraints(volumes):
        if point.running:
            # Such a call sends its inputs to the host.
            input_bytes = sum(
                calls * sum(inputs.sizes_at(volumes[s.graph]))
                for s, calls in point.pending
                if (inputs := known[s.graph].stages[s.number].own_inputs)
            )
            nbytes = base_bytes - trace.lasting_bytes - min(input_bytes, host_bytes)
            transient[point.running] = max(transient.get(point.running, 0), nbytes)
    graphs = dict(known)
    for stage, nbytes in transient.items():
        _change(graphs, stage, transient_bytes=nbytes)
    return graphs


def from_plan(known: Graphs, earlier: StepPlan, plan: StepPlan) -> dict[str, Graph]:
    graphs = dict(known)
    for key, own in plan.graphs.items():
        if (graph := graphs[key]).wants_bound(earlier):
            graph = replace(graph, bounds=graph.bounds + 1, larger_calls=0)
        if graph.lean is None and own.uniform.is_lean:
            graph = replace(graph, lean=own.uniform)
        graphs[key] = graph
    return graphs
