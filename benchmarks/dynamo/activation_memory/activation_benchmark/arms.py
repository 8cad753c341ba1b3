"""A training step, the settings that it is run under, called arms, and their results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn, Tensor
from torch.utils._pytree import tree_leaves


class Step(NamedTuple):
    """``loss_fn(model(*args, **kwargs))`` is the loss of one training step."""

    model: nn.Module
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = {}
    loss_fn: Callable[[Any], Tensor] | None = None
    # Class names of the modules that hand checkpointing wraps.
    layer_classes: Sequence[str] = ()
    # The path of the linear layer whose logits go to a cross entropy, if there is one.
    head: str | None = None

    def loss(self) -> Tensor:
        output = self.model(*self.args, **self.kwargs)
        return output if self.loss_fn is None else self.loss_fn(output)

    # Dynamo skips the code in torch/utils, and the loss must compile with the model.
    loss.__code__ = loss.__code__.replace(co_filename="<training step>")

    def tensors(self) -> list[Tensor]:
        inputs = tree_leaves((list(self.args), dict(self.kwargs)))
        state = [*self.model.parameters(), *self.model.buffers()]
        return state + [value for value in inputs if isinstance(value, Tensor)]

    def trained(self) -> list[Tensor]:
        return [t for t in self.tensors() if t.requires_grad and t.is_leaf]

    def layers(self) -> list[nn.Module]:
        modules = self.model.modules()
        return [m for m in modules if type(m).__name__ in self.layer_classes]


def find_head(model: nn.Module) -> str | None:
    """The path of a Hugging Face language model's head, wherever ``model`` holds one."""
    getters: Any = (getattr(m, "get_output_embeddings", None) for m in model.modules())
    head = next((get() for get in getters if get), None)
    return next((path for path, m in model.named_modules() if m is head), None)


@dataclass(frozen=True)
class Arm:
    """One way to run a step. The backend ``"eager"`` means no ``torch.compile``."""

    backend: str = "eager"
    checkpoint: bool = False
    solver: str | None = None
    budget: float = 1.0
    peak_limit: int | None = None
    # With ``checkpoint``, this is the expert: the loss is taken in checkpointed slices.
    sliced_loss: bool = False
    auto_chunker: bool = False

    @property
    def name(self) -> str:
        if self.solver is not None:
            return self.solver
        if self.auto_chunker:
            return "auto_chunker"
        if self.sliced_loss:
            return "expert" if self.backend == "eager" else "compiled_expert"
        if self.backend == "eager":
            return "checkpoint" if self.checkpoint else "eager"
        return "compiled_checkpoint" if self.checkpoint else "default"

    @property
    def reference(self) -> "Arm":
        """The arm whose gradients this one must reproduce."""
        return Arm(self.backend)

    def config(self) -> dict[str, Any]:
        """The settings of ``torch._functorch.config`` that select this arm."""
        config: dict[str, Any] = {}
        if self.solver is not None:
            config["activation_memory_budget_solver"] = self.solver
        if self.peak_limit is not None:
            config["activation_memory_peak_limit"] = self.peak_limit
        config["activation_memory_budget"] = self.budget
        return config

    def __str__(self) -> str:
        if self.peak_limit is not None:
            return f"{self.name} within {self.peak_limit / 2**20:.1f} MiB"
        return self.name if self.solver is None else f"{self.name} at {self.budget:g}"


@dataclass(frozen=True)
class Settings:
    timed_steps: int = 0
    # The largest gradient error that passes. None compares no gradients.
    tolerance: float | None = None
    threads: int | None = None
    timeout_s: float | None = None
    # A folder in which arms share Inductor's kernels. Graph caches stay off.
    kernel_cache: str | None = None
    # Modules that every arm needs and that are slow to import.
    preload: Sequence[str] = ()
    # Compile each layer as a graph of its own, and leave the rest eager.
    per_layer: bool = False
    # The arm that all gradients are compared with, in place of each arm's own.
    reference: Arm | None = None
    # Counting recomputed FLOPs takes an eager step and an instrumented one.
    count_flops: bool = True


@dataclass
class Result:
    """What an arm measured; None stands for a figure that was not taken."""

    # One of ok, mismatch, oom, timeout, invalid (see InvalidStep) and failed.
    status: str = "ok"
    detail: str = ""
    peak_bytes: int | None = None
    predicted_peak_bytes: int | None = None
    saved_bytes: int | None = None
    budget_bytes: int | None = None
    recomputed_share: float | None = None
    gradient_error: float | None = None
    step_ms: float | None = None
    first_step_s: float | None = None
    # None if no solver was called, as when a plain min-cut meets the budget.
    solve_ms: float | None = None
    graphs: int | None = None
    proved_optimal: bool | None = None


class InvalidStep(Exception):
    """The step itself is at fault, so that no arm can run it."""


class ArmFailed(Exception):
    def __init__(self, status: str, detail: str) -> None:
        super().__init__(status, detail)
        self.status = status
        self.detail = detail
