"""A joint graph reduced to what memory depends on: ops, and the buffers they touch."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch._functorch._activation_checkpointing.graph.outputs import (
    overwritable_storages,
)
from torch._functorch._activation_checkpointing.graph.recompute_rules import (
    find_unrecomputable,
)
from torch._functorch._activation_checkpointing.graph.rewrites import (
    find_mutated_inputs,
)
from torch._functorch._activation_checkpointing.graph.values import (
    aliased_input,
    EXPECTED_ABSENT,
    IN_PLACE,
    is_checkpointed,
    is_saveable,
    storage_bytes,
)
from torch.fx.experimental.proxy_tensor import is_sym_node
from torch.utils._ordered_set import OrderedSet


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from torch import fx
    from torch._functorch._activation_checkpointing.graph.backend import BackendModel
    from torch._functorch._activation_checkpointing.graph.values import NodeInfo


@dataclass
class Op:
    node: fx.Node
    in_forward: bool
    # True for backward's own ops. Any other op runs there only on demand.
    in_backward: bool
    recomputable: bool
    workspace_bytes: int = 0
    # Fused into its readers: it allocates nothing, and they hold its inputs instead.
    inlined_in_forward: bool = False
    inlined_in_backward: bool = False
    # The last op of its kernel call, if it shares one. It holds its inputs so long.
    kernel_end: int | None = None
    reads: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)


@dataclass
class Buffer:
    # The node to put in the saved set. Views of it are rebuilt for free.
    node: fx.Node
    nbytes: int
    writer: int
    saveable: bool
    # Outputs of either graph, and tangents, live until backward returns.
    held_from_forward: bool = False
    held_from_backward: bool = False
    # Whether what backward gets, if this is saved, is a copy.
    saved_as_copy: bool = False
    readers: list[int] = field(default_factory=list)


class BufferGraph:
    """
    The ops of a joint graph in order, and the buffers that they read and write.

    Ops and buffers refer to each other by index. Inputs were allocated by the
    caller and are no buffers. Views and ``getitem`` are folded into the buffer
    that they refer to.
    """

    def __init__(
        self,
        joint_graph: fx.Graph,
        node_info: NodeInfo,
        backend: BackendModel,
        outputs_dropped: bool = False,
    ) -> None:
        # If so, forward's outputs live until it returns, not until backward does.
        self.outputs_dropped = outputs_dropped
        self._backend = backend
        self.ops: list[Op] = []
        self.buffers: list[Buffer] = []
        self._buffer_of: dict[fx.Node, int] = {}
        self.op_of: dict[fx.Node, int] = {}

        unrecomputable = find_unrecomputable(node_info)
        mutated = find_mutated_inputs(joint_graph, node_info)
        backward_started = False
        for node in joint_graph.nodes:
            if node.op == "output":
                self._hold_outputs(node, node_info)
                break
            in_forward = node_info.is_required_fw(node)
            on_tangent = node in node_info.tangents_closure
            backward_started |= on_tangent and node.op != "placeholder"
            in_backward = not in_forward and (
                backward_started or node_info.is_required_bw(node)
            )
            if node in mutated or backend.copies_input(node):
                self._add_copy_of_input(node)
            elif node.op == "call_function" or on_tangent:
                recomputable = node not in unrecomputable
                self._add(Op(node, in_forward, in_backward, recomputable), on_tangent)

        for op in self.ops:
            op.workspace_bytes = backend.workspace_bytes(op.node)
        for op in self._find_inlined(forward_only=True):
            op.inlined_in_forward = True
        for op in self._find_inlined(forward_only=False):
            op.inlined_in_backward = True
        self._group_kernel_calls(lambda op: op.in_forward)
        self._group_kernel_calls(lambda op: op.in_backward)

    def buffers_of(self, nodes: Iterable[fx.Node]) -> OrderedSet[int]:
        """The buffers that saving ``nodes`` keeps."""
        found = (self._buffer_of.get(node) for node in nodes)
        return OrderedSet(
            index
            for index in found
            if index is not None
            and not self.ops[self.buffers[index].writer].in_backward
        )

    def _group_kernel_calls(self, in_graph: Callable[[Op], bool]) -> None:
        end = None
        for index, op in reversed(list(enumerate(self.ops))):
            if not in_graph(op):
                continue
            if self._backend.shares_kernel_call(op.node):
                op.kernel_end = end = index if end is None else end
            else:
                end = None

    def _find_inlined(self, forward_only: bool) -> Iterator[Op]:
        # For each inlined buffer, its expression: the nodes inside, and those loaded.
        expressions: dict[int, tuple[OrderedSet[fx.Node], OrderedSet[fx.Node]]] = {}

        def readers_of(op: Op) -> list[Op]:
            found = (self.ops[i] for w in op.writes for i in self.buffers[w].readers)
            return [reader for reader in found if reader.in_forward or not forward_only]

        for op in self.ops:
            if len(op.writes) != 1 or (forward_only and not op.in_forward):
                continue
            result = self.buffers[op.writes[0]]
            if result.held_from_forward if forward_only else result.held_from_backward:
                continue
            inside: OrderedSet[fx.Node] = OrderedSet([op.node])
            loaded: OrderedSet[fx.Node] = OrderedSet()
            for arg in op.node.all_input_nodes:
                if expression := expressions.get(self._buffer_of.get(arg, -1)):
                    inside |= expression[0]
                    loaded |= expression[1]
                elif isinstance(arg.meta.get("val"), torch.Tensor):
                    loaded.add(arg)
            if self._backend.is_computed_once(op.node):
                if sum(len(readers_of(reader)) for reader in readers_of(op)) > 1:
                    continue
            readers = [reader.node for reader in readers_of(op)]
            if self._backend.is_inlined(op.node, readers, inside, len(loaded)):
                expressions[op.writes[0]] = inside, loaded
                yield op

    def _add(self, op: Op, on_tangent: bool) -> None:
        node = op.node
        shares_storage = op.recomputable and not self._backend.copies_view(node)
        source = aliased_input(node) if shares_storage else None
        if IN_PLACE in node.meta:
            source = node.all_input_nodes[0]
        if source is not None:
            if source in self._buffer_of:
                self._buffer_of[node] = self._buffer_of[source]
            # A view in backward is where the recomputation of its base is placed.
            if op.in_backward:
                self.op_of[node] = self._add_op(op)
            return
        parent = node.args[0] if node.target is operator.getitem else None
        if parent in self.op_of:
            writer = self.op_of[node] = self.op_of[parent]
        else:
            writer = self.op_of[node] = self._add_op(op)
        if isinstance(node.meta.get("val"), (tuple, list, dict)):
            return
        saveable = (
            is_saveable(node)
            and not is_checkpointed(node)
            and (self.ops[writer].in_forward or (is_sym_node(node) and not on_tangent))
        )
        nbytes = 0 if node.meta.get(EXPECTED_ABSENT) else storage_bytes(node)
        buffer = self._add_buffer(Buffer(node, nbytes, writer, saveable))
        buffer.held_from_backward = node.op == "placeholder"

    def _add_copy_of_input(self, node: fx.Node) -> None:
        # Forward makes the copy, and backward has nothing to make it from again.
        writer = self._add_op(Op(node, True, False, recomputable=False))
        self._add_buffer(Buffer(node, storage_bytes(node), writer, saveable=True))

    def _add_op(self, op: Op) -> int:
        index = len(self.ops)
        self.ops.append(op)
        sources = (self._buffer_of.get(arg) for arg in op.node.all_input_nodes)
        op.reads = [source for source in OrderedSet(sources) if source is not None]
        for source in op.reads:
            self.buffers[source].readers.append(index)
        return index

    def _add_buffer(self, buffer: Buffer) -> Buffer:
        self._buffer_of[buffer.node] = len(self.buffers)
        self.ops[buffer.writer].writes.append(len(self.buffers))
        self.buffers.append(buffer)
        return buffer

    def _hold_outputs(self, output: fx.Node, node_info: NodeInfo) -> None:
        for node in output.all_input_nodes:
            if node not in self._buffer_of:
                continue
            buffer = self.buffers[self._buffer_of[node]]
            if node_info.is_required_bw(node):
                buffer.held_from_backward = True
            elif buffer.node.op != "placeholder":
                buffer.held_from_forward = True
        for node in overwritable_storages(output.graph):
            if node in self._buffer_of:
                self.buffers[self._buffer_of[node]].saved_as_copy = True
