"""
Rewrites that free an op from needing a whole tensor, on a copy of the joint graph.

A loss reduces and normalizes in one op, dropout wants its input only to draw a mask,
and a size or a dtype is read from a tensor that nothing else needs any more. Each would end a
region of tiles, or keep a tensor alive.
"""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any, TYPE_CHECKING

import torch
from torch import fx
from torch._higher_order_ops.tile_loop import accumulator_dtype
from torch.utils._ordered_set import OrderedSet
from ..analysis.flops import is_costly
from ..analysis.ops import is_contiguous, op_packet
from ..analysis.phases import Phases
from ..analysis.sizes import as_size, bind_symbols, size_node, SIZE_OPS, symbols_in
from ..analysis.values import get_argument, is_view, storage_bytes, storage_root
from ..compat import size_hint
from ..device import is_cpu
from ..safety.decisions import pin_decisions
from ..safety.recompute_rules import is_pure
from ..safety.replay import make_replayable
from ..safety.rewrites import add_op
from .data_sizes import pin_data_sizes
from .early_gradients import take_gradients_early
from .hoist_slices import hoist_slices
from .row_lookups import gather_row_lookups
from .tied import add_tied_rows
from .two_way import separate_rows_from_columns


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from ..analysis.values import NodeInfo
    from ..memory.backend import BackendModel


aten = torch.ops.aten
_convert = torch.ops.prims.convert_element_type.default

_NONE, _MEAN = 0, 1  # Values of a loss's ``reduction``.
_FILLS: dict[object, int | None] = {
    aten.new_full: None,
    aten.new_ones: 1,
    aten.new_zeros: 0,
}
_NLL_LOSSES = (aten.nll_loss_forward, aten.nll_loss2d_forward)
_LOSSES = (
    aten.binary_cross_entropy_with_logits,
    aten.huber_loss,
    aten.mse_loss,
    aten.smooth_l1_loss,
)
_LOSS_GRADIENTS = (
    aten.huber_loss_backward,
    aten.mse_loss_backward,
    aten.smooth_l1_loss_backward,
)


