"""
Rewrites of a joint graph that give the partitioner something cheap and safe to
save. None of them changes a value that the graph computes.
"""

from __future__ import annotations

import operator
from typing import Any, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch._aot_autograd.descriptors import (
    InputMutationAOTOutput,
    SubclassGetAttrAOTInput,
    SubclassGetAttrAOTOutput,
)
from torch._guards import detect_fake_mode
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch.utils._ordered_set import OrderedSet
from torch.utils._python_dispatch import _disable_current_modes
from ..analysis.sizes import SIZE_OPS
from ..analysis.values import (
    backward_needs,
    CHANGED_NEXT,
    get_argument,
    in_region,
    is_pinned_to_forward,
    passed_through,
    storage_root,
)


if TYPE_CHECKING:
    from collections.abc import Callable

    from ..analysis.values import NodeInfo


aten = torch.ops.aten
_convert = torch.ops.prims.convert_element_type.default

_PROVENANCE = ("stack_trace", "nn_module_stack", "custom", "partitioner_tag")


def add_op(
    graph: fx.Graph,
    like: fx.Node,
    target: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> fx.Node:
    """Add a node at the insertion point, with its value and the provenance of ``like``."""
    node = graph.call_function(target, args, kwargs)
    values: Any = fx.map_arg((args, kwargs), lambda arg: arg.meta["val"])
    fake_mode: Any = detect_fake_mode((values, like.meta["val"]))
    with fake_mode, torch.no_grad(), torch._C._DisableAutocast():
        with enable_python_dispatcher():
            val = node.meta["val"] = target(*values[0], **values[1])
    if isinstance(val, torch.Tensor):
        node.meta["tensor_meta"] = _extract_tensor_metadata(val)
    node.meta.update({key: like.meta[key] for key in _PROVENANCE if key in like.meta})
    return node


def add_draw(node: fx.Node, saver: Any, args: Any, state_val: torch.Tensor) -> fx.Node:
    """Add before ``node`` a run of its op under ``saver``. Return the state that it saves."""
    with node.graph.inserting_before(node):
        draw = node.graph.call_function(saver, args, node.kwargs)
        state = node.graph.call_function(operator.getitem, (draw, 0))
    draw.meta = {**node.meta, "val": (state_val, node.meta["val"])}
    draw.meta.pop("tensor_meta", None)
    state.meta["val"] = state_val
    return state


def _insert_after(anchor: fx.Node, target: Callable[..., Any], *args: Any) -> fx.Node:
    with anchor.graph.inserting_after(anchor):
        return add_op(anchor.graph, anchor, target, *args)


def _expose_dropout_mask(dropout: fx.Node) -> list[fx.Node]:
    results = {user.args[1]: user for user in dropout.users}
    p = get_argument(dropout, "p")
    if (
        0 not in results
        or not isinstance(p, (int, float))
        or get_argument(dropout, "train") is False
    ):
        return []
    output = results[0]
    mask = results.get(1) or _insert_after(dropout, operator.getitem, dropout, 1)
    dropout.append(mask)
    masked = _insert_after(mask, aten.mul.Tensor, dropout.args[0], mask)
    scale = 0.0 if p == 1 else 1 / (1 - p)
    result = output.meta["val"]
    if result.device.type == "cpu":  # Its kernel rounds the scale to the dtype.
        with _disable_current_modes():
            scale = torch.tensor(scale, dtype=result.dtype, device="cpu").item()
    # Edited in place, so that a plan which saves the output stays valid.
    output.target = aten.mul.Tensor
    output.args = (masked, scale)
    return [mask, masked]


def _expose_bernoulli_mask(draw: fx.Node) -> list[fx.Node]:
    dtype = draw.meta["val"].dtype
    users = list(draw.users)
    if dtype == torch.bool or all(
        user.target is _convert and user.args[1] == torch.bool for user in users
    ):
        return []
    mask = _insert_after(draw, _convert, draw, torch.bool)
    widened = _insert_after(mask, _convert, mask, dtype)
    for user in users:
        user.replace_input_with(draw, widened)
    return [mask, widened]


def expose_random_masks(joint_graph: fx.Graph, node_info: NodeInfo) -> bool:
    """
    Derive the results of dropout and ``bernoulli`` from a boolean mask.

    A random op is never rerun, so whatever backward needs of it is saved. After
    this rewrite that is one byte per element, not the result as well.
    ``node_info`` is updated in place. Return whether anything changed, which on a
    second call it does not.
    """
    added: list[fx.Node] = []
    for node in node_info.required_fw_nodes:
        if "recompute" in node.meta:  # The user's policy decides.
            continue
        if node.target is aten.native_dropout.default:
            added += _expose_dropout_mask(node)
        elif getattr(node.target, "overloadpacket", None) is aten.bernoulli:
            added += _expose_bernoulli_mask(node)
    _add_to_forward(joint_graph, node_info, added)
    return bool(added)


def read_sizes_early(joint_graph: fx.Graph, node_info: NodeInfo) -> bool:
    """
    Read a size that backward needs as soon as its tensor exists. Left where it was
    traced, the read would keep the tensor alive until then, or have it recomputed.
    """
    moved = [
        node
        for node in joint_graph.nodes
        if getattr(node.target, "overloadpacket", None) in SIZE_OPS
        and node_info.is_required_fw(tensor := node.all_input_nodes[0])
        and tensor.op != "placeholder"
        and not node_info.is_required_bw(node)
        and "recompute" not in node.meta
    ]
    for node in moved:
        node.all_input_nodes[0].append(node)
    _add_to_forward(joint_graph, node_info, moved)
    return bool(moved)


def bypass_regions(joint_graph: fx.Graph, node_info: NodeInfo) -> None:
    """
    Take what a nested compile region only hands back, such as a transposed weight, from
    the region's operand. Backward then need not run the region to get it.
    """
    added = []

    def outside(inner: fx.Node, known: dict[fx.Node, Any]) -> Any:
        if inner not in known:
            known[inner] = joint_graph.node_copy(inner, lambda x: outside(x, known))
            known[inner].meta.pop("recompute", None)
            added.append(known[inner])
        return known[inner]

    for node in node_info.required_fw_nodes:
        if passed_through(node) and (found := in_region(node)):
            with joint_graph.inserting_before(node):
                source = outside(*found)
            # Edited in place, so that a plan which saves it stays valid.
            node.target, node.args = aten.alias.default, (source,)
    _add_to_forward(joint_graph, node_info, added)


def restore_tuple_values(joint_graph: fx.Graph) -> None:
    """A pass may leave an op with several results no value. Its results have theirs."""
    for node in joint_graph.nodes:
        if node.op == "call_function" and "val" not in node.meta and node.users:
            if all(user.target is operator.getitem for user in node.users):
                known = {user.args[1]: user.meta.get("val") for user in node.users}
                node.meta["val"] = tuple(map(known.get, range(max(known) + 1)))


def _add_to_forward(
    joint_graph: fx.Graph, node_info: NodeInfo, added: list[fx.Node]
) -> None:
    if not added:
        return
    for node in added:
        node_info._required_fw_nodes.add(node)
        node_info.unclaimed_nodes.discard(node)
    for node in sorted(added, reverse=True):
        node.dist_from_bw = min(  # type: ignore[attr-defined]
            [int(1e9), *(getattr(user, "dist_from_bw", 0) + 1 for user in node.users)]
        )
    forward = filter(node_info.is_required_fw, joint_graph.nodes)
    node_info.fw_order = {node: order for order, node in enumerate(forward)}
    vars(node_info).pop("required_fw_nodes", None)  # A cached_property.


def _mutated_input_desc(output_desc: Any) -> Any:
    if isinstance(output_desc, InputMutationAOTOutput):
        return output_desc.mutated_input
    if isinstance(output_desc, SubclassGetAttrAOTOutput):
        if base := _mutated_input_desc(output_desc.base):
            return SubclassGetAttrAOTInput(base, output_desc.attr)
    return None


def _is_written_by(node: fx.Node, user: fx.Node) -> bool:
    return (
        isinstance(user.target, torch._ops.OpOverload)
        and user.target._schema.is_mutable
        and any(node is written for written in pytree.tree_leaves(user.args[:1]))
    )


def find_mutated_inputs(
    joint_graph: fx.Graph, node_info: NodeInfo
) -> OrderedSet[fx.Node]:
    """
    The inputs that hold other data once forward has returned.

    The joint graph is functional, so each read of an input means its old value.
    The write is a trailing ``copy_``, or is left to AOTAutograd's epilogue.
    """
    output_descs = joint_graph.output_node().meta.get("desc") or ()
    in_epilogue = list(filter(None, map(_mutated_input_desc, output_descs)))
    return OrderedSet(
        node
        for node in node_info.inputs
        if node.meta.get("desc") in in_epilogue
        or CHANGED_NEXT in node.meta
        or any(
            _is_written_by(node, user) and is_pinned_to_forward(user)
            for user in node.users
        )
    )


def snapshot_mutated_inputs(
    joint_graph: fx.Graph, node_info: NodeInfo, saved: list[fx.Node]
) -> list[fx.Node]:
    """Make backward read a copy wherever it would read a mutated input."""
    mutated = find_mutated_inputs(joint_graph, node_info)
    if not mutated:
        return saved
    needs = backward_needs(node_info, saved)
    last_input = joint_graph.find_nodes(op="placeholder")[-1]
    snapshots = []
    for node in needs.saved:
        if storage_root(node) not in mutated:
            continue
        readers = [
            user
            for user in node.users
            if user in needs.computed and not _is_written_by(node, user)
        ]
        if readers:
            anchor = last_input if node.op == "placeholder" else node
            snapshot = _insert_after(anchor, aten.clone.default, node)
            for reader in readers:
                reader.replace_input_with(node, snapshot)
            snapshots.append(snapshot)
    if not snapshots:
        return saved
    return backward_needs(node_info, saved + snapshots).saved
