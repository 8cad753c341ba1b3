"""
Inductor's side of planning activation memory: a model of what it allocates, for the
partitioner to predict with, and keeping to an order that the partitioner planned.

A plan for the peak counts on ops running in graph order. Inductor would undo it in
seven ways, and refrains from them in a planned graph, and only there:

* Fusing two nodes moves one of them to the other. The scheduler would join the
  recomputation of several layers because they read the same residual stream, which
  makes it all alive at once, and the weight gradients of distant norms, which holds
  their inputs in between. So fusion stops at every kernel that cannot be fused
  anyway: a matmul, a convolution, attention.
* Folding an ``mm`` into a distant ``add`` delays it. With tied embeddings that holds
  the logits' gradient through all of backward. So only neighbours are folded.
* The wrapper holds a dead buffer for reuse while that stays under its own estimate of
  the peak, which can be well above the planned one. So a buffer is reused by the
  next kernel or freed.
* The pass that reorders for peak memory counts only buffers. It would move work ahead
  of an op with a large workspace, such as a convolution. So it keeps the order.
* Lowering leaves an elementwise result as an expression until a buffer is needed. Each
  call that asks for a layout then gets a copy of its own, a write to an input waits
  for the graph's end, with all that it reads, and attention's mask is written out for
  each head. So these are stored once, where they stand.
* Dropout's random numbers are stored as floats until the last kernel that uses the mask.
  So the mask is stored instead, in a quarter of the bytes.
* A saved input is copied to channels-last if a convolution depends on it at all, as on a
  weight that autocast casts again in backward. So only one that it reads itself is.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch import fx
from torch._functorch._activation_checkpointing.analysis.ops import (
    CONVOLUTIONS,
    is_pointwise,
    op_packet,
)
from torch._functorch._activation_checkpointing.analysis.values import (
    is_tensor,
    is_view,
)
from torch._functorch._activation_checkpointing.compat import (
    realize_threshold,
    size_hint,
)
from torch._functorch._activation_checkpointing.device import is_cpu
from torch._functorch._activation_checkpointing.memory.backend import BackendModel
from torch._higher_order_ops.auto_functionalize import (
    auto_functionalized,
    auto_functionalized_v2,
    get_mutable_args,
)
from torch._higher_order_ops.tile_loop import empty_in_order
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_functional
from torch._inductor import config


if TYPE_CHECKING:
    from collections.abc import Collection, Iterator, Sequence

    from torch._inductor.graph import GraphLowering
    from torch._inductor.scheduler import BaseSchedulerNode


aten = torch.ops.aten
prims = torch.ops.prims

_PLANNED = "planned_for_peak_memory"
_CHANNELS_LAST = "planned_channels_last"

# A tile's constants are operands of its loop, so they count as loads, and a loss's gradient
# would be stored in float32 for having too many. A GPU computes it again for less.
TILE_SETTINGS_ON_GPU = {
    "realize_acc_reads_threshold": 24,
    "realize_opcount_threshold": 100,
    "realize_reads_threshold": 16,
}

# Ops that Inductor lowers to an expression per element, though ATen does not tag
# them as pointwise.
_ELEMENTWISE = (
    aten.cat,
    aten.constant_pad_nd,
    aten.copy,
    aten.diagonal_scatter,
    aten.embedding,
    aten.flip,
    aten.full,
    aten.gather,
    aten.glu,
    aten.index,
    aten._unsafe_index,
    aten._unsafe_masked_index,
    aten.repeat,
    aten.scalar_tensor,
    aten.select_scatter,
    aten.slice_scatter,
    prims.convert_element_type,
    prims.iota,
    prims.rev,
)

# By name, since these are registered only once Inductor's lowerings are imported.
_ELEMENTWISE_PRIMS = (
    "prims.fma",
    "prims.inductor_lookup_seed",
    "prims.inductor_randint",
    "prims.inductor_random",
)

# Inductor stores their result on the CPU rather than compute it for each reader.
_SLOW_ON_CPU = (
    aten.exp,
    aten.log,
    aten.log10,
    aten.log1p,
    aten.log2,
    aten.sigmoid,
    aten.tanh,
)

_SCATTERS = (
    aten._unsafe_index_put,
    aten._unsafe_masked_index_put_accumulate,
    aten.index_put,
    aten.scatter,
    aten.scatter_add,
    aten.scatter_reduce,
)

_REDUCTIONS = (
    aten.amax,
    aten.amin,
    aten.any,
    aten.argmax,
    aten.argmin,
    aten.max,
    aten.mean,
    aten.min,
    aten.prod,
    aten.sum,
    aten.var,
    aten.var_mean,
    prims.sum,
    prims.var,
)


def _is_elementwise(node: fx.Node) -> bool:
    op = op_packet(node)
    return is_pointwise(node) or op in _ELEMENTWISE or str(op) in _ELEMENTWISE_PRIMS


def _is_reduction(node: fx.Node) -> bool:
    # After the partitioner, a pass for GPUs joins the two reductions of a softmax.
    op = op_packet(node)
    return op in _REDUCTIONS or str(op) == "prims.prepare_softmax_online"


def _is_fusible(node: fx.Node) -> bool:
    return (
        _is_elementwise(node)
        or _is_reduction(node)
        or getattr(node.target, "is_view", False)
    )


def _calls_aten(node: fx.Node) -> bool:
    # A scan becomes a loop of Inductor's.
    is_lowered = _is_fusible(node) or node.target is torch.ops.higher_order.scan
    return not (is_lowered or op_packet(node) in _SCATTERS)


def _loop_length(node: fx.Node) -> int:
    walked = node.all_input_nodes[0] if _is_reduction(node) else node
    return size_hint(walked.meta["val"].numel()) if is_tensor(walked) else 0


def _broadcasts(reader: fx.Node, node: fx.Node) -> bool:
    return is_pointwise(reader) and _loop_length(reader) > _loop_length(node)


def _writes_on_cpu(node: fx.Node) -> bool:
    results = pytree.tree_leaves(node.meta.get("val"))
    return all(is_cpu(r.device) for r in results if isinstance(r, torch.Tensor))


@dataclass(frozen=True)
class _InlineLimits:
    """Past these sizes an expression is stored even if it has a single reader."""

    loads: int
    ops: int
    # Past this, it is stored if it has several.
    shared_loads: int

    @classmethod
    def from_config(cls, on_cpu: bool) -> _InlineLimits:
        return cls(
            loads=realize_threshold(config, "acc_reads", on_cpu),
            ops=realize_threshold(config, "opcount", on_cpu),
            shared_loads=config.realize_reads_threshold,
        )


class InductorModel(BackendModel):
    """Inductor under its config as it is when this object is made."""

    generates_kernels = True
    regions_free_operands = True
    # The most that was measured is 13%, for a ViT with checkpoint() on each layer.
    drift = 0.2

    def __init__(self, channels_last: bool) -> None:
        self.channels_last = channels_last
        self._cpu_limits = _InlineLimits.from_config(on_cpu=True)
        self._gpu_limits = _InlineLimits.from_config(on_cpu=False)
        self.reuses_operands = config.inplace_buffers
        self.reuses_saved = torch._functorch.config.donated_buffer
        # The loop is Python, and a generator's state cannot be set in a CUDA graph.
        self.runs_tiles = not (config.cpp_wrapper or config.fx_wrapper)
        self.replays_random_ops = self.runs_tiles and not config.triton.cudagraphs

    def in_tiles(self) -> BackendModel:
        with config.patch(TILE_SETTINGS_ON_GPU):
            limits = _InlineLimits.from_config(on_cpu=False)
        return self.using(_gpu_limits=limits)

    def copies_view(self, node: fx.Node) -> bool:
        # A convolution's gradient is stored in the shape that it was computed in. If
        # that is not the convolution's, as after a group norm, channels-last is a copy.
        return (
            self.channels_last
            and op_packet(node) is aten.view
            and any(
                op_packet(user) is aten.convolution_backward and user.args[0] is node
                for user in node.users
            )
            and node.meta["val"].dim() == 4
        )

    def calls_aten(self, node: fx.Node) -> bool:
        return _calls_aten(node)

    def is_fusible(self, node: fx.Node) -> bool:
        return _is_fusible(node)

    def ends_run(self, node: fx.Node) -> bool:
        # On a GPU a scatter is a loop like any other, which fusion can move others past.
        return not _is_fusible(node) and (_calls_aten(node) or _writes_on_cpu(node))

    def joins_run(self, node: fx.Node) -> bool:
        # A mixture's scatter shares its indices, and so a kernel, with its own gradient.
        return op_packet(node) in _SCATTERS and not _writes_on_cpu(node)

    def writes_into(self, node: fx.Node) -> list[fx.Node]:
        kwargs: Any = node.kwargs
        if op_packet(node) in _SCATTERS:
            return node.all_input_nodes[:1]
        if node.target is triton_kernel_wrapper_functional:
            return [kwargs["kwargs"][name] for name in kwargs["tensors_to_clone"]]
        if node.target is auto_functionalized_v2:
            return list(kwargs["_all_bases"])
        if node.target is auto_functionalized:
            names, _ = get_mutable_args(node.args[0])  # type: ignore[arg-type]
            return list(filter(None, pytree.tree_leaves([kwargs[n] for n in names])))
        return []

    def is_written_in_parts(self, node: fx.Node) -> bool:
        return op_packet(node) is aten.cat and _writes_on_cpu(node)

    def shares_kernel_call(self, node: fx.Node) -> bool:
        # On the CPU, consecutive loops are one C++ function.
        return _is_fusible(node) and _writes_on_cpu(node)

    def is_computed_once(self, node: fx.Node) -> bool:
        return str(op_packet(node)) == "prims.inductor_random"

    def is_reduction(self, node: fx.Node) -> bool:
        return _is_reduction(node)

    def mask_of(self, node: fx.Node) -> fx.Node | None:
        if not self.is_computed_once(node):
            return None
        # In half precision there is a cast before the comparison.
        while len(node.users) == 1:
            (node,) = node.users
            if not _is_elementwise(node) or len(node.all_input_nodes) > 1:
                break
            if node.meta["val"].dtype is torch.bool:
                return node
        return None

    def is_inlined(
        self,
        node: fx.Node,
        readers: Collection[fx.Node],
        expression: Collection[fx.Node],
        num_loads: int,
    ) -> bool:
        if not _is_elementwise(node) or self.is_written_in_parts(node):
            return False
        on_cpu = _writes_on_cpu(node)
        limits = self._cpu_limits if on_cpu else self._gpu_limits
        if num_loads > limits.loads or len(expression) > limits.ops:
            return False
        if len(readers) > 1 and num_loads > limits.shared_loads:
            return False
        if on_cpu and any(op_packet(inner) in _SLOW_ON_CPU for inner in expression):
            if len(readers) > 1 or any(_broadcasts(r, node) for r in readers):
                return False
        return all(_is_fusible(r) and not self.copies_view(r) for r in readers)

    def loops_differ(self, first: fx.Node, second: fx.Node) -> bool:
        # On a GPU the later one can join a reduction that the earlier one waits for.
        return (
            _is_fusible(first)
            and _writes_on_cpu(first)
            and _loop_length(first) != _loop_length(second)
        )

    def fuses_across_reshapes(self, node: fx.Node) -> bool:
        # Triton's kernels go by the number of elements, and C++'s by their nest of loops.
        return not _writes_on_cpu(node)

    def is_kept_by_row(self, node: fx.Node, readers: Collection[fx.Node]) -> bool:
        # On the CPU, the loops of a softmax share their outer ones and a local buffer.
        def sums_rows(reader: fx.Node) -> bool:
            last = ([-1], [node.meta["val"].dim() - 1])
            return op_packet(reader) in _REDUCTIONS and any(
                dims in last for dims in reader.args[1:2]
            )

        return (
            _writes_on_cpu(node)
            and any(map(sums_rows, readers))
            and all(sums_rows(reader) or is_pointwise(reader) for reader in readers)
        )

    def delayed(self, joint_graph: fx.Graph) -> Iterator[tuple[fx.Node, fx.Node]]:
        for add in joint_graph.find_nodes(op="call_function", target=aten.add.Tensor):
            for operand in reversed(add.all_input_nodes):
                if operand.target is aten.mm.default and len(operand.users) == 1:
                    yield operand, add
                    break

    def keep_layout(self, joint_graph: fx.Graph) -> None:
        if self.channels_last:
            for node in joint_graph.find_nodes(op="placeholder"):
                node.meta[_CHANNELS_LAST] = True

    def keep_order(self, joint_graph: fx.Graph) -> None:
        # The graphs that are cut from it inherit their nodes' meta.
        for node in joint_graph.nodes:
            node.meta[_PLANNED] = True


def _is_planned(graph: fx.Graph) -> bool:
    return any(_PLANNED in node.meta for node in graph.find_nodes(op="placeholder"))


def is_planned_channels_last(graph: fx.Graph) -> bool:
    """Whether ``graph`` is part of a plan that counts on the joint graph's layout."""
    return any(_CHANNELS_LAST in n.meta for n in graph.find_nodes(op="placeholder"))


