"""
Avoids, inside a compile scope, the graph breaks that cost memory and change no result.

One warning between a model's head and its loss would make the logits exist whole. One
``nonzero`` in a loop over experts would leave all of that loop to eager mode.
"""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch
from torch._dynamo import compile_scope, config
from torch._dynamo.source import AttrSource
from torch._functorch._activation_checkpointing.analysis.ops import tensor_bytes


if TYPE_CHECKING:
    from collections.abc import Iterable

    from torch import fx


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


def _selects_beside_a_wide_tensor(node: fx.Node) -> bool:
    """As ``labels[mask]`` does in ``cross_entropy(head(hidden[mask]), labels[mask])``."""

    def tensors(nodes: Iterable[fx.Node]) -> list[torch.Tensor]:
        return list(
            filter(torch.is_tensor, (x.meta.get("example_value") for x in nodes))
        )

    operands = tensors(node.all_input_nodes)
    if not any(x.dtype == torch.bool for x in operands):
        return False
    unread = tensors(
        x for x in node.graph.nodes if x.op != "placeholder" and not x.users
    )
    most_bytes = _WIDE * max(map(tensor_bytes, operands))
    return any(tensor_bytes(x) > most_bytes for x in unread)


def capture_costly_sizes(tx: Any, node: fx.Node) -> None:
    """
    Let ``node`` have a size that depends on data, if a break there would be costly: in a
    loop, where Dynamo cannot resume, or while a wide tensor waits. Elsewhere a break is
    better. The next graph then gets the size as an input, and can run in tiles along it.
    """
    if compile_scope.active is None or config.capture_dynamic_output_shape_ops:
        return
    output, frame = tx.output, tx
    while frame is not None and not _is_in_loop(frame):
        frame = getattr(frame, "parent", None)
    compile_scope.allow_data_dependent_sizes(
        output,
        frame is not None
        or output.root_tx.one_graph
        or _selects_beside_a_wide_tensor(node),
    )
