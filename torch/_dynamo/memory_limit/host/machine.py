"""The memory that this machine lets a process have, and how many ranks share that."""

from __future__ import annotations

import os
import platform
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TYPE_CHECKING

from torch._functorch._activation_checkpointing.summary import format_bytes


if TYPE_CHECKING:
    from collections.abc import Iterator

    from .peers import Peers


PROC = Path("/proc")
# A control group's limit, by the type of its file system.
_LIMIT_FILES = {"cgroup2": "memory.max", "cgroup": "memory.limit_in_bytes"}
# The processes on this machine, where they have no process group to count them in.
_TASK_COUNTS = (
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "SLURM_NTASKS_PER_NODE",
)


class Pool(NamedTuple):
    """Memory that several processes may draw from."""

    nbytes: int
    # As a message calls it.
    owner: str
    # Equal in all processes that share it, and in no others.
    key: str


def _control_groups() -> Iterator[Path]:
    """The files that limit this process's groups, and the groups that those are in."""
    groups = {}
    for line in (PROC / "self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in (PROC / "self/mountinfo").read_text().splitlines():
        mount, _, system = line.partition(" - ")
        (root, point), kind = mount.split()[3:5], system.split()[0]
        if kind in groups and groups[kind].is_relative_to(root):
            own = groups[kind].relative_to(root)
            files = (Path(point, x, _LIMIT_FILES[kind]) for x in (own, *own.parents))
            yield from filter(os.path.exists, files)


def _slurm_bytes() -> int:
    """A cluster may enforce a job's memory by polling, and not by a control group."""
    per_node, per_cpu, cpus = (
        int(os.getenv(f"SLURM_{name}") or 0)
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    return (per_node or per_cpu * cpus) * 2**20


def _pools() -> list[Pool]:
    """The machine's own comes first."""
    boot = PROC / "sys/kernel/random/boot_id"
    # Containers on one machine have names of their own.
    machine = boot.read_text().strip() if boot.exists() else platform.node()
    total_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    found = [Pool(total_bytes, "this machine", machine)]
    for file in _control_groups() if (PROC / "self/cgroup").exists() else ():
        if (text := file.read_text().strip()) != "max":
            key = f"{machine}/{file.parent.stat().st_ino}"
            found.append(Pool(int(text), "this container or job", key))
    if nbytes := _slurm_bytes():
        key = f"{machine}/slurm/{os.getenv('SLURM_JOB_ID')}"
        found.append(Pool(nbytes, "this SLURM job", key))
    return [pool for pool in found if pool.nbytes <= total_bytes]


def total_bytes() -> int:
    return min(pool.nbytes for pool in _pools())


def host_bytes(nbytes: int, share: float, peers: Peers | None) -> int:
    """A size, or else a share, that holds for each of the ranks that share a pool."""
    pools = _pools()
    if peers and "LOCAL_WORLD_SIZE" not in os.environ:
        counts = peers.count_sharers([pool.key for pool in pools])
    else:
        tasks = filter(None, map(os.getenv, _TASK_COUNTS))
        count = int(os.getenv("LOCAL_WORLD_SIZE") or next(tasks, 1))
        counts = [(count, count)] * len(pools)
    for pool, (ranks, _) in zip(pools, counts):
        if ranks * nbytes > pool.nbytes:
            each = f" for each of {ranks} ranks" if ranks > 1 else ""
            raise ValueError(
                f"MemoryLimit's host: {format_bytes(nbytes)}{each} is more than "
                f"{pool.owner} has, which is {format_bytes(pool.nbytes)}."
            )
    parts = (pool.nbytes / most for pool, (_, most) in zip(pools, counts))
    return nbytes or int(share * min(parts))
