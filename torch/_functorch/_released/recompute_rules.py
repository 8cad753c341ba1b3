"""Released import path. See ``graph/recompute_rules.py``."""

from torch import fx
from torch._functorch._activation_checkpointing.graph.recompute_rules import (
    cheapest_safe_cut,
    find_unrecomputable,
    is_safe,
    make_safe,
)
from torch._functorch._activation_checkpointing.graph.rewrites import (
    snapshot_mutated_inputs,
)
from torch._functorch.partitioners import NodeInfo


__all__ = [
    "cheapest_safe_cut",
    "find_unrecomputable",
    "is_safe",
    "obey_recompute_rules",
]


def obey_recompute_rules(
    joint_graph: fx.Graph, node_info: NodeInfo, saved: list[fx.Node]
) -> list[fx.Node]:
    saved = make_safe(joint_graph, node_info, saved)
    return snapshot_mutated_inputs(joint_graph, node_info, saved)
