# Owner(s): ["module: functorch"]

import json
import os
import subprocess
import sys
import unittest
from pathlib import Path

from tool_fixtures import ToolTestCase

from torch.testing._internal.common_utils import slowTest
from torch_knapsack.overlay import overlay
from torch_knapsack.wheel import find_site


def code_at_budget_one(settings, pythonpath=""):
    script = Path(__file__).with_name("budget_one_code.py")
    output = subprocess.check_output(
        [sys.executable, script, json.dumps(settings)],
        env={**os.environ, "PYTHONPATH": str(pythonpath)},
    )
    return json.loads(output)


class TestStockParity(ToolTestCase):
    @slowTest
    def test_budget_one_generates_the_code_that_stock_does(self):
        overlay(find_site(), self.tmp)
        self.assertFalse(list(self.tmp.glob("torch/_functorch/*/choose.py")))
        stock = code_at_budget_one({}, self.tmp)
        self.assertEqual([len(graphs) for graphs in stock.values()], [2] * 4)
        # Stock lacks the limit, so this fails unless the series is applied.
        settings = {
            "activation_memory_budget_solver": "peak_aware",
            "activation_memory_peak_limit": "1GiB",
        }
        self.assertEqual(code_at_budget_one(settings), stock)


if __name__ == "__main__":
    unittest.main()
