"""
Shares out a step's memory: one plan for each stage, at the lowest total price.

At any one point of the step that is a multiple-choice knapsack. A stage's options come
from its frontier, weigh what all of its calls hold there, and cost what all of its
calls recompute. The point that is furthest over is solved first, and later ones may
only lower what it holds. Each stage is then offered the room that is left.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from torch._functorch._activation_checkpointing.knapsack_multiple_choice import (
    solve_multiple_choice,
)
from torch._functorch._activation_checkpointing.peak.frontier import Heights
from torch.utils._memory_limit.graphs import Decision


if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence

    from torch.utils._memory_limit.graphs import Sizes, Stage
    from torch.utils._memory_limit.points import Point


# A frontier is sampled at this many amounts of saved bytes.
_SAMPLES = 6


class Options:
    """A stage's frontier at the sizes that it is planned for."""

    def __init__(self, stage: Stage, bound: Sizes) -> None:
        self._stage, self._bound = stage, bound
        with stage.graph.planning(bound):
            self._frontier = stage.frontier()
            self.default = self._frontier.default.heights

    @functools.cached_property
    def lean(self) -> Decision:
        with self._stage.graph.planning(self._bound):
            return Decision(None, self._stage.graph.leanest(self._frontier))

    def within(self, room: Heights) -> Decision | None:
        if not self._stage.graph.may_compile:
            return None
        with self._stage.graph.planning(self._bound):
            choice = self._frontier.within(room)
        return Decision(room, choice) if choice else None


class Allocation:
    """Decides for the stages of ``options``, which are all that ``points`` have."""

    def __init__(
        self,
        options: Mapping[Stage, Options],
        points: Sequence[Point],
        limit_bytes: int,
    ) -> None:
        self._options, self._points = options, points
        self.decisions: dict[Stage, Decision] = {}
        self._heights: dict[Stage, Heights] = {}
        for stage in options:
            self._take(stage, options[stage].lean)
        lowest = [point.total(self._heights) for point in points]
        self.lowest_bytes = max(lowest, default=0)
        # What the leanest plans cannot meet, no other plan may make worse.
        self._capacities = [max(limit_bytes, nbytes) for nbytes in lowest]

    def solve(self) -> None:
        if len(self._options) > 1:
            self._solve_knapsacks({s: list(self._sample(s)) for s in self._options})
        for stage in sorted(self._options, key=self._price, reverse=True):
            self._use_spare_room(stage)

    def shares(self) -> dict[Stage, list[float]]:
        """Where each height of each plan lies, from the leanest plan to the default."""
        shares = {}
        for stage, (_, choice) in self.decisions.items():
            options = self._options[stage]
            triples = zip(options.lean.choice.heights, choice.heights, options.default)
            shares[stage] = [
                max(n - low, 0) / (high - low) if high > max(low, n) else 1.0
                for low, n, high in triples
            ]
        return shares

    def keep_to(self, stage: Stage, shares: Sequence[float]) -> None:
        """Lower the plan of ``stage`` to those shares, where it is above them."""
        options, own = self._options[stage], self.decisions[stage].choice.heights
        columns = zip(options.lean.choice.heights, own, options.default, shares)
        room = Heights(
            *(
                min(n, low + round(share * (high - low)))
                if share < 1 and high > low
                else n
                for low, n, high, share in columns
            )
        )
        if not own.within(room):
            self._take(stage, options.within(room) or options.lean)

    def _take(self, stage: Stage, decision: Decision) -> None:
        self.decisions[stage] = decision
        self._heights[stage] = stage.padded(decision.choice.heights)

    def _price(self, stage: Stage, decision: Decision | None = None) -> float:
        return stage.graph.most_calls * (decision or self.decisions[stage]).choice.price

    def _left_for(self, stage: Stage) -> list[tuple[Point, int]]:
        """The bytes that the other stages leave at each of its points."""
        heights = {**self._heights, stage: Heights(0, 0, 0)}
        return [
            (point, capacity - point.total(heights))
            for point, capacity in zip(self._points, self._capacities)
            if stage is point.running or stage in point.pending
        ]

    def _room(
        self, stage: Stage, left: list[tuple[Point, int]], saved_bytes: int
    ) -> Heights:
        """The most that the stage can have if it saves so much."""

        def peak_bytes(in_backward: bool) -> int:
            return min(
                (
                    nbytes - point.pending.get(stage, 0) * saved_bytes
                    for point, nbytes in left
                    if point.running is stage and point.in_backward == in_backward
                ),
                default=max(self._capacities),
            )

        return stage.unpadded(Heights(peak_bytes(False), saved_bytes, peak_bytes(True)))

    def _most_saved(
        self, stage: Stage, left: list[tuple[Point, int]], like: Heights
    ) -> int:
        """What it can save if it peaks as far above that as a plan ``like`` this does."""
        rises = Heights(*(max(n - like.saved_bytes, 0) for n in like))
        return min(
            (
                (nbytes - point.share(stage, rises))
                // (point.pending[stage] + (point.running is stage))
                for point, nbytes in left
                if stage in point.pending
            ),
            default=max(self._capacities),
        )

    def _sample(self, stage: Stage) -> Iterator[Decision]:
        """Plans along the frontier. Each fits if all other stages are at their leanest."""
        options, left = self._options[stage], self._left_for(stage)
        lean = options.lean.choice.heights
        low = self._heights[stage].saved_bytes
        high = min(
            self._most_saved(stage, left, self._heights[stage]),
            stage.padded(options.default).saved_bytes,
        )
        yield options.lean
        for step in range(_SAMPLES if high > low else 1):
            room = self._room(stage, left, low + (high - low) * step // (_SAMPLES - 1))
            # With all the room to run in, and with as little as the leanest plan.
            more = room.saved_bytes - lean.saved_bytes
            tight = Heights(*(min(n, least + more) for n, least in zip(room, lean)))
            if loose := options.within(room):
                yield loose
                if not loose.choice.heights.within(tight):
                    yield from filter(None, [options.within(tight)])

    def _solve_knapsacks(self, samples: dict[Stage, list[Decision]]) -> None:
        def weight(point: Point, stage: Stage, decision: Decision) -> int:
            return point.share(stage, stage.padded(decision.choice.heights))

        for stage, decisions in samples.items():
            self._take(stage, min(decisions, key=lambda d: d.choice.price))
        while True:
            point, capacity = max(
                zip(self._points, self._capacities),
                key=lambda pair: pair[0].total(self._heights) - pair[1],
            )
            if point.total(self._heights) <= capacity:
                return
            stages = sorted(point.stages, key=list(samples).index)
            groups = [
                [(weight(point, s, d), self._price(s, d)) for d in samples[s]]
                for s in stages
            ]
            chosen = solve_multiple_choice(groups, capacity - point.base_bytes)
            for number, stage in enumerate(stages):
                lean = self._options[stage].lean
                decision = samples[stage][chosen[number]] if chosen else lean
                self._take(stage, decision)
                # Each round takes an option away, so the rounds end.
                most = weight(point, stage, decision)
                samples[stage] = [
                    other
                    for other in samples[stage]
                    if other is lean or weight(point, stage, other) <= most
                ]

    def _use_spare_room(self, stage: Stage) -> None:
        options, left = self._options[stage], self._left_for(stage)
        likes = self._heights[stage], stage.padded(options.default)
        for saved_bytes in dict.fromkeys(
            self._most_saved(stage, left, h) for h in likes
        ):
            if self._price(stage) and saved_bytes >= 0:
                other = options.within(self._room(stage, left, saved_bytes))
                if other and self._price(stage, other) < self._price(stage):
                    self._take(stage, other)
