"""Reduces a joint graph to its ops and buffers."""

from __future__ import annotations

import operator
from typing import Any, TYPE_CHECKING

import torch
from torch.fx.experimental.proxy_tensor import is_sym_node
from torch.utils._ordered_set import OrderedSet
from ..analysis.ops import tensor_bytes, tensors_of
from ..analysis.phases import Phases
from ..analysis.values import (
    aliased_input,
    bodies_of,
    EXPECTED_ABSENT,
    IN_PLACE,
    is_checkpointed,
    is_saveable,
    is_tensor,
    LOOP,
    passed_through,
    storage_bytes,
)
from ..safety.outputs import overwritable_storages
from ..safety.recompute_rules import find_unrecomputable
from ..safety.rewrites import find_mutated_inputs
from .liveness import LivenessModel
from .records import Buffer, Op, OpsAndBuffers, SavedCopy
from .reuse import find_overwritten


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from torch import fx
    from ..analysis.values import NodeInfo
    from .backend import BackendModel


def _unread_bytes(node: fx.Node) -> int:
    """An op makes all of its results, and those that nothing reads are freed at once."""
    results = node.meta.get("val")
    if not isinstance(results, (tuple, list)) or aliased_input(node):
        return 0
    if bodies_of(node) or any(
        user.target is not operator.getitem for user in node.users
    ):
        return 0
    read = [user.args[1] for user in node.users]
    unread = (x for i, x in enumerate(results) if i not in read and torch.is_tensor(x))
    return sum(map(tensor_bytes, unread))


def _run_order(
    graph: fx.Graph, node_info: NodeInfo, backend: BackendModel, keeps_order: bool
) -> Iterator[fx.Node]:
    before = {
        later: node
        for node, later in (() if keeps_order else backend.delayed(graph))
        if node_info.is_required_fw(node) == node_info.is_required_fw(later)
    }
    delayed = OrderedSet(before.values())
    for node in graph.nodes:
        if node in before:
            yield before[node]
        if node not in delayed:
            yield node


