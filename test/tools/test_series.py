# Owner(s): ["module: functorch"]

import json
import os
import shutil
import sys
import unittest
from pathlib import Path
from unittest import mock

from tool_fixtures import commit, IDENTITY, snapshot, ToolTestCase, write

from series import checks, tree
from series.mbox import parse
from series.project import Project
from series.splice import splice
from torch_knapsack.errors import ToolError
from torch_knapsack.install.git import Git
from torch_knapsack.install.installed import Install


SOLVERS = """\
import torch


def greedy():
    return 1


def padding():
    return None


def dp():
    return None


def solve():
    return 'theirs'
"""
FIRST = '"""Overview."""\n\nimport math\n\n\ndef solve():\n    return math.e\n'
OURS = f"# Only for this repository.\n{FIRST}\n\ndef bound():\n    return math.pi\n"
PLAN = b"a\nb\nc\nd\ne\nf\ng\nh\n"
MANIFEST = """\
[series]
author = tests <tests@example.com>
date = 2020-01-01T00:00:00+0000
roots = torch test
splice = torch/solvers.py::solve
context = {context}

[stack 1]
subject = Solver

[stack 2]
subject = Fixes
independent = true

[stack 3]
subject = Plan
needs = 1

[stack 4]
subject = Peak
needs = 3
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
            "torch/solvers.py": OURS.encode(),
            "torch/grows.py": b"x = 1\ny = 2\n",
        }
        for version in upstream["releases"]:
            files[f"build/upstream/{version}/torch/solvers.py"] = SOLVERS.encode()
            files[f"build/upstream/{version}/torch/plan.py"] = PLAN
        write(self.tmp, files)
        Git(self.tmp)("init")
        self.set_context(3)

        tree.edit(self.project)
        self.git = Git(self.project.tree)
        first, last = (splice(SOLVERS, ours, "solve") for ours in (FIRST, OURS))
        self.add(
            "101-solver",
            {"torch/solvers.py": first.encode(), "torch/grows.py": b"x = 1\n"},
        )
        self.add(
            "102-bound",
            {"torch/solvers.py": last.encode(), "torch/grows.py": b"x = 1\ny = 2\n"},
        )
        self.add("201-greedy", {"torch/solvers.py": last.replace("1", "2").encode()})
        self.add("202-fix", {"torch/plan.py": PLAN.replace(b"d", b"D")}, MESSAGE)
        self.set_context("1 torch/solvers.py")
        tree.export(self.project)

    @property
    def project(self):
        return Project(self.tmp)

    def add(self, name, files, message="Subject"):
        self.git.write(files)
        commit(self.git, f"{message}\n\nPatch: {name}")

    def add_ours(self, name, files):
        write(self.tmp, files)
        self.add(name, files)
        tree.export(self.project)

    def versions(self, path):
        changes = parse(self.project, self.project.patchset().patches)
        return {c.name[:3]: c.files[path].decode() for c in changes if path in c.files}

    def set_context(self, context):
        (self.patches / "manifest.ini").write_text(MANIFEST.format(context=context))

    def problems(self, check, *args):
        return "\n".join(check(self.project, *args))

    def assertExportRefused(self, message):
        before = snapshot(self.patches)
        with self.assertRaisesRegex(ToolError, message):
            tree.export(self.project)
        self.assertEqual(snapshot(self.patches), before)

    def test_git_am_of_the_directory_gives_the_tree(self):
        git = Git(shutil.copytree(self.project.base, self.tmp / "am"))
        git("init")
        commit(git, "base")
        git("am", *sorted(self.patches.glob("*.patch")), env=IDENTITY)
        self.assertEqual(snapshot(git.directory), snapshot(self.project.tree))
        self.assertEqual(self.problems(checks.current), "")
        self.assertEqual(self.problems(checks.applies), "")

    def test_edit_to_our_file_goes_into_the_last_patch_that_changes_it(self):
        for value in (3, 4):  # with the tree, then without
            text = f"x = 1\ny = {value}\n"
            write(self.tmp, {"torch/grows.py": text.encode()})
            self.assertEqual(
                self.problems(checks.current),
                "patches/102-bound.patch is stale: run `make patches`",
            )
            tree.export(self.project)
            self.assertEqual(
                self.versions("torch/grows.py"), {"101": "x = 1\n", "102": text}
            )
            shutil.rmtree(self.project.tree, ignore_errors=True)

    def test_edit_to_a_spliced_file_skips_patches_to_upstreams_part(self):
        for name in ("tau", "inf"):  # with the tree, then without
            ours = OURS.replace("pi", name).replace("math\n", "math\nimport os\n")
            write(self.tmp, {"torch/solvers.py": ours.encode()})
            tree.export(self.project)
            last = splice(SOLVERS, ours, "solve")
            self.assertEqual(
                self.versions("torch/solvers.py"),
                {
                    "101": splice(SOLVERS, FIRST, "solve"),
                    "102": last,
                    "201": last.replace("1", "2"),
                },
            )
            self.assertEqual(self.problems(checks.current), "")
            shutil.rmtree(self.project.tree, ignore_errors=True)

    def test_export_gives_the_same_bytes_whatever_the_route_and_git_config(self):
        expected = snapshot(self.patches)
        config = b"[diff]\nnoprefix = true\n[format]\nsignOff = true\n"
        home = self.tmp / "home"
        write(home, {".gitconfig": config, ".config/git/ignore": b"torch\n"})
        env = dict(HOME=str(home), GIT_DIFF_OPTS="-u9", TZ="Asia/Tokyo")
        write(home, {".config/git/attributes": b"* -diff\n"})
        Git(self.tmp)("add", "torch")
        with mock.patch.dict(os.environ, env):
            shutil.rmtree(self.project.tree)
            tree.export(self.project)
            self.assertEqual(snapshot(self.patches), expected)
            tree.edit(self.project)
            tree.export(self.project)
        self.assertEqual(snapshot(self.patches), expected)
        message = self.git("log", "-1", "--format=%B")
        self.assertEqual(message, f"{MESSAGE}\n\nPatch: 202-fix")

    def test_work_tree_and_series_must_have_the_same_files(self):
        (self.tmp / "torch/grows.py").rename(self.tmp / "torch/stray.py")
        write(self.tmp, {"torch/plan.py": PLAN})
        for _ in range(2):  # with the tree, then without
            self.assertExportRefused("101-solver has torch/grows.py, which neither")
            self.assertExportRefused("torch/stray.py is in no patch")
            self.assertExportRefused("torch/plan.py is upstream's file")
            shutil.rmtree(self.project.tree, ignore_errors=True)

    def test_narrow_context_fits_a_release_that_differs_nearby(self):
        write(self.project.release("1"), {"torch/plan.py": PLAN.replace(b"b", b"B")})
        self.assertRegex(
            self.problems(checks.applies), "^1, the series: 202.*\n.*matches 0 places"
        )
        self.set_context("1 torch/*")
        tree.export(self.project)
        self.assertEqual(self.problems(checks.applies), "")

    def test_hunk_that_git_could_misplace_is_reported(self):
        write(self.project.release("1"), {"torch/plan.py": PLAN * 2})
        self.set_context(1)
        tree.export(self.project)
        self.assertRegex(
            self.problems(checks.applies), "^1, the series: 202.*\n.*matches 2 places"
        )

    def test_file_that_is_empty_or_lacks_a_final_newline_can_grow(self):
        for number, content in enumerate([b"", b"x = 1", b"x = 1\ny = 2\n"], 301):
            self.add_ours(f"{number}-grow", {"torch/sub/__init__.py": content})
        self.assertEqual(self.problems(checks.applies), "")
        self.assertEqual(self.problems(checks.current), "")

    def test_independent_patch_must_apply_alone(self):
        self.add("203-again", {"torch/plan.py": PLAN.replace(b"d", b"DD")})
        tree.export(self.project)
        self.assertRegex(self.problems(checks.applies), "^1, 203-again.patch alone: ")

    def test_patch_of_a_chain_may_build_on_the_earlier_ones(self):
        self.add("203-again", {"torch/plan.py": PLAN.replace(b"d", b"DD")})
        tree.export(self.project)
        path = self.project.patches / "manifest.ini"
        chain = "independent = true\nchain = 201 202 203"
        path.write_text(path.read_text().replace("independent = true", chain))
        self.assertEqual(self.problems(checks.applies), "")

    def test_stack_must_apply_on_only_the_stacks_that_it_needs(self):
        self.add_ours("401-through-3", {"torch/grows.py": b"x = 1\ny = 5\n"})
        self.assertEqual(self.problems(checks.applies), "")
        self.add("402-on-a-fix", {"torch/plan.py": PLAN.replace(b"d", b"DD")})
        tree.export(self.project)
        self.assertRegex(self.problems(checks.applies), "^1, stack 4 on what .*: 402")

    def test_upstreams_size_limits_are_enforced(self):
        self.assertEqual(self.problems(checks.size), "")
        with mock.patch.object(checks, "MAX_PATCHES", 2):
            self.assertEqual(self.problems(checks.size), "")
            self.add_ours("203-big", {"test/big.py": b"x = 1\n" * 2001})
            self.assertEqual(
                self.problems(checks.size),
                "stack 2: 3 patches, over 2\n"
                "203-big.patch changes 2001 lines, over 2000",
            )

    def test_patch_is_tested_on_only_what_it_needs(self):
        test = b"def test_import():\n    from torch.grows import y\n"
        self.add_ours("203-leans-on-1", {"test/test_fix.py": test})
        self.add_ours("301-needs-1", {"test/test_plan.py": test})
        site = shutil.copytree(self.project.base, self.tmp / "site")
        write(site, {"torch/__init__.py": b"", "torch/version.py": b"__version__='2'"})
        Install(site).apply(self.project.patchset())
        patched, python = snapshot(site), Path(sys.executable)
        with mock.patch.dict(os.environ, PYTHONPATH=str(site)):
            self.assertEqual(
                self.problems(checks.own_tests, python),
                "203-leans-on-1.patch fails its tests on top of stock",
            )
            self.assertEqual(self.problems(checks.own_tests, python, [1]), "")
        self.assertEqual(snapshot(site), patched)

    def test_mistake_in_the_manifest_is_named(self):
        for old, new, message in [
            ("needs = 1", "needs = 4", "needs 4, which is no earlier stack"),
            ("needs = 1", "need = 1", "unknown key, need"),
            ("stack 4", "peak", r"\[peak\] is neither"),
            ("{context}", "0", "at least one line of context"),
        ]:
            text = MANIFEST.replace(old, new).format(context=3)
            (self.patches / "manifest.ini").write_text(text)
            self.assertExportRefused(message)

    def test_edit_never_discards_work(self):
        self.git.write({"torch/plan.py": b"mine\n"})
        with self.assertRaisesRegex(ToolError, "uncommitted changes"):
            tree.edit(self.project)
        commit(self.git, "mine")
        with self.assertRaisesRegex(ToolError, "commits that are not in patches/"):
            tree.edit(self.project)

    def test_outdated_tree_never_overwrites_newer_patches(self):
        path = self.patches / "202-fix.patch"
        path.write_bytes(path.read_bytes().replace(b"Fix it", b"Pulled"))
        tree.export(self.project)
        self.assertIn(b"Pulled", path.read_bytes())
        path.write_bytes(path.read_bytes().replace(b"Pulled", b"Pulled again"))
        self.git("commit", "--amend", "--allow-empty", "-m", "Mine\n\nPatch: 202-a")
        self.assertExportRefused("have both changed")
        tree.export(self.project, force=True)
        self.assertFalse(path.exists())

    def test_commit_that_cannot_be_exported_whole_is_refused(self):
        head = self.git("rev-parse", "HEAD")
        for plan, body, message in [
            (b"x\n", "", 'needs one line "Patch: NAME"'),
            (b"x\n", "Patch: fix", "not a patch's name"),
            (b"x\n", "Patch: 701-fix", r"no \[stack 7\]"),
            (b"x\n", "Patch: 201-fix", "the numbers must rise"),
            (b"x\n", "a\n---\nb\n\nPatch: 202-fix", "would not keep the message"),
            (PLAN, "Patch: 202-fix", "is empty"),
            (None, "Patch: 202-fix", "deletes torch/plan.py"),
        ]:
            self.git("reset", "--hard", f"{head}~")
            self.git("rm", "torch/plan.py")
            self.git.write({"torch/plan.py": plan} if plan else {})
            commit(self.git, f"Subject\n\n{body}")
            self.assertExportRefused(message)


class TestSplice(unittest.TestCase):
    def test_docstring_leads_and_imports_are_merged_once_and_in_order(self):
        theirs = "from math import e\n\nimport torch\n\n\ndef f():\n    pass\n"
        ours = (
            '"""Ours."""\nfrom __future__ import annotations\nimport torch\n'
            "from math import pi\nimport sys\nimport networkx as nx\n\nX = 1\n"
        )
        self.assertEqual(
            splice(theirs, ours, "f"),
            '"""Ours."""\n\n'
            "from __future__ import annotations\n\nimport sys\nfrom math import e, pi\n"
            "\nimport networkx as nx\n\nimport torch\n\n\nX = 1\n",
        )

    def test_upstream_code_after_the_function_is_never_dropped(self):
        with self.assertRaisesRegex(ToolError, "greedy is not the last definition"):
            splice(SOLVERS, OURS, "greedy")


if __name__ == "__main__":
    unittest.main()
