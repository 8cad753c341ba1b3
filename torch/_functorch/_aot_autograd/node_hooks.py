"""Hands the caller of a compiled function the autograd node that will run its backward."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any


_nodes: ContextVar[list[Any] | None] = ContextVar("compiled_nodes", default=None)


@contextlib.contextmanager
def collecting_nodes() -> Iterator[list[Any]]:
    """The list gets the node of each call that this thread makes meanwhile."""
    nodes: list[Any] = []
    token = _nodes.set(nodes)
    try:
        yield nodes
    finally:
        _nodes.reset(token)


def announces_node(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate an autograd function's ``forward``, whose ``ctx`` is that node."""

    @functools.wraps(forward)
    def announcing(ctx: Any, *args: Any) -> Any:
        if (nodes := _nodes.get()) is not None and any(ctx.needs_input_grad):
            nodes.append(ctx)
        return forward(ctx, *args)

    return announcing


def has_replaceable_backward(function: Any) -> Any:
    """Decorate an autograd function, so that ``replace_backward`` takes its nodes."""
    own = function.backward

    @functools.wraps(own)
    def backward(ctx: Any, *gradients: Any) -> Any:
        with getattr(ctx, "_replacement", contextlib.nullcontext)(ctx) as node:
            run = own if node is ctx else node._forward_cls.backward
            return run(node, *gradients)

    function.backward = staticmethod(backward)
    return function


def replace_backward(
    node: Any, replacement: Callable[[Any], contextlib.AbstractContextManager[Any]]
) -> None:
    """
    Have ``node`` run the backward of the node that ``replacement(node)`` gives, when its
    turn comes. That must be of a function with the same inputs and outputs.
    """
    node._replacement = replacement
