"""
Takes out of a backward graph the work on tangents that are zero.

Backward is linear in its tangents, but a custom function's need not be. So a zero is
followed only through ops that are known to keep it, and is made for any other.
"""

from __future__ import annotations

import copy
import operator
from typing import Any, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch import fx
from torch._higher_order_ops.tile_loop import tile_loop
from torch.utils._ordered_set import OrderedSet
from ..analysis.ops import op_packet
from ..analysis.sizes import as_size, bind_symbols, dim_order, shape_of, size_node
from ..analysis.values import get_argument, is_tensor, is_view
from ..safety.recompute_rules import is_pure
from ..safety.rewrites import add_op


if TYPE_CHECKING:
    from collections.abc import Container, Iterable


aten = torch.ops.aten
prims = torch.ops.prims

_PRODUCTS = (aten.bmm, aten.mm, aten.mul, aten.mv)
# Besides views, and ATen's own backward ops, which take the gradient first.
_LINEAR_IN_FIRST = (
    aten._to_copy,
    aten.clone,
    aten.cumsum,
    aten.div,
    aten.flip,
    aten.gather,
    aten.index,
    aten.index_select,
    aten.mean,
    aten.neg,
    aten.sum,
    prims.convert_element_type,
)
# Zero if all that these arguments name is.
_MIXTURES: dict[object, tuple[str, ...]] = {
    aten.add: ("self", "other"),
    aten.cat: ("tensors",),
    aten.constant_pad_nd: ("self", "value"),
    aten.index_add: ("self", "source"),
    aten.index_put: ("self", "values"),
    aten.masked_fill: ("self", "value"),
    aten.scatter_add: ("self", "src"),
    aten.select_scatter: ("self", "src"),
    aten.slice_scatter: ("self", "src"),
    aten.sub: ("self", "other"),
    aten.where: ("self", "other"),
}
_CONSTANTS: dict[object, str] = {aten.full: "fill_value", aten.scalar_tensor: "s"}


def _holds_zero(arg: Any, zeros: Container[fx.Node]) -> bool:
    if isinstance(arg, (list, tuple)):
        return all(_holds_zero(item, zeros) for item in arg)
    if not isinstance(arg, fx.Node):
        return arg == 0
    if name := _CONSTANTS.get(op_packet(arg)):
        return get_argument(arg, name) == 0
    return arg in zeros or op_packet(arg) in (aten.new_zeros, aten.zeros)


def keeps_zeros(node: fx.Node, zeros: Container[fx.Node]) -> bool:
    """Whether ``node``, which reads some of ``zeros``, is zero where those are."""
    op, args = op_packet(node), node.args
    if not is_pure(node):
        return False
    if op in _PRODUCTS:
        return True
    if op in _MIXTURES:
        return _holds_zero([get_argument(node, name) for name in _MIXTURES[op]], zeros)
    if op is prims.fma:
        return any(_holds_zero([factor, args[2]], zeros) for factor in args[:2])
    name = str(op)
    return _holds_zero(args[0], zeros) and (
        node.target is operator.getitem
        or is_view(node)
        or op in _LINEAR_IN_FIRST
        or (name.startswith("aten.") and name.endswith(("_backward", "_backward_data")))
    )


def is_linear(node: fx.Node, linear: Container[fx.Node]) -> bool:
    """Whether scaling those of ``node``'s inputs that are in ``linear`` scales it."""
    op, leaves = op_packet(node), pytree.tree_leaves((node.args, node.kwargs))
    count = sum(isinstance(arg, fx.Node) and arg in linear for arg in leaves)
    if op is prims.fma:
        count -= isinstance(addend := node.args[2], fx.Node) and addend in linear
    rounds = get_argument(node, "rounding_mode") is not None
    return keeps_zeros(node, linear) and (count == 1 or op in _MIXTURES) and not rounds


