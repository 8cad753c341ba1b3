"""How a graph's memory can grow with its dynamic sizes."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, TYPE_CHECKING

import sympy

import torch
from torch._functorch._activation_checkpointing.analysis.sizes import shape_of
from torch.utils._pytree import tree_leaves


if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch import fx


class Growth(NamedTuple):
    """
    A peak is a sum of tensors, so it grows by no more than the one that grows the most.
    For attention's scores that is the square of the length.
    """

    symbols: tuple[Any, ...] = ()
    # The numbers of elements of the graph's tensors, each up to a constant factor.
    terms: frozenset[Any] = frozenset()

    @classmethod
    def of(cls, graph: fx.Graph, symbols: Sequence[Any]) -> Growth:
        """Of Dynamo's graph or of AOTAutograd's. A size that data decides is left out."""
        values = (n.meta.get("val", n.meta.get("example_value")) for n in graph.nodes)
        shapes = {shape_of(x) for x in tree_leaves([*values]) if torch.is_tensor(x)}
        terms = {
            sympy.Mul(*(size for size in shape if _is_settled_by(size, symbols)))
            for shape in shapes
        }
        varying = (term.as_coeff_Mul()[1] for term in terms if term.free_symbols)
        return cls(tuple(symbols), frozenset(varying))

    @functools.lru_cache(1024)  # noqa: B019
    def factor(self, known: tuple[int, ...], wanted: tuple[int, ...]) -> float:
        """The most by which bytes at the sizes ``known`` are higher at those ``wanted``."""

        def count(term: Any, sizes: tuple[int, ...]) -> int:
            values = dict(zip(self.symbols, map(sympy.Integer, sizes)))
            return max(int(term.xreplace(values)), 1)

        ratios = (count(term, wanted) / count(term, known) for term in self.terms)
        return max(ratios, default=1)


def _is_settled_by(size: Any, symbols: Sequence[Any]) -> bool:
    return not isinstance(size, int) and size.free_symbols <= set(symbols)
