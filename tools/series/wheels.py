"""Keeps the Python sources of PyTorch's wheels, which stand in for its checkouts."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from torch_knapsack.errors import ToolError


def sources(cache: Path, version: str, commit: str) -> Path:
    """A directory with the release's ``torch/**/*.py``, downloaded on first use."""
    directory = cache / version
    if directory.is_dir():
        return directory
    cache.mkdir(parents=True, exist_ok=True)
    print(f"Downloading the torch {version} wheel for its sources", flush=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        command = [sys.executable, "-m", "pip", "download", f"torch=={version}"]
        command += ["--no-deps", "--only-binary=:all:", "--quiet", "--dest", scratch]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode != 0:
            raise ToolError(f"cannot download torch {version}:\n{result.stderr}")
        (path,) = Path(scratch).glob("*.whl")
        with zipfile.ZipFile(path) as wheel:
            if commit.encode() not in wheel.read("torch/version.py"):
                raise ToolError(f"{path.name} was not built from commit {commit}")
            names = [n for n in wheel.namelist() if n.startswith("torch/")]
            unpacked = Path(scratch, "sources")
            wheel.extractall(unpacked, [n for n in names if n.endswith(".py")])
        unpacked.rename(directory)
    return directory
