"""Puts the answer to a question together."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._functorch._activation_checkpointing.summary import format_bytes
from torch_knapsack.errors import check_plot_path
from torch_knapsack.garbage import collecting_by_hand
from . import search
from .adapters import check_adapters
from .advice import ToFit
from .answer import Cost, Estimate, size_text
from .arguments import one_of, read_setup, read_size
from .cards import check_runs, Choice, find_card, notes_on
from .faster import ToHasten
from .script import differing_defaults, script
from .setup import dtype_name, EstimateError, Setup
from .sources import find_source, Source
from .speed import STEP_ERROR
from .training import counting_weights, why_not_sharded
from .trials import explained, Outcome, Trials


_CURVE_POINTS = 5


def _in_words(setup: Setup, source: Source) -> str:
    batch = f"{setup.batch_size} x {setup.seq_len} tokens"
    has_tokens = setup.seq_len and source.counts_tokens
    pixels = " x ".join(map(str, reversed(setup.image_size or ())))
    stored = source.quantization
    parts = {
        batch if has_tokens else f"a batch of {setup.batch_size}": setup.batch_size,
        f"{setup.frames} frames of {pixels}": setup.frames,
        f"images of {pixels}": pixels and not setup.frames,
        f"{setup.images} in each row": setup.images,
        f"{setup.seq_len} tokens of text": setup.seq_len and not has_tokens,
        f"{setup.accumulate} batches a step": setup.accumulate > 1,
        dtype_name(setup.dtype): setup.dtype,
        f"autocast to {dtype_name(setup.autocast)}": setup.autocast,
        f"{stored.bits if stored else 4}-bit weights": setup.load_in_4bit or stored,
        f"LoRA of rank {setup.lora}": setup.lora,
        "the adapter alone trains": source.adapter,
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


def _read_limit(limit: int | str, choice: Choice, notes: list[str]) -> tuple[int, str]:
    """Its bytes, and the words that give as many on the card."""
    nbytes, share = read_size(limit, "--limit", "the card")
    words = f"{100 * share:g}%" if share and not choice.like else None
    nbytes = nbytes or int(share * choice.total_bytes)
    if nbytes > choice.obtainable_bytes:
        notes.append("The limit is lowered to what the card has beside CUDA's context.")
    nbytes = min(nbytes, choice.obtainable_bytes)
    return nbytes, words or size_text(nbytes if nbytes < 2**30 else nbytes >> 20 << 20)


def _completed(source: Source, setup: Setup, choice: Choice) -> Setup:
    check_adapters(source, setup)
    is_whole = setup.compile == "whole"
    reason = "--compile whole" if is_whole else why_not_sharded(source, setup)
    if setup.cards > 1 and reason:
        raise EstimateError(f"--cards does not work with {reason}")
    with explained(source), counting_weights(source), torch.random.fork_rng(devices=()):
        setup = source.complete(setup)
    check_runs(choice, setup)
    return setup


def _answer(
    trials: Trials,
    setup: Setup,
    outcome: Outcome,
    limit: str,
    found: str | None,
    notes: list[str],
) -> Estimate:
    source, anatomy, step = trials.source, outcome.anatomy, (trials, setup, outcome)
    speed = setup.samples / outcome.time.total
    defaults = {"nothing": "Trainer"} if source.has_trainer else {}
    if outcome.fits:
        notes = notes + differing_defaults(source, setup, anatomy, trials.limit_bytes)
    return Estimate(
        fits=outcome.fits,
        peak_bytes=outcome.peak_bytes,
        lowest_bytes=min(outcome.lowest.peak.nbytes, outcome.peak_bytes),
        limit_bytes=trials.limit_bytes,
        batch_size=setup.batch_size,
        seq_len=setup.seq_len,
        slowdown=outcome.slowdown,
        seconds=outcome.time.total,
        samples_per_second=speed,
        tokens_per_second=speed * setup.seq_len
        if setup.seq_len and source.counts_tokens
        else None,
        time_error=STEP_ERROR,
        model=source.name,
        card=trials.choice.name,
        card_bytes=trials.choice.total_bytes,
        step=_in_words(setup, source),
        found=found,
        notes=[*source.notes, *notes],
        rivals=outcome.rivals,
        defaults=defaults | ({"expert": "TRL"} if source.has_trl else {}),
        table=outcome.table,
        script=script(source, setup, anatomy, limit),
        changes=[] if outcome.fits else ToFit(*step).find(),
        # The largest size is the slowest, as whoever asks for it knows.
        faster=ToHasten(*step).find() if outcome.fits and not found else [],
    )


@collecting_by_hand()
def estimate(
    model: str | os.PathLike[str] | Callable[..., Any],
    card: str | int,
    *,
    batch_size: int | str | None = None,
    seq_len: int | str | None = None,
    image_size: int | str | None = None,
    images: int | str | None = None,
    frames: int | str | None = None,
    find: str | None = None,
    limit: int | str = "90%",
    host: int | str | None = None,
    dtype: str | torch.dtype | None = None,
    autocast: str | torch.dtype | None = None,
    optimizer: str = "adamw",
    accumulate: int | str = 1,
    lora: int | str | None = None,
    lora_modules: Sequence[str] = (),
    load_in_4bit: bool = False,
    cards: int | str = 1,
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
    setup = read_setup(
        image_size,
        dtype,
        autocast,
        optimizer,
        lora_modules,
        load_in_4bit,
        host,
        compile,
        batch_size=batch_size,
        seq_len=seq_len,
        images=images,
        frames=frames,
        accumulate=accumulate,
        lora=lora,
        cards=cards,
    )
    if find := one_of("find", find, ("batch-size", "seq-len")):
        find = find.replace("-", "_")
    if plot is not None:
        check_plot_path(Path(plot), EstimateError)
    notes = notes_on(choice := find_card(card))
    limit_bytes, limit_words = _read_limit(limit, choice, notes)

    source = find_source(model, trust_remote_code)
    setup = _completed(source, setup, choice)
    trials = Trials(source, choice, limit_bytes, progress)
    if find:
        setup, outcome = search.find(trials, setup, find, notes)
    else:
        outcome = trials.outcome(setup)
    answer = _answer(trials, setup, outcome, limit_words, find, notes)
    if plot is not None:
        from .plot import save

        try:
            save(answer, _curve(trials, setup, answer), Path(plot))
        except OSError as error:
            raise EstimateError(f"--plot: {error}") from error
    return answer
