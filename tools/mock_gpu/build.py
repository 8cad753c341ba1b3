"""Builds the library for the PyTorch of this interpreter, without importing that."""

import hashlib
import importlib.util
import os
import re
import subprocess
import tempfile
from pathlib import Path


LIBRARY = "libcuda.so.1"
_SOURCE = Path(__file__).with_name("driver.c")
_CUPTI_NOT_INITIALIZED = 15


class Unavailable(Exception):
    """This machine or this PyTorch cannot run the mock."""


def _package(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise Unavailable(f"{name} is not installed")
    return Path(spec.origin).parent


def torch_libraries() -> Path:
    folder = (_package("torch") / "lib/libtorch_cuda.so").resolve().parent
    if not (folder / "libtorch_cuda.so").exists():
        raise Unavailable(f"the PyTorch in {folder.parent} is not a CUDA build")
    return folder


def _run(*command: str | Path) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True)
    except FileNotFoundError:
        raise Unavailable(f"{command[0]} is not installed") from None
    if result.returncode:
        raise Unavailable(f"{command[0]} failed:\n{result.stderr}")
    return result.stdout


def _include_folders(libraries: Path) -> list[Path]:
    """The runtime's headers come with PyTorch, and those that they need with Triton."""
    found = sorted(libraries.parents[1].glob("nvidia/*/include/cuda_runtime_api.h"))
    if not found:
        raise Unavailable("the package nvidia-cuda-runtime is not installed")
    return [found[0].parent, _package("triton") / "backends/nvidia/include"]


def _stubs(libraries: Path, includes: list[Path]) -> str:
    """A weak definition of each call that PyTorch links to, or may look up."""
    imports = _run("nm", "--dynamic", "--undefined-only", *libraries.glob("lib*.so"))
    names = set(re.findall(r" U ((?:__cuda|cuda|cublas|cupti)[A-Z]\w+)", imports))
    for folder in includes:
        header = (folder / "cuda.h").read_text(encoding="utf-8")
        names.update(re.findall(r"\bcu[A-Z]\w+", header))
    # The profiler then goes on with the host's events alone.
    statuses = {name: _CUPTI_NOT_INITIALIZED * ("cupti" in name) for name in names}
    return "".join(
        f"__attribute__((weak)) int {name}(void) {{ return {status}; }}\n"
        for name, status in sorted(statuses.items())
    )


def build(cache: Path) -> Path:
    """Return a folder in ``cache`` that has the library, for this source and PyTorch."""
    libraries = torch_libraries()
    inputs = _SOURCE, Path(__file__), libraries.parent / "version.py"
    key = hashlib.sha256(b"".join(path.read_bytes() for path in inputs))
    folder = cache / key.hexdigest()[:16]
    if (folder / LIBRARY).exists():
        return folder

    includes = _include_folders(libraries)
    folder.mkdir(parents=True, exist_ok=True)
    # Another process may be building too, so each file appears whole or not at all.
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)
        (scratch / "stubs.c").write_text(_stubs(libraries, includes), encoding="utf-8")
        _run(
            os.getenv("CC", "cc"),
            *("-shared", "-fPIC", "-Wall", f"-Wl,-soname,{LIBRARY}"),
            *(f"-isystem{include}" for include in includes),
            *(_SOURCE, scratch / "stubs.c", "-o", scratch / LIBRARY),
        )
        # Triton links its launchers with -lcuda.
        (scratch / "libcuda.so").symlink_to(LIBRARY)
        for file in ("libcuda.so", LIBRARY):
            (scratch / file).replace(folder / file)
    return folder
