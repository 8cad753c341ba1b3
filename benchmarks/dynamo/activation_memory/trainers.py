"""The loops of ``run.py loop`` that a library runs. Each returns its steps' losses."""

import contextlib
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch


TRL = "sft", "dpo", "grpo"
KINDS = "trainer", *TRL, "lightning", "accelerate"


class Job(NamedTuple):
    kind: str
    net: Any
    tokens: torch.Tensor
    # A pretrained model's. TRL then gets real text, in rows of the shape of ``tokens``.
    tokenizer: Any
    steps: int
    backend: str
    checkpoint: bool
    limit_bytes: int | None
    folder: str
    # Gives a context manager, which is also a decorator.
    measuring_step: Callable[[], Any]


def _settings(job: Job) -> dict[str, Any]:
    return {
        "max_steps": job.steps,
        "per_device_train_batch_size": len(job.tokens),
        "torch_compile_backend": None if job.backend == "eager" else job.backend,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
    }


def _train_hf(job: Job, trainer: Any) -> list[float]:
    import transformers

    from torch_knapsack.hf import limit_memory

    open_step = contextlib.ExitStack()

    class Begin(transformers.TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            open_step.enter_context(job.measuring_step())

    class End(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            open_step.close()

    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(Begin())
    if job.limit_bytes:
        limit_memory(trainer, job.limit_bytes)
    trainer.add_callback(End())
    trainer.train()
    # GRPO's loss is near zero by design, so its gradient's norm stands in.
    key = "grad_norm" if job.kind == "grpo" else "loss"
    return [row[key] for row in trainer.state.log_history if "loss" in row]


def _trainer(job: Job) -> list[float]:
    import transformers

    settings = transformers.TrainingArguments(
        job.folder, gradient_checkpointing=job.checkpoint, **_settings(job)
    )
    rows: Any = [{"input_ids": row, "labels": row} for row in job.tokens]
    return _train_hf(job, transformers.Trainer(job.net, settings, train_dataset=rows))


def _tokenizer_and_rows(job: Job) -> tuple[Any, list[list[int]]]:
    import tokenizers
    import transformers

    count, length = job.tokens.shape
    if job.tokenizer:  # The topics of Python's language reference.
        texts = (job.tokenizer(topics[name]).input_ids for name in sorted(topics))
        rows = [ids[:length] for ids in texts if len(ids) >= length]
        return job.tokenizer, rows[: count * job.steps]
    names = {f"w{i}": i for i in range(job.net.config.vocab_size)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(names, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token=f"w{len(names) - 1}",
        eos_token=f"w{len(names) - 2}",
    )
    return tokenizer, job.tokens.clamp(1000, len(names) - 3).tolist()


def _reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(ids) % 101 / 101 for ids in completion_ids]


def _trl(job: Job) -> list[float]:
    """With its defaults, checkpointing among them, but for bfloat16, which a CPU is slow in."""
    import datasets
    import trl

    tokenizer, rows = _tokenizer_and_rows(job)
    settings, length = _settings(job) | {"bf16": False}, len(rows[0])
    extra: dict[str, Any] = {}

    def text(ids: list[int]) -> str:
        return f" {tokenizer.decode(ids)} "

    if job.kind == "sft":
        data = [{"input_ids": ids} for ids in rows]
    elif job.kind == "dpo":  # The text as it goes on is chosen, and backward rejected.
        settings["per_device_train_batch_size"] = max(len(job.tokens) // 2, 1)
        parts = [(ids[: length // 4], ids[length // 4 :]) for ids in rows]
        data = [
            {"prompt": text(a).rstrip(), "chosen": text(b), "rejected": text(b[::-1])}
            for a, b in parts
        ]
        if job.tokenizer:  # Or the last step, which is counted, may be a new longest.
            settings["max_length"] = length
        else:
            extra["ref_model"] = type(job.net)(job.net.config)
    else:
        settings |= {"num_generations": len(job.tokens), "max_completion_length": 16}
        data = [{"prompt": text(ids[:-16])} for ids in rows]
        extra["reward_funcs"] = _reward
    trainer = getattr(trl, f"{job.kind.upper()}Trainer")(
        job.net,
        args=getattr(trl, f"{job.kind.upper()}Config")(job.folder, **settings),
        train_dataset=datasets.Dataset.from_list(data),
        processing_class=tokenizer,
        **extra,
    )
    return _train_hf(job, trainer)


def _lightning(job: Job) -> list[float]:
    import pytorch_lightning as pl

    from torch_knapsack.lightning import LimitMemory

    losses = []

    class Task(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = job.net

        def training_step(self, ids: torch.Tensor) -> torch.Tensor:
            loss = self.net(input_ids=ids, labels=ids).loss
            self.log("loss", loss)
            return loss

        def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
            losses.append(outputs["loss"].item())

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters())

    if job.limit_bytes:
        callbacks = [LimitMemory(job.limit_bytes, backend=job.backend)]
    else:
        callbacks = []
        if job.backend != "eager":
            job.net.compile(backend=job.backend)
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=callbacks,
    )
    epoch: Any = trainer.fit_loop.epoch_loop

    class Measure(pl.Callback):
        """It comes after the limit, so as to wrap that."""

        def setup(self, *args: Any, **kwargs: Any) -> None:
            epoch.advance = job.measuring_step()(epoch.advance)

    trainer.callbacks.append(Measure())  # type: ignore[attr-defined]
    trainer.fit(Task(), torch.utils.data.DataLoader([job.tokens] * job.steps, None))  # type: ignore[arg-type]
    return losses


def _accelerate(job: Job) -> list[float]:
    from accelerate import Accelerator

    from torch.utils.memory_limit import MemoryLimit

    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(
        job.net, torch.optim.AdamW(job.net.parameters())
    )
    limit = (
        MemoryLimit(job.limit_bytes) if job.limit_bytes else contextlib.nullcontext()
    )

    def loss_of(ids: torch.Tensor) -> torch.Tensor:
        return model(input_ids=ids, labels=ids).loss

    run = (
        loss_of
        if job.backend == "eager"
        else torch.compile(loss_of, backend=job.backend)
    )
    losses = []
    for _ in range(job.steps):
        with job.measuring_step(), limit:
            accelerator.backward(loss := run(job.tokens))
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def train(job: Job) -> list[float]:
    if job.kind in TRL:
        return _trl(job)
    if job.kind == "trainer":
        return _trainer(job)
    job.net.train()
    if job.checkpoint:
        job.net.gradient_checkpointing_enable()
    return _lightning(job) if job.kind == "lightning" else _accelerate(job)
