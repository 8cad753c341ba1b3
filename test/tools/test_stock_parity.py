# Owner(s): ["module: functorch"]

import json
import os
import subprocess
import sys
import unittest
from pathlib import Path

from budget_one_code import partitioned_code
from tool_fixtures import ToolTestCase

from torch._functorch import config
from torch.testing._internal.common_utils import slowTest
from torch_knapsack.install.installed import Install
from torch_knapsack.install.wheel import find_site


# Stock lacks the limit, so these fail unless the series is applied.
ROOMY_LIMIT = {
    "activation_memory_budget_solver": "peak_aware",
    "activation_memory_peak_limit": "1GiB",
}


def code_at_budget_one(settings, *options, **environment):
    script = Path(__file__).with_name("budget_one_code.py")
    output = subprocess.check_output(
        [sys.executable, script, json.dumps(settings), *options],
        env=os.environ | environment,
    )
    return json.loads(output)


def link_stock(site, target):
    """As ``overlay``, but for reading only: it links whole folders, and so is quick."""
    originals = {Path(path): x for path, x in Install(site).originals().items()}
    changed = {folder for path in originals for folder in path.parents}

    def link(path):
        if path in changed:
            (target / path).mkdir()
            for name in os.listdir(site / path):
                link(path / name)
        elif path not in originals:
            (target / path).symlink_to(site / path)
        elif originals[path] is not None:
            (target / path).write_bytes(originals[path])

    link(Path("torch"))


class TestStockParity(ToolTestCase):
    def stock_code(self, *options):
        link_stock(find_site(), self.tmp)
        self.assertFalse(list(self.tmp.glob("torch/_functorch/*/choose.py")))
        return code_at_budget_one(
            {}, *options, PYTHONPATH=str(self.tmp), PYTHONDONTWRITEBYTECODE="1"
        )

    def test_budget_one_cuts_the_graphs_that_stock_does(self):
        stock = self.stock_code("--quick")
        self.assertEqual([len(graphs) for graphs in stock.values()], [2] * 2)
        for settings in ({}, ROOMY_LIMIT):
            with config.patch(settings | {"enable_autograd_cache": False}):
                self.assertEqual(partitioned_code(), stock)

    @slowTest
    def test_budget_one_generates_the_code_that_stock_does(self):
        stock = self.stock_code()
        self.assertEqual([len(graphs) for graphs in stock.values()], [2] * 4)
        self.assertEqual(code_at_budget_one(ROOMY_LIMIT), stock)


if __name__ == "__main__":
    unittest.main()
