"""Tries a patched PyTorch in a subprocess, so that this one never imports it."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from ..errors import ToolError


TIMEOUT_SECONDS = 300
_REPORTED_LINES = 15
# Naming the script on the command line would put its directory on sys.path, where our
# wheel.py and git.py would hide the packages of those names.
_LAUNCHER = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"


def run(site: Path, paths: Iterable[str]) -> None:
    """Raises ToolError unless the torch in ``site`` works, and ``paths`` import."""
    script = Path(__file__).resolve().with_name("self_check_script.py")
    modules = [
        path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        for path in paths
        if path.endswith(".py")
    ]
    print("Running the self-check", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory(prefix="torch-knapsack-") as scratch:
        env = {
            **os.environ,
            "TORCHDYNAMO_DISABLE": "0",
            "TORCH_COMPILE_DISABLE": "0",
            "TORCHINDUCTOR_CACHE_DIR": scratch,
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1",
        }
        try:
            result = subprocess.run(
                # -B: a failed check leaves no bytecode in the install either.
                [sys.executable, "-B", "-c", _LAUNCHER, script, site, *modules],
                cwd=scratch,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise ToolError(
                f"the self-check failed: it took over {TIMEOUT_SECONDS} seconds"
            ) from None
    if result.returncode != 0:
        lines = result.stdout.decode(errors="replace").strip().splitlines()
        summary = f"the self-check failed with exit status {result.returncode}:"
        raise ToolError("\n  ".join([summary, *lines[-_REPORTED_LINES:]]))
