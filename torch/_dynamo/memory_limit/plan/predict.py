"""
The bytes and the seconds of a step under given plans. First guesses, the check before a
call that no plan covers, the allocation and a report all ask here.
"""

from __future__ import annotations

from typing import NamedTuple, TYPE_CHECKING

from ..trace.points import Point


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

    from torch._functorch._activation_checkpointing.plan import PhaseBytes, PlanSpec
    from ..trace.points import Constraint, StageId
    from .graphs import Graph, Stage
    from .step_plan import GraphPlan, StagePlan, StepPlan


class Predictor:
    """``needs`` gives what one call of a stage takes under a plan."""

    def __init__(
        self,
        constraints: Sequence[Constraint],
        needs: Callable[[StageId, PlanSpec], PhaseBytes],
    ) -> None:
        self.constraints, self.needs = constraints, needs
        self._shares: dict[object, list[int]] = {}

    def peak_bytes(self, plans: Mapping[StageId, StagePlan]) -> int:
        return max(self.totals(plans), default=0)

    def totals(self, plans: Mapping[StageId, StagePlan]) -> list[int]:
        """The bytes that are alive at each constraint."""
        bases = (constraint.base_bytes for constraint in self.constraints)
        shares = (self.shares(stage, own) for stage, own in plans.items())
        return list(map(sum, zip(bases, *shares)))

    def shares(self, stage: StageId, own: StagePlan) -> list[int]:
        """What it adds to each constraint's base. Inputs on the host take away from that."""
        first, *others = (self.needs(stage, plan) for plan in own.plans)
        last, early = (others[0], own.later.after_calls) if own.later else (first, 0)
        sent_calls, call_bytes = own.offload.calls, own.offload.call_bytes
        may_be_away = Point.older_calls if own.offload.overlaps else Point.calls

        def share(point: Point) -> int:
            away_bytes = min(may_be_away(point, stage), sent_calls) * call_bytes
            if point.calls(stage) < early:
                return point.share(stage, first) - away_bytes
            # Backward takes calls from the last, so the early ones stay.
            less_bytes = early * (last.saved_bytes - first.saved_bytes)
            return point.share(stage, last) - less_bytes - away_bytes

        key = stage, first, last, early, sent_calls, call_bytes, may_be_away
        if key not in self._shares:
            self._shares[key] = [share(point) for point, _ in self.constraints]
        return self._shares[key]


def calls_by_plan(
    graph: Graph, plan: GraphPlan
) -> Iterator[tuple[Stage, PlanSpec, int]]:
    """Those of a step. A stage's early calls come first."""
    for number, own in plan.stages.items():
        stage = graph.stages[number]
        calls, late = graph.calls_of(stage), 0
        if own.later:
            # Accumulation makes several rows of calls.
            rows = calls // max(stage.most_waiting, 1)
            late = rows * max(stage.most_waiting - own.later.after_calls, 0)
        for spec, count in zip(own.plans, (calls - late, late)):
            yield stage, spec, count


class Work(NamedTuple):
    """That of a step's graphs, and with a host its update: as it is, and what plans add."""

    seconds: float
    added_seconds: float
    forward_flops: int
    recomputed_flops: int
    # The part of what they add in which the device waits for the link.
    waiting_seconds: float

    @classmethod
    def of(cls, graphs: Iterable[Graph], plan: StepPlan) -> Work:
        placement, added = plan.placement, 0.0
        seconds, waiting = placement.update_seconds, placement.seconds
        flops = recomputed = 0
        for graph in graphs:
            waiting += sum(x.offload.seconds for x in graph.under(plan).stages.values())
            for stage, spec, calls in calls_by_plan(graph, graph.under(plan)):
                seconds += calls * sum(stage.seconds)
                added += calls * spec.cost
                flops += calls * stage.forward_flops
                recomputed += calls * spec.recomputed_flops
        return cls(seconds, added + waiting, flops, recomputed, waiting)

    @property
    def total_seconds(self) -> float:
        return self.seconds + self.added_seconds

    @property
    def slowdown(self) -> float:
        return self.added_seconds / self.seconds if self.seconds else 0

    @property
    def waiting_share(self) -> float:
        return self.waiting_seconds / self.total_seconds if self.total_seconds else 0

    @property
    def recomputed_share(self) -> float:
        return self.recomputed_flops / max(self.forward_flops, 1)
