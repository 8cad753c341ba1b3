"""The order in which to try methods on a knapsack problem whose rows are long.

Cheap methods go first, and each may spend about as much as the one that it would
spare us. Every better choice reduces the problem again, and the search stops as
soon as a choice meets the upper bound. The last resort is the Hirschberg split on
ever longer rows, so the worst case stays O(nW) time and O(n + W) memory.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes
from .bounds import cardinality_bound, drop_dominated
from .core import expand_core, sample_core
from .items import (
    fits_tensors,
    is_subset_sum,
    Item,
    MAX_ROW_CELLS,
    Problem,
    reduce_problem,
    TENSOR_BITS,
    total_value,
    total_weight,
    weight_unit,
    Work,
    WORK_PER_STATE,
    WORK_PER_TENSOR_SWEEP,
)
from .rows import solve_bits
from .sparse import (
    split_big,
    split_sparse,
    WORK_PER_SPARSE_STATE,
    WORK_PER_SPARSE_SWEEP,
)
from .subset_sum import solve_lattice, split_bits


_WORK_PER_BOUNDED_ITEM = 20_000
_MAX_LATTICE_WORK = 10**7
_MAX_TABLE_CELLS = 1 << 21
_FIRST_SAMPLE_ITEMS = 24
_MAX_SAMPLE_ITEMS = 42
_FIRST_ROW_STATES = 1 << 10
# Only work_limit=None lets a row outgrow this.
_MAX_ROW_STATES = 1 << 22


Split = Callable[[Problem], list[Problem]]


class Engine(NamedTuple):
    """The Hirschberg recursion, and its split on a dense sliding window."""

    hirschberg: Callable[[list[Problem], Split], list[Item]]
    split_dense: Split


class _Search:
    """The best choice so far, and the reduced problem of finding a better one."""

    def __init__(self, problem: Problem, bound: int) -> None:
        self.best: list[Item] = []
        # The caller has a choice already, which only the target improves on.
        self.value, self.upper = problem.target - 1, bound
        self.fixed: list[Item] = []
        self.problem = problem

    @property
    def open(self) -> bool:
        return self.value < self.upper

    @property
    def bound(self) -> int:
        return self.upper - total_value(self.fixed)

    def offer(self, found: list[Item] | None, bound: int | None = None) -> None:
        """Take note of a choice for ``self.problem``, and of a bound on it."""
        base = total_value(self.fixed)
        if bound is not None:
            self.upper = max(self.value, min(self.upper, base + bound))
        if found is not None and base + total_value(found) > self.value:
            self.best, self.value = self.fixed + found, base + total_value(found)
            self.narrow(self.problem._replace(target=self.value + 1 - base))

    def narrow(self, problem: Problem) -> None:
        """Go on with ``problem``, which holds an optimum unless ``best`` is one."""
        reduced = reduce_problem(problem) if self.open else None
        if reduced is None:
            self.upper = self.value
        else:
            fixed, self.problem, bound = reduced
            self.fixed += fixed
            self.offer(None if self.problem.items else [], bound)


def _dense_work(problem: Problem, work: Work) -> float:
    """The cost of solving ``problem`` outright, with a cell for every weight."""
    items = problem.items
    cells = problem.capacity // weight_unit(items)
    max_cells = MAX_ROW_CELLS if work.left < math.inf else 2**TENSOR_BITS
    if is_subset_sum(items) and cells // 64 <= max_cells:
        return len(items) * (cells // 8 + WORK_PER_STATE)
    if fits_tensors(items) and cells <= max_cells:
        return len(items) * (cells // 2 + WORK_PER_TENSOR_SWEEP)
    return math.inf


def _sparse_work(problem: Problem, max_states: int) -> int:
    count = len(problem.items)
    states = min(max_states, 2 << count // 2)
    return count * (WORK_PER_SPARSE_SWEEP + states * WORK_PER_SPARSE_STATE)


@_disable_current_modes()
def _solve_table(problem: Problem) -> list[Item]:
    """Bellman's DP, keeping every row: for a small problem that beats splitting."""
    items, unit = problem.items, weight_unit(problem.items)
    cell = problem.capacity // unit
    dtype = torch.int32 if total_value(items) < 2**31 else torch.int64
    rows = [torch.zeros(cell + 1, dtype=dtype, device="cpu")]
    # No choice passes through a cell from which the later items leave capacity unused.
    low = cell - total_weight(items) // unit
    for weight, value, _, _ in items:
        weight //= unit
        low += weight
        first, row = max(low, weight), rows[-1].clone()
        row[first:].clamp_min_(row[first - weight : -weight].add(value))
        rows.append(row)
    chosen: list[Item] = []
    value = rows.pop()[cell].item()
    for item, row in zip(reversed(items), reversed(rows)):
        if row[cell].item() != value:
            chosen.append(item)
            cell -= item[0] // unit
            value -= item[1]
    return chosen


