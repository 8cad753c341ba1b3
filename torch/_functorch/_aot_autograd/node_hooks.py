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