class _Pruner:
    def __init__(self, module: fx.GraphModule, zeros: Iterable[fx.Node]) -> None:
        self.module, self.graph = module, module.graph
        self.symbols = bind_symbols(self.graph.find_nodes(op="placeholder"))
        self.zeros = OrderedSet(zeros)
        self.bodies: dict[Any, tuple[str, bool]] = {}

    def prune(self) -> bool:
        """Remove the zero inputs. Say whether every result is zero."""
        all_zero = False
        for node in list(self.graph.nodes):
            if self.zeros.isdisjoint(node.all_input_nodes):
                continue
            with self.graph.inserting_before(node):
                if node.op == "output":
                    all_zero = all(arg in self.zeros for arg in node.all_input_nodes)
                    self._make_zeros(node)
                elif node.target is tile_loop:
                    self._prune_loop(node)
                elif keeps_zeros(node, self.zeros):
                    self.zeros.add(node)
                else:
                    self._simplify(node)
        for node in reversed(self.graph.nodes):
            if node in self.zeros or (not node.users and is_pure(node)):
                self.graph.erase_node(node)
        self.module.recompile()
        return all_zero

    def _simplify(self, node: fx.Node) -> None:
        op, val = op_packet(node), node.meta.get("val")
        others = [arg for arg in node.args if not _holds_zero(arg, self.zeros)]
        if op in (aten.sym_numel, aten.sym_size):
            same = self._size(val)
        elif op is aten.add and not node.kwargs and isinstance(others[0], fx.Node):
            same = self._laid_out_as(others[0], node)
        elif op is prims.fma and node.args[2] not in self.zeros:
            same = self._laid_out_as(node.args[2], node)  # type: ignore[arg-type]
        else:
            self._make_zeros(node)
            return
        for user in list(node.users):
            user.args, user.kwargs = fx.map_arg(
                (user.args, user.kwargs), lambda arg: same if arg is node else arg
            )

    def _size(self, size: Any) -> Any:
        return size_node(self.graph, as_size(size), self.symbols)

    def _zeros_like(self, node: fx.Node) -> fx.Node:
        val = node.meta["val"]
        order, options = dim_order(val), {"dtype": val.dtype, "device": val.device}
        shape = [self._size(val.shape[dim]) for dim in order]
        zeros = add_op(self.graph, node, aten.full.default, shape, 0, **options)
        undo = sorted(range(val.dim()), key=order.__getitem__)
        return add_op(self.graph, node, aten.permute.default, zeros, undo)

    def _laid_out_as(self, value: fx.Node, node: fx.Node) -> fx.Node:
        def layout(n: fx.Node) -> Any:
            val = n.meta["val"]
            return is_tensor(n) and (
                val.dtype,
                shape_of(val),
                [*map(as_size, val.stride())],
            )

        if layout(value) == layout(node):
            return value
        return add_op(
            self.graph, node, aten.copy.default, self._zeros_like(node), value
        )

    def _make_zeros(self, reader: fx.Node) -> None:
        for arg in filter(self.zeros.__contains__, reader.all_input_nodes):
            reader.replace_input_with(arg, self._zeros_like(arg))

    def _prune_loop(self, node: fx.Node) -> None:
        args: Any = node.args
        body, *settings, reads, writes, operands = args
        kept = tuple(operand not in self.zeros for operand in operands)
        if (key := (body.target, kept)) not in self.bodies:
            pruned = copy.deepcopy(getattr(self.module, body.target))
            inputs = pruned.graph.find_nodes(op="placeholder")
            zeros = [x for x, keep in zip(inputs, kept) if not keep]
            name = f"{body.target}_pruned_{len(self.bodies)}"
            self.bodies[key] = name, _Pruner(pruned, zeros).prune()
            self.module.add_module(name, pruned)
        name, all_zero = self.bodies[key]
        if all_zero:
            self.zeros.add(node)
        else:
            reads, operands = (
                [x for x, k in zip(xs, kept) if k] for xs in (reads, operands)
            )
            node.args = (
                self.graph.get_attr(name),
                *settings,
                tuple(reads),
                writes,
                operands,
            )


def without_zero_inputs(
    module: fx.GraphModule, positions: Iterable[int]
) -> fx.GraphModule:
    """A copy of ``module`` for when these inputs are zero. It does not take them."""
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        module = copy.deepcopy(module)
        inputs = module.graph.find_nodes(op="placeholder")
        _Pruner(module, (inputs[position] for position in positions)).prune()
    module.delete_all_unused_submodules()
    return module
