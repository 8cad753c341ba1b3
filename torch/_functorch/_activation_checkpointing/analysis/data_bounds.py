"""Bounds the sizes that data decides by the dynamic sizes of what they are selected from."""

from __future__ import annotations

import itertools
import math
import operator
from typing import TYPE_CHECKING

import sympy

import torch
from torch import fx
from ..compat import data_bounds, DYNAMIC_BOUND
from .sizes import shape_of


if TYPE_CHECKING:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv


def _most_selected(node: fx.Node) -> sympy.Expr:
    """The elements that ``node`` selects from: an index's masks, or else its operands."""
    values = (x.meta.get("example_value") for x in node.all_input_nodes)
    operands = [x for x in values if isinstance(x, torch.Tensor)]
    if node.target is operator.getitem:
        operands = [x for x in operands[1:] if x.dtype in (torch.bool, torch.uint8)]
    dims = itertools.zip_longest(*(shape_of(x)[::-1] for x in operands), fillvalue=1)
    return sympy.sympify(math.prod(sympy.Max(*sizes) for sizes in dims))


def note_data_bounds(gm: fx.GraphModule, shape_env: ShapeEnv) -> None:
    """For one of Dynamo's graphs. ``size_hint`` then gives each such size its bound."""
    graphs = (x.graph for x in gm.modules() if isinstance(x, fx.GraphModule))
    for node in (node for graph in graphs for node in graph.nodes):
        # A higher-order op binds again what the ops of its body have.
        if not isinstance(node.target, torch._ops.HigherOrderOperator):
            for symbol in node.meta.get("unbacked_bindings") or ():
                if shape_env.var_to_range[symbol].upper == DYNAMIC_BOUND:
                    data_bounds.setdefault(shape_env, {})[symbol] = _most_selected(node)
