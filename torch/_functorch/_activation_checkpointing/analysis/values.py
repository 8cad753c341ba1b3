"""What a set of saved values means on a joint graph: its bytes and its recompute."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple, Protocol, TYPE_CHECKING

import torch
from torch import fx
from torch._guards import TracingContext
from torch.utils._ordered_set import OrderedSet
from torch.utils.checkpoint import CheckpointPolicy
from ..compat import size_hint


if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator


class NodeInfo(Protocol):
    """The partitioner's division of a joint graph into forward and backward."""

    inputs: list[fx.Node]
    _required_fw_nodes: OrderedSet[fx.Node]
    required_bw_nodes: OrderedSet[fx.Node]
    tangents_closure: OrderedSet[fx.Node]
    unclaimed_nodes: OrderedSet[fx.Node]
    fw_order: dict[fx.Node, int]

    @property
    def required_fw_nodes(self) -> list[fx.Node]: ...

    def is_required_fw(self, n: fx.Node) -> bool: ...

    def is_required_bw(self, n: fx.Node) -> bool: ...


# Keys in the meta of a tiled graph's nodes: the ``Loop`` of a node that runs in tiles, and
# the ops of forward that a node runs, for the first time or again.
LOOP = "runs_in_tiles"
STANDS_FOR = "runs_forward_ops"
# A key in the meta of an op of backward that forward runs: whether backward reads it.
EARLY = "runs_in_forward_for_backward"
# A key in the meta of an op of backward that will overwrite its first operand.
IN_PLACE = "overwrites_first_operand"
# A key in the meta of a tangent that backward can do without: whether it likely must.
EXPECTED_ABSENT = "tangent_expected_absent"
# A key in the meta of an op of forward whose very results a decision rests on.
DECIDES = "is_compared_or_chooses"
# A key in the meta of an input that may change in place between forward and backward.
CHANGED_NEXT = "changed_after_the_graph"
# A key in the meta of an input that is a parameter: whether it gets a gradient.
PARAMETER = "is_trained_parameter"


def is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def storage_bytes(node: fx.Node) -> int:
    """Bytes that ``node``'s tensor keeps alive; 0 for any other value."""
    val = node.meta.get("val")
    if not isinstance(val, torch.Tensor):
        return 0
    if val.layout == torch.strided and node.op != "placeholder":
        return size_hint(val.untyped_storage().nbytes())
    return size_hint(val.numel()) * val.element_size()


def aliased_input(node: fx.Node) -> fx.Node | None:
    """The input whose storage ``node`` shares, for views and in-place ops."""
    source = node.args[0] if node.args else None
    if not isinstance(source, fx.Node):
        return None
    if node.target is operator.getitem:
        return source if aliased_input(source) else None
    if isinstance(node.target, torch._ops.OpOverload) and (
        node.target is torch.ops.aten._unsafe_view.default
        or any(result.alias_info for result in node.target._schema.returns)
    ):
        return source
    return None


def is_view(node: fx.Node) -> bool:
    """Whether ``node`` shares an input's storage, and does not write to it."""
    schema = getattr(node.target, "_schema", None)
    return aliased_input(node) is not None and not (schema and schema.is_mutable)


def bodies_of(node: fx.Node) -> list[fx.GraphModule]:
    """The graphs that a higher-order op runs."""
    owner = node.graph.owning_module
    if owner is None or not isinstance(node.target, torch._ops.HigherOrderOperator):
        return []
    named = (arg for arg in node.all_input_nodes if arg.op == "get_attr")
    found = (operator.attrgetter(str(arg.target))(owner) for arg in named)
    return [body for body in found if isinstance(body, fx.GraphModule)]


def in_region(node: fx.Node) -> tuple[fx.Node, dict[fx.Node, Any]] | None:
    """For a result of a nested compile region: its node there, and the inputs' operands."""
    call: Any = node.args[0] if node.target is operator.getitem else None
    if getattr(call, "target", None) is not torch.ops.higher_order.invoke_subgraph:
        return None
    for body in bodies_of(call):
        result = body.graph.output_node().args[0][node.args[1]]  # type: ignore[index]
        inputs = body.graph.find_nodes(op="placeholder")
        if isinstance(result, fx.Node) and is_tensor(result):
            return result, dict(zip(inputs, call.args[2:]))
    return None


