# Owner(s): ["module: functorch"]

import os
import shutil
import subprocess
import sys
import unittest
import zipfile

from tool_fixtures import commit, copy_real_torch, ROOT, snapshot, ToolTestCase, write

from torch.testing._internal.common_utils import slowTest
from torch_knapsack.install.git import Git
from torch_knapsack.install.patchset import PatchSet


class TestPackaging(ToolTestCase):
    """The real series, as pip installs it, on a copy of the real torch's files."""

    def setUp(self):
        super().setUp()
        self.source = self.tmp / "source"
        paths = Git(ROOT, as_user=True).paths("ls-files", "-co", "--exclude-standard")
        present = [path for path in paths if (ROOT / path).is_file()]
        write(self.source, {path: (ROOT / path).read_bytes() for path in present})
        self.patchset = PatchSet.load(self.source / "patches")
        self.target = self.tmp / "target"

        self.site = self.tmp / "site"
        copy_real_torch(self.site, self.patchset.paths("torch/"))

    def run_python(self, *args, path=()):
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path))}
        result = subprocess.run(
            [sys.executable, *args], cwd=self.tmp, env=env, capture_output=True
        )
        self.assertEqual(result.returncode, 0, result.stderr.decode())
        return result.stdout.decode()

    def pip(self, command, *args):
        options = ["--no-deps", "--no-index", "--no-build-isolation"]
        self.run_python("-m", "pip", command, *options, *args)

    def check_round_trip(self):
        shutil.rmtree(self.source)

        def tool(command):
            # -S hides this environment's own packages, the tool among them.
            script = self.target / "bin/torch-knapsack"
            return self.run_python("-S", script, command, path=[self.target, self.site])

        stock = snapshot(self.site)
        tool("apply")
        self.assertIn(f"applied, series {self.patchset.digest}", tool("status"))
        solver = self.site / "torch/_functorch/_activation_checkpointing/knapsack.py"
        self.assertIn("def dp_knapsack(", solver.read_text())
        self.assertIn("work_limit", solver.read_text())
        for path in self.patchset.paths("torch/"):
            compile((self.site / path).read_bytes(), path, "exec")
        tool("revert")
        self.assertEqual(snapshot(self.site), stock)

    def test_works_from_a_wheel_that_has_no_torch_package(self):
        self.pip("wheel", self.source)
        (built,) = self.tmp.glob("*.whl")
        with zipfile.ZipFile(built) as archive:
            tops = {name.partition("/")[0] for name in archive.namelist()}
        packages = {top for top in tops if "dist-info" not in top}
        self.assertEqual(packages, {"activation_benchmark", "torch_knapsack"})
        self.pip("install", "--target", self.target, built)
        self.check_round_trip()

    @slowTest
    def test_works_from_a_git_url(self):
        git = Git(self.source)
        git("init")
        commit(git, "snapshot")
        self.pip("install", "--target", self.target, f"git+{self.source.as_uri()}")
        self.check_round_trip()


if __name__ == "__main__":
    unittest.main()
