"""Failures that the user can act on, and checks that find them before any work is done."""

import importlib.util
from pathlib import Path

from .versions import check_version


class ToolError(Exception):
    """It is shown as one message, with no traceback."""

    exit_status = 1


def require(package: str, purpose: str, error: type[ToolError] = ToolError) -> None:
    if importlib.util.find_spec(package) is None:
        raise error(f"{purpose} needs {package}: run `pip install {package}`")
    check_version(package, error)


def check_file_path(
    option: str, path: Path, error: type[ToolError] = ToolError
) -> None:
    if not path.parent.is_dir():
        raise error(f"{option}: there is no folder {path.parent}")
    if path.is_dir():
        raise error(f"{option}: {path} is a folder, not a file")


def check_plot_path(path: Path, error: type[ToolError] = ToolError) -> None:
    check_file_path("--plot", path, error)
    if path.suffix not in (".png", ".svg", ".pdf"):
        raise error(f"--plot: {path} must end in .png, .svg or .pdf")
    require("matplotlib", "--plot", error)


def require_patched(error: type[ToolError] = ToolError) -> None:
    try:
        patched = importlib.util.find_spec("torch._dynamo.memory_limit.schedule")
    except ModuleNotFoundError as missing:
        if missing.name in ("torch", "torch._dynamo"):
            raise error("PyTorch is not installed in this environment") from missing
        patched = None
    if not patched:
        raise error(
            "this PyTorch is not patched, or has an older series: "
            "run `torch-knapsack apply` first"
        )