class BufferGraph(OpsAndBuffers):
    """The ops and buffers of a joint graph, as ``backend`` would run and allocate them."""

    def __init__(
        self,
        joint_graph: fx.Graph,
        node_info: NodeInfo,
        backend: BackendModel,
        outputs_dropped: bool = False,
        keeps_order: bool = True,
    ) -> None:
        super().__init__(outputs_dropped, backend.reuses_saved)
        self._backend, self._keeps_order = backend, keeps_order
        self._body_bytes: dict[tuple[fx.GraphModule, tuple[int, ...]], int] = {}

        unrecomputable = find_unrecomputable(node_info)
        mutated = find_mutated_inputs(joint_graph, node_info)
        backward_started = False
        for node in _run_order(joint_graph, node_info, backend, keeps_order):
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
                self._add_copy_of_input(node, storage_bytes(node))
            elif node.op == "placeholder" and in_forward and self._is_quantized(node):
                self._add_copy_of_input(node, 0)
            elif node.op == "call_function" or on_tangent:
                recomputable = node not in unrecomputable
                self._add(Op(node, in_forward, in_backward, recomputable), on_tangent)

        for op in self.ops:
            op.workspace_bytes = self._workspace_bytes(op.node)
        for op in self._find_inlined(forward_only=True):
            op.inlined_in_forward = True
        for op in self._find_inlined(forward_only=False):
            op.inlined_in_backward = True
        self._group_kernel_calls(lambda op: op.in_forward)
        self._group_kernel_calls(lambda op: op.in_backward)
        if backend.generates_kernels:
            self._find_runs()
            find_overwritten(self.ops, self.buffers, self.buffer_of, backend)
        for buffer in self.buffers:
            if buffer.saveable and self._is_quantized(buffer.node):
                buffer.saved_copy = self._quantized(buffer)
        self.num_devices = self._assign_devices()

    def _workspace_bytes(self, node: fx.Node) -> int:
        own = self._backend.workspace_bytes(node) + _unread_bytes(node)
        if LOOP in node.meta or not (bodies := bodies_of(node)):
            return own
        freed = tuple(self._freed_operands(node))
        for body in bodies:
            if (body, freed) not in self._body_bytes:
                nbytes = peak_of_body(body.graph, self._backend, freed)
                self._body_bytes[body, freed] = nbytes
        running = max(self._body_bytes[body, freed] for body in bodies)
        ops = torch.ops.higher_order
        if node.target not in (ops.invoke_subgraph, ops.cond):
            return own + running
        # The body runs once, and its results are the op's.
        made = (user for user in node.users if not passed_through(user))
        return own + max(running - sum(map(storage_bytes, made)), 0)

    def _freed_operands(self, node: fx.Node) -> Iterator[int]:
        """The places of the operands that a region of backward is the last to read."""
        if not self._backend.regions_free_operands:
            return
        is_region = node.target is torch.ops.higher_order.invoke_subgraph
        if not (is_region and self.ops[own := self.op_of[node]].in_backward):
            return
        operands: Any = node.args[2:]
        found = [self._buffer_of.get(operand) for operand in operands]
        for place, index in enumerate(found):
            if index is None or found.count(index) > 1:
                continue
            buffer = self.buffers[index]
            if buffer.nbytes and not buffer.is_held and buffer.readers[-1] == own:
                yield place

    def _is_quantized(self, node: fx.Node) -> bool:
        quantizes = self._backend.quantizes
        return quantizes is not None and is_tensor(node) and quantizes(node)

    def _quantized(self, buffer: Buffer) -> SavedCopy:
        backend, val = self._backend, buffer.node.meta["val"]
        numel = tensor_bytes(val) // val.element_size()
        readers = (self.ops[i] for i in buffer.readers if not self.ops[i].in_forward)
        if backend.generates_kernels:
            return SavedCopy(
                numel, not all(backend.is_fusible(r.node) for r in readers)
            )
        # It is scaled and clamped in float32, and divided by the scale again.
        scaled = backend.quantizes_with_scale
        return SavedCopy(numel, True, 8 * numel * scaled, tensor_bytes(val) * scaled)

    def _assign_devices(self) -> int:
        def device_of(node: fx.Node) -> torch.device | None:
            return next((result.device for result in tensors_of(node)), None)

        devices = OrderedSet(filter(None, (device_of(b.node) for b in self.buffers)))
        if len(devices) < 2:
            return 1
        counted = [x for x in devices if x.type not in ("cpu", "meta")] or list(devices)
        indices = {device: index for index, device in enumerate(counted)}
        for buffer in self.buffers:
            buffer.device_index = indices.get(device := device_of(buffer.node), 0)  # type: ignore[arg-type]
            if device not in indices:
                buffer.nbytes, buffer.saved_copy = 0, None
        for op in self.ops:
            op.device_index = indices.get(device := device_of(op.node), 0)  # type: ignore[arg-type]
            op.workspace_bytes *= device in indices
        return len(indices)

    def _group_kernel_calls(self, in_graph: Callable[[Op], bool]) -> None:
        end = None
        for index, op in reversed(list(enumerate(self.ops))):
            if not in_graph(op):
                continue
            if self._backend.shares_kernel_call(op.node):
                op.kernel_end = end = index if end is None else end
            else:
                end = None

    def _find_runs(self) -> None:
        end = None
        for index, op in reversed(list(enumerate(self.ops))):
            op.joins_run = not op.in_backward and self._backend.joins_run(op.node)
            if op.in_backward and self._backend.ends_run(op.node):
                end = None
            elif op.in_backward:
                op.run_end = end = index if end is None else end

    def _find_inlined(self, forward_only: bool) -> Iterator[Op]:
        # For each inlined buffer, its expression: the nodes inside, and those loaded.
        expressions: dict[int, tuple[OrderedSet[fx.Node], OrderedSet[fx.Node]]] = {}

        def readers_of(op: Op) -> list[Op]:
            found = (self.ops[i] for w in op.writes for i in self.buffers[w].readers)
            return [reader for reader in found if reader.in_forward or not forward_only]

        stored: OrderedSet[fx.Node] = OrderedSet()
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
                mask = self._backend.mask_of(op.node)
                made = [self.ops[self.op_of[mask]]] if mask else readers_of(op)
                if self._keeps_order:
                    stored.add(mask or op.node)
                elif sum(len(readers_of(reader)) for reader in made) > 1:
                    stored.add(op.node)
            if op.node in stored:
                continue
            readers = [reader.node for reader in readers_of(op)]
            if self._backend.is_inlined(op.node, readers, inside, len(loaded)):
                expressions[op.writes[0]] = inside, loaded
                yield op

    def _add(self, op: Op, on_tangent: bool) -> None:
        node = op.node
        shares_storage = op.recomputable and not self._backend.copies_view(node)
        source = passed_through(node) or (
            aliased_input(node) if shares_storage else None
        )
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

    def _add_copy_of_input(self, node: fx.Node, nbytes: int) -> None:
        # Forward makes the copy, and backward has nothing to make it from again.
        writer = self._add_op(Op(node, True, False, recomputable=False))
        self._add_buffer(Buffer(node, nbytes, writer, saveable=True))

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
                buffer = self.buffers[self._buffer_of[node]]
                buffer.saved_copy = SavedCopy(buffer.nbytes)


def model_of_body(graph: fx.Graph, backend: BackendModel) -> LivenessModel:
    inputs, results = graph.find_nodes(op="placeholder"), graph.output_node()
    phases = Phases(graph, inputs, results.all_input_nodes)
    return LivenessModel(BufferGraph(graph, phases, backend.using(quantizes=None)), [])


def peak_of_body(
    graph: fx.Graph, backend: BackendModel, freed: Iterable[int] = ()
) -> int:
    """
    The most that one run of a higher-order op's body adds to the live bytes, if it
    frees the operands at the places ``freed``.
    """
    inputs, model = graph.find_nodes(op="placeholder"), model_of_body(graph, backend)
    model.free_inputs(OrderedSet(inputs[place] for place in freed))
    return model.peak_bytes()
