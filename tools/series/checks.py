"""What must hold of patches/. Each check yields the problems that it finds."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torch_knapsack.git import Git, GitError, scratch_repository
from torch_knapsack.patchset import touched
from .hunks import misplaced
from .mbox import commit
from .project import Project
from .tree import regenerate


# Upstream's limits on a stack and on a pull request.
MAX_PATCHES = 9
MAX_CHANGED_LINES = 2000

_TEST_FILE = re.compile(r"(/test_\w+|_test)\.py$")


def current(project: Project) -> Iterator[str]:
    yield from project.manifest.gaps(project.own_files)
    expected = regenerate(project)
    actual = {path.name: path.read_bytes() for path in project.patches.glob("*.patch")}
    for name in sorted(expected.keys() | actual.keys()):
        if expected.get(name) != actual.get(name):
            yield f"patches/{name} is stale: run `make patches`"


def size(project: Project) -> Iterator[str]:
    patches = project.patchset().patches
    if len(patches) > MAX_PATCHES:
        yield f"{len(patches)} patches: upstream takes {MAX_PATCHES} in a stack"
    with scratch_repository() as git:
        for name, patch in patches.items():
            rows = git.paths("apply", "--numstat", stdin=patch)
            lines = sum(int(n) for row in rows for n in row.split()[:2] if n != "-")
            print(f"{lines:5d} lines  {name}", flush=True)
            if lines > MAX_CHANGED_LINES:
                yield f"{name} changes {lines} lines, over {MAX_CHANGED_LINES}"


def applies(project: Project) -> Iterator[str]:
    patchset = project.patchset()
    paths = patchset.paths()
    for version in patchset.releases:
        release = project.release(version)
        with scratch_repository() as git:
            present = [path for path in paths if (release / path).is_file()]
            git.write({path: (release / path).read_bytes() for path in present})
            commit(git, project, version)
            for name, patch in patchset.patches.items():
                for problem in misplaced(patch, git.directory):
                    yield f"{version}: {name}: {problem}"
                try:
                    git("am", stdin=patch, env=project.manifest.identity)
                except GitError as error:
                    yield f"{version}: {name}: {error}"
                    break
            else:
                print(f"applies to {version}", flush=True)


def own_tests(project: Project, python: Path) -> Iterator[str]:
    """Runs each patch's tests with the series applied up to it, and no further.

    ``python`` has an unpatched torch, which is left as it is: the patches go into a
    tree of links to its files.
    """
    patchset = project.patchset()
    find = "import importlib.util as u; print(u.find_spec('torch').origin)"
    origin = subprocess.check_output([python, "-c", find], text=True)
    installed = Path(origin.strip()).parent
    with tempfile.TemporaryDirectory(dir=project.root / "build") as scratch:
        tree = Path(scratch)
        shutil.copytree(installed, tree / "torch", copy_function=_link_or_copy)
        # torch finds its libraries, and those of CUDA, beside itself.
        for sibling in installed.parent.glob("nvidia*"):
            (tree / sibling.name).symlink_to(sibling)
        # Keeps pytest from looking further up, where it would find our own settings.
        (tree / "pytest.ini").touch()
        for name, patch in patchset.patches.items():
            Git(tree)("apply", stdin=patch)  # replaces files, so links are not written
            tests = list(filter(_TEST_FILE.search, touched(patch)))
            print(f"{name}: {' '.join(tests) or 'has no tests'}", flush=True)
            env = dict(os.environ, PYTHONPATH=scratch)
            command = [python, "-m", "pytest", "-q", "-n", "2", *tests]
            if tests and subprocess.run(command, cwd=tree, env=env).returncode != 0:
                yield f"{name} fails its tests on top of the earlier patches"


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
