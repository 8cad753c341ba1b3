# Owner(s): ["module: functorch"]
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

from ac_common_limit import MemoryLimitTestCase, Model, train

import torch
from torch._dynamo.memory_limit.host import machine
from torch._dynamo.memory_limit.host.pool import HostPool
from torch._functorch import config
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.utils.memory_limit import MemoryLimit


MiB = 2**20


def row(limit, name):
    return float(re.search(rf"{name} +([\d.]+) MiB", str(limit))[1])


def entered(*args, **kwargs):
    with MemoryLimit(*args, **kwargs) as limit:
        return limit


@instantiate_parametrized_tests
class TestShare(MemoryLimitTestCase):
    def setUp(self):
        super().setUp()
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.root = Path(folder.name)
        ours = re.compile("SLURM_|OMPI_|MPI_|MV2_|LOCAL_WORLD_SIZE")
        others = {k: v for k, v in os.environ.items() if not ours.match(k)}
        for patch in (
            mock.patch.object(machine, "PROC", self.root / "proc"),
            mock.patch.dict(os.environ, others, clear=True),
        ):
            patch.start()
            self.addCleanup(patch.stop)

    def write(self, files):
        for name, text in files.items():
            (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")

    def confine(self, kind):
        """To 400 MiB, as each of these does it."""
        if kind == "docker":  # The container sees only its own group.
            group, mount = "0::/", "/ {} rw - cgroup2 cgroup rw"
            files = {"memory.max": 400 * MiB}
        elif kind == "docker_v1":
            group = "5:cpu:/other\n4:memory:/docker/a"
            mount = "/docker/a {} rw shared:1 - cgroup cgroup rw,memory"
            files = {"memory.limit_in_bytes": 400 * MiB}
        else:  # The limit is on a group further up.
            group, mount = "0::/job_1/step_0", "/ {} rw - cgroup2 cgroup2 rw"
            files = {"job_1/memory.max": 400 * MiB, "job_1/step_0/memory.max": "max"}
        self.write(
            {
                "proc/self/cgroup": group,
                "proc/self/mountinfo": "40 36 0:36 " + mount.format(self.root / "fs"),
                **{f"fs/{name}": text for name, text in files.items()},
            }
        )

    @parametrize("kind", ["docker", "docker_v1", "slurm"])
    def test_a_control_group_sets_the_whole(self, kind):
        self.confine(kind)
        limit = entered("25%", "cpu", host="50%")
        self.assertEqual((row(limit, "\nlimit"), row(limit, "host limit")), (100, 200))
        with self.assertRaisesRegex(
            ValueError, "this container or job has.* 400.0 MiB"
        ):
            MemoryLimit("1GiB", host="401MiB")

    def test_a_slurm_job_without_a_control_group_does_too(self):
        for memory in (
            {"SLURM_MEM_PER_NODE": "400"},
            {"SLURM_MEM_PER_CPU": "100", "SLURM_CPUS_ON_NODE": "4"},
        ):
            with mock.patch.dict(os.environ, memory):
                self.assertEqual(row(entered("1GiB", host="50%"), "host limit"), 200)
                with self.assertRaisesRegex(ValueError, "this SLURM job has"):
                    MemoryLimit("1GiB", host="401MiB")

    @parametrize(
        "name",
        ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"],
    )
    def test_processes_divide_it_though_the_limit_was_made_before_them(self, name):
        self.confine("docker")
        share, size = (MemoryLimit("1GiB", host=x) for x in ("80%", "101MiB"))
        with mock.patch.dict(os.environ, {name: "4"}):
            with share:
                self.assertEqual(row(share, "host limit"), 80)
            self.assertRaisesRegex(ValueError, "each of 4 ranks", size.__enter__)


class TestPinning(MemoryLimitTestCase):
    def run_with_slabs(self, count, nbytes):
        def new_slab(pool, size, real=HostPool._new_slab):
            if pool.taken_bytes >= count * MiB:
                raise torch.OutOfMemoryError("CUDA error: out of memory\nSearch for it")
            return real(pool, size)

        model = Model(depth=12)
        for layer in model.layers:
            layer.compile(backend="aot_eager")
        limit = MemoryLimit(nbytes, host="64MiB")
        with (
            config.patch(activation_memory_tiling=False),
            mock.patch.object(HostPool, "_new_slab", new_slab),
            self.assertWarnsRegex(UserWarning, f"host's memory ran out after {count}"),
        ):
            return limit, train(model, [2048] * 6, limit)

    def test_plans_keep_to_what_could_be_pinned(self):
        limit, run = self.run_with_slabs(2, 7 * MiB)
        self.assertLessEqual(max(run.peaks), 7 * MiB)
        self.assertEqual(run.losses, train(Model(depth=12), [2048] * 6).losses)
        self.assertTrue(limit.settled)
        self.assertLessEqual(row(limit, "offloaded at once"), 2)


if __name__ == "__main__":
    run_tests()
