"""
Finds the changes that make a step fit, or much faster.

A trial takes seconds, so arithmetic on the model's bytes first says which changes have a
chance, and how far to take each. A change that is said to fit has had its trial.
"""

import importlib.util
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch._dynamo.memory_limit.host.arena import host_for_state
from torch._functorch._activation_checkpointing.device import describe_card
from .anatomy import Weights
from .answer import Change
from .optimizers import OPTIMIZERS
from .quantized import NF4
from .setup import dtype_name, EstimateError, MOST_CARDS, MOST_TOKENS, Setup
from .speed import step_time
from .training import why_not_sharded
from .trials import Outcome, Trials


_LORA_RANK, _EIGHT_BITS = 16, "adamw_8bit"
# The share of the limit that a change is chosen to fill.
_FILLED = 0.95
# A step within this share leaves the allocator all that it may need.
_ROOMY = 0.85
# More cards gain little once each has state of this share of the limit.
_THIN_SHARDS = 1 / 32
# FSDP2 holds about so many whole layers: in use, gathered ahead, and being scattered.
_GATHERED = 4
# Few machines have more for one card.
_MOST_HOST_BYTES = 2**41
# A change is much faster by this factor. One is tried if it is expected to gain the second.
_MUCH_FASTER, _PROMISING = 1.15, 1.12
_MORE_SAMPLES = 8
# The share of a large batch's time that its matmuls take.
_BUSY = 0.65

_OTHER_TRAINING = {"autocast", "load_in_4bit", "lora", "optimizer"}

Options = dict[str, Any]


class _Step(NamedTuple):
    """A step with some changes, and what it is expected to hold."""

    setup: Setup
    options: Options
    weight_bytes: int
    trained: Weights
    # That of a batch on the leanest plans.
    batch_bytes: int
    # What a refusal has named.
    host_bytes: int = 0

    def changed(self, options: Options, **expected: Any) -> "_Step":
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


Kind = Callable[[_Step], Iterator[_Step]]


def _has(*packages: str) -> bool:
    return all(map(importlib.util.find_spec, packages))


