# Owner(s): ["module: functorch"]
import contextlib
import io
import re
import sys
from pathlib import Path

from ac_common_limit import MemoryLimitTestCase

import torch
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import (
    parametrize,
    run_tests,
    slowTest,
    subtest,
)


ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "benchmarks" / "dynamo" / "activation_memory"))

import run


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


instantiate_device_type_tests(TestSteps, globals(), only_for="cuda")


if __name__ == "__main__":
    run_tests()
