"""
The ways in which each op can run on a part of its operands.

A rule names dims by their role in the op and never by their size: the rows of a
matrix may be as many as its columns. An op without a rule cannot run in tiles.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch import fx
from ..device import is_cpu
from .ops import is_pointwise, op_packet
from .sizes import dim_order, shape_of
from .values import get_argument, IN_PLACE, is_tensor


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    _Rule = Callable[[fx.Node], Iterable["Split"]]


class Split(NamedTuple):
    """One axis along which an op can be taken apart."""

    # The operands that have the axis, and their dim. The others are read whole.
    reads: tuple[tuple[fx.Node, int], ...]
    # For each result, its dim, or "sum" or "mean" if the op reduces over the axis, or
    # "same" if the result does not depend on it.
    writes: tuple[int | str, ...]
    # Operands in which the reduced results are linear: zeros in any one add nothing.
    linear_in: tuple[fx.Node, ...] = ()
    # An operand that holds positions along the axis.
    offsets: fx.Node | None = None


# By name, since a release or a build may lack an op.
_RULES: dict[str, _Rule] = {}


def _rule(names: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update({n if "." in n else f"aten.{n}": rule for n in names.split()})
        return rule

    return register


def _results(node: fx.Node) -> list[Any]:
    val = node.meta["val"]
    return list(val) if isinstance(val, (tuple, list)) else [val]


def _operands(node: fx.Node) -> list[fx.Node]:
    """The tensor arguments, with repeats."""
    leaves = pytree.tree_leaves((node.args, node.kwargs))
    return [x for x in leaves if isinstance(x, fx.Node) and is_tensor(x)]


def _rank(node: fx.Node) -> int:
    return node.meta["val"].dim()


def _named(node: fx.Node, **dims: int) -> tuple[tuple[fx.Node, int], ...]:
    """Operands by their names in the schema. Those that are absent are left out."""
    found = ((get_argument(node, name), dim) for name, dim in dims.items())
    return tuple((arg, dim) for arg, dim in found if isinstance(arg, fx.Node))


def _broadcast(
    operands: Iterable[Any], shape: tuple[Any, ...], dim: int
) -> tuple[tuple[fx.Node, int], ...]:
    """Those of ``operands`` that are not broadcast along ``dim`` of ``shape``."""
    found = (
        (arg, dim - len(shape) + _rank(arg))
        for arg in operands
        if isinstance(arg, fx.Node)
    )
    return tuple((arg, at) for arg, at in found if at >= 0 and shape_of(arg)[at] != 1)


def _carried(node: fx.Node, dims: Iterable[int]) -> Iterator[Split]:
    """Splits along dims that all operands and results have at the same place."""
    operands, results = _operands(node), _results(node)
    shapes = [shape_of(x) for x in (*operands, *results)]
    for dim in dims:
        if all(len(s) > dim and s[dim] == shapes[0][dim] for s in shapes):
            yield Split(tuple((x, dim) for x in operands), (dim,) * len(results))


@_rule(
    """
    _to_copy alias clone copy detach elu_backward empty_like expand fill full_like gelu
    gelu_backward hardsigmoid_backward hardswish hardswish_backward hardtanh_backward
    leaky_relu_backward masked_fill mish_backward native_dropout_backward ones_like
    sigmoid_backward silu_backward softplus_backward tanh_backward threshold_backward
    where zeros_like prims.convert_element_type prims.fma
    """
)
def _elementwise(node: fx.Node) -> Iterator[Split]:
    results = _results(node)
    shape = shape_of(results[0])
    for dim in range(len(shape)):
        yield Split(_broadcast(_operands(node), shape, dim), (dim,) * len(results))


@_rule(
    """
    binary_cross_entropy_with_logits huber_loss huber_loss_backward mse_loss
    mse_loss_backward smooth_l1_loss smooth_l1_loss_backward
    """
)
def _elementwise_loss(node: fx.Node) -> Iterable[Split]:
    return _elementwise(node) if get_argument(node, "reduction") == 0 else ()


@_rule("full ones zeros")
def _constant(node: fx.Node) -> Iterator[Split]:
    return (Split((), (dim,)) for dim in range(_rank(node)))


@_rule("permute t transpose")
def _permute(node: fx.Node) -> Iterator[Split]:
    rank = _rank(node)
    dims = get_argument(node, "dims") or list(range(rank))
    if op_packet(node) is not torch.ops.aten.permute and rank > 1:
        first, second = node.args[1:] or (0, 1)
        dims[first], dims[second] = dims[second], dims[first]  # type: ignore[index]
    for dim, source in enumerate(dims):
        yield Split(_named(node, self=source % rank), (dim,))


@_rule(
    """
    _log_softmax _log_softmax_backward_data _safe_softmax _softmax
    _softmax_backward_data cat cumprod cumsum gather glu glu_backward logcumsumexp
    scatter scatter_add sort split split_with_sizes topk
    """
)
def _along_one_dim(node: fx.Node) -> Iterator[Split]:
    rank = _results(node)[0].dim()
    busy = get_argument(node, "dim") % max(rank, 1)
    return _carried(node, (dim for dim in range(rank) if dim != busy))


@_rule("slice slice_backward slice_scatter")
def _slice(node: fx.Node) -> Iterator[Split]:
    # A slice that keeps the size of its dim takes all of it, and so all of a tile.
    return _carried(node, range(_rank(node)))


@_rule("flip")
def _flip(node: fx.Node) -> Iterator[Split]:
    rank = _rank(node)
    busy = [dim % max(rank, 1) for dim in get_argument(node, "dims")]
    return _carried(node, (dim for dim in range(rank) if dim not in busy))


@_rule("constant_pad_nd")
def _pad(node: fx.Node) -> Iterator[Split]:
    rank, pad = _rank(node), get_argument(node, "pad")
    busy = [rank - 1 - index // 2 for index, width in enumerate(pad) if width != 0]
    return _carried(node, (dim for dim in range(rank) if dim not in busy))


@_rule("select select_backward select_scatter stack unbind")
def _one_dim_more_or_less(node: fx.Node) -> Iterator[Split]:
    operands, results = _operands(node), _results(node)
    ranks = [*map(_rank, operands), *(result.dim() for result in results)]
    rank = max(ranks)
    busy = get_argument(node, "dim") % rank
    for dim in range(rank):
        if dim != busy:
            dims = [dim - (r < rank and dim > busy) for r in ranks]
            yield Split(tuple(zip(operands, dims)), tuple(dims[len(operands) :]))


@_rule(
    """
    all amax amin any argmax argmin linalg_vector_norm logsumexp max mean min prod std
    sum var var_mean
    """
)
def _reduction(node: fx.Node) -> Iterator[Split]:
    (source, *others), results = _operands(node), _results(node)
    if others:
        return
    rank, dims = _rank(source), get_argument(node, "dim")
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    reduced = [dim % max(rank, 1) for dim in dims]
    kind = getattr(op_packet(node), "__name__", None)
    for dim in range(rank):
        if dim not in reduced:
            dropped = sum(d < dim for d in reduced) if results[0].dim() < rank else 0
            yield Split(((source, dim),), (dim - dropped,) * len(results))
        elif kind in ("sum", "mean"):
            yield Split(((source, dim),), (kind,), (source,))


@_rule("addmm baddbmm bmm mm")
def _matmul(node: fx.Node) -> Iterator[Split]:
    *bias, left, right = _operands(node)
    shape = shape_of(node)
    row, column = len(shape) - 2, len(shape) - 1
    if row:
        yield Split((*_broadcast(bias, shape, 0), (left, 0), (right, 0)), (0,))
    yield Split((*_broadcast(bias, shape, row), (left, row)), (row,))
    yield Split((*_broadcast(bias, shape, column), (right, column)), (column,))
    if not bias:
        yield Split(((left, column), (right, row)), ("sum",), (left, right))


@_rule("_grouped_mm")
def _grouped_matmul(node: fx.Node) -> Iterator[Split]:
    """Along the rows that the offsets divide among the groups."""
    left, right, offsets, *bias = *_operands(node), None
    if offsets is None or any(bias) or _rank(left) != 2:
        return
    is_summed = _rank(right) == 2
    rows = ((left, 1), (right, 0)) if is_summed else ((left, 0),)
    # The kernel needs aligned strides, and a tile is dense.
    widths = shape_of(node)[-1], shape_of(left)[0 if is_summed else 1]
    itemsize = left.meta["val"].itemsize
    if all(isinstance(n, int) and n * itemsize % 16 == 0 for n in widths) and all(
        dim_order(x.meta["val"])[0] == dim for x, dim in rows
    ):
        writes = ("sum",) if is_summed else (0,)
        yield Split(rows, writes, (left, right) if is_summed else (), offsets)


@_rule("embedding")
def _embedding(node: fx.Node) -> Iterator[Split]:
    for dim in range(_rank(node) - 1):
        yield Split(_named(node, indices=dim), (dim,))


@_rule("embedding_dense_backward")
def _embedding_backward(node: fx.Node) -> Iterator[Split]:
    # By column, which adds it to a tied head's gradient without a third such tensor.
    gradient = get_argument(node, "grad_output")
    yield Split(((gradient, _rank(gradient) - 1),), (1,))


@_rule("index _unsafe_index")
def _index(node: fx.Node) -> Iterator[Split]:
    indices = get_argument(node, "indices")
    used = [at for at, index in enumerate(indices) if index is not None]
    if used[-1] - used[0] >= len(used) or any(
        indices[at].meta["val"].dtype in (torch.bool, torch.uint8) for at in used
    ):
        return
    # The indices' dims take the place of those that they index.
    after = _rank(get_argument(node, "self")) - used[-1] - 1
    picked = shape_of(node)[used[0] : _rank(node) - after]
    for dim in range(used[0]):
        yield Split(_named(node, self=dim), (dim,))
    for dim in range(len(picked)):
        yield Split(_broadcast(indices, picked, dim), (used[0] + dim,))


@_rule("index_put _unsafe_index_put")
def _index_put(node: fx.Node) -> Iterator[Split]:
    indices, values = get_argument(node, "indices"), get_argument(node, "values")
    used = [at for at, index in enumerate(indices) if index is not None]
    picked = max(_rank(indices[at]) for at in used)
    if (
        used[-1] - used[0] < len(used)
        and _rank(values) == _rank(node) - len(used) + picked
        and all(indices[at].meta["val"].dtype == torch.int64 for at in used)
    ):
        for dim in range(used[0]):
            if shape_of(values)[dim] == shape_of(node)[dim]:
                yield Split(_named(node, self=dim, values=dim), (dim,))


@_rule("nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward")
def _nll_loss(node: fx.Node) -> Iterator[Split]:
    per_row = get_argument(node, "reduction") == 0
    for row in range(_rank(get_argument(node, "target"))):
        dim = row + (row > 0)  # The classes are dim 1.
        if get_argument(node, "grad_output") is not None:
            gradient = _named(node, grad_output=row) if per_row else ()
            yield Split((*gradient, *_named(node, self=dim, target=row)), (dim,))
        elif per_row:
            yield Split(_named(node, self=dim, target=row), (row, "same"))


@_rule(
    """
    native_layer_norm _fused_rms_norm native_layer_norm_backward
    _fused_rms_norm_backward
    """
)
def _layer_norm(node: fx.Node) -> Iterator[Split]:
    normalized = len(get_argument(node, "normalized_shape"))
    for dim in range(_rank(get_argument(node, "input")) - normalized):
        yield _over_samples(node, dim, "input", "mean", "rstd")


@_rule("native_group_norm native_group_norm_backward")
def _group_norm(node: fx.Node) -> Iterator[Split]:
    yield _over_samples(node, 0, "input", "mean", "rstd")


def _over_samples(node: fx.Node, dim: int, *names: str) -> Split:
    """For an op with parameters, whose backward returns the input's gradient first."""
    reads, count = _named(node, **dict.fromkeys(names, dim)), len(_results(node))
    if not (gradient := _named(node, grad_out=dim, grad_output=dim)):
        return Split(reads, (dim,) * count)
    return Split((*gradient, *reads), (dim, *["sum"] * (count - 1)), (gradient[0][0],))


