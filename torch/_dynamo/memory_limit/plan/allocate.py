"""
Divides a step's memory among its graphs: one plan for each stage, at the lowest cost.

At any one point of the step that is a multiple-choice knapsack. A stage's options are the
plans of its frontier, weigh what all of its calls hold there, and cost what all of its
calls recompute. The point that is furthest over is solved first, and later ones may only
lower what it holds. Each stage is then offered the headroom that is left. What a stage's
allowance lets a plan keep on the host lowers that plan's weight, and adds to its cost.

Nothing here sees a graph or a device, or changes an argument.
"""

from __future__ import annotations

import bisect
import functools
import operator
from typing import NamedTuple, TYPE_CHECKING

from torch._functorch._activation_checkpointing._knapsack.multiple_choice import (
    solve_multiple_choice,
)
from torch._functorch._activation_checkpointing.plan import PhaseBytes
from .offload import Offload, Sender
from .predict import Predictor
from .step_plan import Later, StagePlan


if TYPE_CHECKING:
    from collections.abc import Mapping

    from torch._functorch._activation_checkpointing.plan import PlanSpec
    from ..trace.points import Constraint, StageId, Trace
    from .graphs import Padding
    from .limits import Limits

    Plans = Mapping[StageId, PlanSpec]


# A frontier is sampled at this many amounts of saved bytes.
_SAMPLES = 6


class Demand(NamedTuple):
    """One stage's part in a step."""

    calls: int
    # The product of the dynamic sizes that it is planned for.
    volume: int
    padding: Padding
    frontier: tuple[PlanSpec, ...]
    sender: Sender = Sender()
    allowance: Offload = Offload()


