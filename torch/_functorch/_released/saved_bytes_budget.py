"""Released import path. See ``budget/accounting.py``."""

from collections.abc import Callable, Iterable
from functools import cache

from torch import fx
from torch._functorch._activation_checkpointing.budget.accounting import (
    log,
    SavedBytesBudget,
)
from torch._functorch._activation_checkpointing.graph.backend import backend_of
from torch._functorch._activation_checkpointing.graph.flops import is_costly
from torch._functorch._activation_checkpointing.plan import Problem
from torch._functorch.partitioners import is_non_builtin_to_include, NodeInfo
from torch.utils._ordered_set import OrderedSet


__all__ = ["log", "MemoryBudget"]


def _is_priced(node: fx.Node) -> bool:
    return is_costly(node) or is_non_builtin_to_include(node)


class MemoryBudget(SavedBytesBudget):
    """A SavedBytesBudget with a share of its own, whose default plan is set later."""

    def __init__(
        self,
        joint_graph: fx.Graph,
        node_info: NodeInfo,
        share: float,
        estimate_runtime: Callable[[fx.Node], float],
    ) -> None:
        self.joint_graph, self.node_info, self.share = joint_graph, node_info, share
        self.estimate_runtime = cache(estimate_runtime)
        self.items: list[fx.Node] | None = None
        self.default_plan = None

    @property
    def default_plan(self) -> list[fx.Node] | None:
        return self._default_plan

    @default_plan.setter
    def default_plan(self, saved: list[fx.Node] | None) -> None:
        self._default_plan = saved
        problem = Problem(
            self.joint_graph,
            self.node_info,
            backend_of(self.joint_graph),
            tuple(saved or ()),
            self.estimate_runtime,
            _is_priced,
        )
        super().__init__(problem)
        self.default_bytes = self.default_bytes if saved else 0

    def kept_storages(self, saved: Iterable[fx.Node]) -> OrderedSet[fx.Node]:
        return self.problem.kept_storages(saved)

    def saved_bytes(self, saved: Iterable[fx.Node]) -> int:
        return self.problem.saved_bytes(saved)

    def enforce(
        self, saved: list[fx.Node], share: float | None = None
    ) -> list[fx.Node]:
        share = self.share if share is None else share
        return saved if share == 1 else super().enforce(saved, share)
