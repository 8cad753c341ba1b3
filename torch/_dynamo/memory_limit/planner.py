"""
Chooses a version of each graph for a traced step. It asks the frontiers for as few plans
as that takes, and keeps the code that there is unless other code is clearly faster.
"""

from __future__ import annotations

import bisect
import uuid
from typing import NamedTuple, TYPE_CHECKING

from torch._functorch._activation_checkpointing.plan import PhaseBytes
from .allocate import (
    Allocation,
    Demand,
    expected_fragmentation_bytes,
    Later,
    LEAST_FRAGMENTATION,
    MARGIN,
    with_fragmentation,
    working_bytes,
)
from .frontiers import Key
from .graphs import Faster, Version, volume
from .offload_plan import allowances_to_try, divide_host, Holdings, Offload, Sender


if TYPE_CHECKING:
    from collections.abc import Iterable

    from torch._functorch._activation_checkpointing.device import DeviceSpec
    from torch._functorch._activation_checkpointing.plan import PlanSpec
    from .allocate import Plans
    from .frontiers import Frontiers
    from .graphs import Graph
    from .trace import StageId, Trace


# The share of a step's time that a compile must gain.
_WORTH_A_COMPILE = 0.01
# A plan that saves more can send more, which leaves headroom again.
_ROUNDS_WITH_HOST = 2
# A share of working memory. It is over half, since sums and results do not shrink.
_LEFT_BY_TWICE_THE_TILES = 0.6


class Outcome(NamedTuple):
    versions: dict[str, Version]
    faster: dict[str, Faster]
    offloads: dict[StageId, Offload]
    # With what these plans leave to the allocator.
    trace: Trace
    peak_bytes: int


