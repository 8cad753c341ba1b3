"""
Lets ranks plan for the peak together, under ``_sync_decision_cross_ranks``.

The partitioner's own agreement takes the plan that saves the fewest bytes, which says
little of a peak, and a rank that raised before it would leave the others waiting. Here
each rank first plans alone, and then

1. all raise, if one did;
2. all take the fastest of their plans that keeps to every rank's goal, if there is one;
3. or else each keeps its own. Tiles follow a rank's sizes, so they cannot be shared.
   What the ranks need of each other is checked: the same collectives, in order.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any, TYPE_CHECKING

import torch.distributed as dist
from torch._dispatch.python import no_python_dispatcher
from torch._functorch._activation_checkpointing.compat import compile_time_group
from torch._functorch._activation_checkpointing.graph.recompute_rules import (
    is_collective,
)
from torch._functorch._activation_checkpointing.graph.values import backward_needs
from torch._functorch._activation_checkpointing.peak.liveness import predict_peak
from torch._functorch._activation_checkpointing.peak.strategy import (
    LimitOutOfReach,
    plan_for_peak,
)
from torch._functorch._activation_checkpointing.plan import Target
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes


if TYPE_CHECKING:
    from collections.abc import Iterator

    from torch import fx
    from torch._functorch._activation_checkpointing.plan import Plan, Problem


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """For real collectives in the middle of a compile."""
    # The Python dispatcher holds the GIL while it waits for gloo's queue, and a worker
    # holds that queue while it waits for the GIL to free the last collective's tensors.
    with no_python_dispatcher(), _disable_current_modes(), unset_fake_temporarily():
        yield


def _untiled(problem: Problem, plan: Plan) -> Plan | None:
    """A plan for the same goal on the graph as it was traced, if one is found."""
    if plan.draft is None:
        return plan
    with contextlib.suppress(LimitOutOfReach):
        target = Target("peak_aware", 1, plan.goal_bytes)
        return plan_for_peak(problem, target, may_rewrite=False)
    return None


class Ranks:
    """Those that compile one graph. Like the partitioner, it needs a collective for that."""

    def __init__(self, graph: fx.Graph) -> None:
        self._count = 1
        if dist.is_available() and dist.is_initialized():
            if any(map(is_collective, graph.nodes)):
                self._count = dist.get_world_size()

    @property
    def are_several(self) -> bool:
        return self._count > 1

    def _gather(self, value: Any) -> list[Any]:
        values = [value] * self._count
        if self.are_several:
            with outside_tracing():
                dist.all_gather_object(values, value, compile_time_group())
        return values

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._gather(str(error))
            raise
        for rank, message in enumerate(self._gather(None)):
            if message is not None:
                raise RuntimeError(f"On rank {rank}: {message}")

    def shared_plan(self, problem: Problem, own: Plan) -> Plan | None:
        """The plan that all ranks take, or None if each keeps its ``own``."""
        nodes = list(problem.joint_graph.nodes)
        place = {node: index for index, node in enumerate(nodes)}
        ops = [
            (getattr(n.target, "__name__", n.op), [place[x] for x in n.all_input_nodes])
            for n in nodes
        ]
        offer = _untiled(problem, own)
        saved = offer and ([place[node] for node in offer.saved], offer.keeps_order)
        graphs, offers = zip(*self._gather((ops, saved)))
        if any(other != ops for other in graphs):
            return None

        plans = [
            self._adopted(problem, own, [nodes[i] for i in offer[0]], offer[1])
            for offer in filter(None, offers)
        ]
        prices = self._gather([self._price(problem, plan) for plan in plans])
        worst = [max(column) for column in zip(*prices)]
        if min(worst, default=float("inf")) < float("inf"):
            return plans[worst.index(min(worst))]

        collectives = [str(op.target) for op in own.backward_order if is_collective(op)]
        if any(other != collectives for other in self._gather(collectives)):
            raise RuntimeError(
                "No one plan keeps every rank within its peak, and the ranks' own plans "
                "run different collectives in backward. Raise the limit or the budget, "
                "or leave collectives out of what checkpoint() recomputes."
            )
        return None

    @staticmethod
    def _adopted(
        problem: Problem, own: Plan, saved: list[fx.Node], keeps_order: bool
    ) -> Plan:
        return replace(
            own,
            saved=tuple(saved),
            backward_order=problem.order_on_demand(saved),
            draft=None,
            keeps_order=keeps_order,
        )

    @staticmethod
    def _price(problem: Problem, plan: Plan) -> float:
        peak = predict_peak(problem.buffers_under(plan), plan.saved)
        if plan.goal_bytes is not None and peak.nbytes > plan.goal_bytes:
            return float("inf")
        computed = backward_needs(problem.node_info, plan.saved).computed
        return sum(
            map(problem.price, filter(problem.node_info.is_required_fw, computed))
        )
