"""
Lets backward recompute a custom op, though nothing says whether it draws random numbers.

``custom_op`` sets no tag by default. So a plan keeps such ops in their order among the
random ones, and backward reruns each from the state that the generators had in forward,
as ``checkpoint`` does. Where that cannot be done, the op is not recomputed.
"""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch._guards import detect_fake_mode
from torch._higher_order_ops.auto_functionalize import (
    auto_functionalized,
    auto_functionalized_v2,
    get_mutable_args,
)
from torch._higher_order_ops.generator_replay import (
    run_and_save_generators,
    run_with_generators,
)
from torch._library.utils import is_builtin
from torch.utils._ordered_set import OrderedSet
from ..analysis.values import (
    aliased_input,
    backward_needs,
    forward_ops,
    is_checkpointed,
    nested_nodes,
    storage_root,
)
from .recompute_rules import is_collective, operators_of
from .rewrites import add_draw


if TYPE_CHECKING:
    from torch import fx
    from ..analysis.values import NodeInfo


# Besides ATen's and the collectives'. Their random ops have the tag.
_OWN_NAMESPACES = (
    "_quantized",
    "ao",
    "bucketing",
    "fsdp",
    "inductor",
    "mkldnn",
    "onednn",
    "quantized",
    "quantized_decomposed",
    "rngprims",
    "streams",
)
# Either says what the op does.
_TELLING_TAGS = torch.Tag.nondeterministic_seeded, torch.Tag.pointwise


def may_draw(node: fx.Node) -> bool:
    """Whether ``node`` runs an op that could draw random numbers without saying so."""
    return (
        any(
            not is_builtin(op)
            and op.namespace not in _OWN_NAMESPACES
            and not any(tag in op.tags for tag in _TELLING_TAGS)
            for op in operators_of(node)
        )
        and not is_collective(node)
        and aliased_input(node) is None
    )


def _call_of(node: fx.Node) -> tuple[Any, ...] | None:
    """The op and its positional arguments, if a replay can wrap it."""
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target, *node.args
    if node.target not in (auto_functionalized, auto_functionalized_v2):
        return None
    op, kwargs = node.args[0], node.kwargs
    if not isinstance(op, torch._ops.OpOverload):
        return None
    names = ["_all_bases"] if "_all_bases" in kwargs else get_mutable_args(op)[0]
    written = filter(None, pytree.tree_leaves([kwargs[name] for name in names]))
    is_fresh = all(storage_root(x).op == "call_function" for x in written)
    return (op,) if is_fresh else None


def pin_unreplayable_ops(node_info: NodeInfo, backend_replays: bool) -> None:
    """A replay wraps no op that writes to an input of the graph, and none in a body."""
    for node in node_info.required_fw_nodes:
        replayable = backend_replays and _call_of(node)
        if (
            not replayable
            and not is_checkpointed(node)  # The user's policy decides.
            and any(map(may_draw, nested_nodes(node)))
        ):
            node.meta["partitioner_tag"] = "must_be_in_forward"


def _record(node: fx.Node) -> fx.Node:
    """Add a run of ``node``'s op that saves the generators. Return its ticket."""
    values = pytree.tree_leaves([n.meta["val"] for n in (node, *node.all_input_nodes)])
    devices = OrderedSet(str(x.device) for x in values if torch.is_tensor(x))
    with detect_fake_mode(values):  # type: ignore[union-attr]
        ticket_val = torch.empty(1, dtype=torch.int64, device="cpu")
    args = list(devices), *_call_of(node)  # type: ignore[misc]
    return add_draw(node, run_and_save_generators, args, ticket_val)


def replay_custom_ops(node_info: NodeInfo, saved: list[fx.Node]) -> list[fx.Node]:
    """
    Split each such op that backward reruns into a draw and a replay, as ``replay.py``
    does. Return ``saved`` with the tickets.
    """
    computed = backward_needs(node_info, saved).computed
    reruns = [
        node
        for node in sorted(computed)
        if _call_of(node) and may_draw(node) and forward_ops(node, node_info)
    ]
    # In a tiled graph, backward may run copies of forward's node.
    first_run = {forward_ops(n, node_info): n for n in node_info.required_fw_nodes}
    origins = {node: first_run[forward_ops(node, node_info)] for node in reruns}
    tickets = {first: _record(first) for first in OrderedSet(origins.values())}
    for node, first in ({first: first for first in tickets} | origins).items():
        args: Any = *_call_of(node), tickets[first]  # type: ignore[misc]
        node.target, node.args = run_with_generators, args
    return [*saved, *tickets.values()]
