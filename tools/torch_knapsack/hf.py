"""Puts a Hugging Face ``Trainer`` under a ``MemoryLimit``."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from accelerate.utils import convert_to_fp32, DynamoBackend
from transformers import PreTrainedModel, Trainer, TrainerCallback

import torch
from torch.utils.memory_limit import MemoryLimit


__all__ = ["limit_memory"]


def limit_memory(
    trainer: Trainer,
    limit: int | float | str,
    device: torch.device | str | None = None,
    *,
    strict: bool = True,
) -> MemoryLimit:
    """
    Run each of the trainer's optimizer steps under a limit, which is returned.

    Call it before ``trainer.train()``. The arguments are those of ``MemoryLimit``. The
    model is compiled for training, with the trainer's ``torch_compile_backend`` if it
    has one. Evaluation and saving see the model as it was.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(
            f"expected a transformers.Trainer, got {type(trainer).__name__}"
        )
    if trainer.args.n_gpu > 1:
        raise ValueError(
            "limit_memory does not work with DataParallel, which Trainer uses when one "
            "process sees several GPUs. Start it with torchrun, or set CUDA_VISIBLE_DEVICES."
        )
    memory_limit = MemoryLimit(limit, device or trainer.args.device, strict=strict)
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, _LimitedSteps):
            callback.limit = memory_limit
            return memory_limit
    steps = _LimitedSteps(memory_limit)
    trainer.add_callback(steps)
    train = trainer.train

    @functools.wraps(train)
    def limited_train(*args: Any, **kwargs: Any) -> Any:
        # Accelerate would compile the whole model, with its logits among the outputs.
        plugin = trainer.accelerator.state.dynamo_plugin
        with (
            _replaced(plugin, "backend", DynamoBackend.NO),
            _replaced(trainer, "compute_loss", _compiled_compute_loss(trainer)),
            steps.open_step,  # An exception skips on_step_end.
        ):
            return train(*args, **kwargs)

    trainer.train = limited_train  # type: ignore[method-assign]
    return memory_limit


class _LimitedSteps(TrainerCallback):
    def __init__(self, limit: MemoryLimit) -> None:
        self.limit = limit
        self.open_step = contextlib.ExitStack()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.open_step.close()
        self.open_step.enter_context(self.limit)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.open_step.close()

    # Another callback can end an epoch between the batches of a step.
    on_epoch_end = on_step_end


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    own = vars(owner).copy()
    vars(owner)[name] = value
    try:
        yield
    finally:
        if name in own:
            vars(owner)[name] = own[name]
        else:
            del vars(owner)[name]


def _whole_output(forward: Callable[..., Any], inputs: tuple[Any, Any]) -> Any:
    return forward(*inputs[0], **inputs[1])


def _loss_alone(forward: Callable[..., Any], inputs: tuple[Any, Any]) -> Any:
    output = forward(*inputs[0], **inputs[1])
    if not isinstance(output, dict):
        return (output[0],)
    return {"loss": output["loss"]} if "loss" in output else output


def _compiled_compute_loss(trainer: Trainer) -> Callable[..., Any]:
    compute_loss = trainer.compute_loss
    needs_outputs = (
        getattr(compute_loss, "__func__", None) is not Trainer.compute_loss
        or trainer.compute_loss_func is not None
        or trainer.label_smoother is not None
    )
    compiled = torch.compile(
        _whole_output if needs_outputs else _loss_alone,
        backend=trainer.args.torch_compile_backend or "inductor",
        mode=trainer.args.torch_compile_mode,
    )
    for module in trainer.model.modules():  # type: ignore[union-attr]
        # Looking it up can log a warning, which would break the graph at the logits.
        if isinstance(module, PreTrainedModel) and module.can_generate():
            module.loss_function = module.loss_function

    @functools.wraps(compute_loss)
    def compute_compiled_loss(model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not (model.training and torch.is_grad_enabled()):
            return compute_loss(model, *args, **kwargs)
        # Wrappers such as DDP stay outside the graph, and so does mixed precision's.
        inner = trainer.accelerator.unwrap_model(model, keep_torch_compile=False)
        original = getattr(inner, "_original_forward", None)
        forward = original or inner.forward

        def compiled_forward(*args: Any, **kwargs: Any) -> Any:
            if original is None:
                return compiled(forward, (args, kwargs))
            with trainer.accelerator.autocast():
                return convert_to_fp32(compiled(forward, (args, kwargs)))

        with _replaced(inner, "forward", compiled_forward):
            return compute_loss(model, *args, **kwargs)

    return compute_compiled_loss
