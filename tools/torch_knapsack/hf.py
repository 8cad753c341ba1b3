"""Puts a Hugging Face ``Trainer``, or one of TRL's, under a ``MemoryLimit``."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from accelerate.utils import DynamoBackend
from transformers import Trainer, TrainerCallback

import torch
from torch.utils.memory_limit import MemoryLimit
from torch_knapsack.hf_loss import CompiledLoss, without_checkpointing
from torch_knapsack.training import LimitedSteps, replaced
from torch_knapsack.trl_head import check_head, is_trls
from torch_knapsack.versions import check_libraries_of, check_version


__all__ = ["limit_memory"]

check_version("transformers")
check_version("accelerate")


def limit_memory(
    trainer: Trainer,
    limit: int | float | str,
    device: torch.device | str | None = None,
    *,
    strict: bool = True,
    host: int | float | str | None = None,
) -> MemoryLimit:
    """
    Run each of the trainer's optimizer steps under a limit, which is returned.

    Call it before ``trainer.train()``. The arguments are those of ``MemoryLimit``. The
    loss is compiled, with the trainer's ``torch_compile_backend`` if it has one, and the
    model's gradient checkpointing is off meanwhile. An evaluation that needs only the
    loss keeps the limit too. Predictions and saving see the model as it was.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(
            f"expected a transformers.Trainer, got {type(trainer).__name__}"
        )
    check_libraries_of(trainer, trainer.model)
    if is_trls(trainer):
        check_head()
    if trainer.is_deepspeed_enabled:
        raise ValueError(
            "limit_memory does not work with DeepSpeed, whose engine keeps gradients and "
            "optimizer state in buffers of its own. Use DDP or FSDP2."
        )
    if trainer.args.n_gpu > 1:
        raise ValueError(
            "limit_memory does not work with DataParallel, which Trainer uses when one "
            "process sees several GPUs. Start it with torchrun, or set CUDA_VISIBLE_DEVICES."
        )
    memory_limit = MemoryLimit(
        limit, device or trainer.args.device, strict=strict, host=host
    )
    steps = LimitedSteps(memory_limit, trainer.is_local_process_zero())
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, _Limiter):
            callback.steps = steps
            break
    else:
        trainer.add_callback(_Limiter(trainer, steps))
    return memory_limit


class _Limiter(TrainerCallback):
    def __init__(self, trainer: Trainer, steps: LimitedSteps) -> None:
        self._trainer, self.steps = trainer, steps
        self._loss: CompiledLoss | None = None
        self._run = contextlib.ExitStack()
        self._drops_outputs = False
        for name in ("train", "evaluate"):
            setattr(trainer, name, self._installed()(getattr(trainer, name)))

    @contextlib.contextmanager
    def _installed(self) -> Iterator[None]:
        if self._loss is not None:  # train() evaluates.
            yield
            return
        trainer = self._trainer
        # Accelerate would compile the whole model, with its logits among the outputs.
        plugin = trainer.accelerator.state.dynamo_plugin
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(plugin, "backend", DynamoBackend.NO))
            stack.enter_context(replaced(self, "_loss", CompiledLoss(trainer)))
            for wrapper in (self._compute_loss, self._prediction_step, self._log):
                original = getattr(trainer, name := wrapper.__name__[1:])
                own = functools.wraps(original)(functools.partial(wrapper, original))
                stack.enter_context(replaced(trainer, name, own))
            # GRPO scores its completions outside of compute_loss.
            name = "_get_per_token_logps_and_entropies"
            if is_trls(trainer) and hasattr(trainer, name):
                own = functools.partial(self._score, getattr(trainer, name))
                stack.enter_context(replaced(trainer, name, own))
            # An exception skips on_step_end.
            with self._run, self.steps:
                yield

    def _compute_loss(
        self,
        original: Callable[..., Any],
        model: Any,
        inputs: Any,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        loss: Any = self._loss
        if self._drops_outputs and kwargs.pop("return_outputs", False):
            return loss(model, inputs, *args, **kwargs), {}
        if not self.steps.is_open or any(args[:1]) or kwargs.get("return_outputs"):
            return original(model, inputs, *args, **kwargs)
        return loss(model, inputs, *args, **kwargs)

    def _score(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._loss and self.steps.is_open and not torch.is_grad_enabled():
            return self._loss.in_trls_parts(original, *args, **kwargs)
        return original(*args, **kwargs)

    def _prediction_step(
        self,
        original: Any,
        model: Any,
        inputs: Any,
        prediction_loss_only: bool,
        **kwargs: Any,
    ) -> Any:
        if not prediction_loss_only:
            return original(model, inputs, prediction_loss_only, **kwargs)
        # Trainer's asks for the outputs, and drops them. Another's may read them.
        drops = getattr(original, "__func__", None) is Trainer.prediction_step
        with self.steps.evaluating(), replaced(self, "_drops_outputs", drops):
            return original(model, inputs, prediction_loss_only, **kwargs)

    def _log(
        self, original: Any, logs: dict[str, float], *args: Any, **kwargs: Any
    ) -> None:
        if "loss" in logs:
            logs.update(self.steps.metrics())
        original(logs, *args, **kwargs)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._run.close()
        self._run.enter_context(without_checkpointing(kwargs["model"]))

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.steps.close()
        self.steps.open()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.steps.close()

    # Another callback can end an epoch between the batches of a step.
    on_epoch_end = on_step_end
