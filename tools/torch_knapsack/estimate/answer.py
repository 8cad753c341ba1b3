"""What ``estimate`` returns, as text and as JSON."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

from torch._dynamo.memory_limit.report import columns
from torch._functorch._activation_checkpointing.summary import format_bytes
from .setup import dtype_name


_RIVALS = {
    "nothing": "with nothing done",
    "checkpointing": "with checkpointing",
    "expert": "with the expert",
    "compiled_expert": "with the compiled expert",
}


@dataclasses.dataclass(frozen=True)
class Cost:
    peak_bytes: int
    # Of a whole step, with the optimizer's.
    seconds: float


@dataclasses.dataclass(frozen=True)
class Change:
    # Arguments of ``estimate``.
    options: dict[str, Any]
    lowest_bytes: int
    seconds: float
    # On all cards together.
    samples_per_second: float
    # Whether training takes the same steps with it, but for rounding.
    keeps_result: bool


def size_text(nbytes: int) -> str:
    """Exactly, in the largest unit that allows it."""
    units = ("GiB", 2**30), ("GB", 10**9), ("MiB", 2**20), ("MB", 10**6), ("B", 1)
    return next(f"{nbytes // n}{unit}" for unit, n in units if nbytes % n == 0)


def options_text(options: Mapping[str, Any]) -> str:
    """As on the command line."""
    words = []
    for name, value in options.items():
        words.append(f"--{name.replace('_', '-')}")
        if name == "host":
            words.append(size_text(value))
        elif value is not True:
            words.append(dtype_name(value))
    return " ".join(words)


def _seconds_text(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.1f} ms"


@dataclasses.dataclass(frozen=True)
class Estimate:
    """All of it is predicted. Printing it gives what the command prints."""

    fits: bool
    # Under the limit if the step fits, and otherwise the lowest.
    peak_bytes: int
    # On the leanest plans.
    lowest_bytes: int
    limit_bytes: int
    batch_size: int | None
    seq_len: int | None
    # The share that the plans add to the compiled graphs' time.
    slowdown: float
    seconds: float
    # On all cards together. Only a step of text has tokens.
    samples_per_second: float
    tokens_per_second: float | None
    # The most by which such times have been off, as a share.
    time_error: float
    model: str
    card: str
    card_bytes: int
    # The step, in words.
    step: str
    # The size that was searched for, if any.
    found: str | None
    # None for a rival that cannot take this model.
    rivals: dict[str, Cost | None]
    # By a rival's name, the trainer that runs a step so unless it is told otherwise.
    defaults: dict[str, str]
    # Those with which it would fit, or else one that would make it much faster.
    changes: list[Change]
    faster: list[Change]
    table: str
    script: str
    notes: list[str]

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2)

    def _verdict(self) -> str:
        limit = format_bytes(self.limit_bytes)
        if not self.fits:
            lowest = format_bytes(self.lowest_bytes)
            is_near = self.lowest_bytes <= self.limit_bytes
            return (
                f"Does not fit: the lowest peak is {lowest}, "
                f"{'too near' if is_near else 'over'} the limit of {limit}."
            )
        return (
            f"Fits: {format_bytes(self.peak_bytes)} under a limit of {limit}, with a "
            f"predicted slowdown of {self.slowdown:.0%}."
        )

    def _speed(self, samples_per_second: float) -> str:
        if self.tokens_per_second:
            return f"{samples_per_second * (self.seq_len or 1):,.0f} tokens/s"
        return (
            f"{samples_per_second:,.{2 if samples_per_second < 100 else 0}f} samples/s"
        )

    def _comparison(self) -> Iterator[str]:
        rows: list[tuple[str, ...]] = [("the same step", "peak", "time", "")]
        for name, cost in self.rivals.items():
            figures = "n/a", "n/a"
            if cost:
                figures = format_bytes(cost.peak_bytes), _seconds_text(cost.seconds)
            default = (
                f"{self.defaults[name]}'s default" if name in self.defaults else ""
            )
            rows.append((f"  {_RIVALS[name]}", *figures, default))
        own = format_bytes(self.peak_bytes), _seconds_text(self.seconds)
        label = "under the limit" if self.fits else "on the leanest plans"
        yield from columns([*rows, (label, *own, "")])
        if self.fits and (expert := self.rivals["compiled_expert"]):
            over = (
                ", which is over the limit"
                if expert.peak_bytes > self.limit_bytes
                else ""
            )
            yield (
                f"That is {expert.seconds / self.seconds:.2f} times the speed of the "
                f"compiled expert{over}."
            )

    def _advice(self) -> Iterator[str]:
        changes = self.changes or self.faster
        if not (changes or self.fits):
            yield "\nNo smaller batch, optimizer or weights, host or number of cards is enough, alone or with one other."
        if not changes:
            return
        head = "it would be faster with" if self.fits else "it would fit with"
        rows = [(head, "lowest peak", "speed", "result")]
        for change in changes:
            figures = (
                format_bytes(change.lowest_bytes),
                self._speed(change.samples_per_second),
            )
            result = "the same" if change.keeps_result else "another"
            rows.append((f"  {options_text(change.options)}", *figures, result))
        yield from ("", *columns(rows))

    def __str__(self) -> str:
        lines = [self._verdict()]
        if self.found and self.fits:
            size = options_text({self.found: getattr(self, self.found)})
            lines.append(f"The largest that fits is {size}.")
        lines.append(f"{self.model}: {self.step}.")
        if self.fits:
            lines.append(
                f"A step takes {_seconds_text(self.seconds)}, for "
                f"{self._speed(self.samples_per_second)}. Such times have been off by up "
                f"to {self.time_error:.0%}."
            )
        lines += [*self.notes, "", self.table, "", *self._comparison(), *self._advice()]
        return "\n".join([*lines, *(("", self.script) if self.fits else ())])