def _divisors(count: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(count) + 1) if count % n == 0]
    return sorted({*small, *(count // n for n in small)})


def _speedup(share: float, factor: int) -> float:
    """If so many times the samples do not make that share of the time longer."""
    return 1 / (1 - share + share / factor)


class Adviser:
    """For the step of ``setup``, which has had ``outcome``."""

    def __init__(self, trials: Trials, setup: Setup, outcome: Outcome) -> None:
        self._trials, self._outcome, self._anatomy = trials, outcome, outcome.anatomy
        weights, trained = outcome.anatomy[:2]
        self._step = self._as_seen(
            _Step(setup, {}, weights.nbytes, trained, 0), outcome
        )

    @staticmethod
    def _as_seen(step: _Step, outcome: Outcome) -> _Step:
        lowest = outcome.lowest
        return step._replace(
            batch_bytes=lowest.batch_bytes, host_bytes=lowest.host_bytes or 0
        )

    def _try(self, step: _Step) -> Outcome | None:
        try:
            return self._trials.outcome(self._step.setup, **step.options)
        except EstimateError:  # Not every model takes every change.
            return None

    def _change(self, step: _Step, outcome: Outcome) -> Change:
        old, new = self._step.setup, step.setup
        keeps = _OTHER_TRAINING.isdisjoint(step.options) and new.samples == old.samples
        keeps &= new.batch_size == old.batch_size or not self._anatomy.mixes_samples
        lowest_bytes = min(outcome.lowest.peak.nbytes, outcome.peak_bytes)
        seconds = outcome.time.total
        options = {
            k: dtype_name(x) if k == "autocast" else x for k, x in step.options.items()
        }
        return Change(options, lowest_bytes, seconds, new.samples / seconds, keeps)

    # Each kind of change gives its steps, from the least change to the greatest.

    def _eight_bits(self, step: _Step) -> Iterator[_Step]:
        is_adam = OPTIMIZERS[step.setup.optimizer].copies == 2
        if is_adam and step.setup.cards == 1 and _has("bitsandbytes"):
            yield step.changed({"optimizer": _EIGHT_BITS})

    def _lora(self, step: _Step) -> Iterator[_Step]:
        if not (step.setup.lora or self._trials.source.adapter) and _has("peft"):
            yield step.changed({"lora": _LORA_RANK}, trained=Weights(), host_bytes=0)

    def _four_bits(self, step: _Step) -> Iterator[_Step]:
        linear, setup = self._anatomy.linear, step.setup
        is_quantized = setup.load_in_4bit or self._trials.source.quantization
        if not is_quantized and setup.cards == 1 and _has("peft", "bitsandbytes"):
            nbytes = step.weight_bytes - linear.nbytes
            nbytes += int(NF4.element_bytes * linear.elements)
            step = next(self._lora(step), step)
            yield step.changed(
                {"load_in_4bit": True}, weight_bytes=nbytes, host_bytes=0
            )

    def _batches_of(self, step: _Step, size: int) -> _Step:
        rows = step.setup.batch_size or 1
        return step.changed(
            {"batch_size": size, "accumulate": step.setup.accumulate * rows // size},
            batch_bytes=step.batch_bytes * size // rows,
            host_bytes=0,
        )

    def _smaller_batches(self, step: _Step) -> Iterator[_Step]:
        for size in reversed(_divisors(step.setup.batch_size or 1)[:-1]):
            yield self._batches_of(step, size)

    def _more_cards(self, step: _Step) -> Iterator[_Step]:
        """They share the step's batches, or else its samples, as far as those go."""
        setup, anatomy = step.setup, self._anatomy
        if why_not_sharded(self._trials.source, setup):
            return
        gathered_bytes = _GATHERED * anatomy.layer_bytes + sum(anatomy.outside_bytes)
        gathered_bytes *= setup.cards == 1
        own, cards = step, 2 ** setup.cards.bit_length()
        while (
            cards <= MOST_CARDS
            and own.state_bytes > _THIN_SHARDS * self._trials.limit_bytes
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

    def _host(self, step: _Step) -> Iterator[_Step]:
        nbytes = step.state_bytes + step.gradient_bytes
        # FSDP2's state stays where it is.
        moves = nbytes > _FILLED * self._trials.limit_bytes
        if moves and step.setup.cards > 1:
            return
        guess = host_for_state(nbytes * moves + step.batch_bytes)
        for nbytes in sorted({step.host_bytes or guess, max(step.host_bytes, guess)}):
            unit = 2**30 if nbytes >= 2**30 else 2**20
            if (step.setup.host or 0) < nbytes <= _MOST_HOST_BYTES:
                yield step.changed({"host": math.ceil(nbytes / unit) * unit})

    def _first_to_fit(self, steps: list[_Step]) -> Change | _Step | None:
        """Or else the greatest change of its kind, for another kind to add to."""
        limit_bytes = self._trials.limit_bytes
        possible = [x for x in steps if x.least_bytes <= limit_bytes]
        likely = [x for x in possible if x.likely_bytes <= _FILLED * limit_bytes]
        last = steps[-1] if steps else None
        for step in likely[:2] or possible[-1:]:
            if (outcome := self._try(step)) is None:
                return None
            if outcome.fits:
                return self._change(step, outcome)
            last = self._as_seen(step, outcome) if step is last else last
        return last

    def to_fit(self) -> list[Change]:
        """Those that keep the result come first, and among equals the fastest."""
        # These make the state smaller, and no two of them gain more than one.
        fixed: list[Kind] = [self._eight_bits, self._lora, self._four_bits]
        sized: list[Kind] = [self._smaller_batches, self._more_cards, self._host]
        found: dict[frozenset[Kind], Change] = {}

        def attempt(step: _Step, *kinds: Kind) -> _Step | None:
            """Add the last kind to ``step``, unless fewer changes are enough."""
            used = frozenset([*kinds, *[self._lora] * (self._four_bits in kinds)])
            if any(enough <= used for enough in found):
                return None
            if isinstance(result := self._first_to_fit([*kinds[-1](step)]), Change):
                found[used] = result
                return None
            return result

        failed = {kind: attempt(self._step, kind) for kind in (*fixed, *sized)}
        pairs = *itertools.product(fixed, sized), *itertools.combinations(sized, 2)
        for first, second in pairs:
            if step := failed[first]:
                attempt(step, first, second)
        return sorted(found.values(), key=_rank)

    def _keeping_more(self, step: _Step, room_bytes: int) -> float:
        """The speedup if ``step`` has so much more room, and recomputes less in proportion."""
        outcome = self._outcome
        saved_bytes, wanted_bytes = outcome.saved_bytes
        if saved_bytes >= wanted_bytes:
            return 1
        scale = (step.setup.batch_size or 1) / (self._step.setup.batch_size or 1)
        lacking = 1 - min((saved_bytes + room_bytes) / (scale * wanted_bytes), 1)
        recomputing = outcome.slowdown - outcome.waiting
        left = recomputing * lacking / (1 - saved_bytes / wanted_bytes)
        return (1 + outcome.slowdown) / (1 + outcome.waiting + left)

    def _in_half_precision(self, step: _Step) -> Iterator[tuple[float, _Step]]:
        card, setup = self._trials.choice.card, step.setup
        is_quantized = setup.load_in_4bit or self._trials.source.quantization
        is_narrow = any(x.nbytes for x in self._anatomy.narrow)
        if not (is_narrow or setup.autocast or is_quantized):
            dtype = torch.bfloat16 if card.capability >= 80 else torch.float16
            yield (
                math.sqrt(card.float16 / card.float32),
                step.changed({"autocast": dtype}),
            )

    def _recomputing_less(self, step: _Step) -> Iterator[tuple[float, _Step]]:
        # With accumulation, gradients are alive beside every batch but the first.
        nbytes = step.batch_bytes - step.gradient_bytes * (step.setup.accumulate == 1)
        smaller = [
            (self._keeping_more(own, nbytes - own.batch_bytes), own)
            for own in self._smaller_batches(step)
        ]
        # Of those that gain alike, the largest.
        yield from sorted(smaller, key=lambda x: -round(x[0], 2))[:1]
        for own in self._eight_bits(step):
            yield self._keeping_more(own, step.state_bytes - own.state_bytes), own

    def _idling_less(self, step: _Step) -> Iterator[tuple[float, _Step]]:
        """The update, communication and small kernels take as long for more samples."""
        setup, outcome, rows = step.setup, self._outcome, step.setup.batch_size
        time, batches = outcome.time, setup.accumulate
        yield (
            _speedup(time.update / time.total, _MORE_SAMPLES),
            step.changed({"accumulate": _MORE_SAMPLES * batches}),
        )
        free_bytes = (
            _ROOMY * self._trials.limit_bytes - step.state_bytes - step.gradient_bytes
        )
        most = min(free_bytes / max(outcome.saved_bytes[1], 1), _MORE_SAMPLES)
        if not rows or most < 2 or rows * (setup.seq_len or 1) * most > MOST_TOKENS:
            return
        if (factor := max(n for n in _divisors(batches) if n <= most)) > 1:
            larger = self._batches_of(step, rows * factor)
        else:
            factor = 2 ** int(math.log2(most))
            larger = step.changed({"batch_size": rows * factor})
        device = describe_card(self._trials.choice.card)
        rate = device.flops_in(setup.autocast or setup.dtype or torch.float32)
        # Backward takes twice forward's FLOPs, or as many if the weights are frozen.
        passes = 2 + step.trained.nbytes / step.weight_bytes
        busy = batches * passes * outcome.forward_flops / (_BUSY * rate)
        yield _speedup(max(1 - busy / time.total, 0), factor), larger

    def _repeated(self, step: _Step) -> Outcome | None:
        """More of the same batches need no trial, if their gradients have room to wait."""
        old, outcome, nbytes = self._step.setup, self._outcome, step.gradient_bytes
        if step.options.keys() != {"accumulate"} or old.host:
            return None
        if outcome.peak_bytes + nbytes > _ROOMY * self._trials.limit_bytes:
            return None
        # An addition reads two gradients and writes one.
        device = describe_card(self._trials.choice.card)
        adding = 3 * nbytes / device.memory_bandwidth
        adding += self._anatomy.trained_tensors * device.launch_seconds
        seconds = outcome.seconds._replace(adding=outcome.seconds.adding or adding)
        peak = outcome.lowest.peak
        peak = peak._replace(nbytes=peak.nbytes + nbytes * (old.accumulate == 1))
        return outcome._replace(
            lowest=outcome.lowest._replace(peak=peak),
            peak_bytes=outcome.peak_bytes + nbytes,
            time=step_time(seconds, step.setup, self._anatomy, self._trials.choice),
        )

    def to_hasten(self) -> list[Change]:
        """At most one."""
        speed = self._step.setup.samples / self._outcome.time.total
        kinds = self._in_half_precision, self._recomputing_less, self._idling_less
        promising = (
            x for kind in kinds for x in kind(self._step) if x[0] >= _PROMISING
        )
        for _, step in sorted(promising, key=lambda x: -x[0])[:2]:
            if (outcome := self._repeated(step) or self._try(step)) and outcome.fits:
                change = self._change(step, outcome)
                if change.samples_per_second >= _MUCH_FASTER * speed:
                    return [change]
        return []


def _rank(change: Change) -> tuple[bool, bool, float]:
    """A larger batch on more cards changes the result least."""
    is_other_training = not _OTHER_TRAINING.isdisjoint(change.options)
    return not change.keeps_result, is_other_training, -change.samples_per_second
