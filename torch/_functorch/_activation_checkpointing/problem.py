"""One joint graph to plan, and the hook by which a step's limit decides its plan."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TYPE_CHECKING

from torch import fx
from torch.utils._ordered_set import OrderedSet
from .analysis.flops import count_flops, is_costly
from .analysis.identity import describe_graph
from .analysis.phases import Phases
from .analysis.sizes import dynamic_sizes
from .analysis.values import backward_needs, is_tensor, storage_bytes, storage_root
from .cache import key_of
from .compat import size_hint
from .memory.buffers import BufferGraph
from .plan import PlanSpec
from .safety.rewrites import find_mutated_inputs


if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    import sympy

    from .analysis.values import NodeInfo
    from .memory.backend import BackendModel
    from .memory.workspace import WorkspaceProbe
    from .plan import Plan


def _is_barrier(node: fx.Node) -> bool:
    namespace = getattr(node.target, "namespace", None)
    return (
        namespace == "streams" or getattr(node.target, "__name__", "") == "control_deps"
    )


@dataclass(frozen=True)
class Problem:
    """
    One joint graph to plan, with its costs and the model of the backend that runs it.

    Derived facts are computed on first use, so that budget 1 pays for none of them.
    A rewrite of the graph therefore needs a new Problem.
    """

    joint_graph: fx.Graph
    node_info: NodeInfo
    backend: BackendModel
    # What the partitioner saves at budget 1.
    default_saved: tuple[fx.Node, ...]
    estimate_runtime: Callable[[fx.Node], float]
    # Whether an op is worth the estimator's time.
    is_estimated: Callable[[fx.Node], bool]
    # Whether the caller is taken to free forward's outputs before backward.
    outputs_dropped: bool = False
    # A gain of so few bytes is not worth a tile. The default is two pages.
    negligible_bytes: int = 8192

    @functools.cached_property
    def graph_key(self) -> str:
        """Equal for graphs to which the same plans apply, as those of two layers do."""
        return key_of(describe_graph(self.joint_graph), self.backend.channels_last)

    @functools.cached_property
    def derived(self) -> dict[Any, Any]:
        """For what later stages work out of this graph, and would share."""
        return {}

    def sizes(self) -> tuple[tuple[sympy.Symbol, int], ...]:
        """The values that dynamic sizes are being planned at."""
        return tuple(
            (s, size_hint(size))
            for s, size in dynamic_sizes(self.node_info.inputs).items()
        )

    def spec_saving(self, saved: Iterable[fx.Node], **fields: Any) -> PlanSpec:
        """The plan that saves these nodes of the graph as it is."""
        positions = positions_of(self.joint_graph, saved)
        return PlanSpec(self.graph_key, positions, sizes=self.sizes(), **fields)

    def afresh(self) -> Problem:
        """The same graph with nothing derived yet, to be planned at other sizes."""
        estimate = getattr(self.estimate_runtime, "__wrapped__", self.estimate_runtime)
        return replace(self, estimate_runtime=functools.cache(estimate))

    def probing(self, probe: WorkspaceProbe) -> Problem:
        """The same graph, with its kernels' workspace measured by ``probe``."""
        return replace(self, backend=self.backend.using(probe=probe))

    def copy(self) -> Problem:
        """A Problem on a graph of its own, which emitting a plan leaves as it is."""
        graph = fx.Graph(owning_module=self.joint_graph.owning_module)
        copies: dict[fx.Node, fx.Node] = {}
        for node in self.joint_graph.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        return replace(
            self.afresh(),
            joint_graph=graph,
            node_info=Phases.of_rewritten(
                graph, self.joint_graph, self.node_info, copies
            ),
            default_saved=tuple(copies[node] for node in self.default_saved),
        )

    @functools.cached_property
    def buffers(self) -> BufferGraph:
        """The ops and buffers, with their bytes and what may be recomputed."""
        return BufferGraph(
            self.joint_graph, self.node_info, self.backend, self.outputs_dropped
        )

    def buffers_saving(
        self, saved: Iterable[fx.Node], keeps_order: bool = False
    ) -> BufferGraph:
        """
        ``buffers``, where forward also runs the ops of backward that are saved, and the
        backend may move ops unless the plan ``keeps_order``.
        """
        graph, info = self.joint_graph, self.node_info
        moved = [n for n in saved if is_tensor(n) and not info.is_required_fw(n)]
        if not moved and (keeps_order or not self.backend.differs_unplanned(graph)):
            return self.buffers
        same = {node: node for node in graph.nodes}
        phases = Phases.of_rewritten(graph, graph, info, same, OrderedSet(moved))
        return BufferGraph(
            graph, phases, self.backend, self.outputs_dropped, keeps_order
        )

    def buffers_under(self, plan: Plan) -> BufferGraph:
        return self.buffers_saving(plan.saved, plan.spec.keeps_order)

    @functools.cached_property
    def default_buffers(self) -> BufferGraph:
        return self.buffers_saving(self.default_saved)

    @functools.cached_property
    def can_be_rewritten(self) -> bool:
        """Whether data and side effects are all that orders the graph's ops."""
        return self.joint_graph.owning_module is not None and not any(
            "stream" in node.meta.get("custom", ()) or _is_barrier(node)
            for node in self.joint_graph.nodes
        )

    @functools.cached_property
    def _seconds_per_runtime(self) -> float:
        costly = list(filter(is_costly, self.node_info.required_fw_nodes))
        if runtime := sum(map(self.estimate_runtime, costly)):
            return sum(map(self.seconds, costly)) / runtime
        # Only custom ops are estimated, and are taken to be bound by memory.
        others = list(filter(self.is_estimated, self.node_info.required_fw_nodes))
        runtime = sum(map(self.estimate_runtime, others))
        return sum(map(self.seconds, others)) / runtime if runtime else 0

    def seconds(self, op: fx.Node) -> float:
        """By the model of its device."""
        return self.backend.seconds(op, count_flops(op))

    def phase_seconds(self) -> tuple[float, float]:
        """Of forward's own ops, and of backward's."""
        seconds = [0.0, 0.0]
        for node in self.joint_graph.nodes:
            seconds[not self.node_info.is_required_fw(node)] += self.seconds(node)
        return seconds[0], seconds[1]

    def cost(self, op: fx.Node) -> float:
        """The seconds that running ``op`` of forward again takes, by the estimator."""
        if self.is_estimated(op):
            return self.estimate_runtime(op) * self._seconds_per_runtime
        return self.backend.seconds(op)

    @functools.cached_property
    def _mutated_inputs(self) -> OrderedSet[fx.Node]:
        return find_mutated_inputs(self.joint_graph, self.node_info)

    def kept_storages(self, saved: Iterable[fx.Node]) -> OrderedSet[fx.Node]:
        """
        The nodes that allocate what ``saved`` keeps alive for backward.

        A storage is kept once and whole, however many views of it are saved. Inputs
        are alive anyway, except for the copy of one that forward mutates.
        """
        roots = map(storage_root, backward_needs(self.node_info, saved).saved)
        return OrderedSet(
            root
            for root in roots
            if root.op == "call_function" or root in self._mutated_inputs
        )

    def saved_bytes(self, saved: Iterable[fx.Node]) -> int:
        return sum(map(storage_bytes, self.kept_storages(saved)))

    def order_on_demand(self, saved: Iterable[fx.Node]) -> tuple[fx.Node, ...]:
        """Backward's ops in graph order, each after what it is the first to need."""
        pending = backward_needs(self.node_info, saved).computed
        order: list[fx.Node] = []
        started = False
        for node in self.joint_graph.nodes:
            on_tangent = node in self.node_info.tangents_closure
            started |= on_tangent and node.op != "placeholder"
            if node.op == "output":
                stack = node.all_input_nodes
            else:
                stack = [node] if started else []
            needed = []
            while stack:
                if (top := stack.pop()) in pending:
                    pending.remove(top)
                    needed.append(top)
                    stack += top.all_input_nodes
            order += (op for op in sorted(needed) if op.op == "call_function")
        return tuple(order)


def positions_of(graph: fx.Graph, nodes: Iterable[fx.Node]) -> tuple[int, ...]:
    position = {node: index for index, node in enumerate(graph.nodes)}
    return tuple(position[node] for node in nodes)


# It also returns the problem that its plan is for, which it has rewritten.
Decider = Callable[[Problem], tuple[Problem, PlanSpec]]

_decider: ContextVar[Decider] = ContextVar("plan_decider")


@contextlib.contextmanager
def decided_by(decider: Decider) -> Iterator[None]:
    """Let ``decider`` plan what is compiled meanwhile, in place of the settings."""
    token = _decider.set(decider)
    try:
        yield
    finally:
        _decider.reset(token)


def active_decider() -> Decider | None:
    return _decider.get(None)
