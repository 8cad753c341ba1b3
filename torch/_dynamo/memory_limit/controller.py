"""
Holds a limit's state, and gives it its next value from what each step showed.

The state is made of values: what is known of the graphs, the ``Trace``, the ``StepPlan`` and
the ``Schedule``. Their rules are in ``plan/`` and ``schedule.py``. Nothing else replaces them.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch._dynamo import compile_scope, config as dynamo_config
from torch._dynamo.utils import graph_break_reasons
from torch._functorch._activation_checkpointing.device import describe_device
from torch._functorch._activation_checkpointing.peak_limit import as_out_of_memory
from torch._inductor import tuning_memory
from torch.optim.optimizer import register_optimizer_step_post_hook
from . import report
from .compile import stored
from .compile.support import check_device
from .dispatch import Dispatcher
from .host.arena import Arena, host_for_state
from .host.census import Census, USES
from .host.homes import can_move
from .host.keeper import Keeper
from .host.link import Link
from .host.pool import host_bytes_for
from .misuse import update_counter
from .plan import learn
from .plan.arrange import arrange
from .plan.eager import with_measured
from .plan.frontiers import Frontiers, NeedsCompile
from .plan.guess import Outlook
from .plan.limits import Held, Limits, MARGIN
from .plan.offload import host_for_layers
from .plan.placement import HOST_SLACK, Inventory
from .plan.planner import Planner
from .plan.predict import Work
from .plan.step_plan import StepPlan
from .schedule import Baseline, Schedule, State
from .step import Step
from .trace.allocator import Allocator, fullest_device, LargestBlocks
from .trace.calls import CallLog, has_saved_tensors_hooks
from .trace.causes import largest_output
from .trace.op_memory import OpMemory
from .trace.points import Away, Trace, volume
from .trace.room import Room
from .trace.storages import LASTING, LiveStorages, Snapshot, Use
from .trace.tracker import Tracker


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Mapping

    from torch import fx
    from .compile.program import Program
    from .host.peers import Peers
    from .plan.graphs import Graph
    from .plan.planner import Outcome
    from .trace.allocator import Statistics
    from .trace.calls import Situation
    from .trace.causes import WholeTensor
    from .trace.points import Sizes

    # The allocator's, before and after a step.
    Stats = tuple[Statistics, Statistics]


# Stored plans are too lean if this run's sizes stay below this share of theirs.
_OVERSIZED = 0.75
_WELL_OVER, _FAR_OVER = 1.1, 1.25
# Before a step has shown how an allocator fragments, calls keep what they save only up to
# this share of what is free.
_UNFRAGMENTED = 0.75


class Equipment(NamedTuple):
    """All that differs between a real step and a dry one."""

    # With their allocator.
    storages: LiveStorages
    link: Link | None
    # Without it, weights, gradients and optimizer state stay on the device.
    arena: Arena | None = None

    @classmethod
    def around(cls, arena: Arena) -> Equipment:
        device, pool = arena.device, arena.pool
        link = Link(device, pool) if pool.capacity_bytes else None
        storages = LiveStorages(device, Allocator(device))
        return cls(storages, link, arena if link and can_move(device) else None)


class Controller:
    """Without a ``device``, it takes the one that the first graph runs on."""

    running: Step

    def __init__(
        self,
        device: torch.device | None,
        bytes_on: Callable[[torch.device], int],
        strict: bool,
        host_bytes: int,
        equip: Callable[[torch.device, int], Equipment],
        peers: Peers | None = None,
    ) -> None:
        self._bytes_on, self._equip, self._asked_host_bytes = (
            bytes_on,
            equip,
            host_bytes,
        )
        self._strict, self._peers, self._may_move = strict, peers, device is None
        self._move_to(device or fullest_device())
        self.dispatcher, self.frontiers = Dispatcher(self), Frontiers()

        self.graphs: Mapping[str, Graph] = {}
        self.trace, self.plan = Trace(), StepPlan({})
        self.schedule, self._baseline = Schedule(), Baseline()
        # What the plan adds up to, and the last step that could not keep to the limit.
        self.predicted_bytes = 0
        self.unmet: report.Unmet | None = None
        # That of the tracked steps since the plans or what lasts changed, and what the last
        # of them would have had if it had begun with the optimizer's state.
        self.peak: Snapshot | None = None
        self.peak_with_state: Snapshot | None = None

        self.steps = self._settled_at = 0
        self.is_settled = self.has_refused = False
        self.compile_ids: dict[str, Any] = {}
        self.notes: dict[str, str] = {}
        self.unsaid: list[str] = []
        # The largest output of each graph, by the line that makes it, and of eager code.
        self._outputs: dict[str, WholeTensor] = {}
        self._largest_eager: WholeTensor | None = None
        self._old_breaks = len(graph_break_reasons)

    def _move_to(self, device: torch.device) -> None:
        check_device(device)
        self.device, self._ops = device, OpMemory(device)
        self._storages, self._link, arena = self._equip(device, self._asked_host_bytes)
        self._allocator = self._storages.allocator
        self._blocks = LargestBlocks(self._allocator)
        self._storages.scan_heap()
        link = self._link
        self._keeper = Keeper(link, arena, self._storages) if link and arena else None
        host_bytes = self._link.pool.capacity_bytes if self._link else 0
        self.limits = Limits(
            describe_device(device), self._bytes_on(device), host_bytes
        )
        self._asked = self.limits

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        before = self._allocator.statistics()
        if self.schedule.state is State.WATCH:
            before = self._look_before(before)
        if self._keeper and self.schedule.state is not State.WATCH:
            self._place(self._keeper)
            before = self._allocator.statistics()
        step = self.running = self._begin()
        if self._peers:
            self._peers.begin_step(may_refuse=self._strict and step.tracker is not None)
        refusal, has_ended = None, False
        try:
            with self._in_force(step):
                yield
            # Nothing is learned from a batch that the loop skips.
            self.steps += 1
            after = self._allocator.statistics()
            stats = (before, after) if before and after else None
            self.graphs, has_outgrown = learn.from_calls(
                self.graphs, step.log, self.plan
            )
            if step.tracker:
                refusal = self._judge(step, step.tracker)
            else:
                refusal = self._look_after(step, stats, has_outgrown)
            has_ended = True
        except torch.OutOfMemoryError:
            self._back_off(step.log)
            raise
        finally:
            refusal = self._tell_peers(step, refusal, has_ended)
        self._keep_to_host()
        if step.tracker and step.tracker.trained and not (refusal and self._strict):
            self._review(step, step.tracker, stats)
        was_settled, self.is_settled = self.is_settled, self.schedule.is_settled
        self._settled_at = self._settled_at if was_settled else self.steps
        if refusal and not self._strict:
            self._note("over", refusal)
        elif refusal:
            self.has_refused = True
            raise torch.OutOfMemoryError(f"{refusal}\n{as_out_of_memory(self.device)}")

    def measure_leanest(self) -> None:
        """Have the next step take the plans that use the least memory."""
        self.schedule = self.schedule.measuring(only_lean=True)

    @property
    def trained_graphs(self) -> list[Graph]:
        return [graph for graph in self.graphs.values() if graph.stages]

    @property
    def work(self) -> Work:
        return Work.of(self.trained_graphs, self.plan)

    def status(self) -> report.Status:
        return report.Status(
            self.device,
            self.limits.nbytes,
            self.trace.fragmentation_bytes,
            self._settled_at if self.is_settled else self.steps,
            self.is_settled,
            self.peak,
            {graph: self.compile_ids.get(graph.key) for graph in self.trained_graphs},
            self.plan,
            list(self.notes.values()),
            list(self._outputs.values()),
            self._largest_eager,
            self._asked_host_bytes,
            self._link.pool.taken_bytes if self._link else 0,
            self._storages.away,
        )

    def _note(self, topic: str, message: str) -> None:
        if topic not in self.notes:
            self.notes[topic] = message
            self.unsaid.append(message)

    def _note_excess(self, nbytes: int) -> None:
        self._note("exceeded", report.exceeded(self.steps, nbytes, self.limits.nbytes))

    @property
    def _capacity_bytes(self) -> int:
        return self.limits.capacity_bytes(self.trace)

    @property
    def _most_bytes(self) -> int:
        """The limit, or what was last found to be the lowest total above it."""
        margin_bytes = self.limits.margin_bytes
        unmet_bytes = self.unmet.lowest.nbytes + margin_bytes if self.unmet else 0
        return max(self.limits.nbytes, unmet_bytes)

    def _free_bytes(self) -> int | None:
        return self._allocator.bytes_below(
            self.limits.nbytes - self.limits.margin_bytes
        )

    def _count_state(self) -> int:
        return sum(len(getattr(x, "state", ())) for x in self._storages.optimizers)

    def _foreseen_volume(self, log: CallLog) -> int:
        calls = (
            x for x in log.graph_calls if self.graphs[x.situation.graph].is_foreseen
        )
        return max((volume(call.sizes) for call in calls), default=1)

    def _unforeseen(self, log: CallLog) -> list[Situation]:
        situations = dict.fromkeys(
            x.situation for x in log.graph_calls if not x.is_planned
        )
        return [x for x in situations if not self.schedule.covers(x)]

    def _planner(self, trace: Trace | None = None) -> Planner:
        graphs, trace = self.trained_graphs, trace or self.trace
        known = self.plan, self.frontiers, trace, self.limits
        return Planner(graphs, *known, self.plan.placement)

    def _store(self, key: str) -> None:
        stored.store(self.graphs[key], self.plan, self.frontiers.known, self._asked)

    # Before a step.

    def _look_before(self, stats: Statistics | None) -> Statistics | None:
        """Return the statistics with which the step begins."""
        known = self._baseline
        # An optimizer makes its state in its first step, whenever that comes.
        has_grown = self._count_state() > known.state_entries
        if stats:
            has_grown |= (
                stats.allocated_bytes > known.entry_bytes + self.limits.margin_bytes
            )
            if stats.reserved_bytes > self._most_bytes:
                self._allocator.release_cache()
                stats = self._allocator.statistics()
        is_due = known.is_due(self.steps + 1, stats is not None)
        # Any step may then be over the limit, and nothing else would show it.
        is_due |= not stats and self.predicted_bytes > _WELL_OVER * self._most_bytes
        if has_grown or is_due or self.schedule.needs_ceiling:
            self.schedule = self.schedule.checking(1, is_routine=not has_grown)
        return stats

    def _place(self, keeper: Keeper) -> None:
        if self.schedule.state is State.CHECK:
            return keeper.keep_to(self.plan.placement)
        nbytes, limits = keeper.survey(self.limits), self.limits
        if self._strict and nbytes > limits.nbytes + limits.host_bytes:
            self.has_refused = True
            refusal = report.state_refusal(
                self.device, limits, nbytes, host_for_state(nbytes)
            )
            raise torch.OutOfMemoryError(f"{refusal}\n{as_out_of_memory(self.device)}")
        keeper.adopt()
        if keeper.overflows:
            keeper.make_way(limits)

    def _keep_state(self, step: Step) -> None:
        if self._keeper:
            is_measured = self.schedule.state is State.MEASURE
            keeping = self._keeper.step(
                step.tracker, self.limits, self.plan.placement, is_measured
            )
            self._in_step.enter_context(keeping)

    def _begin(self) -> Step:
        log, state = CallLog(), self.schedule.state
        if state is State.WATCH:
            return Step(log, None, self._link, self._keeper)
        old_capacity = self._capacity_bytes
        if state is State.MEASURE or self.schedule.plans_are_new:
            self._allocator.release_cache()
        self._keep_to_device()
        stages = (x for graph in self.graphs.values() for x in graph.stages.values())
        feeding = (stage.id for stage in stages if stage.feeds_a_stage)
        tracker = Tracker(self._storages, log, feeding, bool(self._link))
        self._keep_to_limit(tracker)
        grown_bytes = tracker.lasting_bytes - self.trace.lasting_bytes
        most_bytes = max(old_capacity, self.predicted_bytes) + self.limits.margin_bytes
        most_bytes += self._capacity_bytes - old_capacity
        if state is State.CHECK and self.predicted_bytes + grown_bytes > most_bytes:
            self.schedule = self.schedule.measuring()
        if abs(grown_bytes) > self.limits.margin_bytes:
            self.schedule = replace(self.schedule, peak_is_old=True)
        return Step(log, tracker, self._link, self._keeper)

    def _keep_to_device(self) -> None:
        """Libraries take memory as they load, so each tracked step asks again."""
        old_bytes, asked_bytes = self.limits.nbytes, self._asked.nbytes
        nbytes = min(asked_bytes, self._allocator.obtainable_bytes() or asked_bytes)
        self.limits = self.limits._replace(nbytes=nbytes)
        if nbytes < (1 - MARGIN) * old_bytes:
            self.trace = self.limits.as_forecast(self.trace)
        if nbytes < asked_bytes:
            self._note("device", report.lowered(self.device, nbytes, asked_bytes))

    def _keep_to_limit(self, tracker: Tracker) -> None:
        limits = self.limits
        tracker.ceiling = self._allocator.ceiling(limits.nbytes - limits.margin_bytes)
        free_bytes = self._capacity_bytes - tracker.lasting_bytes
        share = _UNFRAGMENTED if limits.device.caches_blocks else 1
        most_bytes = tracker.lasting_bytes + int(share * free_bytes)
        # In a dry run, the ops that stand for kernels allocate their workspace.
        has_kernels = self._storages.device == self.device
        tracker.room = Room(limits.nbytes, most_bytes, self._ops, has_kernels)

    @contextlib.contextmanager
    def _in_force(self, step: Step) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            self._in_step = stack
            # Each rank compiles at times of its own, which the user cannot foresee.
            if dynamo_config.enable_compiler_collectives:
                stack.enter_context(
                    dynamo_config.patch(enable_compiler_collectives=False)
                )
            if step.tracker:
                stack.enter_context(dynamo_config.patch(error_on_recompile=False))
                stack.enter_context(step.tracker.tracking())
            self._keep_state(step)
            if not self.steps:
                stack.enter_context(register_optimizer_step_post_hook(update_counter()))
            stack.enter_context(tuning_memory.keeping_to(self._free_bytes))
            compile_scope.active = self.dispatcher
            try:
                yield
            finally:
                compile_scope.active = None

    # In the middle of a step, for the dispatcher.

    def outlook(self) -> Outlook:
        storages, tracker = self._storages, self.running.tracker
        firm_bytes = self.peak.nbytes if self.peak else 0
        if tracker:
            firm_bytes = storages.live_bytes - tracker.droppable_bytes
        lasting_bytes = (tracker or self.trace).lasting_bytes
        model_bytes = (
            lasting_bytes
            - storages.bytes_of[Use.OPTIMIZER]
            + storages.away[Use.WEIGHTS]
        )
        keeper, spare_bytes = self._keeper, 0
        if (overflows := bool(keeper and keeper.overflows)) and keeper and tracker:
            # It will leave as the graphs need its room.
            spare_bytes = max(lasting_bytes - self._capacity_bytes // 2, 0)
            spare_bytes = min(spare_bytes, keeper.host_room_bytes)
        return Outlook(
            self.device,
            self.limits.beside(int(HOST_SLACK * (storages.away.total() + spare_bytes))),
            self.trace,
            lasting_bytes - spare_bytes,
            firm_bytes - spare_bytes,
            model_bytes,
            not (self.trace.points or overflows) and storages.expects_state,
            not overflows,
            has_saved_tensors_hooks(),
            self.schedule.only_lean,
        )

    def meet(self, values: Iterable[Any], inputs: list[Any]) -> None:
        """A graph is new, and has these values and inputs."""
        may_move, self._may_move = self._may_move, False
        if (tracker := self.running.tracker) is None:
            return
        devices = [x.device for x in values if may_move and torch.is_tensor(x)]
        if devices and (self.device not in devices or self.device.type == "cpu"):
            wanted = max(devices, key=lambda x: x.type not in ("cpu", "meta"))
            if wanted != self.device and wanted.type != "meta":
                self._move_to(wanted)
                self._keep_to_device()
                tracker.follow(self._storages)
                self._keep_to_limit(tracker)
                self.running.offload_over(self._link, self._keeper)
                if self._keeper:
                    self._place(self._keeper)
                self._keep_state(self.running)
        self._storages.meet(inputs, Use.EAGER)

    def before_batch(self, key: str, sizes: Sizes) -> None:
        """A graph with dynamic sizes is called, and no other waits for backward."""
        needed_bytes = max(self.predicted_bytes - self.trace.lasting_bytes, 0)
        self._blocks.before_batch(
            key, volume(sizes), self._capacity_bytes - needed_bytes
        )

    def recall(self, key: str) -> Graph | None:
        """What an earlier process knew of a graph. Its plan counts from now on."""
        if (found := stored.load(key, self._asked)) is None:
            return None
        self.frontiers.known = {**found.frontiers, **self.frontiers.known}
        if self._keeper and self._keeper.overflows:
            # It was planned beside a placement, and there is none until steps have run.
            graph = found.graph
            for stage in graph.stages.values():
                graph = graph.with_stage(stage, transient_bytes=None)
            return graph
        if found.plan.graphs:
            nbytes = max(self.plan.fragmentation_bytes, found.plan.fragmentation_bytes)
            self.plan = self.plan.then(
                StepPlan(found.plan.graphs, nbytes, self.plan.placement)
            )
        return found.graph

    def before_compile(self) -> Outlook:
        peak_bytes = self.peak.nbytes if self.peak else 0
        self._let_probe(
            self._storages.live_bytes if self.running.tracker else peak_bytes
        )
        now, stats = self.outlook(), self._allocator.statistics()
        if not (stats and self._keeper and self._keeper.overflows):
            return now
        # What is still cached lies between weights that have stayed, and suits no large tensor.
        nbytes = stats.reserved_bytes - stats.allocated_bytes
        return now._replace(firm_bytes=now.firm_bytes + nbytes)

    def _let_probe(self, used_bytes: int) -> None:
        self._allocator.release_cache()
        nbytes, free_bytes = self._capacity_bytes - used_bytes, self._free_bytes()
        nbytes = nbytes if free_bytes is None else min(nbytes, free_bytes)
        self.frontiers.probe.headroom_bytes = nbytes

    def after_compile(self, graph: Graph | None, had_cudagraphs: bool) -> None:
        self._allocator.release_cache()
        if had_cudagraphs:
            self._note("cudagraphs", report.CUDAGRAPHS_OFF)
        if graph is None:
            return
        old = self.graphs.get(graph.key, graph)
        self.graphs = {**self.graphs, graph.key: graph}
        self._store(graph.key)
        needs_more = any(
            x.padding != graph.stages[n].padding for n, x in old.stages.items()
        )
        if needs_more and self.schedule.covered:
            if not self._planner().current_fits(with_later=True):
                self.schedule = self.schedule.measuring(1)

    def after_trace(self, program: Program, gm: fx.GraphModule) -> None:
        self.compile_ids.setdefault(program.key, program.compile_id)
        if output := largest_output(gm, graph_break_reasons[self._old_breaks :]):
            self._outputs[output.description.partition(" ")[2]] = output

    # After a step.

    def _back_off(self, log: CallLog) -> None:
        """The allocator has refused. The next steps ask the device what is left."""
        is_unexplained = (self._allocator.obtainable_bytes() or 0) >= self.limits.nbytes
        if log.is_as_planned and not log.is_lean and is_unexplained:
            nbytes = self.trace.fragmentation_bytes + self.limits.least_unused_bytes
            self.trace = self.limits.needing(self.trace, nbytes)
        self.measure_leanest()
        self.is_settled = False

    def _tell_peers(
        self, step: Step, refusal: str | None, has_ended: bool
    ) -> str | None:
        """Before planning, which can take minutes. Return this rank's refusal or another's."""
        if not self._peers:
            return refusal
        trained = bool(step.log.graph_calls or (step.tracker and step.tracker.trained))
        waits = self._strict and has_ended
        if waits and trained and step.tracker and self.device.type != "cpu":
            # Once its collectives have run, every rank is known to have begun the step.
            torch.accelerator.current_stream(self.device).synchronize()
        own = refusal if self._strict else None
        return self._peers.end_step(trained, own, waits) or refusal

    def _keep_to_host(self) -> None:
        if (
            self._link
            and (pool := self._link.pool).capacity_bytes < self.limits.host_bytes
        ):
            self.limits = self.limits._replace(host_bytes=pool.capacity_bytes)
            self._note("host", report.host_is_short(pool, self._asked_host_bytes))
            self.plan, self.schedule = StepPlan({}), self.schedule.measuring()

    def _look_after(
        self, step: Step, stats: Stats | None, has_outgrown: bool
    ) -> str | None:
        """Of a step that was not tracked. Return a refusal, if any."""
        lowest, unforeseen = self._inference_peak(step), self._unforeseen(step.log)
        if has_outgrown:
            self.schedule = self.schedule.after_difference()
        if stats and self.peak and self._is_over(step.log, *stats):
            lowest = lowest or self.peak
        for situation in unforeseen:
            # It is planned for as far as that can be inferred.
            self.trace = self.trace.beside(situation.graph, situation.pending)
            self.schedule = self.schedule.after_unforeseen(situation, self.steps)
        return report.refusal(self.status(), report.Unmet(lowest)) if lowest else None

    def _is_over(self, log: CallLog, before: Statistics, after: Statistics) -> bool:
        """Learn from the allocator's figures. True if the leanest plans were too much."""
        peak: Any = self.peak
        is_record = after.highest_bytes != before.highest_bytes
        if is_record and after.highest_bytes > peak.nbytes:
            peak = self.peak = peak.grown_to(after.highest_bytes)
        holds_more = after.reserved_bytes > max(self._most_bytes, before.reserved_bytes)
        if holds_more and log.graph_calls and log.is_as_planned:
            # A tracked step would not show it, as the ceiling holds that one down.
            unused_bytes = after.reserved_bytes - peak.nbytes
            self.trace = self.limits.needing(self.trace, unused_bytes, has_held=True)
            if log.is_lean:
                self.schedule = replace(self.schedule, needs_ceiling=True)
                self._note("reserved", report.reserved_over(after.reserved_bytes))
        differs = holds_more or after.retries > before.retries
        # The traffic of an evaluation grows with its batches, and says nothing of a step's.
        if log.graph_calls or not self.trained_graphs:
            shown = (
                after.traffic_bytes - before.traffic_bytes,
                self._foreseen_volume(log),
            )
            differs |= not self._baseline.expects(*shown)
            self._baseline = self._baseline.after_watched(self.steps, *shown)
        if is_record and after.highest_bytes > self._most_bytes:
            self.schedule = self.schedule.measuring()
            if not log.is_lean:
                self._note_excess(after.highest_bytes)
            return log.is_lean
        if differs:
            self.schedule = self.schedule.after_difference()
        return False

    def _inference_peak(self, step: Step) -> Snapshot | None:
        """That of a graph without gradients, if it was over the limit."""
        nbytes = step.inference_bytes
        if not nbytes or self.trace.lasting_bytes + nbytes <= self._most_bytes:
            return None
        self._storages.begin_step()  # What lasts may have been freed since it was traced.
        bytes_of: Any = Counter({use: self._storages.bytes_of[use] for use in LASTING})
        bytes_of[Use.EAGER] = nbytes
        is_over = bytes_of.total() > self._most_bytes
        return Snapshot(bytes_of.total(), bytes_of) if is_over else None

    def _judge(self, step: Step, tracker: Tracker) -> str | None:
        """Take a tracked step's peak. Return a refusal, if any."""
        peak, margin_bytes = tracker.peak, self.limits.margin_bytes
        is_old = self.schedule.peak_is_old and tracker.trained
        if not self.peak or peak.nbytes > self.peak.nbytes or is_old:
            self.peak, self._largest_eager = peak, tracker.largest_eager
            self.schedule = replace(self.schedule, peak_is_old=False)
        self.graphs = learn.from_inputs(self.graphs, tracker)
        lowest = self.peak_with_state = tracker.peak_with_state
        # Leaner plans for the other graphs would not lower a peak that is far over.
        is_hopeless = (
            tracker.peak_is_lean
            and peak.nbytes > _FAR_OVER * self._most_bytes
            and lowest.saved_bytes <= margin_bytes
        )
        is_lowest = step.log.is_lean or is_hopeless or tracker.peaks_outside_graphs
        is_over = is_lowest and lowest.nbytes > self._most_bytes
        if is_over and lowest.nbytes - self._most_bytes > (
            self._keeper.spare_bytes if self._keeper else 0
        ):
            self.unmet = report.Unmet(lowest, self._host_to_fit(tracker, lowest))
            if not self.unmet.host_bytes and (nbytes := self._host_for_state(lowest)):
                self.unmet = report.Unmet(lowest, nbytes, is_for_state=True)
            return report.refusal(self.status(), self.unmet)
        if peak.nbytes > self._most_bytes + margin_bytes:
            self._note_excess(peak.nbytes)
        return None

    def _host_to_fit(self, tracker: Tracker, lowest: Snapshot) -> int | None:
        """The host limit with which a refused step would fit, if there is one."""
        if (self._link and self._link.pool.failure) or tracker.peaks_outside_graphs:
            return None
        if not (trace := tracker.trace()).points:
            return None
        whole = [graph for graph in self.trained_graphs if not graph.is_cut_at_layers]
        widths = [n for x in whole for n in x.layer_widths * max(x.most_calls, 1)]
        if widths or not (nbytes := self._planner(trace).least_host_bytes()):
            other_bytes = lowest.nbytes - lowest.saved_bytes
            nbytes = host_for_layers(widths, self._capacity_bytes - other_bytes)
        return host_bytes_for(nbytes) if nbytes > self.limits.host_bytes else None

    def _host_for_state(self, lowest: Snapshot) -> int | None:
        """Likewise, if weights, gradients and optimizer state were to live there."""
        if not can_move(self.device) or (self._link and self._link.pool.failure):
            return None
        census = self._keeper.census if self._keeper else Census(self._storages)
        census.enroll(self._storages.scan_heap())
        moving_bytes = sum(lowest.bytes_of[use] for use in (*USES, Use.UPDATE))
        fits = (
            lowest.nbytes - moving_bytes + census.staying_bytes() < self._capacity_bytes
        )
        nbytes = host_for_state(census.least_bytes())
        return (
            nbytes
            if fits and census.weights() and nbytes > self.limits.host_bytes
            else None
        )

    def _review(self, step: Step, tracker: Tracker, stats: Stats | None) -> None:
        """Learn from a tracked step that trained, and plan if that is due."""
        log, graphs = step.log, self.trained_graphs
        if note := report.coverage(tracker.eager_flops, step.compiled_flops, graphs):
            self._note("coverage", note)
        if stats:
            self._learn_allocator(log, tracker, stats[1].retries > stats[0].retries)
        self._baseline = self._baseline.after_tracked(
            self.steps, self._count_state(), self._foreseen_volume(log), stats
        )
        self._learn(step, tracker)
        is_met, unforeseen = (
            tracker.peak.nbytes <= self._most_bytes,
            self._unforeseen(log),
        )
        situations = (call.situation for call in log.graph_calls)
        self.schedule = self.schedule.after_tracked(situations, is_met)
        if self.schedule.wants_plans:
            has_changed = self._plan(tracker.peak.nbytes <= self.limits.nbytes)
            self.schedule = self.schedule.after_planning(
                self.steps, has_changed, is_met, bool(unforeseen)
            )
            if self._link and self.schedule.state is State.WATCH:
                self._link.pool.shrink(self.plan.sent_bytes)

    def _learn_allocator(
        self, log: CallLog, tracker: Tracker, has_retried: bool
    ) -> None:
        peak_bytes, schedule = tracker.peak.nbytes, self.schedule
        if not log.is_as_planned:
            if (
                not self.plan.graphs
            ):  # It is all that there is to go by for the first plans.
                trace = self.limits.leaving(
                    self.trace, tracker.reserved_bytes - peak_bytes
                )
                self.trace = replace(trace, is_guessed=True)
            return
        if has_retried and schedule.plans_are_new:
            # Their first step compiles, and meets the blocks of other plans.
            self.schedule = replace(schedule, steps_left=schedule.steps_left + 1)
            return
        if schedule.plans_are_new:
            # Later steps split this one's free blocks in other ways, and can then find
            # none for a large tensor.
            nbytes = self._allocator.largest_free_segment_bytes()
        else:  # The cache has been kept since a step that may have been larger.
            nbytes, peak_bytes = 0, self.peak.nbytes if self.peak else peak_bytes
        held = Held(
            peak_bytes, nbytes + tracker.reserved_bytes - peak_bytes, has_retried
        )
        trace = self.limits.after_step(self.trace, held, self.predicted_bytes)
        if trace.fragmentation_bytes < self.trace.fragmentation_bytes:
            self.plan = self.plan._replace(fragmentation_bytes=0)
        self.trace = trace

    def _learn(self, step: Step, tracker: Tracker) -> None:
        graphs = learn.from_training(self.graphs, tracker)
        for key, measured in step.eager_calls.items():
            graphs[key] = with_measured(graphs[key], measured, self.limits.device)
        away = self._keeper.away() if self._keeper else Away()
        self.trace = self.trace.then(replace(tracker.trace(), away=away))
        self.graphs = learn.from_trace(
            graphs, self.trace, self.plan, self.limits.host_bytes
        )
        most_bytes = self.limits.nbytes - self.trace.fragmentation_bytes
        if step.log.is_as_planned and tracker.graph_peak.nbytes > most_bytes:
            if predicted_bytes := self._planner().current_peak_bytes():
                nbytes = tracker.graph_peak.nbytes - predicted_bytes
                nbytes = max(nbytes, self.trace.shortfall_bytes)
                self.trace = replace(self.trace, shortfall_bytes=nbytes)

    def _plan(self, is_within_limit: bool) -> bool:
        """Return whether the plan has changed."""
        for graph in self.trained_graphs if self.schedule.is_routine else ():
            if volume(graph.largest) < _OVERSIZED * volume(
                graph.under(self.plan).sizes
            ):
                self.plan = self.plan.without(graph.key)
        if self.plan.graphs:
            self.trace = self.limits.leaving(self.trace, self.plan.fragmentation_bytes)
        self._let_probe(self._storages.live_bytes)
        try:
            plan, self.trace, self.predicted_bytes = self._search(is_within_limit)
        except BaseException:
            self.schedule = self.schedule.measuring()
            raise
        finally:
            self.frontiers.release()
        has_changed = plan.differs_from(self.plan)
        self.graphs = learn.from_plan(self.graphs, self.plan, plan)
        self.plan = self.plan.then(plan)
        for key in plan.graphs:
            self._store(key)
        if self.predicted_bytes > _WELL_OVER * self.limits.nbytes:
            self._note("over", report.predicted_over(self.predicted_bytes))
        return has_changed

    def _search(self, is_within_limit: bool) -> Outcome:
        inventory = self._keeper.census.inventory() if self._keeper else Inventory()

        def search() -> Outcome:
            known = self.trained_graphs, self.plan, self.frontiers, self.trace
            return arrange(*known, self.limits, inventory, is_within_limit)

        with contextlib.suppress(NeedsCompile):
            return search()
        with tuning_memory.keeping_to(self._free_bytes):
            self.dispatcher.trace_again()
        return search()
