"""Has a layer that runs eagerly take part in the allocation, as a graph with two plans."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple, TYPE_CHECKING

from torch._functorch._activation_checkpointing.plan import PhaseBytes, PlanSpec
from ..trace.points import StageId, volume
from .graphs import Graph, Stage
from .step_plan import GraphPlan


if TYPE_CHECKING:
    import torch
    from torch._functorch._activation_checkpointing.device import DeviceSpec
    from ..trace.points import Sizes
    from .graphs import Eager


# Eager ops write and read about so many times the bytes that they save.
_TRAFFIC = 4


class Measured(NamedTuple):
    """One call."""

    volume: int
    saved_bytes: int
    flops: int
    dtype: torch.dtype

    def exceeds(self, other: Measured | Eager) -> bool:
        return (self.volume, self.saved_bytes) > (other.volume, other.saved_bytes)


def eager_plans(graph: Graph, sizes: Sizes) -> tuple[PlanSpec, PlanSpec]:
    """
    To keep what it saves, if it can, and to run again. Beyond the measured sizes, what it
    saves may grow as attention's scores do.
    """
    eager: Any = graph.eager
    stage, scale = graph.stages[0], volume(sizes) / max(eager.volume, 1)
    nbytes = int(eager.saved_bytes * max(scale, 1) ** 2)
    keep = PlanSpec(
        phase_bytes=PhaseBytes(nbytes, nbytes, nbytes),
        saved_by_module=(("", nbytes),) if nbytes else (),
    )
    rerun = PlanSpec(
        saved=(),
        is_lowest=True,
        cost=stage.seconds[0],
        recomputed_flops=stage.forward_flops,
    )
    return rerun if eager.must_rerun else keep, rerun


def eager_graph(key: str, name: str, eager: Eager, sizes: Sizes) -> Graph:
    symbols, stage = tuple(range(len(sizes))), Stage(StageId(key, 0), key, 0, (0, 0))
    graph = Graph(key, name, symbols, sizes, GraphPlan(sizes, {}), eager=eager)
    graph = graph.with_stage(stage)
    first, lean = (GraphPlan.of(sizes, {0: x}) for x in eager_plans(graph, sizes))
    return replace(graph, first=first, lean=lean)


def with_measured(graph: Graph, call: Measured, device: DeviceSpec) -> Graph:
    known: Any = graph.eager
    if not call.exceeds(known):
        return graph
    seconds = call.flops / device.flops_in(call.dtype)
    seconds += _TRAFFIC * call.saved_bytes / device.memory_bandwidth
    eager = known._replace(volume=call.volume, saved_bytes=call.saved_bytes)
    return replace(graph, eager=eager).with_stage(
        graph.stages[0], forward_flops=call.flops, seconds=(seconds, 2 * seconds)
    )
