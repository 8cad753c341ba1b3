"""
Chooses where state lives, together with the plans of the graphs.

What a placement frees, the graphs may save, and what it leaves of the host, they may send.
Each placement is ranked on the plans that are known, and only the best is searched for more.
"""

from __future__ import annotations

import operator
from typing import Any, TYPE_CHECKING

from .placement import Placement, Prices
from .planner import Planner
from .predict import Work


if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from ..trace.points import Trace
    from .frontiers import Frontiers
    from .graphs import Graph
    from .limits import Limits
    from .placement import Inventory
    from .planner import Outcome
    from .step_plan import StepPlan


# The shares of a step's time that it must gain to move anything, and to move other things.
_WORTH_MOVING, _WORTH_A_CHANGE = 0.05, 0.02
# Gradients that stay are cut from the blocks of those that leave. A share of the limit.
_FRAGMENTATION = 0.1
_RANK = operator.itemgetter(0)


def arrange(
    graphs: Sequence[Graph],
    last: StepPlan,
    frontiers: Frontiers,
    trace: Trace,
    limits: Limits,
    inventory: Inventory,
    is_met: bool,
) -> Outcome:
    seconds: Any = {x.id: x.seconds for graph in graphs for x in graph.stages.values()}
    prices = Prices(inventory, seconds, limits.device)
    row, step_seconds = prices.row(limits.host_bytes), Work.of(graphs, last).seconds
    gradient_bytes = sum(weight.gradient_bytes for weight in inventory.weights)

    def planner(placement: Placement) -> Planner:
        own = trace.placed(placement.away)
        if placement.gradients:
            own = limits.leaving(own, int(_FRAGMENTATION * limits.nbytes))
        return Planner(graphs, last, frontiers, own, limits, placement)

    def plan(placement: Placement) -> Outcome:
        return planner(placement).plan(is_met)

    def over_in_update(placement: Placement) -> int:
        nbytes = trace.placed(placement.away).outside_graphs_bytes(gradient_bytes)
        return max(nbytes - limits.capacity_bytes(trace), 0)

    def least_rank(placement: Placement) -> tuple[int, float]:
        """If the graphs fit beside it, and cost nothing."""
        share = _WORTH_MOVING * bool(placement.host_bytes)
        share += _WORTH_A_CHANGE * (placement.content != last.placement.content)
        return over_in_update(placement), placement.seconds + share * step_seconds

    def fastest(placements: Iterable[Placement]) -> Placement:
        ranks: list[tuple[tuple[int, float], Placement]] = []
        for least, placement in sorted(
            ((least_rank(x), x) for x in placements), key=_RANK
        ):
            if any(rank <= least for rank, _ in ranks):
                break
            over_bytes, cost = planner(placement).best_known()
            ranks.append(((max(over_bytes, least[0]), cost + least[1]), placement))
        return min(ranks, key=_RANK)[1]

    # The first search samples the frontiers, up to the room that it has.
    first = kept = prices.of(*last.placement.content)
    if len(row) == 1:
        return plan(row[0])
    if over_in_update(first) or not planner(first).may_fit():
        first = max(row, key=lambda x: sum(x.away[:2]))
    outcome = plan(first)
    costs = (
        x.plan.cost for own in outcome.plan.graphs.values() for x in own.stages.values()
    )
    if not (first.host_bytes or any(costs)):
        return outcome
    best = fastest([kept, *row])
    return outcome if best.content == first.content else plan(best)
