"""What must hold of patches/. Each check yields the problems that it finds."""

import itertools
import os
import re
import subprocess
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from torch_knapsack.errors import ToolError
from torch_knapsack.install.files import read
from torch_knapsack.install.git import scratch_repository
from torch_knapsack.install.overlay import apply_patches, overlay
from torch_knapsack.install.patchset import patched_files, touched
from .project import Project
from .tree import regenerate


# Upstream's limits on a stack and on a pull request.
MAX_PATCHES = 9
MAX_CHANGED_LINES = 2000

_TEST_FILE = re.compile(r"(/test_\w+|_test)\.py$")


def current(project: Project) -> Iterator[str]:
    expected = regenerate(project)
    actual = {path.name: path.read_bytes() for path in project.patches.glob("*.patch")}
    for name in sorted(expected.keys() | actual.keys()):
        if expected.get(name) != actual.get(name):
            yield f"patches/{name} is stale: run `make patches`"


def size(project: Project) -> Iterator[str]:
    patches = project.patchset().patches
    with scratch_repository() as git:
        for stack, group in itertools.groupby(patches, project.manifest.stack_of):
            print(f"stack {stack.number}: {stack.subject}")
            if len(names := list(group)) > MAX_PATCHES:
                yield f"stack {stack.number}: {len(names)} patches, over {MAX_PATCHES}"
            for name in names:
                rows = git.paths("apply", "--numstat", stdin=patches[name])
                lines = sum(int(n) for row in rows for n in row.split()[:2] if n != "-")
                print(f"{lines:6d} lines  {name}", flush=True)
                if lines > MAX_CHANGED_LINES:
                    yield f"{name} changes {lines} lines, over {MAX_CHANGED_LINES}"


def applies(project: Project) -> Iterator[str]:
    patchset = project.patchset()
    names = list(patchset.patches)
    runs = {"the series": names}
    for name in names:
        stack = project.manifest.stack_of(name)
        runs[f"stack {stack.number} on what it needs"] = _up_to(project, names, name)
        if stack.independent:
            runs[f"{name} alone"] = _alone(project, names, name)
    for label, run in list(runs.items()):  # one that starts another adds nothing
        if any(other[: len(run)] == run for k, other in runs.items() if k != label):
            del runs[label]

    for version in patchset.releases:
        release, problems = project.release(version), []
        for label, run in runs.items():
            patches = {name: patchset.patches[name] for name in run}
            try:
                patched_files(patches, lambda path: read(release / path))
            except ToolError as error:
                problems.append(f"{version}, {label}: {error}")
        print(f"{'does not apply' if problems else 'applies'} to {version}", flush=True)
        yield from problems


def own_tests(
    project: Project, python: Path, stacks: Collection[int] = ()
) -> Iterator[str]:
    """Runs each patch's tests on an overlay of ``python``'s torch that has that patch,
    what it needs, and nothing else. ``stacks`` selects some; the default is all.
    """
    if unknown := sorted(set(stacks).difference(project.manifest.stacks)):
        raise ToolError(f"the manifest has no [stack {unknown[0]}]")
    patches = project.patchset().patches
    site = _site(python)
    for name, patch in patches.items():
        stack = project.manifest.stack_of(name)
        if stacks and stack.number not in stacks:
            continue
        tests = list(filter(_TEST_FILE.search, touched(patch)))
        print(f"{name}: {' '.join(tests) or 'has no tests'}", flush=True)
        if not tests:
            continue
        run = (_alone if stack.independent else _up_to)(project, list(patches), name)
        with tempfile.TemporaryDirectory(prefix="torch-knapsack-") as scratch:
            overlay(site, Path(scratch))
            apply_patches(Path(scratch), map(patches.__getitem__, run))
            # Keeps pytest from looking further up for settings.
            Path(scratch, "pytest.ini").touch()
            env = dict(os.environ, PYTHONPATH=scratch, OMP_NUM_THREADS="1")
            command = [python, "-m", "pytest", "-q", "-n", "2", "--tb=short"]
            command += ["-p", "no:logging", *tests]
            # 5 says that the files import, and have no test for this machine's devices.
            if subprocess.run(command, cwd=scratch, env=env).returncode not in (0, 5):
                below = " ".join(other[:3] for other in run[:-1]) or "stock"
                yield f"{name} fails its tests on top of {below}"


def _up_to(project: Project, names: list[str], last: str) -> list[str]:
    """The stacks that a patch's stack needs, then its own as far as that patch."""
    stack_of = project.manifest.stack_of
    wanted = {stack_of(last).number, *stack_of(last).needs}
    return [n for n in names[: names.index(last) + 1] if stack_of(n).number in wanted]


def _alone(project: Project, names: list[str], last: str) -> list[str]:
    """A patch of an independent stack, after the earlier ones of its chain."""
    chain = project.manifest.stack_of(last).chain
    earlier = names[: names.index(last)] if last[:3] in chain else []
    return [*(name for name in earlier if name[:3] in chain), last]


def _site(python: Path) -> Path:
    code = "from torch_knapsack.install.wheel import find_site; print(find_site())"
    tools = Path(__file__).parents[1]
    result = subprocess.run(
        [python, "-c", code], cwd=tools, capture_output=True, text=True
    )
    if result.returncode != 0:
        raise ToolError(f"cannot find the torch of {python}:\n{result.stderr}")
    return Path(result.stdout.strip())
