"""What ``estimate`` returns, as text and as JSON."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from torch._dynamo.memory_limit.report import columns
from torch._functorch._activation_checkpointing.summary import format_bytes


_RIVALS = {
    "nothing": "with nothing done",
    "checkpointing": "with checkpointing",
    "expert": "with the expert",
}


@dataclasses.dataclass(frozen=True)
class Cost:
    peak_bytes: int
    # Of the step's forward and backward passes, and of all waiting for the link.
    seconds: float


@dataclasses.dataclass(frozen=True)
class Change:
    # Arguments of ``estimate``.
    options: dict[str, Any]
    lowest_bytes: int


def options_text(options: Mapping[str, Any]) -> str:
    """As on the command line."""
    words = []
    for name, value in options.items():
        words.append(f"--{name.replace('_', '-')}")
        if name == "host":
            words.append(format_bytes(value).replace(" ", "").replace(".0", ""))
        elif value is not True:
            words.append(str(value))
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
    model: str
    card: str
    card_bytes: int
    # The step, in words.
    step: str
    # The size that was searched for, if any.
    found: str | None
    # None for a rival that cannot take this model.
    rivals: dict[str, Cost | None]
    changes: list[Change]
    table: str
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

    def __str__(self) -> str:
        lines = [self._verdict()]
        if self.found and self.fits:
            size = options_text({self.found: getattr(self, self.found)})
            lines.append(f"The largest that fits is {size}.")
        lines += [f"{self.model}: {self.step}.", *self.notes, "", self.table, ""]
        rows: list[tuple[str, ...]] = [("the same step, eager", "peak", "time")]
        for name, cost in self.rivals.items():
            figures = "n/a", "n/a"
            if cost:
                figures = format_bytes(cost.peak_bytes), _seconds_text(cost.seconds)
            rows.append((f"  {_RIVALS[name]}", *figures))
        own = format_bytes(self.peak_bytes), _seconds_text(self.seconds)
        label = "under the limit" if self.fits else "on the leanest plans"
        lines += columns([*rows, (label, *own)])
        if self.changes:
            rows = [
                (f"  {options_text(x.options)}", format_bytes(x.lowest_bytes))
                for x in self.changes
            ]
            lines += ["", *columns([("it would fit with", "lowest peak"), *rows])]
        elif not self.fits:
            lines += [
                "",
                "No smaller batch, host memory, LoRA or number of cards is enough by itself.",
            ]
        return "\n".join(lines)
