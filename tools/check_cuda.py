"""Checks the series on a GPU, with this interpreter's PyTorch and no network.

The series goes into a tree of links to the install, which is left as it is. The
device-generic tests run there, and the harness's `check` writes its CSV file.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch_knapsack.errors import ToolError
from torch_knapsack.overlay import apply_patches, overlay
from torch_knapsack.patchset import bundled_directory, PatchSet
from torch_knapsack.wheel import find_site


# PyTorch's TestCase derives from expecttest's, which training images do not have. The
# device-generic tests use nothing of it.
_WITHOUT_EXPECTTEST = "from unittest import TestCase\nACCEPT = False\n"
# unittest's status from Python 3.12, here for a file that is all for another device.
_NO_TESTS_RAN = 5
# It cannot share the card with the harness.
_FILLS_THE_CARD = "test_ac_device_steps.py"


def _tests_pass(tree: Path, env: dict[str, str]) -> bool:
    def passes(path: Path) -> bool:
        command = [sys.executable, path]
        result = subprocess.run(
            command, cwd=tree, env=env, capture_output=True, text=True
        )
        lines = result.stderr.strip().splitlines()
        passed = result.returncode in (0, _NO_TESTS_RAN)
        shown = " ".join(lines[-3:]) if passed else result.stderr
        print(f"{path.name}: {shown}", flush=True)
        return passed

    paths = [
        path
        for path in sorted(tree.glob("test/**/test_*.py"))
        if "instantiate_device_type_tests(" in path.read_text(encoding="utf-8")
        and path.name != _FILLS_THE_CARD
    ]
    if not paths:
        raise ToolError("the series has no device-generic test")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return all(list(pool.map(passes, paths)))


def _check(device: str, harness_args: list[str], tree: Path) -> bool:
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

    script = tree / "benchmarks/dynamo/activation_memory/run.py"
    command = [sys.executable, script, "check", "--device", device, *harness_args]
    # The tests are short, and run while the harness's arms are still compiling.
    with subprocess.Popen(command, env=env) as harness:
        tests_passed = _tests_pass(tree, env)
    return tests_passed and harness.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other arguments go to `run.py check`."
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda")
    args, harness_args = parser.parse_known_args()
    start = time.monotonic()
    try:
        with tempfile.TemporaryDirectory(prefix="torch-knapsack-") as tree:
            passed = _check(args.device, harness_args, Path(tree))
    except ToolError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"{'Passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
