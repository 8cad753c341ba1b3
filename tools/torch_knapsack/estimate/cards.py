"""Finds the card that a name or a size stands for, and knows what it cannot run."""

import contextlib
import re
from typing import NamedTuple

import torch
from torch._functorch._activation_checkpointing.cards import Card, CARDS
from torch._functorch._activation_checkpointing.summary import format_bytes
from torch.utils.memory_limit import read_limit
from .arguments import with_unit
from .setup import EstimateError, Setup


# What CUDA's context and libraries take of a card.
_CONTEXT_BYTES = 600 * 2**20
# The words that a card is sold with, where CUDA's name lacks them.
_SOLD_AS = {
    "Tesla T4": "16GB",
    "NVIDIA L4": "24GB",
    "NVIDIA A10": "24GB",
    "NVIDIA A10G": "24GB",
    "NVIDIA A40": "48GB",
    "NVIDIA L40": "48GB",
    "NVIDIA L40S": "48GB",
    "NVIDIA RTX A6000": "48GB",
    "NVIDIA RTX 6000 Ada Generation": "48GB",
    **{name: "96GB" for name in CARDS if "PRO 6000" in name},
    "NVIDIA GeForce RTX 3060": "12GB",
    "NVIDIA GeForce RTX 3090": "24GB",
    "NVIDIA GeForce RTX 4070": "12GB",
    "NVIDIA GeForce RTX 4080": "16GB",
    "NVIDIA GeForce RTX 4090": "24GB",
    "NVIDIA GeForce RTX 5080": "16GB",
    "NVIDIA GeForce RTX 5090": "32GB",
    "NVIDIA H20": "96GB SXM",
    "NVIDIA H800": "80GB SXM",
    "NVIDIA H100 PCIe": "80GB",
    "NVIDIA H100 80GB HBM3": "SXM",
    "NVIDIA H100 NVL": "94GB",
    "NVIDIA GH200 480GB": "96GB",
    "NVIDIA H200": "141GB SXM",
    "NVIDIA H200 NVL": "141GB",
    "NVIDIA B200": "180GB SXM",
    "NVIDIA B300 SXM6 AC": "288GB",
}
# These are also made with 8 GB, of which CUDA reports so many GiB.
_TWO_SIZES = {"NVIDIA GeForce RTX 4060 Ti": 7.6, "NVIDIA GeForce RTX 5060 Ti": 7.5}
_MODELS = {name: card for name, card in CARDS.items() if name not in _TWO_SIZES}
for _name, _gib in _TWO_SIZES.items():
    _MODELS[f"{_name} 8GB"] = CARDS[_name]._replace(memory_gib=_gib)
    _MODELS[f"{_name} 16GB"] = CARDS[_name]
# NVLink's GB/s in one direction. Any other card is taken to have no bridge.
_NVLINK = {
    "V100-SXM2": 150,
    "A100-SXM4": 300,
    "H800": 200,
    "H20$|H100 80GB|GH200|H200$": 450,
    "B[23]00": 900,
}
# A bare size has the speed of the nearest of these.
_USUAL = (
    "NVIDIA GeForce RTX 4060 Ti 8GB",
    "NVIDIA GeForce RTX 4070",
    "NVIDIA GeForce RTX 4080",
    "NVIDIA GeForce RTX 4090",
    "NVIDIA GeForce RTX 5090",
    "NVIDIA A100-SXM4-40GB",
    "NVIDIA L40S",
    "NVIDIA H100 80GB HBM3",
    "NVIDIA RTX PRO 6000 Blackwell Server Edition",
    "NVIDIA H200",
    "NVIDIA B200",
    "NVIDIA B300 SXM6 AC",
)
# A name means the usual form of its card, unless it has one of these.
_OTHER_FORMS = {"pcie", "nvl", "server", "max"}
# Without these it would be another card.
_NEEDED = {"ti", "pro", "ada"}
_SPELLINGS = {
    r"nvidia|geforce|tesla|rtx|gpu": " ",
    r"sxm(\d(?!\d)|\d(?=\d\d))?": " sxm ",
    r"(?<=\d)(ti|ada)|pro(?=\d)|max(?=q)": r" \g<0> ",
    r"pci-?e|nvl|hbm3": lambda match: f" {match[0].replace('-', '')} ",
    r"(?<=[abv]100|h[128]00)(?=\d)": " ",
    r"(?<![a-z\d])(\d{2,3}|8)(\s*g(i?b)?)?(?![a-z\d])": r"\1gb",
    r"(?<![a-z\d])([abhltv]|gh)[\s_-](\d+)(gb)?": r"\1\2",
}


class Choice(NamedTuple):
    name: str
    card: Card
    total_bytes: int
    # The card whose speed a bare size has.
    like: str | None = None

    @property
    def nvlink_bandwidth(self) -> float:
        name = self.like or self.name
        return next((1e9 * n for x, n in _NVLINK.items() if re.search(x, name)), 0)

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
    return int(_MODELS[name].memory_gib * 2**30)


def _listed(names: list[str]) -> str:
    return "".join(f"\n  {x} ({format_bytes(_total_bytes(x))})" for x in names)


def _of_size(nbytes: int) -> Choice:
    like = min(_USUAL, key=lambda name: abs(_total_bytes(name) - nbytes))
    name = f"{format_bytes(nbytes)} at the speed of {like}"
    return Choice(name, _MODELS[like], nbytes, like)


def find_card(text: str | int) -> Choice:
    if isinstance(size := with_unit(text), int) or size.strip().lower().endswith("b"):
        with contextlib.suppress(ValueError):
            return _of_size(read_limit(size)[0])
    asked = _words(str(text))
    words = {name: _words(f"{name} {_SOLD_AS.get(name, '')}") for name in _MODELS}
    found = [x for x in _MODELS if asked and asked <= words[x]]
    if len(usual := [x for x in found if not words[x] & _OTHER_FORMS - asked]) == 1:
        found = usual
    found = [x for x in found if not words[x] & _NEEDED - asked]
    if len(found) == 1 and not all(word.endswith("gb") for word in asked):
        return Choice(found[0], _MODELS[found[0]], _total_bytes(found[0]))
    problem = "could be several cards" if found[1:] else "is no card that is known"
    raise EstimateError(
        f"--card: {text!r} {problem}. Give a size such as 24GiB, or one of:"
        + _listed(found if found[1:] else list(_MODELS))
    )


def check_runs(choice: Choice, setup: Setup) -> None:
    if torch.bfloat16 in (setup.dtype, setup.autocast) and choice.card.capability < 80:
        advice = "--autocast float16"
        if setup.dtype == torch.bfloat16:
            advice = (
                f"--dtype float16 to train adapters, or else --dtype float32 {advice}"
            )
        raise EstimateError(
            f"Inductor does not compile bfloat16 on the {choice.name}, so a limit refuses "
            f"it. Pass {advice}."
        )


def notes_on(choice: Choice) -> list[str]:
    if choice.like:
        return [f"A size is no card, so the times are those of the {choice.like}."]
    if choice.card.capability < 75:
        return [
            "This card needs a build of PyTorch for CUDA 12.6. CUDA 13 has no kernels for it."
        ]
    return []
