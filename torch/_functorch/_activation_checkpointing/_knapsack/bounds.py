"""Bounds for knapsack problems that the linear relaxation leaves open.

The cardinality bound closes the gap of strongly correlated items, and dominance
drops those that a better one always replaces. Neither loses the optimum. Both take
O(n log n) time, the first once for each bit of the largest value.
"""

import bisect

from .items import by_density, Problem, relax, value_of, weight_of


def cardinality_bound(problem: Problem) -> int:
    """Bound the choices worth the target by how many items they can hold.

    When value is weight plus a constant, the plain relaxation is loose by its
    fraction of an item. Any charge per item gives a Lagrangian bound without that
    fraction (Martello and Toth); the bound is convex, so bisect for the best.
    """
    items, capacity, target = problem
    count = relax(items, capacity)[0]
    values = sorted(map(value_of, items), reverse=True)
    if sum(sorted(map(weight_of, items))[: count + 1]) > capacity:
        low, high = 0, values[0]
    elif sum(values[:count]) < target:
        low, high, count = -values[0], 0, count + 1
    else:
        return sum(values)
    best = sum(values)
    while low <= high:
        multiplier = (low + high) // 2
        net = by_density(
            [(w, v - multiplier, g, k) for w, v, g, k in items if v > multiplier]
        )
        position, remaining, total = relax(net, capacity)
        if position < len(net):
            total += remaining * net[position][1] // net[position][0]
        best = min(best, total + multiplier * count)
        low, high = (
            (low, multiplier - 1) if position < count else (multiplier + 1, high)
        )
    return best


def drop_dominated(problem: Problem) -> Problem:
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
