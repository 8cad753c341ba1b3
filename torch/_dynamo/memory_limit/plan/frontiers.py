"""Keeps the plans that have been found, and searches only for those that have not."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple, TYPE_CHECKING

from torch._functorch import config
from torch._functorch._activation_checkpointing.compat import assuming_sizes
from torch._functorch._activation_checkpointing.memory.workspace import WorkspaceProbe
from torch._functorch._activation_checkpointing.plan import PhaseBytes
from torch._functorch._activation_checkpointing.search.frontier import FrontierSearch


if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch._functorch._activation_checkpointing.plan import PlanSpec
    from torch._functorch._activation_checkpointing.problem import Problem
    from ..trace.points import Sizes
    from .graphs import Graph, Stage


# The share of the limit that is not worth a tile, in a static graph and in one whose
# sizes can grow.
_NEGLIGIBLE = 0.01, 0.0025
# An answer also serves limits that are so many times higher, by whether asking again
# would take a compile.
_NEAR = {False: 1.02, True: 1.1}


class NeedsCompile(Exception):
    """A graph came from a cache, so there is none to search."""


@dataclass
class Frontier:
    """The plans of one joint graph that have been found, at given sizes."""

    default: PlanSpec
    lean: PlanSpec | None = None
    # The limits that were asked for, each with the fastest plan within them.
    answers: list[tuple[PhaseBytes, PlanSpec | None]] = field(default_factory=list)
    # Those of a sweep. They show how cost falls as more is saved, and answer no limits.
    samples: list[PlanSpec] | None = None

    def plans(self) -> tuple[PlanSpec, ...]:
        found = self.default, self.lean, *(plan for _, plan in self.answers)
        return (*filter(None, found), *(self.samples or ()))


class Key(NamedTuple):
    graph_key: str
    sizes: tuple[tuple[object, int], ...]
    outputs_dropped: bool

    @classmethod
    def of(cls, graph: Graph, stage: Stage, sizes: Sizes) -> Key:
        return cls(
            stage.graph_key, tuple(graph.at(sizes).items()), not stage.feeds_a_stage
        )


class Frontiers:
    def __init__(self) -> None:
        self.known: dict[Key, Frontier] = {}
        self.probe = WorkspaceProbe(0)
        self._problems: dict[str, Problem] = {}
        self._searches: dict[Key, FrontierSearch] = {}

    def add(
        self, problem: Problem, graph: Graph, sizes: Sizes, limit_bytes: int
    ) -> Problem:
        """
        Keep a copy of a joint graph that is being compiled. Until ``release``, searches
        run on the Problem that is returned, so that applying a plan shares their work.
        """
        negligible_bytes = int(_NEGLIGIBLE[bool(sizes)] * limit_bytes)
        problem = replace(
            problem.probing(self.probe),
            outputs_dropped=True,
            negligible_bytes=max(problem.negligible_bytes, negligible_bytes),
        )
        if problem.graph_key not in self._problems:
            self._problems[problem.graph_key] = problem.copy()
        key = Key(problem.graph_key, tuple(graph.at(sizes).items()), True)
        self._searches[key] = FrontierSearch(problem, config.activation_memory_tiling)
        return problem

    def release(self) -> None:
        """A search holds many versions of its graph."""
        self._searches.clear()

    def can_search(self, stage: Stage) -> bool:
        return stage.graph_key in self._problems

    def get(self, key: Key) -> Frontier:
        if key not in self.known:
            with assuming_sizes(dict(key.sizes)):
                self.known[key] = Frontier(self._search(key).default)
        return self.known[key]

    def lean(self, key: Key, graph: Graph, stage: Stage) -> PlanSpec:
        if (plan := self.get(key).lean) is None:
            # Stages run in a row, so what each saves adds up.
            calls = graph.layers * (max(stage.repeats, 2) if graph.cuts else 1)
            with assuming_sizes(dict(key.sizes)):
                plan = replace(self._search(key).leanest(calls), is_lowest=True)
            self.get(key).lean = plan
        return plan

    def within(self, key: Key, limits: PhaseBytes) -> PlanSpec | None:
        frontier = self.get(key)
        if frontier.default.phase_bytes.within(limits):
            return frontier.default
        near = _NEAR[key.graph_key not in self._problems]
        for asked, plan in frontier.answers:
            if limits.within(PhaseBytes(*(int(near * max(n, 0)) for n in asked))):
                if plan is None or plan.phase_bytes.within(limits):
                    return plan
        with assuming_sizes(dict(key.sizes)):
            plan = self._search(key).within(limits)
        frontier.answers.append((limits, plan))
        return plan

    def sweep(self, key: Key, goals: Sequence[PhaseBytes]) -> None:
        if (frontier := self.get(key)).samples is None:
            with assuming_sizes(dict(key.sizes)):
                frontier.samples = self._search(key).sweep(goals)

    def _search(self, key: Key) -> FrontierSearch:
        if key not in self._searches:
            if key.graph_key not in self._problems:
                raise NeedsCompile
            problem = self._problems[key.graph_key].afresh()
            problem = replace(problem, outputs_dropped=key.outputs_dropped)
            self._searches[key] = FrontierSearch(
                problem, config.activation_memory_tiling
            )
        return self._searches[key]
