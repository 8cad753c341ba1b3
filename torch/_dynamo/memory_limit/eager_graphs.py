"""Has a layer that runs eagerly take part in the allocation, as a graph with two plans."""

from __future__ import annotations

from typing import Any, NamedTuple, TYPE_CHECKING

from .allocate import Padding
from .graphs import Eager, Graph, Stage, Version
from .trace import StageId


if TYPE_CHECKING:
    import torch
    from torch._functorch._activation_checkpointing.device import DeviceSpec
    from .eager import EagerLayer
    from .graphs import Sizes


# Eager ops write and read about so many times the bytes that they save.
_TRAFFIC = 4


class Measured(NamedTuple):
    """One call. Tuples compare so that the greater is the one to plan for."""

    volume: int
    saved_bytes: int
    flops: int
    dtype: torch.dtype


def eager_graph(key: str, layer: EagerLayer, sizes: Sizes) -> Graph:
    name = f"{type(layer.module).__name__}.forward"
    graph = Graph(key, name, tuple(range(len(sizes))), sizes, (), 1, 0, False)
    graph.eager = Eager(layer.reason, layer.moves_weights)
    graph.stages[0] = Stage(StageId(key, 0), key, 0, (0, 0), 0, None, Padding())
    keep, rerun = graph.eager_frontier(sizes).plans()
    graph.versions = [
        Version("keep" if plan.is_default else "rerun", sizes, {0: plan})
        for plan in dict.fromkeys((keep, rerun))
    ]
    return graph


def learn_eager(graph: Graph, call: Measured, device: DeviceSpec) -> None:
    known: Any = graph.eager
    if call[:2] > (known.volume, known.saved_bytes):
        graph.eager = known._replace(volume=call.volume, saved_bytes=call.saved_bytes)
        seconds = call.flops / device.flops_in(call.dtype)
        seconds += _TRAFFIC * call.saved_bytes / device.memory_bandwidth
        stage = graph.stages[0]
        stage.forward_flops, stage.seconds = call.flops, (seconds, 2 * seconds)
