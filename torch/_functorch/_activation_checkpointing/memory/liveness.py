"""
Predicts the peak memory of forward and backward for a set of saved buffers.

Saved bytes say little about the peak. Backward recomputes a value just before its
first use and holds it until its last, so a long chain with nothing saved on it is
rebuilt, and alive, all at once. This model follows that order, the one that
``reordering_to_mimic_autograd_engine`` makes.

Inductor's ``memory_estimator`` profiles a graph that has been partitioned, in time
linear in its size. A search asks about thousands of plans that differ by a buffer,
so here a change costs only as much as the lifetimes that it moves.
"""

from __future__ import annotations

import heapq
from typing import Any, NamedTuple, TYPE_CHECKING

from ..analysis.ops import tensor_bytes
from ..analysis.values import storage_bytes, storage_root
from .timeline import Timeline


if TYPE_CHECKING:
    from collections.abc import Callable, Container, Iterable, Sequence

    from torch import fx
    from .records import Op, OpsAndBuffers
    from .timeline import Lifetime


# (start, stop, bytes) within forward or backward, where None is before it or after it.
Span = tuple[int | None, int | None, int]


class Peak(NamedTuple):
    nbytes: int
    step: int
    # "forward", "backward" or "recomputation", and the op that runs then.
    phase: str
    node: fx.Node | None


