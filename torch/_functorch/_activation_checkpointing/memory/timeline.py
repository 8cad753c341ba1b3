"""
Adds up lifetimes to live bytes. Whatever counts memory over time does it here: at once
with ``live_bytes``, or with a ``Timeline`` where the lifetimes keep changing.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable


# (start, stop, bytes): they are alive from the start on, and free again at the stop.
Lifetime = tuple[int, int, int]


def live_bytes(lifetimes: Iterable[Lifetime], end: int) -> list[int]:
    """At each time from 0 to ``end``, which no stop is after."""
    change = [0] * (end + 1)
    for start, stop, nbytes in lifetimes:
        change[start] += nbytes
        change[stop] -= nbytes
    return list(itertools.accumulate(change))


class Timeline:
    """
    Live bytes over time, where a time is ``step * stride + offset``.

    A step holds a few events. A segment tree over the steps keeps each range's net
    change and highest running total, so a peak costs O(log steps) per changed step.

    Each device has its own bytes, and a peak is the highest device's. All that is
    allocated is freed again, so the devices lie one after another in the same tree.
    """

    def __init__(self, steps: int, stride: int, num_devices: int) -> None:
        self._steps, self._stride, self._num_devices = steps, stride, num_devices
        self._leaves = 1 << (num_devices * steps - 1).bit_length()
        self._events: dict[int, dict[int, int]] = defaultdict(dict)
        self._net = [0] * (2 * self._leaves)
        self._high = [0] * (2 * self._leaves)
        self.dirty: set[int] = set()

    def hold(self, start: int, stop: int, nbytes: int, device_index: int) -> None:
        if nbytes:
            for time, change in ((start, nbytes), (stop, -nbytes)):
                step = time // self._stride + device_index * self._steps
                events = self._events[step]
                if total := events.pop(time, 0) + change:
                    events[time] = total
                self.dirty.add(step)

    def dirty_steps(self) -> Iterable[int]:
        return (
            self.dirty
            if self._num_devices == 1
            else {s % self._steps for s in self.dirty}
        )

    def _flush(self) -> None:
        net, high = self._net, self._high
        parents = set()
        for step in self.dirty:
            events = self._events[step]
            total = highest = 0
            for time in sorted(events):
                total += events[time]
                if total > highest:
                    highest = total
            leaf = self._leaves + step
            net[leaf], high[leaf] = total, highest
            parents.add(leaf >> 1)
        self.dirty.clear()
        while parents and 0 not in parents:
            for parent in parents:
                left = 2 * parent
                net[parent] = net[left] + net[left + 1]
                through = net[left] + high[left + 1]
                high[parent] = max(high[left], through)
            parents = {parent >> 1 for parent in parents}

    def peak(self) -> int:
        self._flush()
        return self._high[1]

    def peak_between(self, first_step: int, last_step: int) -> int:
        self._flush()
        highest = 0
        for shift in range(0, self._num_devices * self._steps, self._steps):
            highest = max(highest, self._highest(first_step + shift, last_step + shift))
        return highest

    def _highest(self, first_step: int, last_step: int) -> int:
        net, high = self._net, self._high
        low, end = first_step + self._leaves, last_step + self._leaves + 1
        live, tree = 0, low
        while tree > 1:
            if tree & 1:
                live += net[tree - 1]
            tree >>= 1
        lefts: list[int] = []
        rights: list[int] = []
        while low < end:
            if low & 1:
                lefts.append(low)
            if end & 1:
                rights.append(end - 1)
            low, end = (low + 1) >> 1, end >> 1
        highest = 0
        for tree in lefts + rights[::-1]:
            highest = max(highest, live + high[tree])
            live += net[tree]
        return highest

    def peak_time(self) -> int:
        """The earliest time at which the peak is reached."""
        wanted, tree = self.peak(), 1
        while tree < self._leaves:
            tree *= 2
            if self._high[tree] != wanted:
                wanted -= self._net[tree]
                tree += 1
        step = tree - self._leaves
        for time, nbytes in sorted(self._events[step].items()):
            wanted -= nbytes
            if wanted <= 0:
                return time
        return step % self._steps * self._stride
