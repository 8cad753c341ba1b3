"""What the code around a graph knows of the calls to come, before any step has shown it."""

from __future__ import annotations

import math
from typing import NamedTuple, TYPE_CHECKING


if TYPE_CHECKING:
    from ..trace.points import Sizes


# A graph's size stands for a product of the batch's if it is within this share of that, or
# this many apart, as where labels are shifted or a token is put in front.
_NEAR_SHARE, _NEAR_COUNT = 0.05, 2


class Foresight(NamedTuple):
    # How often a step calls the graph that is compiled next.
    calls: int | None = None
    # For each dimension of a batch, its size in this one and in the largest.
    dims: tuple[tuple[int, int], ...] = ()

    def largest(self, sizes: Sizes) -> Sizes:
        """
        A graph's dynamic sizes as the largest batch would make them. A mistake costs
        speed alone, since a call that is larger than was planned for keeps the limit.
        """
        found = [self._nearest(size) for size in sizes]
        # What follows no dimension, as the tokens of an image, follows all that are left.
        left = set(range(len(self.dims))).difference(*filter(None, found))
        bounds = []
        for size, own in zip(sizes, found):
            now, most = self._products(own or tuple(left))
            bound = most + max(size - now, 0) if own else -(-size * most // now)
            bounds.append(max(bound, size))
        return tuple(bounds)

    def _products(self, dims: tuple[int, ...]) -> tuple[int, int]:
        now, most = (math.prod(self.dims[i][side] for i in dims) for side in (0, 1))
        return max(now, 1), most

    def _nearest(self, size: int) -> tuple[int, ...] | None:
        """The dimensions whose product it is. Of two that are equal now, the one that grows."""

        def rank(dims: tuple[int, ...]) -> tuple[int, int]:
            now, most = self._products(dims)
            return abs(size - now), -most

        # One dimension, or the first few flattened into rows.
        every = tuple(range(len(self.dims)))
        subsets = [*((i,) for i in every), *(every[: i + 1] for i in every)]
        best = min(subsets, key=rank, default=None)
        is_near = best and rank(best)[0] <= max(_NEAR_SHARE * size, _NEAR_COUNT)
        return best if is_near else None
