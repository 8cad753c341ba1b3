"""Puts a Hugging Face ``Trainer``, or one of TRL's, under a ``MemoryLimit``."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from accelerate.utils import DynamoBackend
from transformers import Trainer, TrainerCallback

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.memory_limit import MemoryLimit
from torch_knapsack.trainers.ddp import inside_ddp
from torch_knapsack.trainers.largest import first_shape, largest_batch
from torch_knapsack.trainers.planned import PlannedModel
from torch_knapsack.trainers.shadow import replaced
from torch_knapsack.trainers.steps import as_limit, LimitedSteps
from torch_knapsack.trainers.trl_head import check_head, is_trls, plain_head
from torch_knapsack.versions import check_libraries_of, check_version


__all__ = ["limit_memory"]

check_version("transformers")
check_version("accelerate")

_WRAPPED = (
    "training_step",
    "compute_loss",
    "prediction_step",
    "log",
    "_load_optimizer_and_scheduler",
)


def limit_memory(
    trainer: Trainer,
    limit: MemoryLimit | int | float | str,
    device: torch.device | str | None = None,
    *,
    strict: bool = True,
    host: int | float | str | None = None,
) -> MemoryLimit:
    """
    Run each of the trainer's optimizer steps under a limit, which is returned.

    Call it before ``trainer.train()``. It takes a ``MemoryLimit``, or the arguments of one. The
    model is compiled by layer, with the trainer's ``torch_compile_backend`` if it has one,
    and the limit takes the place of its gradient checkpointing. An evaluation keeps the
    limit too, unless it keeps whole logits. Saving sees the model as it was.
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
    memory_limit = as_limit(limit, device, strict, host, trainer.args.device)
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
        self._is_installed = False
        # From a batch's prediction until the trainer has taken what it keeps of that.
        self._prediction = contextlib.ExitStack()
        for name in ("train", "evaluate"):
            setattr(trainer, name, self._installed()(getattr(trainer, name)))

    @functools.cached_property
    def _model(self) -> PlannedModel:
        """It is made late: with model_init or a checkpoint, train() gets a new model."""
        models = self._trainer.model, getattr(self._trainer, "ref_model", None)
        return PlannedModel(
            [model for model in models if model is not None],
            backend=self._trainer.args.torch_compile_backend or "inductor",
            mode=self._trainer.args.torch_compile_mode,
        )

    @contextlib.contextmanager
    def _installed(self) -> Iterator[None]:
        trainer = self._trainer
        with contextlib.ExitStack() as stack:
            if not self._is_installed:  # train() evaluates.
                stack.enter_context(replaced(self, "_is_installed", True))
                stack.callback(vars(self).pop, "_model", None)
                # Accelerate would compile the whole model, with its logits among the outputs.
                plugin = trainer.accelerator.state.dynamo_plugin
                stack.enter_context(replaced(plugin, "backend", DynamoBackend.NO))
                for name in _WRAPPED:
                    original = getattr(trainer, name)
                    wrapper = getattr(self, f"_{name.lstrip('_')}")
                    own = functools.wraps(original)(
                        functools.partial(wrapper, original)
                    )
                    stack.enter_context(replaced(trainer, name, own))
                # An exception skips on_step_end.
                stack.push(self.steps)
            with self._prediction:
                yield

    @contextlib.contextmanager
    def _planning(self) -> Iterator[None]:
        """A trainer may call its model outside of ``compute_loss``, as GRPO's does."""
        with (
            plain_head() if is_trls(self._trainer) else contextlib.nullcontext(),
            self._model.installed(),
            self._model.deferring(),
        ):
            yield

    def _training_step(
        self, original: Any, model: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        model.train()  # A change of mode gives modules the forwards of other kernels.
        with self._planning():
            return original(model, *args, **kwargs)

    def _compute_loss(
        self, original: Any, model: Any, inputs: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not self.steps.is_open:
            return original(model, inputs, *args, **kwargs)
        planned = self._model
        planned.note_batch(first_shape(inputs) if model.training else ())

        def loss(model: Any) -> Any:
            if any(args[:1]) or kwargs.get("return_outputs"):
                # An evaluation goes on to reduce the logits, or to drop them.
                with planned.without_caches():
                    return original(model, inputs, *args, **kwargs)
            return planned.loss(original, model, inputs, *args, **kwargs)

        if isinstance(model, DistributedDataParallel) and model.training:
            return inside_ddp(model, planned, loss)
        return loss(model)

    def _prediction_step(
        self,
        original: Any,
        model: Any,
        inputs: Any,
        prediction_loss_only: bool,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        trainer = self._trainer
        self._prediction.close()
        keeps_little = (
            prediction_loss_only
            or trainer.preprocess_logits_for_metrics is not None
            or not self._model.has_head
        )
        generates = getattr(trainer.args, "predict_with_generate", False)
        if keeps_little and (prediction_loss_only or not generates):
            self._prediction.enter_context(self.steps.evaluating())
            self._prediction.enter_context(self._planning())
        return original(model, inputs, prediction_loss_only, *args, **kwargs)

    def _log(
        self, original: Any, logs: dict[str, float], *args: Any, **kwargs: Any
    ) -> None:
        if "loss" in logs:
            logs.update(self.steps.metrics())
        original(logs, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, original: Any, *args: Any) -> None:
        """Trainer reads all state at once, and on several ranks onto the card."""
        read = torch.load

        def mapped(path: Any, **options: Any) -> Any:
            return read(path, **options | {"map_location": "cpu", "mmap": True})

        with replaced(torch, "load", mapped if self.steps.limit._has_placed else read):
            original(*args)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        if largest := largest_batch(self._trainer):
            self._model.expect(largest)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.steps.close()
        self.steps.open()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.steps.close()

    # Another callback can end an epoch between the batches of a step.
    on_epoch_end = on_step_end

    def on_prediction_step(self, *args: Any, **kwargs: Any) -> None:
        self._prediction.close()
