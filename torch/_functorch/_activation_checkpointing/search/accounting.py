"""Holds a plan to ``activation_memory_budget``, counted in bytes really kept."""

from __future__ import annotations

import functools
import logging
from typing import TYPE_CHECKING

from torch._logging import warning_once
from torch.utils._ordered_set import OrderedSet
from ..analysis.flops import is_costly
from ..analysis.values import backward_needs, storage_bytes, storage_root
from ..safety.recompute_rules import cheapest_safe_cut, find_unrecomputable, is_safe


if TYPE_CHECKING:
    from collections.abc import Iterable

    from torch import fx
    from ..problem import Problem


log = logging.getLogger(__name__)


def _results_of(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """``nodes`` as they can be saved: an op with several results stands for those."""
    return [
        result
        for node in nodes
        for result in (
            node.users if isinstance(node.meta.get("val"), (tuple, list)) else (node,)
        )
    ]


class SavedBytesBudget:
    """
    The budget of one joint graph: a share of the bytes that its default plan keeps.

    A solver only says which costly ops not to recompute. The cut is made afterwards
    by other weights and can come out larger, so it is checked and repaired here.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.default_bytes = problem.saved_bytes(problem.default_saved)

    @functools.cached_property
    def _safe_cut(self) -> list[fx.Node]:
        return cheapest_safe_cut(self.problem.joint_graph, self.problem.node_info)

    def limit_bytes(self, share: float) -> int:
        return int(share * self.default_bytes)

    def capacity_bytes(self, share: float) -> int:
        """What is left for the solver after charging what must be saved."""
        return max(
            self.limit_bytes(share) - self.problem.saved_bytes(self._safe_cut), 0
        )

    def open_items(self, candidates: Iterable[fx.Node]) -> list[fx.Node]:
        """The candidates whose fate is open: not those that must be saved."""
        settled = OrderedSet(
            [*self._safe_cut, *find_unrecomputable(self.problem.node_info)]
        )
        return [node for node in candidates if node not in settled]

    def repair(
        self, saved: list[fx.Node], kept_items: list[fx.Node], share: float
    ) -> list[fx.Node]:
        """Return the cut ``saved`` if it fits, or else save ``kept_items`` as such."""
        if self._fits(saved, share):
            return saved
        free = [node for node in saved if not storage_bytes(node)]
        return self._trim(free + _results_of(kept_items), share)

    def enforce(self, saved: list[fx.Node], share: float) -> list[fx.Node]:
        """Return a safe plan within the budget, or else the smallest safe plan."""
        saved = _results_of(saved)
        if self._fits(saved, share):
            return saved
        required = self.problem.saved_bytes(self._safe_cut)
        if required > self.limit_bytes(share):
            warning_once(
                log,
                "activation_memory_budget=%s allows %d bytes, but %d bytes must be "
                "saved because they cannot be recomputed (random ops, mutated "
                "inputs, side effects, collectives or MUST_SAVE). Saving only those.",
                share,
                self.limit_bytes(share),
                required,
            )
        return self._trim(saved, share)

    def _fits(self, saved: list[fx.Node], share: float) -> bool:
        return self.problem.saved_bytes(saved) <= self.limit_bytes(share) and is_safe(
            self.problem.node_info, saved
        )

    def _trim(self, saved: list[fx.Node], share: float) -> list[fx.Node]:
        """Drop the storages that spare the least runtime per byte until it fits."""
        if self.problem.saved_bytes(self._safe_cut) > self.limit_bytes(share):
            return self._safe_cut
        required = self.problem.kept_storages(self._safe_cut)
        while True:
            # A drop can uncover a part of the safe cut that was not needed before.
            saved, computed = backward_needs(
                self.problem.node_info, saved + self._safe_cut
            )
            excess = self.problem.saved_bytes(saved) - self.limit_bytes(share)
            if excess <= 0:
                return saved
            optional = [
                root
                for root in self.problem.kept_storages(saved) - required
                if storage_bytes(root) and root.op != "placeholder"
            ]
            if not optional:
                return self._safe_cut
            available = computed | OrderedSet(saved)
            # Bytes freed beyond the excess are worth nothing.
            cheapest = min(
                optional,
                key=lambda root: (
                    self._runtime_to_rebuild(root, available)
                    / min(storage_bytes(root), excess)
                ),
            )
            saved = [node for node in saved if storage_root(node) is not cheapest]

    def _runtime_to_rebuild(
        self, root: fx.Node, available: OrderedSet[fx.Node]
    ) -> float:
        rebuilt = OrderedSet([root])
        stack = [root]
        while stack:
            for arg in stack.pop().all_input_nodes:
                if arg not in available and arg not in rebuilt:
                    rebuilt.add(arg)
                    stack.append(arg)
        return sum(
            self.problem.estimate_runtime(node) for node in rebuilt if is_costly(node)
        )