def planned_graphs(gm: torch.nn.Module | None) -> list[tuple[str, bool, bool]]:
    """What was planned for the graphs in ``gm``, for a cache key: meta is in none."""
    modules = gm.named_modules() if isinstance(gm, fx.GraphModule) else ()
    return [
        (name, _is_planned(module.graph), is_planned_channels_last(module.graph))
        for name, module in modules
        if isinstance(module, fx.GraphModule)
    ]


def would_delay_planned_op(nodes: Sequence[fx.Node]) -> bool:
    """Whether replacing ``nodes`` by one op would move a planned op past others."""
    first, last = min(nodes), max(nodes)
    return _PLANNED in first.meta and first.next is not last


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    """The ops that read ``node``, once for each view of it that they take."""
    for user in node.users:
        if is_view(user):
            yield from _readers(user)
        elif user.op == "call_function":
            yield user


def _is_broadcast_for_attention(node: fx.Node) -> bool:
    """Whether attention reads a view of ``node`` that repeats it, as over its heads."""
    return any(
        _is_broadcast_for_attention(user)
        if is_view(user)
        else op_packet(node) is aten.expand and "scaled_dot_product" in str(user.target)
        for user in node.users
    )


def _store_once(node: fx.Node, channels_last: bool) -> None:
    readers, val = list(_readers(node)), node.meta["val"]
    is_shared = len(readers) > 1 and any(map(_calls_aten, readers))
    is_written = any(reader.target is aten.copy_.default for reader in readers)
    if not (is_shared or is_written or _is_broadcast_for_attention(node)):
        return
    is_convolved = any(op_packet(reader) in CONVOLUTIONS for reader in readers)
    if channels_last and (is_convolved or val.dim() == 4):
        # Its strides in the graph are then not the ones to store it with.
        if not is_convolved or val.dim() != 4 or any(map(is_view, node.users)):
            return
        with val.fake_mode:
            node.meta["val"] = empty_in_order(val, val.shape, (0, 2, 3, 1))
    node.meta["inductor_realize_to_strides"] = True