class LivenessModel:
    """
    The live bytes of a training step under a saved set that can be edited.

    With n ops, forward runs op i at step i. Backward runs its own op i at step
    n + i, after the ops that it is the first to need, which share its step in graph
    order. Bytes count from the level before the step, gradients included.

    ``op_costs`` are what ``recompute_cost`` adds up.
    """

    def __init__(
        self, graph: OpsAndBuffers, saved: Iterable[int], op_costs: Sequence[int] = ()
    ) -> None:
        self.graph = graph
        self.op_costs = op_costs or [0] * len(graph.ops)
        self.saved = [False] * len(graph.buffers)
        for index in saved:
            self.saved[index] = True
        self.recompute_cost = 0
        # How many unrecomputable ops the saved set makes backward run.
        self.violations = 0
        # Ops placed so far: a measure of time that is the same on every run.
        self.work = 0

        n = self._num_ops = len(graph.ops)
        # Within a step, op i allocates at offset 2i and frees at 2i + 1.
        self._stride = 2 * n + 2
        self._last_step = 2 * n
        self._never = 2 * n + 1
        self._timeline = Timeline(2 * n + 2, self._stride, graph.num_devices)
        self._hold = self._timeline.hold
        # No op runs at this time. Forward has returned, and backward has not begun.
        self._between = n * self._stride - 1
        self._reserved = (0, 0, 0)
        # Per op: its step in backward, and when it lets go of its inputs there.
        self._step = [self._never] * n
        self._release = [0] * n
        # Per buffer: its lives, and its first demand.
        self._lives: list[tuple[Lifetime, ...]] = [()] * len(graph.buffers)
        self._needed_at = [self._never] * len(graph.buffers)

        self._forward_stop, self._forward_release = (
            [time // 2 * self._stride + time for time in times]
            for times in graph.forward_times()
        )
        for index, op in enumerate(graph.ops):
            if op.in_forward:
                start = index * self._stride + 2 * index
                self._hold(start, start + 1, op.workspace_bytes, op.device_index)
        self._propagate(range(n))

    def set_saved(self, buffers: Iterable[int]) -> None:
        wanted = set(buffers)
        self.toggle([i for i, saved in enumerate(self.saved) if saved != (i in wanted)])

    def toggle(self, buffers: Sequence[int]) -> tuple[int, int]:
        """
        Save the unsaved among ``buffers`` and drop the saved; a second call undoes it.
        Return the range of backward steps in which an allocation or a free moved.
        """
        for index in buffers:
            self.saved[index] = not self.saved[index]
        pending, self._timeline.dirty = self._timeline.dirty, set()
        self._propagate(self.graph.buffers[index].writer for index in buffers)
        moved = [step for step in self._timeline.dirty_steps() if step >= self._num_ops]
        self._timeline.dirty |= pending
        return (min(moved), max(moved)) if moved else (self._never, self._never)

    def peak_bytes(self, steps: tuple[int, int] | None = None) -> int:
        """The most live bytes, over the whole step or an inclusive range of steps."""
        return self._timeline.peak_between(*steps) if steps else self._timeline.peak()

    def reserve(self, forward: int, between: int, backward: int) -> None:
        """Count so many more bytes as live in each phase, to give each its own limit."""
        times = 0, self._between - 1, self._between + 1, self._never * self._stride
        wanted = forward, between, backward
        for start, stop, old, new in zip(times, times[1:], self._reserved, wanted):
            for device_index in range(self.graph.num_devices):
                self._hold(start, stop, new - old, device_index)
        self._reserved = wanted

    def free_inputs(self, inputs: Container[fx.Node]) -> None:
        """Lower the level as soon as forward is done with each of ``inputs``."""
        done: dict[fx.Node, int] = {}
        for op, time in zip(self.graph.ops, self._forward_release):
            for root in map(storage_root, op.node.all_input_nodes):
                if root in inputs:
                    done[root] = max(done.get(root, 0), time)
        for root, time in done.items():
            self._hold(time, self._never * self._stride, -storage_bytes(root), 0)

    def phase_bytes(self) -> tuple[int, int, int]:
        """Forward's peak, what it leaves alive, and backward's peak; none reserved."""
        self.reserve(0, 0, 0)
        n = self._num_ops
        between = [0] * self.graph.num_devices
        for index, nbytes in self._alive(self._between).items():
            between[self.graph.buffers[index].device_index] += nbytes
        forward = self.peak_bytes((0, max(n - 1, 0)))
        return forward, max(between), self.peak_bytes((n, self._last_step))

    def spans(
        self, workspaces: Callable[[Op], Iterable[int]]
    ) -> tuple[list[Span], list[Span]]:
        """
        All that forward allocates or frees, and all that backward does. ``workspaces``
        gives the sizes that an op's workspace consists of.
        """
        lives = [
            life
            for buffer, own in zip(self.graph.buffers, self._lives)
            if buffer.node.op != "placeholder"
            for life in own
        ]
        for index, op in enumerate(self.graph.ops):
            for step in (index if op.in_forward else self._never, self._step[index]):
                if step != self._never:
                    start = step * self._stride + 2 * index
                    lives += ((start, start + 1, n) for n in workspaces(op))

        def within(first: int, last: int) -> list[Span]:
            return [
                (
                    start if start >= first else None,
                    stop if stop < last else None,
                    nbytes,
                )
                for start, stop, nbytes in lives
                if nbytes and start < min(last, stop) and stop > first
            ]

        end = (self._last_step + 1) * self._stride - 1
        return within(0, self._between - 1), within(self._between, end)

    def peak_during(self, nodes: Sequence[fx.Node]) -> int:
        """The most live bytes while ``nodes``, a run of forward or of backward, run."""
        first, last = (self.graph.op_of[node] for node in (nodes[0], nodes[-1]))
        if self.graph.ops[last].in_forward:
            return self.peak_bytes((first, last))
        return self.peak_bytes((self._num_ops + first, self._num_ops + last))

    def peak(self) -> Peak:
        step, offset = divmod(self._timeline.peak_time(), self._stride)
        # Reserved bytes can put the peak at a time when no op runs.
        at_an_op = self.peak_bytes() and offset // 2 < self._num_ops
        op = self.graph.ops[offset // 2] if at_an_op else None
        if op is None or step < self._num_ops:
            phase = "forward"
        else:
            phase = "recomputation" if op.in_forward else "backward"
        return Peak(self.peak_bytes(), step, phase, op.node if op else None)

    def is_needed(self, buffer: int) -> bool:
        """Whether backward reads the buffer, be it saved or recomputed."""
        return self._needed_at[buffer] != self._never

    def kept(self) -> list[int]:
        """The saved buffers that backward reads. The others cost nothing."""
        return [i for i, saved in enumerate(self.saved) if saved and self.is_needed(i)]

    def live_at(self, step: int) -> list[int]:
        """The buffers that are alive at some time during ``step``."""
        first, last = step * self._stride, (step + 1) * self._stride
        return [
            index
            for index, lives in enumerate(self._lives)
            if any(start < last and stop >= first for start, stop, _ in lives)
        ]

    def alive_at_peak(self) -> dict[int, int]:
        """The bytes that each buffer, with its copies, takes at the peak."""
        return self._alive(self._timeline.peak_time())

    def _alive(self, time: int) -> dict[int, int]:
        taken = (
            sum(nbytes for start, stop, nbytes in lives if start <= time < stop)
            for lives in self._lives
        )
        return {index: nbytes for index, nbytes in enumerate(taken) if nbytes}

    def ops_spared_by(self, buffers: Sequence[int]) -> list[int]:
        """The ops that backward would no longer run if ``buffers`` were saved too."""
        graph, step, never = self.graph, self._step, self._never
        spared: dict[int, None] = {}
        heap = sorted({-graph.buffers[index].writer for index in buffers})
        seen = set(heap)
        while heap:
            index = -heapq.heappop(heap)
            op = graph.ops[index]
            if step[index] == never or any(
                step[reader] != never and reader not in spared
                for written in op.writes
                if not self.saved[written] and written not in buffers
                for reader in graph.buffers[written].readers
            ):
                continue
            spared[index] = None
            for source in op.reads:
                key = -graph.buffers[source].writer
                if not self.saved[source] and key not in seen:
                    seen.add(key)
                    heapq.heappush(heap, key)
        return list(spared)

    def _propagate(self, changed_ops: Iterable[int]) -> None:
        # An op's timing follows from its readers', so later ops go first.
        heap = sorted({-index for index in changed_ops})
        seen = set(heap)
        while heap:
            index = -heapq.heappop(heap)
            self.work += 1
            if not self._place(index):
                continue
            op = self.graph.ops[index]
            for source in op.reads + op.overwrites:
                key = -self.graph.buffers[source].writer
                if key not in seen:
                    seen.add(key)
                    heapq.heappush(heap, key)

    def _lives_of_copy(self, index: int, made: int, last: int) -> tuple[Lifetime, ...]:
        buffer = self.graph.buffers[index]
        copy: Any = buffer.saved_copy
        packing = (made, made + 1, max(copy.packing_bytes - copy.nbytes, 0))
        if not copy.is_unpacked:
            return packing, (made, last, copy.nbytes)
        # It is widened just before its first reader runs.
        reader = min(buffer.readers, key=self._step.__getitem__)
        first = self._needed_at[index] * self._stride + 2 * reader - 1
        return (
            packing,
            (made, first + 1, copy.nbytes),
            (first, first + 1, max(copy.unpacking_bytes - copy.nbytes, 0)),
            (first, last, tensor_bytes(buffer.node.meta["val"])),
        )

    def _place(self, index: int) -> bool:
        """Work out when an op runs and its buffers live. Return whether it moved."""
        op, buffers = self.graph.ops[index], self.graph.buffers
        never, stride = self._never, self._stride
        end_of_time = (self._last_step + 1) * stride - 1

        step = self._num_ops + index if op.in_backward else never
        last_uses = []
        for written in op.writes:
            buffer = buffers[written]
            first = min(map(self._step.__getitem__, buffer.readers), default=never)
            last = max(map(self._release.__getitem__, buffer.readers), default=0)
            if buffer.held_from_backward:
                first, last = min(first, self._last_step), end_of_time
            self._needed_at[written] = first
            last_uses.append(last)
            if first < step and not self.saved[written]:
                step = first
        runs = step != never
        start = step * stride + 2 * index
        release = start + 1 if runs else 0
        if op.in_backward and op.kernel_end:
            # What is recomputed for the next op joins the call that comes before it.
            next_step = self._num_ops + op.kernel_end + 1
            release = next_step * stride + 2 * op.kernel_end + 1
        elif op.joins_run and step < self._last_step:
            if end := self.graph.ops[step - self._num_ops].run_end:
                release = (self._num_ops + end) * stride + 2 * end + 1

        for written, last in zip(op.writes, last_uses):
            buffer = buffers[written]
            kept = self.saved[written] and last > 0
            if runs and op.inlined_in_backward:
                release = max(release, last)
            if not kept or self.graph.reuses_saved:
                for reader in buffer.overwriters_in_backward:
                    if last and last == self._release[reader]:
                        last = self._step[reader] * stride + 2 * reader

            lives: tuple[Lifetime, ...] = ()
            made = index * stride + 2 * index
            is_copied = kept and buffer.saved_copy is not None
            is_stored = kept and not is_copied
            if is_stored or (op.in_forward and not op.inlined_in_forward):
                stop = last if is_stored else self._forward_stop[written]
                if buffer.held_from_forward:
                    dropped = self.graph.outputs_dropped
                    stop = max(stop, self._between - 1) if dropped else end_of_time
                lives = ((made, max(stop, made + 2 * is_copied), buffer.nbytes),)
            if is_copied:
                lives += self._lives_of_copy(written, made + 1, last)
            if runs and not op.inlined_in_backward:
                # An op with several results makes them all, even one that is saved.
                stop = start + 1 if kept else max(last, start + 1)
                stop = max(stop, release) if op.joins_run else stop
                lives += ((start, stop, buffer.nbytes),)
            if lives != self._lives[written]:
                for life in self._lives[written]:
                    if life not in lives:
                        self._hold(life[0], life[1], -life[2], buffer.device_index)
                for life in lives:
                    if life not in self._lives[written]:
                        self._hold(*life, buffer.device_index)
                self._lives[written] = lives

        old_step = self._step[index]
        if step == old_step and release == self._release[index]:
            return False
        self._step[index], self._release[index] = step, release
        if old_step != never:
            old_start = old_step * stride + 2 * index
            self._hold(old_start, old_start + 1, -op.workspace_bytes, op.device_index)
        if runs:
            self._hold(start, start + 1, op.workspace_bytes, op.device_index)
        if op.in_forward:
            change = runs - (old_step != never)
            self.recompute_cost += change * self.op_costs[index]
            self.violations += 0 if op.recomputable else change
        return True


def least_peak_bytes(graph: OpsAndBuffers) -> int:
    """A bound on any plan's peak: what one op touches, with the gradients so far."""
    least = gradient_bytes = 0
    for op in graph.ops:
        phase = "inlined_in_forward" if op.in_forward else "inlined_in_backward"
        if (
            not (op.in_forward or op.in_backward)
            or getattr(op, phase)
            or op.device_index
        ):
            continue
        touched_bytes = op.workspace_bytes
        for index in (*op.reads, *op.writes):
            buffer = graph.buffers[index]
            may_go = buffer.overwriters_in_backward or buffer.overwriter_in_forward
            if buffer.device_index or (
                index in op.reads and (may_go or buffer.saved_copy)
            ):
                continue
            if op.in_backward and buffer.held_from_backward:
                gradient_bytes += buffer.nbytes if index in op.writes else 0
            elif not getattr(graph.ops[buffer.writer], phase):
                touched_bytes += buffer.nbytes
        least = max(least, touched_bytes + (gradient_bytes if op.in_backward else 0))
    return least


def predict_peak(graph: OpsAndBuffers, saved: Iterable[fx.Node]) -> Peak:
    """The peak of forward and backward when the nodes ``saved`` are saved."""
    return LivenessModel(graph, graph.buffers_of(saved)).peak()
