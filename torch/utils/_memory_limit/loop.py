"""
Decides, from step to step, when to measure and when to plan.

Two steps are measured, since the first has no optimizer state yet. Plans are chosen
after them, and each step that runs new plans is measured in turn. Once one has held,
the loop is settled, until a graph meets a call that no measured step had.
"""

from __future__ import annotations

import contextlib
import warnings
import weakref
from typing import Any, TYPE_CHECKING

import torch
from torch._functorch._activation_checkpointing.graph.scratch import ScratchProbe
from torch._functorch._activation_checkpointing.peak_limit import as_out_of_memory
from torch._functorch._activation_checkpointing.summary import format_bytes
from torch.utils._memory_limit import allocator, hooks, report
from torch.utils._memory_limit.allocate import Allocation, Options
from torch.utils._memory_limit.graphs import Graph
from torch.utils._memory_limit.ledger import Census, Kind, Ledger, storages_of
from torch.utils._memory_limit.meter import Meter, Snapshot
from torch.utils._memory_limit.points import Points
from torch.utils._memory_limit.ranks import Ranks


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from torch import fx
    from torch._functorch._activation_checkpointing.peak.frontier import Heights
    from torch.utils._memory_limit.graphs import Stage
    from torch.utils._memory_limit.points import Point


_STEPS_TO_MEASURE = 2
# Shares of the limit: for what no plan accounts for, and the least and the most that
# is left for a caching allocator to strand.
_MARGIN = 0.01
_STRANDED = 0.03, 0.25
# Tensors that last are cut from the blocks that a running graph has freed. So plans that
# have not run yet are taken to strand this share of their working memory.
_STRANDED_WORKING = 0.5


