"""
How the ranks of a job decide together.

Under ``_sync_decision_cross_ranks``, the partitioner's own agreement takes the plan that
saves the fewest bytes, which says little of a peak, and a rank that raised before it
would leave the others waiting. Here each rank first plans alone, and then

1. all raise, if one did;
2. all take the fastest of their plans that keeps to every rank's goal, if there is one;
3. or else each keeps its own. Tiles follow a rank's sizes, so they cannot be shared.
   What the ranks need of each other is checked: the same collectives, in order.
"""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace
from typing import Any, TYPE_CHECKING

import torch.distributed as dist
from torch._dispatch.python import no_python_dispatcher
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes
from .analysis.values import backward_needs
from .apply import plan_on
from .compat import compile_time_group
from .memory.liveness import predict_peak
from .safety.recompute_rules import is_collective
from .search.peak import LimitOutOfReach, plan_for_peak
from .settings import Target


if TYPE_CHECKING:
    from collections.abc import Iterator

    from torch import fx
    from .plan import PlanSpec
    from .problem import Problem


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """For real collectives in the middle of a compile."""
    # The Python dispatcher holds the GIL while it waits for gloo's queue, and a worker
    # holds that queue while it waits for the GIL to free the last collective's tensors.
    with no_python_dispatcher(), _disable_current_modes(), unset_fake_temporarily():
        yield


def _world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


class Ranks:
    """Each method is a collective."""

    def __init__(self, count: int = 1, group: Any = None) -> None:
        self.count, self._group = count, group

    @classmethod
    def compiling(cls, graph: fx.Graph) -> Ranks:
        """Like the partitioner, it takes a collective to show that all compile a graph."""
        if _world_size() > 1 and any(map(is_collective, graph.nodes)):
            return cls(_world_size(), compile_time_group())
        return cls()

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.count
        if self.count > 1:
            with outside_tracing():
                dist.all_gather_object(values, value, self._group)
        return values

    def first_message(self, own: str | None) -> str | None:
        """``own``, or else that of the lowest rank that has one."""
        others = (
            f"On rank {i}: {text}" for i, text in enumerate(self.gather(own)) if text
        )
        return own or next(others, None)

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.gather(str(error) or repr(error))
            raise
        if message := self.first_message(None):
            raise RuntimeError(message)


def _untiled(problem: Problem, spec: PlanSpec) -> PlanSpec | None:
    """A plan for the same goal on the graph as it was traced, if one is found."""
    if spec.tiling or spec.outputs_dropped:
        try:
            target = Target("peak_aware", 1, spec.goal_bytes)
            spec = plan_for_peak(problem, target, may_rewrite=False)
        except LimitOutOfReach:
            return None
    # The default plan is another on each rank.
    return (
        spec if spec.saved is not None else problem.spec_saving(problem.default_saved)
    )


def _cost(problem: Problem, spec: PlanSpec) -> float:
    plan = plan_on(problem, spec)
    peak = predict_peak(problem.buffers_under(plan), plan.saved)
    if spec.goal_bytes is not None and peak.nbytes > spec.goal_bytes:
        return math.inf
    computed = backward_needs(problem.node_info, plan.saved).computed
    return sum(map(problem.cost, filter(problem.node_info.is_required_fw, computed)))


def shared_plan(ranks: Ranks, problem: Problem, own: PlanSpec) -> PlanSpec | None:
    """The plan that all ranks take, or None if each keeps its ``own``."""
    place = {node: index for index, node in enumerate(problem.joint_graph.nodes)}
    # Their sizes may differ, and with them their graphs' keys.
    ops = [
        (getattr(n.target, "__name__", n.op), [place[x] for x in n.all_input_nodes])
        for n in place
    ]
    graphs, offers = zip(*ranks.gather((ops, _untiled(problem, own))))
    if any(other != ops for other in graphs):
        return None

    base = replace(own, tiling=None, outputs_dropped=False)
    specs = [
        replace(base, saved=offer.saved, keeps_order=offer.keeps_order)
        for offer in filter(None, offers)
    ]
    costs = ranks.gather([_cost(problem, spec) for spec in specs])
    worst = [max(column) for column in zip(*costs)]
    if min(worst, default=math.inf) < math.inf:
        return specs[worst.index(min(worst))]

    order = plan_on(problem, own).backward_order
    collectives = [str(op.target) for op in order if is_collective(op)]
    if any(other != collectives for other in ranks.gather(collectives)):
        raise RuntimeError(
            "No one plan keeps every rank within its peak, and the ranks' own plans "
            "run different collectives in backward. Raise the limit or the budget, "
            "or leave collectives out of what checkpoint() recomputes."
        )
    return None
