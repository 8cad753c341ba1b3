"""DP rows in Python's integers, for problems with few items or one value per weight."""

from .items import Item, weight_unit


# A state is (weight, -value, choice as bits), and sorts after all that dominate it.
Row = list[tuple[int, int, int]]


def sweep_list(row: Row, item: Item, bit: int, capacity: int) -> Row:
    """The next row, as the states at which it rises: at most 2**n, whatever W is."""
    weight, value, remaining = item[0], item[1], capacity - item[0]
    moved = [
        (w + weight, v - value, bits | bit) for w, v, bits in row if w <= remaining
    ]
    rises, least = row[:1], 0
    for state in sorted(row + moved):
        if state[1] < least:
            rises.append(state)
            least = state[1]
    return rises


def best_pair(rows: list[Row], capacity: int) -> Row:
    """One state from each of two rows, worth the most of all pairs that fit."""
    left, right = rows
    best, partner, least = left[:1] + right[:1], len(right) - 1, 0
    for state in left:
        while state[0] + right[partner][0] > capacity:
            partner -= 1
        if state[1] + right[partner][1] < least:
            best, least = [state, right[partner]], state[1] + right[partner][1]
    return best


def solve_bits(items: list[Item], capacity: int) -> list[Item]:
    """Solve a subset sum, whose rows are small enough to keep: a bit for each fill."""
    items, unit = sorted(items), weight_unit(items)
    rows, window = [1], (2 << capacity // unit) - 1
    for item in items:
        rows.append(rows[-1] | (rows[-1] << item[0] // unit) & window)
    chosen: list[Item] = []
    fill = rows.pop().bit_length() - 1
    for item, row in zip(reversed(items), reversed(rows)):
        if not row >> fill & 1:
            chosen.append(item)
            fill -= item[0] // unit
    return chosen
