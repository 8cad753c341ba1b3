"""Starts Python again with the mock in place. Its child processes inherit that."""

import argparse
import os
import re
import sys
from pathlib import Path

import mock_gpu
from mock_gpu.build import build, LIBRARY, Unavailable


_MAX_DEVICES = 16  # As in driver.c.
_PACKAGE = Path(__file__).resolve().parent


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([MG])iB", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is no size like 22GiB or 600MiB")
    return int(float(match[1]) * 2 ** {"M": 20, "G": 30}[match[2]])


def _capability(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d?\.\d", text):
        raise argparse.ArgumentTypeError(f"{text!r} is no capability like 7.5 or 9.0")
    return int(text.replace(".", ""))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m mock_gpu",
        usage="%(prog)s [options] (script.py | -m module | -c code) [arguments]",
        description=(mock_gpu.__doc__ or "").split("\n\n", 2)[-1],
        allow_abbrev=False,
    )
    parser.add_argument(
        "--memory",
        type=_size,
        default="81090MiB",
        help="each device's total, as PyTorch reports it (default: %(default)s)",
    )
    parser.add_argument(
        "--context",
        type=_size,
        default="600MiB",
        help="the part of that which CUDA itself takes (default: %(default)s)",
    )
    parser.add_argument(
        "--host",
        type=_size,
        default=0,
        help="the memory that the machine claims to have (default: what it has)",
    )
    parser.add_argument(
        "--name", default="", help="the name that devices report (default: an H100's)"
    )
    parser.add_argument(
        "--capability",
        type=_capability,
        default="9.0",
        help="the compute capability that devices report (default: %(default)s)",
    )
    parser.add_argument(
        "--devices",
        type=int,
        choices=range(1, _MAX_DEVICES + 1),
        default=1,
        metavar="N",
        help="how many there are (default: 1)",
    )
    parser.add_argument(
        "--attention",
        choices=("cudnn", "flash"),
        default="cudnn",
        help="the kernel preferred: cudnn as on an H100, flash as on older cards",
    )
    parser.add_argument(
        "--skip-triton",
        action="store_true",
        help="generate Triton's kernels, but neither compile nor tune them",
    )
    # Everything from the first of these on is Python's.
    for name in ("-m", "-c"):
        parser.add_argument(name, nargs=argparse.REMAINDER, help="as for python")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="and its arguments")
    return parser


def _prepended(name: str, *paths: Path) -> str:
    return os.pathsep.join(filter(None, [*map(str, paths), os.getenv(name)]))


def _environment(args: argparse.Namespace, folder: Path) -> dict[str, str]:
    # Tuning results are made up here, and must never reach a cache that a GPU reads.
    caches = folder / ("skipped" if args.skip_triton else "compiled")
    return {
        **os.environ,
        "LD_PRELOAD": _prepended("LD_PRELOAD", folder / LIBRARY),
        "PYTHONPATH": _prepended("PYTHONPATH", _PACKAGE / "startup", _PACKAGE.parent),
        "MOCK_GPU_MEMORY_BYTES": str(args.memory),
        "MOCK_GPU_CONTEXT_BYTES": str(args.context),
        "MOCK_GPU_HOST_BYTES": str(args.host),
        "MOCK_GPU_NAME": args.name,
        "MOCK_GPU_CAPABILITY": str(args.capability),
        "MOCK_GPU_DEVICES": str(args.devices),
        "MOCK_GPU_SKIP_TRITON": str(int(args.skip_triton)),
        "PYTORCH_TEST_WITH_MOCK_GPU": "1",
        # Segments that other processes can map need NVML.
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": str(int(args.attention == "flash")),
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TRITON_CACHE_DIR": str(caches / "triton"),
        "TRITON_LIBCUDA_PATH": str(folder),
    }


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    flag = ["-m", *args.m] if args.m else ["-c", *args.c] if args.c else []
    if not (command := [*flag, *args.script]):
        parser.error("there is nothing to run")
    if args.context >= args.memory:
        parser.error("--context leaves nothing of --memory")
    default = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache") / "mock-gpu"
    try:
        folder = build(Path(os.getenv("MOCK_GPU_CACHE") or default).resolve())
    except Unavailable as error:
        parser.exit(2, f"error: {error}\n")
    os.execve(sys.executable, [sys.executable, *command], _environment(args, folder))


if __name__ == "__main__":
    main()
