"""
Finds the buffers that a compiler's kernels overwrite with their results, or leave out.

An elementwise kernel may write each element where it has just read one, if nothing
reads that buffer afterwards. Whether anything does depends on the plan, so this names
only the kernel that could. The liveness model decides whether it comes last.
"""

from __future__ import annotations

from itertools import accumulate
from typing import TYPE_CHECKING

import torch
from ..analysis.ops import is_contiguous, is_pointwise, op_packet, tensor_bytes
from ..analysis.phases import closure
from ..analysis.sizes import dim_order, shape_of
from ..analysis.values import is_tensor, is_view
from ..compat import size_hint


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx
    from .backend import BackendModel
    from .records import Buffer, Op


def _maps_elements(node: fx.Node) -> bool:
    return is_pointwise(node) or op_packet(node) is torch.ops.prims.convert_element_type


def _lines_up(operand: fx.Node, result: fx.Node) -> bool:
    """Whether both have their elements in the same order in memory."""
    return (
        is_tensor(operand)
        and shape_of(operand) == shape_of(result)
        and dim_order(operand.meta["val"]) == dim_order(result.meta["val"])
        and (not is_view(operand) or is_contiguous(operand.meta["val"]))
    )


def _reads_flat(node: fx.Node, reader: fx.Node) -> bool:
    """Whether ``reader`` walks as many elements as ``node`` has, and all in a row."""
    nodes = filter(is_tensor, (node, reader, *reader.all_input_nodes))
    values = [x.meta["val"] for x in nodes]
    return all(map(is_contiguous, values)) and (
        len({size_hint(value.numel()) for value in values}) == 1
    )


