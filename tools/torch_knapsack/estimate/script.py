"""The Python that trains a step as it was estimated, and how trainers' defaults differ."""

import textwrap

import torch
from torch._functorch._activation_checkpointing.summary import format_bytes
from .anatomy import Anatomy
from .answer import size_text
from .optimizers import OPTIMIZERS
from .setup import dtype_name, Setup
from .sources import Source
from .sources.source import Lines


# A default matters if it adds this share of the limit.
_MATTERS = 0.02
# bitsandbytes' state in 32 bits is so many times that in 8.
_WIDER = 4


def _module(path: str) -> str:
    parts = (f"[{x}]" if x.isdecimal() else f".{x}" for x in path.split(".") if x)
    return f"model{''.join(parts)}"


def _adapting(source: Source, setup: Setup, anatomy: Anatomy) -> list[str]:
    if source.adapter:
        return [
            f'model = peft.PeftModel.from_pretrained(model, "{source.adapter}", is_trainable=True)'
        ]
    targets = repr(anatomy.lora_targets).replace("'", '"')
    config = f"peft.LoraConfig(r={setup.lora}, target_modules={targets})"
    return [f"model = peft.get_peft_model(model, {config})"] if setup.lora else []


def _loss_of(lines: Lines, setup: Setup) -> str:
    if setup.compile == "layers":
        return f"LossByLayer({', '.join(filter(None, ('model', lines.loss_fn)))})"
    call = f"model({lines.arguments})"
    loss = f"({lines.loss_fn})({call})" if lines.loss_fn else f"{call}.loss"
    return f"torch.compile(lambda {lines.arguments}: {loss})".replace(
        "(loss_fn)", "loss_fn"
    )


def _placing(lines: Lines, setup: Setup, anatomy: Anatomy) -> list[str]:
    loss_of = f"loss_of = {_loss_of(lines, setup)}"
    if setup.cards == 1:
        return ["model = limit.place(model).train()", loss_of]
    stacks = "".join(f"*{_module(path)}.children(), " for path in anatomy.stacks)
    return [
        f"# Start it on {setup.cards} cards, with torchrun.",
        f"{loss_of}.train()",
        f"for module in ({stacks}loss_of):",
        "    fully_shard(module)",
    ]


def _loop(lines: Lines, setup: Setup) -> list[str]:
    loss, body = f"loss_of({lines.arguments})", []
    if "target" in (lines.loss_fn or ""):
        body.append('target = batch.pop("target")')
    if setup.autocast:
        body += [
            f'with torch.autocast("cuda", {setup.autocast}):',
            f"    loss = {loss}",
        ]
        loss = "loss"
    if setup.accumulate > 1:
        loss = f"({loss} / {setup.accumulate})"
    update, scaling = ["optimizer.step()"], []
    if setup.autocast == torch.float16:
        loss, update = (
            f"scaler.scale({loss})",
            ["scaler.step(optimizer)", "scaler.update()"],
        )
        scaling = ["scaler = torch.amp.GradScaler()"]
    body.append(f"{loss}.backward()")
    head = "for batch in loader:"
    if setup.accumulate > 1:
        head = f"for batches in zip(*[iter(loader)] * {setup.accumulate}):"
        body = ["for batch in batches:", *_indented(body)]
    step = ["with limit:", *_indented([*body, *update, "optimizer.zero_grad()"])]
    return [
        *scaling,
        f"# Each batch is on the card, and has {lines.batch}.",
        head,
        *_indented(step),
    ]


def _indented(lines: list[str]) -> list[str]:
    return [textwrap.indent(line, "    ") for line in lines]


def script(source: Source, setup: Setup, anatomy: Anatomy, limit: str) -> str:
    """It needs a ``loader``. ``limit`` is the size or the share that was asked for."""
    lines, optimizer = source.lines(setup), OPTIMIZERS[setup.optimizer]
    adapting = _adapting(source, setup, anatomy)
    packages = {"torch", optimizer.package, *lines.imports, *["peft"] * len(adapting)}
    imports = [f"import {', '.join(sorted(packages))}"]
    imports += ["from torch.distributed.fsdp import fully_shard"] * (setup.cards > 1)
    imports += ["from torch.utils.memory_limit import MemoryLimit"]
    imports += ["from torch_knapsack.by_layer import LossByLayer"] * (
        setup.compile == "layers"
    )
    host = f', host="{size_text(setup.host)}"' if setup.host else ""
    # CUDA's default, and a library's own, need no words.
    options = "".join(
        f", {k}={x}" for k, x in optimizer.options.items() if k != "foreach"
    )
    trained = "model.parameters()"
    if anatomy.trained != anatomy.weights:
        trained = f"[x for x in {trained} if x.requires_grad]"
    return "\n".join(
        [
            *imports,
            "",
            f'limit = MemoryLimit("{limit}"{host})',
            *lines.loading,
            *adapting,
            *_placing(lines, setup, anatomy),
            f"optimizer = {optimizer.path}({trained}{options})",
            *_loop(lines, setup),
        ]
    )


def differing_defaults(
    source: Source, setup: Setup, anatomy: Anatomy, limit_bytes: int
) -> list[str]:
    """Each with the bytes that it adds on a card, to weights, gradients and state alone."""
    optimizer, (frozen, trained) = OPTIMIZERS[setup.optimizer], anatomy.narrow
    widened_bytes = (2 + optimizer.copies) * trained.nbytes
    table_bytes = (_WIDER - 1) * optimizer.state_bytes(*anatomy.embeddings)
    found = {
        "TRL loads a model that is given by name in float32, which adds {}. Give it the "
        f'loaded model, or model_init_kwargs={{{{"dtype": "{dtype_name(setup.dtype)}"}}}}.': (
            source.has_trl * (frozen.nbytes + widened_bytes)
        ),
        "With bf16=True, Trainer's FSDP2 holds trained weights in float32, which adds {}.": (
            source.has_trainer * (setup.cards > 1) * widened_bytes
        ),
        "Trainer keeps an 8-bit optimizer's state for embeddings in 32 bits, which adds {}. "
        "Give it your own, as optimizers=(optimizer, None).": (
            source.has_trainer * optimizer.is_8bit * table_bytes
        ),
    }
    return [
        text.format(format_bytes(nbytes // setup.cards))
        for text, nbytes in found.items()
        if nbytes / setup.cards >= _MATTERS * limit_bytes
    ]
