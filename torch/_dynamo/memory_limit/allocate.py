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
import operator
from dataclasses import replace
from typing import NamedTuple, TYPE_CHECKING

from torch._functorch._activation_checkpointing._knapsack.multiple_choice import (
    solve_multiple_choice,
)
from torch._functorch._activation_checkpointing.plan import PhaseBytes
from .offload_plan import Offload, Sender


if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from torch._functorch._activation_checkpointing.device import DeviceSpec
    from torch._functorch._activation_checkpointing.plan import PlanSpec
    from .trace import Constraint, Point, StageId, Trace

    Plans = Mapping[StageId, PlanSpec]


# The share of the limit for what no plan accounts for.
MARGIN = 0.01
# The least that is left for a caching allocator to fragment, and the most on a forecast.
LEAST_FRAGMENTATION, _MOST_FRAGMENTATION = 0.03, 0.25
# Tensors that last are cut from the blocks that a running graph has freed. So plans that
# have not run yet are taken to fragment this share of their working memory.
_WORKING_FRAGMENTATION = 0.5
# A frontier is sampled at this many amounts of saved bytes.
_SAMPLES = 6


class Padding(NamedTuple):
    """What is set aside for a stage's plans beyond their predictions."""

    # For the peaks of forward and backward.
    factor: float = 1
    # The most by which each phase was found above its prediction times that.
    excess: PhaseBytes = PhaseBytes(0, 0, 0)

    def added_to(self, predicted: PhaseBytes) -> PhaseBytes:
        triples = zip(predicted, (self.factor, 1, self.factor), self.excess)
        return PhaseBytes(*(int(n * factor) + excess for n, factor, excess in triples))

    def taken_from(self, limits: PhaseBytes) -> PhaseBytes:
        triples = zip(limits, (self.factor, 1, self.factor), self.excess)
        return PhaseBytes(
            *(int((n - excess) / factor) for n, factor, excess in triples)
        )

    def covering(self, predicted: PhaseBytes, found: PhaseBytes) -> Padding:
        triples = zip(self.excess, found, self.added_to(predicted))
        excess = (old + max(n - padded, 0) for old, n, padded in triples)
        return self._replace(excess=PhaseBytes(*excess))


class Demand(NamedTuple):
    """One stage's part in a step."""

    calls: int
    # The product of the dynamic sizes that it is planned for.
    volume: int
    padding: Padding
    frontier: tuple[PlanSpec, ...]
    sender: Sender = Sender()
    allowance: Offload = Offload()


class Later(NamedTuple):
    """A plan for those of a stage's calls that have so many before them."""

    plan: PlanSpec
    after_calls: int


def with_fragmentation(
    trace: Trace, nbytes: int, device: DeviceSpec, limit_bytes: int
) -> Trace:
    """``trace`` with so much left to the allocator, if that is more."""
    least, most = (
        int(x * limit_bytes) for x in (LEAST_FRAGMENTATION, _MOST_FRAGMENTATION)
    )
    nbytes = max(min(nbytes, most), least, trace.fragmentation_bytes)
    return replace(trace, fragmentation_bytes=nbytes) if device.caches_blocks else trace


def working_bytes(plan: PlanSpec) -> int:
    return plan.phase_bytes.peak_bytes - plan.phase_bytes.saved_bytes


def expected_fragmentation_bytes(plans: Iterable[PlanSpec]) -> int:
    return int(_WORKING_FRAGMENTATION * max(map(working_bytes, plans), default=0))


def capacity_bytes(trace: Trace, device: DeviceSpec, limit_bytes: int) -> int:
    """The most that predictions may add up to."""
    fragmentation = with_fragmentation(
        trace, 0, device, limit_bytes
    ).fragmentation_bytes
    return int((1 - MARGIN) * limit_bytes) - fragmentation - trace.shortfall_bytes


def _away(point: Point, stage: StageId, offload: Offload) -> int:
    return min(point.older_calls(stage), offload.calls) * offload.call_bytes