@_rule(
    """
    _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training native_batch_norm native_batch_norm_backward
    """
)
def _batch_norm(node: fx.Node) -> Iterator[Split]:
    # By channel. In evaluation the saved statistics can be empty.
    def channels(shape: tuple[Any, ...]) -> int | str:
        return "same" if shape == (0,) else int(len(shape) > 1)

    reads = ((arg, channels(shape_of(arg))) for arg in _operands(node))
    yield Split(
        tuple((arg, dim) for arg, dim in reads if isinstance(dim, int)),
        tuple("same" if r is None else channels(shape_of(r)) for r in _results(node)),
    )


@_rule("convolution convolution_backward")
def _convolution(node: fx.Node) -> Iterator[Split]:
    yield _over_samples(node, 0, "input")


@_rule(
    """
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward avg_pool2d avg_pool2d_backward
    max_pool2d_with_indices max_pool2d_with_indices_backward upsample_bilinear2d
    upsample_bilinear2d_backward upsample_nearest2d upsample_nearest2d_backward
    prims._low_memory_max_pool_with_offsets
    prims._low_memory_max_pool_offsets_to_indices
    """
)
def _per_plane(node: fx.Node) -> Iterator[Split]:
    window = get_argument(node, "kernel_size") or ()
    return _carried(node, range(_results(node)[0].dim() - max(len(window), 2)))


