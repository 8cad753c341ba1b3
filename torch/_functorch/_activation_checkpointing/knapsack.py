"""Solvers for the 0/1 knapsack problem of which activations to save.

:func:`solve_knapsack` is exact, by the method of Maczan (arXiv:2608.08740). The
textbook DP keeps a table of n items by W units of capacity. A **sliding window**
keeps one row of it, and the **Hirschberg split** recovers the choice without the
rest: the last rows of two halves of the items show how the optimum divides the
capacity, which leaves two smaller problems. That is O(nW) time and O(n + W) memory.

W is in bytes, so three steps shrink the problem first. **Quantize** makes every
number an integer, **group** merges the items that each layer repeats, and **reduce**
settles those on which all choices better than the greedy one agree.

Among identical items the lowest indices are saved. Work is counted, never timed, so
the answer depends on the arguments alone.
"""

import bisect
import itertools
import logging
import math
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes


log = logging.getLogger(__name__)

# A unit of work is about a nanosecond of one core.
DEFAULT_WORK_LIMIT = 15 * 10**9
_WORK_PER_STATE = 400
_WORK_PER_TENSOR_SWEEP = 15_000

_MAX_ROW_CELLS = 1 << 25
_CACHE_BLOCK_CELLS = 1 << 17
_TENSOR_BITS = 62

# (weight, value, group, count): `count` identical items, each of that weight and
# value. A NamedTuple would take longer to build than most items take to settle.
_Item = tuple[int, int, int, int]
_weight_of = operator.itemgetter(0)
_value_of = operator.itemgetter(1)
# A state is (weight, -value, choice as bits), and sorts after all that dominate it.
_Row = list[tuple[int, int, int]]
_Indices = dict[tuple[float, float], list[int]]


class KnapsackSolution(NamedTuple):
    """The items to save, ascending. No choice is worth more than ``upper_bound``."""

    value: float
    saved: list[int]
    upper_bound: float
    proved_optimal: bool


class ProvedOptimal(tuple[float, list[int], list[int]]):
    """A solver's usual (value, saved, recomputed), where no choice is worth more."""

    __slots__ = ()


class _Problem(NamedTuple):
    """Choose the best of ``items`` within ``capacity``, if it is worth ``target``.

    Items run by falling value per weight. The sweeps and splits take them with
    counts of 1 and as _reduce leaves them: each fits, but not all together.
    """

    items: list[_Item]
    capacity: int
    target: int


@dataclass
class _Work:
    limit: float
    spent: float = 0

    @property
    def left(self) -> float:
        return self.limit - self.spent


class _OutOfWork(Exception):
    pass


# Totals are taken of choices and of bundles, in which every count is 1.
def _total_weight(items: Iterable[_Item]) -> int:
    return sum(map(_weight_of, items))


def _total_value(items: Iterable[_Item]) -> int:
    return sum(map(_value_of, items))


def _weight_unit(items: Iterable[_Item]) -> int:
    return math.gcd(*map(_weight_of, items)) or 1


# Quantize


def _read_number(number: float, name: str, signed: bool = False) -> float:
    """Validate any real scalar. Return it as an int if whole, else as a float."""
    try:
        number = float(number) if isinstance(number, float) else operator.index(number)
    except TypeError:
        number = float(number)
    if number % 1 == 0:
        number = int(number)
    if not (-math.inf < number < math.inf and (signed or number >= 0)):
        rule = "finite" if signed else "finite and non-negative"
        raise ValueError(f"{name} must be {rule}, but got {number}")
    return number


