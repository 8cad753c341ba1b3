"""
Lets a call give up what it has saved, and hold only its inputs until backward.

Until a step has been measured, nobody knows what else will need memory between a graph's
forward and its backward. If that proves to be too much, the call drops what it has saved,
and runs forward again when backward comes. A fast plan is then as safe as the leanest, and
costs nothing where there is room for it.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, TYPE_CHECKING

import torch
from torch._functorch._activation_checkpointing.analysis.values import (
    backward_needs,
    is_checkpointed,
    nested_nodes,
)
from torch._functorch._activation_checkpointing.safety.custom_ops import may_draw
from torch._functorch._activation_checkpointing.safety.recompute_rules import (
    draws_random_numbers,
    is_collective,
    operators_of,
)
from torch._functorch._activation_checkpointing.safety.rewrites import (
    find_mutated_inputs,
)
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._functorch._aot_autograd.node_hooks import collecting_nodes, replace_backward
from torch._higher_order_ops.generator_replay import drawing_from, generator_states
from torch._library.utils import is_builtin
from torch.utils._pytree import tree_leaves
from ..plan.graphs import RerunInputs
from ..trace.calls import keeps_graph
from .writes import argument_positions, Watch


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

    from torch import fx
    from torch._functorch._activation_checkpointing.problem import Problem


def _happens_once(node: fx.Node) -> bool:
    if draws_random_numbers(node):
        # Only the global generators are put back. Under checkpoint() an op gets its own.
        is_global = all(map(is_builtin, operators_of(node))) and not any(
            isinstance(x.meta.get("val"), torch.Generator) or x.op == "get_attr"
            for x in node.all_input_nodes
        )
        return is_checkpointed(node) or not is_global
    return (
        node.target is torch.ops.higher_order.with_effects
        or is_collective(node)
        # It may have a generator of its own, which only a plan's replay would notice.
        or may_draw(node)
        # The gradients that come are of the first run's sizes, which data decided.
        or bool(node.meta.get("unbacked_bindings"))
    )


def rerun_inputs(problem: Problem) -> RerunInputs | None:
    """None if a second run of forward would not be like the first, or do more."""
    graph, info = problem.joint_graph, problem.node_info
    forward = (inner for node in info.required_fw_nodes for inner in nested_nodes(node))
    if (
        not problem.can_be_rewritten
        or any(map(_happens_once, forward))
        # It traces a node's own backward, on what that node has saved.
        or torch._dynamo.config.compiled_autograd
    ):
        return None
    mutated = find_mutated_inputs(graph, info)
    if not all(
        isinstance(node.meta.get("desc"), PlainAOTInput)
        and node.meta["val"].layout == torch.strided
        for node in mutated
    ):
        return None
    needed = (node for node in backward_needs(info, ()).saved if node not in mutated)
    return RerunInputs(argument_positions(mutated), argument_positions(needed))


def _unreachable(_: None) -> torch.Tensor:
    raise RuntimeError("MemoryLimit: this call has dropped what it saved for backward")


def _without_history(value: Any) -> Any:
    """A later write to an argument would make its history refer to the call that holds it."""
    is_weight = isinstance(value, torch.nn.Parameter)
    return value.detach() if torch.is_tensor(value) and not is_weight else value


class Autocast:
    """Its state now, on the devices of the tensors among ``values``."""

    def __init__(self, values: Iterable[Any]) -> None:
        kinds = {x.device.type for x in values if torch.is_tensor(x)} - {"meta"}
        self.states = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in sorted(kinds)
        ]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for state in self.states:
                stack.enter_context(torch.autocast(*state))
            yield


class Rerun:
    """
    Of one call, and made before it. ``code`` gives what to run the second time.
    ``stand_ins`` give arguments back, by position, which are not held.
    """

    def __init__(
        self,
        code: Callable[[], Callable[..., Any]],
        args: Sequence[Any],
        inputs: RerunInputs,
        names: Sequence[str],
        stand_ins: Mapping[int, Callable[[], torch.Tensor]],
        after_rerun: Callable[[], None] = lambda: None,
    ) -> None:
        self.has_dropped = False
        self._code, self._after_rerun = code, after_rerun
        self._copied, self._stand_ins = inputs.copied, stand_ins
        self._watch = Watch(args, inputs.checked, names)
        self._needs_grad = [torch.is_tensor(x) and x.requires_grad for x in args]
        self._args = [
            None if i in stand_ins else _without_history(x) for i, x in enumerate(args)
        ]
        self._args = self._with_copies(self._args)
        devices = {x.device for x in args if torch.is_tensor(x)}
        self._states = generator_states(map(str, devices))
        self._autocast = Autocast(args)

    def _with_copies(self, args: list[Any]) -> list[Any]:
        from torch._inductor.utils import clone_preserve_strides

        return [
            clone_preserve_strides(x.detach()) if i in self._copied else x
            for i, x in enumerate(args)
        ]

    def attach(self, node: Any) -> None:
        """``node`` is the call's, and from now on decides how long this lives."""
        self._node = weakref.ref(node)
        replace_backward(node, self._node_to_run)

    def drop_saved(self) -> None:
        if not self.has_dropped and (node := self._node()) is not None:
            self.has_dropped = True
            for saved in node._raw_saved_tensors:
                if saved.data is not None:
                    saved.register_hooks(lambda _: None, _unreachable)

    @contextlib.contextmanager
    def _node_to_run(self, node: Any) -> Iterator[Any]:
        own, edges = node, None
        if self.has_dropped:
            self._watch.check()
            node, edges = self._run_forward()
            own.maybe_clear_saved_tensors()
            self._after_rerun()
        if not keeps_graph():
            # This is freed, and a second backward gets autograd's own error.
            replace_backward(own, contextlib.nullcontext)
            self._args, self._stand_ins, self._node = [], {}, lambda: None
        yield node
        del edges

    @torch.compiler.disable
    def _run_forward(self) -> tuple[Any, list[Any]]:
        """Return the new node, and what keeps it alive without its outputs."""
        given = self._with_copies(self._args)
        for i, give in self._stand_ins.items():
            given[i] = give()
        with torch.enable_grad(), self._autocast.restored():
            for i, x in enumerate(given):
                if self._needs_grad[i] and not x.requires_grad:
                    x = x.detach().requires_grad_()
                    # Forward may write to it, and a leaf would refuse.
                    given[i] = x.clone() if i in self._copied else x
            run = self._code()
            with drawing_from(self._states), collecting_nodes() as nodes:
                results = tree_leaves((run(*given), [given[i] for i in self._copied]))
            edges = [
                torch.autograd.graph.get_gradient_edge(x)
                for x in results
                if torch.is_tensor(x) and x.grad_fn
            ]
        return nodes[0], edges
