"""
Avoids, inside a compile scope, the graph breaks that cost memory and change no result.

One warning between a model's head and its loss would make the logits exist whole. One
``nonzero`` in a loop over experts would leave all of that loop to eager mode.
"""

from __future__ import annotations

import logging
import warnings
from typing import Any, NoReturn, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch import fx
from torch._dynamo import compile_scope, config
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.source import AttrSource
from torch._functorch._activation_checkpointing.analysis.ops import (
    shape_hint,
    tensor_bytes,
)
from torch._functorch._activation_checkpointing.compat import assuming_sizes, size_hint
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    import sympy


log = logging.getLogger(__name__)

_METHODS = ("critical", "debug", "error", "info", "warning")
# A tensor is wide if it is so many times an op's largest operand.
_WIDE = 8


def defers_logging(
    tx: Any, logger: Any, name: str, args: list[Any], kwargs: dict[str, Any]
) -> bool:
    """Whether the call of ``name`` on the ``LoggingLoggerVariable`` was moved behind the graph."""
    from torch._dynamo.variables.misc import DebuggingVariable, StringFormatVariable

    method = getattr(logger.value, name, None)
    ignored = config.ignore_logging_functions
    if (
        compile_scope.active is None
        # Libraries add methods such as warning_once.
        or name.partition("_")[0] not in _METHODS
        or logger.source is None
        or kwargs
        or method in ignored
        or getattr(method, "__func__", None) in ignored
        or not all(
            arg.is_python_constant() or isinstance(arg, StringFormatVariable)
            for arg in args
        )
        # A higher-order op's body may run later, or many times.
        or not tx.output.is_root_tracer()
    ):
        return False
    call = DebuggingVariable(method, source=AttrSource(logger.source, name))
    # Only the calls that the outermost frame holds are made.
    tx.output.root_tx.debug_locals.append((call, list(args)))
    return True


def _is_in_loop(tx: Any) -> bool:
    """Whether the frame is between a jump backward and its target."""
    if (loops := getattr(tx, "loop_spans", None)) is None:
        jumps = (x for x in tx.instructions if x.target is not None)
        spans = (range(tx.indexof[x.target], tx.indexof[x] + 1) for x in jumps)
        loops = tx.loop_spans = list(filter(None, spans))
    place = (tx.instruction_pointer or 0) - 1
    return any(place in loop for loop in loops)


def _tensors(nodes: Iterable[fx.Node]) -> list[torch.Tensor]:
    return list(filter(torch.is_tensor, (x.meta.get("example_value") for x in nodes)))


def _selects_beside_a_wide_tensor(node: fx.Node) -> bool:
    """As ``labels[mask]`` does in ``cross_entropy(head(hidden[mask]), labels[mask])``."""
    operands = _tensors(node.all_input_nodes)
    if not any(x.dtype == torch.bool for x in operands):
        return False
    unread = _tensors(
        x for x in node.graph.nodes if x.op != "placeholder" and not x.users
    )
    most_bytes = _WIDE * max(map(tensor_bytes, operands))
    return any(tensor_bytes(x) > most_bytes for x in unread)


def _ranks_at(node: fx.Node, sizes: dict[sympy.Symbol, int]) -> list[int] | None:
    """Those of ``node``'s results, if data gave these sizes. None if it would raise."""

    def concrete(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.empty(shape_hint(value), dtype=value.dtype, device="meta")
        return size_hint(value) if isinstance(value, torch.SymInt) else value

    target: Any = node.target
    if node.op == "call_method":
        target = getattr(torch.Tensor, target, None)
    with assuming_sizes(sizes), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        args, kwargs = fx.map_arg(
            (node.args, node.kwargs),
            lambda x: pytree.tree_map(concrete, x.meta.get("example_value")),
        )
        try:
            results = pytree.tree_leaves(target(*args, **kwargs))
        except Exception:
            return None
    return [result.dim() for result in results if torch.is_tensor(result)]


def _treats_one_row_apart(node: fx.Node) -> bool:
    """
    Whether ``node`` would broadcast or squeeze a size that data decides, if that were 1.
    A trace takes it not to be, and the graph would raise when it is.
    """
    operands = _tensors(node.all_input_nodes)
    symbols = free_unbacked_symbols([size for x in operands for size in x.shape])
    for symbol in symbols:
        one, *others = (
            _ranks_at(node, dict.fromkeys(symbols, 5) | {symbol: rows})
            for rows in (1, 2, 3)
        )
        if one is not None and any(other != one for other in others):
            return True
    return False


def _restart_with_breaks(tx: Any, reason: str) -> NoReturn:
    tx.speculation_log.clear()
    tx.speculation_log.breaks_at_data_dependent_sizes = True
    raise RestartAnalysis(restart_reason=f"a size that data decides: {reason}")


def capture_costly_sizes(tx: Any, node: fx.Node) -> None:
    """
    Let ``node`` have a size that depends on data, if a break there would be costly: in a
    loop, where Dynamo cannot resume, or while a wide tensor waits. Elsewhere a break is
    better. The next graph is then planned for the sizes that turn up, not for the bound.
    """
    if not compile_scope.captures_sizes(tx.output.root_tx):
        return
    if _treats_one_row_apart(node):
        _restart_with_breaks(tx, f"{node.target} differs if it is 1")
    frame = tx
    while frame is not None and not _is_in_loop(frame):
        frame = getattr(frame, "parent", None)
    compile_scope.allow_data_dependent_sizes(
        tx.output, frame is not None or _selects_beside_a_wide_tensor(node)
    )


def run_or_restart(tx: Any, run: Callable[[], None]) -> None:
    """
    ``run`` traces and compiles a frame. If it fails with a captured size, start again and
    break where Dynamo would. An error that has another cause then comes back.
    """
    if compile_scope.declines(tx):
        return compile_scope.leave_uncompiled(tx)
    if not compile_scope.captures_sizes(tx):
        return run()
    shape_env = tx.output.shape_env
    try:
        run()
    except RestartAnalysis:
        raise
    except Exception as error:
        if not any(map(shape_env.is_unbacked_symint, shape_env.var_to_range)):
            raise
        log.debug("The graph will break where data decides a size", exc_info=True)
        _restart_with_breaks(tx, type(error).__name__)
