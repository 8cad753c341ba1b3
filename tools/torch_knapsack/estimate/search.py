"""Looks for the largest size that fits, and for the smallest changes that make a step fit."""

import importlib.util
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from .answer import Change
from .dry.tensors import MOST_TOKENS
from .setup import EstimateError, Setup
from .trials import Lowest, Outcome, Trials


# A search ends when what fits and what does not are this near.
_PRECISION = 1.04
# Lengths are multiples of this.
_TOKENS = 64
_LORA_RANK = 16
_MOST_CARDS = 1024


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
        count = min(max(int(guess), least), fails - 1)


def find(
    trials: Trials, setup: Setup, name: str, notes: list[str]
) -> tuple[Setup, Outcome]:
    """With the largest ``name`` that fits, or else the smallest that there is."""
    if (first := getattr(setup, name)) is None:
        raise EstimateError(
            f"--find: cannot tell what the {name} of {trials.source.name} is"
        )
    # Eager code must be able to read a batch's tokens, also after it has padded them.
    tokens = (setup.batch_size or 1) * (setup.seq_len or 1)
    most = max(MOST_TOKENS // 2 * first // tokens, 1)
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


def _smaller_batches(trials: Trials, setup: Setup, now: Lowest) -> Iterator[Any]:
    rows = setup.batch_size or 1
    spare_bytes = trials.limit_bytes - now.state_bytes
    for size in range(rows - 1, 0, -1) if spare_bytes > 0 else ():
        if rows % size == 0:
            yield {"batch_size": size, "accumulate": setup.accumulate * rows // size}


def _host(trials: Trials, setup: Setup, now: Lowest) -> Iterator[Any]:
    if now.host_bytes:
        unit = 2**30 if now.host_bytes >= 2**30 else 2**20
        yield {"host": math.ceil(now.host_bytes / unit) * unit}


def _lora(trials: Trials, setup: Setup, now: Lowest) -> Iterator[Any]:
    if importlib.util.find_spec("peft") is None:
        return
    lora = {} if setup.lora else {"lora": _LORA_RANK}
    if lora and now.weight_bytes < trials.limit_bytes:
        yield lora
    can_quantize = setup.cards == 1 and importlib.util.find_spec("bitsandbytes")
    if can_quantize and not setup.load_in_4bit:
        if now.weight_bytes / 8 < trials.limit_bytes:
            yield {**lora, "load_in_4bit": True}


def _more_cards(trials: Trials, setup: Setup, now: Lowest) -> Iterator[Any]:
    if setup.load_in_4bit:
        return
    # More cards divide the state and its gradients, and nothing else.
    cards, last = setup.cards, now
    while last.needed_bytes - last.sharded_bytes < trials.limit_bytes:
        spare_bytes = trials.limit_bytes - last.needed_bytes + last.sharded_bytes
        least = max(cards * last.sharded_bytes / spare_bytes, cards + 1)
        if (cards := 2 ** math.ceil(math.log2(least))) > _MOST_CARDS:
            return
        options = {"cards": cards}
        if setup.compile == "whole":
            options["compile"] = "layers"
        yield options
        last = trials.lowest(setup, **options)


def changes(trials: Trials, setup: Setup) -> Iterator[Change]:
    """For each kind of change, the first with which a step fits."""
    now = trials.lowest(setup)
    for candidates in (_smaller_batches, _host, _lora, _more_cards):
        for options in candidates(trials, setup, now):
            try:
                lowest = trials.lowest(setup, **options)
            except EstimateError:  # Not every model takes every change.
                break
            if trials.fits(lowest):
                yield Change(options, lowest.peak.nbytes)
                break