def _split(
    problem: Problem, max_states: int | None, work: Work, engine: Engine
) -> tuple[list[Problem], bool]:
    """Return the parts of the best choice, if any, and whether no state was lost.

    Rows are dense if ``max_states`` is None or wherever that is cheaper.
    """
    items, capacity, _ = problem
    cost = _dense_work(problem, work)
    if max_states is not None and _sparse_work(problem, max_states) < cost:
        split = split_sparse if fits_tensors(items) else split_big
        return split(problem, max_states, work)
    work.spent += cost
    bits = is_subset_sum(items)
    cells = len(items) * (capacity // weight_unit(items)) // (64 if bits else 1)
    if cells > _MAX_TABLE_CELLS:
        return (split_bits if bits else engine.split_dense)(problem), True
    chosen = solve_bits(items, capacity) if bits else _solve_table(problem)
    return [Problem(chosen, capacity, total_value(chosen))], True


def _run_pass(
    problem: Problem, max_states: int | None, work: Work, engine: Engine
) -> tuple[list[Item], int | None]:
    """Return a choice that fits and, if the first rows lost no state, a bound.

    That is the optimum, or anything below the target if it is out of reach.
    """

    def split_half(half: Problem) -> list[Problem]:
        sparse_cost = _sparse_work(half, max_states) if max_states else math.inf
        allowance = min(_dense_work(half, work), sparse_cost) / 8
        found, _ = expand_core(half, half.target, allowance, work)
        if found is not None:
            return [half._replace(items=found)]
        # If thinning loses the known choice, settle for the best in sight.
        parts, _ = _split(half, max_states, work, engine)
        return parts or _split(half._replace(target=0), max_states, work, engine)[0]

    parts, exact = _split(problem, max_states, work, engine)
    bound = sum(part.target for part in parts) if exact else None
    return engine.hirschberg(parts, split_half), bound


def _solve_sample(
    problem: Problem, size: int, work: Work, engine: Engine
) -> list[Item]:
    kept, sample = sample_core(problem, size)
    reduced = reduce_problem(sample)
    if reduced is None:
        return []
    fixed, rest, _ = reduced
    found = _run_pass(rest, 2 << size // 2, work, engine)[0] if rest.items else []
    return kept + fixed + found


def _search_rows(state: _Search, work: Work, engine: Engine) -> None:
    """Run the DP in ever longer sparse rows, until it is exact or dense is cheaper.

    Costs rise geometrically, so the early passes add a fraction to the last one,
    and each tightens the bounds for the next.
    """
    max_states, size = _FIRST_ROW_STATES, _FIRST_SAMPLE_ITEMS
    cost = 2 * _sparse_work(state.problem, max_states)
    if cost <= min(_dense_work(state.problem, work) * 16, work.left):
        work.spent += len(state.problem.items) * _WORK_PER_BOUNDED_ITEM
        state.offer(None, cardinality_bound(state.problem))
        state.narrow(drop_dominated(state.problem))
        cost = 2 * _sparse_work(state.problem, max_states)
    while state.open:
        problem = state.problem
        dense_cost = _dense_work(problem, work)
        dense = dense_cost <= min(2 * cost, work.left)
        allowance = min(dense_cost, cost, work.left) / 2
        if size < min(len(problem.items), _MAX_SAMPLE_ITEMS) and allowance > (
            size * WORK_PER_SPARSE_SWEEP + (4 * WORK_PER_SPARSE_STATE << size // 2)
        ):
            state.offer(_solve_sample(problem, size, work, engine))
            size += 4
            continue
        too_long = max_states > _MAX_ROW_STATES and work.left < math.inf
        if not dense and (cost > work.left or too_long):
            return
        start = work.spent
        state.offer(*_run_pass(problem, None if dense else max_states, work, engine))
        cost = max(1, work.spent - start)
        growth = max(2, int(min(8, work.left / cost)))
        max_states, cost = max_states * growth, cost * growth


def search(
    problem: Problem, bound: int, work: Work, engine: Engine
) -> tuple[list[Item], int]:
    """Return a choice that fits, and ``bound`` or a lower one that is proved."""
    state = _Search(problem, bound)
    if is_subset_sum(problem.items):
        allowance = min(_dense_work(problem, work) * 2, _MAX_LATTICE_WORK, work.left)
        if (found := solve_lattice(problem, allowance, work)) is not None:
            return found, total_value(found)
    allowance = min(
        _dense_work(problem, work) / 3, _sparse_work(problem, 0) / 2, work.left
    )
    found, finished = expand_core(problem, bound, allowance, work)
    state.offer(found, total_value(found or []) if finished else None)
    if state.open:
        _search_rows(state, work, engine)
    return state.best, state.upper
