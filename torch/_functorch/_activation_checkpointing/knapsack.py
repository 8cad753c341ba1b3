import bisect
import logging
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes


log = logging.getLogger(__name__)

# A unit of work is about a nanosecond of one core. These prices choose between
# methods and enforce work_limit, so that no clock can influence the answer.
_LIST_STATE_WORK = 400
_SPARSE_STATE_WORK = 80
_SPARSE_ROW_WORK = 200_000
_DENSE_ROW_WORK = 15_000
_BOUND_ITEM_WORK = 20_000
_CELLS_PER_WORK = 2
_BITS_PER_WORK = 8
DEFAULT_WORK_LIMIT = 15 * 10**9

# These sizes are constants, which keeps memory independent of n * W.
_MAX_CORE_STATES = 1 << 12
_MAX_TABLE_CELLS = 1 << 21
_DENSE_BLOCK_CELLS = 1 << 17
_MAX_LATTICE_CELLS = 1 << 17
_MAX_LATTICE_WORK = 10**7
_MAX_ODD_GROUPS = 10
_FIRST_WIDTH = 1 << 10
_FIRST_SAMPLE = 24
_MAX_SAMPLE = 42
# Only work_limit=None lets a row outgrow these.
_MAX_WIDTH = 1 << 22
_MAX_DENSE_CELLS = 1 << 25

_WEIGHT_SCALE = 10**12
_TENSOR_BITS = 62

# (weight, value, group, count): the totals of `count` identical items that are
# saved or recomputed together. Before _bundle it describes a whole group, by the
# weight and value of one member. A NamedTuple would take longer to build than
# most items take to settle.
_Item = tuple[int, int, int, int]
_weight_of = operator.itemgetter(0)
_value_of = operator.itemgetter(1)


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

    Items run by falling value per weight. The sweeps and splits take a problem as
    _reduce leaves it: each item fits, but not all of them together.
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


def _total_weight(items: Iterable[_Item]) -> int:
    return sum(map(_weight_of, items))


def _total_value(items: Iterable[_Item]) -> int:
    return sum(map(_value_of, items))


def _read_number(number: float) -> float:
    """Return any real scalar as an int if it is whole, else as a float."""
    if not isinstance(number, float):
        try:
            return operator.index(number)
        except TypeError:
            pass
    number = float(number)
    return int(number) if number.is_integer() else number


def _read_numbers(
    numbers: Sequence[float], where: Callable[[int], str], *, signed: bool = False
) -> list[float]:
    """Validate ``numbers``. ``where`` names the argument at a position."""
    if set(map(type, numbers)) == {int} and min(numbers) >= 0:
        return list(numbers)
    numbers = list(map(_read_number, numbers))
    for position, number in enumerate(numbers):
        if not (-math.inf < number < math.inf and (signed or number >= 0)):
            rule = "finite" if signed else "finite and non-negative"
            raise ValueError(f"{where(position)} must be {rule}, but got {number}")
    return numbers


def _quantize_weights(weights: list[float]) -> list[int]:
    """Leave whole weights as they are, or else read all to 12 decimal places."""
    if float not in map(type, weights):
        return list(map(int, weights))
    # A large float's binary error reaches the 12th place; its repr has none.
    return [
        round((weight if weight < 1000 else Fraction(repr(weight))) * _WEIGHT_SCALE)
        for weight in weights
    ]


def _quantize_values(
    values: list[float], weights: list[int], count: int
) -> tuple[list[int], float]:
    """Return integers to stand for positive ``values``, and the worth of 1.

    Fractions get as many bits as a sum of ``count`` of them leaves in an int64.
    They are rounded up, so that no item becomes worthless and bounds stay valid.
    """
    if float not in map(type, values):
        return list(map(int, values)), 1
    if sum(weights) < 2**48:
        rates = list(map(operator.truediv, values, weights))
        if min(rates) > max(rates) * (1 - 2**-50):
            # Ranking equal fills by their rounding errors would defeat every bound.
            return weights, max(rates)
    shift = _TENSOR_BITS - count.bit_length() - math.frexp(max(values))[1]
    gains = [math.ceil(math.ldexp(value, shift)) or 1 for value in values]
    return gains, math.ldexp(1, -shift)


