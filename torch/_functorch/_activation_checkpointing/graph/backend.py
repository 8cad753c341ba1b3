"""What a backend allocates besides the values of a graph, and what it fuses away."""

import copy
import math
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
import torch.utils._pytree as pytree
from torch import fx
from torch._functorch._activation_checkpointing.compat import (
    cublas_scratch_bytes,
    size_hint,
)
from torch._functorch._activation_checkpointing.graph.values import get_argument, LOOP


aten = torch.ops.aten

_META_KEY = "activation_memory_backend"

CONVOLUTIONS = (aten.convolution, aten.convolution_backward)
MATMULS = (aten.addmm, aten.baddbmm, aten.bmm, aten.mm)
_ATTENTION_GRADIENTS = (
    aten._scaled_dot_product_efficient_attention_backward,
    aten._scaled_dot_product_flash_attention_backward,
)

# Scratch memory of ATen's CPU kernels, as a multiple of their first input.
_CPU_SCRATCH: dict[object, float] = {
    aten._safe_softmax: 0.25,
    aten.binary_cross_entropy_with_logits: 2,
    aten.logsumexp: 1,
    aten.mse_loss: 1,
    aten.native_batch_norm_backward: 1,
    aten.native_dropout: 1,
    aten.native_dropout_backward: 1,
}

# oneDNN pads channels to a multiple of the widest vector's floats.
_CHANNEL_BLOCK = 16

_COPY_STRIDED_INPUTS = (
    aten._log_softmax,
    aten._log_softmax_backward_data,
    aten._softmax,
    aten._softmax_backward_data,
    aten.embedding_dense_backward,
    aten.native_layer_norm,
    aten.native_layer_norm_backward,
)


def op_packet(node: fx.Node) -> object:
    return getattr(node.target, "overloadpacket", None)


def tensor_bytes(tensor: torch.Tensor) -> int:
    return size_hint(tensor.numel()) * tensor.element_size()


def _shape(tensor: torch.Tensor) -> list[int]:
    return [size_hint(size) for size in tensor.shape]


def is_contiguous(tensor: torch.Tensor) -> bool:
    # Tensor.is_contiguous would guard on dynamic sizes.
    shape = _shape(tensor)
    return all(
        shape[dim] == 1 or size_hint(stride) == math.prod(shape[dim + 1 :])
        for dim, stride in enumerate(tensor.stride())
    )


