"""
Runs a compiled graph so that it holds only its inputs until backward.

Until a step has been measured, nobody knows what else will need memory between a graph's
forward and its backward. So forward drops what it saves, and runs again when backward
comes. A fast plan is then as safe as the leanest, and need not be compiled twice.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch._functorch._activation_checkpointing.analysis.values import (
    backward_needs,
    is_checkpointed,
    is_tensor,
    nested_nodes,
)
from torch._functorch._activation_checkpointing.safety.recompute_rules import (
    draws_random_numbers,
    is_collective,
    operators_of,
)
from torch._functorch._activation_checkpointing.safety.rewrites import (
    find_mutated_inputs,
)
from torch._functorch._aot_autograd.descriptors import (
    PlainAOTInput,
    SubclassGetAttrAOTInput,
)
from torch._higher_order_ops.generator_replay import drawing_from, generator_states
from torch._library.utils import is_builtin
from torch.utils.checkpoint import checkpoint


if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from torch import fx
    from torch._functorch._activation_checkpointing.problem import Problem


class RerunInputs(NamedTuple):
    """Positions among a graph's arguments."""

    # Those that forward or the caller may overwrite.
    copied: tuple[int, ...]
    # The others that backward depends on. Autograd raises if one is changed.
    checked: tuple[int, ...]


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
        # Backward is given the first run's sizes, which data decided.
        or bool(node.meta.get("unbacked_bindings"))
    )


def rerun_inputs(problem: Problem) -> RerunInputs | None:
    """None if a second run of forward would not be like the first, or do more."""
    graph, info = problem.joint_graph, problem.node_info
    forward = (inner for node in info.required_fw_nodes for inner in nested_nodes(node))
    if not problem.can_be_rewritten or any(map(_happens_once, forward)):
        return None
    mutated = find_mutated_inputs(graph, info)
    descs: list[Any] = [node.meta.get("desc") for node in mutated]
    if not all(isinstance(desc, PlainAOTInput) for desc in descs) or any(
        node.meta["val"].layout != torch.strided for node in mutated
    ):
        return None
    checked = {}
    for node in filter(is_tensor, backward_needs(info, ()).saved):
        desc: Any = node.meta.get("desc")
        while isinstance(desc, SubclassGetAttrAOTInput):
            desc = desc.base
        if isinstance(desc, PlainAOTInput) and node not in mutated:
            checked[desc.idx] = None
    return RerunInputs(tuple(desc.idx for desc in descs), tuple(checked))


def run_dropping_saved(
    run: Callable[..., Any],
    args: Sequence[Any],
    inputs: RerunInputs,
    after_rerun: Callable[[], None],
    stand_ins: Mapping[int, Callable[[], torch.Tensor]],
) -> Any:
    """``stand_ins`` give arguments back, by position. Those are not held meanwhile."""
    from torch._inductor.utils import clone_preserve_strides

    copies = {i: clone_preserve_strides(args[i].detach()) for i in inputs.copied}
    needs_grad = {i: args[i].requires_grad for i in (*copies, *stand_ins)}
    states = generator_states(str(x.device) for x in args if torch.is_tensor(x))
    kept = [None if i in stand_ins else x for i, x in enumerate(args)]
    first_args = [args]

    @torch.compiler.disable
    def once_more(*_: torch.Tensor) -> Any:
        if first_args:
            return run(*first_args.pop())
        given = list(kept)
        for i, give in stand_ins.items():
            given[i] = give().requires_grad_(needs_grad[i])
        for i, copy in copies.items():
            given[i] = clone_preserve_strides(
                copy.detach().requires_grad_(needs_grad[i])
            )
        try:
            with drawing_from(states):
                return run(*given)
        finally:  # checkpoint() ends it by raising.
            after_rerun()

    checked = (args[i] for i in inputs.checked if i not in stand_ins)
    return checkpoint(
        once_more, *checked, use_reentrant=False, preserve_rng_state=False
    )
