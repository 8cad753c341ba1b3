"""What differs between the releases of PyTorch that this package runs on."""

import contextlib
import os
import sys
import weakref
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import sympy

import torch
from torch.fx.experimental import symbolic_shapes


# Its name in 2.11 is size_hint.
_HINT = getattr(symbolic_shapes, "optimization_hint", None) or getattr(  # noqa: B009
    symbolic_shapes, "size_hint"
)


_assumed: ContextVar[dict[sympy.Symbol, sympy.Integer]] = ContextVar("assumed_sizes")
# By ShapeEnv, what bounds the sizes that data decides. Their ranges hold only numbers.
data_bounds: weakref.WeakKeyDictionary[Any, dict[sympy.Symbol, sympy.Expr]] = (
    weakref.WeakKeyDictionary()
)
# The top of the range of a size that is at most a dynamic count of elements.
DYNAMIC_BOUND = sys.maxsize - 1


@contextlib.contextmanager
def assuming_sizes(sizes: Mapping[sympy.Symbol, int]) -> Iterator[None]:
    """Plan for these values of dynamic sizes, in place of the example input's."""
    token = _assumed.set({symbol: sympy.Integer(n) for symbol, n in sizes.items()})
    try:
        yield
    finally:
        _assumed.reset(token)


def size_hint(size: int | torch.SymInt) -> int:
    """The value of a dynamic size that is planned for, without a guard."""
    if isinstance(size, int):
        return size
    if assumed := _assumed.get(None):
        value = size.node.expr.xreplace(assumed)
        if value.is_number:
            return int(value)
    if symbolic_shapes.free_unbacked_symbols(size):
        value = _at_bounds(size.node.expr, size.node.shape_env, assumed or {})
        if value.is_number:
            return int(value)
        size = size.node.shape_env.create_symintnode(value, hint=None)
    return _HINT(size, fallback=4096)


def _at_bounds(size: sympy.Expr, shape_env: Any, assumed: Mapping[Any, Any]) -> Any:
    """``size`` if all that data decides is as large as its op allows."""
    size, known = size.xreplace(assumed), data_bounds.get(shape_env, {})
    for symbol in symbolic_shapes.free_unbacked_symbols(size):
        upper = shape_env.var_to_range[symbol].upper
        if upper < DYNAMIC_BOUND:
            size = size.xreplace({symbol: upper})
        elif symbol in known:
            bound = _at_bounds(shape_env.replace(known[symbol]), shape_env, assumed)
            size = size.xreplace({symbol: bound})
    return size


def compile_session() -> contextlib.AbstractContextManager[Any]:
    """Has ``is_compiling()`` hold in a backend, as Dynamo does after 2.11."""
    return getattr(torch.compiler, "_compile_session_context", contextlib.nullcontext)()


def compile_time_group() -> Any:
    """The process group for the compiler's collectives. Until 2.16 it is the default."""
    from torch._dynamo import distributed

    return getattr(distributed, "get_compile_sync_pg", lambda: None)()


def realize_threshold(inductor_config: Any, what: str, on_cpu: bool) -> int:
    """Inductor's ``realize_<what>_threshold``. From 2.13, None means by device."""
    threshold = getattr(inductor_config, f"realize_{what}_threshold")
    if threshold is not None:
        return threshold
    if on_cpu:
        return getattr(inductor_config, f"realize_cpu_{what}_threshold")
    return getattr(inductor_config, f"_realize_{what}_threshold_default")


def cublas_workspace_bytes() -> int:
    """What a matmul on CUDA allocates and frees. Until 2.15 its thread keeps that."""
    is_kept = os.getenv("TORCH_CUBLAS_WORKSPACE_CACHE") == "1"
    if is_kept or torch.__version__ < "2.15":
        return 0
    return torch.backends.cuda.cublas_workspace_size()
