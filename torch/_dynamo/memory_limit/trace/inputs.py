"""Finds the inputs of a stage that offloading would free: those that only its call holds."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple, TYPE_CHECKING


if TYPE_CHECKING:
    from collections.abc import Mapping

    from .points import StageId
    from .storages import Entry

    # By position, with the bytes that each had.
    Inputs = Mapping[int, tuple[Entry, int]]


class OwnInputs(NamedTuple):
    # The bytes at each position, at this volume.
    nbytes: dict[int, int]
    volume: int

    def sizes_at(self, wanted: int) -> tuple[int, ...]:
        return tuple(n * wanted // self.volume for n in self.nbytes.values())

    def then(self, later: OwnInputs) -> OwnInputs:
        """Those of both, at the larger volume."""
        nbytes, most = max(later, self, key=lambda inputs: inputs.volume)
        both = self.nbytes.keys() & later.nbytes.keys()
        return OwnInputs({i: n for i, n in nbytes.items() if i in both}, most)


class InputUses:
    """Of one step."""

    def __init__(self) -> None:
        # Those that were let go of for a copy on the host.
        self.released: set[Entry] = set()
        self.hooked: set[StageId] = set()
        self._calls: dict[StageId, list[tuple[int, Inputs]]] = {}
        self._readers: Counter[Entry] = Counter()
        self._held_elsewhere: set[Entry] = set()

    def note_call(
        self, stage: StageId, volume: int, inputs: Inputs, is_hooked: bool
    ) -> None:
        if is_hooked:
            self.hooked.add(stage)
        self._calls.setdefault(stage, []).append((volume, inputs))
        self._readers.update(entry for entry, _ in inputs.values())

    def note_backward(self, inputs: Inputs) -> None:
        self._held_elsewhere.update(
            entry
            for entry, _ in inputs.values()
            if entry.nbytes and entry in self.released
        )

    def own_inputs(self) -> dict[StageId, OwnInputs]:
        """A position is a stage's own if it is in most calls. The first is often unlike."""
        found = {}
        for stage, calls in self._calls.items():
            votes = Counter(
                position
                for _, inputs in calls
                for position, (entry, _) in inputs.items()
                if self._readers[entry] == 1 and entry not in self._held_elsewhere
            )
            volume, inputs = max(reversed(calls), key=lambda call: call[0])
            nbytes = {i: n for i, (_, n) in inputs.items() if 2 * votes[i] > len(calls)}
            found[stage] = OwnInputs(nbytes, volume)
        return found
