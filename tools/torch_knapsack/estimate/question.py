"""Checks what is asked, and puts the answer together."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._functorch._activation_checkpointing.summary import format_bytes
from torch.utils.memory_limit import read_limit
from torch_knapsack.errors import check_plot_path, require
from . import search
from .answer import Cost, Estimate
from .cards import Choice, find_card
from .own_steps import FromFunction
from .setup import EstimateError, Setup, Source
from .training import OPTIMIZERS
from .trials import explained, Trials


_DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
}
_SPELLINGS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_CURVE_POINTS = 5


def _one_of(option: str, value: object, choices: Iterable[str]) -> Any:
    if value is None:
        return None
    word = str(value).strip().lower().removeprefix("torch.").replace("_", "-")
    if (word := _SPELLINGS.get(word, word)) not in choices:
        raise EstimateError(f"--{option}: {value!r} is none of {', '.join(choices)}")
    return word


def _check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if count is not None and (type(count) is not int or count < 1):
            option = name.replace("_", "-")
            raise EstimateError(f"--{option}: {count!r} is not a positive integer")


def _read_size(value: Any, option: str, whole: str) -> tuple[int, float]:
    try:
        return read_limit(value, option, whole)
    except ValueError as error:
        raise EstimateError(error) from None


def _host_bytes(host: int | str | None) -> int | None:
    nbytes, share = (None, 0) if host is None else _read_size(host, "--host", "a host")
    if share:
        raise EstimateError(
            "--host: give a size, as the card's machine is not this one"
        )
    return nbytes


def _source(model: Any, trust_remote_code: bool) -> Source:
    if callable(model) and not isinstance(model, torch.nn.Module):
        return FromFunction(model)
    if not isinstance(model, (str, os.PathLike)):
        raise EstimateError(
            "the model must be a name, a folder, or a function that makes the step, not "
            f"{type(model).__name__}"
        )
    name = str(model).strip()
    if ":" in name and "://" not in name and not Path(name).exists():
        return FromFunction(name)
    require("transformers", "A model from Hugging Face", EstimateError)
    from .hf_steps import FromConfig

    return FromConfig(re.sub(r"^https://[^/]+/|/$", "", name), trust_remote_code)


def _check_bfloat16(setup: Setup, choice: Choice) -> None:
    if torch.bfloat16 in (setup.dtype, setup.autocast) and choice.card.capability < 80:
        option = "--dtype" if setup.dtype == torch.bfloat16 else "--autocast"
        raise EstimateError(
            f"Inductor does not compile bfloat16 on the {choice.name}, so a limit refuses "
            f"it. Pass {option} float16."
        )


def _in_words(setup: Setup) -> str:
    def named(dtype: object) -> str:
        return str(dtype).removeprefix("torch.")

    batch = f"{setup.batch_size} x {setup.seq_len} tokens"
    parts = {
        batch if setup.seq_len else f"a batch of {setup.batch_size}": setup.batch_size,
        f"{setup.accumulate} batches a step": setup.accumulate > 1,
        named(setup.dtype): setup.dtype,
        f"autocast to {named(setup.autocast)}": setup.autocast,
        "4-bit weights": setup.load_in_4bit,
        f"LoRA of rank {setup.lora}": setup.lora,
        setup.optimizer: True,
        f"each of {setup.cards} cards": setup.cards > 1,
        "compiled whole" if setup.compile == "whole" else "compiled by layer": True,
    }
    return ", ".join(words for words, applies in parts.items() if applies)


def _curve(trials: Trials, setup: Setup, answer: Estimate) -> list[Cost]:
    """From the leanest plans to those that recompute nothing."""
    trials.progress("with no limit")
    free: Any = trials.under(setup, 1024 * answer.lowest_bytes)
    curve = [free, Cost(answer.peak_bytes, answer.seconds)]
    for index in range(1, _CURVE_POINTS + 1):
        share = (index / (_CURVE_POINTS + 1)) ** 2
        nbytes = int(answer.lowest_bytes * (1 - share) + free.peak_bytes * share)
        trials.progress(f"under {format_bytes(nbytes)}")
        curve.append(trials.under(setup, nbytes))
    return list(filter(None, curve))


def _limit_bytes(limit: int | str, choice: Choice, notes: list[str]) -> int:
    nbytes, share = _read_size(limit, "--limit", "the card")
    nbytes = nbytes or int(share * choice.total_bytes)
    if nbytes > choice.obtainable_bytes:
        notes.append("The limit is lowered to what the card has beside CUDA's context.")
    return min(nbytes, choice.obtainable_bytes)


def estimate(
    model: str | os.PathLike[str] | Callable[..., Any],
    card: str | int,
    *,
    batch_size: int | None = None,
    seq_len: int | None = None,
    find: str | None = None,
    limit: int | str = "90%",
    host: int | str | None = None,
    dtype: str | torch.dtype | None = None,
    autocast: str | torch.dtype | None = None,
    optimizer: str = "adamw",
    accumulate: int = 1,
    lora: int | None = None,
    lora_modules: Sequence[str] = (),
    load_in_4bit: bool = False,
    cards: int = 1,
    compile: str | None = None,
    trust_remote_code: bool = False,
    plot: str | os.PathLike[str] | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> Estimate:
    """
    Predict a training step on ``card`` under a ``MemoryLimit``.

    The arguments are the options of ``torch-knapsack estimate``, and ``model`` may also be
    the function itself. ``progress`` is told of each step that is tried. Bad input raises
    ``EstimateError``. Meanwhile no other thread may use PyTorch.
    """
    _check_counts(
        batch_size=batch_size,
        seq_len=seq_len,
        accumulate=accumulate,
        lora=lora,
        cards=cards,
    )
    setup = Setup(
        batch_size,
        seq_len,
        _DTYPES.get(_one_of("dtype", dtype, _DTYPES)),
        _DTYPES.get(_one_of("autocast", autocast, ("bfloat16", "float16"))),
        _one_of("optimizer", optimizer, OPTIMIZERS),
        accumulate,
        lora,
        tuple(name for x in lora_modules for name in x.replace(",", " ").split()),
        load_in_4bit,
        cards,
        _host_bytes(host),
        _one_of("compile", compile, ("layers", "whole")),
    )
    if (lora_modules or load_in_4bit) and not lora:
        option = "--load-in-4bit" if load_in_4bit else "--lora-modules"
        raise EstimateError(f"{option} needs --lora, such as --lora 16")
    if cards > 1 and (load_in_4bit or setup.compile == "whole"):
        option = "--load-in-4bit" if load_in_4bit else "--compile whole"
        raise EstimateError(f"--cards does not work with {option}")
    if find := _one_of("find", find, ("batch-size", "seq-len")):
        find = find.replace("-", "_")
    if plot is not None:
        check_plot_path(Path(plot), EstimateError)
    choice, notes = find_card(card), []
    limit_bytes = _limit_bytes(limit, choice, notes)

    source = _source(model, trust_remote_code)
    with explained(source), torch.random.fork_rng(devices=()):
        setup = source.complete(setup)
    _check_bfloat16(setup, choice)
    trials = Trials(source, choice, limit_bytes, progress)
    if find:
        setup, outcome = search.find(trials, setup, find, notes)
    else:
        outcome = trials.outcome(setup)
    answer = Estimate(
        fits=outcome.fits,
        peak_bytes=outcome.planned.peak_bytes,
        lowest_bytes=min(outcome.lowest.peak.nbytes, outcome.planned.peak_bytes),
        limit_bytes=limit_bytes,
        batch_size=setup.batch_size,
        seq_len=setup.seq_len,
        slowdown=outcome.slowdown,
        seconds=outcome.planned.seconds,
        model=source.name,
        card=choice.name,
        card_bytes=choice.total_bytes,
        step=_in_words(setup),
        found=find,
        rivals=outcome.rivals,
        changes=[] if outcome.fits else list(search.changes(trials, setup)),
        table=outcome.table,
        notes=[*source.notes, *notes],
    )
    if plot is not None:
        from .plot import save

        try:
            save(answer, _curve(trials, setup, answer), Path(plot))
        except OSError as error:
            raise EstimateError(f"--plot: {error}") from error
    return answer
