"""
The changes that can be made to a step, each with what it is expected to hold.

A trial takes seconds, so this arithmetic first says which have a chance, and how far to take each.
"""

import importlib.util
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from torch._dynamo.memory_limit.host.arena import host_for_state
from .anatomy import Weights
from .answer import Change
from .optimizers import OPTIMIZERS
from .quantized import NF4
from .setup import dtype_name, EstimateError, MOST_CARDS, Setup
from .training import why_not_sharded
from .trials import Outcome, Trials


_LORA_RANK, _EIGHT_BITS = 16, "adamw_8bit"
# The share of the limit that a change is chosen to fill.
FILLED = 0.95
# More cards gain little once each has state of this share of the limit.
_THIN_SHARDS = 1 / 32
# FSDP2 holds about so many whole layers: in use, gathered ahead, and being scattered.
_GATHERED = 4
# Few machines have more for one card.
_MOST_HOST_BYTES = 2**41
OTHER_TRAINING = {"autocast", "load_in_4bit", "lora", "optimizer"}

Options = dict[str, Any]


class Step(NamedTuple):
    """A step with some changes, and what it is expected to hold."""

    setup: Setup
    options: Options
    weight_bytes: int
    trained: Weights
    # That of a batch on the leanest plans.
    batch_bytes: int
    # What a refusal has named.
    host_bytes: int = 0

    def changed(self, options: Options, **expected: Any) -> "Step":
        setup = replace(self.setup, **options)
        return self._replace(setup=setup, options=self.options | options, **expected)

    @property
    def state_bytes(self) -> int:
        """On each card: weights, and the optimizer's state."""
        nbytes = OPTIMIZERS[self.setup.optimizer].state_bytes(*self.trained)
        return (self.weight_bytes + nbytes) // self.setup.cards

    @property
    def gradient_bytes(self) -> int:
        return self.trained.nbytes // self.setup.cards

    @property
    def least_bytes(self) -> int:
        """Gradients may come only as the batch's bytes go, and a host may take all."""
        if self.setup.host:
            return 0
        return self.state_bytes + max(self.gradient_bytes, self.batch_bytes)

    @property
    def likely_bytes(self) -> int:
        nbytes = self.state_bytes + self.gradient_bytes + self.batch_bytes
        return 0 if self.setup.host else nbytes


Kind = Callable[[Step], Iterator[Step]]


def _has(*packages: str) -> bool:
    return all(map(importlib.util.find_spec, packages))


def divisors(count: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(count) + 1) if count % n == 0]
    return sorted({*small, *(count // n for n in small)})


class Changes:
    """For the step of ``setup``, which has had ``outcome``."""

    def __init__(self, trials: Trials, setup: Setup, outcome: Outcome) -> None:
        self.trials, self.outcome, self.anatomy = trials, outcome, outcome.anatomy
        weights, trained = outcome.anatomy[:2]
        self.step = self.as_seen(Step(setup, {}, weights.nbytes, trained, 0), outcome)

    @staticmethod
    def as_seen(step: Step, outcome: Outcome) -> Step:
        lowest = outcome.lowest
        return step._replace(
            batch_bytes=lowest.batch_bytes, host_bytes=lowest.host_bytes or 0
        )

    def trial(self, step: Step) -> Outcome | None:
        try:
            return self.trials.outcome(self.step.setup, **step.options)
        except EstimateError:  # Not every model takes every change.
            return None

    def change(self, step: Step, outcome: Outcome) -> Change:
        old, new = self.step.setup, step.setup
        keeps = OTHER_TRAINING.isdisjoint(step.options) and new.samples == old.samples
        keeps &= new.batch_size == old.batch_size or not self.anatomy.mixes_samples
        lowest_bytes = min(outcome.lowest.peak.nbytes, outcome.peak_bytes)
        seconds = outcome.time.total
        options = {
            k: dtype_name(x) if k == "autocast" else x for k, x in step.options.items()
        }
        return Change(options, lowest_bytes, seconds, new.samples / seconds, keeps)

    # Each kind of change gives its steps, from the least change to the greatest.

    def eight_bits(self, step: Step) -> Iterator[Step]:
        is_adam = OPTIMIZERS[step.setup.optimizer].copies == 2
        if is_adam and step.setup.cards == 1 and _has("bitsandbytes"):
            yield step.changed({"optimizer": _EIGHT_BITS})

    def lora(self, step: Step) -> Iterator[Step]:
        if not (step.setup.lora or self.trials.source.adapter) and _has("peft"):
            yield step.changed({"lora": _LORA_RANK}, trained=Weights(), host_bytes=0)

    def four_bits(self, step: Step) -> Iterator[Step]:
        linear, setup = self.anatomy.linear, step.setup
        is_quantized = setup.load_in_4bit or self.trials.source.quantization
        if not is_quantized and setup.cards == 1 and _has("peft", "bitsandbytes"):
            nbytes = step.weight_bytes - linear.nbytes
            nbytes += int(NF4.element_bytes * linear.elements)
            step = next(self.lora(step), step)
            yield step.changed(
                {"load_in_4bit": True}, weight_bytes=nbytes, host_bytes=0
            )

    def batches_of(self, step: Step, size: int) -> Step:
        rows = step.setup.batch_size or 1
        return step.changed(
            {"batch_size": size, "accumulate": step.setup.accumulate * rows // size},
            batch_bytes=step.batch_bytes * size // rows,
            host_bytes=0,
        )

    def smaller_batches(self, step: Step) -> Iterator[Step]:
        for size in reversed(divisors(step.setup.batch_size or 1)[:-1]):
            yield self.batches_of(step, size)

    def more_cards(self, step: Step) -> Iterator[Step]:
        """They share the step's batches, or else its samples, as far as those go."""
        setup, anatomy = step.setup, self.anatomy
        if why_not_sharded(self.trials.source, setup):
            return
        gathered_bytes = _GATHERED * anatomy.layer_bytes + sum(anatomy.outside_bytes)
        gathered_bytes *= setup.cards == 1
        own, cards = step, 2 ** setup.cards.bit_length()
        while (
            cards <= MOST_CARDS
            and own.state_bytes > _THIN_SHARDS * self.trials.limit_bytes
        ):
            options: Options = {"cards": cards}
            if setup.compile == "whole":
                options["compile"] = "layers"
            samples, rows = max(setup.samples // cards, 1), setup.batch_size or 1
            size = math.gcd(samples, rows)
            sizes = {
                "batch_size": setup.batch_size and size,
                "accumulate": samples // size,
            }
            options |= {k: n for k, n in sizes.items() if n != getattr(setup, k)}
            nbytes = step.batch_bytes * size // rows + gathered_bytes
            yield (own := step.changed(options, batch_bytes=nbytes, host_bytes=0))
            cards *= 2

    def host(self, step: Step) -> Iterator[Step]:
        nbytes = step.state_bytes + step.gradient_bytes
        # FSDP2's state stays where it is.
        moves = nbytes > FILLED * self.trials.limit_bytes
        if moves and step.setup.cards > 1:
            return
        guess = host_for_state(nbytes * moves + step.batch_bytes)
        for nbytes in sorted({step.host_bytes or guess, max(step.host_bytes, guess)}):
            unit = 2**30 if nbytes >= 2**30 else 2**20
            if (step.setup.host or 0) < nbytes <= _MOST_HOST_BYTES:
                yield step.changed({"host": math.ceil(nbytes / unit) * unit})
