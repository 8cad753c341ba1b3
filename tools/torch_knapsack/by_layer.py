"""Compiles a model layer by layer, so that equal layers are compiled and planned once."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from activation_benchmark.arms import find_head

from torch import nn, Tensor
from torch_knapsack.training import Compiler, replaced


__all__ = ["LossByLayer"]


def layers_of(module: nn.Module) -> list[nn.Module]:
    """The members of its outermost lists, and of sequences of one kind of block."""
    members = list(module.children())
    is_stack = (
        isinstance(module, nn.Sequential)
        and len(members) > 1
        and len(set(map(type, members))) == 1
    )
    if isinstance(module, nn.ModuleList) or is_stack:
        return members
    return [layer for member in members for layer in layers_of(member)]


def _parts(module: nn.Module, is_whole: Callable[[Any], bool]) -> Iterator[nn.Module]:
    """The outermost modules in it that can be called, and that ``is_whole`` accepts."""
    for child in module.children():
        if type(child).forward is not nn.Module.forward and is_whole(child):
            yield child
        else:
            yield from _parts(child, is_whole)


class _HeadReached(Exception):
    pass


def _stop(*_: Any, **__: Any) -> None:
    raise _HeadReached


def own_loss(output: Any) -> Tensor:
    if (loss := getattr(output, "loss", None)) is None:
        raise ValueError("the model returned no loss: pass labels, or give a loss_fn")
    return loss


def _loss(model: nn.Module, loss_fn: Any, args: Any, kwargs: Any) -> Tensor:
    return loss_fn(model(*args, **kwargs))


class _Replay:
    """Stands for a module's forward. Once that is taken away, it repeats the results."""

    def __init__(self) -> None:
        self.results: list[Any] = []
        self.forward: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.forward is None:
            return self.results.pop(0)
        self.results.append(self.forward(*args, **kwargs))
        return self.results[-1]


class LossByLayer(nn.Module):
    """
    Takes the model's arguments, and returns ``loss_fn`` of its output, by default ``.loss``.

    Each layer is a graph, and a language model's head is one with its loss, so that the
    logits need not exist whole. ``options`` are those of ``torch.compile``.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[[Any], Tensor] = own_loss,
        **options: Any,
    ) -> None:
        super().__init__()
        self.model, self._loss_fn = model, loss_fn
        self._compiler = Compiler(**options)
        layers, path = set(layers_of(model)), find_head(model)
        head = model.get_submodule(path) if path else None
        self._heads = [head] if head else []
        configs = (getattr(module, "config", None) for module in model.modules())
        self._caching = {id(x): x for x in configs if hasattr(x, "use_cache")}

        def has_layers(module: nn.Module) -> bool:
            return not layers.isdisjoint(module.modules())

        def is_graph(module: nn.Module) -> bool:
            return module in layers or not has_layers(module)

        outside_head = _parts(model, lambda module: head not in module.modules())
        bodies = filter(has_layers, outside_head) if head else ()
        self._bodies = {body: _Replay() for body in bodies}
        # A lookup saves nothing but its indices.
        self._graphs = [
            module
            for root in self._bodies or [model]
            for module in ([root] if root in layers else _parts(root, is_graph))
            if any(True for _ in module.parameters())
            and not isinstance(module, nn.Embedding)
        ]

    def _run(
        self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        compiled = self._compiler.calling(type(module), module.training)
        return compiled(forward, args, kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        with contextlib.ExitStack() as stack:
            # With a cache, each layer would be compiled for its own index.
            for config in self._caching.values():
                stack.enter_context(replaced(config, "use_cache", False))
            for module in self._graphs:
                forward = functools.partial(self._run, module, module.forward)
                stack.enter_context(replaced(module, "forward", forward))
            if not self._bodies:
                return _loss(self.model, self._loss_fn, args, kwargs)
            # A graph break in the model's forward would make it return the logits. So
            # that runs eagerly up to the head, and then compiled on its bodies' results.
            for body, replay in self._bodies.items():
                replay.forward = body.forward
                stack.callback(lambda replay=replay: replay.results.clear())
                stack.enter_context(replaced(body, "forward", replay))
            with replaced(self._heads[0], "forward", _stop):
                with contextlib.suppress(_HeadReached):
                    return _loss(self.model, self._loss_fn, args, kwargs)
            for replay in self._bodies.values():
                replay.forward = None
            compiled = self._compiler(_loss, self.model.training)
            return compiled(self.model, self._loss_fn, args, kwargs)
