# Owner(s): ["module: functorch"]
import functools
import multiprocessing
import os
import signal
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.testing._internal.common_utils import IS_WINDOWS, run_tests, TestCase


ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "benchmarks" / "dynamo" / "activation_memory"))

from activation_benchmark.arms import Arm, ArmFailed, Result, Settings, Step
from activation_benchmark.isolation import run_isolated
from activation_benchmark.results import read_result, result_cells
from activation_benchmark.runner import Runner


def process_kind():
    return type(multiprocessing.current_process()).__name__


def small_step():
    model = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(8, 8), nn.Tanh())))
    return Step(model, [torch.randn(256, 8)], loss_fn=torch.sum)


class TestIsolation(TestCase):
    def failure_of(self, work, **settings):
        with self.assertRaises(ArmFailed) as caught:
            run_isolated(work, Settings(**settings))
        return caught.exception

    def test_each_arm_has_its_own_process_and_cache(self):
        cache = functools.partial(os.getenv, "TORCHINDUCTOR_CACHE_DIR")
        for work in (os.getpid, cache):
            seen = {work(), *(run_isolated(work, Settings()) for _ in range(2))}
            self.assertEqual(len(seen), 3)

    def test_arm_is_not_forked_where_there_is_a_gpu(self):
        with mock.patch("torch.cuda.is_available", lambda: True):
            self.assertEqual(run_isolated(process_kind, Settings()), "SpawnProcess")

    def test_a_failed_allocation_is_out_of_memory(self):
        work = functools.partial(torch.empty, 2**60, dtype=torch.uint8)
        self.assertEqual(self.failure_of(work).status, "oom")

    def test_an_exception_is_reported_with_its_message(self):
        failure = self.failure_of(functools.partial(int, "x"))
        self.assertEqual(failure.status, "failed")
        self.assertIn("ValueError: invalid literal", failure.detail)

    @unittest.skipIf(IS_WINDOWS, "needs POSIX signals")
    def test_a_killed_or_hung_arm_is_reported(self):
        die = functools.partial(signal.raise_signal, signal.SIGKILL)
        self.assertEqual(self.failure_of(die).status, "oom")
        self.assertEqual(self.failure_of(signal.pause, timeout_s=0.1).status, "timeout")


class TestRunner(TestCase):
    def runner(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        return Runner(small_step, Settings(tolerance=1e-6, threads=1), scratch.name)

    def test_compiling_ahead_changes_no_figure(self):
        arm, ahead = Arm("aot_eager", solver="peak_aware", budget=0.0), self.runner()
        with ahead.compiling_ahead(arm) as job:
            job.wait()
            results = [ahead.run(arm), self.runner().run(arm)]
        for result in results:
            self.assertEqual((result.status, result.graphs), ("ok", 1), result.detail)
            result.first_step_s = result.solve_ms = None
        self.assertEqual(*map(vars, results))

    def test_limits_follow_from_a_recalled_default_peak(self):
        def recall(arm):
            return Result(peak_bytes=1000)

        announced = []
        ran = self.runner().run_all([Arm("inductor")], announced.append, [0.7], recall)
        self.assertEqual([arm.peak_limit for arm, _ in ran], [None, 700])
        self.assertEqual(len(announced), 2)

    def test_result_survives_its_row(self):
        result = Result("oom", "why", 2**40 + 1, step_ms=0.25, proved_optimal=False)
        self.assertEqual(vars(read_result(result_cells(result))), vars(result))


if __name__ == "__main__":
    run_tests()
