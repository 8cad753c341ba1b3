"""
Decides, from step to step, what a limit does.

    MEASURE  Steps are tracked, and no plan is trusted. There are two, since the first
             has no optimizer state yet.
    PLAN     Between two steps: a version of each graph is chosen for what was traced.
    CHECK    A step runs as planned, and is tracked. PLAN follows, and may keep the plans.
    WATCH    Steps run untracked, until one differs or a check is due.
"""

from __future__ import annotations

import contextlib
import enum
from collections import Counter
from dataclasses import replace
from typing import Any, TYPE_CHECKING

import torch
from torch._dynamo import compile_scope, config as dynamo_config
from torch._functorch._activation_checkpointing.device import describe_device
from torch._functorch._activation_checkpointing.peak_limit import as_out_of_memory
from torch._inductor import tuning_memory
from torch.optim.optimizer import register_optimizer_step_post_hook
from . import allocator, report
from .allocate import capacity_bytes, LEAST_FRAGMENTATION, MARGIN, with_fragmentation
from .dispatch import Conditions, Dispatcher
from .eager_graphs import learn_eager
from .frontiers import NeedsCompile
from .graphs import volume
from .host_pool import host_bytes_for
from .layers import host_for_layers
from .link import Link
from .misuse import update_counter
from .op_memory import OpMemory
from .planner import Planner
from .room import Room
from .step import Step
from .storages import LASTING, LiveStorages, Snapshot, Use
from .support import check_device
from .trace import Trace
from .tracker import Tracker


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from torch import fx
    from .causes import WholeTensor
    from .graphs import Graph
    from .peers import Peers
    from .step import Situation
    from .trace import StageId


class State(enum.Enum):
    MEASURE = enum.auto()
    PLAN = enum.auto()
    CHECK = enum.auto()
    WATCH = enum.auto()


_STEPS_TO_MEASURE = 2
# One step in so many is checked, by whether the device's allocator has statistics.
_CHECK_EVERY = {False: 100, True: 1000}
# A step that allocates so many times more in all than any before it is another step.
_MORE_TRAFFIC = 1.02
# Stored plans are too lean if this run's sizes stay below this share of theirs.
_OVERSIZED = 0.75
_WELL_OVER, _FAR_OVER = 1.1, 1.25
# Before a step has shown how an allocator fragments, calls keep what they save only up to
# this share of what is free.
_UNFRAGMENTED = 0.75
# An allocator that has needed more than a forecast may give gets so many times as much.
_MORE_ROOM = 1.2


