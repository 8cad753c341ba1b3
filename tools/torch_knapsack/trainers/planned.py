"""
Runs the user's own code on a model so that a limit can plan it.

That code runs eagerly, and once. Each kind of layer is one graph, and a head is one with
all that is made of its logits. A layer that cannot be compiled runs eagerly, and the limit
has it run again in backward if that is needed.
"""

import contextlib
import functools
import gc
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch._dynamo import compile_scope, exc
from torch._dynamo.memory_limit.compile.eager import EagerLayer
from torch._dynamo.memory_limit.plan.foresight import Foresight
from torch.utils._pytree import tree_leaves
from .compiler import Compiler
from .deferred import Deferral, resolved
from .hf_outputs import collecting_apart
from .kernels import plain_ops, replaceable
from .layers import has_head, is_made_of, kind_of, layers_of, moves_weights, other_parts
from .prices import price_known_ops
from .shadow import replaced


def _why_not_compiled(error: Exception) -> str:
    if isinstance(error, exc.FailOnRecompileLimitHit):
        return "it has used up torch._dynamo.config.recompile_limit"
    cause = getattr(error, "inner_exception", error)
    why = str(cause).strip().partition("\n")[0] or type(cause).__name__
    frames = getattr(error, "real_stack", None) or ()
    return why + "".join(f" at {x.filename}:{x.lineno}" for x in frames[-1:])


def _is_cache(value: object) -> bool:
    """One of keys and values would give each layer a graph of its own."""
    return "Cache" in type(value).__name__


