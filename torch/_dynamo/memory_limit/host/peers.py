"""
What a limit tells the other ranks of its job, through the job's store.

Nothing here is a collective. A rank may evaluate alone, skip a step, catch an exception or
have no limit, so no rank can count on another to come. It waits only for one that has said
that it will, and not for long, since that one may in turn be waiting for a collective.
"""

from __future__ import annotations

import contextlib
import os
import time
import warnings
from collections import Counter
from typing import Any, TYPE_CHECKING

import torch.distributed as dist


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence


# After a step's last collective, a rank has little left to do but update its weights.
_PATIENCE_SECONDS = 10.0
_POLL_SECONDS = 0.002

# Ranks know a step by the collectives before it, and by the steps that have trained since
# the last of those. So they agree again after uneven numbers of steps. This has the latter
# by the former, for all of the process's limits.
_steps_since: Counter[int] = Counter()


def _collectives_so_far() -> int:
    # The job may have ended, and not every backend counts them.
    with contextlib.suppress(RuntimeError, ValueError):
        group: Any = dist.distributed_c10d._get_default_group()
        return group._get_sequence_number_for_group()
    return 0


def _unless_store_is_gone() -> contextlib.AbstractContextManager[None]:
    """The rank that hosts it may have finished."""
    return contextlib.suppress(dist.DistError)


class Peers:
    def __init__(self) -> None:
        # torchrun's store outlives a restart of its workers.
        prefix = f"memory_limit/{os.getenv('TORCHELASTIC_RESTART_COUNT', 0)}"
        store: Any = dist.distributed_c10d._get_default_store()
        self._store = dist.PrefixStore(prefix, store)
        self._rank, self._count = dist.get_rank(), dist.get_world_size()
        group: Any = dist.group.WORLD
        backends = map(group._get_backend, group._device_types)
        options = (getattr(backend, "options", None) for backend in backends)
        timeouts = store.timeout, *(x._timeout for x in options if x is not None)
        self._seconds = min(_PATIENCE_SECONDS, *(x.total_seconds() for x in timeouts))
        self._is_judging, self._collectives, self._name = False, 0, ""

    @classmethod
    def of_job(cls) -> Peers | None:
        is_job = dist.is_available() and dist.is_initialized()
        has_peers = (
            is_job and dist.get_world_size() > 1 and dist.get_backend() != "fake"
        )
        return cls() if has_peers else None

    def _wait(self, missing: Callable[[], int], what: str, outcome: str) -> int:
        """Until no rank is ``missing``. Return how many still are."""
        end = time.monotonic() + self._seconds
        while (count := missing()) and time.monotonic() < end:
            time.sleep(_POLL_SECONDS)
        if count:
            warnings.warn(
                f"MemoryLimit: rank {self._rank} waited {self._seconds:g} s for {count} "
                f"of {self._count} ranks to {what}, and goes on. {outcome}",
                stacklevel=2,
            )
        return count

    def count_sharers(self, keys: Sequence[str]) -> list[tuple[int, int]]:
        """For each of this rank's ``keys``: how many ranks have it, at least and at most."""
        store = self._store
        if store.add(f"host/rank/{self._rank}", 1) == 1:
            for key in (*keys, "all"):
                store.add(f"host/{key}", 1)
        silent = self._wait(
            lambda: self._count - int(store.get("host/all")),
            "say which machine they are on",
            "They are taken to share this machine's memory.",
        )
        counts = (max(store.add(f"host/{key}", 0), 1) for key in keys)
        return [(count, min(count + silent, self._count)) for count in counts]

    def begin_step(self, may_refuse: bool) -> None:
        self._is_judging, self._collectives = may_refuse, _collectives_so_far()
        if self._collectives not in _steps_since:
            _steps_since.clear()
        self._name = f"{self._collectives}/{_steps_since[self._collectives]}"
        if may_refuse:
            with _unless_store_is_gone():
                self._store.add(f"judging/{self._name}", 1)

    def end_step(self, trained: bool, refusal: str | None, waits: bool) -> str | None:
        """
        Return ``refusal``, or else another rank's of this step. All must raise it if any
        does, or a batch size finder would start again on some ranks alone.
        """
        store = self._store
        judging, refused = f"judging/{self._name}", f"refused/{self._name}"
        _steps_since[self._collectives] += trained
        with _unless_store_is_gone():
            if trained and refusal:
                store.compare_set(refused, "", f"On rank {self._rank}: {refusal}")
            if self._is_judging or (trained and refusal):
                store.add(judging, -self._is_judging)
            if refusal or not (trained and waits and store.check([judging])):
                return refusal
            self._wait(
                lambda: int(store.get(judging)),
                "end the same step under their limits",
                "If one of them refuses that step, it raises alone.",
            )
            return store.get(refused).decode() if store.check([refused]) else None
        return refusal
