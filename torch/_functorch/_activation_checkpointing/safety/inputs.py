"""
Keeps backward from coming to depend on an input that the caller may change.

What the default plan's backward does not read, the caller is free to overwrite once
forward has returned, as a codebook's moving average is. Recomputing from it would raise
autograd's error or, after a write through ``.data``, give wrong gradients in silence.
So such an input counts as mutated: a plan saves what was made from it, or a copy.

Copies of everything would undo the plan. These are taken not to change, unless there
are bytes to spare for them:

* parameters that get a gradient. They are the optimizer's, which comes after backward;
* frozen parameters, if gradients flow through some of them, as under LoRA;
* arguments, such as a mask or a position bias that every layer is given.

Nor does a weight that the default plan saves in another form, cast or dequantized.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch.fx.experimental.proxy_tensor import is_sym_node
from torch.utils._ordered_set import OrderedSet
from ..analysis.flops import is_costly
from ..analysis.phases import closure
from ..analysis.values import (
    backward_needs,
    CHANGED_NEXT,
    is_tensor,
    PARAMETER,
    storage_bytes,
    storage_root,
)


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from torch import fx
    from ..analysis.values import NodeInfo


def _is_packed(node: fx.Node) -> bool:
    val = node.meta["val"]
    return val.element_size() == 1 or not (val.is_floating_point() or val.is_complex())


def _is_frozen_matrix(node: fx.Node) -> bool:
    return node.meta.get(PARAMETER) is False and node.meta["val"].dim() > 1


class Inputs:
    """The inputs of a joint graph, as far as its default plan leaves them free."""

    def __init__(self, node_info: NodeInfo, default_saved: Iterable[fx.Node]) -> None:
        tensors = OrderedSet(filter(is_tensor, node_info.inputs))
        static = getattr(node_info, "static_lifetime_input_nodes", ())
        # What belongs to a module: its parameters, buffers and other tensors.
        self._state = OrderedSet(node for node in tensors if node in static)
        saved = backward_needs(node_info, default_saved).saved
        roots = OrderedSet(map(storage_root, filter(is_tensor, saved)))
        activations = closure(
            [*tensors - self._state, *filter(is_costly, node_info.required_fw_nodes)],
            lambda node: (user for user in node.users if not is_sym_node(user)),
        )
        taken = OrderedSet(roots)
        for root in roots - activations:
            sources = closure([root], lambda n: n.all_input_nodes) & self._state
            if any(PARAMETER in node.meta or _is_packed(node) for node in sources):
                taken |= sources
        self._adapts = any(map(_is_frozen_matrix, taken))
        needed = OrderedSet(backward_needs(node_info, ()).saved)
        self._free = [node for node in (tensors & needed) - taken if _can_copy(node)]

    def protect_state(self) -> None:
        """Mark the buffers, and a frozen teacher's or codebook's matrices."""
        for node in filter(self._state.__contains__, self._free):
            if PARAMETER not in node.meta or (
                _is_frozen_matrix(node) and not self._adapts
            ):
                node.meta[CHANGED_NEXT] = True

    def protect_small(self, spare_bytes: int, among: Callable[[fx.Node], bool]) -> None:
        """Mark as many of the rest as ``spare_bytes`` hold copies of."""
        rest = (node for node in self._free if CHANGED_NEXT not in node.meta)
        for node in sorted(filter(among, rest), key=storage_bytes):
            if (spare_bytes := spare_bytes - storage_bytes(node)) < 0:
                break
            node.meta[CHANGED_NEXT] = True


def _can_copy(node: fx.Node) -> bool:
    # as_strided can reach beyond a tensor, into the rest of its storage.
    return node.meta["val"].layout == torch.strided and not any(
        user.target is torch.ops.aten.as_strided.default for user in node.users
    )
