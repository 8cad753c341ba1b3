"""The values that pass through planning, and the hooks to decide or observe a plan."""

from __future__ import annotations

import contextlib
import functools
from collections import OrderedDict
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TYPE_CHECKING

from torch import fx
from torch._functorch._activation_checkpointing.graph.buffers import BufferGraph
from torch._functorch._activation_checkpointing.graph.flops import (
    count_flops,
    is_costly,
)
from torch._functorch._activation_checkpointing.graph.phases import Phases
from torch._functorch._activation_checkpointing.graph.rewrites import (
    find_mutated_inputs,
)
from torch._functorch._activation_checkpointing.graph.values import (
    backward_needs,
    is_tensor,
    is_view,
    LOOP,
    storage_bytes,
    storage_root,
)
from torch.utils._ordered_set import OrderedSet
from torch.utils.hooks import RemovableHandle


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from torch._functorch._activation_checkpointing.graph.backend import BackendModel
    from torch._functorch._activation_checkpointing.graph.scratch import ScratchProbe
    from torch._functorch._activation_checkpointing.graph.values import NodeInfo
    from torch._functorch._activation_checkpointing.summary import PlanSummary


@dataclass(frozen=True)
class Target:
    """What the user asked for."""

    # A built-in solver's name, or a CustomKnapsackSolver.
    solver: object
    budget: float
    peak_limit_bytes: int | None = None
    tiling: bool = True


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
    is_priced: Callable[[fx.Node], bool]
    # Whether the caller is taken to free forward's outputs before backward.
    outputs_dropped: bool = False
    # A gain of so few bytes is not worth a tile. The default is two pages.
    negligible_bytes: int = 8192

    def afresh(self) -> Problem:
        """The same graph with nothing derived yet, to be planned at other sizes."""
        estimate = getattr(self.estimate_runtime, "__wrapped__", self.estimate_runtime)
        return replace(self, estimate_runtime=functools.cache(estimate))

    def probing(self, probe: ScratchProbe) -> Problem:
        """The same graph, with its kernels' scratch memory measured by ``probe``."""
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
        return self.buffers_saving(plan.saved, plan.keeps_order)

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
    def _flops_per_runtime(self) -> float:
        costly = list(filter(is_costly, self.node_info.required_fw_nodes))
        runtime = sum(map(self.estimate_runtime, costly))
        return sum(map(count_flops, costly)) / runtime if runtime else 1.0

    def price(self, op: fx.Node) -> float:
        """The time that running ``op`` of forward again takes, in FLOPs."""
        if self.is_priced(op):
            return self.estimate_runtime(op) * self._flops_per_runtime
        return 0 if op.op != "call_function" or is_view(op) else self.backend.price(op)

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


@dataclass(frozen=True)
class Plan:
    """How one graph's backward gets the values of forward."""

    saved: tuple[fx.Node, ...]
    # The ops as backward runs them, the recomputed ones included.
    backward_order: tuple[fx.Node, ...]
    # If set, the nodes are those of this rewritten graph. It has a node for each
    # region that runs in tiles, and for each time that an op is recomputed.
    draft: Problem | None = field(default=None, compare=False, repr=False)
    # Whether the backend must keep to that order for the plan to reach its target.
    keeps_order: bool = False
    # Whether it was asked for the lowest peak that can be found.
    is_lowest: bool = False
    # The bytes that may be saved; None if the target does not limit them.
    budget_bytes: int | None = None
    # The predicted peak that it had to keep to; None if there was none.
    goal_bytes: int | None = field(default=None, compare=False)
    # Both are None if no search was needed. A proof is that of the knapsack.
    proved_optimal: bool | None = None
    solve_seconds: float | None = field(default=None, compare=False)
    # The predicted figures. A plan that reaches an observer has them.
    summary: PlanSummary | None = None

    @property
    def tiles(self) -> tuple[Any, ...]:
        """The ``Loop`` of each region that runs in tiles, forward's first."""
        nodes = self.draft.joint_graph.nodes if self.draft else ()
        return tuple(node.meta[LOOP] for node in nodes if LOOP in node.meta)


_decider: ContextVar[Callable[[Problem], Plan]] = ContextVar("plan_decider")


@contextlib.contextmanager
def decided_by(decider: Callable[[Problem], Plan]) -> Iterator[None]:
    """Let ``decider`` plan what is compiled meanwhile, in place of the settings."""
    token = _decider.set(decider)
    try:
        yield
    finally:
        _decider.reset(token)


def active_decider() -> Callable[[Problem], Plan] | None:
    return _decider.get(None)


_observers: OrderedDict[int, tuple[Callable[[Plan], object], Callable[[], bool]]] = (
    OrderedDict()
)


def register_plan_observer(
    observer: Callable[[Plan], object], *, when: Callable[[], bool] = lambda: True
) -> RemovableHandle:
    """
    Call ``observer`` with the final plan of each graph that is partitioned.

    A graph that comes from a compile cache is not partitioned. Predicting a plan's
    figures takes time, which is spent only if some observer's ``when()`` is true.
    The handle removes the observer, and works as a context manager::

        plans = []
        with register_plan_observer(plans.append):
            torch.compile(model)(x)
        print(plans[0].summary.predicted_peak_bytes)
    """
    handle = RemovableHandle(_observers)
    _observers[handle.id] = observer, when
    return handle


def active_observers() -> list[Callable[[Plan], object]]:
    return [observer for observer, when in _observers.values() if when()]