class Planner:
    """``graphs`` are those of ``trace``. It changes nothing but ``frontiers``."""

    def __init__(
        self,
        graphs: Iterable[Graph],
        frontiers: Frontiers,
        trace: Trace,
        device: DeviceSpec,
        limit_bytes: int,
        host_bytes: int = 0,
    ) -> None:
        self._frontiers, self._trace = frontiers, trace
        self._device, self._limit_bytes = device, limit_bytes
        self._host_bytes = host_bytes
        self._graphs = {graph.key: graph for graph in graphs}
        self._keys = {
            stage.id: Key.of(graph, stage, graph.bound)
            for graph in self._graphs.values()
            for stage in graph.stages.values()
        }
        # Those that need no compile, where they are made for the sizes to plan for.
        self._current = {
            graph.stages[number].id: plan
            for graph in self._graphs.values()
            if graph.current.sizes == graph.bound
            for number, plan in graph.current.plans.items()
        }
        self._later = {
            graph.stages[0].id: Later(faster.version.plans[0], faster.after_calls)
            for graph in self._graphs.values()
            if (faster := graph.faster) and graph.current.sizes == graph.bound
        }
        # An eager layer has no code to keep, and a step may have changed its figures.
        for stage in self._keys:
            if (graph := self._graphs[stage.graph]).eager:
                keep, rerun = self._frontier(stage)
                self._current[stage] = keep if graph.current.is_default else rerun
                if stage in self._later:
                    self._later[stage] = self._later[stage]._replace(plan=keep)
        self._senders = {}
        for stage_id, calls in trace.older_calls().items():
            graph = self._graphs[stage_id.graph]
            stage = graph.stages[stage_id.number]
            if stage.own_inputs and not stage.is_hooked:
                sizes = stage.own_inputs.sizes_at(volume(graph.bound))
                self._senders[stage_id] = Sender(calls, sizes, stage.seconds)
        self._allowances = {
            graph.stages[number].id: offload
            for graph in self._graphs.values()
            for number, offload in graph.offloads.items()
        }
        step_seconds = sum(graph.seconds for graph in self._graphs.values())
        self._least_gain = _WORTH_A_COMPILE * step_seconds

    def current_peak_bytes(self, with_later: bool = True) -> int | None:
        if len(self._current) < len(self._keys):
            return None
        later = self._later if with_later else None
        return self._allocation().peak_bytes(self._current, later)

    def current_fits(self, with_later: bool = False) -> bool:
        """They may use up the margin. Plans that have not run leave more to the allocator."""
        if (peak_bytes := self.current_peak_bytes(with_later)) is None:
            return False
        have_run = all(graph.planned for graph in self._graphs.values())
        trace = self._trace if have_run else self._trace_under(self._current)
        margin_bytes = MARGIN * self._limit_bytes
        return peak_bytes <= self._allocation(trace).capacity_bytes + margin_bytes

    def plan(self, is_met: bool) -> Outcome:
        """``is_met`` says whether the step that ran last kept to the limit."""
        if not self._host_bytes:
            return self._outcome(self._choose(is_met))
        trace, found = self._trace, []

        def note(plans: Plans, handicap: float = 0) -> tuple[int, float]:
            allocation = self._allocation(self._trace_for(plans))
            self._allowances = allocation.least_offloads(plans)
            allocation = self._allocation(self._trace_for(plans))
            over_bytes = max(
                allocation.peak_bytes(plans) - allocation.capacity_bytes, 0
            )
            rank = over_bytes, allocation.cost(plans) + handicap
            found.append((rank, plans, self._trace, self._allowances))
            return rank

        if (
            all(graph.planned for graph in self._graphs.values())
            and self.current_fits()
        ):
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
                holdings, self._device, self._host_bytes
            ):
                self._trace, self._allowances = trace, allowances
                rank = note(self._choose(is_met))
                if not rank[0] and (rank >= last or rank[1] <= self._least_gain):
                    break
                last = rank
        _, plans, self._trace, self._allowances = min(found, key=lambda x: x[0])
        return self._outcome(plans)

    def least_host_bytes(self) -> int | None:
        """With which the current plans would keep to the limit, if any would do."""
        if len(plans := self._current) < len(self._keys):
            return None
        holdings = self._holdings(plans, plans)
        wanted = {stage: own.lean_bytes for stage, own in holdings.items()}

        def peak_bytes(host_bytes: int) -> int:
            self._allowances = divide_host(holdings, wanted, host_bytes)
            return self._allocation().peak_bytes(plans)

        plenty = 2 * sum(own.sender.calls * own.lean_bytes for own in holdings.values())
        if (lowest_bytes := peak_bytes(plenty)) > self._limit_bytes:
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
        nbytes = expected_fragmentation_bytes(plans.values())
        return with_fragmentation(self._trace, nbytes, self._device, self._limit_bytes)

    def _trace_for(self, plans: Plans) -> Trace:
        """The allocator needs no more than it has had for plans that have run."""
        have_run = all(
            graph.planned
            and graph.planned.sizes == graph.bound
            and graph.planned.plans == {n: plans[s.id] for n, s in graph.stages.items()}
            for graph in self._graphs.values()
        )
        return self._trace if have_run else self._trace_under(plans)

    def _allocation(self, trace: Trace | None = None) -> Allocation:
        demands = {}
        for stage in {**self._senders, **self._keys}:
            graph, key = self._graphs[stage.graph], self._keys[stage]
            is_known = graph.eager or key in self._frontiers.known
            frontier = self._frontier(stage) if is_known else ()
            padding = graph.stages[stage.number].padding
            demands[stage] = Demand(
                graph.most_calls,
                volume(graph.bound),
                padding,
                frontier,
                self._senders.get(stage, Sender()),
                self._allowances.get(stage, Offload()),
            )
        return Allocation(
            trace or self._trace, demands, self._device, self._limit_bytes
        )

    def _frontier(self, stage: StageId) -> tuple[PlanSpec, ...]:
        """The default plan comes first."""
        if (graph := self._graphs[stage.graph]).eager:
            return graph.eager_frontier(graph.bound).plans()
        if graph.is_fixed:
            return (self._current[stage],)
        return self._frontiers.get(self._keys[stage]).plans()

    def _ask(self, stage: StageId, limits: PhaseBytes) -> PlanSpec | None:
        if (graph := self._graphs[stage.graph]).eager or graph.is_fixed:
            plans = self._frontier(stage)
            return next((x for x in plans if x.phase_bytes.within(limits)), None)
        return self._frontiers.within(self._keys[stage], limits)

    def _lean(self) -> Plans:
        lean = {}
        for stage, key in self._keys.items():
            graph = self._graphs[stage.graph]
            lean[stage] = (
                self._frontier(stage)[-1]
                if graph.eager or graph.is_fixed
                else self._frontiers.lean(key, graph)
            )
        return lean

    def _search(self, is_met: bool) -> dict[StageId, PlanSpec]:
        lean = dict(self._lean())
        allocation = self._allocation()
        # Leanest plans that hold, though predicted not to, vouch for no others as high.
        if is_met and allocation.peak_bytes(lean) > self._limit_bytes:
            return lean
        for stage in lean if len(lean) > 1 else ():
            for loose, tight in allocation.limits_to_sample(stage, lean):
                if (plan := self._ask(stage, loose)) and not plan.phase_bytes.within(
                    tight
                ):
                    self._ask(stage, tight)
        plans = self._in_headroom(self._allocation().solve(lean), lean)
        return self._in_smaller_blocks(plans) if self._device.caches_blocks else plans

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
        if nbytes <= max(own.saved_bytes, LEAST_FRAGMENTATION * self._limit_bytes):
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
        """``plans``, but for the graphs that would gain too little by theirs."""
        allocation = self._allocation(self._trace_under(plans))
        most_bytes = allocation.capacity_bytes
        most_cost = allocation.cost(plans) + self._least_gain
        for key in self._graphs:
            kept = plans | {s: p for s, p in self._current.items() if s.graph == key}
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
                and len(graph.stages) == 1
                and not (graph.is_fixed or graph.has_checkpoints)
                and not allocation.offload(stage, plans[stage]).total_bytes
            ):

                def worth(later: Later) -> float:
                    has_code = self._token(graph, {0: later.plan}) or graph.eager
                    gain = allocation.gain(stage, plans, later)
                    return gain - (0 if has_code else self._least_gain)

                options = (
                    allocation.earliest(stage, plan, plans, chosen)
                    for plan in self._faster_than(stage, plans[stage])
                )
                if (best := max(options, key=worth, default=None)) and worth(best) > 0:
                    chosen[stage] = best

        def gain(later: dict[StageId, Later]) -> float:
            return sum(allocation.gain(s, plans, own) for s, own in later.items())

        is_same = plans == self._current and self.current_fits(with_later=True)
        is_good = gain(chosen) - gain(self._later) <= self._least_gain
        has_run = all(graph.planned for graph in self._graphs.values())
        return self._later if is_same and has_run and is_good else chosen

    def _faster_than(self, stage: StageId, plan: PlanSpec) -> list[PlanSpec]:
        """The default plan also saves what is cheap to recompute, so one between is tried."""
        default = self._frontier(stage)[0].phase_bytes
        less_bytes = max(default.saved_bytes - plan.phase_bytes.saved_bytes, 0) // 2
        self._ask(stage, default._replace(saved_bytes=default.saved_bytes - less_bytes))
        return [other for other in self._frontier(stage) if other.cost < plan.cost]

    def _token(self, graph: Graph, plans: dict[int, PlanSpec]) -> str | None:
        """That of the version which has the code of these plans."""
        same = (
            version.token
            for version in graph.versions
            if all(version.plans[n].gives_code_of(plan) for n, plan in plans.items())
        )
        return next(same, None)

    def _version(self, graph: Graph, plans: dict[int, PlanSpec]) -> Version:
        token = self._token(graph, plans) or uuid.uuid4().hex
        return Version(token, graph.bound, plans)

    def _outcome(self, plans: Plans) -> Outcome:
        versions = {
            key: self._version(graph, {n: plans[s.id] for n, s in graph.stages.items()})
            for key, graph in self._graphs.items()
        }
        allocation = self._allocation(trace := self._trace_for(plans))
        later = self._for_later_calls(plans, trace)
        faster = {
            s.graph: Faster(self._version(self._graphs[s.graph], {0: plan}), calls)
            for s, (plan, calls) in later.items()
        }
        offloads = {s: allocation.offload(s, plans[s]) for s in self._allowances}
        peak_bytes = allocation.peak_bytes(plans, later)
        return Outcome(versions, faster, offloads, trace, peak_bytes)
