"""Says what the partitioner decided: ``TORCH_LOGS=activation_memory_plan``."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch._functorch import config
from torch._functorch._activation_checkpointing.buffer_graph import BufferGraph
from torch._functorch._activation_checkpointing.joint_graph_utils import (
    backward_needs,
    storage_bytes,
)
from torch._functorch._activation_checkpointing.knapsack import solve_knapsack
from torch._functorch._activation_checkpointing.liveness import predict_peak
from torch._functorch._activation_checkpointing.op_flops import count_flops
from torch._logging import getArtifactLogger, warning_once


if TYPE_CHECKING:
    from torch import fx
    from torch._functorch._activation_checkpointing.liveness import Peak
    from torch._functorch._activation_checkpointing.saved_bytes_budget import (
        MemoryBudget,
    )


log = logging.getLogger(__name__)
plan_log = getArtifactLogger(__name__, "activation_memory_plan")

_LARGEST_SHOWN = 5


def _format_bytes(nbytes: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} B"


def _describe(node: fx.Node) -> str:
    """The node's name, and the innermost line of user code behind it."""
    frames = re.findall(r'File "(.*)", line (\d+).*\n(.*)', node.stack_trace or "")
    if not frames:
        return node.name
    path, line, code = frames[-1]
    return f"{node.name} at {path}:{line}: {code.strip()}"


@dataclass(frozen=True)
class PlanSummary:
    """One graph's plan. It is the log record's argument, for handlers to read."""

    solver: str
    budget: float
    saved_bytes: int
    # None where the budget does not limit saved bytes.
    budget_bytes: int | None
    predicted_peak_bytes: int
    peak_location: str
    recomputed_flops: int
    forward_flops: int
    # Whether the solver's answer to its knapsack is proved; None if it was not asked.
    proved_optimal: bool | None
    largest_saved: tuple[tuple[int, str], ...]

    def __str__(self) -> str:
        saved = _format_bytes(self.saved_bytes)
        if self.budget_bytes is not None:
            saved += f" of {_format_bytes(self.budget_bytes)} allowed"
        proof = {True: "proved", False: "not proved", None: "no search was needed"}
        lines = [
            f"Activation memory plan: budget {self.budget}, solver {self.solver}",
            f"  saved: {saved}",
            f"  predicted peak: {_format_bytes(self.predicted_peak_bytes)}, "
            f"in {self.peak_location}",
            f"  recomputed: {self.recomputed_flops / max(self.forward_flops, 1):.1%} "
            "of forward FLOPs",
            f"  optimum: {proof[self.proved_optimal]}",
            "  largest saved tensors:" + ("" if self.largest_saved else " none"),
        ]
        lines += [f"    {_format_bytes(n)} {what}" for n, what in self.largest_saved]
        return "\n".join(lines)


def _proved_optimal(budget: MemoryBudget, saved: list[fx.Node]) -> bool | None:
    from torch._functorch.partitioners import _size_of

    solver = config.activation_memory_budget_solver
    if solver == "peak_aware":
        return None if saved is budget.default_plan else False
    if budget.items is None:
        return None
    # The solvers' common signature has no room for a proof. The exact solver is
    # deterministic and fast, so it is asked again when someone wants to know.
    return (
        solver == "dp_knapsack_sliding_hirschberg"
        and solve_knapsack(
            [_size_of(item) for item in budget.items],
            [budget.estimate_runtime(item) for item in budget.items],
            budget.capacity_bytes(budget.share),
        ).proved_optimal
    )


def _summarize(
    budget: MemoryBudget, saved: list[fx.Node], peak: Peak, limits_saved_bytes: bool
) -> PlanSummary:
    solver = config.activation_memory_budget_solver
    flops = {node: count_flops(node) for node in budget.node_info.required_fw_nodes}
    computed = backward_needs(budget.node_info, saved).computed
    kept = sorted(budget.kept_storages(saved), key=storage_bytes, reverse=True)
    return PlanSummary(
        solver=solver if isinstance(solver, str) else type(solver).__name__,
        budget=budget.share,
        saved_bytes=sum(map(storage_bytes, kept)),
        budget_bytes=budget.limit_bytes(budget.share) if limits_saved_bytes else None,
        predicted_peak_bytes=peak.nbytes,
        peak_location=peak.phase + (f" of {_describe(peak.node)}" if peak.node else ""),
        recomputed_flops=sum(n for node, n in flops.items() if node in computed),
        forward_flops=sum(flops.values()),
        proved_optimal=_proved_optimal(budget, saved),
        largest_saved=tuple(
            (storage_bytes(node), _describe(node))
            for node in kept[:_LARGEST_SHOWN]
            if storage_bytes(node)
        ),
    )


def report_plan(budget: MemoryBudget, saved: list[fx.Node]) -> None:
    """Log the plan if asked to, and warn if a knapsack's plan does not lower the peak."""
    by_knapsack = (
        budget.share < 1 and config.activation_memory_budget_solver != "peak_aware"
    )
    logged = plan_log.isEnabledFor(logging.DEBUG)
    if not by_knapsack and not logged:
        return
    graph = BufferGraph(budget.joint_graph, budget.node_info)
    peak = predict_peak(graph, saved)
    if logged:
        plan_log.debug("%s", _summarize(budget, saved, peak, by_knapsack))
    if not by_knapsack:
        return
    # Budget 0 makes no default plan. Saving everything stands in for it.
    default_plan = budget.default_plan or [b.node for b in graph.buffers if b.saveable]
    if (
        budget.saved_bytes(saved) < budget.saved_bytes(default_plan)
        and peak.nbytes >= predict_peak(graph, default_plan).nbytes
    ):
        warning_once(
            log,
            "activation_memory_budget lowers the bytes that a graph saves, but not its "
            "predicted peak memory, which recomputed values or gradients set. If the graph "
            "holds the whole model, set torch._functorch.config."
            "activation_memory_budget_solver = 'peak_aware'. If it is one layer of "
            "many, the savings still add up. TORCH_LOGS=activation_memory_plan has "
            "the figures.",
        )
