"""
The search behind "peak_aware": the least recomputation under a limit on the peak.

The problem is NP-hard, so this is a search, judged throughout by ``LivenessModel``:

1. *Greedy eviction.* Drop buffers, from the widest places of forward to the narrowest,
   while recomputing them keeps under a target. Bisection finds the lowest target, and a
   bounded local search improves the result. This runs from two starts: everything
   saved, and only what crosses the bottlenecks of forward.
2. *Insertion.* The knapsack solver spends the bytes between that peak and the limit.
   A buffer costs nothing at times after its first use, which a knapsack cannot
   express, so a greedy pass then adds whatever still fits.

Each pass tries each buffer once, at a cost bounded by the distance between
checkpoints, and the number of passes is fixed: planning is near linear in the graph.
Ties go by graph order, so the plan is the same on every run and rank.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
import math
from typing import TYPE_CHECKING

from ..analysis.flops import is_costly
from ..graph_info_provider import GraphInfoProvider
from ..knapsack import solve_knapsack
from ..memory.liveness import LivenessModel
from ..memory.timeline import live_bytes


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence

    from torch import fx
    from ..memory.records import OpsAndBuffers


_BISECTIONS = 7
_EVICTION_PASSES = 3
_INSERTION_PASSES = 3
_LOCAL_MOVES = 24
# The local search gets one trial per op, within these bounds.
_LOCAL_TRIALS = (256, 4096)
# A trial's work grows with the chains that it moves, so their sum is bounded too.
_LOCAL_WORK = 16


def _op_costs(
    graph: OpsAndBuffers,
    estimate_runtime: Callable[[fx.Node], float],
    is_estimated: Callable[[fx.Node], bool],
) -> tuple[list[int], int]:
    """
    Return each op's cost, and the cost of the cheapest costly op.

    The estimator times costly ops. Bytes written break ties, and sum to less than
    any costly op. Costs are integers, so that undoing a change restores them.
    """
    runtimes = [
        estimate_runtime(op.node)
        if op.in_forward and op.recomputable and is_estimated(op.node)
        else 0
        for op in graph.ops
    ]
    written = [
        sum(graph.buffers[i].nbytes for i in op.writes if not op.inlined_in_backward)
        for op in graph.ops
    ]
    unit = sum(written) + 1
    cheapest = min((runtime for runtime in runtimes if runtime > 0), default=1)
    costs = [
        round(runtime / cheapest * unit) if runtime > 0 else nbytes
        for runtime, nbytes in zip(runtimes, written)
    ]
    return costs, unit


def _forward_spans(graph: OpsAndBuffers) -> list[range]:
    """For each buffer, the ops after which forward still needs it."""
    spans = []
    for buffer in graph.buffers:
        readers = (i for i in buffer.readers if graph.ops[i].in_forward)
        spans.append(range(buffer.writer, max(readers, default=buffer.writer)))
    return spans


def _crossing_bytes(graph: OpsAndBuffers, spans: list[range]) -> list[int]:
    """How wide forward is after each op: the bytes that later ops read."""
    pairs = zip(spans, graph.buffers)
    return live_bytes(((s.start, s.stop, b.nbytes) for s, b in pairs), len(graph.ops))


def _bottlenecks(crossing: list[int], costly_ops: list[int]) -> list[int]:
    """The places between costly ops that are no wider than those on either side."""
    gaps = itertools.pairwise([0, *costly_ops])
    points = [min(range(*gap), key=crossing.__getitem__) for gap in gaps if gap[1]]
    widths = [math.inf, *(crossing[point] for point in points), math.inf]
    return [
        point
        for i, point in enumerate(points, 1)
        if widths[i - 1] >= widths[i] <= widths[i + 1]
    ]


class SavedSetSearch:
    """Searches the saved sets of one graph. The result is left in ``model``."""

    def __init__(
        self,
        graph: OpsAndBuffers,
        estimate_runtime: Callable[[fx.Node], float],
        is_estimated: Callable[[fx.Node], bool] = is_costly,
    ) -> None:
        self.graph = graph
        costs, self._costly = _op_costs(graph, estimate_runtime, is_estimated)
        self.model = LivenessModel(
            graph, (i for i, buf in enumerate(graph.buffers) if buf.saveable), costs
        )
        self._trials_left = 0
        self._work_limit = math.inf

        spans = _forward_spans(graph)
        crossing = _crossing_bytes(graph, spans)

        def width(index: int) -> int:
            span = spans[index]
            alone = crossing[span.start] + graph.buffers[index].nbytes
            return min(crossing[span.start : span.stop], default=alone)

        # Sizes and other values without storage are free, and always saved.
        self._widest_first = sorted(
            (i for i, buf in enumerate(graph.buffers) if buf.saveable and buf.nbytes),
            key=width,
            reverse=True,
        )
        costly_ops = [i for i, cost in enumerate(costs) if cost >= self._costly]
        points = _bottlenecks(crossing, costly_ops)
        self._off_bottlenecks = [
            i
            for i in self._widest_first
            if bisect.bisect_left(points, spans[i].start)
            == bisect.bisect_left(points, spans[i].stop)
        ]

    def minimize_peak(self) -> int:
        """Find the lowest peak that the search can reach, and return it."""
        model = self.model
        everything = self._saved()
        self._evict(0)
        plans = [self._descend()]

        # Eviction is greedy, and can come to lean on a wide buffer that it could
        # not drop early. Starting from the bottlenecks alone rules that out.
        # Where gradients set the peak, this start decays into long chains, which are
        # slow to edit and gain nothing, so it gets at most twice the first's work.
        self._work_limit = 3 * model.work
        model.set_saved(everything)
        self._keep_bottlenecks()
        if not model.violations:
            plans.append(self._descend())
        peak, saved = min(plans)
        model.set_saved(saved)
        return peak

    def reach(self, limit_bytes: int) -> bool:
        """Get within the limit if the bottlenecks alone do. Else change nothing."""
        everything = self._saved()
        self._keep_bottlenecks()
        if self._score()[0] > limit_bytes:
            self.model.set_saved(everything)
            return False
        return True

    def sparse_starts(self) -> list[list[int]]:
        """Saved sets that take no search: the bottlenecks, and as little as can be."""
        ops, buffers = self.graph.ops, self.graph.buffers
        starts = []
        for dropped in (self._off_bottlenecks, self._widest_first):
            gone = {i for i in dropped if ops[buffers[i].writer].recomputable}
            starts.append(
                [i for i, buf in enumerate(buffers) if buf.saveable and i not in gone]
            )
        return starts

    def start_from(self, saved: Iterable[fx.Node]) -> float:
        """Take over a plan that was found elsewhere, and return its peak."""
        buffers = self.graph.buffers
        free = (i for i, buffer in enumerate(buffers) if not buffer.nbytes)
        chosen = (*self.graph.buffers_of(saved), *free)
        self.model.set_saved(i for i in chosen if buffers[i].saveable)
        return self._score()[0]

    def spend(self, limit_bytes: int) -> None:
        """Lower the recomputation of a plan that is within the limit, and keep it so."""
        self._insert_by_knapsack(limit_bytes)
        for _ in range(_INSERTION_PASSES):
            cost = self.model.recompute_cost
            self._insert_greedily(limit_bytes, min_gain=self._costly)
            self._drop_redundant(limit_bytes)
            if cost - self.model.recompute_cost < self._costly:
                break
        self._insert_greedily(limit_bytes, min_gain=self._costly)
        self._insert_greedily(limit_bytes, min_gain=1)

    def _saved(self) -> list[int]:
        return [index for index, saved in enumerate(self.model.saved) if saved]

    def _keep_bottlenecks(self) -> None:
        ops, buffers = self.graph.ops, self.graph.buffers
        # With its results saved, an unrecomputable op never runs in backward.
        self.model.toggle(
            [i for i in self._off_bottlenecks if ops[buffers[i].writer].recomputable]
        )

    def _descend(self) -> tuple[int, list[int]]:
        """Evict as far as that goes, and search locally. Return the peak and the set."""
        model = self.model
        start = best = self._saved()
        low, high = 0, model.peak_bytes()
        for _ in range(_BISECTIONS):
            target = (low + high) // 2
            model.set_saved(start)
            self._evict(target)
            peak = model.peak_bytes()
            if peak < high:
                high, best = peak, self._saved()
            if peak > target:
                low = target
        model.set_saved(best)
        self._search_locally()
        return model.peak_bytes(), self._saved()

    def _evict(self, target_bytes: int) -> None:
        """Drop each buffer whose recomputation stays under the target or does no harm."""
        model = self.model
        for _ in range(_EVICTION_PASSES):
            dropped = False
            for index in self._widest_first:
                if not model.saved[index] or not model.is_needed(index):
                    continue
                if model.work > self._work_limit:
                    return
                steps = model.toggle([index])
                peak = math.inf if model.violations else model.peak_bytes(steps)
                if peak > target_bytes:
                    model.toggle([index])
                    if peak > model.peak_bytes(steps):
                        continue
                    model.toggle([index])
                dropped = True
            if not dropped:
                break

    def _score(self) -> tuple[float, int]:
        # An equal peak further on is progress, since layers often tie.
        peak = self.model.peak()
        return math.inf if self.model.violations else peak.nbytes, -peak.step

    def _moves_at_peak(self) -> tuple[list[list[int]], list[list[int]]]:
        """Ways to save, and to drop, the largest buffers that are alive at the peak."""
        model, buffers = self.model, self.graph.buffers
        alive = model.live_at(model.peak().step)
        alive = [i for i in alive if buffers[i].saveable and model.is_needed(i)]
        alive.sort(key=lambda i: (-buffers[i].nbytes, -i))
        saves = [self._results(buffers[i].writer) for i in alive if not model.saved[i]]
        drops = [[i] for i in alive if model.saved[i] and buffers[i].nbytes]
        return saves[:_LOCAL_MOVES], drops[:_LOCAL_MOVES]

    def _apply_best(self, moves: list[list[int]], to_beat: tuple[float, int]) -> bool:
        best = None
        for move in moves:
            self._trials_left -= 1
            self.model.toggle(move)
            if (score := self._score()) < to_beat:
                best, to_beat = move, score
            self.model.toggle(move)
        if best is not None:
            self.model.toggle(best)
        return best is not None

    def _search_locally(self) -> None:
        """Lower the peak by saving or dropping a buffer, or by moving a checkpoint."""
        fewest, most = _LOCAL_TRIALS
        self._trials_left = min(max(len(self.graph.ops), fewest), most)
        work_limit = min(
            self._work_limit, self.model.work + _LOCAL_WORK * self._trials_left
        )
        improved = True
        while improved and self._trials_left > 0 and self.model.work < work_limit:
            score = self._score()
            saves, drops = self._moves_at_peak()
            improved = self._apply_best(saves + drops, score)
            for first in drops + saves:
                if improved or self._trials_left <= 0 or self.model.work > work_limit:
                    break
                self.model.toggle(first)
                opposite = self._moves_at_peak()[0 if first in drops else 1]
                improved = self._apply_best(opposite, score)
                if not improved:
                    self.model.toggle(first)

    def _results(self, op: int) -> list[int]:
        """What must be saved, beyond what is, for backward not to run ``op``."""
        return [
            index
            for index in self.graph.ops[op].writes
            if self.graph.buffers[index].saveable
            and not self.model.saved[index]
            and self.model.is_needed(index)
        ]

    def _offer(self, op: int) -> tuple[int, int, list[int]]:
        """The bytes that saving an op's results takes, its gain, and the ops spared."""
        results = self._results(op)
        spared = self.model.ops_spared_by(results)
        nbytes = sum(self.graph.buffers[index].nbytes for index in results)
        return max(nbytes, 1), sum(self.model.op_costs[i] for i in spared), spared

    def _best_offers(self, min_gain: int) -> list[tuple[float, int]]:
        """Sort keys of the ops worth saving: densest first, then latest in forward."""
        keys = []
        for index, op in enumerate(self.graph.ops):
            if op.in_forward and self._results(index):
                nbytes, gain, _ = self._offer(index)
                if gain >= min_gain:
                    keys.append((-gain / nbytes, -index))
        return sorted(keys)

    def _try(self, buffers: Sequence[int], limit_bytes: int) -> None:
        self.model.toggle(buffers)
        if self.model.peak_bytes() > limit_bytes:
            self.model.toggle(buffers)

    def _insert_by_knapsack(self, limit_bytes: int) -> None:
        # Values must add up, so each costly op counts towards one item only.
        claimed: set[int] = set()
        items: dict[int, tuple[int, int]] = {}
        for _, key in self._best_offers(self._costly):
            nbytes, _, spared = self._offer(-key)
            costly = [i for i in spared if self.model.op_costs[i] >= self._costly]
            if claimed.isdisjoint(costly):
                claimed.update(costly)
                items[-key] = nbytes, sum(self.model.op_costs[i] for i in costly)
        if not items:
            return
        ops = list(items)
        memory = [float(nbytes) for nbytes, _ in items.values()]
        runtimes = [gain / self._costly for _, gain in items.values()]
        provider = GraphInfoProvider(
            graph_nodes_in_order=[op.node.name for op in self.graph.ops],
            graph_edges=[],
            all_recomputable_banned_nodes=[self.graph.ops[i].node.name for i in ops],
            recorded_knapsack_input_memories=memory,
            recorded_knapsack_input_runtimes=runtimes,
        )
        chosen = solve_knapsack(
            provider.get_knapsack_byte_input(1),
            runtimes,
            limit_bytes - self.model.peak_bytes(),
        ).saved
        for item in provider.prefer_items_freed_first(chosen)[0]:
            self._try(self._results(ops[item]), limit_bytes)

    def _insert_greedily(self, limit_bytes: int, min_gain: int) -> None:
        heap = self._best_offers(min_gain)
        while heap:
            density, key = heapq.heappop(heap)
            nbytes, gain, _ = self._offer(-key)
            if gain < min_gain:
                continue
            if -gain / nbytes > density:  # An earlier choice took part of its gain.
                heapq.heappush(heap, (-gain / nbytes, key))
            else:
                self._try(self._results(-key), limit_bytes)

    def _drop_redundant(self, limit_bytes: int) -> None:
        """Drop the buffers that cheap ops can now rebuild from others that are saved."""
        model = self.model
        for index in self._widest_first:
            if not model.saved[index] or not model.is_needed(index):
                continue
            if model.op_costs[self.graph.buffers[index].writer] >= self._costly:
                continue
            cost = model.recompute_cost
            model.toggle([index])
            if (
                model.violations
                or model.recompute_cost - cost >= self._costly
                or model.peak_bytes() > limit_bytes
            ):
                model.toggle([index])
