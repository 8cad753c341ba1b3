"""Looks for the largest size that fits."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .setup import EstimateError, MOST_TOKENS, Setup
from .trials import Outcome, Trials


# A search ends when what fits and what does not are this near.
_PRECISION = 1.04
# Lengths are multiples of this.
_TOKENS = 64


def largest(
    bytes_at: Callable[[int], int], limit_bytes: int, first: int, most: int
) -> int:
    """The largest count up to ``most`` that is within the limit, nearly; or 0."""
    fits, fails, known = 0, most + 1, []
    count = min(first, most)
    while True:
        known.append((count, bytes_at(count)))
        fits, fails = (count, fails) if known[-1][1] <= limit_bytes else (fits, count)
        least = max(int(_PRECISION * fits), fits + 1)
        if fits == most or fails <= min(least, most):
            return fits
        guess = 8 * fits if fails > most else math.sqrt(fits * fails)
        # Bytes are nearly linear in the count, once activations set the peak.
        (a, a_bytes), (b, b_bytes) = known[-1], known[max(len(known) - 2, 0)]
        if a != b and (slope := (b_bytes - a_bytes) / (b - a)) > 0:
            crossing = a + (limit_bytes - a_bytes) / slope
            if fits <= crossing < fails or (crossing >= fails > most):
                # A little below it is likely to fit, and one step more is then not.
                guess = min(crossing / math.sqrt(_PRECISION), 64 * max(fits, count))
        if fails > most and 2 * guess > most:
            guess = most
        count = min(max(int(guess), least), fails - 1)


def find(
    trials: Trials, setup: Setup, name: str, notes: list[str]
) -> tuple[Setup, Outcome]:
    """With the largest ``name`` that fits, or else the smallest that there is."""
    if (first := getattr(setup, name)) is None:
        raise EstimateError(
            f"--find: cannot tell what the {name} of {trials.source.name} is"
        )
    tokens = (setup.batch_size or 1) * (setup.seq_len or 1)
    most = max(MOST_TOKENS * first // tokens, 1)
    note = "The search goes no further."
    if name == "seq_len" and (trials.source.positions or math.inf) <= most:
        most, note = trials.source.positions or most, "The model has no more positions."
    unit = min(_TOKENS, most) if name == "seq_len" else 1

    def bytes_at(count: int) -> int:
        lowest = trials.lowest(setup, **{name: unit * count})
        least_bytes = 0 if trials.fits(lowest) else trials.limit_bytes + 1
        return max(lowest.needed_bytes, least_bytes)

    count = largest(bytes_at, trials.limit_bytes, max(first // unit, 1), most // unit)
    # A trial is one step. The allocator may fail only in a later one.
    while True:
        size: dict[str, Any] = {name: unit * max(count, 1)}
        outcome = trials.outcome(found := replace(setup, **size))
        if outcome.fits or count <= 1:
            break
        count = int(count / _PRECISION)
    if count == most // unit:
        notes.append(note)
    return found, outcome