class Loop:
    def __init__(self, device: torch.device, limit_bytes: int, strict: bool) -> None:
        self.device, self.limit_bytes, self._strict = device, limit_bytes, strict
        self._asked_bytes = limit_bytes
        self.graphs: list[Graph] = []
        self.meter: Meter | None = None
        # That of the measured steps since the plans last changed.
        self.peak: Snapshot | None = None
        self.steps = self.weight_bytes = self.stranded_bytes = 0
        self.in_step = self.surprised = self.ran_planned = self.has_refused = False
        self.notes: dict[str, str] = {}

        self._ledger, self._points, self._ranks = Ledger(device), Points(), Ranks()
        self._probe = ScratchProbe(0)
        self._steps_to_measure = _STEPS_TO_MEASURE
        self._plans_are_new = self._plans_are_due = False
        self._shortfall_bytes = self._state_entries = 0
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        # What was compiled before has no frontier.
        torch._dynamo.reset_code_caches()

    @property
    def is_settled(self) -> bool:
        return not self._steps_to_measure

    @property
    def _usable_bytes(self) -> int:
        return int((1 - _MARGIN) * self.limit_bytes)

    def probe(self) -> ScratchProbe:
        """It keeps to what is free under the limit now, or was at the last peak."""
        used = self._ledger.live_bytes
        if self.in_step and not self.meter and self.peak:
            used = self.peak.nbytes
        room_bytes = self.limit_bytes - self.stranded_bytes - used
        allocator.release_cache(self.device)
        if (free_bytes := self.free_bytes()) is not None:
            room_bytes = min(room_bytes, free_bytes)
        self._probe.room_bytes = room_bytes
        return self._probe

    def free_bytes(self) -> int | None:
        """What the current accelerator may still reserve, if it is the limited one."""
        if self.device.type == "cpu":
            return None
        module = torch.get_device_module(self.device)
        if module.current_device() != self.device.index:
            return None
        return self._usable_bytes - module.memory_reserved(self.device)

    def has_room_for(self, graph: Graph) -> bool:
        """Whether the plans still fit where ``graph`` runs, after what it has learned."""
        heights = self._planned_heights(set())
        points = self._points.at({g: g.bound for g in self.graphs})
        return all(
            point.total(heights) <= self.limit_bytes - self.stranded_bytes
            for point in points
            if heights.keys() >= set(point.stages)
            and any(stage.graph is graph for stage in point.stages)
        )

    def compile(
        self, compiler: hooks.Compiler, gm: fx.GraphModule, inputs: list[Any]
    ) -> Callable[..., Any]:
        graph = Graph(self, compiler, gm, inputs)  # type: ignore[arg-type]
        if graph.stages:
            self.graphs.append(graph)
        return graph

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        self.ran_planned = False
        self._notice_new_state()
        meter = self.meter = None if self.is_settled else self._new_meter()
        hooks.active_loop, self.in_step = self, True
        try:
            with meter.measuring() if meter else contextlib.nullcontext():
                yield
        finally:
            hooks.active_loop, self.meter, self.in_step = None, None, False
            for graph in self.graphs:
                graph.end_step(measured=meter is not None)
        self.steps += 1
        if meter:
            self._review(meter)
        elif self._ranks.any(self.surprised)[0]:
            self._steps_to_measure = _STEPS_TO_MEASURE
        self.surprised = False

    def _keep_to_device(self) -> None:
        """Libraries take memory as they load, so each measured step asks again."""
        obtainable_bytes = allocator.obtainable_bytes(self.device)
        self.limit_bytes = min(self._asked_bytes, obtainable_bytes or self._asked_bytes)
        if self.limit_bytes < self._asked_bytes:
            self._warn(
                "device",
                f"MemoryLimit: {self.device} can give this process only "
                f"{format_bytes(self.limit_bytes)}, so that is the limit in place of "
                f"{format_bytes(self._asked_bytes)}.",
            )

    def _new_meter(self) -> Meter:
        if not self._plans_are_new:
            allocator.release_cache(self.device)
        self._keep_to_device()
        census = Census.take()
        self._optimizers.update(census.optimizers)
        self._state_entries = self._count_state()
        ceiling = allocator.Ceiling(self.device, self._usable_bytes)
        meter = Meter(self._ledger, census, self._points, ceiling)
        self.weight_bytes = self._ledger.bytes_of[Kind.WEIGHTS]
        return meter

    def _count_state(self) -> int:
        return sum(len(getattr(x, "state", ())) for x in self._optimizers)

    def _notice_new_state(self) -> None:
        """An optimizer makes its state in its first step, whenever that comes."""
        if (entries := self._count_state()) > self._state_entries:
            self._points, self._plans_are_due = Points(), self.steps > 1
            self.surprised = True
            for graph in self.graphs:
                graph.forget_plans()
        self._state_entries = entries

    def _review(self, meter: Meter) -> None:
        if self._plans_are_new or not self.peak or meter.peak.nbytes > self.peak.nbytes:
            self.peak = meter.peak
        self._leave_room_for_allocator(meter)
        lowest = None if self.ran_planned else self._lowest(meter)
        is_over = lowest is not None and lowest.nbytes > self.limit_bytes
        trained, any_over, again = self._ranks.any(
            meter.trained, is_over, self._plans_are_due
        )
        self._plans_are_new = self._plans_are_due = False
        if meter.trained:
            self._check_coverage(meter)
        if any_over:
            self._refuse(report.refusal(self, lowest) if is_over else None)  # type: ignore[arg-type]
        if not trained:
            return
        self._steps_to_measure = 1 if again else self._steps_to_measure - 1
        if not self._steps_to_measure:
            self._plans_are_new = self._plan(meter)
            self._steps_to_measure = int(self._plans_are_new)

    def _leave_room_for_allocator(self, meter: Meter) -> None:
        """It holds more than the peak, since a free block does not suit every size."""
        if meter.reserved_bytes is None:
            return
        least = int(_STRANDED[0] * self.limit_bytes)
        nbytes = meter.reserved_bytes - meter.peak.nbytes
        if self.ran_planned:
            # The figure differs from plan to plan, so those that held are kept. So are
            # those that only the leanest could replace.
            has_held = not meter.retries and meter.reserved_bytes <= self.limit_bytes
            if has_held or not all(graph.may_compile for graph in self.graphs):
                return
            if meter.retries:  # It would have held more, had it been let.
                nbytes = max(nbytes, self.limit_bytes - meter.peak.nbytes) + least
        self._strand(max(nbytes, least))

    def _strand(self, nbytes: int) -> bool:
        """Leave so much to the allocator, if that is more. Return whether it is."""
        nbytes = min(nbytes, int(_STRANDED[1] * self.limit_bytes))
        is_more = nbytes > self.stranded_bytes
        self.stranded_bytes = max(nbytes, self.stranded_bytes)
        return is_more

    def _lowest(self, meter: Meter) -> Snapshot:
        """The peak of a step like this one that starts with the optimizer's state."""
        bytes_of = meter.graph_peak.bytes_of.copy()
        bytes_of[Kind.OPTIMIZER] = self._ledger.bytes_of[Kind.OPTIMIZER]
        expected = Snapshot(bytes_of.total(), bytes_of, 0)
        return max(meter.peak, expected, key=lambda snapshot: snapshot.nbytes)

    def _refuse(self, own_message: str | None) -> None:
        messages = self._ranks.gather(own_message)
        rank, message = next((i, m) for i, m in enumerate(messages) if m)
        if len(messages) > 1:
            message = own_message or f"On rank {rank}: {message}"
        if self._strict:
            self.has_refused = True
            raise torch.OutOfMemoryError(f"{message}\n{as_out_of_memory(self.device)}")
        self._warn("over", message)

    def _warn(self, subject: str, message: str) -> None:
        if subject not in self.notes:
            # Up to the user's `with` statement.
            warnings.warn(message, stacklevel=8)
        self.notes[subject] = message

    def _check_coverage(self, meter: Meter) -> None:
        if not self.graphs:
            self._warn(
                "eager",
                "MemoryLimit: nothing in this step was compiled for training, so it has no "
                "activations to recompute. Use torch.compile with the inductor or aot_eager "
                "backend, and call the model inside the `with` block.",
            )
        elif meter.eager_flops > meter.compiled_flops:
            share = meter.eager_flops / (meter.eager_flops + meter.compiled_flops)
            self._warn(
                "eager",
                f"MemoryLimit: {share:.0%} of forward's FLOPs ran in eager mode, where it "
                "cannot recompute activations. TORCH_LOGS=graph_breaks,recompiles shows "
                "what Dynamo left out.",
            )

    def _plan(self, meter: Meter) -> bool:
        """Choose plans where there are none, or wrong ones. Return whether any changed."""
        measured = [graph for graph in self.graphs if graph in self._points.graphs()]
        bounds = {g: g.largest if g.wants_plans else g.bound for g in self.graphs}
        points = list(self._points.at(bounds))
        unplanned = {graph for graph in measured if graph.wants_plans}
        limit_bytes = self.limit_bytes - self.stranded_bytes
        wrong = unplanned | self._mispredicted(points, unplanned, meter, limit_bytes)
        # Ranks have their own sizes, and so their own graphs for the same code.
        names = {graph: graph.source.compile_id.frame_id for graph in measured}
        wanted = set().union(*self._ranks.gather({names[graph] for graph in wrong}))
        wrong |= {g for g in measured if names[g] in wanted - {names[w] for w in wrong}}

        graphs, points = _with_company(wrong, points)
        options = {
            stage: Options(stage, bounds[graph])
            for graph in self.graphs
            if graph in graphs
            for stage in graph.stages
        }
        allocation = self._allocate(options, points)
        plans = [decision.choice.heights for decision in allocation.decisions.values()]
        working_bytes = max((max(h) - h.saved_bytes for h in plans), default=0)
        if self.stranded_bytes and self._strand(int(_STRANDED_WORKING * working_bytes)):
            allocation = self._allocate(options, points)
        self._agree(allocation)
        if allocation.lowest_bytes > 1.1 * self.limit_bytes:
            self._warn(
                "over",
                f"MemoryLimit: the largest sizes seen so far are predicted to need "
                f"{format_bytes(allocation.lowest_bytes)} even on the leanest plans.",
            )
        decisions = allocation.decisions
        changes = [
            graph.adopt(bounds[graph], {s: decisions[s] for s in graph.stages})
            for graph in graphs
        ]
        for graph in self.graphs:
            graph.admit_measured_calls()
        return self._ranks.any(any(changes))[0]

    def _allocate(
        self, options: dict[Stage, Options], points: list[Point]
    ) -> Allocation:
        spare_bytes = int(_MARGIN * self.limit_bytes) + self._shortfall_bytes
        limit_bytes = self.limit_bytes - self.stranded_bytes - spare_bytes
        allocation = Allocation(options, points, limit_bytes)
        # Leanest plans that hold, though predicted not to, vouch for no others as high.
        is_met = self.peak is not None and self.peak.nbytes <= self.limit_bytes
        if allocation.lowest_bytes <= self.limit_bytes or not is_met:
            allocation.solve()
        return allocation

    def _planned_heights(self, unplanned: set[Graph]) -> dict[Stage, Heights]:
        return {
            stage: stage.padded(stage.decision.choice.heights)
            for graph in self.graphs
            for stage in graph.stages
            if stage.decision and graph not in unplanned
        }

    def _mispredicted(
        self, points: list[Point], unplanned: set[Graph], meter: Meter, limit_bytes: int
    ) -> set[Graph]:
        heights = self._planned_heights(unplanned)
        known = [point for point in points if heights.keys() >= set(point.stages)]
        over = [point for point in known if point.total(heights) > limit_bytes]
        if known and self.ran_planned and meter.graph_peak.nbytes > limit_bytes:
            predicted_bytes = max(point.total(heights) for point in known)
            self._shortfall_bytes = max(
                self._shortfall_bytes, meter.graph_peak.nbytes - predicted_bytes
            )
            over = known
        return {
            stage.graph
            for point in over
            for stage in point.stages
            if stage.decision.room  # type: ignore[union-attr]
        }

    def _agree(self, allocation: Allocation) -> None:
        """Every rank goes as far down each frontier as the rank with the least room."""
        own = allocation.shares()
        names = {s: (s.graph.source.compile_id.frame_id, s.index) for s in own}
        shares = {
            names[s]: own[s] for s in sorted(own, key=own.__getitem__, reverse=True)
        }
        everyone = self._ranks.gather(shares)
        for stage, name in names.items():
            others = [
                r[name] for r in everyone if r.get(name, shares[name]) != shares[name]
            ]
            if others:
                allocation.keep_to(stage, [min(column) for column in zip(*others)])


def _with_company(
    graphs: set[Graph], points: list[Point]
) -> tuple[set[Graph], list[Point]]:
    """``graphs`` and all that they share memory with, and the points of them all."""
    present = [{stage.graph for stage in point.stages} for point in points]
    while (more := graphs.union(*(p for p in present if p & graphs))) != graphs:
        graphs = more
    return graphs, [point for point, p in zip(points, present) if p & graphs]


def device_of_weights() -> torch.device:
    """The accelerator with the most bytes of parameters, or else the CPU."""
    totals = {torch.device("cpu"): 0}
    for storage in storages_of(Census.take().parameters):
        if storage.device.type not in ("cpu", "meta"):
            totals[storage.device] = totals.get(storage.device, 0) + storage.nbytes()
    return max(totals, key=totals.__getitem__)
