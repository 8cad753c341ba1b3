"""
Chooses the ``StepPlan`` for a traced step. It asks the frontiers for as few plans as that
takes, and keeps the code that there is unless other code is clearly faster.
"""

from __future__ import annotations

import bisect
import itertools
from typing import NamedTuple, TYPE_CHECKING

from torch._functorch._activation_checkpointing.plan import PhaseBytes
from ..trace.points import volume
from .allocate import Allocation, Demand
from .eager import eager_plans
from .frontiers import Key
from .limits import working_bytes
from .offload import allowances_to_try, Holdings, leanest_allowances, Offload, Sender
from .predict import Work
from .step_plan import GraphPlan, StepPlan


if TYPE_CHECKING:
    from collections.abc import Iterable

    from torch._functorch._activation_checkpointing.plan import PlanSpec
    from ..trace.points import StageId, Trace
    from .allocate import Plans
    from .frontiers import Frontiers
    from .graphs import Graph
    from .limits import Limits
    from .placement import Placement
    from .step_plan import Later


# The share of a step's time that a compile must gain.
_WORTH_A_COMPILE = 0.01
# A plan that saves more can send more, which leaves headroom again.
_ROUNDS_WITH_HOST = 2
# A share of working memory. It is over half, since sums and results do not shrink.
_LEFT_BY_TWICE_THE_TILES = 0.6


class Outcome(NamedTuple):
    plan: StepPlan
    # With what these plans leave to the allocator.
    trace: Trace
    peak_bytes: int