@_rule(
    " ".join(
        f"_scaled_dot_product_{kernel} _scaled_dot_product_{kernel}_backward"
        for kernel in (
            "cudnn_attention",
            "efficient_attention",
            "flash_attention",
            "flash_attention_for_cpu",
        )
    )
)
def _attention(node: fx.Node) -> Iterator[Split]:
    query, results = get_argument(node, "query"), _results(node)
    masks = [get_argument(node, name) for name in ("attn_mask", "attn_bias")]
    names = ("grad_out", "grad_out_", "query", "key", "value", "out", "logsumexp")
    if _rank(query) != 4 or get_argument(node, "dropout_p") != 0:
        return
    for dim in (0, 1):
        # Seeds and the like have fewer dims. Without dropout nothing reads them.
        writes = (
            dim if isinstance(r, torch.Tensor) and r.dim() >= 3 else "same"
            for r in results
        )
        reads = _named(node, **dict.fromkeys(names, dim))
        yield Split((*reads, *_broadcast(masks, shape_of(query), dim)), tuple(writes))
    # By query, so that a mask can be made a tile at a time. CUDA's kernels pad rows.
    if is_cpu(query.meta["val"].device) and not get_argument(node, "is_causal"):
        reads = _named(node, grad_out=2, query=2, out=2, logsumexp=2)
        reads += _broadcast(masks, shape_of(query), 2)
        if gradient := get_argument(node, "grad_out"):
            yield Split(reads, (2, "sum", "sum"), (gradient,))
        else:
            yield Split(reads, (2, 2))


def splits_of(node: fx.Node) -> list[Split]:
    """Every way to take ``node`` apart. Reshaping views are followed in ``axes``."""
    rule = _elementwise if is_pointwise(node) else _RULES.get(str(op_packet(node)))
    if rule is None or "val" not in node.meta or IN_PLACE in node.meta:
        return []
    operands, results = _operands(node), list(filter(torch.is_tensor, _results(node)))
    tensors = [x.meta["val"] for x in operands] + results
    if not results or any(t.layout != torch.strided or t.is_nested for t in tensors):
        return []
    # A tile stands for its operand in every role, so all roles must agree.
    roles = Counter(operands)
    return [
        split
        for split in rule(node)
        if all(roles[arg] == n for (arg, _), n in Counter(split.reads).items())
    ]