class Allocation:
    """``demands`` has every stage that ``trace`` has, in the order that they first run."""

    def __init__(
        self,
        trace: Trace,
        demands: Mapping[StageId, Demand],
        device: DeviceSpec,
        limit_bytes: int,
    ) -> None:
        self._demands, self._device = demands, device
        volumes = {stage.graph: demand.volume for stage, demand in demands.items()}
        self._constraints = trace.constraints(volumes)
        self.capacity_bytes = capacity_bytes(trace, device, limit_bytes)
        self._shares: dict[tuple[StageId, PhaseBytes, tuple[int, ...]], list[int]] = {}

    def peak_bytes(
        self, plans: Plans, later: Mapping[StageId, Later] | None = None
    ) -> int:
        totals = self._totals(plans)
        for stage, own in (later or {}).items():
            totals = list(map(operator.add, totals, self._added(stage, plans, own)))
        return max(totals, default=0)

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

    def gain(self, stage: StageId, plans: Plans, later: Later) -> float:
        """The seconds by which it shortens a step."""
        pending = self.most_pending(stage)
        share = max(pending - later.after_calls, 0) / max(pending, 1)
        return (
            share * self._demands[stage].calls * (plans[stage].cost - later.plan.cost)
        )

    def most_pending(self, stage: StageId) -> int:
        return max(c.point.calls(stage) for c in self._constraints)

    def _added(self, stage: StageId, plans: Plans, later: Later) -> list[int]:
        """To each constraint. Backward takes calls from the last, so the first ones stay."""
        old, new = (self._padded(stage, plan) for plan in (plans[stage], later.plan))
        more = PhaseBytes(*map(operator.sub, new, old))
        return [
            point.share(stage, more) - later.after_calls * more.saved_bytes
            if point.calls(stage) >= later.after_calls
            else 0
            for point, _ in self._constraints
        ]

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
        offloads = {stage: self.offload(stage, plan) for stage, plan in plans.items()}
        totals, capacities = self._totals(plans), self._capacities(plans)
        points = [constraint.point for constraint in self._constraints]
        for stage in reversed(list(self._demands)):
            if not (offload := offloads[stage]).total_bytes:
                continue

            def of(calls: int) -> Offload:
                return offload._replace(
                    total_bytes=calls * offload.call_bytes,
                    seconds=calls * offload.seconds / offload.calls,
                )

            def totals_with(calls: int) -> list[int]:
                return [
                    total + _away(p, stage, offload) - _away(p, stage, of(calls))
                    for p, total in zip(points, totals)
                ]

            calls = bisect.bisect_left(
                range(offload.calls),
                True,
                key=lambda n: all(map(operator.le, totals_with(n), capacities)),
            )
            totals, offloads[stage] = totals_with(calls), of(calls)
        return {stage: x for stage, x in offloads.items() if x.total_bytes}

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
        return list(found)

    def _padded(self, stage: StageId, plan: PlanSpec) -> PhaseBytes:
        return self._demands[stage].padding.added_to(plan.phase_bytes)

    def _cost(self, stage: StageId, plan: PlanSpec) -> float:
        return (
            self._demands[stage].calls * plan.cost + self.offload(stage, plan).seconds
        )

    def _shares_of(self, stage: StageId, plan: PlanSpec) -> list[int]:
        """What it adds to each constraint's base. Inputs on the host take away from that."""
        if (key := (stage, plan.phase_bytes, plan.saved_sizes)) not in self._shares:
            padded, offload = self._padded(stage, plan), self.offload(stage, plan)
            self._shares[key] = [
                point.share(stage, padded) - _away(point, stage, offload)
                for point, _ in self._constraints
            ]
        return self._shares[key]

    def _totals(self, plans: Plans) -> list[int]:
        bases = (constraint.base_bytes for constraint in self._constraints)
        shares = (self._shares_of(stage, plan) for stage, plan in plans.items())
        return list(map(sum, zip(bases, *shares)))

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
            return input_bytes[stage] + self._shares_of(stage, plan)[at]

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
