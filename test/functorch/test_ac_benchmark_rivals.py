# Owner(s): ["module: functorch"]

import contextlib
import io
import re
import sys
from pathlib import Path

from torch.testing._internal.common_utils import run_tests, TestCase


ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "benchmarks" / "dynamo" / "activation_memory"))

import run


class TestRivals(TestCase):
    def test_step_time_compares_ours_with_the_arm_that_set_its_limit(self):
        flags = (
            "step-time --only unet --backend aot_eager --layers 2 --batch-size 2 -n 1"
        )
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            self.assertEqual(run.main(flags.split()), 0)
        output = printed.getvalue()
        limit = re.search(r"\| compiled_checkpoint \| ([\d.]+)", output)[1]
        self.assertRegex(output, rf"within {limit} MiB .* of compiled_checkpoint")


if __name__ == "__main__":
    run_tests()