def store_as_planned(lowering: GraphLowering, graph: fx.Graph) -> None:
    """If ``graph`` is planned, have ``lowering`` make the buffers that the plan has."""
    if not _is_planned(graph):
        return
    model = InductorModel(lowering.layout_opt)
    for node in filter(is_tensor, graph.nodes):
        if node.op == "placeholder" and not model.copies_input(node):
            lowering.nodes_prefer_channels_last.discard(node)
        elif mask := model.mask_of(node):
            mask.meta["inductor_realize_to_strides"] = True
        elif _is_elementwise(node):
            _store_once(node, model.channels_last)


class PlannedOrder:
    """Numbers the runs of fusible nodes in a planned graph, before any fusion."""

    def __init__(self, graph: fx.Graph, nodes: Sequence[BaseSchedulerNode]) -> None:
        self._stages: dict[str, int] = {}
        self.active = _is_planned(graph)
        if not self.active:
            return
        stage = 0
        for node in nodes:
            # A template starts a stage, so that it can still take its epilogue.
            stage += node.is_extern() or node.is_template()
            self._stages[node.get_first_name()] = stage

    def separates(self, node1: BaseSchedulerNode, node2: BaseSchedulerNode) -> bool:
        stage1 = self._stages.get(node1.get_first_name())
        stage2 = self._stages.get(node2.get_first_name())
        return stage1 is not None and stage2 is not None and stage1 != stage2
