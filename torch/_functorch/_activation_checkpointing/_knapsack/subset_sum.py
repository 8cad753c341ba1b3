"""Subset sum: knapsack problems in which every item has the same value per weight.

No bound can settle an item there, but a row needs only a bit for each fill, which
a Python integer sweeps a word at a time (Pisinger's word-RAM DP).
"""

import math

from .items import Item, Problem, weight_unit, Work, WORK_PER_STATE
from .rows import solve_bits


_MAX_LATTICE_CELLS = 1 << 17
_MAX_ODD_GROUPS = 10


def _sweep(items: list[Item], row: int, capacity: int, unit: int) -> int:
    """The sliding window: a bit for each reachable fill."""
    window = (2 << capacity // unit) - 1
    for item in items:
        row |= (row << item[0] // unit) & window
    return row


def split_bits(problem: Problem) -> list[Problem]:
    """The Hirschberg split on rows of bits."""
    items, unit = sorted(problem.items), weight_unit(problem.items)
    light, heavy = items[: len(items) // 2], items[len(items) // 2 :]
    light_row = _sweep(light, 1, problem.capacity, unit)
    row = _sweep(heavy, light_row, problem.capacity, unit)
    fill = row.bit_length() - 1
    # The fills of the light half that the heavy half can complete.
    needed = 1 << fill
    for item in heavy:
        needed |= needed >> item[0] // unit
    share = (light_row & needed).bit_length() - 1
    weight, value, _, _ = items[0]
    return [
        Problem(half, cells * unit, cells * unit * value // weight)
        for half, cells in ((light, share), (heavy, fill - share))
    ]


def solve_lattice(problem: Problem, allowance: float, work: Work) -> list[Item] | None:
    """Solve a subset sum in which a few items spoil the common divisor, or give up.

    The matmuls of a transformer share one value per byte, and their sizes a large
    divisor, but for an odd vocabulary or a second sequence length. The sums of
    those odd items are listed, and each is completed from a short row of bits.
    """
    items, capacity, _ = problem
    regular: list[Item] = []
    odd: list[Item] = []
    unit = 0
    for item in sorted(items):
        if capacity // math.gcd(unit, item[0]) <= _MAX_LATTICE_CELLS:
            regular.append(item)
            unit = math.gcd(unit, item[0])
        else:
            odd.append(item)
    if not regular or len({item[2] for item in odd}) > _MAX_ODD_GROUPS:
        return None
    spent = len(regular) * (capacity // unit // 8 + WORK_PER_STATE)
    last_item = {0: items[0]}
    while odd and spent <= allowance:
        item = odd.pop(0)
        weight, remaining = item[0], capacity - item[0]
        last_item = {w + weight: item for w in last_item if w <= remaining} | last_item
        spent += len(last_item) * WORK_PER_STATE // 8
    work.spent += min(spent, allowance)
    if spent > allowance:
        return None
    row = _sweep(regular, 1, capacity, unit)
    rfind = f"{row:b}"[::-1].rfind
    fill = max(
        last_item, key=lambda w: w + unit * rfind("1", 0, (capacity - w) // unit + 1)
    )
    chosen = solve_bits(regular, capacity - fill)
    while fill:
        chosen.append(last_item[fill])
        fill -= chosen[-1][0]
    return chosen
