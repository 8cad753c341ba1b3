"""
A loop that runs a graph on one tile of its operands at a time.

The partitioner makes these loops, after autograd and functionalization. The body is
traced for one length of tile and serves any length of axis: a last tile that is short
is padded with copies of its last row, and the body leaves those out of its sums. Data
may decide the length, which can then be 0.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode


# What compiled GPU kernels assume of their inputs.
_ALIGNMENT_BYTES = 16


class Port(NamedTuple):
    """How one tensor enters or leaves the body. A graph holds it as a plain tuple."""

    # "tiled" along the axis, the "same" for every tile, or a "sum" or "mean" over it.
    # An operand may also hold "offsets" along the axis, which each tile gets from its start.
    kind: str
    # The dims from outermost in memory to innermost: the tile's for an operand, and
    # the whole tensor's for a result. Both are dense.
    order: tuple[int, ...]
    # If tiled, this dim is (outer, axis, inner) flattened. One factor may be -1.
    dim: int = 0
    outer: int = 1
    inner: int = -1


# The shape, dtype and device of a whole result.
ResultType = tuple[Sequence[int], torch.dtype, torch.device]


def empty_in_order(
    like: Tensor, shape: Sequence[Any], order: tuple[int, ...]
) -> Tensor:
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def _with_axis(tensor: Tensor, port: Port, length: int) -> Tensor:
    """A view in which the axis is the dim after ``port.dim``."""
    return tensor.unflatten(port.dim, (port.outer, length, port.inner))


def _resized(shape: Sequence[int], port: Port, old: int, new: int) -> list[int]:
    return [n // old * new if dim == port.dim else n for dim, n in enumerate(shape)]


def _conformed(tensor: Tensor, port: Port) -> Tensor:
    """``tensor`` with the strides that the body was traced with, copied if need be."""
    ordered = tensor.permute(port.order)
    offset_bytes = tensor.storage_offset() * tensor.element_size()
    if not ordered.is_contiguous() or (
        offset_bytes % _ALIGNMENT_BYTES and not tensor.is_cpu
    ):
        return empty_in_order(tensor, tensor.shape, port.order).copy_(tensor)
    if 1 not in tensor.shape:
        return tensor
    # A convolution picks its layout by the strides of dims of size 1 too.
    undo = sorted(range(tensor.dim()), key=port.order.__getitem__)
    return ordered.view(-1).view(ordered.shape).permute(undo)


def _tile(tensor: Tensor, port: Port, length: int, start: int, size: int) -> Tensor:
    axis, rows = port.dim + 1, min(size, length - start)
    if rows == size and port.outer == 1:
        rows_inside = tensor.shape[port.dim] // length
        part = tensor.narrow(port.dim, start * rows_inside, size * rows_inside)
        return _conformed(part, port)
    source = _with_axis(tensor, port, length).narrow(axis, start, rows)
    shape = _resized(tensor.shape, port, length, size)
    tile = empty_in_order(tensor, shape, port.order)
    target = _with_axis(tile, port, size)
    target.narrow(axis, 0, rows).copy_(source)
    if rows < size:
        target.narrow(axis, rows, size - rows).copy_(source.narrow(axis, rows - 1, 1))
    return tile


def _operand(
    operand: Any, port: Port | None, length: int, start: int, size: int
) -> Any:
    if port and port.kind == "tiled":
        return _tile(operand, port, length, start, size)
    if port and port.kind == "offsets":
        # The padding belongs to the group of the row that it copies.
        ends = (operand - start).clamp_(min=0)
        return ends.masked_fill_(ends >= min(size, length - start), size)
    return operand


def _new_total(part: Tensor, port: Port, length: int, size: int) -> Tensor:
    if port.kind == "tiled":
        return empty_in_order(
            part, _resized(part.shape, port, size, length), port.order
        )
    dtype = part.dtype if port.kind == "same" else accumulator_dtype(part.dtype)
    return torch.empty_permuted(part.shape, port.order, dtype=dtype, device=part.device)


def _without_rows(result: ResultType, port: Port) -> Tensor:
    shape, dtype, device = result
    total = torch.empty_permuted(shape, port.order, dtype=dtype, device=device)
    return total.fill_(math.nan if port.kind == "mean" else 0)


def run_tiles(
    body: Callable[[list[Any]], Sequence[Tensor]],
    length: int,
    size: int,
    takes_mask: bool,
    reads: Sequence[Sequence[Any] | None],
    writes: Sequence[Sequence[Any]],
    operands: Sequence[Any],
    results: Sequence[ResultType] = (),
) -> list[Tensor]:
    """
    Run ``body`` on tiles of ``size`` along an axis of ``length``, and join its results.

    ``reads`` has a ``Port`` for each operand, or None for a number, and ``writes`` one
    for each result. With ``takes_mask``, the body's last argument says which of the
    tile's rows are real. Sums are kept in at least float32 and rounded once. ``results``
    is needed only if ``length`` can be 0, since no tile then shows their types.
    """
    in_ports = [Port(*port) if port else None for port in reads]
    out_ports = [Port(*port) for port in writes]
    if length == 0:
        return [_without_rows(*both) for both in zip(results, out_ports, strict=True)]
    operands = [
        _conformed(operand, port) if port and port.kind == "same" else operand
        for operand, port in zip(operands, in_ports)
    ]
    totals: list[Tensor] = []
    dtypes: list[torch.dtype] = []
    for start in range(0, length, size):
        args = [
            _operand(operand, port, length, start, size)
            for operand, port in zip(operands, in_ports)
        ]
        rows = min(size, length - start)
        if takes_mask:
            device = next(arg.device for arg in args if isinstance(arg, Tensor))
            args.append(torch.arange(size, device=device) < rows)
        parts = list(body(args))
        del args
        if start == 0:
            dtypes = [part.dtype for part in parts]
            totals = [_new_total(p, q, length, size) for p, q in zip(parts, out_ports)]
        for total, port in zip(totals, out_ports):
            _join(total, parts.pop(0), port, length, start, size)
    for total, port in zip(totals, out_ports):
        if port.kind == "mean":
            total.mul_(size / length)
    return [totals.pop(0).to(dtype) for dtype in dtypes]


def _join(
    total: Tensor, part: Tensor, port: Port, length: int, start: int, size: int
) -> None:
    if port.kind == "tiled":
        axis, rows = port.dim + 1, min(size, length - start)
        target = _with_axis(total, port, length).narrow(axis, start, rows)
        target.copy_(_with_axis(part, port, size).narrow(axis, 0, rows))
    elif start == 0:
        total.copy_(part)
    elif port.kind != "same":
        total.add_(part)


class TileLoop(HigherOrderOperator):
    """``run_tiles`` as a node of a graph, with a ``GraphModule`` for its body."""

    def __init__(self) -> None:
        super().__init__("tile_loop", cacheable=True)

    # The dispatcher is bypassed, so that every mode sees the ops that really run.
    # pyrefly: ignore [bad-override]
    def __call__(
        self,
        body: torch.fx.GraphModule,
        length: int,
        size: int,
        takes_mask: bool,
        reads: Sequence[Sequence[Any] | None],
        writes: Sequence[Sequence[Any]],
        operands: Sequence[Any],
        results: Sequence[ResultType] = (),
    ) -> list[Tensor]:
        is_fake = any(isinstance(operand, FakeTensor) for operand in operands)
        if is_fake and get_proxy_mode() is None:
            # Only shapes are wanted, and a loop would guard on the length.
            outputs: Any = body.graph.output_node().args[0]
            parts = (node.meta["val"] for node in outputs)
            like = next(x for x in operands if isinstance(x, FakeTensor))
            return [
                _fake_total(like, part, Port(*port), length, size)
                for part, port in zip(parts, writes)
            ]
        # The body is no module of the user's, so global module hooks must not see it.
        settings = length, size, takes_mask, reads, writes
        return run_tiles(lambda args: body.forward(*args), *settings, operands, results)


def _fake_total(
    like: FakeTensor, part: Tensor, port: Port, length: int, size: int
) -> Tensor:
    shape = part.shape
    if port.kind == "tiled":
        shape = _resized(shape, port, size, length)
    with like.fake_mode:
        return empty_in_order(part, shape, port.order)


tile_loop = TileLoop()
