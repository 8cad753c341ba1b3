"""Keeps what is known of a graph for the next process, beside its code in PyTorch's caches."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, TYPE_CHECKING

import torch
from torch._functorch import config
from torch._functorch._activation_checkpointing import cache
from ..plan.step_plan import StepPlan
from ..trace import allocator


if TYPE_CHECKING:
    from collections.abc import Mapping

    from ..plan.frontiers import Frontier, Key
    from ..plan.graphs import Graph
    from ..plan.limits import Limits


class Stored(NamedTuple):
    graph: Graph
    # The graph's part of each.
    plan: StepPlan
    frontiers: Mapping[Key, Frontier]


def _cache_key(key: str, asked: Limits) -> str | None:
    from torch._inductor.codecache import torch_key

    if not config.enable_autograd_cache or torch.compiler.config.force_disable_caches:
        return None
    machine = torch.get_num_threads(), allocator.settings()
    return cache.key_of("memory_limit", key, asked, machine, torch_key())


def store(
    graph: Graph, plan: StepPlan, frontiers: Mapping[Key, Frontier], asked: Limits
) -> None:
    if not graph.stages or graph.eager or not (key := _cache_key(graph.key, asked)):
        return
    own = {stage.graph_key for stage in graph.stages.values()}
    frontiers = {k: x for k, x in frontiers.items() if k.graph_key in own}
    # Its placement is of this process's parameters.
    plans = {k: x for k, x in plan.graphs.items() if k == graph.key}
    plan = StepPlan(plans, plan.fragmentation_bytes)
    # Until another run has made such calls, they are not known to matter there.
    graph = replace(graph, largest=(0,) * len(graph.symbols), most_calls=0)
    for stage in graph.stages.values():
        graph = graph.with_stage(stage, most_waiting=0)
    cache.store(key, Stored(graph, plan, frontiers))


def load(graph_key: str, asked: Limits) -> Stored | None:
    key = _cache_key(graph_key, asked)
    return cache.load(key) if key else None
