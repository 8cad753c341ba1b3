# Owner(s): ["module: functorch"]
import sys
from pathlib import Path

from torch.testing._internal.common_utils import run_tests, TestCase


ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "benchmarks" / "dynamo" / "activation_memory"))

import check
from activation_benchmark.arms import Arm, Result


class TestVerdict(TestCase):
    def status(self, rounding_error=0.01, **figures):
        passing = dict(
            peak_bytes=110 << 20, predicted_peak_bytes=100 << 20, gradient_error=0.02
        )
        result = Result(**{**passing, **figures})
        check.judge(Arm("inductor", solver="peak_aware"), result, rounding_error)
        return result.status

    def test_gradients_may_differ_by_twice_what_rounding_does(self):
        self.assertEqual(self.status(), "ok")
        self.assertEqual(self.status(gradient_error=0.021), "mismatch")

    def test_gradients_that_are_nan_or_unchecked_never_pass(self):
        nan_error = float("inf")
        self.assertEqual(self.status(nan_error, gradient_error=nan_error), "mismatch")
        self.assertEqual(self.status(gradient_error=None), "failed")

    def test_peak_may_exceed_the_prediction_by_a_tenth(self):
        self.assertEqual(self.status(peak_bytes=111 << 20), "mismatch")
        self.assertEqual(self.status(predicted_peak_bytes=None), "mismatch")


if __name__ == "__main__":
    run_tests()
