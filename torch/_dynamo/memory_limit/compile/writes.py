"""
Notices a write to an input that backward computes from again.

Eager mode and the default plan save what forward made of an input, so the caller may
change that input before backward, as an EMA teacher's update does. A plan that recomputes
would take the new values. No version counter shows a write through ``.data``, so each such
input is summed in forward and again in backward.
"""

from __future__ import annotations

import contextlib
import functools
import math
import re
import weakref
from typing import Any, TYPE_CHECKING

import torch
from torch._functorch._activation_checkpointing.analysis.names import describe_tensor
from torch._functorch._activation_checkpointing.analysis.values import (
    aliased_input,
    backward_needs,
    forward_ops,
    is_tensor,
    LOOP,
    storage_root,
)
from torch._functorch._activation_checkpointing.apply import plan_on
from torch._functorch._activation_checkpointing.safety.rewrites import (
    find_mutated_inputs,
)
from torch._functorch._aot_autograd.descriptors import (
    PlainAOTInput,
    SubclassGetAttrAOTInput,
)
from torch.fx.experimental.proxy_tensor import is_sym_node
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from ..trace.calls import keeps_graph
from ..trace.storages import Shell


if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Sequence

    from torch import fx
    from torch._functorch._activation_checkpointing.plan import PlanSpec
    from torch._functorch._activation_checkpointing.problem import Problem


_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The sums of so many slices also show most writes that only move elements about.
_SLICES = 16
# Parts of Dynamo's names that say how it reached a tensor.
_NOISE = re.compile(r"[LG]|__\w+|_(modules|parameters|buffers|orig_mod)|cell_contents")

# By backward pass, the comparisons that wait for its end.
_pending: dict[int, list[tuple[torch.Tensor, torch.Tensor, _Watched]]] = {}


def argument_positions(inputs: Iterable[fx.Node]) -> tuple[int, ...]:
    """Among a graph's arguments, those of these inputs of its joint graph."""
    positions = {}
    for node in filter(is_tensor, inputs):
        desc: Any = node.meta.get("desc")
        while isinstance(desc, SubclassGetAttrAOTInput):
            desc = desc.base
        if isinstance(desc, PlainAOTInput):
            positions[desc.idx] = None
    return tuple(positions)


def reread_inputs(problem: Problem, spec: PlanSpec) -> tuple[int, ...]:
    """The arguments that backward computes forward's values from, and has no copy of."""
    if spec.is_default:
        return ()
    plan = plan_on(problem, spec)
    planned = plan.draft or problem
    info = planned.node_info
    read = dict.fromkeys(
        storage_root(operand)
        for node in backward_needs(info, plan.saved).computed
        if (forward_ops(node, info) or LOOP in node.meta)
        and not (aliased_input(node) or is_sym_node(node))
        for operand in node.all_input_nodes
    )
    copied = find_mutated_inputs(planned.joint_graph, info)
    return argument_positions(x for x in info.inputs if x in read and x not in copied)


def input_names(gm: fx.GraphModule) -> list[str]:
    """As the user's code reaches them, or as Dynamo named what an earlier stage made."""

    def name(node: fx.Node) -> str:
        path = getattr(getattr(node, "_dynamo_source", None), "name", node.name)
        return ".".join(x for x in re.findall(r"\w+", path) if not _NOISE.fullmatch(x))

    return list(map(name, gm.graph.find_nodes(op="placeholder")))