def passed_through(node: fx.Node) -> fx.Node | None:
    """The operand of a nested compile region that it hands back as ``node``, to save."""
    if found := in_region(node):
        return found[1].get(storage_root(found[0]))
    return None


def is_body(graph: fx.Graph) -> bool:
    """Whether a higher-order op runs ``graph``. AOTAutograd describes only its own."""
    ends = (*graph.find_nodes(op="placeholder"), graph.output_node())
    return TracingContext.try_get() is not None and all(
        "desc" not in node.meta for node in ends
    )


def storage_root(node: fx.Node) -> fx.Node:
    """The node that allocated ``node``'s storage."""
    while source := aliased_input(node) or passed_through(node):
        node = source
    return node


def is_checkpointed(node: fx.Node) -> bool:
    """Whether ``checkpoint`` or its policy asks for ``node`` to be recomputed."""
    return node.op != "placeholder" and node.meta.get("recompute") in (
        CheckpointPolicy.MUST_RECOMPUTE,
        CheckpointPolicy.PREFER_RECOMPUTE,
    )


def is_pinned_to_forward(node: fx.Node) -> bool:
    """Whether ``node`` is tagged to run in forward, or is an in-place op there."""
    tag = node.meta.get("partitioner_tag")
    return tag == "must_be_in_forward" or (
        tag not in ("is_backward", "must_be_in_backward")
        and isinstance(node.target, torch._ops.OpOverload)
        and node.target._schema.is_mutable
    )


def is_saveable(node: fx.Node) -> bool:
    """Whether forward can hand ``node``'s value to backward."""
    return not isinstance(
        node.meta.get("val"),
        (tuple, list, dict, torch.SymFloat, torch.device, type(None)),
    )


def nested_nodes(node: fx.Node) -> Iterator[fx.Node]:
    """``node`` and, for a higher-order op, the nodes of its bodies at any depth."""
    yield node
    if loop := node.meta.get(LOOP):
        yield from loop.ops
        return
    for body in bodies_of(node):
        for inner in body.graph.nodes:
            yield from nested_nodes(inner)


def forward_ops(node: fx.Node, node_info: NodeInfo) -> tuple[fx.Node, ...]:
    """The ops of forward that run when ``node`` does."""
    return node.meta.get(STANDS_FOR, (node,) if node_info.is_required_fw(node) else ())


def get_argument(node: fx.Node, name: str) -> Any:
    """An operator's argument or its default; None if the schema has no such name."""
    if isinstance(node.target, torch._ops.OpOverload):
        for index, argument in enumerate(node.target._schema.arguments):
            if argument.name == name:
                if index < len(node.args):
                    return node.args[index]
                return node.kwargs.get(name, argument.default_value)
    return None


class BackwardNeeds(NamedTuple):
    # The saved values and graph inputs that backward reads.
    saved: list[fx.Node]
    # Every node that backward runs, recomputed or its own.
    computed: OrderedSet[fx.Node]


def backward_needs(node_info: NodeInfo, saved: Iterable[fx.Node]) -> BackwardNeeds:
    """
    Walk back from the gradients until every path ends in ``saved`` or an input.

    Any set of forward values is therefore a plan: what is missing gets
    recomputed, and what is never reached is not kept.
    """
    available = OrderedSet([*saved, *node_info.inputs])
    used: OrderedSet[fx.Node] = OrderedSet()
    computed: OrderedSet[fx.Node] = OrderedSet()
    stack = [node for node in node_info.required_bw_nodes if node.op != "output"]
    while stack:
        node = stack.pop()
        if node in available:
            used.add(node)
        elif node not in computed:
            computed.add(node)
            stack.extend(node.all_input_nodes)
    return BackwardNeeds(sorted(used), computed)
