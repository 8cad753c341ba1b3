# Owner(s): ["module: functorch"]

import contextlib
import io
import re
import sys
from pathlib import Path

from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)


ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "benchmarks" / "dynamo" / "activation_memory"))

import longest
import run


@instantiate_parametrized_tests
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

    @parametrize("card,tokens", [(1000, 0), (9000, 4096), (10**6, 30 * 1024)])
    def test_longest_sequence_is_found_where_bytes_are_not_linear(self, card, tokens):
        def bytes_at(length):
            return (
                4096 + length // 2 + length**2 // 1024 if card > 9000 else 4096 + length
            )

        self.assertEqual(
            longest.longest(bytes_at, card), (tokens, bytes_at(tokens or 1024))
        )


if __name__ == "__main__":
    run_tests()
