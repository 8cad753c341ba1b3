"""What a call of an op is about to allocate: its results, and its kernel's workspace."""

from __future__ import annotations

import logging
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch._functorch._activation_checkpointing.analysis.ops import (
    node_of_call,
    tensor_bytes,
)
from torch._functorch._activation_checkpointing.memory.backend import BackendModel
from torch._functorch._activation_checkpointing.memory.workspace import WorkspaceProbe
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only


if TYPE_CHECKING:
    from collections.abc import Hashable, Sequence


log = logging.getLogger(__name__)

_REDUCTIONS = torch.ops.aten._foreach_max, torch.ops.aten._foreach_norm


class OpBytes(NamedTuple):
    result_bytes: int = 0
    workspace_bytes: int = 0


def _describe(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    # A learning rate differs from step to step, and changes no size.
    return float if isinstance(value, float) else str(value)


class OpMemory:
    """Runs each distinct op on fake tensors, and asks a probe about its workspace."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._mode = device, FakeTensorMode()
        self._probe = WorkspaceProbe(0)
        # The CPU has no statistics. Elsewhere a probe would empty the allocator's cache.
        self._backend = BackendModel().using(
            probe=self._probe if device.type == "cpu" else None
        )
        self._known: dict[Hashable, OpBytes] = {}

    def of(
        self,
        op: torch._ops.OpOverload,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        headroom_bytes: int,
    ) -> OpBytes:
        """A probe may allocate ``headroom_bytes``."""
        leaves = tree_leaves((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        is_dense = all(x.layout == torch.strided and not x.is_nested for x in tensors)
        if op.is_view or torch.Tag.inplace_view in op.tags or not is_dense:
            return OpBytes()
        # For a custom op, and for a result whose size data decides.
        guess = OpBytes(0 if op._schema.is_mutable else sum(map(tensor_bytes, tensors)))
        if op.namespace != "aten":
            return guess
        # Lists of all parameters take seconds on fake tensors, and CUDA needs no workspace.
        if self._device.type != "cpu" and op.__name__.startswith(
            ("_foreach", "_fused_")
        ):
            is_small = op._schema.is_mutable or op.overloadpacket in _REDUCTIONS
            if isinstance(args[0], list):
                return OpBytes(0 if is_small else sum(map(tensor_bytes, args[0])))
        if (key := (op, *kwargs, *map(_describe, leaves))) not in self._known:
            self._probe.headroom_bytes = headroom_bytes
            self._known[key] = guess
            try:
                with _disable_current_modes(), torch._C.DisableTorchFunction():
                    self._known[key] = self._bytes(op, args, kwargs)
            except Exception:
                # Not every op runs on fake tensors, and none must fail here.
                log.debug("The memory of %s is guessed", op, exc_info=True)
        return self._known[key]

    def _bytes(self, op: torch._ops.OpOverload, args: Any, kwargs: Any) -> OpBytes:
        def fake(x: torch.Tensor) -> torch.Tensor:
            return torch.empty_strided(
                x.shape, x.stride(), dtype=x.dtype, device=x.device
            )

        writes = op._schema.is_mutable
        with self._mode:
            args, kwargs = tree_map_only(torch.Tensor, fake, (args, kwargs))
            result = kwargs.get("out", args[0]) if writes else op(*args, **kwargs)
        results = [x for x in tree_leaves(result) if torch.is_tensor(x)]
        if not any(x.device == self._device for x in results):
            return OpBytes()
        return OpBytes(
            0 if writes else sum(map(tensor_bytes, results)),
            self._backend.workspace_bytes(node_of_call(op, args, kwargs, result)),
        )
