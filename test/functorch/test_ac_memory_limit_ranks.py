# Owner(s): ["module: functorch"]
import contextlib
import datetime
import functools
import gc
import os
import re
import tempfile
import unittest
import warnings

from ac_common_limit import Layer, Model, OpLog, tokens, train
from activation_benchmark.arms import Settings
from activation_benchmark.isolation import Job
from activation_benchmark.measure import peak_bytes

import torch
import torch.distributed as dist
from torch._dynamo.memory_limit.host import machine
from torch._dynamo.memory_limit.host.homes import can_move
from torch._functorch import config
from torch._functorch._activation_checkpointing.summary import format_bytes
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    TestCase,
)
from torch.utils.checkpoint import checkpoint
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
    # DDP's optimizer refuses buckets this small, and a limit turns it off too.
    with torch._dynamo.config.patch(optimize_ddp=False):
        expected = train(build(True, depth=16), [2048] * 5)
    limit = MemoryLimit(2 * LIMIT, host="16MiB")
    run = train(model := build(True, depth=16), [2048] * 5, limit)
    if build is ddp:
        # It replaces its buckets in step 2, and the meter does not see the old ones go.
        run.peaks[1] -= sum(x.nbytes for x in model.parameters())
    return expected, run, str(limit)


@config.patch(activation_memory_tiling=False)
def placed(rank):
    """Return whether the weights are those without a limit, and the limit's table."""

    def weights(limit):
        model = Model(width=128, depth=6)
        model = DistributedDataParallel(limit.place(model) if limit else model)
        for layer in model.module.layers:
            layer.compile(backend="aot_eager")
        train(model, [(64, 48)[rank]] * 5, limit, batches=2)
        return [x.detach().clone().numpy().tobytes() for x in model.parameters()]

    # DDP keeps 3.1 MiB of buckets on the device.
    limit = MemoryLimit(7 * 2**20, "cpu", host="32MiB")
    return weights(None) == weights(limit), str(limit)


def one_cannot_fit(rank):
    try:
        train(ddp(True, depth=1), [(64, 2**14)[rank]] * 3, MemoryLimit("1MiB"))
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


def run_rank(rank, folder, works, _):
    store = dist.FileStore(os.path.join(folder, "store"), 2)
    timeout = datetime.timedelta(seconds=400)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timeout
    )
    results = {}
    for name, work in works.items():
        torch._dynamo.reset()
        gc.freeze()
        results[name] = work(rank)
        dist.barrier()
    dist.destroy_process_group()
    return results


def on_two_ranks(**works):
    settings = Settings(threads=1, timeout_s=600)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        ranks = (functools.partial(run_rank, rank, folder, works) for rank in range(2))
        jobs = [stack.enter_context(Job(work, settings)) for work in ranks]
        return [job.result() for job in jobs]


def out_of_step(rank):
    """Nothing here is done by both ranks alike. Return the weights, and the warnings."""
    torch.manual_seed(0)
    linear, limit = torch.nn.Linear(8, 8), MemoryLimit("1GiB", host="40%")
    model = DistributedDataParallel(torch.compile(linear, backend="aot_eager"))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(fails=False):
        with contextlib.suppress(OSError), limit:
            model(torch.randn(4, 8) + rank).sum().backward()
            optimizer.step()
            if fails:
                raise OSError

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for number in range(3):
            step(fails=number == rank)
            if rank == 0:
                with limit, torch.no_grad():
                    linear(torch.randn(4, 8))
        if rank == 1:  # A limit that no other rank has.
            with MemoryLimit("1GiB"):
                linear(torch.randn(4, 8))
        with model.join():
            for _ in range(2 + 3 * rank):
                step()
    waits = [str(w.message) for w in caught if "waited" in str(w.message)]
    return linear.weight.tolist(), waits, str(limit)


