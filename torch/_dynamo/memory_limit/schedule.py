"""
Says which steps are tracked, and when plans are chosen. Each rule returns a new value.

    MEASURE  Steps are tracked, and no plan is trusted. There are two, since the first
             has no optimizer state yet. Plans are chosen after the last.
    CHECK    A step runs as planned, and is tracked. Plans are chosen again, and may stay.
    WATCH    Steps run untracked, until one differs or a check is due.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TYPE_CHECKING


if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from .trace.allocator import Statistics
    from .trace.calls import Situation


class State(enum.Enum):
    MEASURE = enum.auto()
    CHECK = enum.auto()
    WATCH = enum.auto()


_STEPS = 2
# One step in so many is checked, by whether the device's allocator has statistics.
CHECK_EVERY = {False: 100, True: 1000}
# A step that allocates so many times more in all than any before it is another step.
_MORE_TRAFFIC = 1.02


@dataclass(frozen=True)
class Schedule:
    state: State = State.MEASURE
    steps_left: int = _STEPS
    # A routine check does not unsettle a limit.
    is_routine: bool = False
    only_lean: bool = False
    plans_are_new: bool = False
    # Whether the highest peak so far was measured under other plans, or beside other state.
    peak_is_old: bool = False
    # Whether even the leanest plans reserve too much unless a step is tracked.
    needs_ceiling: bool = False
    # The calls that tracked steps had, and those of them that plans are trusted for.
    traced: frozenset[Situation] = frozenset()
    covered: frozenset[Situation] = frozenset()
    # For each call that no traced step had: when it came, and until when to wait for it.
    missed: Mapping[Situation, tuple[int, int]] = field(default_factory=dict)

    @property
    def is_settled(self) -> bool:
        return self.state is State.WATCH or self.is_routine

    def covers(self, situation: Situation) -> bool:
        return situation in self.covered or any(map(situation.is_within, self.covered))

    def measuring(self, steps: int = _STEPS, only_lean: bool = False) -> Schedule:
        return replace(
            self.checking(steps),
            state=State.MEASURE,
            only_lean=self.only_lean or only_lean,
            covered=frozenset(),
            peak_is_old=True,
        )

    def checking(self, steps: int = _STEPS, is_routine: bool = False) -> Schedule:
        return replace(self, state=State.CHECK, steps_left=steps, is_routine=is_routine)

    def after_difference(self) -> Schedule:
        return self.checking() if self.state is State.WATCH else self

    def after_unforeseen(self, situation: Situation, step: int) -> Schedule:
        """The next two steps may not have it. If it recurs, it is waited for."""
        last, _ = self.missed.get(situation, (None, 0))
        period = 0 if last is None else step - last
        until = step + (period if period <= CHECK_EVERY[False] else 0)
        known = replace(self, missed={**self.missed, situation: (step, until)})
        if self.state is State.MEASURE:
            return known
        return known.measuring() if last is None else known.checking()

    def after_tracked(self, situations: Iterable[Situation], is_met: bool) -> Schedule:
        own = replace(
            self, steps_left=self.steps_left - 1, traced=self.traced.union(situations)
        )
        return replace(
            own, only_lean=not own.wants_plans and (self.only_lean or not is_met)
        )

    @property
    def wants_plans(self) -> bool:
        """After a tracked step."""
        return self.state is not State.MEASURE or self.steps_left <= 0

    def after_planning(
        self, step: int, has_changed: bool, is_met: bool, had_unforeseen: bool
    ) -> Schedule:
        is_new = has_changed or self.state is State.MEASURE
        own = replace(
            self,
            covered=self.covered | self.traced,
            peak_is_old=is_new,
            plans_are_new=has_changed,
            needs_ceiling=self.needs_ceiling and not has_changed,
        )
        if is_new:
            return own.checking(1)
        if not is_met:
            return own.measuring(1, only_lean=True)
        awaited = (x for x, (_, until) in self.missed.items() if step <= until)
        if self.steps_left > 0 or had_unforeseen or not all(map(own.covers, awaited)):
            return own.checking(max(self.steps_left, 1))
        return replace(own, state=State.WATCH, is_routine=False)


class Baseline(NamedTuple):
    """What an untracked step is compared with."""

    # The last that was tracked.
    step: int = 0
    # The number of parameters that optimizers had state for.
    state_entries: int = 0
    # The most that a step has found allocated, and has allocated in all.
    entry_bytes: int = 0
    traffic_bytes: int = 0
    # The most of any call of a graph whose largest sizes were foreseen.
    volume: int = 1

    def is_due(self, step: int, has_statistics: bool) -> bool:
        return step - self.step >= CHECK_EVERY[has_statistics]

    def expects(self, traffic_bytes: int, volume: int) -> bool:
        """A larger batch that was planned for allocates more in proportion."""
        scale = max(volume / self.volume, 1)
        return traffic_bytes <= _MORE_TRAFFIC * scale * self.traffic_bytes

    def after_tracked(
        self,
        step: int,
        state_entries: int,
        volume: int,
        stats: tuple[Statistics, Statistics] | None,
    ) -> Baseline:
        own = self._replace(step=step, state_entries=state_entries)
        if not stats:
            return own
        before, after = stats
        earlier_bytes = self.entry_bytes * (step == self.step + 1)
        nbytes = max(before.allocated_bytes, after.allocated_bytes, earlier_bytes)
        traffic_bytes = after.traffic_bytes - before.traffic_bytes
        return own._replace(entry_bytes=nbytes)._with(traffic_bytes, volume)

    def after_watched(self, step: int, traffic_bytes: int, volume: int) -> Baseline:
        """
        A tracked step may have compiled and tuned, so its figure is only a bound. After a
        smaller batch, that bound is all that is known of larger ones.
        """
        is_exact = step == self.step + 1 and volume >= self.volume
        known = self._replace(traffic_bytes=0) if is_exact else self
        return known._with(traffic_bytes, volume)

    def _with(self, traffic_bytes: int, volume: int) -> Baseline:
        return self._replace(
            traffic_bytes=max(self.traffic_bytes, traffic_bytes),
            volume=max(self.volume, volume),
        )
