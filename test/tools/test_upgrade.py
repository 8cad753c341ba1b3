# Owner(s): ["module: functorch"]

import compileall
import io
import os
import shutil
import subprocess
import sys
import unittest
import zipfile

from tool_fixtures import commit, copy_real_torch, ROOT, snapshot, ToolTestCase

from torch.testing._internal.common_utils import slowTest
from torch_knapsack.install import wheel
from torch_knapsack.install.checkout import Checkout
from torch_knapsack.install.git import Git, GitError
from torch_knapsack.install.installed import Install
from torch_knapsack.install.patchset import PatchSet


RELEASED = "558ea73"


class TestUpgrade(ToolTestCase):
    """From the released tool and series to today's, on the real torch's files."""

    def setUp(self):
        super().setUp()
        git = Git(ROOT, as_user=True)
        try:
            git("cat-file", "-e", f"{RELEASED}^{{commit}}")
        except GitError:
            self.skipTest(f"commit {RELEASED} is not in this clone")
        archive = git.raw("archive", "--format=zip", RELEASED, "tools", "patches")
        self.released = self.tmp / "released"
        zipfile.ZipFile(io.BytesIO(archive)).extractall(self.released)
        old = PatchSet.load(self.released / "patches")
        version = wheel.version(wheel.find_site())
        if version.partition("+")[0] not in old.releases:
            self.skipTest(f"{RELEASED} did not support torch {version}")

        self.new = PatchSet.load(ROOT / "patches")
        self.root = self.tmp / "root"
        copy_real_torch(self.root, {*old.paths("torch/"), *self.new.paths("torch/")})
        self.stock = snapshot(self.root)

    def released_tool(self, *args):
        # -S hides this environment's own packages, today's tool among them.
        result = subprocess.run(
            [sys.executable, "-S", "-m", "torch_knapsack", *args],
            cwd=self.tmp,
            env={**os.environ, "PYTHONPATH": str(self.released / "tools")},
            capture_output=True,
            text=True,
        )
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout

    def assertTree(self, expected):
        actual = snapshot(self.root)
        self.assertEqual(sorted({p for p, _ in actual.items() ^ expected.items()}), [])

    def check_upgrade(self, target, option):
        fresh = shutil.copytree(self.root, self.tmp / "fresh")
        target(fresh).apply(self.new)
        self.released_tool("apply", option, self.root)
        self.assertIn("outdated", target(self.root).status(self.new))
        self.assertIn("upgraded", target(self.root).apply(self.new))
        self.assertTree(snapshot(fresh))
        # As using it would. A package that kept its bytecode would still import.
        for path in set(self.new.paths("torch/")).difference(self.stock):
            compileall.compile_file(self.root / path, quiet=1)
        target(self.root).revert()
        self.assertTree(self.stock)

    def test_install_upgrades_with_one_apply_and_reverts_to_stock(self):
        self.check_upgrade(Install, "--site")

    @slowTest
    def test_checkout_upgrades_with_one_apply_and_reverts_to_stock(self):
        git = Git(self.root)
        git("init", "--template=")
        commit(git, "upstream")
        head = git("rev-parse", "HEAD")
        self.check_upgrade(Checkout, "--into")
        self.assertEqual(git("rev-parse", "HEAD"), head)
        self.assertEqual(git("status", "--porcelain"), "")

    def test_released_tool_reads_todays_record(self):
        Install(self.root).apply(self.new)
        self.assertIn("outdated", self.released_tool("status", "--site", self.root))
        self.released_tool("revert", "--site", self.root)
        self.assertTree(self.stock)


if __name__ == "__main__":
    unittest.main()
