# Owner(s): ["module: functorch"]
import csv
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from torch.testing._internal.common_utils import IS_LINUX, run_tests, TestCase


@unittest.skipUnless(IS_LINUX, "the benchmark reads /proc")
class TestKnapsackBenchmark(TestCase):
    def benchmark(self, *args: str) -> list[dict[str, str]]:
        script = Path(__file__).with_name("knapsack_solvers.py")
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder) / "results.csv"
            command = [sys.executable, script, *args, "--output", output]
            subprocess.run([*command, "--solvers", "ours", "dp"], check=True)
            return list(csv.DictReader(output.read_text().splitlines()))

    def test_dp_solves_the_same_integer_problem(self) -> None:
        ours, dp = self.benchmark("irreducible", "-k", "fill n=20 W=1.0e+04")
        self.assertEqual((ours["status"], dp["status"]), ("ok", "ok"))
        self.assertEqual(ours["value"], dp["value"])

    def test_running_out_of_memory_is_a_result(self) -> None:
        ours, dp = self.benchmark("paper", "-k", "weak n=10 ", "--memory-cap", "1")
        self.assertEqual((ours["status"], dp["status"]), ("ok", "out of memory"))


if __name__ == "__main__":
    run_tests()
