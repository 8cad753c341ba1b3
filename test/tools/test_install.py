# Owner(s): ["module: functorch"]

import errno
import itertools
import json
import os
import py_compile
import shutil
import unittest
from unittest import mock

from tool_fixtures import (
    install_torch,
    killed_at,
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
from torch_knapsack.install.files import locked
from torch_knapsack.install.git import Git
from torch_knapsack.install.installed import Install


class TestInstall(ToolTestCase):
    def setUp(self):
        super().setUp()
        self.old = make_series(self.tmp / "old", OLD)
        self.new = make_series(self.tmp / "new", NEW)
        self.site = self.tmp / "site"
        install_torch(self.site)
        self.install = Install(self.site)
        self.stock = snapshot(self.site)

    def freshly_applied(self, **torch):
        site = self.tmp / "fresh"
        install_torch(site, **torch)
        Install(site).apply(self.new)
        return snapshot(site)

    def assertRefused(self, message, action, *args):
        before = snapshot(self.site)
        with self.assertRaisesRegex(ToolError, message):
            action(*args)
        self.assertEqual(snapshot(self.site), before)

    def test_apply_patches_the_package_and_nothing_else(self):
        self.assertIn("not applied", self.install.status(self.new))
        self.install.apply(self.new)
        changed = {
            path: content
            for path, content in snapshot(self.site).items() - self.stock.items()
            if content and not path.startswith(".torch-knapsack")
        }
        expected = {**NEW[0], "torch/config.py": NEW[1]["torch/config.py"]}
        self.assertEqual(changed, expected)
        self.assertIn(": applied", self.install.status(self.new))

    def test_apply_works_below_the_top_of_a_git_repository(self):
        Git(self.tmp)("init")
        scratch = self.tmp / "scratch"
        scratch.mkdir()
        with mock.patch("tempfile.tempdir", str(scratch)):
            with mock.patch.dict(os.environ, GIT_DIR=str(self.tmp / ".git")):
                self.install.apply(self.new)
        self.assertEqual((self.site / "torch/plan.py").read_bytes(), b"budget = 3\n")

    def test_originals_are_kept_where_the_manual_says(self):
        self.install.apply(self.new)
        self.assertEqual(
            snapshot(self.site / ".torch-knapsack/originals/torch"),
            {name: STOCK[f"torch/{name}"] for name in ("config.py", "plan.py")},
        )

    def test_repeating_a_command_changes_nothing(self):
        self.install.apply(self.new)
        inode = (self.site / "torch/plan.py").stat().st_ino
        self.assertIn("already applied", self.install.apply(self.new))
        self.assertEqual((self.site / "torch/plan.py").stat().st_ino, inode)
        self.assertIn("reverted", self.install.revert())
        self.assertIn("not applied", self.install.revert())

    def test_revert_restores_the_same_bytes_and_modes(self):
        (self.site / "torch/plan.py").chmod(0o755)
        self.install.apply(self.new)
        py_compile.compile(self.site / "torch/ac/new.py")
        self.install.revert()
        self.assertEqual(snapshot(self.site), self.stock)
        self.assertEqual((self.site / "torch/plan.py").stat().st_mode & 0o777, 0o755)

    def test_upgrade_equals_a_fresh_apply(self):
        self.install.apply(self.old)
        self.assertIn("outdated", self.install.status(self.new))
        self.assertIn("upgraded", self.install.apply(self.new))
        self.assertEqual(snapshot(self.site), self.freshly_applied())

    def test_hard_links_keep_their_content(self):
        os.link(self.site / "torch/plan.py", self.tmp / "cached.py")
        self.install.apply(self.new)
        self.assertEqual((self.tmp / "cached.py").read_bytes(), STOCK["torch/plan.py"])

    def test_stale_bytecode_is_not_imported(self):
        mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
        py_compile.compile(self.site / "torch/plan.py", invalidation_mode=mode)
        self.install.apply(self.new)
        code = "import plan; print(plan.budget)"
        process = start("-c", code, pythonpath=[self.site / "torch"])
        self.assertEqual(process.communicate()[0], "3\n")

    def test_unknown_version_is_refused(self):
        for version in ("2.12.0", "2.16.0.dev20260101+cpu"):
            install_torch(self.site, version)
            message = f"{version[:6]}.* is not supported.*2.13.0, 2.16.0.*--untested"
            self.assertRefused(message, self.install.apply, self.new)

    def test_edit_by_hand_before_apply_is_refused(self):
        write(self.site, {"torch/plan.py": b"# mine\n" + STOCK["torch/plan.py"]})
        self.assertRefused("plan.py was changed by hand", self.install.apply, self.new)

    def test_edit_by_hand_after_apply_is_refused(self):
        self.install.apply(self.old)
        write(self.site, {"torch/ac/new.py": b"mine = 1\n"})
        message = "new.py was changed by hand"
        self.assertRefused(message, self.install.apply, self.new)
        self.assertRefused(message, self.install.status, self.new)
        self.assertRefused(message, self.install.revert)

    def test_file_in_the_way_is_refused(self):
        write(self.site, {"torch/ac/new.py": b"mine = 1\n"})
        self.assertRefused("new.py is in the way", self.install.apply, self.new)

    def test_read_only_install_is_refused(self):
        (self.site / "torch").chmod(0o555)
        self.addCleanup((self.site / "torch").chmod, 0o755)
        self.assertRefused("torch is read-only", self.install.apply, self.new)
        self.assertIn("not applied", self.install.status(self.new))

    def test_last_patch_failing_changes_nothing(self):
        install_torch(self.site, files={**STOCK, "torch/config.py": b"moved = 1\n"})
        self.assertRefused("0002-.* does not apply", self.install.apply, self.new)

    def test_damaged_original_is_not_restored(self):
        self.install.apply(self.new)
        write(self.site / ".torch-knapsack/originals", {"torch/plan.py": b"budget"})
        self.assertRefused("original is missing or damaged", self.install.revert)

    def test_unreadable_record_is_refused(self):
        self.install.apply(self.new)
        path = self.site / ".torch-knapsack/record.json"
        record = json.loads(path.read_text())
        outside = {"torch/../x.py": {"original": None, "patched": []}}
        for text, message in [
            (json.dumps({**record, "format": 2}), "has format 2"),
            (json.dumps({**record, "files": outside}), "outside torch/"),
            ("{", "is damaged"),
        ]:
            path.write_text(text)
            self.assertRefused(message, self.install.revert)

    def test_install_without_a_file_list_round_trips(self):
        next(self.site.glob("*.dist-info/RECORD")).unlink()
        stock = snapshot(self.site)
        self.install.apply(self.old)
        self.install.apply(self.new)
        self.install.revert()
        self.assertEqual(snapshot(self.site), stock)

    def test_apply_after_pip_reinstalls_torch(self):
        self.install.apply(self.new)
        install_torch(self.site)
        self.assertIn("reinstalled", self.install.status(self.new))
        self.install.apply(self.new)
        self.assertEqual(snapshot(self.site), self.freshly_applied())

    def test_old_originals_never_reach_a_newer_torch(self):
        self.install.apply(self.old)
        files = {**STOCK, "torch/other.py": b"newer = True\n"}
        install_torch(self.site, "2.16.0", files)
        self.install.apply(self.new)
        expected = self.freshly_applied(version="2.16.0", files=files)
        self.assertEqual(snapshot(self.site), expected)

    def test_revert_cleans_up_after_an_upgrade_to_an_unknown_version(self):
        self.install.apply(self.new)
        files = {**STOCK, "torch/plan.py": b"newer = True\n"}
        for site in (self.site, self.tmp / "fresh"):
            install_torch(site, "3.0.0", files)
        self.install.revert()
        self.assertEqual(snapshot(self.site), snapshot(self.tmp / "fresh"))

    def test_revert_cleans_up_after_pip_uninstalls_torch(self):
        self.install.apply(self.new)
        for path in (*STOCK, "torch/version.py"):
            (self.site / path).unlink()
        shutil.rmtree(next(self.site.glob("*.dist-info")))
        self.install.revert()
        self.assertEqual(snapshot(self.site), {})

    def test_error_at_any_rename_leaves_one_whole_series(self):
        applied, replace = self.freshly_applied(), os.replace
        for earlier in (None, self.old):
            for failing in itertools.count():
                self.install.revert()
                if earlier:
                    self.install.apply(earlier)
                before, calls = snapshot(self.site), itertools.count()

                def flaky(source, target):
                    if next(calls) == failing:
                        raise OSError(errno.ENOSPC, "No space left on device")
                    replace(source, target)

                try:
                    with mock.patch("os.replace", flaky):
                        self.install.apply(self.new)
                except OSError:
                    self.assertEqual(snapshot(self.site), before)
                else:
                    break
            self.assertGreater(failing, 3)
            self.assertEqual(snapshot(self.site), applied)

    def test_either_command_recovers_from_a_kill_at_any_step(self):
        applied = self.freshly_applied()
        self.install.apply(self.old)
        upgrade = ["apply", "--patches", self.tmp / "new"]
        for command in (upgrade, ["revert"]):
            for step in itertools.count(1):
                site, twin = self.tmp / f"{command[0]}{step}", self.tmp / "twin"
                shutil.copytree(self.site, site)
                if not killed_at(step, site, *command, "--site", site):
                    break
                shutil.copytree(site, twin)
                Install(twin).revert()
                self.assertEqual(snapshot(twin), self.stock, step)
                shutil.rmtree(twin)
                Install(site).apply(self.new)
                self.assertEqual(snapshot(site), applied, step)
            self.assertGreater(step, 4)

    def test_second_run_waits_for_the_first(self):
        command = ["-m", "torch_knapsack", "apply", "--patches", self.tmp / "new"]
        with locked(self.site):
            runs = [start(*command, pythonpath=[self.site]) for _ in range(2)]
            for run in runs:
                self.assertIn("Waiting for another run", run.stdout.readline())
            self.assertEqual(snapshot(self.site), self.stock)
        outputs = [run.communicate()[0] for run in runs]
        self.assertEqual([run.returncode for run in runs], [0, 0], outputs)
        self.assertEqual(sum("already applied" in text for text in outputs), 1)

    def test_command_line_reports_an_error_without_a_traceback(self):
        process = start("-m", "torch_knapsack", "apply", "--site", self.tmp / "none")
        self.assertEqual(
            process.communicate()[0],
            f"torch-knapsack: error: there is no torch package in {self.tmp}/none\n",
        )
        self.assertEqual(process.returncode, 1)


if __name__ == "__main__":
    unittest.main()