def is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _onednn_takes(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return dtype != torch.float64


def _blocked_bytes(image: torch.Tensor) -> int:
    channels = max(size_hint(image.shape[1]), 1)
    return tensor_bytes(image) // channels * (channels + -channels % _CHANNEL_BLOCK)


def _convolution_scratch(node: fx.Node, made_channels_last: bool) -> int:
    backward = op_packet(node) is aten.convolution_backward
    data = get_argument(node, "input").meta["val"]
    weight = get_argument(node, "weight").meta["val"]
    result = (get_argument(node, "grad_output") if backward else node).meta["val"]
    in_bytes, out_bytes, weight_bytes = map(tensor_bytes, (data, result, weight))
    batch, channels, *_ = _shape(data)
    channels_last = (made_channels_last and data.dim() == 4) or (
        channels > 1 and size_hint(data.stride(1)) == 1
    )
    if data.device.type != "cpu":
        # cuDNN's tensor core kernels are channels-last, and work on transposed copies.
        transposes = data.is_cuda and data.element_size() == 2 and not channels_last
        return in_bytes + out_bytes + weight_bytes if transposes else 0

    # ATen's own kernel unfolds the input.
    strided = any(step != 1 for step in get_argument(node, "stride"))
    window = math.prod(_shape(weight)[2:])
    small = batch == 1 and size_hint(data.numel()) <= 20480 and window <= 9
    if small or not _onednn_takes(data.dtype):
        positions = math.prod(_shape(result)[2:])
        columns = batch * channels * window * positions * data.element_size()
        return columns if window > 1 or strided else 0

    # oneDNN reorders each operand that is not channels-last into a blocked layout.
    if channels_last:
        return weight_bytes * (2 if backward else 1)
    in_bytes, out_bytes = map(_blocked_bytes, (data, result))
    if backward and not get_argument(node, "output_mask")[0]:
        # A network's first layer reads its image as it is.
        return in_bytes * (channels != 3) + out_bytes + weight_bytes
    if backward:
        return max(in_bytes + out_bytes + weight_bytes, 2 * in_bytes * strided)
    transposed = get_argument(node, "transposed")
    return max(in_bytes + weight_bytes, out_bytes * (2 if transposed else 1))


def _scan_scratch(node: fx.Node) -> int:
    """It holds the first step's results and the last's, and scatters by 64-bit indices."""
    carried: Any = node.args[1]
    stacked = filter(torch.is_tensor, node.meta["val"][len(carried) :])
    steps = [
        (math.prod(_shape(result)[1:]), result.element_size()) for result in stacked
    ]
    return sum(numel * (2 * itemsize + 8) for numel, itemsize in steps)


def _attention_scratch(node: fx.Node) -> int:
    """
    CUDA's backward sums the queries' gradient in float32, in whole blocks. These ops are
    tagged as random, so no probe runs them.
    """
    query, key = (get_argument(node, name).meta["val"] for name in ("query", "key"))
    batch, heads, length, width = _shape(query)
    groups = heads // size_hint(key.shape[1])
    if op_packet(node) is aten._scaled_dot_product_flash_attention_backward:
        rows, columns = 128, 32
        # With grouped queries, each head first has its own gradient of keys and values.
        expanded = 2 * groups * tensor_bytes(key) if groups > 1 else 0
    else:
        rows = columns = 64 if width <= 64 else 128
        expanded = 0
    padded = (length + -length % rows) * (width + -width % columns)
    return 4 * batch * heads * padded + expanded


def _aten_scratch(node: fx.Node) -> int:
    if node.target is torch.ops.higher_order.scan:
        return _scan_scratch(node)
    inputs = [
        val
        for arg in node.all_input_nodes
        if isinstance(val := arg.meta.get("val"), torch.Tensor)
        and val.layout == torch.strided
    ]
    if not inputs:
        return 0
    op, scratch = op_packet(node), 0
    if op in _COPY_STRIDED_INPUTS:
        scratch = sum(tensor_bytes(val) for val in inputs if not is_contiguous(val))
    if inputs[0].is_cuda and op in MATMULS:
        scratch += cublas_scratch_bytes()
    if inputs[0].is_cuda and op in _ATTENTION_GRADIENTS:
        scratch += _attention_scratch(node)
    if inputs[0].device.type != "cpu":
        return scratch
    result = node.meta.get("val")
    if (
        aten.bernoulli.p in (node.target, *node.args[1:2])
        and torch.backends.mkl.is_available()
    ):
        scratch += 4 * size_hint(inputs[-1].numel())  # MKL draws 32-bit integers.
    if (is_pointwise(node) or op is aten.sum) and isinstance(result, torch.Tensor):
        # CPU kernels promote an operand of another dtype by copying it.
        scratch += sum(
            size_hint(val.numel()) * result.element_size()
            for val in inputs
            if val.dtype != result.dtype
            and result.dtype != torch.bool
            and op not in (aten.where, aten.masked_fill)
        )
    return scratch + int(_CPU_SCRATCH.get(op, 0) * tensor_bytes(inputs[0]))


class Prices(NamedTuple):
    """What takes time besides arithmetic, as the FLOPs that a matmul does meanwhile."""

    per_byte: int
    per_kernel: int


# Orders of magnitude: 50 GFLOP/s on 10 GB/s with calls of 5 us, and 400 TFLOP/s on
# 3 TB/s with launches that mostly overlap.
_CPU_PRICES = Prices(per_byte=5, per_kernel=250_000)
_GPU_PRICES = Prices(per_byte=150, per_kernel=10**9)


class BackendModel:
    """
    How a backend runs a graph, as far as memory goes.

    This class describes ATen's kernels, called one by one. A compiler overrides what
    it does otherwise, and hands its model to the partitioner with ``attach``.
    Without a ``probe``, the answers depend only on the graph, settings and hardware.
    """

    # Whether 4-d convolutions run channels-last, whatever the graph's strides.
    channels_last: bool = False
    # Whether the backend has kernels of its own for all but the costly ops.
    generates_kernels: bool = False
    # Whether it can run a ``tile_loop``, and an op under a saved state of the generator.
    runs_tiles: bool = True
    replays_random_ops: bool = True
    # Whether an elementwise kernel overwrites an operand that nothing else needs, and
    # whether that may be one that forward saved.
    reuses_operands: bool = False
    reuses_saved: bool = False
    # Whether a nested compile region frees an operand as soon as it is done with it.
    regions_free_operands: bool = False
    # The share by which a graph may exceed its predicted peak unless its order is kept.
    drift: float = 0.0
    # Whether the partitioner would save a value in 8 bits, and with a scale.
    quantizes: Callable[[fx.Node], bool] | None = None
    quantizes_with_scale: bool = True
    # (node, this model, what the rules say): a kernel's scratch memory, as measured.
    probe: Callable[[fx.Node, "BackendModel", int], int] | None = None

    def using(self, **attributes: Any) -> "BackendModel":
        model = copy.copy(self)
        vars(model).update(attributes)
        return model

    def in_tiles(self) -> "BackendModel":
        """The model for the body of a ``tile_loop``."""
        return self

    def attach(self, joint_module: fx.GraphModule) -> None:
        joint_module.meta[_META_KEY] = self

    def workspace_bytes(self, node: fx.Node) -> int:
        """What ``node``'s kernel allocates and frees again, besides its results."""
        if loop := node.meta.get(LOOP):
            return loop.workspace_bytes
        if op_packet(node) in CONVOLUTIONS:
            by_rule = _convolution_scratch(node, self.channels_last)
        else:
            by_rule = _aten_scratch(node) if self.calls_aten(node) else 0
        return self.probe(node, self, by_rule) if self.probe else by_rule

    def prices(self, device: torch.device) -> Prices:
        return _CPU_PRICES if device.type == "cpu" else _GPU_PRICES

    def price(self, node: fx.Node) -> float:
        """The time of an op that is bound by memory, in FLOPs. Fusion hides most."""
        results = filter(torch.is_tensor, pytree.tree_leaves(node.meta.get("val")))
        moved = sum(
            2 * tensor_bytes(r) * self.prices(r.device).per_byte for r in results
        )
        if node.target is operator.getitem:
            return 0
        return moved / 4 if self.generates_kernels else moved

    def copies_input(self, node: fx.Node) -> bool:
        """Whether ``node`` is an input that a convolution needs in another layout."""
        val = node.meta.get("val")
        return (
            self.channels_last
            and node.op == "placeholder"
            and isinstance(val, torch.Tensor)
            and val.dim() == 4
            and any(op_packet(user) is aten.convolution for user in node.users)
            and size_hint(val.stride(1)) != 1
        )

    def calls_aten(self, node: fx.Node) -> bool:
        """Whether ``node`` is left to ATen's kernel."""
        return True

    def copies_view(self, node: fx.Node) -> bool:
        """Whether ``node`` is a view that gets a buffer of its own."""
        return False

    def is_fusible(self, node: fx.Node) -> bool:
        """Whether ``node`` can share a kernel with its neighbours."""
        return False

    def ends_run(self, node: fx.Node) -> bool:
        """Whether all that comes before ``node`` runs before all that comes after."""
        return not self.is_fusible(node)

    def writes_into(self, node: fx.Node) -> list[fx.Node]:
        """The operands that ``node`` copies and changes, or just changes if it may."""
        return []

    def is_written_in_parts(self, node: fx.Node) -> bool:
        """Whether several kernels fill ``node``'s buffer, which none then overwrites."""
        return False

    def shares_kernel_call(self, node: fx.Node) -> bool:
        """Whether ``node`` runs in one call with its neighbours, freeing nothing."""
        return False

    def is_computed_once(self, node: fx.Node) -> bool:
        """
        Whether ``node`` is random numbers that get a kernel of their own. Only if the
        order is not kept can that move to the single reader of what is made from them.
        """
        return False

    def is_reduction(self, node: fx.Node) -> bool:
        """Whether ``node`` is a reduction that the backend generates a loop for."""
        return False

    def mask_of(self, node: fx.Node) -> fx.Node | None:
        """The mask that a planned graph stores in place of the random numbers ``node``."""
        return None

    def is_inlined(
        self,
        node: fx.Node,
        readers: Collection[fx.Node],
        expression: Collection[fx.Node],
        num_loads: int,
    ) -> bool:
        """
        Whether ``node`` is computed inside its readers' kernels. ``expression`` is
        ``node`` and the nodes inlined into it, which load ``num_loads`` tensors.
        """
        return False

    def loops_differ(self, first: fx.Node, second: fx.Node) -> bool:
        """Whether both are loops that are not fused, and run in the graph's order."""
        return False

    def is_kept_by_row(self, node: fx.Node, readers: Collection[fx.Node]) -> bool:
        """Whether the kernel of ``readers`` holds just one row of ``node`` at a time."""
        return False

    def delayed(self, joint_graph: fx.Graph) -> Iterable[tuple[fx.Node, fx.Node]]:
        """Ops that run only with a later one, and that one, unless the order is kept."""
        return ()

    def differs_unplanned(self, joint_graph: fx.Graph) -> bool:
        """Whether the graph has other buffers, or another order, unless that is kept."""
        draws = any(map(self.is_computed_once, joint_graph.nodes))
        return draws or any(self.delayed(joint_graph))

    def keep_order(self, joint_graph: fx.Graph) -> None:
        """Ask that the graphs cut from ``joint_graph`` run their ops in order."""

    def keep_layout(self, joint_graph: fx.Graph) -> None:
        """Ask that the graphs cut from ``joint_graph`` be channels-last if it is."""


def backend_of(joint_graph: fx.Graph) -> BackendModel:
    """The model that was attached to the graph's module, or else ATen's."""
    owner = joint_graph.owning_module
    return (owner.meta.get(_META_KEY) if owner is not None else None) or BackendModel()
