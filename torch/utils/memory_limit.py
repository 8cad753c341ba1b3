"""One limit on the memory of a whole training step."""

from __future__ import annotations

import contextlib
import functools
import re
import warnings
import weakref
from typing import Any, TypeVar
from typing_extensions import Self

import torch
from torch._dynamo import compile_scope
from torch._dynamo.memory_limit import report
from torch._dynamo.memory_limit.compile.support import check_device
from torch._dynamo.memory_limit.controller import Controller, Equipment
from torch._dynamo.memory_limit.host import machine
from torch._dynamo.memory_limit.host.arena import Arena, host_for_state
from torch._dynamo.memory_limit.host.homes import can_move, Mover
from torch._dynamo.memory_limit.host.peers import Peers
from torch._dynamo.memory_limit.host.place import (
    bytes_to_place,
    keep_loaded_state,
    place,
)
from torch._dynamo.memory_limit.host.pool import HostPool
from torch._dynamo.memory_limit.misuse import FirstSteps
from torch._dynamo.memory_limit.plan.limits import Limits
from torch._dynamo.memory_limit.trace import allocator
from torch._functorch._activation_checkpointing.device import describe_device
from torch._functorch._activation_checkpointing.peak_limit import parse_bytes
from torch.optim.optimizer import _state_load_hooks


__all__ = ["MemoryLimit"]

# No step fits in so few bytes, so a number up to this lacks its unit.
_MOST_WITHOUT_UNIT = 1024

_Module = TypeVar("_Module", bound=torch.nn.Module)

_first_steps = FirstSteps()


def read_limit(
    limit: int | float | str, label: str = "MemoryLimit", whole: str = "the device"
) -> tuple[int, float]:
    """A number of bytes, or else a share of the whole."""
    if match := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(%?)\s*", str(limit)):
        number = float(match[1])
        if match[2]:
            if 0 < number <= 100:
                return 0, number / 100
            raise ValueError(f"{label}: {limit!r} is not above 0% and up to 100%")
        if 0 < number <= _MOST_WITHOUT_UNIT:
            share = f"{100 * number:g}%" if number <= 1 else "90%"
            raise ValueError(
                f"{label}: {limit!r} has no unit, and would be bytes. Write "
                f'"{number:g}GiB" for a size, or "{share}" for a share of {whole}.'
            )
    try:
        return parse_bytes(limit), 0
    except ValueError as error:
        raise ValueError(
            f"{label}: {error}. A share of {whole} is written as '90%'."
        ) from None


