"""Puts a Lightning ``Trainer`` under a ``MemoryLimit``."""

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.memory_limit import MemoryLimit
from torch_knapsack.trainers.deferred import resolved
from torch_knapsack.trainers.planned import PlannedModel
from torch_knapsack.trainers.shadow import replaced
from torch_knapsack.trainers.steps import as_limit, LimitedSteps
from torch_knapsack.versions import check_libraries_of


__all__ = ["LimitMemory"]

# Lightning comes under two names, and a trainer takes only callbacks of its own.
_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_CALLBACKS: Any = [
    importlib.import_module(module).Callback
    for package, module in _PACKAGES.items()
    if importlib.util.find_spec(package)
]
if not _CALLBACKS:
    raise ImportError("torch_knapsack.lightning needs lightning or pytorch-lightning")


class _Log:
    """Stands in for ``self.log``, which would need values before the loss, and keeps its calls for later."""

    def __init__(self) -> None:
        self.calls: list[tuple[Any, Any, Any, Any]] = []

    def __call__(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(value, torch.Tensor) and not kwargs.get("enable_graph"):
            value = value.detach().clone()
        self.calls.append((name, value, args, kwargs))


class LimitMemory(*_CALLBACKS):  # pyrefly: ignore [invalid-inheritance]
    """
    Runs ``training_step``, ``validation_step`` and ``test_step`` under a limit, with the
    model compiled by layer. It takes a ``MemoryLimit``, or the arguments of one, which is
    then the attribute ``limit``. ``backend`` is ``torch.compile``'s.
    """

    def __init__(
        self,
        limit: MemoryLimit | int | float | str,
        device: torch.device | str | None = None,
        *,
        strict: bool = True,
        host: int | float | str | None = None,
        backend: str = "inductor",
    ) -> None:
        self.limit = as_limit(limit, device, strict, host)
        self._backend = backend
        self._installed = contextlib.ExitStack()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        check_libraries_of(trainer)
        if getattr(trainer.strategy, "strategy_name", None) == "deepspeed":
            raise ValueError(
                "LimitMemory does not work with DeepSpeed, whose engine keeps gradients "
                "and optimizer state in buffers of its own. Use DDP or FSDP2."
            )
        # The batch size finder drops all callbacks while it tries, so the loops are wrapped.
        self._installed.close()
        self._steps = LimitedSteps(self.limit, trainer.local_rank == 0)
        self._planned: PlannedModel | None = None
        self._log = _Log()
        epoch = trainer.fit_loop.epoch_loop
        self._wrap(epoch, "advance", functools.partial(self._advance, trainer))
        for loop in (epoch.val_loop, trainer.validate_loop, trainer.test_loop):
            self._wrap(loop, "run", self._evaluate)
        for name in ("training_step", "validation_step", "test_step"):
            self._wrap(
                trainer.strategy, name, functools.partial(self._step, pl_module, name)
            )
        self._installed.push(self._steps)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._installed.close()

    def on_exception(
        self, trainer: Any, pl_module: Any, exception: BaseException
    ) -> None:
        self._installed.__exit__(type(exception), exception, exception.__traceback__)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._steps.close()  # An epoch can be ended between the batches of a step.

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any) -> None:
        pl_module.log_dict(
            self._steps.metrics(), on_step=True, on_epoch=False, batch_size=1
        )

    def _wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        own = functools.partial(wrapper, getattr(owner, name))
        self._installed.enter_context(replaced(owner, name, own))

    def _advance(self, trainer: Any, advance: Any, *args: Any) -> None:
        """One batch. Those of one optimizer step are one step of the limit."""
        with contextlib.ExitStack() as stack:
            stack.push(self._steps)
            self._steps.open()
            advance(*args)
            if trainer.fit_loop._should_accumulate():
                stack.pop_all()

    def _evaluate(self, run: Any) -> Any:
        with self._steps.evaluating():
            return run()

    def _step(
        self, module: Any, name: str, run: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        method, log = getattr(module, name), module.log
        # configure_model() may make the layers after setup().
        planned = self._planned or PlannedModel([module], backend=self._backend)
        self._planned = planned

        @functools.wraps(method)
        def compiled(*args: Any, **kwargs: Any) -> Any:
            self._log.calls = []
            with replaced(module, "log", self._log):
                output = planned.loss(method, *args, **kwargs)
            for key, value, args, kwargs in self._log.calls:
                log(key, resolved(value), *args, **kwargs)
            self._log.calls = []
            return output

        with replaced(module, name, compiled):
            return run(*args, **kwargs)
