"""Solvers for the 0/1 knapsack problem of which activations to save.

:func:`solve_knapsack` is exact, by the method of Maczan (arXiv:2608.08740). The
textbook DP keeps a table of n items by W units of capacity. A **sliding window**
keeps one row of it, and the **Hirschberg split** recovers the choice without the
rest: the last rows of two halves of the items show how the optimum divides the
capacity, which leaves two smaller problems. That is O(nW) time and O(n + W) memory.

W is in bytes, so three steps shrink the problem first. **Quantize** makes every
number an integer, **group** merges the items that each layer repeats, and **reduce**
settles those on which all choices better than the greedy one agree. Those steps, and
the methods for problems whose rows are still long, are in ``_knapsack/``.

Among identical items the lowest indices are saved. Work is counted, never timed, so
the answer depends on the arguments alone.
"""

import itertools
import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch._functorch._activation_checkpointing._knapsack.items import (
    bundle,
    by_density,
    cut_into_tiers,
    fill_greedily,
    fits_tensors,
    group_identical,
    is_subset_sum,
    Item,
    MAX_ROW_CELLS,
    OutOfWork,
    Problem,
    quantize,
    quantize_values,
    read_number,
    reduce_problem,
    relax,
    total_value,
    total_weight,
    value_of,
    weight_unit,
    Work,
    WORK_PER_STATE,
    WORK_PER_TENSOR_SWEEP,
)
from torch._functorch._activation_checkpointing._knapsack.rows import (
    best_pair,
    Row,
    solve_bits,
    sweep_list,
)
from torch._functorch._activation_checkpointing._knapsack.search import Engine, search
from torch.utils._python_dispatch import _disable_current_modes


log = logging.getLogger(__name__)

# A unit of work is about a nanosecond of one core.
DEFAULT_WORK_LIMIT = 15 * 10**9

_CACHE_BLOCK_CELLS = 1 << 17


class KnapsackSolution(NamedTuple):
    """The items to save, ascending. No choice is worth more than ``upper_bound``."""

    value: float
    saved: list[int]
    upper_bound: float
    proved_optimal: bool


class ProvedOptimal(tuple[float, list[int], list[int]]):
    """A solver's usual (value, saved, recomputed), where no choice is worth more."""

    __slots__ = ()


# The sliding window


def _sweep_dense(items: list[Item], problem: Problem, unit: int) -> torch.Tensor:
    """One DP row, updated in place for each of ``items``.

    Cell c is the best value within c units of weight. Cells so low that the rest
    of ``problem`` could not fill the capacity from them are left out of date.
    """
    cells = problem.capacity // unit + 1
    dtype = torch.int32 if total_value(problem.items) < 2**31 else torch.int64
    row = torch.zeros(cells, dtype=dtype, device="cpu")
    low = (problem.capacity - total_weight(problem.items)) // unit
    swept, top = 0, min(cells, _CACHE_BLOCK_CELLS)
    for weight, value, _, _ in items:
        weight //= unit
        low += weight
        swept += weight
        if top <= swept and top < cells:
            # The row is flat beyond the weight swept so far.
            flat, top = top, min(cells, swept + _CACHE_BLOCK_CELLS)
            row[flat:top] = int(row[flat - 1])
        # Blocks stay in cache, and going down they read only the previous row.
        first = max(low, weight)
        for end in range(top, first, -_CACHE_BLOCK_CELLS):
            start = max(first, end - _CACHE_BLOCK_CELLS)
            block = row[start:end]
            block.clamp_min_(row[start - weight : end - weight].add(value))
    if top < cells:
        row[top:] = int(row[top - 1])
    return row


# The Hirschberg split


