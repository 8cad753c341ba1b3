# Owner(s): ["module: functorch"]
import contextlib
import functools
import os
import tempfile
import unittest
from unittest import mock

from ac_common import budget_config
from activation_benchmark.arms import Settings
from activation_benchmark.isolation import Job
from activation_benchmark.measure import peak_bytes

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._functorch._activation_checkpointing.plan import register_plan_observer
from torch.distributed._functional_collectives import all_reduce
from torch.testing._internal.common_utils import run_tests, slowTest, TestCase


# Each rank's rows, and the limit.
CASES = {
    "one_needs_a_plan": ((256, 1024), 2_400_000),
    "one_needs_tiles": ((256, 1024), 1_300_000),
    "one_cannot_fit": ((64, 4096), 400_000),
}


def model(x, weights):
    x = x * all_reduce(x.detach().abs().mean(), "sum", dist.group.WORLD)
    for up, down in weights:
        x = x + F.dropout(F.gelu(x @ up) @ down, 0.1)
    return x.square().mean()


def run_case(rows, limit_bytes):
    shapes = (32, 128), (128, 32)
    weights = [[torch.randn(s).div(8).requires_grad_() for s in shapes] for _ in "abc"]
    x, plans = torch.randn(rows, 32), []
    options = {"activation_memory_peak_limit": limit_bytes}
    with (
        budget_config(1.0, "peak_aware", _sync_decision_cross_ranks=True, **options),
        register_plan_observer(plans.append),
    ):
        step = torch.compile(model, backend="aot_eager", fullgraph=True)
        try:
            step(x, weights).backward()
        except torch._dynamo.exc.BackendCompilerFailed as error:
            return str(error.inner_exception)
    peak = peak_bytes(lambda: step(x, weights).backward())
    return [node.name for node in plans[0].saved], len(plans[0].tiles), peak


def run_rank(rank, folder, _):
    store = dist.FileStore(os.path.join(folder, "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    gather, python = dist.all_gather_object, torch._C.DispatchKey.PythonDispatcher

    def checked_gather(*args, **kwargs):
        if torch._C._dispatch_tls_is_dispatch_key_included(python):
            raise AssertionError("under the Python dispatcher, gloo can deadlock")
        gather(*args, **kwargs)

    with mock.patch.object(dist, "all_gather_object", checked_gather):
        results = {name: run_case(rows[rank], n) for name, (rows, n) in CASES.items()}
    dist.destroy_process_group()
    return results


@unittest.skipUnless(dist.is_available() and dist.is_gloo_available(), "needs gloo")
class TestRanks(TestCase):
    @slowTest
    def test_two_processes_with_unequal_batches(self):
        settings = Settings(threads=1, timeout_s=300)
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            works = (functools.partial(run_rank, rank, folder) for rank in range(2))
            jobs = [stack.enter_context(Job(work, settings)) for work in works]
            small, large = (job.result() for job in jobs)

        with self.subTest("both take the plan that keeps the larger to its limit"):
            name = "one_needs_a_plan"
            self.assertEqual(small[name][:2], large[name][:2])
            self.assertLessEqual(large[name][2], 1.03 * CASES[name][1])
        with self.subTest("a rank tiles alone if no one plan will do"):
            name = "one_needs_tiles"
            self.assertGreater(large[name][1], 0)
            for _, _, peak in (small[name], large[name]):
                self.assertLessEqual(peak, 1.03 * CASES[name][1])
        with self.subTest("all raise if one cannot fit"):
            name = "one_cannot_fit"
            self.assertIn("the lowest peak reachable", large[name])
            self.assertEqual(small[name], f"On rank 1: {large[name]}")


if __name__ == "__main__":
    run_tests()