class Controller:
    """Without a ``device``, it takes the one that the first graph runs on."""

    def __init__(
        self,
        device: torch.device | None,
        bytes_on: Callable[[torch.device], int],
        strict: bool,
        host_bytes: int = 0,
        peers: Peers | None = None,
    ) -> None:
        self.state, self._steps_left = State.MEASURE, _STEPS_TO_MEASURE
        self.steps = self._last_tracked = self._settled_at = 0
        # A routine check does not unsettle it.
        self.is_settled = self._is_routine = self.has_refused = False
        # That of the tracked steps since the plans or what lasts changed.
        self.peak: Snapshot | None = None
        self._largest_eager: WholeTensor | None = None
        self.trace = Trace()
        self.notes: dict[str, str] = {}
        self.unsaid: list[str] = []
        self.dispatcher = Dispatcher(self)

        self._bytes_on, self._strict, self._may_move = bytes_on, strict, device is None
        self._asked_host_bytes = host_bytes
        self._move_to(device or allocator.fullest_device())
        self._peers = peers
        self._feeding: set[StageId] = set()
        self._warm: set[tuple[str, int]] = set()
        self._traced: set[Situation] = set()
        self._covered: set[Situation] = set()
        # For each call that no traced step had: when it came, and until when to wait for it.
        self._missed: dict[Situation, tuple[int, int]] = {}
        self._only_lean = self._peak_is_old = self._plans_are_new = False
        # What the plans add up to, and what was measured where the limit cannot be met.
        self._predicted_bytes = self._unmet_bytes = 0
        # What the allocator has needed beside plans that were chosen, and whether more is
        # left to it on the word of a step that ran before them.
        self._needed_bytes, self._leaves_too_much = 0, False
        # Whether even the leanest plans reserve too much unless a step is tracked.
        self._needs_ceiling = False
        # The most that a step has found allocated, and has allocated in all.
        self._entry_bytes = self._traffic_bytes = self._state_entries = 0
        self._traffic_volume = 1

    def _move_to(self, device: torch.device) -> None:
        check_device(device)
        self.device, self._device_spec = device, describe_device(device)
        self.limit_bytes = self._asked_bytes = self._bytes_on(device)
        self._storages, self._ops = LiveStorages(device), OpMemory(device)
        self._storages.scan_heap()
        asked_bytes = self._asked_host_bytes
        self._link = Link(device, asked_bytes) if asked_bytes else None
        self._host_bytes = self._link.pool.capacity_bytes if self._link else 0

    def _enter(self, state: State, steps: int = _STEPS_TO_MEASURE) -> None:
        if state is State.MEASURE:
            self._covered.clear()
            self._peak_is_old = True
        self.state, self._steps_left, self._is_routine = state, steps, False

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        before = allocator.statistics(self.device)
        if self.state is State.WATCH:
            self._look_before(before)
        step = self._begin()
        sizes = {
            g: (g.largest, g.larger_calls) for g in self.dispatcher.graphs.values()
        }
        if self._peers:
            self._peers.begin_step(may_refuse=self._strict and step.tracker is not None)
        refusal, has_ended = None, False
        try:
            with self._in_force(step):
                yield
            self.steps += 1
            for key, calls in step.calls.items():
                graph = self.dispatcher.graphs[key]
                graph.most_calls = max(graph.most_calls, calls)
                graph.most_pending = max(graph.most_pending, step.most_pending[key])
            after = allocator.statistics(self.device)
            if step.tracker:
                refusal = self._judge(step, step.tracker)
            else:
                refusal = self._look_after(step, before, after)
            has_ended = True
        except BaseException as error:
            # A batch that the loop skips must not be planned for.
            for graph, earlier in sizes.items():
                graph.largest, graph.larger_calls = earlier
            if isinstance(error, torch.OutOfMemoryError):
                self._back_off(step)
            raise
        finally:
            refusal = self._tell_peers(step, refusal, has_ended)
        self._keep_to_host()
        if step.tracker and step.tracker.trained and not (refusal and self._strict):
            self._review(step, step.tracker, before, after)
        was_settled = self.is_settled
        self.is_settled = self.state is State.WATCH or self._is_routine
        self._settled_at = self._settled_at if was_settled else self.steps
        if refusal:
            self._refuse(refusal)

    def _tell_peers(
        self, step: Step, refusal: str | None, has_ended: bool
    ) -> str | None:
        """Before planning, which can take minutes. Return this rank's refusal or another's."""
        if not self._peers:
            return refusal
        trained = bool(step.calls or (step.tracker and step.tracker.trained))
        waits = self._strict and has_ended
        if waits and trained and step.tracker and self.device.type != "cpu":
            # Once its collectives have run, every rank is known to have begun the step.
            torch.accelerator.current_stream(self.device).synchronize()
        own = refusal if self._strict else None
        return self._peers.end_step(trained, own, waits) or refusal

    def _keep_to_host(self) -> None:
        if self._link and (pool := self._link.pool).capacity_bytes < self._host_bytes:
            self._host_bytes, failure = pool.capacity_bytes, pool.failure or ""
            message = report.host_is_short(
                self._host_bytes, self._asked_host_bytes, failure
            )
            self._note("host", message)
            for graph in self.graphs:
                graph.forget_plans()
            self._enter(State.MEASURE)

    def _begin(self) -> Step:
        tracker = None
        if self.state is not State.WATCH:
            old_capacity = self._capacity_bytes
            if self.state is State.MEASURE or self._plans_are_new:
                allocator.release_cache(self.device)
            self._keep_to_device()
            tracker = Tracker(
                self._storages, self._ceiling(), self._feeding, bool(self._link)
            )
            tracker.room = self._room(tracker)
            grown_bytes = tracker.lasting_bytes - self.trace.lasting_bytes
            most_bytes = max(old_capacity, self._predicted_bytes) + self._margin_bytes
            most_bytes += self._capacity_bytes - old_capacity
            if (
                self.state is State.CHECK
                and self._predicted_bytes + grown_bytes > most_bytes
            ):
                self._enter(State.MEASURE)
            self._peak_is_old |= abs(grown_bytes) > self._margin_bytes
        step = Step(tracker, self._warm, self._link)
        self.dispatcher.unforeseen, self.dispatcher.has_outgrown = set(), False
        self._set_conditions(step)
        return step

    def _room(self, tracker: Tracker) -> Room:
        free_bytes = self._capacity_bytes - tracker.lasting_bytes
        share = _UNFRAGMENTED if self._device_spec.caches_blocks else 1
        most_bytes = tracker.lasting_bytes + int(share * free_bytes)
        # In a dry run, the ops that stand for kernels allocate their workspace.
        has_kernels = self._storages.device == self.device
        return Room(self.limit_bytes, most_bytes, self._ops, has_kernels)

    def _set_conditions(self, step: Step) -> None:
        self.dispatcher.conditions = Conditions(
            step,
            self.device,
            self._device_spec,
            self._asked_bytes,
            self.limit_bytes,
            self.trace,
            self.peak.nbytes if self.peak else 0,
            self._covered,
            self._only_lean,
            self._host_bytes,
            any(graph.offloads for graph in self.dispatcher.graphs.values()),
            self._storages.bytes_of[Use.OPTIMIZER],
            not self.trace.points and self._storages.expects_state,
        )

    @contextlib.contextmanager
    def _in_force(self, step: Step) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # Each rank compiles when its own plans change, which the user cannot foresee.
            if dynamo_config.enable_compiler_collectives:
                stack.enter_context(
                    dynamo_config.patch(enable_compiler_collectives=False)
                )
            if step.tracker:
                stack.enter_context(dynamo_config.patch(error_on_recompile=False))
                stack.enter_context(step.tracker.tracking())
            if not self.steps:
                stack.enter_context(register_optimizer_step_post_hook(update_counter()))
            stack.enter_context(tuning_memory.keeping_to(self._free_bytes))
            compile_scope.active = self.dispatcher
            try:
                yield
            finally:
                compile_scope.active = None

    @property
    def _capacity_bytes(self) -> int:
        return capacity_bytes(self.trace, self._device_spec, self.limit_bytes)

    @property
    def _margin_bytes(self) -> int:
        return int(MARGIN * self.limit_bytes)

    @property
    def _most_bytes(self) -> int:
        """The limit, or what was last found to be the lowest total above it."""
        return max(self.limit_bytes, self._unmet_bytes)

    def _ceiling(self) -> allocator.Ceiling:
        return allocator.Ceiling(self.device, self.limit_bytes - self._margin_bytes)

    def _free_bytes(self) -> int | None:
        """What the current accelerator may still reserve, if it is the limited one."""
        module = torch.get_device_module(self.device)
        if self.device.type == "cpu" or module.current_device() != self.device.index:
            return None
        return (
            self.limit_bytes - self._margin_bytes - module.memory_reserved(self.device)
        )

    def _keep_to_device(self) -> None:
        """Libraries take memory as they load, so each tracked step asks again."""
        obtainable_bytes = allocator.obtainable_bytes(self.device)
        old_bytes = self.limit_bytes
        self.limit_bytes = min(self._asked_bytes, obtainable_bytes or self._asked_bytes)
        if self.limit_bytes < (1 - MARGIN) * old_bytes:
            # What the allocator needed beside larger plans counts only as a forecast.
            nbytes, self._needed_bytes = self.trace.fragmentation_bytes, 0
            self.trace = replace(self.trace, fragmentation_bytes=0)
            self._leave_to_allocator(nbytes)
        if self.limit_bytes < self._asked_bytes:
            self._note(
                "device",
                report.lowered(self.device, self.limit_bytes, self._asked_bytes),
            )

    def _let_probe(self, used_bytes: int) -> None:
        allocator.release_cache(self.device)
        headroom_bytes, free_bytes = (
            self._capacity_bytes - used_bytes,
            self._free_bytes(),
        )
        probe = self.dispatcher.frontiers.probe
        probe.headroom_bytes = min(
            headroom_bytes, headroom_bytes if free_bytes is None else free_bytes
        )

    # The dispatcher calls these, in the middle of a step.

    def before_compile(self, gm: fx.GraphModule, inputs: list[Any]) -> None:
        values = (node.meta.get("example_value") for node in gm.graph.nodes)
        self.before_new_graph(values, inputs)
        self._let_probe(self.dispatcher.conditions.live_bytes)

    def before_new_graph(self, values: Iterable[Any], inputs: list[Any]) -> None:
        step = self.dispatcher.conditions.step
        if self._may_move and step.tracker:
            devices = [x.device for x in values if isinstance(x, torch.Tensor)]
            if self.device not in devices or self.device.type == "cpu":
                wanted = max(devices, key=lambda x: x.type not in ("cpu", "meta"))
                if wanted != self.device and wanted.type != "meta":
                    self._move_to(wanted)
                    self._keep_to_device()
                    step.tracker.ceiling = self._ceiling()
                    step.tracker.follow(self._storages)
                    step.tracker.room = self._room(step.tracker)
                    step.offload_over(self._link)
                    self._set_conditions(step)
        self._may_move = False
        if step.tracker:
            self._storages.meet(inputs, Use.EAGER)

    def code_needs_more(self) -> None:
        if self._covered and not self._planner().current_fits(with_later=True):
            self._enter(State.MEASURE, 1)

    def cudagraphs_are_off(self) -> None:
        self._note("cudagraphs", report.CUDAGRAPHS_OFF)

    def _look_before(self, stats: allocator.Statistics | None) -> None:
        """An optimizer makes its state in its first step, whenever that comes."""
        has_grown = self._count_state() > self._state_entries
        if stats:
            has_grown |= stats.allocated_bytes > self._entry_bytes + self._margin_bytes
            if stats.reserved_bytes > self._most_bytes:
                allocator.release_cache(self.device)
        is_due = self.steps + 1 - self._last_tracked >= _CHECK_EVERY[stats is not None]
        # Any step may then be over the limit, and nothing else would show it.
        is_due |= not stats and self._predicted_bytes > _WELL_OVER * self._most_bytes
        if has_grown or is_due or self._needs_ceiling:
            self._enter(State.CHECK, 1)
            self._is_routine = not has_grown

    def _count_state(self) -> int:
        return sum(len(getattr(x, "state", ())) for x in self._storages.optimizers)

    def _look_after(
        self,
        step: Step,
        before: allocator.Statistics | None,
        after: allocator.Statistics | None,
    ) -> str | None:
        """Of a step that was not tracked. Return a refusal, if any."""
        most_bytes, lowest = self._most_bytes, self._inference_peak(step)
        if self.state is State.WATCH and self.dispatcher.has_outgrown:
            self._enter(State.CHECK)
        if before and after and self.peak:
            is_record = after.highest_bytes != before.highest_bytes
            if is_record and after.highest_bytes > self.peak.nbytes:
                self.peak = self.peak.grown_to(after.highest_bytes)
            # That of an evaluation grows with its batches, and says nothing of a step's.
            is_evaluation = bool(self.graphs and not step.calls)
            traffic_bytes = (
                0 if is_evaluation else after.traffic_bytes - before.traffic_bytes
            )
            is_over = after.reserved_bytes > max(most_bytes, before.reserved_bytes)
            if is_over and step.calls and step.is_as_planned:
                # A tracked step would not show it, as the ceiling holds that one down.
                unused_bytes = after.reserved_bytes - self.peak.nbytes
                self._allocator_needs(unused_bytes, has_held=True)
                if step.is_lean:
                    self._needs_ceiling = True
                    self._note("reserved", report.reserved_over(after.reserved_bytes))
            # A larger batch that was planned for allocates more in proportion.
            scale = max(step.foreseen_volume / self._traffic_volume, 1)
            differs = (
                traffic_bytes > _MORE_TRAFFIC * scale * self._traffic_bytes
                or after.retries > before.retries
                or is_over
            )
            # A tracked step may have compiled and tuned, so its figure is only a bound.
            is_first = self.steps == self._last_tracked + 1
            if is_first and not is_evaluation:
                # After a smaller batch, the bound is all that is known of larger ones.
                self._traffic_bytes *= step.foreseen_volume < self._traffic_volume
            self._note_traffic(step, traffic_bytes)
            if is_record and after.highest_bytes > most_bytes:
                self._enter(State.MEASURE)
                if step.is_lean:
                    lowest = lowest or self.peak
                else:
                    self._note_excess(after.highest_bytes)
            elif differs and self.state is State.WATCH:
                self._enter(State.CHECK)
        for situation in self.dispatcher.unforeseen:
            # The next two steps may not have it. So it is planned for as far as that can
            # be inferred, and if it recurs it is waited for.
            self.trace = self.trace.beside(situation.graph, situation.pending)
            last, _ = self._missed.get(situation, (None, 0))
            period = 0 if last is None else self.steps - last
            waits = period if period <= _CHECK_EVERY[False] else 0
            self._missed[situation] = self.steps, self.steps + waits
            if self.state is not State.MEASURE:
                self._enter(State.MEASURE if last is None else State.CHECK)
        return report.refusal(self.status(), lowest, None) if lowest else None

    def _note_traffic(self, step: Step, nbytes: int) -> None:
        self._traffic_bytes = max(self._traffic_bytes, nbytes)
        self._traffic_volume = max(self._traffic_volume, step.foreseen_volume)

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

    def _note_excess(self, nbytes: int) -> None:
        self._note("exceeded", report.exceeded(self.steps, nbytes, self.limit_bytes))

    def _back_off(self, step: Step) -> None:
        """The allocator has refused. The next steps ask the device what is left."""
        obtainable_bytes = allocator.obtainable_bytes(self.device)
        is_unexplained = (obtainable_bytes or 0) >= self.limit_bytes
        if step.is_as_planned and not step.is_lean and is_unexplained:
            more_bytes = int(LEAST_FRAGMENTATION * self.limit_bytes)
            self._allocator_needs(self.trace.fragmentation_bytes + more_bytes)
        self._enter(State.MEASURE)
        self._only_lean, self.is_settled = True, False

    def _allocator_needs(self, nbytes: int, has_held: bool = False) -> None:
        """Plans that ran have shown it. What it ``has_held`` counts however much that is."""
        if has_held:
            nbytes = max(nbytes, self.trace.fragmentation_bytes)
            self.trace = replace(self.trace, fragmentation_bytes=nbytes)
        self._leave_to_allocator(nbytes)
        nbytes = min(nbytes, self.trace.fragmentation_bytes)
        self._needed_bytes = max(self._needed_bytes, nbytes)

    def _leave_to_allocator(self, nbytes: int) -> None:
        self.trace = with_fragmentation(
            self.trace, nbytes, self._device_spec, self.limit_bytes
        )

    def _judge(self, step: Step, tracker: Tracker) -> str | None:
        """Take a tracked step's peak. Return a refusal, if any."""
        if (
            not self.peak
            or tracker.peak.nbytes > self.peak.nbytes
            or (self._peak_is_old and tracker.trained)
        ):
            self.peak, self._peak_is_old = tracker.peak, False
            self._largest_eager = tracker.largest_eager
        self._learn_inputs(tracker)
        most_bytes = self._most_bytes
        lowest = with_optimizer_state(tracker)
        # No plan could lower a peak that no graph has a part in.
        # Nor would leaner plans for the other graphs lower one that is far over.
        saved = (n for use, n in lowest.bytes_of.items() if not isinstance(use, Use))
        is_hopeless = (
            tracker.peak_is_lean
            and tracker.peak.nbytes > _FAR_OVER * most_bytes
            and sum(saved) <= self._margin_bytes
        )
        if (
            step.is_lean
            or is_hopeless
            or tracker.graph_peak.nbytes < tracker.peak.nbytes == lowest.nbytes
        ) and lowest.nbytes > most_bytes:
            self._unmet_bytes = lowest.nbytes + self._margin_bytes
            host_bytes = self._host_to_fit(tracker, lowest)
            return report.refusal(self.status(), lowest, host_bytes)
        if tracker.peak.nbytes > most_bytes + self._margin_bytes:
            self._note_excess(tracker.peak.nbytes)
        return None

    def _review(
        self,
        step: Step,
        tracker: Tracker,
        before: allocator.Statistics | None,
        after: allocator.Statistics | None,
    ) -> None:
        """Learn from a tracked step that trained, and plan if that is due."""
        if note := report.coverage(
            tracker.eager_flops, step.compiled_flops, self.graphs
        ):
            self._note("coverage", note)
        if before and after:
            self._learn_allocator(step, tracker, after.retries > before.retries)
            found_bytes = max(before.allocated_bytes, after.allocated_bytes)
            is_again = self.steps == self._last_tracked + 1
            self._entry_bytes = max(found_bytes, self._entry_bytes * is_again)
            self._note_traffic(step, after.traffic_bytes - before.traffic_bytes)
        self._learn(step, tracker)
        self._last_tracked, self._state_entries = self.steps, self._count_state()

        is_met = tracker.peak.nbytes <= self._most_bytes
        self._steps_left -= 1
        if self.state is State.MEASURE and self._steps_left > 0:
            self._only_lean |= not is_met
        else:
            self._plan(step, is_met, tracker.peak.nbytes <= self.limit_bytes)

    def status(self) -> report.Status:
        graphs = {
            graph: self.dispatcher.compile_ids.get(graph.key) for graph in self.graphs
        }
        return report.Status(
            self.device,
            self.limit_bytes,
            self.trace.fragmentation_bytes,
            self._settled_at if self.is_settled else self.steps,
            self.is_settled,
            self.peak,
            graphs,
            list(self.notes.values()),
            list(self.dispatcher.outputs.values()),
            self._largest_eager,
            self._asked_host_bytes,
            self._link.pool.held_bytes if self._link else 0,
        )

    @property
    def graphs(self) -> list[Graph]:
        return [graph for graph in self.dispatcher.graphs.values() if graph.stages]

    def _planner(self, trace: Trace | None = None) -> Planner:
        trace = trace or self.trace
        traced = {s.graph for point in trace.points for s in point.stages}
        return Planner(
            (graph for graph in self.graphs if graph.key in traced),
            self.dispatcher.frontiers,
            trace,
            self._device_spec,
            self.limit_bytes,
            self._host_bytes,
        )

    def _host_to_fit(self, tracker: Tracker, lowest: Snapshot) -> int | None:
        """The host limit with which a refused step would fit, if there is one."""
        if self._link and self._link.pool.failure:
            return None
        # A peak outside all graphs, as in the optimizer's step, has nothing to offload.
        is_outside = tracker.graph_peak.nbytes < tracker.peak.nbytes == lowest.nbytes
        if is_outside or not (trace := tracker.trace()).points:
            return None
        nbytes = self._planner(trace).least_host_bytes()
        if not nbytes or any(graph.layer_widths for graph in self.graphs):
            nbytes = host_for_layers(self.graphs, lowest, self._capacity_bytes)
        is_more = nbytes and nbytes > self._host_bytes
        return host_bytes_for(nbytes) if nbytes and is_more else None

    def _learn_inputs(self, tracker: Tracker) -> None:
        for stage_id, inputs in tracker.inputs.own_inputs().items():
            stage = self.dispatcher.graphs[stage_id.graph].stages[stage_id.number]
            stage.own_inputs = (stage.own_inputs or inputs).then(inputs)
            stage.is_hooked |= stage_id in tracker.inputs.hooked

    def _learn_allocator(self, step: Step, tracker: Tracker, has_retried: bool) -> None:
        """It holds more than the peak, since a free block does not suit every size."""
        peak_bytes = tracker.peak.nbytes
        if not step.is_as_planned:
            # It is all that there is to go by for the first plans.
            if not any(graph.planned for graph in self.graphs):
                self._leave_to_allocator(tracker.reserved_bytes - peak_bytes)
                self._leaves_too_much = True
            return
        if has_retried and self._plans_are_new:
            # Their first step compiles, and meets the blocks of other plans.
            self._steps_left += 1
            return
        if self._plans_are_new:
            # Later steps split this one's free blocks in other ways, and can then find
            # none for a large tensor.
            nbytes = allocator.largest_free_segment_bytes(self.device)
        else:  # The cache has been kept since a step that may have been larger.
            nbytes, peak_bytes = 0, self.peak.nbytes if self.peak else peak_bytes
        nbytes += tracker.reserved_bytes - peak_bytes
        if has_retried:  # It would have held more, had it been let.
            nbytes = max(nbytes, self.limit_bytes - peak_bytes)
            nbytes += int(LEAST_FRAGMENTATION * self.limit_bytes)
        # The figure differs from plan to plan, so those that held are kept.
        if has_retried or peak_bytes + nbytes > self.limit_bytes:
            left_bytes = self.trace.fragmentation_bytes
            self._allocator_needs(nbytes)
            if has_retried and self.trace.fragmentation_bytes == left_bytes:
                # It has all that a forecast may give it, and a watched step has no ceiling.
                self._allocator_needs(int(_MORE_ROOM * nbytes), has_held=True)
        elif self._leaves_too_much:
            # A batch of the sizes that were planned for would have needed more.
            planned, found = (
                max(n - self.trace.lasting_bytes, 1)
                for n in (self._predicted_bytes, peak_bytes)
            )
            self._take_from_allocator(nbytes * max(planned, found) // found)
        self._leaves_too_much = False

    def _take_from_allocator(self, kept_bytes: int) -> None:
        if kept_bytes < self.trace.fragmentation_bytes:
            self.trace = replace(self.trace, fragmentation_bytes=self._needed_bytes)
            self._leave_to_allocator(kept_bytes)
            for graph in self.graphs:
                graph.fragmentation_bytes = 0

    def _learn(self, step: Step, tracker: Tracker) -> None:
        stages = {s.id: s for graph in self.graphs for s in graph.stages.values()}
        for stage_id, measured in step.eager_calls.items():
            learn_eager(
                self.dispatcher.graphs[stage_id.graph], measured, self._device_spec
            )
        for stage_id, predicted, found in tracker.findings:
            stages[stage_id].padding = stages[stage_id].padding.covering(
                predicted, found
            )
        self.trace = self.trace.then(tracker.trace())
        self._traced |= step.situations
        transient: dict[StageId, int] = {}
        volumes = {graph.key: volume(graph.current.sizes) for graph in self.graphs}
        for point, base_bytes in self.trace.constraints(volumes):
            if point.running:
                # A call that no plan covers sends its inputs to the host.
                input_bytes = sum(
                    point.older_calls(s) * sum(inputs.sizes_at(volumes[s.graph]))
                    for s, _ in point.pending
                    if (inputs := stages[s].own_inputs)
                )
                nbytes = base_bytes - self.trace.lasting_bytes
                nbytes -= min(input_bytes, self._host_bytes)
                transient[point.running] = max(transient.get(point.running, 0), nbytes)
        for stage_id, stage in stages.items():
            stage.feeds_a_stage |= stage_id in self._feeding
            stage.transient_bytes = transient.get(stage_id, stage.transient_bytes)
        for stage_id in tracker.replayed:
            self.dispatcher.graphs[stage_id.graph].has_checkpoints = True
        most_bytes = self.limit_bytes - self.trace.fragmentation_bytes
        if step.is_as_planned and tracker.graph_peak.nbytes > most_bytes:
            if predicted_bytes := self._planner().current_peak_bytes():
                nbytes = tracker.graph_peak.nbytes - predicted_bytes
                nbytes = max(nbytes, self.trace.shortfall_bytes)
                self.trace = replace(self.trace, shortfall_bytes=nbytes)

    def _plan(self, step: Step, is_met: bool, is_within_limit: bool) -> None:
        came_from, steps_left, is_routine = (
            self.state,
            self._steps_left,
            self._is_routine,
        )
        self.state, self._only_lean = State.PLAN, False
        for graph in self.graphs if is_routine else ():
            if volume(graph.largest) < _OVERSIZED * volume(graph.current.sizes):
                graph.forget_plans()
        for graph in filter(lambda graph: graph.planned, self.graphs):
            self._leave_to_allocator(graph.fragmentation_bytes)
        self._let_probe(self._storages.live_bytes)
        try:
            outcome = self._planner().plan(is_within_limit)
        except NeedsCompile:
            self.dispatcher.forget_stored()
            self.trace, self._traced = replace(self.trace, points={}), set()
            return self._enter(State.MEASURE)
        except BaseException:
            self._enter(State.MEASURE)
            raise
        finally:
            self.dispatcher.frontiers.release()

        has_changed = False
        for key, version in outcome.versions.items():
            graph = self.dispatcher.graphs[key]
            has_changed |= not graph.planned or graph.planned.token != version.token
            offloads = {
                s.number: x for s, x in outcome.offloads.items() if s.graph == key
            }
            has_changed |= offloads != graph.offloads
            faster = outcome.faster.get(key)
            has_changed |= (faster and faster.identity) != (
                graph.faster and graph.faster.identity
            )
            graph.adopt(version, faster)
            graph.offloads = offloads
            graph.fragmentation_bytes = outcome.trace.fragmentation_bytes
            self.dispatcher.store(graph)
        self.trace, self._predicted_bytes = outcome.trace, outcome.peak_bytes
        self._covered |= self._traced
        self._peak_is_old = has_changed or came_from is State.MEASURE
        self._plans_are_new = has_changed
        self._needs_ceiling &= not has_changed
        if outcome.peak_bytes > _WELL_OVER * self.limit_bytes:
            self._note("over", report.predicted_over(outcome.peak_bytes))

        waits = any(
            self.steps <= until and not self.dispatcher.is_covered(situation)
            for situation, (_, until) in self._missed.items()
        )
        if has_changed or came_from is State.MEASURE:
            self._enter(State.CHECK, 1)
        elif not is_met:
            self._enter(State.MEASURE, 1)
            self._only_lean = True
        elif (
            steps_left > 0
            or waits
            or not step.is_as_planned
            and self.dispatcher.unforeseen
        ):
            self._enter(State.CHECK, max(steps_left, 1))
        else:
            self._enter(State.WATCH)
            if self._link:
                sent_bytes = sum(x.total_bytes for x in outcome.offloads.values())
                self._link.pool.shrink(sent_bytes)

    def _refuse(self, message: str) -> None:
        if not self._strict:
            return self._note("over", message)
        self.has_refused = True
        raise torch.OutOfMemoryError(f"{message}\n{as_out_of_memory(self.device)}")

    def _note(self, topic: str, message: str) -> None:
        if topic not in self.notes:
            self.notes[topic] = message
            self.unsaid.append(message)


def with_optimizer_state(tracker: Tracker) -> Snapshot:
    """The peak of a step like this one that starts with the optimizer's state."""
    bytes_of = tracker.graph_peak.bytes_of.copy()
    bytes_of[Use.OPTIMIZER] = tracker.storages.bytes_of[Use.OPTIMIZER]
    expected = Snapshot(bytes_of.total(), bytes_of)
    return max(tracker.peak, expected, key=lambda snapshot: snapshot.nbytes)
