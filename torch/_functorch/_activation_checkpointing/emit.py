"""Edits a joint graph, and the graphs that are cut from it, to carry out a plan."""

from __future__ import annotations

import copy
from typing import Any, TYPE_CHECKING

from torch._functorch._activation_checkpointing.graph.custom_ops import (
    replay_custom_ops,
)
from torch._functorch._activation_checkpointing.graph.outputs import (
    snapshot_saved_outputs,
)
from torch._functorch._activation_checkpointing.graph.replay import fold_replays
from torch._functorch._activation_checkpointing.graph.rewrites import (
    snapshot_mutated_inputs,
)
from torch._functorch._activation_checkpointing.graph.tied import make_in_place
from torch._functorch._activation_checkpointing.graph.values import LOOP, STANDS_FOR
from torch._higher_order_ops.tile_loop import tile_loop


if TYPE_CHECKING:
    from torch import fx
    from torch._functorch._activation_checkpointing.plan import Plan, Problem


def _write_out(draft: fx.Graph, graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Put the ops of ``draft`` in the place of those of ``graph``; the inputs stay."""
    inputs = graph.find_nodes(op="placeholder")
    for node in reversed(graph.nodes):
        if node.op != "placeholder":
            graph.erase_node(node)
    written = dict(zip(draft.find_nodes(op="placeholder"), inputs))
    owner: Any = graph.owning_module
    names: dict[fx.GraphModule, str] = {}
    for node in draft.nodes:
        if node in written:
            continue
        new = written[node] = graph.node_copy(node, written.__getitem__)
        new.meta.pop(STANDS_FOR, None)
        if loop := new.meta.pop(LOOP, None):
            # Blocks of one kind share a body, so a backend compiles it once.
            name = names.setdefault(loop.body, f"tile_body_{len(names)}")
            owner.add_module(name, loop.body)
            with graph.inserting_before(new):
                new.update_arg(0, graph.get_attr(name))
    return written


def emit(problem: Problem, plan: Plan) -> list[fx.Node]:
    """Edit the joint graph of ``problem`` for ``plan``, and return the values to save."""
    graph, planned = problem.joint_graph, plan.draft or problem
    saved = snapshot_mutated_inputs(
        planned.joint_graph, planned.node_info, list(plan.saved)
    )
    if plan.saved != problem.default_saved:
        saved = snapshot_saved_outputs(planned.joint_graph, planned.node_info, saved)
        if problem.backend.replays_random_ops:
            saved = replay_custom_ops(planned.node_info, saved)
    if planned.joint_graph is not graph:
        written = _write_out(planned.joint_graph, graph)
        saved = [written[node] for node in saved]
    if plan.keeps_order:
        for ordered in (graph, *(loop.body.graph for loop in plan.tiles)):
            problem.backend.keep_order(ordered)
    for loop in plan.tiles:
        problem.backend.keep_layout(loop.body.graph)
    return saved


def finish_graphs(forward: fx.GraphModule, backward: fx.GraphModule) -> None:
    """What a plan leaves to be done once the joint graph is cut."""
    if fold_replays(forward.graph):
        forward.recompile()
    if make_in_place(backward.graph):
        backward.recompile()
    # A backend edits the bodies that it compiles, so each graph needs its own.
    for node in forward.graph.find_nodes(op="call_function", target=tile_loop):
        name = node.args[0].target
        if getattr(backward, name, None) is (body := getattr(forward, name)):
            backward.add_module(name, copy.deepcopy(body))
