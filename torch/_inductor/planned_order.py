"""
Keeps Inductor from undoing a plan for peak memory.

The "peak_aware" partitioner counts on ops running in graph order. Fusing two nodes
moves one of them to the other. Left alone, the scheduler joins the recomputation of
several layers because they read the same residual stream, which makes it all alive at
once, and joins the weight gradients of distant norms, which holds their inputs in
between. So in a planned graph, fusion stops at every kernel that cannot be fused
anyway: a matmul, a convolution, attention.

For the same reason an ``mm`` is not folded into a distant ``add``. With tied
embeddings that would hold the logits' gradient through all of backward.

The wrapper also holds a dead buffer for later reuse while that stays under its own
estimate of the peak, which can be well above the planned one. In a planned graph a
buffer is reused by the next kernel or freed. Other graphs are not affected.
"""

from __future__ import annotations

from typing import TYPE_CHECKING


if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch import fx
    from torch._inductor.scheduler import BaseSchedulerNode


_META_KEY = "planned_for_peak_memory"


def keep_planned_order(joint_graph: fx.Graph) -> None:
    """Mark a joint graph. The graphs cut from it inherit their nodes' meta."""
    for node in joint_graph.nodes:
        node.meta[_META_KEY] = True


def would_delay_planned_op(nodes: Sequence[fx.Node]) -> bool:
    """Whether replacing ``nodes`` by one op would move a planned op past others."""
    first, last = min(nodes), max(nodes)
    return _META_KEY in first.meta and first.next is not last


class PlannedOrder:
    """Numbers the runs of fusible nodes in a marked graph, before any fusion."""

    def __init__(self, graph: fx.Graph, nodes: Sequence[BaseSchedulerNode]) -> None:
        self._stages: dict[str, int] = {}
        inputs = graph.find_nodes(op="placeholder")
        self.active = any(_META_KEY in node.meta for node in inputs)
        if not self.active:
            return
        stage = 0
        for node in nodes:
            # A template starts a stage, so that it can still take its epilogue.
            stage += node.is_extern() or node.is_template()
            self._stages[node.get_first_name()] = stage

    def separates(self, node1: BaseSchedulerNode, node2: BaseSchedulerNode) -> bool:
        stage1 = self._stages.get(node1.get_first_name())
        stage2 = self._stages.get(node2.get_first_name())
        return stage1 is not None and stage2 is not None and stage1 != stage2