@_disable_current_modes()
def _split_dense(problem: Problem) -> list[Problem]:
    items, unit = sorted(problem.items), weight_unit(problem.items)
    light, heavy = items[: len(items) // 2], items[len(items) // 2 :]
    heavy_row = _sweep_dense(heavy, problem, unit).flip(0)
    row = _sweep_dense(light, problem, unit).add_(heavy_row)
    cell = int(row.argmax())
    value, heavy_value = int(row[cell]), int(heavy_row[cell])
    return [
        Problem(by_density(light), cell * unit, value - heavy_value),
        Problem(by_density(heavy), problem.capacity - cell * unit, heavy_value),
    ]


def _split_list(problem: Problem, work: Work) -> list[Problem]:
    items, capacity, _ = problem
    halves = [items[::2], items[1::2]]
    # While a state's choice fits one word, keeping it spares the recursion.
    remember = len(halves[0]) <= 64
    # A state takes the memory of 32 cells. Only work_limit=None lifts the cap.
    max_states = MAX_ROW_CELLS // 32 if work.limit < math.inf else math.inf
    rows: list[Row] = [[(0, 0, 0)], [(0, 0, 0)]]
    for side, half in enumerate(halves):
        for position, item in enumerate(half):
            work.spent += 2 * len(rows[side]) * WORK_PER_STATE
            if work.spent > work.limit or len(rows[side]) > max_states:
                raise OutOfWork
            rows[side] = sweep_list(rows[side], item, remember << position, capacity)
    parts: list[Problem] = []
    for half, (weight, value, bits) in zip(halves, best_pair(rows, capacity)):
        needed = [x for i, x in enumerate(half) if bits >> i & 1 or not remember]
        parts.append(Problem(needed, weight, -value))
    return parts


def _cheapest_row(problem: Problem) -> tuple[int, str]:
    """The most work that solving ``problem`` takes, and on which kind of row."""
    items, count = problem.items, len(problem.items)
    cells = problem.capacity // weight_unit(items) + 1
    states = min(2 * count * cells, (2 << count // 2) + (2 << (count + 1) // 2))
    costs = [(states * WORK_PER_STATE, "list")]
    if is_subset_sum(items) and count * cells <= MAX_ROW_CELLS:
        costs.append((count * (cells // 8 + WORK_PER_STATE), "bits"))
    elif cells <= MAX_ROW_CELLS and fits_tensors(items):
        costs.append((count * (cells // 2 + 2 * WORK_PER_TENSOR_SWEEP), "dense"))
    return min(costs)


def _split(problem: Problem, work: Work) -> list[Problem]:
    cost, row = _cheapest_row(problem)
    # Dominance can keep a list far below its cost, so it is always worth a try.
    if row == "list" or cost > work.left:
        return _split_list(problem, work)
    if row == "bits":
        work.spent += cost
        return [problem._replace(items=solve_bits(problem.items, problem.capacity))]
    # The halves pay the rest.
    work.spent += cost // 2
    return _split_dense(problem)


def _hirschberg(
    parts: list[Problem], split: Callable[[Problem], list[Problem]]
) -> list[Item]:
    """Split ``parts`` until reduce_problem settles each, and return all that they save.

    A split knows what each half is worth, and that target makes the bounds tight.
    """
    chosen: list[Item] = []
    while parts:
        part = parts.pop()
        if total_weight(part.items) <= part.capacity:
            chosen += part.items
        elif (reduced := reduce_problem(part)) is None:
            raise AssertionError("a half cannot reach the value of its own state")
        else:
            chosen += reduced[0]
            parts += split(reduced[1]) if reduced[1].items else []
    return chosen


# The solver


def _search(problem: Problem, bound: int, work: Work) -> tuple[list[Item], int]:
    """Return a choice that fits, and ``bound`` or a lower one that is proved."""
    # Past a quarter of a millisecond, methods that shorten the rows pay their way.
    if _cheapest_row(problem)[0] > min(250_000, work.left):
        return search(problem, bound, work, Engine(_hirschberg, _split_dense))
    try:
        chosen = _hirschberg(_split(problem, work), lambda part: _split(part, work))
    except OutOfWork:
        return [], bound
    return chosen, total_value(chosen)


def _solve(groups: list[Item], capacity: int, work: Work) -> tuple[list[Item], int]:
    """Return the best choice that ``work`` pays for, and the value it may miss."""
    groups = by_density(groups)
    greedy = fill_greedily(groups, capacity)
    reduced = reduce_problem(Problem(groups, capacity, total_value(greedy) + 1))
    if reduced is None:
        return greedy, 0
    fixed, (groups, capacity, target), bound = reduced
    if not groups:
        return fixed, 0
    found, bound = _search(Problem(bundle(groups), capacity, target), bound, work)
    if bound < target:
        return greedy, 0
    best = max(greedy, fixed + found, key=total_value)
    return best, total_value(fixed) + bound - total_value(best)


def _solve_tiers(
    groups: list[Item], capacity: int, work: Work
) -> tuple[list[tuple[int, int]], int]:
    """Return a choice as (group, weight) pairs, and the value that it may miss."""
    saved: list[tuple[int, int]] = []
    gap = 0
    all_fit = relax(groups, capacity)[0] == len(groups)
    tiers = [groups] if all_fit else cut_into_tiers(groups, capacity)
    for position, tier in enumerate(tiers, 1):
        fitting, remaining, _ = relax(tier, capacity)
        if fitting == len(tier):
            saved += [(g, w * k) for w, _, g, k in tier]
            capacity = remaining
            continue
        unit, step = weight_unit(tier), math.gcd(*map(value_of, tier))
        cells = capacity // unit
        # Before the last tier, equal values are ranked by the capacity that they leave.
        scale, toll = (cells + 1, 1) if position < len(tiers) else (1, 0)
        if toll or unit > 1 or step > 1:
            tier = [
                (w // unit, v // step * scale - w // unit * toll, g, k)
                for w, v, g, k in tier
                if w <= capacity
            ]
        chosen, missing = _solve(tier, cells, work)
        saved += [(g, w * unit) for w, _, g, _ in chosen]
        capacity -= total_weight(chosen) * unit
        if missing and not gap:
            # Another choice here could leave capacity for all of the later tiers.
            gap = sum(v * k for later in tiers[position:] for _, v, _, k in later)
            gap += -(-missing // scale) * step
    return saved, gap


def solve_knapsack(
    memory: Sequence[float],
    runtime: Sequence[float],
    max_memory: float,
    *,
    work_limit: int | None = DEFAULT_WORK_LIMIT,
) -> KnapsackSolution:
    """Choose the items of most total ``runtime`` whose ``memory`` fits ``max_memory``.

    Whole numbers are exact at any size, and other weights are read to 12 decimal
    places. An item of zero or negative value is not saved. Among identical items
    the lowest indices are saved. The answer depends on the arguments alone.

    ``work_limit`` bounds the search, in counted steps that are each about a
    nanosecond of one core. Past it the answer still fits but may not be optimal: 0
    gives the greedy choice. With None the answer is always optimal.

    Raises:
        ValueError: if the lengths differ, a number is not finite, or a weight,
            ``max_memory`` or ``work_limit`` is negative.
    """
    if len(memory) != len(runtime):
        raise ValueError(
            "memory and runtime must have the same length, "
            f"but got {len(memory)} and {len(runtime)}"
        )
    budget = read_number(max_memory, "max_memory")
    if work_limit is not None and not work_limit >= 0:
        raise ValueError(f"work_limit must be non-negative, but got {work_limit}")
    identical = group_identical(zip(memory, runtime))
    if not identical:
        return KnapsackSolution(0.0, [], 0.0, True)
    members = list(identical.values())
    (*weights, capacity), values = quantize(identical, budget)
    items = list(zip(weights, values, itertools.count(), map(len, members)))
    groups = [item for item in items if 0 < item[0] <= capacity and item[1] > 0]
    groups, worth = quantize_values(groups, len(memory))
    work = Work(math.inf if work_limit is None else work_limit)
    chosen, gap = _solve_tiers(groups, capacity, work)

    counts = {g: k for w, v, g, k in items if not w and v > 0} if 0 in weights else {}
    for group, weight in chosen:
        counts[group] = counts.get(group, 0) + weight // weights[group]
    saved: list[int] = []
    for group, count in counts.items():
        saved += members[group][:count]
    saved.sort()
    if float in map(type, values):
        total = math.fsum(values[g] for g, k in counts.items() for _ in range(k))
    else:
        total = float(sum([values[g] * k for g, k in counts.items()]))
    # The margin covers the rounding of the values and of this sum.
    upper_bound = (total + gap * worth) * (1 + 1e-12) if gap else total
    return KnapsackSolution(total, saved, upper_bound, not gap)


def dp_knapsack_sliding_hirschberg(
    memory: list[float],
    runtime: list[float],
    max_memory: float,
    *,
    work_limit: int | None = DEFAULT_WORK_LIMIT,
) -> tuple[float, list[int], list[int]]:
    """:func:`solve_knapsack` with the results of ``dp_knapsack``.

    Returns the value, the saved indices ascending and the others descending, as a
    :class:`ProvedOptimal`. If ``work_limit`` cut the search short, returns them as
    a plain tuple and logs a warning with the proven gap.
    """
    solution = solve_knapsack(memory, runtime, max_memory, work_limit=work_limit)
    if not solution.proved_optimal:
        log.warning(
            "dp_knapsack_sliding_hirschberg reached work_limit=%s. Its choice fits "
            "the budget and is within %.3g%% of the optimum.",
            work_limit,
            100 * (1 - solution.value / solution.upper_bound),
        )
    saved = set(solution.saved)
    recomputed = [i for i in reversed(range(len(memory))) if i not in saved]
    result = solution.value, solution.saved, recomputed
    return ProvedOptimal(result) if solution.proved_optimal else result