class Allocation:
    """``demands`` has every stage that ``trace`` has, in the order that they first run."""

    def __init__(
        self, trace: Trace, demands: Mapping[StageId, Demand], limits: Limits
    ) -> None:
        self._demands, self._device = demands, limits.device
        self.capacity_bytes = limits.capacity_bytes(trace)
        volumes = {stage.graph: demand.volume for stage, demand in demands.items()}
        self._constraints = trace.constraints(volumes)
        self._predictor = Predictor(self._constraints, self._padded)

    def stage_plans(
        self, plans: Plans, later: Mapping[StageId, Later] | None = None
    ) -> dict[StageId, StagePlan]:
        """Each sends as much as its allowance lets it."""
        return {
            stage: StagePlan(plan, (later or {}).get(stage), self.offload(stage, plan))
            for stage, plan in plans.items()
        }

    def peak_bytes(
        self, plans: Plans, later: Mapping[StageId, Later] | None = None
    ) -> int:
        return self._predictor.peak_bytes(self.stage_plans(plans, later))

    def earliest(
        self,
        stage: StageId,
        plan: PlanSpec,
        plans: Plans,
        later: Mapping[StageId, Later],
    ) -> Later:
        """``plan`` for as many of the stage's last calls as the other plans leave room for."""

        def fits(after_calls: int) -> bool:
            with_it = {**later, stage: Later(plan, after_calls)}
            return self.peak_bytes(plans, with_it) <= self.capacity_bytes

        calls = range(self.most_pending(stage))
        return Later(plan, bisect.bisect_left(calls, True, key=fits))

    def gain(self, plans: Plans, later: Mapping[StageId, Later]) -> float:
        """The seconds by which ``later`` shortens a step."""
        seconds = 0.0
        for stage, (plan, after_calls) in later.items():
            pending = self.most_pending(stage)
            calls = self._demands[stage].calls * max(pending - after_calls, 0)
            seconds += calls / max(pending, 1) * (plans[stage].cost - plan.cost)
        return seconds

    def most_pending(self, stage: StageId) -> int:
        return max(c.point.calls(stage) for c in self._constraints)

    def cost(self, plans: Plans) -> float:
        return sum(self._cost(stage, plan) for stage, plan in plans.items())

    def offload(self, stage: StageId, plan: PlanSpec) -> Offload:
        demand = self._demands[stage]
        return demand.sender.offload(plan.saved_sizes, demand.allowance, self._device)

    def fits(self, plans: Plans, start: Plans) -> bool:
        pairs = zip(self._totals(plans), self._capacities(start))
        return all(total <= capacity for total, capacity in pairs)

    def least_offloads(self, plans: Plans) -> dict[StageId, Offload]:
        """Those of as few calls as ``plans`` need. The newest are the first to stay."""
        chosen, capacities = self.stage_plans(plans), self._capacities(plans)

        def sending(stage: StageId, calls: int) -> dict[StageId, StagePlan]:
            own = chosen[stage]
            return chosen | {stage: own._replace(offload=own.offload.of(calls))}

        def fits(stage: StageId, calls: int) -> bool:
            totals = self._predictor.totals(sending(stage, calls))
            return all(map(operator.le, totals, capacities))

        for stage in reversed(list(self._demands)):
            if most := chosen[stage].offload.calls:
                key = functools.partial(fits, stage)
                chosen = sending(stage, bisect.bisect_left(range(most), True, key=key))
        return {s: own.offload for s, own in chosen.items() if own.offload.total_bytes}

    def solve(self, start: Plans) -> dict[StageId, PlanSpec]:
        """
        The cheapest plans found. Those of ``start`` are taken to be as low as need be:
        where they exceed the capacity, others may too, but by no more.
        """
        capacities, plans = self._capacities(start), {}
        options = {}
        for stage, demand in self._demands.items():
            options[stage] = [start[stage], *demand.frontier]
            plans[stage] = min(options[stage], key=lambda p: self._cost(stage, p))
        for _ in range(sum(map(len, options.values()))):
            overs = [t - c for t, c in zip(self._totals(plans), capacities)]
            if (over_bytes := max(overs)) <= 0:
                break
            index = overs.index(over_bytes)
            self._fit(index, capacities[index], options, plans)
        else:
            plans = dict(start)
        for stage in sorted(plans, key=lambda s: -self._cost(s, plans[s])):
            for other in sorted(self._demands[stage].frontier, key=lambda p: p.cost):
                if self._cost(stage, other) >= self._cost(stage, plans[stage]):
                    continue
                totals = self._totals({**plans, stage: other})
                if all(total <= most for total, most in zip(totals, capacities)):
                    plans[stage] = other
        return plans

    def limits_to_sample(
        self, stage: StageId, lean: Plans
    ) -> list[tuple[PhaseBytes, PhaseBytes]]:
        """
        Where to look along a frontier, while all other stages are at their leanest: pairs
        of limits, with all the headroom to run in and with as little as the lean plan.
        """
        left, own = self._left_for(stage, lean, lean), lean[stage].phase_bytes
        padded = self._padded(stage, lean[stage])
        frontier = self._demands[stage].frontier
        most = max(self._padded(stage, plan).saved_bytes for plan in frontier)
        low, high = padded.saved_bytes, min(self._most_saved(stage, left, padded), most)
        pairs = []
        for step in range(_SAMPLES if high > low else 1):
            loose = self._limits(
                stage, left, low + (high - low) * step // (_SAMPLES - 1)
            )
            more = loose.saved_bytes - own.saved_bytes
            pairs.append((loose, PhaseBytes(*map(min, loose, (n + more for n in own)))))
        return pairs

    def limits_in_headroom(
        self, stage: StageId, plans: Plans, start: Plans
    ) -> list[PhaseBytes]:
        """All that the other stages leave, for a plan like its own or like the fastest."""
        fastest = min(self._demands[stage].frontier, key=lambda plan: plan.cost)
        found = {}
        for like in (plans[stage], fastest):
            left = self._left_for(stage, {**plans, stage: like}, start)
            if (
                nbytes := self._most_saved(stage, left, self._padded(stage, like))
            ) >= 0:
                found[self._limits(stage, left, nbytes)] = None
        # The leanest plan also recomputes to lower its peak, so it may gain by that alone.
        if (own := plans[stage]).is_lowest:
            left = self._left_for(stage, plans, start)
            found[self._limits(stage, left, self._padded(stage, own).saved_bytes)] = (
                None
            )
        return list(found)

    def _padded(self, stage: StageId, plan: PlanSpec) -> PhaseBytes:
        return self._demands[stage].padding.added_to(plan.phase_bytes)

    def _cost(self, stage: StageId, plan: PlanSpec) -> float:
        return (
            self._demands[stage].calls * plan.cost + self.offload(stage, plan).seconds
        )

    def _totals(self, plans: Plans) -> list[int]:
        return self._predictor.totals(self.stage_plans(plans))

    def _capacities(self, start: Plans) -> list[int]:
        return [max(self.capacity_bytes, total) for total in self._totals(start)]

    def _fit(
        self,
        at: int,
        capacity: int,
        options: dict[StageId, list[PlanSpec]],
        plans: dict[StageId, PlanSpec],
    ) -> None:
        """Solve the knapsack at one point, and drop the options that weigh more there."""
        constraint = self._constraints[at]
        point, stages = constraint.point, constraint.point.stages
        # Inputs are part of the base. Here they are weighed, so that no weight is negative.
        input_bytes = {
            s: point.calls(s) * sum(self._demands[s].sender.input_sizes) for s in stages
        }

        def weight(stage: StageId, plan: PlanSpec) -> int:
            own = StagePlan(plan, None, self.offload(stage, plan))
            return input_bytes[stage] + self._predictor.shares(stage, own)[at]

        groups = [
            [(weight(s, p), self._cost(s, p)) for p in options[s]] for s in stages
        ]
        base_bytes = constraint.base_bytes - sum(input_bytes.values())
        chosen = solve_multiple_choice(groups, capacity - base_bytes)
        for stage, index in zip(stages, chosen or ()):
            first, *others = options[stage]
            plans[stage] = options[stage][index]
            most = weight(stage, plans[stage])
            options[stage] = [first, *(p for p in others if weight(stage, p) <= most)]

    def _left_for(self, stage: StageId, plans: Plans, start: Plans) -> list[Constraint]:
        """The stage's points, each with the bytes that the other stages leave there."""
        own = self._padded(stage, plans[stage])
        rows = zip(self._constraints, self._capacities(start), self._totals(plans))
        return [
            c._replace(base_bytes=capacity - total + c.point.share(stage, own))
            for c, capacity, total in rows
            if stage in c.point.stages
        ]

    def _limits(
        self, stage: StageId, left: list[Constraint], saved_bytes: int
    ) -> PhaseBytes:
        """The most that the stage can have if it saves so much."""

        def peak_bytes(in_backward: bool) -> int:
            return min(
                (
                    nbytes - point.calls(stage) * saved_bytes
                    for point, nbytes in left
                    if point.running == stage and point.in_backward == in_backward
                ),
                default=self.capacity_bytes,
            )

        limits = PhaseBytes(peak_bytes(False), saved_bytes, peak_bytes(True))
        return self._demands[stage].padding.taken_from(limits)

    def _most_saved(
        self, stage: StageId, left: list[Constraint], like: PhaseBytes
    ) -> int:
        """What it can save if it peaks as far above that as a plan ``like`` this does."""
        rises = PhaseBytes(*(max(n - like.saved_bytes, 0) for n in like))
        return min(
            (
                (nbytes - point.share(stage, rises))
                // (calls + (point.running == stage))
                for point, nbytes in left
                if (calls := point.calls(stage))
            ),
            default=self.capacity_bytes,
        )