def _by_density(items: list[_Item]) -> list[_Item]:
    # Unequal ratios differ by at least 1 / max_weight**2, so this key is exact.
    shift = 2 * max(map(_weight_of, items), default=0).bit_length()
    return sorted(items, key=lambda item: (item[1] << shift) // item[0], reverse=True)


def _bundle(groups: list[_Item], capacity: int) -> list[_Item]:
    """Replace each run of k identical items by log k that add up to any count."""
    items: list[_Item] = []
    for group in _by_density(groups):
        weight, value, index, count = group
        if count == 1:
            items.append(group)
        elif count := min(count, capacity // weight):
            sizes = [1 << bit for bit in range(count.bit_length() - 1)]
            # Largest first, so that a greedy pass takes as many as fit.
            bisect.insort(sizes, count - sum(sizes))
            items += [(weight * k, value * k, index, k) for k in reversed(sizes)]
    return items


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
        # _solve_tier multiplies values by the capacity; they should still fit.
        if step > below > 0 and above // step * (capacity // unit) < 2**_TENSOR_BITS:
            tiers.append(groups[start:end])
            start, unit, step, above = end, 0, 0, 0
        elif step == 1:
            break
    return [*tiers, groups[start:]]


def _greedy(items: list[_Item], capacity: int) -> list[_Item]:
    chosen = []
    for item in items:
        if item[0] <= capacity:
            capacity -= item[0]
            chosen.append(item)
    return chosen


def _relax(items: list[_Item], capacity: int) -> tuple[int, int, int]:
    """Return the break item (the first that does not fit), room and value up to it."""
    total = 0
    for position, item in enumerate(items):
        if item[0] > capacity:
            return position, capacity, total
        capacity -= item[0]
        total += item[1]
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
        items = [item for item in items if item[0] <= capacity]
        capacity -= capacity % (math.gcd(*map(_weight_of, items)) or 1)
        position, room, total = _relax(items, capacity)
        if position == len(items):
            rest = _Problem([], 0, target - total)
            return (fixed + items, rest, 0) if total >= target else None
        step = math.gcd(*map(_value_of, items))
        target += -target % step
        weight, value, _, _ = items[position]
        gap = (total - target) * weight + room * value
        if gap < 0:
            return None
        free = []
        for item in items:
            gain = item[1] * weight - item[0] * value
            if gain > gap:
                fixed.append(item)
                capacity -= item[0]
                target -= item[1]
            elif gain >= -gap:
                free.append(item)
        if len(free) == len(items):
            bound = total + room * value // weight
            return fixed, _Problem(items, capacity, target), bound - bound % step
        items = free


def _drop_dominated(problem: _Problem) -> _Problem:
    """Drop each item that does not fit beside all lighter ones worth as much.

    Trading an item for such a one never hurts, so some optimal choice holds an
    item only together with all of them.
    """
    items = problem.items
    values = sorted(-item[1] for item in items)
    # A Fenwick tree of the weight seen so far, by falling value.
    tree = [0] * (len(items) + 1)
    dropped = set()
    for index in sorted(range(len(items)), key=lambda i: items[i][0]):
        weight, value, _, _ = items[index]
        node = rank = bisect.bisect_right(values, -value)
        needed = weight
        while node:
            needed += tree[node]
            node &= node - 1
        if needed > problem.capacity:
            dropped.add(index)
        while rank < len(tree):
            tree[rank] += weight
            rank += rank & -rank
    return problem._replace(items=[x for i, x in enumerate(items) if i not in dropped])


def _cardinality_bound(problem: _Problem) -> int:
    """Bound the choices worth the target by how many items they can hold.

    When value is weight plus a constant, the plain relaxation is loose by its
    fraction of an item. Any price per item gives a Lagrangian bound without that
    fraction (Martello and Toth); the bound is convex, so bisect for the best.
    """
    items, capacity, target = problem
    count = _relax(items, capacity)[0]
    values = sorted(map(_value_of, items), reverse=True)
    if sum(sorted(map(_weight_of, items))[: count + 1]) > capacity:
        low, high = 0, values[0]
    elif sum(values[:count]) < target:
        low, high, count = -values[0], 0, count + 1
    else:
        return sum(values)
    best = sum(values)
    while low <= high:
        price = (low + high) // 2
        net = _by_density([(w, v - price, g, k) for w, v, g, k in items if v > price])
        position, room, total = _relax(net, capacity)
        if position < len(net):
            total += room * net[position][1] // net[position][0]
        best = min(best, total + price * count)
        low, high = (low, price - 1) if position < count else (price + 1, high)
    return best


def _search_core(
    problem: _Problem, bound: int, allowance: float, work: _Work
) -> tuple[list[_Item] | None, bool]:
    """Sweep outwards from the break item while the row is short (Pisinger's core).

    Returns the best choice seen that is worth the target, and whether the search
    finished. Short rows are faster as lists than as tensors, and can afford to
    remember their choices, as a bit for each item that they flipped.
    """
    items, capacity, target = problem
    position, room, total = _relax(items, capacity)
    break_weight, break_value, _, _ = items[position]
    # A state is (weight over capacity, value short of `total`, flips), so that
    # sorting puts each state after all that dominate it.
    row = [(-room, 0, 0)]
    wanted = total - target
    best = None
    if wanted >= 0:
        best, wanted = 0, -1
    flipped: list[int] = []
    low, high, spent = position - 1, position, 0
    while row and total - wanted <= bound and (low >= 0 or high < len(items)):
        if spent >= allowance or len(row) > _MAX_CORE_STATES:
            break
        if high < len(items) and (low < 0 or high - position < position - low):
            index, sign, high = high, 1, high + 1
        else:
            index, sign, low = low, -1, low - 1
        weight, value = sign * items[index][0], sign * items[index][1]
        if (value + wanted) * break_weight < (weight - room) * break_value:
            continue
        bit = 1 << len(flipped)
        flipped.append(index)
        merged = row + [(w + weight, v - value, bits | bit) for w, v, bits in row]
        merged.sort()
        spent += len(merged) * _LIST_STATE_WORK
        # The next items outwards are the best rates for adding and for shedding.
        add_weight, add_value = items[high][:2] if high < len(items) else (1, 0)
        shed_weight, shed_value = items[low][:2] if low >= 0 else (0, 1)
        row.clear()
        least = total + 1
        for state in merged:
            over, short, _ = state
            if short >= least:
                continue
            least = short
            if over > 0:
                if (wanted - short) * shed_weight >= over * shed_value:
                    row.append(state)
                continue
            if short <= wanted:
                best, wanted = state[2], short - 1
            if (wanted - short) * add_weight >= over * add_value:
                row.append(state)
    else:
        row.clear()
    work.spent += spent
    if best is None:
        return None, not row
    taken = set(range(position))
    taken ^= {index for bit, index in enumerate(flipped) if best >> bit & 1}
    return [items[index] for index in sorted(taken)], not row


def _sweep_bits(items: list[_Item], row: int, capacity: int, unit: int) -> int:
    """The sliding window for one value per weight: a bit for each reachable fill."""
    window = (2 << capacity // unit) - 1
    for item in items:
        row |= (row << item[0] // unit) & window
    return row


def _solve_bits(problem: _Problem, unit: int) -> list[_Item]:
    """Keep every row of a small problem: that is cheaper than splitting it."""
    items = sorted(problem.items)
    rows = [1]
    for item in items:
        rows.append(_sweep_bits([item], rows[-1], problem.capacity, unit))
    chosen: list[_Item] = []
    fill = rows.pop().bit_length() - 1
    for item, row in zip(reversed(items), reversed(rows)):
        if not row >> fill & 1:
            chosen.append(item)
            fill -= item[0] // unit
    return chosen


def _split_bits(problem: _Problem, unit: int) -> list[_Problem]:
    items = sorted(problem.items)
    light, heavy = items[: len(items) // 2], items[len(items) // 2 :]
    light_row = _sweep_bits(light, 1, problem.capacity, unit)
    row = _sweep_bits(heavy, light_row, problem.capacity, unit)
    fill = row.bit_length() - 1
    # The fills of the light half that the heavy half can complete.
    needed = 1 << fill
    for item in heavy:
        needed |= needed >> item[0] // unit
    share = (light_row & needed).bit_length() - 1
    weight, value, _, _ = items[0]
    return [
        _Problem(half, cells * unit, cells * unit * value // weight)
        for half, cells in ((light, share), (heavy, fill - share))
    ]


def _solve_lattice(
    problem: _Problem, allowance: float, work: _Work
) -> list[_Item] | None:
    """Solve a subset sum in which a few items spoil the common divisor, or give up.

    The matmuls of a transformer share one value per byte, and their sizes a large
    divisor, but for an odd vocabulary or a second sequence length. The sums of
    those odd items are listed, and each is completed from a short row of bits.
    """
    items, capacity, _ = problem
    regular: list[_Item] = []
    odd: list[_Item] = []
    unit = 0
    for item in sorted(items):
        if capacity // math.gcd(unit, item[0]) <= _MAX_LATTICE_CELLS:
            regular.append(item)
            unit = math.gcd(unit, item[0])
        else:
            odd.append(item)
    if not regular or len({item[2] for item in odd}) > _MAX_ODD_GROUPS:
        return None
    spent = len(regular) * (capacity // unit // _BITS_PER_WORK + _LIST_STATE_WORK)
    last_item = {0: items[0]}
    while odd and spent <= allowance:
        item = odd.pop(0)
        weight, room = item[0], capacity - item[0]
        last_item = {w + weight: item for w in last_item if w <= room} | last_item
        spent += len(last_item) * _LIST_STATE_WORK // 8
    work.spent += min(spent, allowance)
    if spent > allowance:
        return None
    row = _sweep_bits(regular, 1, capacity, unit)
    rfind = f"{row:b}"[::-1].rfind
    fill = max(
        last_item, key=lambda w: w + unit * rfind("1", 0, (capacity - w) // unit + 1)
    )
    chosen = _solve_bits(_Problem(regular, capacity - fill, 0), unit)
    while fill:
        chosen.append(last_item[fill])
        fill -= chosen[-1][0]
    return chosen


def _sweep_dense(
    items: list[_Item],
    problem: _Problem,
    unit: int,
    history: list[torch.Tensor] | None = None,
) -> torch.Tensor:
    """The sliding window: one DP row, updated in place for each of ``items``.

    Cell c is the best value within c units of weight. Cells so low that the rest
    of ``problem`` could not fill the capacity from them are left out of date.
    """
    size = problem.capacity // unit + 1
    dtype = torch.int32 if _total_value(problem.items) < 2**31 else torch.int64
    row = torch.zeros(size, dtype=dtype, device="cpu")
    low = (problem.capacity - _total_weight(problem.items)) // unit
    swept, top = 0, min(size, _DENSE_BLOCK_CELLS)
    for weight, value, _, _ in items:
        weight //= unit
        low += weight
        swept += weight
        if top <= swept and top < size:
            # The row is flat beyond the weight swept so far.
            flat, top = top, min(size, swept + _DENSE_BLOCK_CELLS)
            row[flat:top] = int(row[flat - 1])
        if history is not None:
            history.append(row.clone())
        # Blocks stay in cache, and going down they read only the previous row.
        first = max(low, weight)
        for end in range(top, first, -_DENSE_BLOCK_CELLS):
            start = max(first, end - _DENSE_BLOCK_CELLS)
            cells = row[start:end]
            cells.clamp_min_(row[start - weight : end - weight].add(value))
    if top < size:
        row[top:] = int(row[top - 1])
    return row


def _solve_table(problem: _Problem, unit: int) -> list[_Item]:
    """_solve_bits for items of any value."""
    rows: list[torch.Tensor] = []
    last = _sweep_dense(problem.items, problem, unit, rows)
    cell = problem.capacity // unit
    chosen: list[_Item] = []
    value = last[cell].item()
    for item, row in zip(reversed(problem.items), reversed(rows)):
        if row[cell].item() != value:
            chosen.append(item)
            cell -= item[0] // unit
            value -= item[1]
    return chosen


def _split_dense(problem: _Problem, unit: int) -> list[_Problem]:
    items = sorted(problem.items)
    light, heavy = items[: len(items) // 2], items[len(items) // 2 :]
    heavy_row = _sweep_dense(heavy, problem, unit).flip(0)
    row = _sweep_dense(light, problem, unit).add_(heavy_row)
    cell = int(row.argmax())
    value, heavy_value = int(row[cell]), int(heavy_row[cell])
    return [
        _Problem(_by_density(light), cell * unit, value - heavy_value),
        _Problem(_by_density(heavy), problem.capacity - cell * unit, heavy_value),
    ]


class _SparseRow:
    """The sliding window, holding only the states at which the DP row rises.

    States that cannot reach the target are dropped. If more than ``width`` remain,
    neighbours give way to the most promising among them and ``exact`` turns false.
    """

    def __init__(self, problem: _Problem, width: int) -> None:
        self.problem, self.width = problem, width
        self.exact = True
        self.weights = torch.zeros(1, dtype=torch.int64, device="cpu")
        self.values = torch.zeros_like(self.weights)
        columns = [(0, 0), *(item[:2] for item in problem.items)]
        self.unswept = self.weights.new_tensor(columns).T.contiguous()
        # The margin exceeds float64's error, so a bound is never too low.
        rates = [v / w * (1 + 1e-12) for w, v, _, _ in problem.items]
        self.rates = torch.tensor([*rates, 0.0], dtype=torch.float64, device="cpu")
        self.prune_at = 0
        self.bucket_bits = 0

    def __len__(self) -> int:
        return self.weights.numel()

    def sweep(self, index: int) -> None:
        weight, value, _, _ = self.problem.items[index]
        self.unswept[:, index + 1] = 0
        weights, values = self.weights, self.values
        fit = torch.searchsorted(weights, self.problem.capacity - weight, right=True)
        new_weights, new_values = weights[:fit] + weight, values[:fit] + value
        rival = torch.searchsorted(weights, new_weights, right=True).sub_(1)
        better = (new_values > values.index_select(0, rival)).nonzero().view(-1)
        if not better.numel():
            return
        new_weights = new_weights.index_select(0, better)
        # Each new state goes before any old one of its weight, which it dominates.
        slots = rival.index_select(0, better)
        slots += weights.index_select(0, slots) < new_weights
        slots += torch.arange(len(slots), device="cpu")
        source = weights.new_ones(len(self) + len(slots)).index_fill_(0, slots, 0)
        source = source.cumsum_(0).sub_(1).clamp_min_(0)
        self.weights = weights.index_select(0, source).scatter_(0, slots, new_weights)
        self.values = values.index_select(0, source)
        self.values.scatter_(0, slots, new_values.index_select(0, better))
        self._keep(self._rises(self.values.cummax(0).values))
        if len(self) > self.prune_at:
            self._prune()

    @staticmethod
    def _rises(keys: torch.Tensor) -> torch.Tensor:
        rises = torch.ones_like(keys, dtype=torch.bool)
        torch.ne(keys[1:], keys[:-1], out=rises[1:])
        return rises

    def _keep(self, mask: torch.Tensor) -> torch.Tensor:
        kept = mask.nonzero().view(-1)
        self.weights = self.weights.index_select(0, kept)
        self.values = self.values.index_select(0, kept)
        return kept

    def _prune(self) -> None:
        weights, values = self.unswept.cumsum(1)
        room = self.problem.capacity - self.weights
        whole = torch.searchsorted(weights, room, right=True).sub_(1)
        room -= weights.index_select(0, whole)
        surplus = values.index_select(0, whole).add_(self.values)
        surplus = (
            self.rates.index_select(0, whole)
            .mul_(room)
            .add_(surplus.sub_(self.problem.target))
        )
        surplus = surplus.index_select(0, self._keep(surplus >= 0))
        if len(self) > self.width:
            self._thin(surplus)
        self.prune_at = min(self.width, len(self) * 5 // 4 + 32)

    def _thin(self, surplus: torch.Tensor) -> None:
        self.exact = False
        self.bucket_bits = max(0, self.bucket_bits - 1)
        while True:
            buckets = self._rises(self.weights >> self.bucket_bits).cumsum(0)
            if int(buckets[-1]) <= self.width:
                break
            self.bucket_bits += 1
        best = surplus.new_zeros(self.width + 1)
        best.scatter_reduce_(0, buckets, surplus, "amax")
        kept = self._keep(surplus == best.index_select(0, buckets))
        self._keep(self._rises(buckets.index_select(0, kept)))


def _split_sparse(
    problem: _Problem, width: int, work: _Work
) -> tuple[list[_Problem], bool]:
    """Return the halves of the best choice, if any, and whether no state was lost."""
    items = problem.items
    order = sorted(range(len(items)), key=items.__getitem__)
    light, heavy = _SparseRow(problem, width), _SparseRow(problem, width)
    low, high, most = 0, len(items), len(items) - (len(items) + 7) // 8
    while low < high and len(light) and len(heavy):
        # The shorter row moves, but each takes an eighth so that the halves shrink.
        if len(items) - high == most or (low < most and len(light) < len(heavy)):
            row, index, low = light, order[low], low + 1
        else:
            row, index, high = heavy, order[high - 1], high - 1
        work.spent += _SPARSE_ROW_WORK + len(row) * _SPARSE_STATE_WORK
        row.sweep(index)
    exact = light.exact and heavy.exact
    if not len(light) or not len(heavy):
        return [], exact
    room = problem.capacity - light.weights
    match = torch.searchsorted(heavy.weights, room, right=True) - 1
    totals = (light.values + heavy.values[match]).masked_fill_(match < 0, -1)
    best = int(totals.argmax())
    if int(totals[best]) < max(problem.target, 0):
        return [], exact
    halves = [
        _Problem(
            [items[index] for index in sorted(indices)],
            int(row.weights[state]),
            int(row.values[state]),
        )
        for indices, row, state in (
            (order[:low], light, best),
            (order[low:], heavy, int(match[best])),
        )
    ]
    return halves, exact


def _split_big(
    problem: _Problem, width: int, work: _Work
) -> tuple[list[_Problem], bool]:
    """_split_sparse on lists, for totals that do not fit in an int64."""
    items, capacity, target = problem
    halves, exact = (items[::2], items[1::2]), True
    # A state is (weight, -value), so that sorting puts it after its dominators.
    rows: list[list[tuple[int, int]]] = []
    for half in halves:
        row = [(0, 0)]
        for weight, value, _, _ in half:
            moved = [(w + weight, v - value) for w, v in row if w + weight <= capacity]
            merged, row = sorted(row + moved), [(0, 0)]
            work.spent += len(merged) * _LIST_STATE_WORK
            for state in merged:
                if state[1] < row[-1][1]:
                    row.append(state)
            if len(row) > width:
                row, exact = row[::2], False
        rows.append(row)
    pairs = (
        (state, rows[1][bisect.bisect(rows[1], (capacity - state[0], 1)) - 1])
        for state in rows[0]
    )
    best = min(pairs, key=lambda pair: pair[0][1] + pair[1][1])
    if -best[0][1] - best[1][1] < target:
        return [], exact
    return [_Problem(half, w, -v) for half, (w, v) in zip(halves, best)], exact


def _is_subset_sum(items: list[_Item]) -> bool:
    return items[0][1] * items[-1][0] == items[-1][1] * items[0][0]


def _fits_tensors(items: list[_Item]) -> bool:
    return not max(_total_weight(items), _total_value(items)) >> _TENSOR_BITS


def _dense_work(problem: _Problem, work: _Work) -> float:
    """The price of solving ``problem`` outright, with a cell for every weight."""
    items = problem.items
    cells = problem.capacity // math.gcd(*map(_weight_of, items))
    most = _MAX_DENSE_CELLS if work.limit < math.inf else 2**_TENSOR_BITS
    if _is_subset_sum(items) and cells // 64 <= most:
        return len(items) * (cells // _BITS_PER_WORK + _LIST_STATE_WORK)
    if _fits_tensors(items) and cells <= most:
        return len(items) * (cells // _CELLS_PER_WORK + _DENSE_ROW_WORK)
    return math.inf


def _sparse_work(count: int, width: int) -> int:
    states = min(width, 2 << count // 2)
    return count * (_SPARSE_ROW_WORK + states * _SPARSE_STATE_WORK)


@_disable_current_modes()
def _hirschberg(
    problem: _Problem, width: int | None, work: _Work
) -> tuple[list[_Item], int | None]:
    """Hirschberg's split: recover a choice from rows that keep no history.

    The last rows of two halves of the items show how the best choice divides the
    capacity, and what each half is worth. That leaves two smaller problems with
    known answers. Rows are dense if ``width`` is None or wherever that is cheaper.

    Returns a feasible choice and, if the first rows lost no state, a bound: the
    optimum, or anything below the target if that is out of reach.
    """
    chosen: list[_Item] = []
    bound = None
    stack = [problem]
    while stack:
        part = stack.pop()
        is_root = part is problem
        if not is_root:
            reduced = _reduce(part)
            if reduced is None:
                raise AssertionError("a half cannot reach the value of its own state")
            fixed, part, _ = reduced
            chosen += fixed
            if not part.items:
                continue
        price = _dense_work(part, work)
        sparse_price = _sparse_work(len(part.items), width) if width else math.inf
        if not is_root:
            allowance = min(price, sparse_price) / 8
            found, _ = _search_core(part, part.target, allowance, work)
            if found is not None:
                chosen += found
                continue
        halves: list[_Problem] = []
        exact = True
        if width is None or price <= sparse_price:
            unit = math.gcd(*map(_weight_of, part.items))
            work.spent += price
            bits = _is_subset_sum(part.items)
            cells = len(part.items) * (part.capacity // unit) // (64 if bits else 1)
            if cells <= _MAX_TABLE_CELLS:
                chosen += (_solve_bits if bits else _solve_table)(part, unit)
            else:
                halves = (_split_bits if bits else _split_dense)(part, unit)
        else:
            split = _split_sparse if _fits_tensors(part.items) else _split_big
            halves, exact = split(part, width, work)
            if not halves and not is_root:
                # Thinning lost the known choice, so settle for the best in sight.
                halves, _ = split(part._replace(target=0), width, work)
        if is_root and exact:
            bound = _total_value(chosen) + sum(half.target for half in halves)
        stack += halves
    return chosen, bound


class _Search:
    """The best choice so far, and the reduced problem of finding a better one."""

    def __init__(self, items: list[_Item], capacity: int) -> None:
        self.best: list[_Item] = []
        self.value, self.upper = -1, _total_value(items)
        self.fixed: list[_Item] = []
        self.problem = _Problem(items, capacity, 0)
        self.offer(_greedy(items, capacity))

    @property
    def open(self) -> bool:
        return self.value < self.upper

    @property
    def bound(self) -> int:
        return self.upper - _total_value(self.fixed)

    def offer(self, found: list[_Item] | None, bound: int | None = None) -> None:
        """Take note of a choice for ``self.problem``, and of a bound on it."""
        base = _total_value(self.fixed)
        if bound is not None:
            self.upper = max(self.value, min(self.upper, base + bound))
        if found is not None and base + _total_value(found) > self.value:
            self.best, self.value = self.fixed + found, base + _total_value(found)
            self.narrow(self.problem._replace(target=self.value + 1 - base))

    def narrow(self, problem: _Problem) -> None:
        """Go on with ``problem``, which holds an optimum unless ``best`` is one."""
        reduced = _reduce(problem) if self.open else None
        if reduced is None:
            self.upper = self.value
        else:
            fixed, self.problem, bound = reduced
            self.fixed += fixed
            self.offer(None if self.problem.items else [], bound)


def _search_sample(problem: _Problem, size: int, work: _Work) -> list[_Item]:
    """Solve for ``size`` items and leave the rest as the relaxation has them.

    Where many choices come close to the bound, a few items usually suffice to meet
    it: near the break item for fine steps in weight, and far from it for coarse.
    """
    items, capacity, target = problem
    position = _relax(items, capacity)[0]
    before = min(position, max(size // 2, size - len(items) + position))

    def offsets(count: int, side: int) -> list[int]:
        return [k + (side - count) * k**3 // count**3 for k in range(count)]

    sample = {position - 1 - k for k in offsets(before, position)}
    sample |= {position + k for k in offsets(size - before, len(items) - position)}
    kept = [items[index] for index in range(position) if index not in sample]
    reduced = _reduce(
        _Problem(
            [items[index] for index in sorted(sample)],
            capacity - _total_weight(kept),
            target - _total_value(kept),
        )
    )
    if reduced is None:
        return []
    fixed, rest, _ = reduced
    found = _hirschberg(rest, 2 << size // 2, work)[0] if rest.items else []
    return kept + fixed + found


def _search_rows(search: _Search, work: _Work) -> None:
    """Run the DP in ever wider sparse rows, until it is exact or dense is cheaper.

    Prices rise geometrically, so the early passes add a fraction to the last one,
    and each tightens the bounds for the next.
    """
    width, size = _FIRST_WIDTH, _FIRST_SAMPLE
    price = 2 * _sparse_work(len(search.problem.items), width)
    if price <= min(_dense_work(search.problem, work) * 16, work.left):
        work.spent += len(search.problem.items) * _BOUND_ITEM_WORK
        search.offer(None, _cardinality_bound(search.problem))
        search.narrow(_drop_dominated(search.problem))
        price = 2 * _sparse_work(len(search.problem.items), width)
    while search.open:
        problem = search.problem
        dense_price = _dense_work(problem, work)
        dense = dense_price <= min(2 * price, work.left)
        allowance = min(dense_price, price, work.left) / 2
        if size < min(len(problem.items), _MAX_SAMPLE) and (
            size * _SPARSE_ROW_WORK + (4 * _SPARSE_STATE_WORK << size // 2) < allowance
        ):
            search.offer(_search_sample(problem, size, work))
            size += 4
            continue
        too_wide = width > _MAX_WIDTH and work.limit < math.inf
        if not dense and (price > work.left or too_wide):
            return
        start = work.spent
        search.offer(*_hirschberg(problem, None if dense else width, work))
        price = max(1, work.spent - start)
        growth = max(2, int(min(8, work.left / price)))
        width, price = width * growth, price * growth


def _optimize(
    items: list[_Item], capacity: int, work: _Work
) -> tuple[list[_Item], int]:
    """Return the best choice that ``work`` pays for, and an upper bound.

    Each shortcut may spend about as much as the method that it would spare us.
    """
    search = _Search(items, capacity)
    if search.open and _is_subset_sum(search.problem.items):
        allowance = min(
            _dense_work(search.problem, work) * 2, _MAX_LATTICE_WORK, work.left
        )
        found = _solve_lattice(search.problem, allowance, work)
        if found is not None:
            search.offer(found, _total_value(found))
    if search.open:
        problem = search.problem
        allowance = min(
            _dense_work(problem, work) / 3,
            _sparse_work(len(problem.items), 0) / 2,
            work.left,
        )
        found, finished = _search_core(problem, search.bound, allowance, work)
        search.offer(found, _total_value(found or []) if finished else None)
    if search.open:
        _search_rows(search, work)
    return search.best, search.upper


def _solve_tier(
    groups: list[_Item], capacity: int, lightest: bool, work: _Work
) -> tuple[list[_Item], int]:
    """Return a choice and how much value it may be missing.

    With ``lightest``, equal values are ranked by the room that they leave.
    """
    unit = math.gcd(*map(_weight_of, groups))
    step = math.gcd(*map(_value_of, groups))
    capacity //= unit
    scale, toll = (capacity + 1, 1) if lightest else (1, 0)
    if lightest or unit > 1 or step > 1:
        groups = [
            (w // unit, v // step * scale - w // unit * toll, g, k)
            for w, v, g, k in groups
            if w // unit <= capacity
        ]
    chosen, upper = _optimize(_bundle(groups, capacity), capacity, work)
    missing = upper - _total_value(chosen)
    chosen = [(w * unit, (v + w * toll) // scale * step, g, k) for w, v, g, k in chosen]
    return chosen, -(-missing // scale) * step


def _solve_groups(
    groups: list[_Item], capacity: int, work: _Work
) -> tuple[list[_Item], int]:
    """Return a choice and how much value it may be missing."""
    chosen: list[_Item] = []
    gap = 0
    tiers = _tiers(groups, capacity)
    for position, tier in enumerate(tiers, 1):
        if sum([w * k for w, _, _, k in tier]) <= capacity:
            found, missing = [(w * k, v * k, g, k) for w, v, g, k in tier], 0
        else:
            found, missing = _solve_tier(tier, capacity, position < len(tiers), work)
        chosen += found
        capacity -= _total_weight(found)
        if missing and not gap:
            # Another choice here could leave room for all of the later tiers.
            gap = missing + sum(v * k for t in tiers[position:] for _, v, _, k in t)
    return chosen, gap


def solve_knapsack(
    memory: Sequence[float],
    runtime: Sequence[float],
    max_memory: float,
    *,
    work_limit: int | None = DEFAULT_WORK_LIMIT,
) -> KnapsackSolution:
    """Choose the items of most total ``runtime`` whose ``memory`` fits ``max_memory``.

    The engine is the 0/1 knapsack DP with a sliding window over its rows and
    Hirschberg's split to recover the choice (Maczan, arXiv:2608.08740). For n
    items and capacity W that is O(nW) time and O(n + W) memory at worst. Merging
    identical items, common divisors and bounds usually leave it little to do.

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
    (budget,) = _read_numbers([max_memory], lambda _: "max_memory")
    if work_limit is not None and not work_limit >= 0:
        raise ValueError(f"work_limit must be non-negative, but got {work_limit}")
    identical: defaultdict[tuple[float, float], list[int]] = defaultdict(list)
    for index, pair in enumerate(zip(memory, runtime)):
        identical[pair].append(index)
    if not identical:
        return KnapsackSolution(0.0, [], 0.0, True)
    members = list(identical.values())
    weights, values = zip(*identical)
    weights = _read_numbers(weights, lambda g: f"memory[{members[g][0]}]")
    values = _read_numbers(values, lambda g: f"runtime[{members[g][0]}]", signed=True)
    *sizes, capacity = _quantize_weights([*weights, budget])

    useful = [g for g, size in enumerate(sizes) if size <= capacity and values[g] > 0]
    counts = {g: len(members[g]) for g in useful if not sizes[g]}
    useful = [g for g in useful if sizes[g]]
    gains, worth = _quantize_values(
        [values[g] for g in useful], [sizes[g] for g in useful], len(memory)
    )
    groups = [(sizes[g], gain, g, len(members[g])) for g, gain in zip(useful, gains)]
    work = _Work(math.inf if work_limit is None else work_limit)
    chosen, gap = _solve_groups(groups, capacity, work)
    for _, _, group, count in chosen:
        counts[group] = counts.get(group, 0) + count

    saved = sorted([index for g, k in counts.items() for index in members[g][:k]])
    if float in map(type, values):
        total = math.fsum(values[g] for g, k in counts.items() for _ in range(k))
    else:
        total = float(sum(values[g] * k for g, k in counts.items()))
    if not gap:
        return KnapsackSolution(total, saved, total, True)
    # The margin covers the rounding of the values and of this sum.
    return KnapsackSolution(total, saved, (total + gap * worth) * (1 + 1e-12), False)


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
