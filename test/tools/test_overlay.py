# Owner(s): ["module: functorch"]

import compileall
import py_compile
import unittest

from tool_fixtures import (
    install_torch,
    make_series,
    NEW,
    OLD,
    snapshot,
    start,
    STOCK,
    ToolTestCase,
    write,
)

from torch_knapsack.errors import ToolError
from torch_knapsack.install.installed import Install
from torch_knapsack.install.overlay import apply_patches, overlay


class TestOverlay(ToolTestCase):
    def setUp(self):
        super().setUp()
        self.old = make_series(self.tmp / "old", OLD)
        self.new = make_series(self.tmp / "new", NEW)
        self.site, self.directory = self.tmp / "site", self.tmp / "overlay"
        install_torch(self.site, files={**STOCK, "torch/__init__.py": b""})
        write(self.site, {"nvidia/lib/libcudart.so": b"library"})
        self.stock = snapshot(self.site / "torch")

    def settings(self):
        code = "from torch import config, plan; print(config.solver, plan.budget)"
        return start("-c", code, pythonpath=[self.directory]).communicate()[0]

    def test_overlay_is_stock_whether_or_not_the_install_is(self):
        overlay(self.site, self.tmp / "first")
        Install(self.site).apply(self.old)
        overlay(self.site, self.directory)
        self.assertEqual(snapshot(self.directory / "torch"), self.stock)
        for directory in (self.tmp / "first", self.directory):
            self.assertTrue((directory / "torch/config.py").is_symlink())
            self.assertTrue((directory / "nvidia/lib/libcudart.so").is_file())

    def test_patching_and_importing_leave_a_read_only_install_alone(self):
        Install(self.site).apply(self.old)
        # Python would use this bytecode whatever the source says.
        mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
        compileall.compile_dir(self.site / "torch", quiet=1, invalidation_mode=mode)
        for path in (self.site, *self.site.rglob("*")):
            path.chmod(0o555)
        before = snapshot(self.site)

        overlay(self.site, self.directory)
        self.assertFalse((self.directory / "torch/ac").exists())
        self.assertEqual(self.settings(), "dp 1\n")
        apply_patches(self.directory, iter(self.new.patches.values()))
        self.assertEqual(self.settings(), "ours 3\n")
        self.assertTrue((self.directory / "test/test_new.py").is_file())
        self.assertEqual(snapshot(self.site), before)

    def test_patch_that_does_not_fit_changes_nothing(self):
        overlay(self.site, self.directory)
        patches = [*self.old.patches.values(), *self.new.patches.values()]
        with self.assertRaisesRegex(ToolError, "patch 3 does not apply"):
            apply_patches(self.directory, patches)
        self.assertEqual(snapshot(self.directory / "torch"), self.stock)

    def test_file_below_a_linked_directory_is_refused(self):
        series = make_series(self.tmp / "series", [{"nvidia/new.py": b"x = 1\n"}])
        overlay(self.site, self.directory)
        with self.assertRaisesRegex(ToolError, "below a link"):
            apply_patches(self.directory, series.patches.values())

    def test_existing_package_is_never_overwritten(self):
        with self.assertRaisesRegex(ToolError, "already has a torch package"):
            overlay(self.site, self.site)


if __name__ == "__main__":
    unittest.main()
