"""
The limits of a step, and how much of the device's is left to a caching allocator.

Such an allocator holds more than is in use, since a free block does not suit every size.
How much more depends on the plans, so it is first forecast, and then learned from them.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, TYPE_CHECKING


if TYPE_CHECKING:
    from collections.abc import Iterable

    from torch._functorch._activation_checkpointing.device import DeviceSpec
    from torch._functorch._activation_checkpointing.plan import PlanSpec
    from ..trace.points import Trace


# The share of the limit for what no plan accounts for.
MARGIN = 0.01
# The least that is left for the allocator, and the most on a forecast.
_LEAST_FRAGMENTATION, _MOST_FRAGMENTATION = 0.03, 0.25
# Tensors that last are cut from the blocks that a running graph has freed. So plans that
# have not run yet are taken to fragment this share of their working memory.
_WORKING_FRAGMENTATION = 0.5
# An allocator that has needed more than a forecast may give gets so many times as much.
_MORE_ROOM = 1.2


def working_bytes(plan: PlanSpec) -> int:
    return plan.phase_bytes.peak_bytes - plan.phase_bytes.saved_bytes


class Held(NamedTuple):
    """What the allocator did in a tracked step that ran as planned."""

    peak_bytes: int
    # Beside that.
    unused_bytes: int
    # Whether it had to give back free blocks.
    has_retried: bool


class Limits(NamedTuple):
    """Its methods return a changed trace, and leave their argument as it is."""

    device: DeviceSpec
    nbytes: int
    host_bytes: int = 0

    @property
    def margin_bytes(self) -> int:
        return int(MARGIN * self.nbytes)

    @property
    def least_unused_bytes(self) -> int:
        return int(_LEAST_FRAGMENTATION * self.nbytes)

    def beside(self, state_bytes: int) -> Limits:
        """For activations, while so much state is on the host."""
        return self._replace(host_bytes=max(self.host_bytes - state_bytes, 0))

    def capacity_bytes(self, trace: Trace) -> int:
        """The most that predictions may add up to."""
        unused_bytes = self.leaving(trace, 0).fragmentation_bytes
        return int((1 - MARGIN) * self.nbytes) - unused_bytes - trace.shortfall_bytes

    def leaving(self, trace: Trace, nbytes: int) -> Trace:
        """On a forecast that the allocator needs so much, if that is more."""
        if not self.device.caches_blocks:
            return trace
        nbytes = min(nbytes, int(_MOST_FRAGMENTATION * self.nbytes))
        nbytes = max(nbytes, self.least_unused_bytes, trace.fragmentation_bytes)
        return replace(trace, fragmentation_bytes=nbytes)

    def leaving_for(self, trace: Trace, plans: Iterable[PlanSpec]) -> Trace:
        nbytes = max(map(working_bytes, plans), default=0)
        return self.leaving(trace, int(_WORKING_FRAGMENTATION * nbytes))

    def needing(self, trace: Trace, nbytes: int, has_held: bool = False) -> Trace:
        """Plans that ran have shown it. What it ``has_held`` counts however much that is."""
        if has_held:
            nbytes = max(nbytes, trace.fragmentation_bytes)
            trace = replace(trace, fragmentation_bytes=nbytes)
        trace = self.leaving(trace, nbytes)
        nbytes = max(trace.shown_bytes, min(nbytes, trace.fragmentation_bytes))
        return replace(trace, shown_bytes=nbytes)

    def as_forecast(self, trace: Trace) -> Trace:
        """What it needed under a higher limit counts for no more."""
        unknown = replace(trace, fragmentation_bytes=0, shown_bytes=0)
        return self.leaving(unknown, trace.fragmentation_bytes)

    def after_step(self, trace: Trace, held: Held, predicted_bytes: int) -> Trace:
        peak_bytes, nbytes, has_retried = held
        is_guessed, trace = trace.is_guessed, replace(trace, is_guessed=False)
        if has_retried:  # It would have held more, had it been let.
            nbytes = max(nbytes, self.nbytes - peak_bytes) + self.least_unused_bytes
            more = self.needing(trace, nbytes)
            if more.fragmentation_bytes > trace.fragmentation_bytes:
                return more
            # It has all that a forecast may give it, and a watched step has no ceiling.
            return self.needing(more, int(_MORE_ROOM * nbytes), has_held=True)
        # The figure differs from plan to plan, so those that held are kept.
        if peak_bytes + nbytes > self.nbytes:
            return self.needing(trace, nbytes)
        # A batch of the sizes that were planned for would have needed more.
        planned, found = (
            max(n - trace.lasting_bytes, 1) for n in (predicted_bytes, peak_bytes)
        )
        nbytes = nbytes * max(planned, found) // found
        if is_guessed and nbytes < trace.fragmentation_bytes:
            shown = replace(trace, fragmentation_bytes=trace.shown_bytes)
            return self.leaving(shown, nbytes)
        return trace