class PlannedModel:
    """``options`` are those of ``torch.compile``. The first model is the one that trains."""

    def __init__(self, models: Sequence[nn.Module], **options: Any) -> None:
        price_known_ops()
        self.compiler = Compiler(**options)
        self._deferral = Deferral(self.compiler, self._unsharded)
        self._kinds: dict[nn.Module, str] = {}
        self._layers: set[nn.Module] = set()
        for number, model in enumerate(models):
            layers = set(layers_of(model))
            if is_made_of(model, layers):
                self._layers |= layers
                parts = (*layers, *other_parts(model, layers))
                self._kinds |= {x: f"{number} {kind_of(x)}" for x in parts}
        self.has_head = has_head(models[0], self._layers)
        self._calls = Counter(self._kinds.values())
        # Why a kind of module, or a single one, is not compiled.
        self._eager: dict[object, str] = {}
        self._moving = set(filter(moves_weights, self._kinds))
        self._modules = modules = [x for model in models for x in model.modules()]
        self._kernels = replaceable(modules)
        self._checkpointed = [
            x for x in modules if hasattr(x, "gradient_checkpointing")
        ]
        self._configured = [x for x in modules if "config" in vars(x)]
        self._is_installed = self._is_in_part = False
        self._largest: tuple[int, ...] = ()
        self._dims: tuple[tuple[int, int], ...] = ()

    @property
    def has_layers(self) -> bool:
        return bool(self._layers)

    def expect(self, largest: Sequence[int]) -> None:
        """Batches differ, and none has a first input that is larger in any dimension."""
        self._largest, self.compiler.sizes_vary = tuple(largest), True

    def note_batch(self, shape: Sequence[int]) -> None:
        is_like = len(shape) == len(self._largest)
        self._dims = tuple(zip(shape, self._largest)) if is_like else ()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """For forward and backward, since a loss may call the model again in a hook."""
        with contextlib.ExitStack() as stack:
            if not self._is_installed:
                stack.enter_context(replaced(self, "_is_installed", True))
                stack.enter_context(plain_ops(self._kernels))
                for module in self._kinds:
                    forward = functools.partial(self._run, module, module.forward)
                    functools.update_wrapper(forward, module.forward)
                    stack.enter_context(
                        replaced(module, "forward", forward, yields=True)
                    )
            if compile_scope.active:
                stack.callback(setattr, compile_scope.active, "foresight", Foresight())
                # It would recompute every layer, whatever the limit leaves.
                for module in self._checkpointed:
                    if vars(module).get("gradient_checkpointing") is True:
                        stack.enter_context(
                            replaced(module, "gradient_checkpointing", False)
                        )
            yield

    def deferring(self) -> contextlib.AbstractContextManager[None]:
        """Heads wait inside of this, until their values are needed or it ends."""
        return self._deferral.scope() if self.has_layers else contextlib.nullcontext()

    def loss(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function that runs the model and returns little, such as its loss."""
        with self.installed(), self.without_caches():
            self._foresee(1)
            if not self.has_layers:
                self.compiler.mark_sizes(tree_leaves((args, kwargs)))
                role = getattr(function, "__name__", None), self._modules[0].training
                return self.compiler.calling(*role)(function, args, kwargs)
            with self.deferring():
                result = function(*args, **kwargs)
            return resolved(result)

    @contextlib.contextmanager
    def without_caches(self) -> Iterator[None]:
        """As under gradient checkpointing. ``generate`` asks for its own."""
        configs = {id(x): x for x in (own.config for own in self._configured)}
        with contextlib.ExitStack() as stack:
            for config in configs.values():
                if getattr(config, "use_cache", None) is True:
                    stack.enter_context(replaced(config, "use_cache", False))
            yield

    @contextlib.contextmanager
    def _unsharded(self) -> Iterator[None]:
        """FSDP2 may have freed a head's weights before its value is needed."""
        with contextlib.ExitStack() as stack:
            for module in self._modules:
                if hasattr(module, "unshard") and has_head(module, self._layers):
                    module.unshard()  # type: ignore[operator]
                    stack.callback(module.reshard)  # type: ignore[arg-type]
            yield

    def _foresee(self, calls: int) -> None:
        if scope := compile_scope.active:
            scope.foresight = Foresight(calls, self._dims)  # type: ignore[attr-defined]

    def _run(
        self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if torch.compiler.is_compiling() or self._is_in_part:
            return forward(*args, **kwargs)
        args, kwargs = resolved((args, kwargs))
        is_layer = module in self._layers
        with self._deferral.around_part(is_layer), replaced(self, "_is_in_part", True):
            leaves = tree_leaves((args, kwargs))
            # Without gradients and dropout, only a layer has anything to gain.
            if not torch.is_grad_enabled() and (
                any(map(_is_cache, leaves)) or not (is_layer or module.training)
            ):
                return forward(*args, **kwargs)
            self._foresee(self._calls[self._kinds[module]])
            try:
                return self._run_part(module, forward, args, kwargs)
            finally:
                self._foresee(1)

    def _run_part(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        kind, moves = self._kinds[module], module in self._moving
        alone = module, torch.is_grad_enabled()
        reason = self._eager.get(kind) or self._eager.get(alone)
        if moves:
            reason = "hooks move or cast its weights around each forward"
        if not reason:
            try:
                return self._run_compiled(module, forward, args, kwargs)
            except (exc.TorchDynamoException, exc.FailOnRecompileLimitHit) as error:
                if (refusal := _refusal_in(error)) is not None:
                    raise refusal from None
                # Those that have a graph keep it.
                is_own = isinstance(error, exc.FailOnRecompileLimitHit)
                reason = self._eager[alone if is_own else kind] = _why_not_compiled(
                    error
                )
                if isinstance(error, exc.BackendCompilerFailed):
                    name = type(module).__name__
                    warnings.warn(
                        f"{name} failed to compile, and runs eagerly: {error}"
                    )
            # The error's frames would keep all that the model's forward goes on to make.
            gc.collect()
        if (scope := compile_scope.active) is None:
            return forward(*args, **kwargs)
        layer = EagerLayer(module, forward, kind, reason, moves)
        return scope.run_eagerly(layer, args, kwargs)  # type: ignore[attr-defined]

    def _run_compiled(
        self, module: nn.Module, forward: Any, args: Any, kwargs: Any
    ) -> Any:
        kind = self._kinds[module]
        if self._calls[kind] > 1 and torch.is_grad_enabled():
            args, kwargs = _like_later_layers(module, args, kwargs)
        self.compiler.mark_sizes(tree_leaves((args, kwargs)))
        # Dynamo then raises while it traces, before any of the layer has run.
        with (
            torch._dynamo.error_on_graph_break(True),
            torch._dynamo.config.patch(fail_on_recompile_limit_hit=True),
            collecting_apart(),
        ):
            # The table names a graph after its code, and Dynamo hides that of torch.nn.
            is_builtin = type(module).__module__.startswith("torch.nn.")
            name = type(module).__name__ if is_builtin else None
            run = self.compiler.calling(kind, module.training, name=name)
            return run(forward, args, kwargs)


def _refusal_in(error: Exception) -> Exception | None:
    """What the limit itself has raised while it compiled."""
    cause = getattr(error, "inner_exception", None)
    return cause if isinstance(cause, torch.OutOfMemoryError) else None


def _like_later_layers(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Behind a frozen embedding, the first layer would be compiled for itself alone."""
    first = next(iter((*args, *kwargs.values())), None)
    if (
        not torch.is_tensor(first)
        or first.requires_grad
        or not first.is_floating_point()
        or not any(x.requires_grad for x in module.parameters())
    ):
        return args, kwargs

    def with_gradient(value: Any) -> Any:
        # A leaf could not be written to.
        is_new = torch.is_tensor(value) and not value.requires_grad
        return (
            _Passing.apply(value, torch.empty(0, requires_grad=True))
            if is_new
            else value
        )

    hidden = {k: with_gradient(v) for k, v in kwargs.items() if "hidden" in k}
    return (*map(with_gradient, args[:1]), *args[1:]), kwargs | hidden


class _Passing(torch.autograd.Function):
    """Its result needs a gradient, which goes nowhere."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return None, None
