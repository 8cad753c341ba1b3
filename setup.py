import runpy
import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


ROOT = Path(__file__).parent
VERSIONS = runpy.run_path(str(ROOT / "tools/torch_knapsack/versions.py"))


def supported(*packages: str) -> list[str]:
    return [VERSIONS["requirement"](package) for package in packages]


class BuildWithSeries(build_py):
    """Ships patches/ inside the package. An editable install reads it in place."""

    def run(self) -> None:
        package = Path(self.build_lib, "torch_knapsack")
        # build/ outlives a build, and would keep shipping files that are gone.
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        if not self.editable_mode:
            shutil.copytree(ROOT / "patches", package / "patches")


setup(
    name="torch-knapsack",
    version="0.1.0",
    description="A patch set for PyTorch's activation memory planner",
    license="BSD-3-Clause",
    python_requires=">=3.10",
    # Never the torch/ directory: that reaches PyTorch through the series.
    packages=[
        "activation_benchmark",
        "torch_knapsack",
        "torch_knapsack.estimate",
        "torch_knapsack.estimate.dry",
        "torch_knapsack.estimate.sources",
        "torch_knapsack.install",
        "torch_knapsack.sweep",
        "torch_knapsack.trainers",
    ],
    package_dir={
        # `sweep` and `demo` measure as the harness does.
        "activation_benchmark": "benchmarks/dynamo/activation_memory/activation_benchmark",
        "torch_knapsack": "tools/torch_knapsack",
    },
    # torch is not required, so that pip never replaces the build that is installed.
    extras_require={
        "hf": supported("accelerate", "transformers"),
        "trl": supported("accelerate", "peft", "transformers", "trl"),
        "lightning": supported("pytorch_lightning", "tqdm"),
        "plot": ["matplotlib"],
        "peers": ["ortools", "scipy"],
    },
    entry_points={"console_scripts": ["torch-knapsack = torch_knapsack.cli:main"]},
    cmdclass={"build_py": BuildWithSeries},
)