def _as_words(tensor: torch.Tensor) -> tuple[torch.Tensor, tuple[int, ...]]:
    """A view of its bytes as integers, and the dimensions to sum that over."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride)[::-1])
    width = tensor.element_size()
    if not tensor.is_contiguous():
        return tensor.view(_WORDS[width])[None], tuple(range(1, tensor.dim() + 1))
    count, offset = tensor.numel(), tensor.storage_offset()
    word = math.gcd(count * width, offset * width, 8)
    slices = math.gcd(count * width // word, _SLICES)
    rows = tensor.as_strided([slices, count // slices], [count // slices, 1])
    return rows.view(_WORDS[word]), (1,)


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """It reads once and copies nothing. Integers wrap around, in any order of adding."""
    with no_dispatch():  # Only the sum allocates, and a mode is slow.
        words, dims = _as_words(tensor)
    return words.sum(dims, dtype=words.dtype)


def _plain_parts(value: Any) -> Iterator[torch.Tensor]:
    if is_traceable_wrapper_subclass(value):
        for name in value.__tensor_flatten__()[0]:
            yield from _plain_parts(getattr(value, name))
    elif (
        isinstance(value, torch.Tensor)
        and not torch._C._dispatch_keys(value).has(torch._C.DispatchKey.Python)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested or value.is_quantized)
        and value.numel()
    ):
        yield value


def _written(name: str, shell: Any) -> RuntimeError:
    return RuntimeError(
        f"MemoryLimit: {name} ({describe_tensor(shell)}) "
        "was modified by an inplace operation between a compiled "
        "graph's forward and its backward. To keep to the limit, that backward computes "
        "from it again, so its gradients would be wrong. Make the write after backward, "
        "or out of place (x = x + y), or give the graph a clone, or raise the limit "
        "until nothing is recomputed."
    )


class _Watched:
    """It keeps no activation alive, as one may be on its way to the host."""

    def __init__(self, tensor: torch.Tensor, name: str) -> None:
        with no_dispatch():
            self.name, self.shell = name, Shell(tensor)
        # An assignment to a weight's .data gives it another storage.
        self._weight = tensor if isinstance(tensor, torch.nn.Parameter) else None
        self._storage = weakref.ref(tensor.untyped_storage())
        self.first_sum: Any = self.sum()

    def sum(self) -> torch.Tensor | None:
        """None if it has been freed, and so cannot have been written."""
        if self._weight is not None:
            has_bytes = self._weight.untyped_storage().nbytes()
            return checksum(self._weight) if has_bytes else None
        if (storage := self._storage()) is None or not storage.nbytes():
            return None
        with no_dispatch():  # By its schema, a mode would take it for a write.
            tensor = self.shell.over(storage)
        return checksum(tensor)


@contextlib.contextmanager
def _as_plain_tensors() -> Iterator[None]:
    """Dispatch modes stay on, so that the sums count toward the limit."""
    with torch.no_grad(), torch._C.DisableTorchFunction():
        yield


class Watch:
    """Of some arguments of one call. Make it before forward, and ``check`` in backward."""

    def __init__(
        self, args: Sequence[Any], positions: Iterable[int], names: Sequence[str]
    ) -> None:
        with _as_plain_tensors():
            self._watched = [
                _Watched(part, names[i])
                for i in positions
                for part in _plain_parts(args[i])
            ]

    def check(self, *_: Any) -> None:
        """Sums are compared when all of backward is queued, so the host waits once."""
        sums = []
        with _as_plain_tensors():
            for own in self._watched:
                if own.shell.version != own.shell.first_version:
                    raise _written(own.name, own.shell)
                if (later := own.sum()) is not None:
                    sums.append((own.first_sum, later, own))
        if not keeps_graph():
            self._watched = []
        if (task := torch._C._current_graph_task_id()) not in _pending:
            compare = functools.partial(_compare, _pending.setdefault(task, []))
            weakref.finalize(compare, _pending.pop, task)
            torch.autograd.Variable._execution_engine.queue_callback(compare)
        _pending[task] += sums


def _compare(sums: list[tuple[torch.Tensor, torch.Tensor, _Watched]]) -> None:
    def differs(pairs: Sequence[Any]) -> bool:
        first, later = (torch.cat([pair[i] for pair in pairs]) for i in (0, 1))
        return first.shape != later.shape or bool((first != later).any())

    # The engine has had this stream wait for all others, which no mode can see.
    with _as_plain_tensors(), no_dispatch():
        for device in {first.device for first, *_ in sums}:
            if differs(own := [x for x in sums if x[0].device == device]):
                written = next(x[2] for x in own if differs([x]))
                raise _written(written.name, written.shell)
