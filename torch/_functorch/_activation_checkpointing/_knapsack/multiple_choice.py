"""
The multiple-choice knapsack: one option from each group, within a capacity in bytes.

The method is that of ``knapsack.py``. A sliding window keeps one row of the DP, here
the totals that no lighter and cheaper total dominates, and the Hirschberg split finds
from the last rows of two halves of the groups how the optimum divides the capacity.
"""

from collections.abc import Sequence

import torch
from torch.utils._python_dispatch import _disable_current_modes


# (weight, cost)
_Group = Sequence[tuple[int, float]]

# A longer row keeps one total for each of so many equal parts of the capacity.
_MAX_ROW_STATES = 1 << 16


def _last_row(groups: Sequence[_Group], capacity: int) -> list[torch.Tensor]:
    """Weights that rise, and the lowest cost at each, which falls."""
    weights = torch.zeros(1, dtype=torch.int64, device="cpu")
    costs = torch.zeros(1, dtype=torch.float64, device="cpu")
    for group in groups:
        weights, order = torch.cat([weights + w for w, _ in group]).sort(stable=True)
        costs = torch.cat([costs + cost for _, cost in group])[order]
        kept = weights <= capacity
        kept[1:] &= costs[1:] < costs.cummin(0).values[:-1]
        weights, costs = weights[kept], costs[kept]
        if len(weights) > _MAX_ROW_STATES:
            parts = weights // -(-capacity // _MAX_ROW_STATES)
            kept = torch.ones_like(parts, dtype=torch.bool)
            # The lightest total stays, so that what is feasible remains so.
            kept[1:-1] = parts[1:-1] != parts[2:]
            weights, costs = weights[kept], costs[kept]
    return [weights, costs]


def _hirschberg(groups: Sequence[_Group], capacity: int) -> list[int]:
    if len(groups) == 1:
        options = enumerate(groups[0])
        return [min((cost, w, i) for i, (w, cost) in options if w <= capacity)[2]]
    left, right = groups[: len(groups) // 2], groups[len(groups) // 2 :]
    left_weights, left_costs = _last_row(left, capacity)
    right_weights, right_costs = _last_row(right, capacity)
    partner = torch.searchsorted(right_weights, capacity - left_weights, right=True) - 1
    totals = (left_costs + right_costs[partner]).masked_fill(partner < 0, torch.inf)
    split = int(left_weights[totals.argmin()])
    return _hirschberg(left, split) + _hirschberg(right, capacity - split)


def solve_multiple_choice(groups: Sequence[_Group], capacity: int) -> list[int] | None:
    """
    For each group of (weight, cost) options, the index of the one to take for the
    lowest total cost. None if even the lightest do not fit.

    It is never over ``capacity``. It is exact unless a row has more than 65,536
    totals; each such row may then cost the use of 1 / 65,536 of the capacity.
    """
    if sum(min(weight for weight, _ in group) for group in groups) > capacity:
        return None
    with _disable_current_modes():
        return _hirschberg(groups, capacity) if groups else []