class _Rewriter:
    """Each method adds ops before ``node``, and puts them in its place."""

    def __init__(self, graph: fx.Graph, sizes: list[fx.Node]) -> None:
        self.graph = graph
        self.symbols = bind_symbols(sizes)

    def rewrite(self, node: fx.Node) -> None:
        op = op_packet(node)
        reduces = get_argument(node, "reduction") != _NONE
        with self.graph.inserting_before(node):
            if op in SIZE_OPS and self._is_known(node.meta["val"]):
                self._replace(node, self._size(node.meta["val"]))
            elif op in _NLL_LOSSES and reduces:
                self._reduce_nll_loss_apart(node)
            elif op in _LOSSES and reduces:
                self._reduce_loss_apart(node)
            elif op in _LOSS_GRADIENTS and reduces:
                self._scale_gradient_apart(node)
            elif op is aten.native_dropout:
                self._draw_mask_apart(node)
            elif op in _FILLS:
                self._fill_apart(node)

    def _is_known(self, value: Any) -> bool:
        return symbols_in(value) <= self.symbols.keys()

    def _size(self, size: Any) -> Any:
        return size_node(self.graph, as_size(size), self.symbols)

    def _adder(self, like: fx.Node) -> Callable[..., fx.Node]:
        return functools.partial(add_op, self.graph, like)

    def _replace(self, node: fx.Node, new: Any) -> None:
        for user in list(node.users):
            user.args, user.kwargs = fx.map_arg(
                (user.args, user.kwargs), lambda arg: new if arg is node else arg
            )
        self.graph.erase_node(node)

    def _replace_results(self, node: fx.Node, *results: fx.Node | None) -> None:
        for user in list(node.users):
            self._replace(user, results[user.args[1]])  # type: ignore[index]
        self.graph.erase_node(node)

    def _unreduced(self, node: fx.Node, **changed: Any) -> fx.Node:
        changed["reduction"] = _NONE
        names = [arg.name for arg in node.target._schema.arguments]  # type: ignore[union-attr]
        args = (changed.get(name, get_argument(node, name)) for name in names)
        return self._adder(node)(node.target, *args)

    def _reduce_nll_loss_apart(self, node: fx.Node) -> None:
        add, dtype = self._adder(node), node.meta["val"][0].dtype
        wide = accumulator_dtype(dtype)
        target, weight = get_argument(node, "target"), get_argument(node, "weight")
        if get_argument(node, "self").meta["val"].dim() == 1:
            return
        losses = add(operator.getitem, self._unreduced(node), 0)
        loss = add(aten.sum.default, losses, dtype=wide)
        weights = add(aten.ne.Scalar, target, get_argument(node, "ignore_index"))
        if weight is not None:
            known = add(aten.mul.Tensor, target, weights)
            known = add(_convert, known, torch.int64)
            weights = add(
                aten.mul.Tensor, add(aten.index.Tensor, weight, [known]), weights
            )
        total = add(aten.sum.default, weights, dtype=wide)
        if get_argument(node, "reduction") == _MEAN:
            loss = add(aten.div.Tensor, loss, total)
        self._replace_results(node, *(add(_convert, x, dtype) for x in (loss, total)))

    def _reduce_loss_apart(self, node: fx.Node) -> None:
        reduce = aten.mean if get_argument(node, "reduction") == _MEAN else aten.sum
        self._replace(node, self._adder(node)(reduce.default, self._unreduced(node)))

    def _scale_gradient_apart(self, node: fx.Node) -> None:
        gradient = get_argument(node, "grad_output")
        if get_argument(node, "reduction") == _MEAN:
            val = node.meta["val"]
            # In float16 the quotient could underflow where the op's product does not.
            if val.dtype == torch.float16 or not self._is_known(val):
                return
            count = self._size(val.numel())
            gradient = self._adder(node)(aten.div.Tensor, gradient, count)
        self._replace(node, self._unreduced(node, grad_output=gradient))

    def _fill_apart(self, node: fx.Node) -> None:
        val, fill = node.meta["val"], get_argument(node, "fill_value")
        if val.layout == torch.strided and not get_argument(node, "pin_memory"):
            args = (
                get_argument(node, "size"),
                _FILLS[op_packet(node)] if fill is None else fill,
            )
            options = {"dtype": val.dtype, "device": val.device}
            self._replace(node, self._adder(node)(aten.full.default, *args, **options))

    def _draw_mask_apart(self, node: fx.Node) -> None:
        add, source = self._adder(node), get_argument(node, "input")
        val, p = source.meta["val"], get_argument(node, "p")
        if (
            [user.args[1] for user in node.users] != [1]
            or "recompute" in node.meta
            or not is_contiguous(val)
            or not self._is_known(val)
            # CUDA's kernel draws in another order for an unaligned input.
            or as_size(val.storage_offset()) != 0
        ):
            return
        shape = [self._size(size) for size in val.shape]
        empty = functools.partial(add, aten.empty.memory_format, device=val.device)
        if is_cpu(val.device):  # This is how its kernel draws.
            like = add(aten.expand.default, empty([], dtype=torch.bool), shape)
            self._replace_results(node, None, add(aten.bernoulli.p, like, 1 - p))
        else:
            node.replace_input_with(source, empty(shape, dtype=val.dtype))