def _quantize(identical: _Indices, budget: float) -> tuple[list[int], Sequence[float]]:
    """Return the weights followed by the capacity, as integers, and the values."""
    weights, values = zip(*identical)
    if set(map(type, weights + values)) != {int} or min(weights) < 0:
        rows = [(*pair, indices[0]) for pair, indices in identical.items()]
        weights = [_read_number(w, f"memory[{i}]") for w, _, i in rows]
        values = [_read_number(v, f"runtime[{i}]", signed=True) for _, v, i in rows]
    sizes: list[Any] = [*weights, budget]
    if float in map(type, sizes):
        # A large float's binary error reaches the 12th place; its repr has none.
        sizes = [round((w if w < 1000 else Fraction(repr(w))) * 10**12) for w in sizes]
    return sizes, values


def _quantize_values(groups: list[Any], count: int) -> tuple[list[_Item], float]:
    """Return ``groups`` with integers for their positive values, and the worth of 1.

    Fractions get as many bits as a sum of ``count`` of them leaves in an int64.
    They are rounded up, so that no item becomes worthless and bounds stay valid.
    """
    if float not in map(type, map(_value_of, groups)):
        return groups, 1
    if sum(map(_weight_of, groups)) < 2**48:
        rates = [value / weight for weight, value, _, _ in groups]
        if min(rates) > max(rates) * (1 - 2**-50):
            # Ranking equal fills by their rounding errors would defeat every bound.
            return [(w, w, g, k) for w, _, g, k in groups], max(rates)
    shift = _TENSOR_BITS - count.bit_length()
    shift -= math.frexp(max(map(_value_of, groups)))[1]
    groups = [(w, math.ceil(math.ldexp(v, shift)) or 1, g, k) for w, v, g, k in groups]
    return groups, math.ldexp(1, -shift)


# Group


def _group(pairs: Iterable[tuple[float, float]]) -> _Indices:
    """The indices of each distinct pair. No other step looks at every item."""
    indices: _Indices = defaultdict(list)
    # An empty deque runs the appends without a loop in Python.
    deque(map(list.append, map(indices.__getitem__, pairs), itertools.count()), 0)
    return indices


