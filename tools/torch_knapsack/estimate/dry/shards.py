"""
What FSDP2 allocates and frees on one of several cards, with its default settings.

FSDP2 itself takes fake tensors, but makes one of every weight for every card. The order here
is that of torch/distributed/fsdp/_fully_shard, and a test compares the two.
"""

from __future__ import annotations

import functools
import math
from typing import Any, TYPE_CHECKING

import torch
from torch import nn, Tensor
from torch._functorch._activation_checkpointing.device import describe_device
from torch.utils._pytree import tree_flatten, tree_leaves
from .cuda_ops import EagerKernels


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence


def _buffer(nbytes: int, stream: Any = None) -> Tensor:
    with torch.cpu.stream(stream):
        return torch.empty(nbytes, dtype=torch.uint8)


def _count_copy(nbytes: int) -> None:
    if kernels := EagerKernels.active():
        kernels.add(2 * nbytes / describe_device(torch.device("cpu")).memory_bandwidth)


def _needs_gradient(value: Any) -> bool:
    return torch.is_tensor(value) and value.requires_grad


class _AfterBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hook: Callable[[], None], *inputs: Tensor) -> Any:
        ctx.hook = hook
        return inputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        ctx.hook()
        return None, *gradients


class _Group:
    """The weights of one module. Each has no bytes while its card holds only a shard."""

    def __init__(self, weights: Sequence[nn.Parameter], cards: int) -> None:
        self.shards = {x: self._shard(x, cards) for x in weights}
        self.nbytes = cards * sum(shard.nbytes for shard in self.shards.values())
        # The buffer that all shards have been gathered into, before they are copied out.
        self.gathered: Tensor | None = None
        self.is_whole, self.is_in_backward = True, False
        self.resize(0)

    @staticmethod
    def _shard(weight: nn.Parameter, cards: int) -> nn.Parameter:
        rows = [math.ceil(count / cards) for count in weight.shape[:1]]
        shard = nn.Parameter(
            weight.new_empty([*rows, *weight.shape[1:]]), weight.requires_grad
        )
        vars(shard)["device_mesh"] = (
            None  # By this a limit knows to leave it where it is.
        )
        return shard

    def resize(self, cards: int) -> None:
        self.is_whole = cards > 0
        for weight, shard in self.shards.items():
            weight.untyped_storage().resize_(cards * shard.nbytes)


class Shards:
    """Shards each of ``layers``, and then ``root``. ``of`` gives a weight's shard."""

    def __init__(
        self, layers: Sequence[nn.Module], root: nn.Module, cards: int
    ) -> None:
        self._cards, self._groups = cards, []
        self.of: dict[Tensor, nn.Parameter] = {}
        for module in (*layers, root):
            group = _Group([x for x in module.parameters() if x not in self.of], cards)
            self.of |= group.shards
            self._groups.append(group)
            before = functools.partial(self._before_forward, group)
            module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
            module.register_forward_hook(functools.partial(self._after_forward, group))
        self._gather_stream, self._scatter_stream = (
            torch.cpu.Stream(),
            torch.cpu.Stream(),
        )
        # The groups that await their backward, and the buffers of the last two collectives.
        self._pending: list[_Group] = []
        self._gathered: Tensor | None = None
        self._scattered: Tensor | None = None

    def _gather(self, group: _Group) -> None:
        if group.gathered is None and not group.is_whole:
            group.gathered = _buffer(group.nbytes, self._gather_stream)

    def _copy_out(self, group: _Group) -> Any:
        if group.gathered is not None:
            group.resize(self._cards)
            _count_copy(group.nbytes)
        buffer, group.gathered = group.gathered, None
        return buffer

    def _before_forward(self, group: _Group, _: Any, *arguments: Any) -> Any:
        self._gather(group)
        self._gathered = None
        self._gathered = self._copy_out(group)
        leaves, structure = tree_flatten(arguments)
        hook = functools.partial(self._after_backward, group)
        if not (inputs := [*filter(_needs_gradient, leaves)]):
            return arguments
        hooked = iter(_AfterBackward.apply(hook, *inputs))
        return structure.unflatten(
            [next(hooked) if _needs_gradient(x) else x for x in leaves]
        )

    def _after_forward(self, group: _Group, _: Any, __: Any, outputs: Any) -> None:
        if group is self._groups[-1]:
            self._gathered = None
        else:
            group.resize(0)
        self._pending.append(group)
        for output in filter(_needs_gradient, tree_leaves(outputs)):
            output.register_hook(functools.partial(self._before_backward, group))

    def _before_backward(self, group: _Group, _: Tensor) -> None:
        if group.is_in_backward:
            return
        if group is self._groups[-1]:
            torch.autograd.Variable._execution_engine.queue_callback(self._finish)
        group.is_in_backward = True
        self._gather(group)
        self._copy_out(group)
        if index := self._pending.index(group):
            self._gather(self._pending[index - 1])

    def _after_backward(self, group: _Group) -> None:
        group.is_in_backward = False
        group.resize(0)
        self._scattered = None
        trained = {x: shard for x, shard in group.shards.items() if x.grad is not None}
        if not (sizes := [shard.nbytes for shard in trained.values()]):
            return
        self._scattered = _buffer(self._cards * sum(sizes))
        _count_copy(self._cards * sum(sizes))
        for weight in trained:
            weight.grad = None
        parts = _buffer(sum(sizes), self._scatter_stream).split(sizes)
        for shard, part in zip(trained.values(), parts):
            if shard.grad is None:
                shard.grad = part.view(shard.dtype).view(shard.shape)

    def _finish(self) -> None:
        for group in (self._groups[-1], *self._groups[:-1]):
            if group.is_whole:
                self._after_backward(group)
            group.gathered = None
        self._pending, self._scattered = [], None
