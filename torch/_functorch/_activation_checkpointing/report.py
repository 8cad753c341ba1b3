"""Predicts the figures of a final plan, and hands it to observers such as the log."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING

from torch._logging import getArtifactLogger, warning_once
from .analysis.flops import forward_flops, recomputed_flops
from .analysis.names import describe_op, describe_value
from .analysis.values import is_body, storage_bytes
from .memory.liveness import LivenessModel, predict_peak
from .plan import active_observers, register_plan_observer
from .summary import PlanSummary
from .tiles.explain import tiled_regions, untiled_tensors


if TYPE_CHECKING:
    from collections.abc import Iterable

    from .plan import Plan
    from .problem import Problem
    from .settings import Target


# Handlers are attached by this name, whichever module does the logging.
_LOGGER_NAME = "torch._functorch._activation_checkpointing.plan_summary"
log = logging.getLogger(_LOGGER_NAME)
plan_log = getArtifactLogger(_LOGGER_NAME, "activation_memory_plan")

_LARGEST_SHOWN = 5

register_plan_observer(
    lambda plan: plan_log.debug("%s", plan.summary),
    when=lambda: plan_log.isEnabledFor(logging.DEBUG),
)


def _largest(values: Iterable[tuple[int, str]]) -> tuple[tuple[int, str], ...]:
    """Equal values, as those of repeated layers are, make one line."""
    lines = (
        (count * nbytes, f"{count} x {what}" if count > 1 else what)
        for (nbytes, what), count in Counter(values).items()
        if nbytes
    )
    return tuple(sorted(lines, key=lambda line: -line[0])[:_LARGEST_SHOWN])


def _alive_at_peak(model: LivenessModel) -> tuple[tuple[int, str], ...]:
    alive = [(model.graph.buffers[i], n) for i, n in model.alive_at_peak().items()]
    gradient_bytes = sum(n for buffer, n in alive if buffer.held_from_backward)
    workspace_bytes = model.peak_bytes() - sum(n for _, n in alive)
    return _largest(
        [
            *(
                (n, describe_value(b.node))
                for b, n in alive
                if not b.held_from_backward
            ),
            (gradient_bytes, "gradients of the graph's inputs and outputs"),
            (max(workspace_bytes, 0), "workspace of that op"),
        ]
    )


def summarize(problem: Problem, target: Target, plan: Plan) -> PlanSummary:
    solver = target.solver
    graph = problem.buffers_under(plan)
    model = LivenessModel(graph, graph.buffers_of(plan.saved))
    peak = model.peak()
    info = problem.node_info
    kept = problem.kept_storages(plan.saved)
    return PlanSummary(
        solver=solver if isinstance(solver, str) else type(solver).__name__,
        budget=target.budget,
        saved_bytes=sum(map(storage_bytes, kept)),
        budget_bytes=plan.spec.budget_bytes,
        predicted_peak_bytes=peak.nbytes,
        peak_location=peak.phase
        + (f" of {describe_op(peak.node)}" if peak.node else ""),
        recomputed_flops=recomputed_flops(info, plan.saved),
        forward_flops=forward_flops(info),
        proved_optimal=plan.spec.proved_optimal,
        largest_saved=_largest((storage_bytes(n), describe_value(n)) for n in kept),
        alive_at_peak=_alive_at_peak(model),
        tiled=tiled_regions(problem),
        untiled=untiled_tensors(problem, plan)
        if plan.spec.keeps_order and target.tiling
        else (),
    )


def _saves_bytes_in_vain(problem: Problem, plan: Plan) -> bool:
    default = problem.default_saved
    return (
        not is_body(problem.joint_graph)
        and problem.saved_bytes(plan.saved) < problem.saved_bytes(default)
        and predict_peak(problem.buffers_under(plan), plan.saved).nbytes
        >= predict_peak(problem.default_buffers, default).nbytes
    )


def report(problem: Problem, target: Target, plan: Plan) -> None:
    """Show ``plan`` to the observers, and warn if its savings do not lower the peak."""
    if observers := active_observers():
        plan = replace(plan, summary=summarize(problem, target, plan))
        for observer in observers:
            observer(plan)
    if problem.outputs_dropped and target.peak_limit_bytes:
        warning_once(
            log,
            "activation_memory_peak_limit can be met only if the tensors that the graph "
            "returns beside its loss are freed before backward. Keep only the loss, "
            "as in model(**batch).loss.backward().",
        )
    if plan.spec.budget_bytes is not None and _saves_bytes_in_vain(problem, plan):
        warning_once(
            log,
            "activation_memory_budget lowers the bytes that a graph saves, but not its "
            "predicted peak memory, which recomputed values or gradients set. If the graph "
            "holds the whole model, set torch._functorch.config."
            "activation_memory_budget_solver = 'peak_aware'. If it is one layer of "
            "many, the savings still add up. TORCH_LOGS=activation_memory_plan has "
            "the figures.",
        )