def _by_density(items: list[_Item]) -> list[_Item]:
    # Unequal ratios differ by at least 1 / max_weight**2, so this key is exact.
    shift = 2 * max(map(_weight_of, items), default=0).bit_length()
    return sorted(items, key=lambda item: (item[1] << shift) // item[0], reverse=True)


def _tiers(groups: list[_Item], capacity: int) -> list[list[_Item]]:
    """Cut wherever the least gain above the cut outweighs everything below it.

    FLOP counts share a large divisor and the other ops are priced at 1, so the
    two kinds can be solved in turn instead of multiplying each other's states.
    """
    groups = sorted(groups, key=_value_of, reverse=True)
    below = sum(value * count for _, value, _, count in groups)
    tiers: list[list[_Item]] = []
    start = unit = step = above = 0
    for end, (weight, value, _, count) in enumerate(groups, 1):
        unit, step = math.gcd(unit, weight), math.gcd(step, value)
        above += value * count
        below -= value * count
        # _solve_tiers multiplies values by the capacity; they should still fit.
        if step > below > 0 and above // step * (capacity // unit) < 2**_TENSOR_BITS:
            tiers.append(groups[start:end])
            start, unit, step, above = end, 0, 0, 0
        elif step == 1:
            break
    return [*tiers, groups[start:]]


def _bundle(groups: list[_Item]) -> list[_Item]:
    """Replace each group of k items by log k bundles that add up to any count."""
    bundles: list[_Item] = []
    for weight, value, group, count in groups:
        sizes = [1 << bit for bit in range(count.bit_length() - 1)]
        bisect.insort(sizes, count - sum(sizes))
        bundles += [(weight * k, value * k, group, 1) for k in reversed(sizes)]
    return bundles


# Reduce


def _greedy(items: list[_Item], capacity: int) -> list[_Item]:
    chosen: list[_Item] = []
    for weight, value, group, count in items:
        if weight <= capacity:
            count = count if weight * count <= capacity else capacity // weight
            capacity -= weight * count
            chosen.append((weight * count, value * count, group, 1))
    return chosen


def _relax(items: list[_Item], capacity: int) -> tuple[int, int, int]:
    """Return the break item (the first that does not fit), room and value up to it."""
    total = 0
    for position, (weight, value, _, count) in enumerate(items):
        if weight * count > capacity:
            return position, capacity, total
        capacity -= weight * count
        total += value * count
    return len(items), capacity, total


def _reduce(problem: _Problem) -> tuple[list[_Item], _Problem, int] | None:
    """Settle the items on which all choices worth the target agree.

    Returns those that are saved, the problem that remains and an upper bound on
    that problem, or None if the target is out of reach. Going against the linear
    relaxation on an item lowers its bound by at least the item's reduced cost
    (Dembo and Hammer), and totals are multiples of the items' common divisors.
    """
    items, capacity, target = problem
    fixed: list[_Item] = []
    while True:
        items = [
            item if item[0] * item[3] <= capacity else (*item[:3], capacity // item[0])
            for item in items
            if item[0] <= capacity
        ]
        capacity -= capacity % _weight_unit(items)
        position, room, total = _relax(items, capacity)
        if position == len(items):
            fixed += _greedy(items, capacity)
            return (fixed, _Problem([], 0, 0), 0) if total >= target else None
        step = math.gcd(*map(_value_of, items))
        target += -target % step
        break_weight, break_value, _, _ = items[position]
        slack = (total - target) * break_weight + room * break_value
        if slack < 0:
            return None
        free: list[_Item] = []
        for item in items:
            weight, value, group, count = item
            gain = value * break_weight - weight * break_value
            if -slack <= gain * count <= slack:
                free.append(item)
                continue
            if undecided := slack // abs(gain):
                free.append((weight, value, group, undecided))
            if gain > 0:
                count -= undecided
                fixed.append((weight * count, value * count, group, 1))
                capacity, target = capacity - weight * count, target - value * count
        if free == items:
            bound = total + room * break_value // break_weight
            return fixed, _Problem(items, capacity, target), bound - bound % step
        items = free


# The sliding window


def _sweep_dense(items: list[_Item], problem: _Problem, unit: int) -> torch.Tensor:
    """One DP row, updated in place for each of ``items``.

    Cell c is the best value within c units of weight. Cells so low that the rest
    of ``problem`` could not fill the capacity from them are left out of date.
    """
    cells = problem.capacity // unit + 1
    dtype = torch.int32 if _total_value(problem.items) < 2**31 else torch.int64
    row = torch.zeros(cells, dtype=dtype, device="cpu")
    low = (problem.capacity - _total_weight(problem.items)) // unit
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


def _sweep_list(row: _Row, item: _Item, bit: int, capacity: int) -> _Row:
    """The next row, as the states at which it rises: at most 2**n, whatever W is."""
    weight, value, room = item[0], item[1], capacity - item[0]
    moved = [(w + weight, v - value, bits | bit) for w, v, bits in row if w <= room]
    rises, least = row[:1], 0
    for state in sorted(row + moved):
        if state[1] < least:
            rises.append(state)
            least = state[1]
    return rises


def _solve_bits(items: list[_Item], capacity: int) -> list[_Item]:
    """Solve a subset sum, whose rows are small enough to keep: a bit for each fill."""
    items, unit = sorted(items), _weight_unit(items)
    rows, window = [1], (2 << capacity // unit) - 1
    for item in items:
        rows.append(rows[-1] | (rows[-1] << item[0] // unit) & window)
    chosen: list[_Item] = []
    fill = rows.pop().bit_length() - 1
    for item, row in zip(reversed(items), reversed(rows)):
        if not row >> fill & 1:
            chosen.append(item)
            fill -= item[0] // unit
    return chosen


# The Hirschberg split


@_disable_current_modes()
def _split_dense(problem: _Problem) -> list[_Problem]:
    items, unit = sorted(problem.items), _weight_unit(problem.items)
    light, heavy = items[: len(items) // 2], items[len(items) // 2 :]
    heavy_row = _sweep_dense(heavy, problem, unit).flip(0)
    row = _sweep_dense(light, problem, unit).add_(heavy_row)
    cell = int(row.argmax())
    value, heavy_value = int(row[cell]), int(heavy_row[cell])
    return [
        _Problem(_by_density(light), cell * unit, value - heavy_value),
        _Problem(_by_density(heavy), problem.capacity - cell * unit, heavy_value),
    ]


def _best_pair(rows: list[_Row], capacity: int) -> _Row:
    """One state from each of two rows, worth the most of all pairs that fit."""
    left, right = rows
    best, partner, least = left[:1] + right[:1], len(right) - 1, 0
    for state in left:
        while state[0] + right[partner][0] > capacity:
            partner -= 1
        if state[1] + right[partner][1] < least:
            best, least = [state, right[partner]], state[1] + right[partner][1]
    return best


def _split_list(problem: _Problem, work: _Work) -> list[_Problem]:
    items, capacity, _ = problem
    halves = [items[::2], items[1::2]]
    # While a state's choice fits one word, keeping it spares the recursion.
    remember = len(halves[0]) <= 64
    # A state takes the memory of 32 cells. Only work_limit=None lifts the cap.
    max_states = _MAX_ROW_CELLS // 32 if work.limit < math.inf else math.inf
    rows: list[_Row] = [[(0, 0, 0)], [(0, 0, 0)]]
    for side, half in enumerate(halves):
        for position, item in enumerate(half):
            work.spent += 2 * len(rows[side]) * _WORK_PER_STATE
            if work.spent > work.limit or len(rows[side]) > max_states:
                raise _OutOfWork
            rows[side] = _sweep_list(rows[side], item, remember << position, capacity)
    parts: list[_Problem] = []
    for half, (weight, value, bits) in zip(halves, _best_pair(rows, capacity)):
        needed = [x for i, x in enumerate(half) if bits >> i & 1 or not remember]
        parts.append(_Problem(needed, weight, -value))
    return parts


def _is_subset_sum(items: list[_Item]) -> bool:
    return items[0][1] * items[-1][0] == items[-1][1] * items[0][0]


def _fits_tensors(items: list[_Item]) -> bool:
    return not max(_total_weight(items), _total_value(items)) >> _TENSOR_BITS


def _cheapest_row(problem: _Problem) -> tuple[int, str]:
    """The most work that solving ``problem`` takes, and on which kind of row."""
    items, count = problem.items, len(problem.items)
    cells = problem.capacity // _weight_unit(items) + 1
    states = min(2 * count * cells, (2 << count // 2) + (2 << (count + 1) // 2))
    prices = [(states * _WORK_PER_STATE, "list")]
    if _is_subset_sum(items) and count * cells <= _MAX_ROW_CELLS:
        prices.append((count * (cells // 8 + _WORK_PER_STATE), "bits"))
    elif cells <= _MAX_ROW_CELLS and _fits_tensors(items):
        prices.append((count * (cells // 2 + 2 * _WORK_PER_TENSOR_SWEEP), "dense"))
    return min(prices)


def _split(problem: _Problem, work: _Work) -> list[_Problem]:
    price, row = _cheapest_row(problem)
    # Dominance can keep a list far below its price, so it is always worth a try.
    if row == "list" or price > work.left:
        return _split_list(problem, work)
    if row == "bits":
        work.spent += price
        return [problem._replace(items=_solve_bits(problem.items, problem.capacity))]
    # The halves pay the rest.
    work.spent += price // 2
    return _split_dense(problem)


def _hirschberg(
    parts: list[_Problem], split: Callable[[_Problem], list[_Problem]]
) -> list[_Item]:
    """Split ``parts`` until _reduce settles each, and return all that they save.

    A split knows what each half is worth, and that target makes the bounds tight.
    """
    chosen: list[_Item] = []
    while parts:
        part = parts.pop()
        if _total_weight(part.items) <= part.capacity:
            chosen += part.items
        elif (reduced := _reduce(part)) is None:
            raise AssertionError("a half cannot reach the value of its own state")
        else:
            chosen += reduced[0]
            parts += split(reduced[1]) if reduced[1].items else []
    return chosen


# The solver


def _search(problem: _Problem, bound: int, work: _Work) -> tuple[list[_Item], int]:
    """Return a choice that fits, and ``bound`` or a lower one that is proved."""
    # Past a quarter of a millisecond, methods that shorten the rows pay their way.
    if _cheapest_row(problem)[0] > min(250_000, work.left):
        from torch._functorch._activation_checkpointing import knapsack_search

        # pyrefly: ignore[bad-argument-type]
        return knapsack_search.search(problem, bound, work)
    try:
        chosen = _hirschberg(_split(problem, work), lambda part: _split(part, work))
    except _OutOfWork:
        return [], bound
    return chosen, _total_value(chosen)


def _solve(groups: list[_Item], capacity: int, work: _Work) -> tuple[list[_Item], int]:
    """Return the best choice that ``work`` pays for, and the value it may miss."""
    groups = _by_density(groups)
    greedy = _greedy(groups, capacity)
    reduced = _reduce(_Problem(groups, capacity, _total_value(greedy) + 1))
    if reduced is None:
        return greedy, 0
    fixed, (groups, capacity, target), bound = reduced
    if not groups:
        return fixed, 0
    found, bound = _search(_Problem(_bundle(groups), capacity, target), bound, work)
    if bound < target:
        return greedy, 0
    best = max(greedy, fixed + found, key=_total_value)
    return best, _total_value(fixed) + bound - _total_value(best)


def _solve_tiers(
    groups: list[_Item], capacity: int, work: _Work
) -> tuple[list[tuple[int, int]], int]:
    """Return a choice as (group, weight) pairs, and the value that it may miss."""
    saved: list[tuple[int, int]] = []
    gap = 0
    all_fit = _relax(groups, capacity)[0] == len(groups)
    tiers = [groups] if all_fit else _tiers(groups, capacity)
    for position, tier in enumerate(tiers, 1):
        fitting, room, _ = _relax(tier, capacity)
        if fitting == len(tier):
            saved += [(g, w * k) for w, _, g, k in tier]
            capacity = room
            continue
        unit, step = _weight_unit(tier), math.gcd(*map(_value_of, tier))
        cells = capacity // unit
        # Before the last tier, equal values are ranked by the room that they leave.
        scale, toll = (cells + 1, 1) if position < len(tiers) else (1, 0)
        if toll or unit > 1 or step > 1:
            tier = [
                (w // unit, v // step * scale - w // unit * toll, g, k)
                for w, v, g, k in tier
                if w <= capacity
            ]
        chosen, missing = _solve(tier, cells, work)
        saved += [(g, w * unit) for w, _, g, _ in chosen]
        capacity -= _total_weight(chosen) * unit
        if missing and not gap:
            # Another choice here could leave room for all of the later tiers.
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
    budget = _read_number(max_memory, "max_memory")
    if work_limit is not None and not work_limit >= 0:
        raise ValueError(f"work_limit must be non-negative, but got {work_limit}")
    identical = _group(zip(memory, runtime))
    if not identical:
        return KnapsackSolution(0.0, [], 0.0, True)
    members = list(identical.values())
    (*weights, capacity), values = _quantize(identical, budget)
    items = list(zip(weights, values, itertools.count(), map(len, members)))
    groups = [item for item in items if 0 < item[0] <= capacity and item[1] > 0]
    groups, worth = _quantize_values(groups, len(memory))
    work = _Work(math.inf if work_limit is None else work_limit)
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
