"""Small stand-ins for a PyTorch install, a checkout and a series."""

import base64
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from torch_knapsack.install import wheel
from torch_knapsack.install.files import read
from torch_knapsack.install.git import Git, scratch_repository
from torch_knapsack.install.installed import Install
from torch_knapsack.install.patchset import PatchSet


ROOT = Path(__file__).resolve().parents[2]
IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "tests"), ("EMAIL", "tests@example.com"))
}
STOCK = {
    "torch/__init__.py": b"raise ImportError('the tool must not import torch')\n",
    "torch/config.py": b"solver = 'dp'\n",
    "torch/plan.py": b"budget = 1\n",
    "torch/other.py": b"untouched = True\n",
}
OLD = [
    {"torch/plan.py": b"budget = 2\n", "torch/gone.py": b"gone = 1\n"},
    {"torch/other.py": b"untouched = False\n", "torch/ac/new.py": b"new = 1\n"},
]
NEW = [
    {"torch/plan.py": b"budget = 3\n", "torch/ac/new.py": b"new = 2\n"},
    {"torch/config.py": b"solver = 'ours'\n", "test/test_new.py": b"pass\n"},
]

# A hunk that changes the middle line of this file has no reason to prefer one copy of
# the block around it to another.
BLOCK = b"top\na\nb\nc\nmiddle\nd\ne\nf\nbottom\n"

# Runs the command line, and dies with no clean-up before its Nth step that can change
# a file.
_KILLED_RUN = """
import os, sys
from torch_knapsack.cli import main

limit, watched, steps = int(sys.argv[1]), sys.argv[2], 0

def hook(event, args):
    global steps
    if event in ("os.rename", "os.remove", "os.rmdir"):
        path = str(args[event == "os.rename"])
        counts = path.startswith(watched) and os.path.exists(args[0])
        counts = counts and not (event == "os.rmdir" and os.listdir(path))
    else:
        counts = event == "subprocess.Popen" and args[1][1].startswith("update-")
    steps += counts
    if counts and steps == limit:
        os._exit(9)

sys.addaudithook(hook)
sys.exit(main(sys.argv[3:]))
"""


def write(directory, files):
    Git(directory).write(files)


def snapshot(directory):
    """Every file with its content, and every directory, outside .git."""
    return {
        path.relative_to(directory).as_posix(): path.is_file() and path.read_bytes()
        for path in directory.rglob("*")
        if ".git" not in path.relative_to(directory).parts
    }


def commit(git, message):
    git("add", "--all")
    git("commit", "--quiet", "--allow-empty", "-m", message, env=IDENTITY)


def install_torch(site, version="2.13.0+cpu", files=STOCK):
    """Writes the files and their list as pip does, over any earlier install."""
    for stale in site.glob("torch-*.dist-info"):
        for path in stale.iterdir():
            path.unlink()
        stale.rmdir()
    files = {**files, "torch/version.py": f"__version__ = '{version}'\n".encode()}
    rows = []
    for path, content in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest())
        rows.append(f"{path},sha256={digest.decode().rstrip('=')},{len(content)}\n")
    info = f"torch-{version}.dist-info"
    files[f"{info}/RECORD"] = "".join(rows).encode()
    files[f"{info}/METADATA"] = f"Name: torch\nVersion: {version}\n".encode()
    write(site, files)


def copy_real_torch(site, paths):
    """The stock version of those ``paths`` that the installed torch has, and what
    identifies it.
    """
    real = wheel.find_site()
    originals = Install(real).originals()
    for path in ("torch/__init__.py", "torch/version.py", *paths):
        content = originals[path] if path in originals else read(real / path)
        if content is not None:
            write(site, {path: content})
    for info in real.glob("torch-*.dist-info"):
        shutil.copytree(info, site / info.name)


def make_series(directory, steps, stock=STOCK):
    with scratch_repository() as git:
        git.write(stock)
        commit(git, "base")
        for number, files in enumerate(steps, 1):
            git.write(files)
            commit(git, f"[functorch] Step {number}\n\nWhy.")
        git("format-patch", f"-{len(steps)}", "-o", directory)
    names = sorted(path.name for path in directory.iterdir())
    (directory / "series").write_text("\n".join(names))
    releases = {"2.13.0": "a" * 40, "2.16.0": "b" * 40}
    (directory / "upstream.json").write_text(
        json.dumps({"pin": "2.16.0", "releases": releases})
    )
    return PatchSet.load(directory)


def make_block_series(directory):
    edit = {"torch/plan.py": BLOCK.replace(b"middle", b"ours")}
    return make_series(directory, [edit], {"torch/plan.py": BLOCK})


def start(*args, pythonpath=()):
    path = os.pathsep.join(map(str, [ROOT / "tools", *pythonpath]))
    return subprocess.Popen(
        [sys.executable, *map(str, args)],
        env={**os.environ, "PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def killed_at(step, watched, *args):
    """Whether the command was killed; False if it finished in fewer steps."""
    process = start("-c", _KILLED_RUN, step, watched, *args)
    output, _ = process.communicate()
    if process.returncode not in (0, 9):
        raise AssertionError(output)
    return process.returncode == 9


class ToolTestCase(unittest.TestCase):
    maxDiff = None

    def setUp(self):
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.tmp = Path(directory.name).resolve()
