"""Prepares a joint graph so that cutting it at the saved values carries out a plan."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch._functorch._activation_checkpointing.graph.rewrites import (
    snapshot_mutated_inputs,
)


if TYPE_CHECKING:
    from torch import fx
    from torch._functorch._activation_checkpointing.plan import Plan, Problem


def _copy_repeated_ops(problem: Problem, order: tuple[fx.Node, ...]) -> None:
    # The partitioner runs a node once in backward, just before its first reader. So
    # a second run is a second node, and so is an op of forward that reads one.
    graph = problem.joint_graph
    latest: dict[fx.Node, fx.Node] = {}
    unplaced: list[fx.Node] = []
    for node in order:
        moved = {
            arg: latest[arg]
            for arg in node.all_input_nodes
            if latest.get(arg, arg) is not arg
        }
        if not problem.node_info.is_required_fw(node):
            for copy in unplaced:
                node.prepend(copy)
            unplaced.clear()
            for arg, copy in moved.items():
                node.replace_input_with(arg, copy)
        elif node in latest or moved:
            with graph.inserting_before(graph.output_node()):
                latest[node] = graph.node_copy(node, lambda arg: moved.get(arg, arg))
            unplaced.append(latest[node])
        else:
            latest[node] = node


def emit(problem: Problem, plan: Plan) -> list[fx.Node]:
    """Edit the joint graph for ``plan``, and return the values to save."""
    graph = problem.joint_graph
    _copy_repeated_ops(problem, plan.backward_order)
    saved = snapshot_mutated_inputs(graph, problem.node_info, list(plan.saved))
    if plan.keeps_order:
        problem.backend.keep_order(graph)
    return saved
