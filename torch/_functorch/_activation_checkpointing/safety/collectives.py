"""
Keeps the order of backward's collectives the same on all plans, so that ranks need not
agree on one.

Backward's own collectives keep their order anyway. But one that ``checkpoint`` recomputes
runs just before its result is first needed, and that is earlier for a plan that recomputes
more. So plans recompute from such a result just what the default plan does, and the
collectives are then put in that plan's order.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch.utils._ordered_set import OrderedSet
from torch.utils.checkpoint import CheckpointPolicy
from ..analysis.phases import closure
from ..analysis.values import is_checkpointed, nested_nodes
from .recompute_rules import is_collective


if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch import fx
    from ..analysis.values import NodeInfo


# A key in the meta of a collective: its place among those of backward, and their number.
_TURN = "collective_turn"


def pin_collectives(node_info: NodeInfo, default_order: Sequence[fx.Node]) -> None:
    """``default_order`` has the ops as the default plan's backward runs them."""
    issued = [op for op in default_order if any(map(is_collective, nested_nodes(op)))]
    sources = (op for op in node_info.required_fw_nodes if is_collective(op))
    if not (recomputable := list(filter(is_checkpointed, sources))):
        return
    for turn, op in enumerate(issued):
        op.meta[_TURN] = turn, len(issued)
    recomputed = OrderedSet(filter(node_info.is_required_fw, default_order))

    def follows(node: fx.Node) -> bool:
        return node in recomputed or is_checkpointed(node)

    derived = closure(recomputable, lambda node: filter(follows, node.users))
    for node in derived:
        if not is_checkpointed(node):
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        for user in node.users:
            if node_info.is_required_fw(user) and user not in derived:
                user.meta["partitioner_tag"] = "must_be_in_forward"


def order_collectives(backward: fx.Graph) -> bool:
    """Move each ahead of those that come after it in turn. Say whether any moved."""
    found = [node for node in backward.nodes if _TURN in node.meta]
    wanted = sorted(found, key=lambda node: node.meta[_TURN])
    if any(node.meta[_TURN] != (turn, len(found)) for turn, node in enumerate(wanted)):
        raise RuntimeError(
            "A plan that keeps to the memory limit would run other collectives in backward "
            "than another rank's. Leave collectives out of what checkpoint() recomputes."
        )
    for turn in reversed(range(len(wanted) - 1)):
        earlier, later = wanted[turn : turn + 2]
        needed = closure(
            [earlier], lambda x: (y for y in x.all_input_nodes if y > later)
        )
        for node in sorted(needed) if earlier > later else ():
            later.prepend(node)
    return found != wanted
