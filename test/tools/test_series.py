# Owner(s): ["module: functorch"]

import json
import os
import shutil
import sys
import unittest
from pathlib import Path
from unittest import mock

from tool_fixtures import commit, snapshot, ToolTestCase, write

from series import checks, tree
from series.project import Project
from series.splice import splice
from torch_knapsack.errors import ToolError
from torch_knapsack.git import Git


SOLVERS = b"""\
import torch


def greedy():
    return 1


def solve():
    return 'theirs'
"""
OURS = b"""\
# Only for this repository.
import math


def solve():
    return math.pi
"""
PLAN = b"a\nb\nc\nd\ne\nf\ng\nh\n"
MANIFEST = """\
[series]
author = tests <tests@example.com>
date = 2020-01-01T00:00:00+0000
roots = torch test
splice = torch/solvers.py::solve

[fix]
context = {context}

[solver]
files = torch/solvers.py test/*
"""
MESSAGE = "[functorch] Fix it\n\n## Problem\n\n| a |\n| --- |\n| 10 µs |"


class TestSeries(ToolTestCase):
    def setUp(self):
        super().setUp()
        self.patches = self.tmp / "patches"
        upstream = {"pin": "2", "releases": {"1": "a", "2": "b"}}
        files = {
            "patches/upstream.json": json.dumps(upstream).encode(),
            "patches/series": b"",
            "torch/solvers.py": OURS,
            "test/test_solver.py": b"def test_nothing(): pass\n",
        }
        for version in upstream["releases"]:
            files[f"build/upstream/{version}/torch/solvers.py"] = SOLVERS
            files[f"build/upstream/{version}/torch/plan.py"] = PLAN
        write(self.tmp, files)
        Git(self.tmp)("init")
        self.set_context(3)

        tree.edit(self.project)
        self.git = Git(self.project.tree)
        self.git.write({"torch/plan.py": PLAN.replace(b"d", b"D")})
        self.git.write({"torch/solvers.py": SOLVERS.replace(b"1", b"2")})
        commit(self.git, f"{MESSAGE}\n\nPatch: fix")
        commit(self.git, "Add the solver\n\nPatch: solver")
        tree.export(self.project)

    @property
    def project(self):
        return Project(self.tmp)

    def set_context(self, context):
        (self.patches / "manifest.ini").write_text(MANIFEST.format(context=context))

    def problems(self, check, *args):
        return "\n".join(check(self.project, *args))

    def assertExportRefused(self, message):
        before = snapshot(self.patches)
        with self.assertRaisesRegex(ToolError, message):
            tree.export(self.project)
        self.assertEqual(snapshot(self.patches), before)

    def test_series_holds_hand_hunks_and_our_files(self):
        base = self.project.base
        patched = self.project.patchset().patched(snapshot(base).get)
        self.assertEqual(
            patched["torch/solvers.py"].decode(),
            "import math\n\nimport torch\n\n\ndef greedy():\n    return 2\n\n\n"
            "def solve():\n    return math.pi\n",
        )
        self.assertEqual(patched["torch/plan.py"], PLAN.replace(b"d", b"D"))
        self.assertIn("test/test_solver.py", patched)
        self.assertEqual(self.problems(checks.current), "")
        self.assertEqual(self.problems(checks.applies), "")

    def test_export_gives_the_same_bytes_whatever_the_route_and_git_config(self):
        expected = snapshot(self.patches)
        config = b"[diff]\nnoprefix = true\n[format]\nsignOff = true\n"
        home = self.tmp / "home"
        write(home, {".gitconfig": config, ".config/git/ignore": b"test\n"})
        env = dict(HOME=str(home), GIT_DIFF_OPTS="-u9", TZ="Asia/Tokyo")
        write(home, {".config/git/attributes": b"* -diff\n"})
        Git(self.tmp)("add", "test")
        with mock.patch.dict(os.environ, env):
            shutil.rmtree(self.project.tree)
            tree.export(self.project)
            self.assertEqual(snapshot(self.patches), expected)
            tree.edit(self.project)
            tree.export(self.project)
        self.assertEqual(snapshot(self.patches), expected)
        message = self.git("log", "-1", "--format=%B", "HEAD~")
        self.assertEqual(message, f"{MESSAGE}\n\nPatch: fix")

    def test_edit_to_our_file_makes_its_patch_stale(self):
        write(self.tmp, {"torch/solvers.py": OURS.replace(b"pi", b"e")})
        self.assertEqual(
            self.problems(checks.current),
            "patches/0002-solver.patch is stale: run `make patches`",
        )
        tree.export(self.project)
        self.assertEqual(self.problems(checks.current), "")

    def test_file_in_no_patch_is_reported(self):
        write(self.tmp, {"torch/stray.py": b"x = 1\n"})
        self.assertEqual(self.problems(checks.current), "torch/stray.py is in no patch")

    def test_file_in_two_patches_is_refused(self):
        self.set_context("3\nfiles = test/test_solver.py")
        self.assertExportRefused("test_solver.py in fix and solver")

    def test_narrow_context_fits_a_release_that_differs_nearby(self):
        write(self.project.release("1"), {"torch/plan.py": PLAN.replace(b"b", b"B")})
        self.assertRegex(self.problems(checks.applies), "^1: 0001.*matches 0 places")
        self.set_context("1 torch/plan.py")
        tree.export(self.project)
        self.assertEqual(self.problems(checks.applies), "")

    def test_hunk_that_git_could_misplace_is_reported(self):
        write(self.project.release("1"), {"torch/plan.py": PLAN * 2})
        self.set_context(1)
        tree.export(self.project)
        self.assertRegex(self.problems(checks.applies), "^1: 0001.*matches 2 places$")

    def test_upstreams_size_limits_are_enforced(self):
        self.assertEqual(self.problems(checks.size), "")
        write(self.tmp, {"test/big.py": b"x = 1\n" * 2000})
        tree.export(self.project)
        self.assertRegex(self.problems(checks.size), "^0002.* over 2000$")
        with mock.patch.object(checks, "MAX_PATCHES", 1):
            self.assertIn("2 patches", self.problems(checks.size))

    def test_patch_that_needs_a_later_one_fails_its_tests(self):
        site = shutil.copytree(self.project.base, self.tmp / "site")
        write(site, {"torch/__init__.py": b""})
        stock = snapshot(site)
        test = b"from torch.solvers import math\ndef test_import(): pass\n"
        write(self.tmp, {"test/test_early.py": test, "test/test_solver.py": test})
        self.set_context("3\nfiles = test/test_early.py")
        manifest = self.patches / "manifest.ini"
        manifest.write_text(manifest.read_text().replace("test/*", "test/test_s*"))
        tree.export(self.project)
        with mock.patch.dict(os.environ, PYTHONPATH=str(site)):
            self.assertEqual(
                self.problems(checks.own_tests, Path(sys.executable)),
                "0001-fix.patch fails its tests on top of the earlier patches",
            )
        self.assertEqual(snapshot(site), stock)

    def test_edit_never_discards_work(self):
        self.git.write({"torch/plan.py": b"mine\n"})
        with self.assertRaisesRegex(ToolError, "uncommitted changes"):
            tree.edit(self.project)
        commit(self.git, "mine")
        with self.assertRaisesRegex(ToolError, "commits that are not in patches/"):
            tree.edit(self.project)

    def test_outdated_tree_never_overwrites_newer_patches(self):
        path = self.patches / "0001-fix.patch"
        path.write_bytes(path.read_bytes().replace(b"Fix it", b"Pulled"))
        tree.export(self.project)
        self.assertIn(b"Pulled", path.read_bytes())
        path.write_bytes(path.read_bytes().replace(b"Pulled", b"Pulled again"))
        self.git("commit", "--amend", "--allow-empty", "-m", "Mine\n\nPatch: solver")
        self.assertExportRefused("have both changed")

    def test_commit_that_cannot_be_exported_whole_is_refused(self):
        head = self.git("rev-parse", "HEAD")
        for files, body, message in [
            ({}, "", 'needs one line "Patch: NAME"'),
            ({}, "Patch: other", "one section in the manifest"),
            ({}, "a\n---\nb\n\nPatch: solver", "would not keep the message"),
            ({"torch/new.py": b"x\n"}, "Patch: solver", "adds or deletes torch/new.py"),
            ({"torch/solvers.py": SOLVERS}, "Patch: solver", "edits .* by hand"),
        ]:
            self.git("reset", "--hard", f"{head}~")
            self.git.write(files)
            commit(self.git, f"Subject\n\n{body}")
            self.assertExportRefused(message)


class TestSplice(unittest.TestCase):
    def test_imports_are_merged_once_and_in_order(self):
        theirs = "from math import e\n\nimport torch\n\n\ndef f():\n    pass\n"
        ours = (
            '"""Ours."""\nfrom __future__ import annotations\nimport torch\n'
            "from math import pi\nimport sys\nimport networkx as nx\n\nX = 1\n"
        )
        self.assertEqual(
            splice(theirs, ours, "f"),
            "from __future__ import annotations\n\nimport sys\nfrom math import e, pi\n"
            "\nimport networkx as nx\n\nimport torch\n\n\nX = 1\n",
        )

    def test_upstream_code_after_the_function_is_never_dropped(self):
        with self.assertRaisesRegex(ToolError, "greedy is not the last definition"):
            splice(SOLVERS.decode(), OURS.decode(), "greedy")


if __name__ == "__main__":
    unittest.main()