def barrier_inside_one_block(rank):
    """Rank 1 cannot end its block until rank 0 has ended its own."""
    model = ddp(True, depth=1)
    dist.distributed_c10d._get_default_store().set_timeout(
        datetime.timedelta(seconds=1)
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with MemoryLimit("1GiB"):
            model(tokens(8)).backward()
            if rank == 1:
                dist.barrier()
        if rank == 0:
            dist.barrier()
    return [str(w.message) for w in caught if "waited" in str(w.message)]


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return all_reduce(x, "sum", dist.group.WORLD) + 0

    @staticmethod
    def backward(ctx, gradient):
        return all_reduce(gradient, "sum", dist.group.WORLD) + 0


class Towers(torch.nn.Module):
    """A size tells each collective from the others. No data orders the towers' own."""

    def __init__(self, checkpoints):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(Layer(32) for _ in range(3))
        self.checkpoints = checkpoints

    def gate(self, index, x):
        return x * Summed.apply(x[:, : index + 1].mean(0)).mean().cos()

    def forward(self, x):
        towers = [x, -x]
        for index, layer in enumerate(self.layers):
            gate = functools.partial(self.gate, index)
            if self.checkpoints and index < 2:
                gate = functools.partial(checkpoint, gate, use_reentrant=False)
            towers[index % 2] = gate(layer(towers[index % 2]))
        return (towers[0] * towers[1]).mean()


def on_different_plans(backend, checkpoints, rank):
    model = DistributedDataParallel(Towers(checkpoints), bucket_cap_mb=0.03)
    x = torch.randn((64, 1024)[rank], 32)
    expected = torch.autograd.grad(model.module(x), list(model.parameters()))
    expected = (
        all_reduce(torch.cat([g.flatten() for g in expected]), "sum", dist.group.WORLD)
        / 2
    )
    model.module.compile(backend=backend, fullgraph=True)
    limit, orders, errors = MemoryLimit((2**30, 2**20)[rank], strict=False), [], []
    for _ in range(3):
        with OpLog() as log, limit:
            model(x).backward()
        found = torch.cat([x.grad.flatten() for x in model.parameters()])
        errors.append(float((found - expected).norm() / expected.norm()))
        orders.append([n for op, n in log.ops if re.search("all_?reduce", str(op))])
        model.zero_grad()
    return orders, errors, str(limit)


@unittest.skipUnless(dist.is_available() and dist.is_gloo_available(), "needs gloo")
@instantiate_parametrized_tests
class TestRanks(TestCase):
    def test_a_job_runs_whatever_its_ranks_do_apart(self):
        first, second = on_two_ranks(
            refusal=one_cannot_fit, apart=out_of_step, barrier=barrier_inside_one_block
        )
        with self.subTest("all raise if one cannot fit"):
            self.assertRegex(second["refusal"], "^MemoryLimit of 1.0 MiB cannot be met")
            self.assertEqual(first["refusal"], f"On rank 1: {second['refusal']}")
        with self.subTest("none waits for a rank that does something else"):
            self.assertEqual(first["apart"][:2], (second["apart"][0], []))
            self.assertEqual(second["apart"][1], [])
        with self.subTest("they divide the host, though no launcher has counted them"):
            size = format_bytes(int(0.2 * machine.total_bytes()))
            self.assertRegex(first["apart"][2], f"host limit +{size}")
        with self.subTest("a wait that cannot end keeps to the timeout, and says so"):
            self.assertRegex(first["barrier"][0], "rank 0 waited 1 s for 1 of 2 ranks")

    @slowTest
    @parametrize(
        "backend, checkpoints",
        [("aot_eager", False), ("aot_eager", True), ("inductor", True)],
    )
    def test_ranks_on_different_plans_issue_collectives_in_one_order(
        self, backend, checkpoints
    ):
        work = functools.partial(on_different_plans, backend, checkpoints)
        (orders, errors, table), (others, more_errors, other_table) = (
            result["work"] for result in on_two_ranks(work=work)
        )
        self.assertRegex(table, "predicted slowdown +0%")
        self.assertNotRegex(other_table, "predicted slowdown +0%")
        self.assertEqual(orders, others)
        self.assertGreater(len(orders[-1]), 6)
        self.assertLess(max(errors + more_errors), 1e-4)

    @slowTest
    @unittest.skipUnless(can_move(torch.device("cpu")), "storages cannot be swapped")
    def test_ddp_trains_a_model_that_lives_on_the_host_to_the_bit(self):
        for result in on_two_ranks(placed=placed):
            is_same, table = result["placed"]
            self.assertTrue(is_same)
            self.assertRegex(table, "(?s)weights on the host.*gradients on the host")

    @slowTest
    def test_two_processes(self):
        first, second = on_two_ranks(
            ddp=functools.partial(unequal_batches, ddp),
            fsdp2=functools.partial(unequal_batches, fsdp2),
            ddp_with_a_host=functools.partial(offloading, ddp),
            fsdp2_with_a_host=functools.partial(offloading, fsdp2),
            per_graph=limit_per_graph,
        )
        for name in ("ddp", "fsdp2"):
            with self.subTest(f"{name} keeps the limit"):
                for expected, run in (first[name], second[name]):
                    self.assertLessEqual(max(run.peaks), LIMIT)
                    self.assertEqual(run.losses, expected.losses, atol=0, rtol=1e-5)
                self.assertGreater(max(first[name][0].peaks), LIMIT)
                self.assertGreater(first[name][1].peaks[-1], 0.8 * LIMIT)
            with self.subTest(f"{name} offloads"):
                key = f"{name}_with_a_host"
                for expected, run, table in (first[key], second[key]):
                    self.assertLessEqual(max(run.peaks), 2 * LIMIT)
                    # A lean plan takes the loss from logsumexp, which rounds otherwise.
                    self.assertEqual(run.losses, expected.losses, atol=0, rtol=1e-6)
                    # FSDP2's shards leave more room, and no more is sent than must be.
                    self.assertRegex(table, r"offloaded at once +[\d.]+ [KM]iB")
        with self.subTest("DDP's optimizer does not multiply a graph's limit"):
            self.assertLessEqual(first["per_graph"], 1.03 * LIMIT)


if __name__ == "__main__":
    run_tests()
