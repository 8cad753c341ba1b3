"""Carries out a ``PlanSpec`` on a joint graph, and on the graphs that are cut from it."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any, TYPE_CHECKING

from torch._higher_order_ops.tile_loop import tile_loop
from .analysis.values import LOOP, STANDS_FOR
from .compat import assuming_sizes
from .plan import Plan
from .report import report
from .safety.collectives import order_collectives
from .safety.custom_ops import replay_custom_ops
from .safety.decisions import unpin_decisions
from .safety.outputs import snapshot_saved_outputs
from .safety.recompute_rules import make_safe
from .safety.replay import fold_replays
from .safety.rewrites import snapshot_mutated_inputs
from .tiles.tiler import Tiler
from .transforms.tied import make_in_place


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx
    from .plan import PlanSpec
    from .problem import Problem
    from .settings import Target


def plan_on(problem: Problem, spec: PlanSpec) -> Plan:
    """The view of ``spec`` on the graph of ``problem``, which is left as it is."""
    if spec.graph_key is not None and spec.graph_key != problem.graph_key:
        raise ValueError("The plan was made for another graph.")
    planned, saved = problem, problem.default_saved
    if spec.tiling:
        tiler = Tiler.of(problem, spec.tiling.allows_tiles)
        _, planned = tiler.build(tiler.from_spec(spec.tiling))
    if spec.outputs_dropped != planned.outputs_dropped:
        planned = replace(planned, outputs_dropped=spec.outputs_dropped)
    nodes = list(planned.joint_graph.nodes)
    if spec.saved is not None:
        saved = tuple(nodes[position] for position in spec.saved)
    return Plan(
        spec,
        saved,
        planned.order_on_demand(saved),
        None if planned is problem else planned,
        tuple(node.meta[LOOP] for node in nodes if LOOP in node.meta),
    )


def apply_plan(
    problem: Problem,
    spec: PlanSpec,
    target: Target,
    agree: Callable[[fx.Graph, list[fx.Node]], list[fx.Node]] | None = None,
) -> list[fx.Node]:
    """
    Edit the joint graph of ``problem`` for ``spec``, and return the values to save. It
    searches nothing. ``agree`` has the last word on those values.
    """
    with assuming_sizes(dict(spec.sizes)):
        plan = plan_on(problem, spec)
        planned = plan.draft or problem
        if plan.saved == problem.default_saved:
            unpin_decisions(planned.joint_graph)
        final = make_safe(planned.joint_graph, planned.node_info, list(plan.saved))
        if agree:
            final = agree(planned.joint_graph, final)
        if tuple(final) != plan.saved:
            planned = replace(planned)
            order = planned.order_on_demand(final)
            plan = replace(plan, saved=tuple(final), backward_order=order)
        report(planned, target, plan)
        return _edit(problem, plan)


def _write_out(tiled: fx.Graph, graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Put the ops of ``tiled`` in the place of those of ``graph``; the inputs stay."""
    inputs = graph.find_nodes(op="placeholder")
    for node in reversed(graph.nodes):
        if node.op != "placeholder":
            graph.erase_node(node)
    written = dict(zip(tiled.find_nodes(op="placeholder"), inputs))
    owner: Any = graph.owning_module
    names: dict[fx.GraphModule, str] = {}
    for node in tiled.nodes:
        if node in written:
            continue
        new = written[node] = graph.node_copy(node, written.__getitem__)
        new.meta.pop(STANDS_FOR, None)
        if loop := new.meta.pop(LOOP, None):
            # Equivalent blocks share a body, so a backend compiles it once.
            name = names.setdefault(loop.body, f"tile_body_{len(names)}")
            owner.add_module(name, loop.body)
            with graph.inserting_before(new):
                new.update_arg(0, graph.get_attr(name))
    return written


def _edit(problem: Problem, plan: Plan) -> list[fx.Node]:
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
    if plan.spec.keeps_order:
        for ordered in (graph, *(loop.body.graph for loop in plan.tiles)):
            problem.backend.keep_order(ordered)
    for loop in plan.tiles:
        problem.backend.keep_layout(loop.body.graph)
    return saved


def finish_graphs(forward: fx.GraphModule, backward: fx.GraphModule) -> None:
    """What a plan leaves to be done once the joint graph is cut."""
    if fold_replays(forward.graph):
        forward.recompile()
    if order_collectives(backward.graph) | make_in_place(backward.graph):
        backward.recompile()
    # A backend edits the bodies that it compiles, so each graph needs its own.
    for node in forward.graph.find_nodes(op="call_function", target=tile_loop):
        name = node.args[0].target
        if getattr(backward, name, None) is (body := getattr(forward, name)):
            backward.add_module(name, copy.deepcopy(body))