class Planner:
    """``last`` is the plan that has run. It changes nothing but ``frontiers``."""

    def __init__(
        self,
        graphs: Iterable[Graph],
        last: StepPlan,
        frontiers: Frontiers,
        trace: Trace,
        limits: Limits,
        placement: Placement,
    ) -> None:
        self._last, self._frontiers, self._placement = last, frontiers, placement
        self._trace, self._limits = trace, limits.beside(placement.host_bytes)
        traced = {stage.graph for point in trace.points for stage in point.stages}
        self._graphs = {graph.key: graph for graph in graphs if graph.key in traced}
        self._bounds = {key: graph.bound(last) for key, graph in self._graphs.items()}
        self._have_run = self._graphs.keys() <= last.graphs.keys()
        self._least_gain = (
            _WORTH_A_COMPILE * Work.of(self._graphs.values(), last).seconds
        )
        self._stages = {
            x.id: x for g in self._graphs.values() for x in g.stages.values()
        }
        self._keys = {
            s: Key.of(self._graphs[s.graph], stage, self._bounds[s.graph])
            for s, stage in self._stages.items()
        }
        # The two plans of each layer that runs eagerly. It has no frontier to search.
        self._given = {
            graph.stages[0].id: eager_plans(graph, self._bounds[key])
            for key, graph in self._graphs.items()
            if graph.eager
        }
        # Those that need no compile, where they are made for the sizes to plan for.
        self._current: dict[StageId, PlanSpec] = {}
        self._later: dict[StageId, Later] = {}
        self._allowances: dict[StageId, Offload] = {}
        for stage_id in self._stages:
            self._take_current(stage_id)
        self._senders = {}
        for stage_id, calls in trace.older_calls().items():
            stage = self._stages[stage_id]
            if stage.own_inputs and not stage.is_hooked:
                sizes = stage.own_inputs.sizes_at(volume(self._bounds[stage_id.graph]))
                pairs = zip(stage.seconds, placement.busy.get(stage_id, (0, 0)))
                forward, backward = (max(own - busy, 0) for own, busy in pairs)
                self._senders[stage_id] = Sender(calls, sizes, (forward, backward))

    def _take_current(self, stage: StageId) -> None:
        sizes, stages = self._graphs[stage.graph].under(self._last)
        plan, later, offload = stages[stage.number]
        if offload.total_bytes:
            self._allowances[stage] = offload
        if given := self._given.get(stage):  # A step may have changed their figures.
            plan = given[not plan.is_default]
            later = later and later._replace(plan=given[0])
        if given or sizes == self._bounds[stage.graph]:
            self._current[stage] = plan
        if later and sizes == self._bounds[stage.graph]:
            self._later[stage] = later

    def current_peak_bytes(self, with_later: bool = True) -> int | None:
        if len(self._current) < len(self._keys):
            return None
        later = self._later if with_later else None
        return self._allocation().peak_bytes(self._current, later)

    def current_fits(self, with_later: bool = False) -> bool:
        """They may use up the margin. Plans that have not run leave more to the allocator."""
        if (peak_bytes := self.current_peak_bytes(with_later)) is None:
            return False
        trace = self._trace if self._have_run else self._trace_under(self._current)
        capacity_bytes = self._limits.capacity_bytes(trace)
        return peak_bytes <= capacity_bytes + self._limits.margin_bytes

    def plan(self, is_met: bool) -> Outcome:
        """``is_met`` says whether the step that ran last kept to the limit."""
        if not self._limits.host_bytes:
            return self._outcome(self._choose(is_met))
        trace, found = self._trace, []

        def note(plans: Plans, handicap: float = 0) -> tuple[int, float]:
            own = self._trace_for(plans)
            self._allowances = self._allocation(own).least_offloads(plans)
            allocation = self._allocation(own)
            over_bytes = allocation.peak_bytes(plans) - allocation.capacity_bytes
            rank = max(over_bytes, 0), allocation.cost(plans) + handicap
            found.append((rank, plans, self._trace, self._allowances))
            return rank

        if self._have_run and self.current_fits():
            cost = self._allocation().cost(self._current) - self._least_gain
            found.append(((0, cost), self._current, trace, self._allowances))
        fastest = {stage: self._frontier(stage)[0] for stage in self._keys}
        self._allowances = {}
        last = note(fastest, self._least_gain)
        if not last[0]:
            note(self._choose(is_met))
        else:
            holdings = self._holdings(self._lean(), fastest)
            for allowances in allowances_to_try(
                holdings, self._limits.device, self._limits.host_bytes
            ):
                self._trace, self._allowances = trace, allowances
                rank = note(self._choose(is_met))
                if not rank[0] and (rank > last or rank[1] <= self._least_gain):
                    break
                last = rank
            if all(over_bytes for (over_bytes, _), *_ in found):
                self._trace = trace
                self._allowances = leanest_allowances(holdings, self._limits.host_bytes)
                note(self._choose(is_met))
        _, plans, self._trace, self._allowances = min(found, key=lambda x: x[0])
        return self._outcome(plans)

    def may_fit(self) -> bool:
        """False if what is alive under any plans is too much already."""
        volumes = {key: volume(sizes) for key, sizes in self._bounds.items()}
        bases = (c.base_bytes for c in self._trace.constraints(volumes))
        most_bytes = self._limits.capacity_bytes(self._trace) + self._limits.host_bytes
        return self._trace.lasting_bytes < self._limits.nbytes and all(
            nbytes < most_bytes for nbytes in bases
        )

    def best_known(self) -> tuple[int, float]:
        """The bytes over the capacity, and the seconds, of the best plans found so far."""
        lean, limits = self._lean(), self._limits
        fastest = {stage: self._frontier(stage)[0] for stage in self._keys}
        holdings = self._holdings(lean, fastest)
        tried = allowances_to_try(holdings, limits.device, limits.host_bytes)

        def rank(allowances: dict[StageId, Offload]) -> tuple[int, float]:
            self._allowances = allowances
            plans = self._allocation().solve(lean)
            plans = (allocation := self._allocation(self._trace_for(plans))).solve(lean)
            over_bytes = allocation.peak_bytes(plans) - allocation.capacity_bytes
            return max(over_bytes, 0), allocation.cost(plans)

        best = min(map(rank, ({}, *itertools.islice(tried, 2))))
        if best[0]:
            best = min(best, rank(leanest_allowances(holdings, limits.host_bytes)))
        return best

    def least_host_bytes(self) -> int | None:
        """With which the current plans would keep to the limit, if any would do."""
        if len(plans := self._current) < len(self._keys):
            return None
        holdings = self._holdings(plans, plans)

        def peak_bytes(host_bytes: int) -> int:
            self._allowances = leanest_allowances(holdings, host_bytes)
            return self._allocation().peak_bytes(plans)

        plenty = 2 * sum(own.sender.calls * own.lean_bytes for own in holdings.values())
        if (lowest_bytes := peak_bytes(plenty)) > self._limits.nbytes:
            return None
        goal_bytes = max(lowest_bytes, self._allocation().capacity_bytes)
        return bisect.bisect_left(
            range(plenty), True, key=lambda nbytes: peak_bytes(nbytes) <= goal_bytes
        )

    def _holdings(self, lean: Plans, fastest: Plans) -> dict[StageId, Holdings]:
        return {
            stage: Holdings(
                sender,
                *(
                    sum(sender.input_sizes + x[stage].saved_sizes)
                    for x in (lean, fastest)
                ),
            )
            for stage, sender in self._senders.items()
        }

    def _choose(self, is_met: bool) -> Plans:
        fits, current = self.current_fits(), self._current
        if fits and not self._gains(dict.fromkeys(current, None)):
            return current
        plans = {stage: self._frontier(stage)[0] for stage in self._keys}
        allocation = self._allocation(self._trace_under(plans))
        if allocation.peak_bytes(plans) > allocation.capacity_bytes:
            if fits and not self._gains(self._in_headroom(current, current)):
                return current
            plans = self._search(is_met)
            if (trace := self._trace_under(plans)) != self._trace:
                self._trace = trace
                plans = self._search(is_met)
        if fits and not self._gains(plans):
            return current
        return self._keeping_code(plans)

    def _gains(self, plans: dict[StageId, PlanSpec] | dict[StageId, None]) -> bool:
        """Whether they are worth a compile. None stands for a plan that costs nothing."""
        allocation = self._allocation()
        cost = allocation.cost({stage: plan for stage, plan in plans.items() if plan})
        return allocation.cost(self._current) - cost > self._least_gain

    def _trace_under(self, plans: Plans) -> Trace:
        return self._limits.leaving_for(self._trace, plans.values())

    def _trace_for(self, plans: Plans) -> Trace:
        """The allocator needs no more than it has had for plans that have run."""
        have_run = self._have_run and plans == self._current
        return self._trace if have_run else self._trace_under(plans)

    def _allocation(self, trace: Trace | None = None) -> Allocation:
        demands = {}
        for stage_id in {**self._senders, **self._keys}:
            graph, stage = self._graphs[stage_id.graph], self._stages[stage_id]
            key = self._keys[stage_id]
            is_known = stage_id in self._given or key in self._frontiers.known
            demands[stage_id] = Demand(
                graph.calls_of(stage),
                volume(self._bounds[graph.key]),
                stage.padding,
                self._frontier(stage_id) if is_known else (),
                self._senders.get(stage_id, Sender()),
                self._allowances.get(stage_id, Offload()),
            )
        return Allocation(trace or self._trace, demands, self._limits)

    def _frontier(self, stage: StageId) -> tuple[PlanSpec, ...]:
        """The default plan comes first."""
        return self._given.get(stage) or self._frontiers.get(self._keys[stage]).plans()

    def _ask(self, stage: StageId, limits: PhaseBytes) -> PlanSpec | None:
        if given := self._given.get(stage):
            return next((x for x in given if x.phase_bytes.within(limits)), None)
        return self._frontiers.within(self._keys[stage], limits)

    def _lean(self) -> Plans:
        return {
            s: self._given[s][-1]
            if s in self._given
            else self._frontiers.lean(key, self._graphs[s.graph], self._stages[s])
            for s, key in self._keys.items()
        }

    def _search(self, is_met: bool) -> dict[StageId, PlanSpec]:
        lean = dict(self._lean())
        allocation = self._allocation()
        # Leanest plans that hold, though predicted not to, vouch for no others as high.
        if is_met and allocation.peak_bytes(lean) > self._limits.nbytes:
            return lean
        for stage in lean if len(lean) > 1 else ():
            self._sample(stage, allocation.limits_to_sample(stage, lean))
        plans = self._in_headroom(self._allocation().solve(lean), lean)
        caches_blocks = self._limits.device.caches_blocks
        return self._in_smaller_blocks(plans) if caches_blocks else plans

    def _sample(
        self, stage: StageId, pairs: list[tuple[PhaseBytes, PhaseBytes]]
    ) -> None:
        if self._stages[stage].most_waiting > 1 and stage not in self._given:
            goals = [goal for loose, tight in pairs for goal in (tight, loose)]
            return self._frontiers.sweep(self._keys[stage], goals)
        # What a single call costs depends on its tiles, as a head's does.
        for loose, tight in pairs:
            plan = self._ask(stage, loose)
            if plan and not plan.phase_bytes.within(tight):
                self._ask(stage, tight)

    def _in_smaller_blocks(self, plans: Plans) -> dict[StageId, PlanSpec]:
        """
        Halve working memory where that costs little, as in a head's tiles. It may fit
        where it runs, but the allocator needs room for blocks of that size throughout.
        """
        best, allocation = dict(plans), self._allocation()
        most_cost = allocation.cost(plans) + self._least_gain
        left = set(plans)
        while left:
            stage = max(sorted(left), key=lambda s: working_bytes(best[s]))
            if (
                (other := self._halved(stage, best[stage]))
                and allocation.cost(smaller := best | {stage: other}) <= most_cost
                and allocation.fits(smaller, plans)
            ):
                best = smaller
            else:
                left.remove(stage)
        return best

    def _halved(self, stage: StageId, plan: PlanSpec) -> PlanSpec | None:
        """A plan with about half the working memory, if that is large enough to matter."""
        own, nbytes = plan.phase_bytes, working_bytes(plan)
        if nbytes <= max(own.saved_bytes, self._limits.least_unused_bytes):
            return None
        most_bytes = own.saved_bytes + int(_LEFT_BY_TWICE_THE_TILES * nbytes)
        return self._ask(stage, PhaseBytes(*(min(n, most_bytes) for n in own)))

    def _in_headroom(self, plans: Plans, start: Plans) -> dict[StageId, PlanSpec]:
        """Offer each stage what the others leave, the costliest first."""
        best, allocation = dict(plans), self._allocation()
        order = sorted(best, key=lambda s: -allocation.cost({s: plans[s]}))
        for stage in order * (_ROUNDS_WITH_HOST if self._allowances else 1):
            for limits in allocation.limits_in_headroom(stage, best, start):
                if not (best[stage].cost and (other := self._ask(stage, limits))):
                    continue
                # The limits took it to send as much as another plan.
                if allocation.cost({stage: other}) < allocation.cost(
                    {stage: best[stage]}
                ) and (
                    not self._allowances
                    or allocation.fits(best | {stage: other}, start)
                ):
                    best[stage] = other
        return best

    def _keeping_code(self, plans: dict[StageId, PlanSpec]) -> dict[StageId, PlanSpec]:
        """``plans``, but for the stages that would gain too little by theirs."""
        allocation = self._allocation(self._trace_under(plans))
        most_bytes = allocation.capacity_bytes
        most_cost = allocation.cost(plans) + self._least_gain
        graphs = ({s for s in self._current if s.graph == key} for key in self._graphs)
        # One stage of a graph may fit only beside the others' old plans.
        for stages in (*graphs, *({stage} for stage in self._current)):
            kept = plans | {stage: self._current[stage] for stage in stages}
            if (
                allocation.peak_bytes(kept) <= most_bytes
                and allocation.cost(kept) <= most_cost
            ):
                plans = kept
        return plans

    def _for_later_calls(self, plans: Plans, trace: Trace) -> dict[StageId, Later]:
        """Give the room that is left to the last calls of the costliest stages."""
        allocation, chosen = self._allocation(trace), {}
        for stage in sorted(plans, key=lambda s: -allocation.cost({s: plans[s]})):
            graph = self._graphs[stage.graph]
            if (
                plans[stage].cost
                and allocation.most_pending(stage) > 1
                and not graph.has_checkpoints
                # Two plans' tensors that come and go fragment more than the second gains.
                and not allocation.offload(stage, plans[stage]).total_bytes
                and allocation.peak_bytes(plans, chosen) < allocation.capacity_bytes
            ):

                def worth(later: Later) -> float:
                    key = stage.number, later.plan.code_key
                    has_code = key in graph.codes or stage in self._given
                    gain = allocation.gain(plans, {stage: later})
                    return gain - (0 if has_code else self._least_gain)

                options = (
                    allocation.earliest(stage, plan, plans, chosen)
                    for plan in self._faster_than(stage, plans[stage])
                )
                if (best := max(options, key=worth, default=None)) and worth(best) > 0:
                    chosen[stage] = best

        if plans != self._current or not self._have_run:
            return chosen
        gain = allocation.gain(plans, chosen) - allocation.gain(plans, self._later)
        stays = gain <= self._least_gain and self.current_fits(with_later=True)
        return self._later if stays else chosen

    def _faster_than(self, stage: StageId, plan: PlanSpec) -> list[PlanSpec]:
        """The default plan also saves what is cheap to recompute, so one between is tried."""
        default = self._frontier(stage)[0].phase_bytes
        less_bytes = max(default.saved_bytes - plan.phase_bytes.saved_bytes, 0) // 2
        self._ask(stage, default._replace(saved_bytes=default.saved_bytes - less_bytes))
        return [other for other in self._frontier(stage) if other.cost < plan.cost]

    def _outcome(self, plans: Plans) -> Outcome:
        allocation = self._allocation(trace := self._trace_for(plans))
        later = self._for_later_calls(plans, trace)
        chosen = allocation.stage_plans(plans, later)
        graphs = {
            key: GraphPlan(
                self._bounds[key], {n: chosen[x.id] for n, x in graph.stages.items()}
            )
            for key, graph in self._graphs.items()
        }
        plan = StepPlan(graphs, trace.fragmentation_bytes, self._placement)
        return Outcome(plan, trace, allocation.peak_bytes(plans, later))
