# Owner(s): ["module: functorch"]
import contextlib
import functools
import gc
import os
import tempfile
import unittest

from ac_common_limit import Model, tokens, train
from activation_benchmark.arms import Settings
from activation_benchmark.isolation import Job
from activation_benchmark.measure import peak_bytes

import torch
import torch.distributed as dist
from torch._functorch import config
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.common_utils import run_tests, slowTest, TestCase
from torch.utils.memory_limit import MemoryLimit


LIMIT = 4 * 2**20


def ddp(compiles, depth=3):
    model = DistributedDataParallel(Model(depth=depth), bucket_cap_mb=0.03)
    return torch.compile(model, backend="aot_eager", disable=not compiles)


def fsdp2(compiles, depth=3):
    model, mesh = Model(depth=depth), dist.init_device_mesh("cpu", (2,))
    for layer in model.layers if compiles else ():
        layer.compile(backend="aot_eager")
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def unequal_batches(build, rank):
    lengths = [(1024, 640)[rank]] * 5
    expected = train(build(False), lengths)
    return expected, train(build(True), lengths, MemoryLimit(LIMIT))


@config.patch(activation_memory_tiling=False)
def offloading(build, rank):
    """The layers' inputs alone would take half of the limit."""
    expected = train(build(True, depth=16), [2048] * 5)
    limit = MemoryLimit(2 * LIMIT, host="16MiB")
    return expected, train(build(True, depth=16), [2048] * 5, limit), str(limit)


def one_cannot_fit(rank):
    try:
        train(ddp(True), [(64, 2**14)[rank]] * 3, MemoryLimit("1MiB"))
    except torch.OutOfMemoryError as error:
        return str(error)


def limit_per_graph(rank):
    model = ddp(True)
    with config.patch(
        activation_memory_budget_solver="peak_aware", activation_memory_peak_limit=LIMIT
    ):
        for _ in range(2):
            model(tokens(1024)).backward()
    model.zero_grad()
    return peak_bytes(lambda: model(tokens(1024)).backward())


def run_rank(rank, folder, _):
    store = dist.FileStore(os.path.join(folder, "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    works = {
        "ddp": functools.partial(unequal_batches, ddp),
        "fsdp2": functools.partial(unequal_batches, fsdp2),
        "ddp with a host": functools.partial(offloading, ddp),
        "fsdp2 with a host": functools.partial(offloading, fsdp2),
        "refusal": one_cannot_fit,
        "per_graph": limit_per_graph,
    }
    results = {}
    for name, work in works.items():
        torch._dynamo.reset()
        gc.freeze()
        results[name] = work(rank)
    dist.destroy_process_group()
    return results


@unittest.skipUnless(dist.is_available() and dist.is_gloo_available(), "needs gloo")
class TestRanks(TestCase):
    @slowTest
    def test_two_processes(self):
        settings = Settings(threads=1, timeout_s=300)
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            works = (functools.partial(run_rank, rank, folder) for rank in range(2))
            jobs = [stack.enter_context(Job(work, settings)) for work in works]
            first, second = (job.result() for job in jobs)

        for name in ("ddp", "fsdp2"):
            with self.subTest(f"{name} keeps the limit"):
                for expected, run in (first[name], second[name]):
                    self.assertLessEqual(max(run.peaks), LIMIT)
                    self.assertEqual(run.losses, expected.losses, atol=0, rtol=1e-5)
                self.assertGreater(max(first[name][0].peaks), LIMIT)
                self.assertGreater(first[name][1].peaks[-1], 0.8 * LIMIT)
            with self.subTest(f"{name} offloads"):
                key = f"{name} with a host"
                for expected, run, table in (first[key], second[key]):
                    self.assertLessEqual(max(run.peaks), 2 * LIMIT)
                    self.assertEqual(run.losses, expected.losses, atol=0, rtol=0)
                    self.assertRegex(table, r"offloaded at once +[\d.]+ MiB")
        with self.subTest("all raise if one cannot fit"):
            self.assertRegex(second["refusal"], "^MemoryLimit of 1.0 MiB cannot be met")
            self.assertEqual(first["refusal"], f"On rank 1: {second['refusal']}")
        with self.subTest("DDP's optimizer does not multiply a graph's limit"):
            self.assertLessEqual(first["per_graph"], 1.03 * LIMIT)


if __name__ == "__main__":
    run_tests()
