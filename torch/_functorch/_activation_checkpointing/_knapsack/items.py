"""A knapsack problem in integers, and the steps that shrink it before any DP."""

import bisect
import itertools
import math
import operator
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple


# A unit of work is about a nanosecond of one core.
WORK_PER_STATE = 400
WORK_PER_TENSOR_SWEEP = 15_000

MAX_ROW_CELLS = 1 << 25
TENSOR_BITS = 62

# (weight, value, group, count): `count` identical items, each of that weight and
# value. A NamedTuple would take longer to build than most items take to settle.
Item = tuple[int, int, int, int]
weight_of = operator.itemgetter(0)
value_of = operator.itemgetter(1)
_Indices = dict[tuple[float, float], list[int]]


class Problem(NamedTuple):
    """Choose the best of ``items`` within ``capacity``, if it is worth ``target``.

    Items run by falling value per weight. The sweeps and splits take them with
    counts of 1 and as reduce_problem leaves them: each fits, but not all together.
    """

    items: list[Item]
    capacity: int
    target: int


@dataclass
class Work:
    limit: float
    spent: float = 0

    @property
    def left(self) -> float:
        return self.limit - self.spent


class OutOfWork(Exception):
    pass


# Totals are taken of choices and of bundles, in which every count is 1.
def total_weight(items: Iterable[Item]) -> int:
    return sum(map(weight_of, items))


def total_value(items: Iterable[Item]) -> int:
    return sum(map(value_of, items))


def weight_unit(items: Iterable[Item]) -> int:
    return math.gcd(*map(weight_of, items)) or 1


def is_subset_sum(items: list[Item]) -> bool:
    return items[0][1] * items[-1][0] == items[-1][1] * items[0][0]


def fits_tensors(items: list[Item]) -> bool:
    return not max(total_weight(items), total_value(items)) >> TENSOR_BITS


# Quantize


def read_number(number: float, name: str, signed: bool = False) -> float:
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


def quantize(identical: _Indices, budget: float) -> tuple[list[int], Sequence[float]]:
    """Return the weights followed by the capacity, as integers, and the values."""
    weights, values = zip(*identical)
    if set(map(type, weights + values)) != {int} or min(weights) < 0:
        rows = [(*pair, indices[0]) for pair, indices in identical.items()]
        weights = [read_number(w, f"memory[{i}]") for w, _, i in rows]
        values = [read_number(v, f"runtime[{i}]", signed=True) for _, v, i in rows]
    sizes: list[Any] = [*weights, budget]
    if float in map(type, sizes):
        # A large float's binary error reaches the 12th place; its repr has none.
        sizes = [round((w if w < 1000 else Fraction(repr(w))) * 10**12) for w in sizes]
    return sizes, values


def quantize_values(groups: list[Any], count: int) -> tuple[list[Item], float]:
    """Return ``groups`` with integers for their positive values, and the worth of 1.

    Fractions get as many bits as a sum of ``count`` of them leaves in an int64.
    They are rounded up, so that no item becomes worthless and bounds stay valid.
    """
    if float not in map(type, map(value_of, groups)):
        return groups, 1
    if sum(map(weight_of, groups)) < 2**48:
        rates = [value / weight for weight, value, _, _ in groups]
        if min(rates) > max(rates) * (1 - 2**-50):
            # Ranking equal fills by their rounding errors would defeat every bound.
            return [(w, w, g, k) for w, _, g, k in groups], max(rates)
    shift = TENSOR_BITS - count.bit_length()
    shift -= math.frexp(max(map(value_of, groups)))[1]
    groups = [(w, math.ceil(math.ldexp(v, shift)) or 1, g, k) for w, v, g, k in groups]
    return groups, math.ldexp(1, -shift)


# Group


def group_identical(pairs: Iterable[tuple[float, float]]) -> _Indices:
    """The indices of each distinct pair. No other step looks at every item."""
    indices: _Indices = defaultdict(list)
    # An empty deque runs the appends without a loop in Python.
    deque(map(list.append, map(indices.__getitem__, pairs), itertools.count()), 0)
    return indices


def by_density(items: list[Item]) -> list[Item]:
    # Unequal ratios differ by at least 1 / max_weight**2, so this key is exact.
    shift = 2 * max(map(weight_of, items), default=0).bit_length()
    return sorted(items, key=lambda item: (item[1] << shift) // item[0], reverse=True)


def cut_into_tiers(groups: list[Item], capacity: int) -> list[list[Item]]:
    """Cut wherever the least gain above the cut outweighs everything below it.

    FLOP counts share a large divisor and the other ops are valued at 1, so the
    two kinds can be solved in turn instead of multiplying each other's states.
    """
    groups = sorted(groups, key=value_of, reverse=True)
    below = sum(value * count for _, value, _, count in groups)
    tiers: list[list[Item]] = []
    start = unit = step = above = 0
    for end, (weight, value, _, count) in enumerate(groups, 1):
        unit, step = math.gcd(unit, weight), math.gcd(step, value)
        above += value * count
        below -= value * count
        # _solve_tiers multiplies values by the capacity; they should still fit.
        if step > below > 0 and above // step * (capacity // unit) < 2**TENSOR_BITS:
            tiers.append(groups[start:end])
            start, unit, step, above = end, 0, 0, 0
        elif step == 1:
            break
    return [*tiers, groups[start:]]


def bundle(groups: list[Item]) -> list[Item]:
    """Replace each group of k items by log k bundles that add up to any count."""
    bundles: list[Item] = []
    for weight, value, group, count in groups:
        sizes = [1 << bit for bit in range(count.bit_length() - 1)]
        bisect.insort(sizes, count - sum(sizes))
        bundles += [(weight * k, value * k, group, 1) for k in reversed(sizes)]
    return bundles


# Reduce


def fill_greedily(items: list[Item], capacity: int) -> list[Item]:
    chosen: list[Item] = []
    for weight, value, group, count in items:
        if weight <= capacity:
            count = count if weight * count <= capacity else capacity // weight
            capacity -= weight * count
            chosen.append((weight * count, value * count, group, 1))
    return chosen


def relax(items: list[Item], capacity: int) -> tuple[int, int, int]:
    """Return the break item (the first that does not fit), capacity left and value up to it."""
    total = 0
    for position, (weight, value, _, count) in enumerate(items):
        if weight * count > capacity:
            return position, capacity, total
        capacity -= weight * count
        total += value * count
    return len(items), capacity, total


def reduce_problem(problem: Problem) -> tuple[list[Item], Problem, int] | None:
    """Settle the items on which all choices worth the target agree.

    Returns those that are saved, the problem that remains and an upper bound on
    that problem, or None if the target is out of reach. Going against the linear
    relaxation on an item lowers its bound by at least the item's reduced cost
    (Dembo and Hammer), and totals are multiples of the items' common divisors.
    """
    items, capacity, target = problem
    fixed: list[Item] = []
    while True:
        items = [
            item if item[0] * item[3] <= capacity else (*item[:3], capacity // item[0])
            for item in items
            if item[0] <= capacity
        ]
        capacity -= capacity % weight_unit(items)
        position, remaining, total = relax(items, capacity)
        if position == len(items):
            fixed += fill_greedily(items, capacity)
            return (fixed, Problem([], 0, 0), 0) if total >= target else None
        step = math.gcd(*map(value_of, items))
        target += -target % step
        break_weight, break_value, _, _ = items[position]
        slack = (total - target) * break_weight + remaining * break_value
        if slack < 0:
            return None
        free: list[Item] = []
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
            bound = total + remaining * break_value // break_weight
            return fixed, Problem(items, capacity, target), bound - bound % step
        items = free
