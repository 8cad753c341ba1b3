"""Finds the card that a name or a size stands for."""

import contextlib
import re
from typing import NamedTuple

from torch._functorch._activation_checkpointing.cards import Card, CARDS
from torch._functorch._activation_checkpointing.summary import format_bytes
from torch.utils.memory_limit import read_limit
from .setup import EstimateError


# What CUDA's context and libraries take of a card.
_CONTEXT_BYTES = 600 * 2**20
# The memory that a card is sold as having, and its form, where CUDA's name has neither.
_SOLD_AS = {
    "Tesla T4": "16GB",
    "NVIDIA L4": "24GB",
    "NVIDIA A10G": "24GB",
    "NVIDIA L40S": "48GB",
    "NVIDIA GeForce RTX 3090": "24GB",
    "NVIDIA GeForce RTX 4090": "24GB",
    "NVIDIA GeForce RTX 5090": "32GB",
    "NVIDIA H100 PCIe": "80GB",
    "NVIDIA H100 80GB HBM3": "SXM",
    "NVIDIA H100 NVL": "94GB",
    "NVIDIA H200": "141GB SXM",
    "NVIDIA H200 NVL": "141GB",
    "NVIDIA B200": "180GB SXM",
}
# A name means the usual form of its card, unless it has one of these.
_OTHER_FORMS = {"pcie", "nvl"}
_SPELLINGS = {
    r"nvidia|geforce|tesla|rtx|gpu": " ",
    r"sxm(\d(?!\d)|\d(?=\d\d))?": " sxm ",
    r"pci-?e|nvl|hbm3": lambda match: f" {match[0].replace('-', '')} ",
    r"(?<=[ab]100|h[12]00)(?=\d)": " ",
    r"(?<![a-z\d])(\d{2,3})(\s*g(i?b)?)?(?![a-z\d])": r"\1gb",
    r"(?<![a-z\d])([abhlt])[\s_-](\d+)(gb)?": r"\1\2",
}


class Choice(NamedTuple):
    name: str
    card: Card
    total_bytes: int

    @property
    def obtainable_bytes(self) -> int:
        """A size that is no real card's may be smaller than a context."""
        return max(self.total_bytes - _CONTEXT_BYTES, self.total_bytes * 9 // 10)


def _words(name: str) -> set[str]:
    name = name.lower()
    for pattern, spelling in _SPELLINGS.items():
        name = re.sub(pattern, spelling, name)
    return set(re.findall(r"[a-z\d]+", name))


def _total_bytes(name: str) -> int:
    return int(CARDS[name].memory_gib * 2**30)


def _listed(names: list[str]) -> str:
    return "".join(f"\n  {x} ({format_bytes(_total_bytes(x))})" for x in names)


def _of_size(nbytes: int) -> Choice:
    """It has the speed of the card that is nearest in size, among those with bfloat16."""
    modern = [name for name in reversed(CARDS) if CARDS[name].capability >= 80]
    like = min(modern, key=lambda name: abs(_total_bytes(name) - nbytes))
    return Choice(f"{format_bytes(nbytes)} at the speed of {like}", CARDS[like], nbytes)


def find_card(text: str | int) -> Choice:
    if isinstance(text, int) or text.strip().lower().endswith("b"):
        with contextlib.suppress(ValueError):
            return _of_size(read_limit(text)[0])
    asked = _words(str(text))
    words = {name: _words(f"{name} {_SOLD_AS.get(name, '')}") for name in CARDS}
    found = [name for name in CARDS if asked and asked <= words[name]]
    if len(usual := [x for x in found if not words[x] & _OTHER_FORMS - asked]) == 1:
        found = usual
    if len(found) == 1 and not all(word.endswith("gb") for word in asked):
        return Choice(found[0], CARDS[found[0]], _total_bytes(found[0]))
    problem = "could be several cards" if found[1:] else "is no card that is known"
    raise EstimateError(
        f"--card: {text!r} {problem}. Give a size such as 24GiB, or one of:"
        + _listed(found if found[1:] else list(CARDS))
    )
