"""What a backend allocates besides the values of a graph, and what it fuses away."""

import copy
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import fx
from ..analysis.ops import CONVOLUTIONS, op_packet
from ..analysis.timing import cheap_op_seconds, costly_op_seconds, device_of
from ..analysis.values import get_argument, LOOP
from ..compat import size_hint
from ..device import describe_device
from .workspace_rules import aten_workspace_bytes, convolution_workspace_bytes, Describe


aten = torch.ops.aten

_META_KEY = "activation_memory_backend"


class BackendModel:
    """
    How a backend runs a graph, as far as memory goes.

    This class describes ATen's kernels, called one by one. A compiler overrides what
    it does otherwise, and hands its model to the partitioner with ``attach``.
    Without a ``probe``, the answers depend only on the graph and these attributes.
    """

    describe: Describe = staticmethod(describe_device)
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
    # (node, this model, what the rules say): a kernel's workspace, as measured.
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
            device = self.describe(get_argument(node, "input").meta["val"].device)
            by_rule = convolution_workspace_bytes(node, device, self.channels_last)
        else:
            by_rule = (
                aten_workspace_bytes(node, self.describe)
                if self.calls_aten(node)
                else 0
            )
        return self.probe(node, self, by_rule) if self.probe else by_rule

    def seconds(self, node: fx.Node, flops: float = 0) -> float:
        """The time of an op. Without ``flops`` it is one that is bound by memory."""
        device = self.describe(device_of(node))
        if flops:
            return costly_op_seconds(node, flops, device)
        return cheap_op_seconds(node, device, self.generates_kernels)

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

    def joins_run(self, node: fx.Node) -> bool:
        """Whether it may be fused with later ops of a run that do not depend on it."""
        return False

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

    def fuses_across_reshapes(self, node: fx.Node) -> bool:
        """Whether its loop joins one over the same elements in another shape."""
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
