"""Finds a change that makes a step much faster."""

import math
from collections.abc import Iterator

import torch
from torch._functorch._activation_checkpointing.device import describe_card
from .answer import Change
from .changes import Changes, divisors, Step
from .setup import MOST_TOKENS
from .speed import step_time
from .trials import Outcome


# A step within this share leaves the allocator all that it may need.
_ROOMY = 0.85
# A change is much faster by this factor. One is tried if it is expected to gain the second.
_MUCH_FASTER, _PROMISING = 1.15, 1.12
_MORE_SAMPLES = 8
# The share of a large batch's time that its matmuls take.
_BUSY = 0.65


def _speedup(share: float, factor: int) -> float:
    """If so many times the samples do not make that share of the time longer."""
    return 1 / (1 - share + share / factor)


class ToHasten(Changes):
    def _keeping_more(self, step: Step, room_bytes: int) -> float:
        """The speedup if ``step`` has so much more room, and recomputes less in proportion."""
        outcome = self.outcome
        saved_bytes, wanted_bytes = outcome.saved_bytes
        if saved_bytes >= wanted_bytes:
            return 1
        scale = (step.setup.batch_size or 1) / (self.step.setup.batch_size or 1)
        lacking = 1 - min((saved_bytes + room_bytes) / (scale * wanted_bytes), 1)
        recomputing = outcome.slowdown - outcome.waiting
        left = recomputing * lacking / (1 - saved_bytes / wanted_bytes)
        return (1 + outcome.slowdown) / (1 + outcome.waiting + left)

    def _in_half_precision(self, step: Step) -> Iterator[tuple[float, Step]]:
        card, setup = self.trials.choice.card, step.setup
        is_quantized = setup.load_in_4bit or self.trials.source.quantization
        is_narrow = any(x.nbytes for x in self.anatomy.narrow)
        if not (is_narrow or setup.autocast or is_quantized):
            dtype = torch.bfloat16 if card.capability >= 80 else torch.float16
            yield (
                math.sqrt(card.float16 / card.float32),
                step.changed({"autocast": dtype}),
            )

    def _recomputing_less(self, step: Step) -> Iterator[tuple[float, Step]]:
        # With accumulation, gradients are alive beside every batch but the first.
        nbytes = step.batch_bytes - step.gradient_bytes * (step.setup.accumulate == 1)
        smaller = [
            (self._keeping_more(own, nbytes - own.batch_bytes), own)
            for own in self.smaller_batches(step)
        ]
        # Of those that gain alike, the largest.
        yield from sorted(smaller, key=lambda x: -round(x[0], 2))[:1]
        for own in self.eight_bits(step):
            yield self._keeping_more(own, step.state_bytes - own.state_bytes), own

    def _idling_less(self, step: Step) -> Iterator[tuple[float, Step]]:
        """The update, communication and small kernels take as long for more samples."""
        setup, outcome, rows = step.setup, self.outcome, step.setup.batch_size
        time, batches = outcome.time, setup.accumulate
        yield (
            _speedup(time.update / time.total, _MORE_SAMPLES),
            step.changed({"accumulate": _MORE_SAMPLES * batches}),
        )
        free_bytes = (
            _ROOMY * self.trials.limit_bytes - step.state_bytes - step.gradient_bytes
        )
        most = min(free_bytes / max(outcome.saved_bytes[1], 1), _MORE_SAMPLES)
        if not rows or most < 2 or rows * (setup.seq_len or 1) * most > MOST_TOKENS:
            return
        if (factor := max(n for n in divisors(batches) if n <= most)) > 1:
            larger = self.batches_of(step, rows * factor)
        else:
            factor = 2 ** int(math.log2(most))
            larger = step.changed({"batch_size": rows * factor})
        device = describe_card(self.trials.choice.card)
        rate = device.flops_in(setup.autocast or setup.dtype or torch.float32)
        # Backward takes twice forward's FLOPs, or as many if the weights are frozen.
        passes = 2 + step.trained.nbytes / step.weight_bytes
        busy = batches * passes * outcome.forward_flops / (_BUSY * rate)
        yield _speedup(max(1 - busy / time.total, 0), factor), larger

    def _repeated(self, step: Step) -> Outcome | None:
        """More of the same batches need no trial, if their gradients have room to wait."""
        old, outcome, nbytes = self.step.setup, self.outcome, step.gradient_bytes
        if step.options.keys() != {"accumulate"} or old.host:
            return None
        if outcome.peak_bytes + nbytes > _ROOMY * self.trials.limit_bytes:
            return None
        # An addition reads two gradients and writes one.
        device = describe_card(self.trials.choice.card)
        adding = 3 * nbytes / device.memory_bandwidth
        adding += self.anatomy.trained_tensors * device.launch_seconds
        seconds = outcome.seconds._replace(adding=outcome.seconds.adding or adding)
        peak = outcome.lowest.peak
        peak = peak._replace(nbytes=peak.nbytes + nbytes * (old.accumulate == 1))
        return outcome._replace(
            lowest=outcome.lowest._replace(peak=peak),
            peak_bytes=outcome.peak_bytes + nbytes,
            time=step_time(seconds, step.setup, self.anatomy, self.trials.choice),
        )

    def find(self) -> list[Change]:
        """At most one."""
        speed = self.step.setup.samples / self.outcome.time.total
        kinds = self._in_half_precision, self._recomputing_less, self._idling_less
        promising = (x for kind in kinds for x in kind(self.step) if x[0] >= _PROMISING)
        for _, step in sorted(promising, key=lambda x: -x[0])[:2]:
            if (outcome := self._repeated(step) or self.trial(step)) and outcome.fits:
                change = self.change(step, outcome)
                if change.samples_per_second >= _MUCH_FASTER * speed:
                    return [change]
        return []
