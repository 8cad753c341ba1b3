"""What Dynamo calls so that a limit on memory can hold across its graphs."""

from __future__ import annotations

import functools
import logging
import weakref
from typing import Any, TYPE_CHECKING

import torch
from torch._functorch import config
from torch._logging import warning_once
from torch._subclasses.fake_tensor import is_fake
from torch.utils._memory_limit.nodes import backward_node


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx

    Compiler = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]


log = logging.getLogger(__name__)

# The ``Loop`` whose step is running. Not per thread: backward may have its own.
active_loop: Any = None

# The calls of graphs under activation_memory_peak_limit whose backward is to come.
_awaiting_backward: weakref.WeakSet[Any] = weakref.WeakSet()


def keeps_graphs_whole() -> bool:
    """Whether DDP's optimizer must not split a graph, as each part would be planned alone."""
    return bool(active_loop or config.activation_memory_peak_limit)


def limited(compiler: Compiler) -> Compiler:
    """``compiler`` as it must be called under the limits that are in force."""
    loop, peak_limit = active_loop, config.activation_memory_peak_limit
    if loop or peak_limit or config.activation_memory_budget != 1:
        # An eager checkpoint() must replay a call on the graph that first ran it, since
        # a newer graph that also serves those sizes can save other tensors.
        torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
    if not (loop or peak_limit):
        return compiler

    def compile_limited(gm: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        tensors = [x for x in (*inputs, *gm.parameters()) if torch.is_tensor(x)]
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        if not trains or torch.compiler.is_exporting() or any(map(is_fake, tensors)):
            return compiler(gm, inputs)
        if loop:
            return loop.compile(compiler, gm, inputs)
        return functools.partial(_run_alone, compiler(gm, inputs))

    return compile_limited


def _run_alone(compiled: Callable[..., Any], *args: Any) -> Any:
    sequence_nr = torch.autograd._get_sequence_nr()
    outputs = compiled(*args)
    # Hooks such as checkpoint()'s take the saved tensors away.
    if torch._C._autograd._top_saved_tensors_default_hooks(False):
        return outputs
    if (node := backward_node(outputs, sequence_nr)) is not None:
        if _awaiting_backward:
            warning_once(
                log,
                "activation_memory_peak_limit holds for each call of a graph on its own, "
                "but several calls now keep activations for one backward, so the step "
                "can exceed it. torch.utils.memory_limit.MemoryLimit limits a whole step.",
            )
        _awaiting_backward.add(node)
        reference = weakref.ref(node)
        node.register_prehook(lambda _: _awaiting_backward.discard(reference()))
    return outputs
