"""The division into forward and backward of a graph that was made from a joint graph."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

import torch.utils._pytree as pytree
from torch import fx
from torch.utils._ordered_set import OrderedSet


if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable, Mapping

    from .values import NodeInfo


_T = TypeVar("_T")


def closure(
    nodes: Iterable[_T], neighbours: Callable[[_T], Iterable[_T]]
) -> OrderedSet[_T]:
    found = OrderedSet(nodes)
    stack = list(found)
    while stack:
        for node in neighbours(stack.pop()):
            if node not in found:
                found.add(node)
                stack.append(node)
    return found


def results_of(graph: fx.Graph) -> list[object]:
    return pytree.arg_tree_leaves(*graph.output_node().args)


class Phases:
    """A ``NodeInfo``, from the nodes at which forward ends and backward starts and ends."""

    def __init__(
        self,
        graph: fx.Graph,
        inputs: Iterable[fx.Node],
        forward_ends: Iterable[fx.Node],
        backward_starts: Iterable[fx.Node] = (),
        backward_ends: Iterable[fx.Node] = (),
    ) -> None:
        self.inputs = list(inputs)
        self._required_fw_nodes = closure(
            [*self.inputs, *forward_ends], lambda node: node.all_input_nodes
        )
        self.tangents_closure = closure(backward_starts, lambda node: node.users)
        self.required_bw_nodes = self.tangents_closure | OrderedSet(backward_ends)
        self.unclaimed_nodes = OrderedSet(
            node
            for node in graph.nodes
            if not self.is_required_fw(node) and not self.is_required_bw(node)
        )
        self._forward = list(filter(self.is_required_fw, graph.nodes))
        self.fw_order = {node: order for order, node in enumerate(self._forward)}

    @classmethod
    def of_rewritten(
        cls,
        graph: fx.Graph,
        old_graph: fx.Graph,
        old: NodeInfo,
        new_of: Mapping[fx.Node, fx.Node],
        moved_forward: Collection[fx.Node] = (),
    ) -> Phases:
        """``graph`` has the inputs and results of ``old_graph``, and ``new_of`` its ops."""
        alive = {
            a: b for a, b in new_of.items() if not b._erased and b not in moved_forward
        }
        results = [
            (before, after)
            for before, after in zip(results_of(old_graph), results_of(graph))
            if isinstance(before, fx.Node) and isinstance(after, fx.Node)
        ]
        known = [*alive.items(), *results]
        return cls(
            graph,
            (alive[node] for node in old.inputs),
            [*moved_forward, *(new for node, new in known if old.is_required_fw(node))],
            (after for before, after in known if before in old.tangents_closure),
            (after for before, after in results if old.is_required_bw(before)),
        )

    @property
    def required_fw_nodes(self) -> list[fx.Node]:
        return self._forward

    def is_required_fw(self, n: fx.Node) -> bool:
        return n in self._required_fw_nodes

    def is_required_bw(self, n: fx.Node) -> bool:
        return n in self.required_bw_nodes
