"""The whole decision for a step, as plain data. Running it decides nothing."""

from __future__ import annotations

from typing import NamedTuple, TYPE_CHECKING

from .offload import Offload
from .placement import Placement


if TYPE_CHECKING:
    from collections.abc import Mapping

    from torch._functorch._activation_checkpointing.plan import PlanSpec
    from ..trace.points import Sizes


class Later(NamedTuple):
    """A faster plan for a stage's last calls, in the room that the others leave."""

    plan: PlanSpec
    # It is for the calls that find so many of the stage's waiting for backward.
    after_calls: int


class StagePlan(NamedTuple):
    plan: PlanSpec
    later: Later | None = None
    offload: Offload = Offload()

    @property
    def plans(self) -> tuple[PlanSpec, ...]:
        return (self.plan, self.later.plan) if self.later else (self.plan,)

    def after(self, waiting_calls: int) -> PlanSpec:
        is_later = self.later and waiting_calls >= self.later.after_calls
        return self.plans[bool(is_later)]


class GraphPlan(NamedTuple):
    # Those up to which the plans' figures hold.
    sizes: Sizes
    stages: Mapping[int, StagePlan]

    @classmethod
    def of(cls, sizes: Sizes, plans: Mapping[int, PlanSpec]) -> GraphPlan:
        return cls(sizes, {number: StagePlan(plan) for number, plan in plans.items()})

    @property
    def is_lean(self) -> bool:
        return all(x.is_lowest for own in self.stages.values() for x in own.plans)

    @property
    def is_default(self) -> bool:
        return all(own.plan.is_default for own in self.stages.values())

    @property
    def uniform(self) -> GraphPlan:
        """For a call that it was not chosen for: no faster plan, and nothing sent."""
        return self.of(self.sizes, {n: own.plan for n, own in self.stages.items()})

    @property
    def content(self) -> object:
        """Equal for two that run the same code and copies, whatever is predicted of them."""
        return {
            number: (
                [plan.code_key for plan in own.plans],
                own.later and own.later.after_calls,
                own.offload,
            )
            for number, own in self.stages.items()
        }


class StepPlan(NamedTuple):
    graphs: Mapping[str, GraphPlan]
    # What it leaves to the allocator. A restart need not learn that again.
    fragmentation_bytes: int = 0
    placement: Placement = Placement()

    @property
    def sent_bytes(self) -> int:
        """The most that waits on the host at once."""
        stages = (own for plan in self.graphs.values() for own in plan.stages.values())
        return sum(own.offload.total_bytes for own in stages)

    def differs_from(self, earlier: StepPlan) -> bool:
        return self.placement.content != earlier.placement.content or any(
            key not in earlier.graphs or earlier.graphs[key].content != plan.content
            for key, plan in self.graphs.items()
        )

    def then(self, later: StepPlan) -> StepPlan:
        """``later``, and this for the graphs that it does not have."""
        return later._replace(graphs={**self.graphs, **later.graphs})

    def without(self, key: str) -> StepPlan:
        return self._replace(graphs={k: x for k, x in self.graphs.items() if k != key})
