"""
Makes a function's random numbers depend on the generators' state alone.

A gradient cache, a reentrant ``checkpoint`` and a reversible layer run a function without
gradients, and again with them from the same state. Those are two graphs, which may be cut
and planned in different ways. Either would change the numbers:

* Inductor draws the seeds of all of a graph's random ops in one call. Parts that each made
  their own call would get other seeds. So the first part draws them for all.
* Nothing but the generator connects two draws, so the scheduler orders them by what the
  graph saves. So each is made to depend on the one before.
"""

from __future__ import annotations

import contextlib
import itertools
from contextvars import ContextVar
from typing import TYPE_CHECKING

import torch
from torch import _prims
from torch._functorch import config
from torch._functorch._activation_checkpointing.analysis.values import (
    is_body,
    nested_nodes,
)
from torch._functorch._activation_checkpointing.safety.custom_ops import may_draw
from torch._functorch._activation_checkpointing.safety.recompute_rules import (
    draws_random_numbers,
)
from torch._inductor import inductor_prims
from torch._inductor.generated_memory import observer_cache_key


if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence

    from torch import fx
    from torch._inductor.scheduler import BaseSchedulerNode


_counts: ContextVar[dict[torch.device, int] | None] = ContextVar(
    "seed_counts", default=None
)
_running: ContextVar[tuple[SharedSeeds, int]] = ContextVar("shared_seeds")


class SharedSeeds:
    """Those of one call of a graph. ``counts`` has what each part takes, by its number."""

    def __init__(self, counts: Mapping[int, Mapping[torch.device, int]]) -> None:
        self._counts = counts
        self._drawn: dict[torch.device, torch.Tensor] = {}

    @contextlib.contextmanager
    def for_part(self, number: int) -> Iterator[None]:
        token = _running.set((self, number))
        try:
            yield
        finally:
            _running.reset(token)

    def take(self, number: int, device: torch.device) -> torch.Tensor:
        counts = {n: own.get(device, 0) for n, own in self._counts.items()}
        start = sum(count for n, count in counts.items() if n < number)
        if not start:
            limits = torch.iinfo(torch.int64)
            self._drawn[device] = torch.randint(
                limits.min, limits.max, [sum(counts.values())], device=device
            )
        return self._drawn[device][start : start + counts[number]].clone()


def _take_seeds(count: int, device: torch.device) -> torch.Tensor:
    seeds, number = _running.get()
    return seeds.take(number, device)


_shared_seeds = _prims._make_prim(
    schema="inductor_shared_seeds(int count, Device device) -> Tensor",
    return_type=_prims.RETURN_TYPE.NEW,
    meta=lambda count, device: torch.empty(count, dtype=torch.int64, device=device),
    impl_aten=_take_seeds,
    doc="The running part's share of the seeds of a graph that was cut",
    tags=(torch.Tag.nondeterministic_seeded,),
)


@contextlib.contextmanager
def compiling_part(counts: dict[torch.device, int]) -> Iterator[None]:
    """The code must run under ``SharedSeeds.for_part``. ``counts`` gets what it takes."""
    token = _counts.set(counts)
    try:
        yield
    finally:
        _counts.reset(token)


def share_seeds(graph: fx.Graph) -> None:
    """A body of a higher-order op draws for itself, in a whole graph too."""
    if (counts := _counts.get()) is None or is_body(graph):
        return
    from torch._inductor.lowering import lowerings, make_fallback

    if _shared_seeds not in lowerings:
        make_fallback(_shared_seeds, warn=False)
    for node in graph.find_nodes(op="call_function", target=inductor_prims.seeds):
        seeds = node.meta["val"]
        counts[seeds.device] = len(seeds)
        node.target, node.args = _shared_seeds, (len(seeds), seeds.device)


def _may_be_planned() -> bool:
    return (
        observer_cache_key() is not None
        or config.activation_memory_budget != 1
        or config.activation_memory_peak_limit is not None
    )


def _draws(node: fx.Node | None) -> bool:
    ops = nested_nodes(node) if node else ()
    return any(draws_random_numbers(op) or may_draw(op) for op in ops)


def orders_draws(gm: fx.GraphModule | None) -> bool:
    """Whether the code for ``gm`` may differ from stock's, for a cache's key."""
    nodes = gm.graph.nodes if _may_be_planned() and gm is not None else ()
    return sum(map(_draws, nodes)) > 1


def order_draws(nodes: Sequence[BaseSchedulerNode]) -> None:
    from torch._inductor.dependencies import WeakDep

    calls = (node for node in nodes if node.is_extern()) if _may_be_planned() else ()
    draws = (call for call in calls if _draws(getattr(call.node, "fx_node", None)))
    for earlier, later in itertools.pairwise(draws):
        name = next(iter(earlier.get_buffer_names()))
        later.add_fake_dep(WeakDep(name, later.get_name(), is_fake=True))
