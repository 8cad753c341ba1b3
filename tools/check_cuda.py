"""Checks the series on a GPU, with this interpreter's PyTorch and no network.

The series goes into a tree of links to the install, which is left as it is. The stages
run there in order of importance, until the time is up:

  gradients   the tests of recomputing, tiles, dropout and offloading
  times       `run.py gpu-time`: predictions, and step times against the rivals'
  state       `run.py large`: the peaks and the waiting of a model that exceeds its limit
  others      the other device-generic tests, and `run.py check` on eight models
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch_knapsack.errors import ToolError
from torch_knapsack.install.overlay import apply_patches, overlay
from torch_knapsack.install.patchset import bundled_directory, PatchSet
from torch_knapsack.install.wheel import find_site


STAGES = "gradients", "times", "state", "others"

# PyTorch's TestCase derives from expecttest's, which training images do not have. The
# device-generic tests use nothing of it.
_WITHOUT_EXPECTTEST = "from unittest import TestCase\nACCEPT = False\n"
# unittest's status from Python 3.12, here for a file that is all for another device.
_NO_TESTS_RAN = 5
_FIRST_TESTS = [f"test_ac_device_{x}.py" for x in ("gradients", "tiles", "offload")]
# It cannot share the card with the harness.
_FILLS_THE_CARD = "test_ac_device_steps.py"
# With gradients and Adam's state it takes 12 GiB.
_LARGE = "llama-3b --layers 8 --batch-size 4 --limit 8GiB --host 24GiB --waiting"


class Runs:
    """Runs Python in the patched tree, and ends what still runs at the deadline."""

    def __init__(self, tree: Path, env: dict[str, str], deadline: float) -> None:
        self.failed: list[str] = []
        self.unfinished: list[str] = []
        self._tree, self._env, self._deadline = tree, env, deadline

    def _run(self, name: str, args: list[Any], **options: Any) -> str:
        with subprocess.Popen(
            [sys.executable, *args],
            env=self._env,
            text=True,
            start_new_session=True,
            **options,
        ) as process:
            try:
                output, _ = process.communicate(
                    timeout=self._deadline - time.monotonic()
                )
            except subprocess.TimeoutExpired:
                self.unfinished.append(name)
                return "out of time"
            finally:  # Its arms are processes too.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if process.returncode in (0, _NO_TESTS_RAN):
            return " ".join((output or "").strip().splitlines()[-3:])
        self.failed.append(name)
        return output

    def test(self, path: Path) -> None:
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        shown = self._run(path.name, [path], cwd=self._tree, **options)
        print(f"{path.name}: {shown}", flush=True)

    def benchmark(self, command: str, *args: Any) -> None:
        script = self._tree / "benchmarks/dynamo/activation_memory/run.py"
        self._run(f"run.py {command}", [script, command, *args])


def _prepare(device: str, tree: Path) -> dict[str, str]:
    """Return the environment that uses ``tree``."""
    if importlib.util.find_spec("transformers") is None:
        raise ToolError("the harness's models need transformers")
    overlay(find_site(), tree)
    apply_patches(tree, PatchSet.load(bundled_directory()).patches.values())
    if importlib.util.find_spec("expecttest") is None:
        (tree / "expecttest.py").write_text(_WITHOUT_EXPECTTEST, encoding="utf-8")
    env = dict(
        os.environ,
        CI="",  # If it is set, run_tests writes XML reports, with one more package.
        PYTORCH_TEST_WITH_SLOW="1",
        PYTHONPATH=os.pathsep.join(filter(None, [str(tree), os.getenv("PYTHONPATH")])),
        PYTORCH_TESTING_DEVICE_ONLY_FOR=device,
        TORCHINDUCTOR_CACHE_DIR=str(tree / "cache"),
        HF_HUB_OFFLINE="1",
        AC_ARCHITECTURES=os.getenv("AC_ARCHITECTURES", "gpt2"),
    )
    # Without the device, the tests would pass by having nothing to run.
    probe = f"import torch; print(torch.__version__); torch.zeros(1, device={device!r})"
    found = subprocess.run(
        [sys.executable, "-c", probe], cwd=tree, env=env, capture_output=True, text=True
    )
    if found.returncode:
        reason = found.stderr.strip().rpartition("\n")[2]
        raise ToolError(f"cannot use {device}: {reason}\nDEVICE=cpu needs no GPU")
    print(f"PyTorch {found.stdout.strip()} on {device}", flush=True)
    return env


def _run_stages(
    args: argparse.Namespace, others: list[str], tree: Path, runs: Runs
) -> None:
    tests = {
        path.name: path
        for path in sorted(tree.glob("test/**/test_*.py"))
        if "instantiate_device_type_tests(" in path.read_text(encoding="utf-8")
        and path.name != _FILLS_THE_CARD
    }
    first = [tests.pop(name) for name in _FIRST_TESTS]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        if "gradients" in args.stages:
            list(pool.map(runs.test, first))
        # Nothing else runs meanwhile.
        if "times" in args.stages and args.device == "cuda":
            output = args.output.with_stem(f"{args.output.stem}-times")
            runs.benchmark("gpu-time", "--output", output)
        if "state" in args.stages and args.device == "cuda":
            major, minor, *_ = importlib.metadata.version("torch").split(".")
            if (int(major), int(minor)) >= (2, 13):
                runs.benchmark("large", *_LARGE.split())
            else:
                print("state: skipped, as it needs PyTorch 2.13 or later", flush=True)
        if "others" in args.stages:
            # The tests are short, and run while the harness's arms are still compiling.
            done = pool.map(runs.test, tests.values())
            flags = "--device", args.device, "--output", args.output, *others
            runs.benchmark("check", *flags)
            list(done)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Other arguments go to `run.py check`.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--device", choices=("cpu", "cuda"), default="cuda")
    add("--output", type=Path, default=Path("check.csv"))
    add("--stages", nargs="+", choices=STAGES, default=STAGES)
    add("--minutes", type=float, default=9.5, help="default: %(default)s")
    args, others = parser.parse_known_args()
    start = time.monotonic()
    try:
        with tempfile.TemporaryDirectory(prefix="torch-knapsack-") as folder:
            tree = Path(folder)
            runs = Runs(tree, _prepare(args.device, tree), start + 60 * args.minutes)
            _run_stages(args, others, tree, runs)
    except ToolError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    if runs.unfinished:
        print(f"Out of time: {', '.join(runs.unfinished)}. See --stages and --minutes.")
    if runs.failed:
        print(f"FAILED: {', '.join(runs.failed)}")
    verdict = "Ended" if runs.failed or runs.unfinished else "Passed"
    print(f"{verdict} in {time.monotonic() - start:.0f} s")
    return 1 if runs.failed else 3 if runs.unfinished else 0


if __name__ == "__main__":
    sys.exit(main())
