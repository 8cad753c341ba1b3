"""Finds the changes that make a step fit. Each that is named has had its trial."""

import itertools

from .answer import Change
from .changes import Changes, FILLED, Kind, OTHER_TRAINING, Step


def _rank(change: Change) -> tuple[bool, bool, float]:
    """A larger batch on more cards changes the result least."""
    is_other_training = not OTHER_TRAINING.isdisjoint(change.options)
    return not change.keeps_result, is_other_training, -change.samples_per_second


class ToFit(Changes):
    def _first_to_fit(self, steps: list[Step]) -> Change | Step | None:
        """Or else the greatest change of its kind, for another kind to add to."""
        limit_bytes = self.trials.limit_bytes
        possible = [x for x in steps if x.least_bytes <= limit_bytes]
        likely = [x for x in possible if x.likely_bytes <= FILLED * limit_bytes]
        last = steps[-1] if steps else None
        for step in likely[:2] or possible[-1:]:
            if (outcome := self.trial(step)) is None:
                return None
            if outcome.fits:
                return self.change(step, outcome)
            last = self.as_seen(step, outcome) if step is last else last
        return last

    def find(self) -> list[Change]:
        """Those that keep the result come first, and among equals the fastest."""
        # These make the state smaller, and no two of them gain more than one.
        fixed: list[Kind] = [self.eight_bits, self.lora, self.four_bits]
        sized: list[Kind] = [self.smaller_batches, self.more_cards, self.host]
        found: dict[frozenset[Kind], Change] = {}

        def attempt(step: Step, *kinds: Kind) -> Step | None:
            """Add the last kind to ``step``, unless fewer changes are enough."""
            used = frozenset([*kinds, *[self.lora] * (self.four_bits in kinds)])
            if any(enough <= used for enough in found):
                return None
            if isinstance(result := self._first_to_fit([*kinds[-1](step)]), Change):
                found[used] = result
                return None
            return result

        failed = {kind: attempt(self.step, kind) for kind in (*fixed, *sized)}
        pairs = *itertools.product(fixed, sized), *itertools.combinations(sized, 2)
        for first, second in pairs:
            if step := failed[first]:
                attempt(step, first, second)
        return sorted(found.values(), key=_rank)
