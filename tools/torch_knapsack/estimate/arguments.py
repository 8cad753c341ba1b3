"""Reads the arguments of ``estimate``, as people type them."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.utils.memory_limit import read_limit
from .optimizers import OPTIMIZERS
from .setup import EstimateError, MOST_CARDS, Setup


_DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
}
_SPELLINGS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_MULTIPLES = {"": 1, "k": 2**10, "m": 2**20}


def one_of(option: str, value: object, choices: Iterable[str]) -> Any:
    if value is None:
        return None
    word = str(value).strip().lower().removeprefix("torch.").replace("_", "-")
    known = {choice.replace("_", "-"): choice for choice in choices}
    if (word := _SPELLINGS.get(word, word)) not in known:
        listed = ", ".join(known.values())
        raise EstimateError(f"--{option}: {value!r} is none of {listed}")
    return known[word]


def _count(option: str, value: object) -> Any:
    """An integer, also as 8,192 or as 8k."""
    if value is None:
        return None
    pattern = r"\s*(\d+|\d{1,3}(?:[,_]\d{3})+)\s*([km]?)\s*"
    match = re.fullmatch(pattern, str(value).lower())
    if not (match and (count := int(match[1].replace(",", "")))):
        raise EstimateError(f"--{option}: {value} is not a positive integer")
    return count * _MULTIPLES[match[2]]


def _image_size(value: object) -> tuple[int, int] | None:
    """One side, or the width and the height. The result has the height first."""
    if value is None:
        return None
    sides = re.split(r"[x\u00d7*]", str(value).lower())
    if len(sides) > 2 or not all(side.strip().isdecimal() for side in sides):
        raise EstimateError(f"--image-size: {value!r} is not like 1024 or 1280x720")
    return _count("image-size", sides[-1]), _count("image-size", sides[0])


def with_unit(size: Any) -> Any:
    """24g is 24GiB, as for Docker and SLURM."""
    pattern = r"(?i)^(\s*[\d.]+\s*[mgt])\s*$"
    return re.sub(pattern, r"\1iB", size) if isinstance(size, str) else size


def read_size(value: Any, option: str, whole: str) -> tuple[int, float]:
    try:
        return read_limit(with_unit(value), option, whole)
    except ValueError as error:
        raise EstimateError(error) from None


def _host_bytes(host: int | str | None) -> int | None:
    nbytes, share = (None, 0) if host is None else read_size(host, "--host", "a host")
    if share:
        raise EstimateError(
            "--host: give a size, as the card's machine is not this one"
        )
    return nbytes


def read_setup(
    image_size: object,
    dtype: object,
    autocast: object,
    optimizer: object,
    lora_modules: Sequence[str],
    load_in_4bit: bool,
    host: int | str | None,
    compile: object,
    **counts: object,
) -> Setup:
    modules = [lora_modules] if isinstance(lora_modules, str) else lora_modules
    setup = Setup(
        image_size=_image_size(image_size),
        dtype=_DTYPES.get(one_of("dtype", dtype, _DTYPES)),
        autocast=_DTYPES.get(one_of("autocast", autocast, ("bfloat16", "float16"))),
        optimizer=one_of("optimizer", optimizer, OPTIMIZERS),
        lora_modules=tuple(x for own in modules for x in own.replace(",", " ").split()),
        load_in_4bit=load_in_4bit,
        host=_host_bytes(host),
        compile=one_of("compile", compile, ("layers", "whole")),
        **{name: _count(name.replace("_", "-"), x) for name, x in counts.items()},
    )
    if setup.cards > MOST_CARDS:
        raise EstimateError(
            f"--cards: {setup.cards:,} is more than the {MOST_CARDS:,} that are estimated"
        )
    return setup
