# Owner(s): ["module: functorch"]

import itertools
import shutil
import unittest

from tool_fixtures import (
    BLOCK,
    commit,
    IDENTITY,
    killed_at,
    make_block_series,
    make_series,
    NEW,
    OLD,
    snapshot,
    STOCK,
    ToolTestCase,
)

from torch.testing._internal.common_utils import slowTest
from torch_knapsack.errors import ToolError
from torch_knapsack.install.checkout import Checkout
from torch_knapsack.install.git import Git


def state(root):
    git = Git(root)
    return snapshot(root), git("log", "--format=%T %s"), git("status", "--porcelain")


class TestCheckout(ToolTestCase):
    def setUp(self):
        super().setUp()
        self.old = make_series(self.tmp / "old", OLD)
        self.new = make_series(self.tmp / "new", NEW)
        self.root = self.tmp / "pytorch"
        self.git = Git(self.root)
        self.git.write({**STOCK, "version.txt": b"2.16.0a0\n"})
        self.git("init", "--template=")
        commit(self.git, "upstream")
        self.checkout = Checkout(self.root)
        self.stock = state(self.root)

    def after_git_am(self):
        root = shutil.copytree(self.root, self.tmp / "am")
        patches = sorted((self.tmp / "new").glob("*.patch"))
        Git(root)("am", "--keep-non-patch", *patches, env=IDENTITY)
        return state(root)

    def assertRefused(self, message, action, *args):
        before = state(self.root)
        with self.assertRaisesRegex(ToolError, message):
            action(*args)
        self.assertEqual(state(self.root), before)

    def test_apply_gives_what_git_am_gives(self):
        expected = self.after_git_am()
        self.checkout.apply(self.new)
        self.assertEqual(state(self.root), expected)
        self.assertIn(": applied", self.checkout.status(self.new))
        self.assertIn("already applied", self.checkout.apply(self.new))

    def test_upgrade_replaces_the_older_commits(self):
        expected = self.after_git_am()
        self.checkout.apply(self.old)
        self.assertIn("outdated", self.checkout.status(self.new))
        self.checkout.apply(self.new)
        self.assertEqual(state(self.root), expected)

    def test_revert_returns_to_the_same_commit_and_keeps_other_work(self):
        head = self.git("rev-parse", "HEAD")
        self.git.write({"torch/other.py": b"staged = 1\n"})
        self.git("add", "--all")
        self.git.write({"notes.txt": b"untracked\n"})
        before = state(self.root)
        self.checkout.apply(self.new)
        self.checkout.revert()
        self.assertEqual(state(self.root), before)
        self.assertEqual(self.git("rev-parse", "HEAD"), head)
        self.assertIn("not applied", self.checkout.revert())

    def test_uncommitted_work_in_a_touched_file_is_refused(self):
        for path in ("torch/plan.py", "test/test_new.py"):
            self.git.write({path: b"mine = 1\n"})
            self.assertRefused(
                f"(?s)uncommitted.*{path}", self.checkout.apply, self.new
            )

    def test_commits_on_top_are_never_dropped(self):
        self.checkout.apply(self.old)
        commit(self.git, "mine")
        self.assertIn("already applied", self.checkout.apply(self.old))
        self.assertRefused("not part of the series", self.checkout.revert)
        self.assertRefused("not part of the series", self.checkout.apply, self.new)

    def test_amended_commit_is_never_dropped(self):
        self.checkout.apply(self.new)
        self.git.write({"torch/other.py": b"mine = 1\n"})
        self.git("commit", "--all", "--amend", "--no-edit", env=IDENTITY)
        self.assertRefused("amended by hand", self.checkout.revert)

    def test_rebased_series_still_reverts(self):
        self.git("branch", "newer")
        self.checkout.apply(self.new)
        self.git("switch", "newer")
        self.git.write({"torch/other.py": b"newer = 1\n"})
        commit(self.git, "newer")
        expected = state(self.root)
        self.git("switch", "-")
        self.git("rebase", "newer", env=IDENTITY)
        self.checkout.revert()
        self.assertEqual(state(self.root), expected)

    def test_last_patch_failing_changes_nothing(self):
        self.git.write({"torch/config.py": b"moved = 1\n"})
        commit(self.git, "moved")
        self.assertRefused("0002-.* does not apply", self.checkout.apply, self.new)

    def test_unknown_version_is_refused(self):
        self.git.write({"version.txt": b"2.12.0a0\n"})
        message = "2.12.0a0 is not supported.*--untested"
        self.assertRefused(message, self.checkout.apply, self.new)

    def test_untested_takes_any_version_and_says_that_nothing_was_run(self):
        self.git.write({"version.txt": b"3.0.0a0\n"})
        commit(self.git, "main")
        before, expected = state(self.root), self.after_git_am()
        self.assertIn("no self-check", self.checkout.apply(self.new, untested=True))
        self.assertEqual(state(self.root), expected)
        self.assertIn(": applied", self.checkout.status(self.new))
        self.checkout.revert()
        self.assertEqual(state(self.root), before)

    def test_hunk_that_matches_twice_is_refused(self):
        series = make_block_series(self.tmp / "block")
        self.git.write({"torch/plan.py": BLOCK * 2})
        commit(self.git, "twice")
        self.assertRefused(
            "matches 2 places", lambda: self.checkout.apply(series, untested=True)
        )

    def test_rebase_in_progress_is_refused(self):
        (self.root / ".git/rebase-merge").mkdir()
        with self.assertRaisesRegex(ToolError, "under way"):
            self.checkout.apply(self.new)

    def test_directory_inside_a_checkout_is_refused(self):
        self.assertRefused("not the top of a git", Checkout, self.root / "torch")

    @slowTest
    def test_either_command_recovers_from_a_kill_at_any_step(self):
        applied = self.after_git_am()
        self.checkout.apply(self.old)
        upgrade = ["apply", "--patches", self.tmp / "new"]
        for command in (upgrade, ["revert"]):
            for step in itertools.count(1):
                root, twin = self.tmp / f"{command[0]}{step}", self.tmp / "twin"
                shutil.copytree(self.root, root)
                if not killed_at(step, root / "t", *command, "--into", root):
                    break
                shutil.copytree(root, twin)
                Checkout(twin).revert()
                self.assertEqual(state(twin), self.stock, step)
                shutil.rmtree(twin)
                Checkout(root).apply(self.new)
                self.assertEqual(state(root), applied, step)
            self.assertGreater(step, 4)


if __name__ == "__main__":
    unittest.main()
