"""Knapsack searches on a core: the few items that are likely to be in doubt.

An optimum seldom differs from the linear relaxation far from the break item (Balas
and Zemel). The expanding core is exact if it finishes. The sampled core is a
heuristic, whose answer often meets the upper bound.
"""

from .items import Item, Problem, relax, total_value, total_weight, Work, WORK_PER_STATE


# A state holds a bit for each item, so a constant keeps memory at O(n).
_MAX_STATES = 1 << 12


def expand_core(
    problem: Problem, bound: int, allowance: float, work: Work
) -> tuple[list[Item] | None, bool]:
    """Sweep outwards from the break item while the row is short (Pisinger's core).

    Returns the best choice seen that is worth the target, and whether the search
    finished. Short rows are faster as lists than as tensors, and can afford to
    remember their choices, as a bit for each item that they flipped.
    """
    items, capacity, target = problem
    position, remaining, total = relax(items, capacity)
    break_weight, break_value, _, _ = items[position]
    # A state is (weight over capacity, value short of `total`, flips), so that
    # sorting puts each state after all that dominate it.
    row = [(-remaining, 0, 0)]
    wanted = total - target
    best = None
    if wanted >= 0:
        best, wanted = 0, -1
    flipped: list[int] = []
    low, high, spent = position - 1, position, 0
    while row and total - wanted <= bound and (low >= 0 or high < len(items)):
        if spent >= allowance or len(row) > _MAX_STATES:
            break
        if high < len(items) and (low < 0 or high - position < position - low):
            index, sign, high = high, 1, high + 1
        else:
            index, sign, low = low, -1, low - 1
        weight, value = sign * items[index][0], sign * items[index][1]
        if (value + wanted) * break_weight < (weight - remaining) * break_value:
            continue
        bit = 1 << len(flipped)
        flipped.append(index)
        merged = row + [(w + weight, v - value, bits | bit) for w, v, bits in row]
        merged.sort()
        spent += len(merged) * WORK_PER_STATE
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


def sample_core(problem: Problem, size: int) -> tuple[list[Item], Problem]:
    """Leave all but ``size`` items as the relaxation has them.

    Returns those that it saves, and the problem that remains. Where many choices
    come close to the bound, a few items usually suffice to meet it: near the break
    item for fine steps in weight, and far from it for coarse.
    """
    items, capacity, target = problem
    position = relax(items, capacity)[0]
    before = min(position, max(size // 2, size - len(items) + position))

    def offsets(count: int, side: int) -> list[int]:
        return [k + (side - count) * k**3 // count**3 for k in range(count)]

    sample = {position - 1 - k for k in offsets(before, position)}
    sample |= {position + k for k in offsets(size - before, len(items) - position)}
    kept = [items[index] for index in range(position) if index not in sample]
    return kept, Problem(
        [items[index] for index in sorted(sample)],
        capacity - total_weight(kept),
        target - total_value(kept),
    )
