# Owner(s): ["module: functorch"]

import os
import signal
import unittest
from unittest import mock

from tool_fixtures import (
    BLOCK,
    install_torch,
    make_block_series,
    make_series,
    NEW,
    OLD,
    snapshot,
    start,
    STOCK,
    ToolTestCase,
    write,
)

from torch.testing._internal.common_utils import slowTest
from torch_knapsack.errors import ToolError
from torch_knapsack.install import self_check, wheel
from torch_knapsack.install.installed import Install
from torch_knapsack.install.overlay import overlay


NIGHTLY = "3.0.0.dev20270101+vendor"
# The tool's command line, in a process that cannot import torch.
_TOOL = (
    "import sys; sys.modules['torch'] = None; "
    "from torch_knapsack.cli import main; sys.exit(main())"
)


def tool(*args):
    process = start("-c", _TOOL, *args)
    output, _ = process.communicate()
    return process.returncode, output


class TestUntested(ToolTestCase):
    """On a stand-in for torch, whose import decides how the self-check ends."""

    def setUp(self):
        super().setUp()
        self.old = make_series(self.tmp / "old", OLD)
        self.new = make_series(self.tmp / "new", NEW)
        self.site = self.tmp / "site"
        self.on_import(b"raise ImportError('no such operator')")
        self.install = Install(self.site)

    def on_import(self, code, version=NIGHTLY):
        install_torch(self.site, version, {**STOCK, "torch/__init__.py": code})

    def assertPutBack(self, message, patchset):
        before = snapshot(self.site)
        with self.assertRaisesRegex(ToolError, message):
            self.install.apply(patchset, untested=True)
        self.assertEqual(snapshot(self.site), before)

    def test_failed_check_says_why_and_restores_stock(self):
        self.assertPutBack("(?s)self-check failed.*no such operator", self.new)

    def test_check_sees_the_patched_files(self):
        self.on_import(b"from torch.plan import budget; raise ValueError(budget)")
        self.assertPutBack("ValueError: 3", self.new)

    def test_failed_check_restores_the_earlier_series(self):
        self.on_import(b"raise ImportError", "2.13.0")
        self.install.apply(self.old)
        self.assertPutBack("self-check failed", self.new)
        self.assertPutBack("self-check failed", self.old)
        self.assertIn(": applied", self.install.status(self.old))

    def test_failed_check_restores_what_an_upgrade_of_torch_left(self):
        install_torch(self.site)
        self.install.apply(self.old)
        install_torch(self.site, NIGHTLY, {**STOCK, "torch/other.py": b"newer = 1\n"})
        self.assertPutBack("self-check failed", self.new)

    def test_check_that_hangs_is_stopped(self):
        self.on_import(b"import time; time.sleep(60)")
        with mock.patch.object(self_check, "TIMEOUT_SECONDS", 0.5):
            self.assertPutBack("took over 0.5 seconds", self.new)

    def test_kill_during_the_check_does_not_count_as_applied(self):
        self.on_import(b"import os; os.kill(os.getppid(), 9); os._exit(0)")
        stock = snapshot(self.site)
        args = ["--untested", "--site", self.site, "--patches", self.tmp / "new"]
        with mock.patch.dict(os.environ, TMPDIR=str(self.tmp)):
            self.assertEqual(tool("apply", *args)[0], -signal.SIGKILL)
        self.assertRegex(self.install.status(self.new), "interrupted.*apply --untested")
        with self.assertRaisesRegex(ToolError, "not supported"):
            self.install.apply(self.new)
        self.install.revert()
        self.assertEqual(snapshot(self.site), stock)

    def test_hunk_must_match_exactly_one_place(self):
        series = make_block_series(self.tmp / "block")
        for copies in (0, 2):
            install_torch(
                self.site, NIGHTLY, {"torch/plan.py": b"#\n" + BLOCK * copies}
            )
            self.assertPutBack(f"plan.py: .* matches {copies} places", series)

    def test_list_of_files_that_leaves_out_the_package_is_ignored(self):
        record = next(self.site.glob("*.dist-info/RECORD"))
        record.write_text(f"torch.pth,sha256={'a' * 43},1\n")
        self.assertPutBack("self-check failed", self.new)


class TestSelfCheck(ToolTestCase):
    """On the real torch, as a vendor would ship it: another version, and no RECORD."""

    def setUp(self):
        super().setUp()
        self.site = self.tmp / "site"
        overlay(wheel.find_site(), self.site)
        path = self.site / "torch/version.py"
        text = path.read_text().replace(wheel.version(self.site), NIGHTLY)
        path.unlink()
        write(self.site, {"torch/version.py": text.encode()})

    def sources(self):
        return {path: path.read_bytes() for path in self.site.rglob("*.py")}

    @slowTest
    def test_real_series_passes_without_a_compiler_and_reverts(self):
        stock = self.sources()
        with mock.patch.dict(os.environ, CXX="none", TORCHDYNAMO_DISABLE="1"):
            status, output = tool("apply", "--untested", "--site", self.site)
        self.assertEqual(status, 0, output)
        self.assertIn("the self-check passed", output)
        _, output = tool("status", "--site", self.site)
        self.assertRegex(output, ": applied, .* on an untested version")
        self.assertIn("reverted", tool("revert", "--site", self.site)[1])
        self.assertTrue(self.sources() == stock)

    @slowTest
    @slowTest
    def test_torch_that_imports_but_lacks_the_fixes_fails(self):
        # Stock PyTorch draws a dropout mask again when it recomputes one.
        series = make_series(self.tmp / "series", [{"torch/unused.py": b"x = 1\n"}])
        with self.assertRaisesRegex(
            ToolError, "(?s)self-check failed.*changes a gradient"
        ):
            Install(self.site).apply(series, untested=True)
        self.assertFalse((self.site / "torch/unused.py").exists())


if __name__ == "__main__":
    unittest.main()