def _copy_lasting_slices(graph: fx.Graph, phases: Phases) -> bool:
    """A slice of a gradient, as a skip connection's, would keep all of it alive."""
    passed = dict(zip(graph.nodes, itertools.accumulate(map(is_costly, graph.nodes))))
    lasting = [
        node
        for node in graph.find_nodes(op="call_function", target=aten.slice.Tensor)
        if node in phases.tangents_closure
        and 0
        < 2 * size_hint(node.meta["val"].numel()) * node.meta["val"].itemsize
        <= storage_bytes(node)
        and all(u.op != "output" and passed[u] > passed[node] + 1 for u in node.users)
    ]
    for node in lasting:
        users = list(node.users)
        with graph.inserting_after(node):
            copy = add_op(graph, node, aten.clone.default, node)
        for user in users:
            user.replace_input_with(node, copy)
    return bool(lasting)


def _redo_compared_reductions(
    graph: fx.Graph, phases: Phases, backend: BackendModel
) -> bool:
    """
    A maximum's backward looks for it among its operand's elements. Rebuilt in other
    tiles, those can differ in the last bit, so it must be taken from them again.
    """
    redone = False
    for node in list(graph.nodes):
        if node.target not in (aten.eq.Tensor, aten.ne.Tensor) or phases.is_required_fw(
            node
        ):
            continue
        for arg, other in itertools.permutations(node.all_input_nodes, 2):
            chain = [arg]
            while is_view(chain[-1]) or chain[-1].target is operator.getitem:
                chain.append(chain[-1].all_input_nodes[0])
            maker, compared = chain[-1], storage_root(other)
            near = (compared, *map(storage_root, compared.all_input_nodes))
            if (
                arg.meta["val"].is_floating_point()
                # A fused operand would not be rounded as its stored maximum is.
                and not (backend.generates_kernels and arg.meta["val"].itemsize < 4)
                and storage_bytes(arg) < storage_bytes(other)
                and is_pure(maker)
                and any(storage_root(x) in near for x in maker.all_input_nodes)
            ):
                copies: dict[fx.Node, fx.Node] = {}
                with graph.inserting_before(node):
                    for link in reversed(chain):
                        copies[link] = graph.node_copy(link, lambda x: copies.get(x, x))
                node.replace_input_with(arg, copies[arg])
                redone = True
    return redone


def decomposed_copy(
    joint_graph: fx.Graph, node_info: NodeInfo, backend: BackendModel, tiling: bool
) -> tuple[fx.Graph, Phases, dict[fx.Node, fx.Node]]:
    """A rewritten copy, its phases, and the copy of each of ``joint_graph``'s nodes."""
    graph = fx.Graph(owning_module=joint_graph.owning_module)
    copies: dict[fx.Node, fx.Node] = {}
    for node in joint_graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    inputs = [copies[node] for node in node_info.inputs]
    sizes = pin_data_sizes(graph, map(copies.__getitem__, node_info.required_fw_nodes))

    def phases_with(early: Iterable[fx.Node] = ()) -> Phases:
        moved = OrderedSet([*sizes, *early])
        return Phases.of_rewritten(graph, joint_graph, node_info, copies, moved)

    rewriter = _Rewriter(graph, [*inputs, *sizes])
    for node in list(graph.nodes):
        if not node._erased and node not in sizes:
            rewriter.rewrite(node)
    gather_row_lookups(graph, rewriter.symbols)
    hoist_slices(graph, bind_symbols(inputs))
    if tiling:
        separate_rows_from_columns(graph)
    if not backend.generates_kernels:
        add_tied_rows(graph)
    for node in reversed(graph.nodes):
        if not node.users and is_pure(node):
            graph.erase_node(node)
    phases = phases_with()
    forward = phases.required_fw_nodes if backend.replays_random_ops else ()
    changes = [
        _redo_compared_reductions(graph, phases, backend),
        _copy_lasting_slices(graph, phases),
        *map(make_replayable, forward),
    ]
    if any(changes):
        phases = phases_with()
    may_differ = tiling or backend.generates_kernels
    compares = may_differ and pin_decisions(graph, phases)
    if tiling and not compares and (early := take_gradients_early(graph, phases)):
        phases = phases_with(early)
    return graph, phases, copies
