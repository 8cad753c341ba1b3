# Owner(s): ["module: functorch"]
import contextlib
import csv
import io
import math
import re
import sys
import tempfile
from pathlib import Path

from ac_common_limit import MemoryLimitTestCase

import torch
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import (
    parametrize,
    run_tests,
    slowTest,
    subtest,
    TestCase,
)


ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "benchmarks" / "dynamo" / "activation_memory"))

import longest
import run


class TestLongest(TestCase):
    def test_the_search_ends_within_a_hundredth(self):
        shapes = {
            "linear": lambda n: 4096 + 3 * n,
            "quadratic": lambda n: 4096 + n // 2 + n**2 // 1024,
            "refused early": lambda n: n if n < 200_000 else math.inf,
            "never fits": lambda n: 10**7,
        }
        for name, bytes_at in shapes.items():
            with self.subTest(name):
                lengths = range(1024, 10**6, 1024)
                most = max((n for n in lengths if bytes_at(n) <= 10**6), default=0)
                found = longest.longest(bytes_at, 10**6)
                self.assertTrue(0.99 * most <= found <= most, (found, most))


class TestSteps(MemoryLimitTestCase):
    @parametrize(
        "flags,gib",
        [
            subtest(("--model llama --layers 4 --backend aot_eager", 15), "aot_eager"),
            subtest(("", 71.25), "llama3_8b", [slowTest]),
        ],
    )
    def test_no_step_reserves_more_than_the_limit(self, device, flags, gib):
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < gib * 2**30:
            self.skipTest(f"needs {gib} GiB")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            status = run.main(["steps", "--limit", f"{gib}GiB", *flags.split()])
        rows = re.findall(r"\| \d \| (\S+) \| (\S+) \|", printed.getvalue())
        allocated, reserved = ([*map(float, column)] for column in zip(*rows))
        self.assertLessEqual(max(reserved), gib)
        self.assertGreater(allocated[-1], 0.8 * gib)
        self.assertEqual(status, 0)

    @slowTest
    def test_times_stand_beside_their_rivals_and_their_predictions(self, device):
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "times.csv")
            flags = f"gpu-time --layers 6 --backend aot_eager -n 1 --output {output}"
            with contextlib.redirect_stdout(io.StringIO()):
                self.assertEqual(run.main(flags.split()), 0)
            rows = {
                x["arm"]: x for x in csv.DictReader(output.read_text().splitlines())
            }
        for rival in ("checkpoint", "expert"):
            ours = rows[f"limit_of_{rival}"]
            self.assertEqual(ours["limit_bytes"], rows[rival]["reserved_bytes"])
            ratio = int(ours["allocated_bytes"]) / int(ours["predicted_bytes"])
            self.assertTrue(0.9 < ratio < 1.03, ratio)
        self.assertEqual(rows["offloading"]["rival"], "limit_of_expert")


instantiate_device_type_tests(TestSteps, globals(), only_for="cuda")


if __name__ == "__main__":
    run_tests()