class MemoryLimit:
    r"""Keep each training step within ``limit``, and recompute as little as that allows.

    The limit covers every live tensor of this process on the device: weights, optimizer
    state, gradients, eager code and all compiled graphs. The first two steps are
    measured. Each graph that :func:`torch.compile` makes inside the ``with`` block then
    gets the fastest plan that fits, and another if the step changes. Outside the block
    the limit has no effect. Printing the object shows what the peak consists of.

    Make it once, before the loop, and enter it once for each step. In a distributed job
    it is each rank's own, and it adds no collective.

    Args:
        limit (int or str): bytes, a size such as ``"70GiB"``, or a share of the
            device's memory such as ``"90%"``. If the device has less to give, the step
            keeps to that, with a warning.
        device (torch.device or str, optional): the device to limit. Default: the
            accelerator that the first compiled graph runs on, or else the CPU.
        strict (bool, optional): if ``False``, a limit that cannot be met gives a
            warning in place of :class:`torch.OutOfMemoryError`. Default: ``True``.
        host (int or str, optional): the pinned host memory in which this process may keep
            saved tensors, weights, gradients and optimizer state: bytes, a size, or a
            share of what the machine, container or job has, which its ranks divide.
            Default: nothing is offloaded.

    Example::

        >>> # xdoctest: +SKIP("needs a model and data")
        >>> limit = MemoryLimit("70GiB")
        >>> loss_of = torch.compile(lambda **batch: model(**batch).loss)
        >>> for batch in loader:
        ...     with limit:
        ...         loss_of(**batch).backward()
        ...         optimizer.step()
        ...         optimizer.zero_grad()
        >>> print(limit)
    """

    def __init__(
        self,
        limit: int | float | str,
        device: torch.device | str | int | None = None,
        *,
        strict: bool = True,
        host: int | float | str | None = None,
    ) -> None:
        self._limit, self._strict, self._host = limit, strict, host
        self._host_size = 0, 0.0
        if host is not None:
            whole = "the machine's memory"
            self._host_size = read_limit(host, "MemoryLimit's host", whole)
            # The ranks may not have been started yet, so the first step asks again.
            machine.host_bytes(*self._host_size, None)
        self._nbytes, self._share = read_limit(limit)
        if device is not None:
            check_device(torch.device(device))
        # An empty tensor gives "cuda" its index.
        self._device = None if device is None else torch.empty(0, device=device).device
        self._controller: Controller | None = None
        self._arena: Arena | None = None
        self._step: contextlib.AbstractContextManager[None] = contextlib.nullcontext()

    @property
    def peak_bytes(self) -> int | None:
        """The measured peak under the current plans; ``None`` before the first step."""
        peak = self._controller and self._controller.peak
        return peak.nbytes if peak else None

    @property
    def recomputed_share(self) -> float | None:
        """The share of compiled forward FLOPs that the current plans run again."""
        return self._controller.work.recomputed_share if self._controller else None

    @property
    def settled(self) -> bool:
        """Whether the plans are chosen and checked, so that steps are only watched."""
        return self._controller is not None and self._controller.is_settled

    @property
    def _has_placed(self) -> bool:
        return id(self) in _state_load_hooks

    def _bytes_on(self, device: torch.device) -> int:
        if self._nbytes:
            return self._nbytes
        is_cpu = device.type == "cpu"
        total_bytes = machine.total_bytes() if is_cpu else allocator.total_bytes(device)
        return int(self._share * total_bytes)

    def _equip(self, device: torch.device, host_bytes: int) -> Equipment:
        """What lives on the host stays there, and counts, for the next controller too."""
        if self._arena is None or self._arena.device != device:
            self._arena = Arena(HostPool(host_bytes, device.type != "cpu"), device)
        self._arena.pool.keep_to(host_bytes)
        return Equipment.around(self._arena)

    def place(self, model: _Module) -> _Module:
        r"""Move ``model`` to the limit's device, as ``model.to(device)`` does, and return it.

        Weights for which the device has no room go to host memory. They are the device's
        tensors all the same, so the model is used, saved and loaded as any other. The
        steps then decide what lives where.

        Raises:
            torch.OutOfMemoryError: if both limits together cannot hold the weights.
                Nothing has moved then.
        """
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
        if self._device is None:
            kind = torch.accelerator.current_accelerator(check_available=True) or "cpu"
            self._device = torch.empty(0, device=kind).device
            check_device(self._device)
        device = self._device
        host_bytes = machine.host_bytes(*self._host_size, None) if self._host else 0
        storages, link, arena = self._equip(device, host_bytes)
        limits = Limits(describe_device(device), self._bytes_on(device), host_bytes)
        nbytes, room_bytes = bytes_to_place(model), limits.nbytes
        if stats := storages.allocator.statistics():
            room_bytes += bytes_to_place(model, device) - stats.allocated_bytes
        if nbytes > room_bytes + (arena.free_bytes if arena else 0):
            if not can_move(device):
                raise NotImplementedError(
                    f"MemoryLimit: {device} has no room for these weights. Keeping some on "
                    "the host needs CUDA, and PyTorch 2.13 or later."
                )
            needed_bytes = host_for_state(
                nbytes + (arena.bytes_of.total() if arena else 0)
            )
            raise torch.OutOfMemoryError(
                report.state_refusal(
                    device, limits, nbytes, needed_bytes, "the weights"
                )
            )
        if not (link and arena):
            return model.to(device)
        mover = Mover(link, arena)
        place(model, mover, room_bytes)
        key = id(self)
        _state_load_hooks[key] = functools.partial(
            keep_loaded_state, mover, limits.nbytes
        )
        weakref.finalize(self, _state_load_hooks.pop, key, None)
        return model

    @torch.compiler.disable
    def __enter__(self) -> Self:
        if compile_scope.active is not None:
            raise RuntimeError("MemoryLimit: a step under a limit is already running")
        # A batch size finder tries again, and the refused sizes must not be planned for.
        if self._controller is None or self._controller.has_refused:
            peers = Peers.of_job()
            host_bytes = (
                machine.host_bytes(*self._host_size, peers) if self._host else 0
            )
            self._controller = Controller(
                self._device,
                self._bytes_on,
                self._strict,
                host_bytes,
                self._equip,
                peers,
            )
        self._step = self._controller.step()
        self._step.__enter__()
        return self

    @torch.compiler.disable
    def __exit__(self, *exception: Any) -> None:
        try:
            self._step.__exit__(*exception)
            if own := self._controller:
                ids = own.compile_ids
                if message := _first_steps.after_step(repr(self), own.steps, ids):
                    own.unsaid.append(message)
        finally:
            while self._controller and self._controller.unsaid:
                # Between this and the user's line is the wrapper of disable().
                warnings.warn(self._controller.unsaid.pop(0), stacklevel=3)

    def __repr__(self) -> str:
        host = "" if self._host is None else f", host={self._host!r}"
        return f"MemoryLimit({self._limit!r}{host})"

    def __str__(self) -> str:
        if self._controller is None:
            return f"{self!r}: no step has run"
        return report.table(self._controller.status())
