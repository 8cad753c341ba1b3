"""
Which tensors wait in host memory, and what that costs. All is data.

Tensors are offloaded between autograd nodes: a call's are sent while the next call runs,
and fetched while that one's backward does. So a call holds them on the device until it is
no longer the newest, and a copy is free if it takes no longer than a call. If the device has
no room for those of two calls, it waits for the copies instead.
"""

from __future__ import annotations

import functools
from typing import NamedTuple, TYPE_CHECKING

from torch._functorch._activation_checkpointing.knapsack import solve_knapsack


if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence

    from torch._functorch._activation_checkpointing.device import DeviceSpec
    from ..trace.points import StageId


# Tensors may be so many times larger than predicted, as where strides are padded.
SLACK = 1.01
# One below this share of what a call holds is not worth a copy.
_NEGLIGIBLE = 0.004
# Beyond what compute hides, a call may send these shares of all that it could save.
_SHARES = 0.25, 0.5, 1
_WORK_LIMIT = 10**6


class Offload(NamedTuple):
    """What a stage's calls send, the oldest first. As an allowance, the most they may."""

    call_bytes: int = 0
    total_bytes: int = 0
    # What stays of a call. One that holds no more than that sends nothing.
    kept_bytes: int = 0
    # The time that it adds to a step.
    seconds: float = 0
    # Whether its copies run beside other calls.
    overlaps: bool = True

    @property
    def calls(self) -> int:
        return self.total_bytes // max(self.call_bytes, 1)

    def of(self, calls: int) -> Offload:
        """The part of it that so many calls send."""
        seconds = calls * self.seconds / self.calls
        return self._replace(total_bytes=calls * self.call_bytes, seconds=seconds)


class Sender(NamedTuple):
    """What bears on a stage's copies, beside its plan."""

    # The most of its calls that are pending, and not the newest.
    calls: int = 0
    # The bytes of each input that nothing holds but the call.
    input_sizes: tuple[int, ...] = ()
    # Of its forward and of its backward. They stand for those of the next call.
    seconds: tuple[float, float] = 0, 0

    def hidden_bytes(self, device: DeviceSpec) -> int:
        return int(min(self._overlaps(device)) * device.link_bandwidth)

    def _overlaps(self, device: DeviceSpec) -> tuple[float, float]:
        return self.seconds if device.multiprocessors else (0, 0)

    def offload(
        self, saved_sizes: tuple[int, ...], allowance: Offload, device: DeviceSpec
    ) -> Offload:
        """As much as ``allowance`` lets a plan that saves these send."""
        if not (most_bytes := min(allowance.call_bytes, allowance.total_bytes)):
            return Offload()
        sizes = self.input_sizes + saved_sizes
        chosen = choose_tensors(sizes, most_bytes)
        if not (nbytes := sum(sizes[index] for index in chosen)):
            return Offload()
        calls = min(self.calls, allowance.total_bytes // nbytes)
        overlaps = allowance.overlaps
        # Even a copy that is hidden takes its share of the memory's bandwidth.
        seconds = sum(
            max(nbytes / device.link_bandwidth - overlap, 0)
            + nbytes / device.memory_bandwidth * bool(overlap)
            + len(chosen) * device.launch_seconds
            for overlap in (self._overlaps(device) if overlaps else (0, 0))
        )
        kept_bytes = sum(sizes) - nbytes
        return Offload(nbytes, calls * nbytes, kept_bytes, calls * seconds, overlaps)


@functools.lru_cache(1024)
def choose_tensors(sizes: tuple[int, ...], most_bytes: int) -> tuple[int, ...]:
    """The positions of those that come closest to ``most_bytes``."""
    least_bytes = _NEGLIGIBLE * sum(sizes)
    large = [index for index, nbytes in enumerate(sizes) if nbytes >= least_bytes]
    weights = [sizes[index] for index in large]
    if sum(weights) <= most_bytes:
        return tuple(large)
    found = solve_knapsack(weights, weights, most_bytes, work_limit=_WORK_LIMIT)
    return tuple(large[index] for index in found.saved)


def host_for_layers(input_sizes: Sequence[int], free_bytes: int) -> int:
    """For graphs that a host would have had cut into layers: all layers' inputs, or 0."""
    # One layer's input is in use, and another's on its way.
    fits = 2 * max(input_sizes, default=0) <= free_bytes
    return int(SLACK * sum(input_sizes)) if fits else 0


class Holdings(NamedTuple):
    sender: Sender
    # What a call holds, its inputs included, under the leanest plan and the fastest.
    lean_bytes: int
    fast_bytes: int


def divide_host(
    stages: Mapping[StageId, Holdings],
    wanted: Mapping[StageId, int],
    host_bytes: int,
    overlaps: bool = True,
) -> dict[StageId, Offload]:
    """
    Allowances of up to ``wanted`` bytes a call. What no plan can do without comes first,
    in the order of ``stages``. All get an equal share of what they want beyond that.
    """
    left_bytes, first, more = int(host_bytes / SLACK), {}, {}
    for stage, (sender, lean_bytes, _) in stages.items():
        nbytes = min(lean_bytes, wanted[stage])
        calls = min(sender.calls, left_bytes // max(nbytes, 1))
        first[stage] = Offload(nbytes, calls * nbytes)
        left_bytes -= calls * nbytes
        more[stage] = (wanted[stage] - nbytes) * calls
    share = min(left_bytes / max(sum(more.values()), 1), 1)
    allowances = {}
    for stage, (nbytes, total_bytes, *_) in first.items():
        total_bytes += int(share * more[stage])
        call_bytes = max(nbytes, total_bytes // max(stages[stage].sender.calls, 1))
        allowances[stage] = Offload(call_bytes, total_bytes, overlaps=overlaps)
    return allowances


def leanest_allowances(
    stages: Mapping[StageId, Holdings], host_bytes: int
) -> dict[StageId, Offload]:
    """Those that leave the least on the device: all that a call holds, and no overlap."""
    wanted = {stage: own.lean_bytes for stage, own in stages.items()}
    return divide_host(stages, wanted, host_bytes, overlaps=False)


def allowances_to_try(
    stages: Mapping[StageId, Holdings], device: DeviceSpec, host_bytes: int
) -> Iterator[dict[StageId, Offload]]:
    """From the copies that compute hides, to all that the host has room for."""
    last = None
    for share in (None, 0, *_SHARES):
        wanted = {}
        for stage, (sender, lean_bytes, fast_bytes) in stages.items():
            nbytes = min(sender.hidden_bytes(device), max(lean_bytes, fast_bytes))
            if share is not None:
                nbytes = max(nbytes, lean_bytes, int(share * fast_bytes))
            wanted[stage] = nbytes
        if (allowances := divide_host(stages, wanted, host_bytes)) != last:
            yield allowances
        last = allowances
