"""
Which weights, gradients and optimizer state live on the host, and what that costs.

Each is a move that frees bytes of the device and takes seconds of the link. In the order of
seconds for a byte, they give a row of placements for the allocation to choose from. A weight
is fetched while the call before its own runs, so every layer gives up the same tensors: its
copies are then hidden for as long as any could be. All is data.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple, TYPE_CHECKING

from ..trace.points import Away


if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Mapping, Sequence

    from torch._functorch._activation_checkpointing.device import DeviceSpec
    from ..trace.points import StageId


# What the host takes for each byte that lives there, as slabs are not filled to the last.
HOST_SLACK = 1.06
# The row has so many placements.
_STEPS = 32
# After backward a gradient is read for its norm, is scaled, and is read for the update.
_GRADIENT_READS, _GRADIENT_WRITES = 3, 1


class Weight(NamedTuple):
    """The bytes of a parameter that can move. It is known by its position."""

    nbytes: int
    gradient_bytes: int = 0
    state_bytes: int = 0


class Reader(NamedTuple):
    """A layer: a stage, and the weights that it is called with."""

    # None if it has no backward.
    stage: StageId | None
    weights: tuple[int, ...]


class Inventory(NamedTuple):
    weights: Sequence[Weight] = ()
    # In the order of their first calls.
    readers: Sequence[Reader] = ()
    # The weights in the order in which backward gives them gradients.
    gradient_order: Sequence[int] = ()
    # Those whose gradient waits on the device for another part, as a tied head's does.
    late: frozenset[int] = frozenset()
    # The backward passes of a step.
    batches: int = 1


class Placement(NamedTuple):
    """The weights that are on the host, and those whose gradients or state are."""

    weights: frozenset[int] = frozenset()
    gradients: frozenset[int] = frozenset()
    states: frozenset[int] = frozenset()

    weight_bytes: int = 0
    gradient_bytes: int = 0
    state_bytes: int = 0
    # On the device: for the weights that are fetched, and the gradients that are under way.
    buffer_bytes: int = 0
    traveling_bytes: int = 0
    # In a step: what crosses the link, and how long the device waits for that.
    link_bytes: int = 0
    seconds: float = 0
    # The part of that after the last backward, and what that work takes with all on the device.
    waiting_in_update: float = 0
    update_seconds: float = 0
    # For how long a stage's forward and backward then have the link in use.
    busy: Mapping[StageId | None, tuple[float, float]] = {}

    @property
    def content(self) -> tuple[frozenset[int], ...]:
        return self.weights, self.gradients, self.states

    @property
    def host_bytes(self) -> int:
        return int(
            HOST_SLACK * (self.weight_bytes + self.gradient_bytes + self.state_bytes)
        )

    @property
    def away(self) -> Away:
        nbytes = self.weight_bytes + self.state_bytes - self.buffer_bytes
        return Away(nbytes, self.gradient_bytes, self.traveling_bytes)


def two_in_a_row(sizes: Iterable[int]) -> int:
    """The most that two neighbors have, among those that have anything."""
    return max(map(sum, itertools.pairwise([0, *filter(None, sizes)])), default=0)


class Prices:
    """``seconds`` has those of each stage's forward and backward."""

    def __init__(
        self,
        inventory: Inventory,
        seconds: Mapping[StageId | None, tuple[float, float]],
        device: DeviceSpec,
    ) -> None:
        self._inventory, self._seconds, self._device = inventory, seconds, device

    def of(
        self, weights: frozenset[int], gradients: frozenset[int], states: frozenset[int]
    ) -> Placement:
        inventory = self._inventory
        known, batches = inventory.weights, inventory.batches

        def totals(field: int, chosen: frozenset[int]) -> tuple[int, list[int]]:
            sizes = {i: known[i][field] for i in chosen}
            rows = (x.weights for x in inventory.readers)
            return sum(sizes.values()), [sum(sizes.get(i, 0) for i in x) for x in rows]

        weight_bytes, fetched = totals(0, weights)
        gradient_bytes, sent = totals(1, gradients)
        state_bytes, _ = totals(2, states)
        seconds, busy, bandwidth = 0.0, {}, self._device.link_bandwidth
        for (stage, _), nbytes, more in zip(inventory.readers, fetched, sent):
            more *= 2 - 1 / batches  # All batches but the first add to what is there.
            seconds += batches * self._waiting(stage, nbytes, more)
            own = nbytes / bandwidth, (nbytes + more) / bandwidth
            busy[stage] = max(busy.get(stage, own), own, key=sum)
        updated = state_bytes + sum(
            known[i].nbytes for i in weights if known[i].gradient_bytes
        )
        reads = updated + _GRADIENT_READS * gradient_bytes
        writes = updated + _GRADIENT_WRITES * gradient_bytes
        waiting = self._device.link_seconds(reads, writes)
        passed_bytes = sum(
            2 * (x.nbytes + x.state_bytes)
            + (_GRADIENT_READS + _GRADIENT_WRITES) * x.gradient_bytes
            for x in known
            if x.gradient_bytes
        )
        traveling = two_in_a_row(sent) if batches > 1 else max(sent, default=0)
        late_bytes = sum(known[i].gradient_bytes for i in inventory.late)
        return Placement(
            weights,
            gradients,
            states,
            weight_bytes,
            gradient_bytes,
            state_bytes,
            two_in_a_row(fetched),
            traveling + late_bytes if gradient_bytes else 0,
            2 * batches * sum(fetched)
            + (2 * batches - 1) * gradient_bytes
            + reads
            + writes,
            seconds + waiting,
            waiting,
            passed_bytes / self._device.memory_bandwidth,
            busy,
        )

    def _waiting(
        self, stage: StageId | None, weight_bytes: float, gradient_bytes: float
    ) -> float:
        """In one call's forward and backward. Their copies run one after another."""
        device = self._device
        overlaps = (
            self._seconds.get(stage, (0, 0)) if device.multiprocessors else (0, 0)
        )
        return sum(
            max(nbytes / device.link_bandwidth - overlap, 0)
            # Even a copy that is hidden takes its share of the memory's bandwidth.
            + nbytes / device.memory_bandwidth * bool(overlap)
            for nbytes, overlap in zip(
                (weight_bytes, weight_bytes + gradient_bytes), overlaps
            )
        )

    def _moves(self) -> Iterator[tuple[float, int, int, int]]:
        """Seconds for a byte, a rank among equals, the field of a ``Weight``, and its position."""
        inventory, link_seconds = self._inventory, self._device.link_seconds
        known, update = inventory.weights, link_seconds(1, 1)
        # By weight: what its layers wait for a byte, and its place in them.
        fetching: dict[int, tuple[float, int]] = {}
        sizes = [sum(known[i].nbytes for i in x.weights) for x in inventory.readers]
        usual_bytes = sorted(sizes)[len(sizes) // 2] if sizes else 0
        for stage, weights in inventory.readers:
            nbytes = 0
            for rank, i in enumerate(sorted(weights, key=lambda i: -known[i].nbytes)):
                before = self._waiting(stage, nbytes, 0)
                nbytes += (own_bytes := known[i].nbytes)
                seconds = inventory.batches * (self._waiting(stage, nbytes, 0) - before)
                # The buffer would grow by most of what a head frees.
                freed_bytes = max(min(own_bytes, usual_bytes), 1)
                fetching[i] = fetching.get(i, (0, 0))[0] + seconds / freed_bytes, rank
        for i, (nbytes, gradient_bytes, state_bytes) in enumerate(known):
            seconds, rank = fetching.get(i, (0, 0))
            if nbytes:
                yield (
                    float(f"{seconds + update * bool(gradient_bytes):.3g}"),
                    rank,
                    0,
                    i,
                )
            if state_bytes:
                yield float(f"{update:.3g}"), 0, 2, i
        for rank, i in enumerate(inventory.gradient_order):
            yield link_seconds(_GRADIENT_READS, _GRADIENT_WRITES), rank, 1, i

    def row(self, host_bytes: int) -> list[Placement]:
        """From nothing on the host to all that it has room for."""
        known, moves = self._inventory.weights, sorted(self._moves())
        most_bytes = min(sum(map(sum, known)), host_bytes / HOST_SLACK)
        chosen: list[set[int]] = [set(), set(), set()]
        row, nbytes = [self.of(*Placement().content)], 0
        for *_, field, i in moves:
            if nbytes + known[i][field] > most_bytes:
                break
            if nbytes >= len(row) * most_bytes / _STEPS:
                row.append(self.of(*map(frozenset, chosen)))
            chosen[field].add(i)
            nbytes += known[i][field]
        return [*row, self.of(*map(frozenset, chosen))] if nbytes else row