class _Phase:
    def __init__(
        self,
        ops: list[Op],
        buffers: list[Buffer],
        buffer_of: Callable[[fx.Node], int | None],
        backend: BackendModel,
        forward: bool,
    ) -> None:
        self.ops, self.buffers, self.buffer_of = ops, buffers, buffer_of
        self.backend, self.forward = backend, forward
        self.inlined = [
            op.inlined_in_forward if forward else op.inlined_in_backward for op in ops
        ]
        # Results that a kernel stores, but only for the row that it is working on.
        self.by_row: set[int] = set()
        # Results that join a loop of another shape. That then overwrites none of their
        # operands.
        self.reshaped: set[int] = set()
        # Kernels of one run may be fused, and then read their operands side by side.
        self.run_of = list(accumulate(int(backend.ends_run(op.node)) for op in ops))

    def _aligned_loads(self, node: fx.Node) -> list[int]:
        """The buffers that ``node``'s kernel reads only at the place that it writes."""
        loads: dict[int, bool] = {}
        stack, seen = [(node, True)], {(node, True)}
        while stack:
            reader, in_step = stack.pop()
            for operand in reader.all_input_nodes:
                if (index := self.buffer_of(operand)) is None:
                    continue
                buffer = self.buffers[index]
                aligned = (
                    in_step
                    and _maps_elements(reader)
                    and _lines_up(operand, reader)
                    and buffer.nbytes == tensor_bytes(operand.meta["val"])
                )
                aligned &= buffer.writer not in self.reshaped
                if not self.inlined[buffer.writer]:
                    loads[index] = aligned and loads.get(index, True)
                elif buffer.writer in self.by_row:
                    continue
                elif (inner := (buffer.node, aligned)) not in seen:
                    seen.add(inner)
                    stack.append(inner)
        return [index for index, aligned in loads.items() if aligned]

    def _is_last_reader(self, index: int, buffer: int) -> bool:
        ops, buffers = self.ops, self.buffers

        def alike(readers: list[int]) -> list[int]:
            return [i for i in readers if ops[i].in_forward == ops[index].in_forward]

        def onward(i: int) -> list[int]:
            return alike(buffers[ops[i].writes[0]].readers) if self.inlined[i] else []

        def back(i: int) -> list[int]:
            writers = (buffers[source].writer for source in ops[i].reads)
            return [w for w in writers if self.run_of[w] == self.run_of[index]]

        others = [
            i
            for i in closure(alike(buffers[buffer].readers), onward)
            if i != index and ops[i].writes and not self.inlined[i]
        ]
        if any(i > index for i in others):
            return False
        beside = [
            i
            for i in others
            if self.run_of[i] == self.run_of[index]
            and not self.backend.loops_differ(ops[i].node, ops[index].node)
        ]
        return not beside or closure([index], back).issuperset(beside)

    def _readers(self, index: int) -> list[int]:
        found = self.buffers[self.ops[index].writes[0]].readers
        return [i for i in found if self.ops[i].in_forward or not self.forward]

    def _is_kept_by_row(self, index: int) -> bool:
        readers = self._readers(index)
        return all(
            self.run_of[i] == self.run_of[index] for i in readers
        ) and self.backend.is_kept_by_row(
            self.ops[index].node, [self.ops[i].node for i in readers]
        )

    def _draws_beside_reductions(self) -> set[fx.Node]:
        """Random numbers and masks whose readers may join a loop over rows instead."""
        backend = self.backend
        placed = [(op.node, run) for op, run in zip(self.ops, self.run_of)]
        runs = {run for node, run in placed if backend.is_reduction(node)}
        return {
            backend.mask_of(node) or node
            for node, run in placed
            if backend.is_computed_once(node) and run in runs
        }

    def leave_out_locals(self) -> None:
        """A result needs no buffer if one loop holds all of its readers."""
        ops = self.ops
        loop_of = list(
            accumulate(
                int(not (_maps_elements(o.node) or is_view(o.node))) for o in ops
            )
        )

        def onward(i: int) -> list[int]:
            return self._readers(i) if self.inlined[i] else []

        unfused = self._draws_beside_reductions()
        for index, op in reversed(list(enumerate(ops))):
            is_loop = _maps_elements(op.node) or self.backend.is_computed_once(op.node)
            if self.inlined[index] or op.node in unfused or not (op.writes and is_loop):
                continue
            result = self.buffers[op.writes[0]]
            if result.held_from_forward if self.forward else result.held_from_backward:
                continue
            if self.forward and self._is_kept_by_row(index):
                self.inlined[index] = True
                self.by_row.add(index)
                continue
            readers = closure(self._readers(index), onward)
            self.inlined[index] = bool(readers) and all(
                loop_of[i] == loop_of[index]
                and ops[i].in_forward == op.in_forward
                and self._is_in_step(op.node, ops[i].node)
                for i in readers
            )
            nodes = (ops[i].node for i in readers)
            if self.inlined[index] and not all(_lines_up(op.node, x) for x in nodes):
                self.reshaped.add(index)

    def _is_in_step(self, node: fx.Node, reader: fx.Node) -> bool:
        if _maps_elements(reader) and _lines_up(node, reader):
            return True
        return (
            self.backend.fuses_across_reshapes(node)
            and (_maps_elements(reader) or is_view(reader))
            and _reads_flat(node, reader)
        )

    def overwritten(self, index: int) -> list[int]:
        op = self.ops[index]

        def is_free(buffer: int) -> bool:
            is_held = self.buffers[buffer].is_held
            return not is_held and self._is_last_reader(index, buffer)

        if self.inlined[index] or not (op.in_forward or not self.forward):
            return []
        if targets := self.backend.writes_into(op.node):
            found = (self.buffer_of(target) for target in targets)
            return [i for i in found if i is not None and is_free(i)]
        if not (self.backend.reuses_operands and _maps_elements(op.node)):
            return []
        for written in op.writes[:1]:
            result = self.buffers[written]
            for i in self._aligned_loads(op.node):
                operand = self.buffers[i].node
                if (
                    operand.meta["val"].dtype == result.node.meta["val"].dtype
                    and not self.backend.is_written_in_parts(operand)
                    and is_free(i)
                ):
                    return [i]
        return []


def find_overwritten(
    ops: list[Op],
    buffers: list[Buffer],
    buffer_of: Callable[[fx.Node], int | None],
    backend: BackendModel,
) -> None:
    """Fill in which ops need no buffer after all, and which may overwrite each one."""
    forward, backward = (
        _Phase(ops, buffers, buffer_of, backend, phase) for phase in (True, False)
    )
    forward.leave_out_locals()
    backward.leave_out_locals()
    for index, op in enumerate(ops):
        op.inlined_in_forward = forward.inlined[index]
        op.inlined_in_backward = backward.inlined[index]
        for buffer in forward.overwritten(index):
            buffers[buffer].overwriter_in_forward = index
        op.overwrites = backward.overwritten(index)
        for buffer in op.overwrites:
            buffers[buffer].overwriters_in_backward.append(index)
