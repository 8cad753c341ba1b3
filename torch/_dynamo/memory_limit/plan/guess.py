"""
Plans for calls that no traced step has had, from what is alive now.

A graph's first plan is a guess at the last, since no step has shown yet what runs beside
it. If the guess is good, its code is generated once. It need only fit while its own call
runs, since the calls before it can drop what they have saved.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple, TYPE_CHECKING

from torch._functorch._activation_checkpointing.plan import PhaseBytes
from ..trace.points import Constraint, Point
from .predict import Predictor
from .step_plan import StagePlan


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping

    import torch
    from torch._functorch._activation_checkpointing.plan import PlanSpec
    from ..trace.points import Sizes, StageId, Trace
    from .graphs import Graph, Stage
    from .limits import Limits
    from .step_plan import GraphPlan


# The share of the headroom that a row of stages is guessed to save.
_SAVED_SHARE = 0.85
# The share of it that one of several graphs may run in. The allocator may need the rest.
_WORKING_SHARE = 0.4
# A call that cannot drop what it saves may take the default plan before a step has been
# measured, while the step has used no more than this share of what it found free.
_SURE_SHARE = 0.25


class Outlook(NamedTuple):
    """What is known in the middle of a step."""

    device: torch.device
    limits: Limits
    trace: Trace
    lasting_bytes: int
    # What is alive, but for what calls would drop to make room. Where nothing counts the
    # bytes, it is the highest that was measured.
    firm_bytes: int
    # What lasts but for optimizers' state, wherever it lives.
    model_bytes: int
    # Whether an optimizer has yet to make its state, and gradients will need room.
    expects_state: bool
    expects_gradients: bool
    # Whether hooks take what a graph saves.
    is_hooked: bool
    only_lean: bool

    @property
    def capacity_bytes(self) -> int:
        return self.limits.capacity_bytes(self.trace)


class Place(NamedTuple):
    """That of a stage in a graph that is being compiled."""

    # The plans of those before it.
    earlier: Mapping[int, PlanSpec]
    # The share of the graph's ops that are in those and in it.
    share: float


def _running(
    stage: StageId, pending: Counter[StageId], base_bytes: int
) -> Iterator[Constraint]:
    for in_backward in (False, True):
        point = Point(tuple(pending.items()), stage, in_backward, stage.graph)
        yield Constraint(point, base_bytes)


def fits(graph: Graph, plan: GraphPlan, sizes: Sizes, now: Outlook) -> bool:
    """Whether a call that no plan covers may take ``plan``."""
    most_bytes = now.capacity_bytes + now.limits.margin_bytes
    kept: Counter[StageId] = Counter()
    constraints: list[Constraint] = []
    for number, (spec, *_) in plan.stages.items():
        stage = graph.stages[number]
        scale = stage.scale(plan.sizes, sizes)
        may_drop = stage.can_rerun(spec, now.is_hooked)
        if not (may_drop or spec.is_lowest):
            if not spec.is_default:
                return False
            free_bytes = now.capacity_bytes - now.lasting_bytes
            most_bytes = now.lasting_bytes + _SURE_SHARE * free_bytes
        if stage.transient_bytes is None:
            callers_bytes = graph.callers_bytes(now.limits.host_bytes)
            base_bytes = now.firm_bytes + graph.gradient_bytes + scale * callers_bytes
        else:
            traced_bytes = now.lasting_bytes + scale * stage.transient_bytes
            base_bytes = max(now.firm_bytes, traced_bytes)
        kept[stage.id] = (stage.repeats - 1) * (not may_drop)
        constraints += _running(stage.id, kept, int(base_bytes))
        kept[stage.id] += not may_drop

    def needs(stage_id: StageId, spec: PlanSpec) -> PhaseBytes:
        stage = graph.stages[stage_id.number]
        return stage.needs(spec, stage.scale(plan.sizes, sizes))

    plans = {graph.stages[n].id: own for n, own in plan.uniform.stages.items()}
    return Predictor(constraints, needs).peak_bytes(plans) <= most_bytes


def untracked_bytes(
    graph: Graph, plan: GraphPlan, sizes: Sizes, now: Outlook
) -> tuple[int, int]:
    """Where nothing counts the bytes: what a call saves, and the most beside that."""
    scale, saved_bytes, peak_bytes = 1.0, 0, 0
    for number, own in plan.stages.items():
        stage = graph.stages[number]
        needs = stage.needs(own.plan, own_scale := stage.scale(plan.sizes, sizes))
        scale, peak_bytes = max(scale, own_scale), max(peak_bytes, needs.peak_bytes)
        saved_bytes += stage.repeats * needs.saved_bytes
    grown_bytes = int(scale * (now.firm_bytes - now.lasting_bytes))
    return saved_bytes, now.lasting_bytes + grown_bytes + peak_bytes


def first_plan(
    graph: Graph,
    stage: Stage,
    place: Place,
    now: Outlook,
    default: PlanSpec,
    within: Callable[[PhaseBytes], PlanSpec | None],
) -> PlanSpec | None:
    """One that fits if forward is run again. None if only the leanest will do."""
    if now.only_lean:
        return None
    headroom = now.capacity_bytes - now.firm_bytes
    headroom -= graph.callers_bytes(now.limits.host_bytes, graph.layers)
    may_drop = stage.rerun and not now.is_hooked
    is_part = graph.is_cut_at_layers or not graph.is_whole_step

    if graph.symbols or is_part or not may_drop:
        # Adam's state is twice the gradients.
        headroom -= graph.gradient_bytes * (3 if now.expects_state else 1)
        # If sizes grow, or nothing can be dropped, all calls must fit at once.
        all_at_once = bool(graph.symbols and not graph.is_foreseen) or not may_drop
        needed_bytes = _row_bytes(graph, stage, place, default, all_at_once)
        if needed_bytes <= (1 if may_drop else _SURE_SHARE) * headroom:
            return default
        if not (may_drop and (graph.is_foreseen or graph.is_cut_at_layers)):
            return None
        # The leanest plan has the smallest tiles, which would make these steps slow.
        return within(PhaseBytes(*[int(_WORKING_SHARE * headroom)] * 3))

    # A second call would hold the first one's gradients.
    headroom -= graph.gradient_bytes * (2 if now.expects_state else 1)
    plan = within(_limits(graph, stage, place, headroom))
    if plan and now.limits.device.caches_blocks:
        trace = now.limits.leaving_for(now.trace, [plan])
        headroom -= now.capacity_bytes - now.limits.capacity_bytes(trace)
        plan = within(_limits(graph, stage, place, headroom))
    return plan


def _row_bytes(
    graph: Graph, stage: Stage, place: Place, plan: PlanSpec, all_at_once: bool
) -> int:
    """The peak of a stage's last call, alone or behind all that come before it."""
    plans = {stage.id: StagePlan(plan)}
    pending: Counter[StageId] = Counter()
    if all_at_once and graph.is_cut_at_layers:
        plans |= {graph.stages[n].id: StagePlan(x) for n, x in place.earlier.items()}
        pending.update(
            {x: graph.layers * graph.stages[x.number].repeats for x in plans}
        )
    elif all_at_once:  # Those that are yet to be traced are taken to be like it.
        pending[stage.id] = graph.layers * (len(graph.cuts) + 1)
    constraints = list(_running(stage.id, pending - Counter([stage.id]), 0))
    predictor = Predictor(constraints, lambda x, own: graph.stages[x.number].needs(own))
    return predictor.peak_bytes(plans)


def _limits(graph: Graph, stage: Stage, place: Place, headroom: int) -> PhaseBytes:
    """A stage may save in proportion to its ops. The last has all that is left."""
    spent = sum(
        graph.stages[number].repeats * plan.phase_bytes.saved_bytes
        for number, plan in place.earlier.items()
    )
    left = headroom - spent
    if place.share == 1 and stage.repeats == 1:
        return stage.padding.taken_from(PhaseBytes(left, left, left))
    saved_bytes = (int(_SAVED_SHARE * place.share * headroom) - spent) // stage.repeats
    left -= (stage.repeats - 1) * saved_bytes
    limits = PhaseBytes(left, saved_bytes, left - graph.gradient_bytes)
    return stage.padding.taken_from(limits)
