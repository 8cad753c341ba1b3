"""Compiles as much of a Hugging Face trainer's loss as one graph can hold."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from accelerate.utils import convert_to_fp32
from transformers import PreTrainedModel, Trainer

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch_knapsack.training import Compiler, replaced
from torch_knapsack.trl_head import is_trls, planned_head


def _loss_alone(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    if not isinstance(output, dict):
        return (output[0],)
    return {"loss": output["loss"]} if "loss" in output else output


class _InsideDDP(nn.Module):
    """What a loss gets for its model while DDP's forward is already running."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def _has_trls_loss(trainer: Trainer) -> bool:
    """Whether the loss is TRL's own, or a subclass's that calls it."""
    function: Any = getattr(trainer.compute_loss, "__func__", None)
    return (
        is_trls(trainer)
        and function is not None
        and (
            function.__module__.startswith("trl.")
            or "compute_loss" in function.__code__.co_names
        )
    )


class CompiledLoss:
    """Takes the arguments of ``compute_loss``, and returns the loss alone."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._compute_loss = trainer, trainer.compute_loss
        self._compiler = Compiler(
            backend=trainer.args.torch_compile_backend or "inductor",
            mode=trainer.args.torch_compile_mode,
        )
        self._inside_ddp = functools.cache(_InsideDDP)
        for model in _models_of(trainer):
            _install_router_hooks(model)
        is_models_own = (
            getattr(trainer.compute_loss, "__func__", None) is Trainer.compute_loss
            and trainer.compute_loss_func is None
            and trainer.label_smoother is None
        )
        self._run = self._of_model if is_models_own else self._of_trainer
        if _has_trls_loss(trainer):
            self._run = functools.partial(self.in_trls_parts, self._compute_loss)

    def __call__(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return self._run(model, *args, **kwargs)

    def _of_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Wrappers such as DDP stay outside the graph, and so does mixed precision's.
        accelerator = self._trainer.accelerator
        inner = accelerator.unwrap_model(model, keep_torch_compile=False)
        original = getattr(inner, "_original_forward", None)
        forward = original or inner.forward

        def compiled_forward(*args: Any, **kwargs: Any) -> Any:
            compiled = self._compiler(_loss_alone, model.training)
            if original is None:
                return compiled(forward, args, kwargs)
            with accelerator.autocast():
                return convert_to_fp32(compiled(forward, args, kwargs))

        with replaced(inner, "forward", compiled_forward):
            return self._compute_loss(model, *args, **kwargs)

    def _of_trainer(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """The logits pass from the model to the trainer's code, so both are one graph."""

        def compiled(*arguments: Any) -> Any:
            with self._head():
                return self._compiler.calling(model.training)(*arguments)

        if not isinstance(model, DistributedDataParallel):
            return compiled(self._compute_loss, (model, *args), kwargs)

        # Dynamo breaks the graph at DDP's forward, so that has to go around the loss.
        def loss_as_forward() -> Any:
            stack.close()
            inside = self._inside_ddp(model.module)
            return compiled(self._compute_loss, (inside, *args), kwargs)

        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(model.module, "forward", loss_as_forward))
            return model()

    def in_trls_parts(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """
        Call a method of TRL's with each model's body and head compiled. Only hidden
        states and figures for each token pass between those and TRL's own code.
        """
        trainer = self._trainer
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._head())
            for model in _models_of(trainer):
                body = model.base_model
                if getattr(body.forward, "func", None) != self._run_body:
                    forward = functools.partial(self._run_body, body, body.forward)
                    stack.enter_context(replaced(body, "forward", forward))
            return function(*args, **kwargs)

    def _head(self) -> contextlib.AbstractContextManager[None]:
        if not is_trls(self._trainer):
            return contextlib.nullcontext()
        model: Any = self._trainer.model
        return planned_head(self._compiler, model.training)

    def _run_body(
        self, body: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        return self._compiler.calling(id(body), body.training)(forward, args, kwargs)


def _install_router_hooks(model: nn.Module) -> None:
    """A mixture would do so in its first forward, under a lock that breaks the graph."""
    # Not at the top, so that a release that lacks it gets to be refused by name.
    from transformers.utils import output_capturing

    for module in model.modules():
        if isinstance(module, PreTrainedModel) and module.base_model is module:
            if "router_logits" in (module._can_record_outputs or ()):
                output_capturing.maybe_install_capturing_hooks(module)


def _models_of(trainer: Trainer) -> Iterator[PreTrainedModel]:
    for root in (trainer.model, getattr(trainer, "ref_model", None)):
        yield from _outermost_models(root) if root is not None else ()


def _outermost_models(module: nn.Module) -> Iterator[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _outermost_models(child)


@contextlib.contextmanager
def without_checkpointing(model: nn.Module) -> Iterator[None]:
    """It would recompute every layer, whatever the limit leaves."""
    with contextlib.ExitStack() as stack:
        for owner in _outermost_models(model):
            flagged = [
                module
                for module in owner.modules()
                if getattr(module, "gradient_checkpointing", False)
            ]
            for module in flagged:
                stack.enter_context(replaced(module, "gradient_checkpointing", False))
            # Its hook on the embeddings would break the graph.
            if flagged and getattr(owner, "_require_grads_hooks", None):
                owner.disable_input_require_grads()
                stack.callback(owner.enable_input_require_grads)
        yield
