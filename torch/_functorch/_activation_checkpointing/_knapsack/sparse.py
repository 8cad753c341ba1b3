"""The Hirschberg split on sparse rows, for capacities too large for dense ones.

A row holds only its undominated states (Nemhauser and Ullmann), and is thinned to
``max_states`` of them. A thinned split still gives a choice that fits, and says
that it may not be the best. Time is O(n * max_states), up to a logarithm.
"""

import torch
from torch.utils._python_dispatch import _disable_current_modes
from .items import Problem, Work, WORK_PER_STATE
from .rows import best_pair, Row, sweep_list


WORK_PER_SPARSE_STATE = 80
WORK_PER_SPARSE_SWEEP = 200_000


class _SparseRow:
    """The sliding window, holding only the states at which the DP row rises.

    States that cannot reach the target are dropped. Beyond ``max_states``,
    neighbours give way to the most promising among them and ``exact`` turns false.
    """

    def __init__(self, problem: Problem, max_states: int) -> None:
        self.problem, self.max_states = problem, max_states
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
        remaining = self.problem.capacity - self.weights
        whole = torch.searchsorted(weights, remaining, right=True).sub_(1)
        remaining -= weights.index_select(0, whole)
        surplus = values.index_select(0, whole).add_(self.values)
        surplus = (
            self.rates.index_select(0, whole)
            .mul_(remaining)
            .add_(surplus.sub_(self.problem.target))
        )
        surplus = surplus.index_select(0, self._keep(surplus >= 0))
        if len(self) > self.max_states:
            self._thin(surplus)
        self.prune_at = min(self.max_states, len(self) * 5 // 4 + 32)

    def _thin(self, surplus: torch.Tensor) -> None:
        self.exact = False
        self.bucket_bits = max(0, self.bucket_bits - 1)
        while True:
            buckets = self._rises(self.weights >> self.bucket_bits).cumsum(0)
            if int(buckets[-1]) <= self.max_states:
                break
            self.bucket_bits += 1
        best = surplus.new_zeros(self.max_states + 1)
        best.scatter_reduce_(0, buckets, surplus, "amax")
        kept = self._keep(surplus == best.index_select(0, buckets))
        self._keep(self._rises(buckets.index_select(0, kept)))


@_disable_current_modes()
def split_sparse(
    problem: Problem, max_states: int, work: Work
) -> tuple[list[Problem], bool]:
    """Return the halves of the best choice, if any, and whether no state was lost."""
    items = problem.items
    order = sorted(range(len(items)), key=items.__getitem__)
    light, heavy = _SparseRow(problem, max_states), _SparseRow(problem, max_states)
    low, high, most = 0, len(items), len(items) - (len(items) + 7) // 8
    while low < high and len(light) and len(heavy):
        # The shorter row moves, but each takes an eighth so that the halves shrink.
        if len(items) - high == most or (low < most and len(light) < len(heavy)):
            row, index, low = light, order[low], low + 1
        else:
            row, index, high = heavy, order[high - 1], high - 1
        work.spent += WORK_PER_SPARSE_SWEEP + len(row) * WORK_PER_SPARSE_STATE
        row.sweep(index)
    exact = light.exact and heavy.exact
    if not len(light) or not len(heavy):
        return [], exact
    remaining = problem.capacity - light.weights
    match = torch.searchsorted(heavy.weights, remaining, right=True) - 1
    totals = (light.values + heavy.values[match]).masked_fill_(match < 0, -1)
    best = int(totals.argmax())
    if int(totals[best]) < max(problem.target, 0):
        return [], exact
    halves = [
        Problem(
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


def split_big(
    problem: Problem, max_states: int, work: Work
) -> tuple[list[Problem], bool]:
    """:func:`split_sparse` on lists, for totals that do not fit in an int64."""
    items, capacity, target = problem
    halves, exact = (items[::2], items[1::2]), True
    rows: list[Row] = []
    for half in halves:
        row: Row = [(0, 0, 0)]
        for item in half:
            work.spent += 2 * len(row) * WORK_PER_STATE
            row = sweep_list(row, item, 0, capacity)
            if len(row) > max_states:
                row, exact = row[::2], False
        rows.append(row)
    best = best_pair(rows, capacity)
    if -best[0][1] - best[1][1] < target:
        return [], exact
    return [Problem(half, w, -v) for half, (w, v, _) in zip(halves, best)], exact
