"""Time the partitioner on Llama 7B's graph, at several depths, with fake tensors.

Each depth is traced once, and every solver partitions a copy of that graph.
"""

import argparse
import copy
import gc
import importlib.util
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import common
import models
from common import arms, UsageError

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import partitioners
from torch._subclasses.fake_tensor import FakeTensorMode


class _Traced(Exception):
    """Ends the compile once the joint graph has been seen."""


def _load_stock(path: Path) -> ModuleType:
    # Named into the package, so that its relative imports resolve.
    name = "torch._functorch._stock_partitioners"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None or not path.is_file():
        raise UsageError(f"--stock-partitioners: {path} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def on_joint_graph(forward: Callable[[], Any], partition: Callable[..., Any]) -> None:
    """Trace ``forward`` and call ``partition`` as AOTAutograd would. Nothing is run."""

    def stop_after(*args: Any, **kwargs: Any) -> Any:
        partition(*args, **kwargs)
        raise _Traced

    torch._dynamo.reset()
    backend = aot_autograd(fw_compiler=None, partition_fn=stop_after)
    try:
        torch.compile(forward, backend=backend, fullgraph=True, dynamic=False)()
    except torch._dynamo.exc.BackendCompilerFailed as error:
        if not isinstance(error.inner_exception, _Traced):
            raise


def _measure(
    layers: int, batch_size: int, budget: float, stock: ModuleType
) -> list[str]:
    row = [str(layers)]

    def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> None:
        def seconds(module: ModuleType, solver: str) -> float:
            # Copying a graph's pytree specs touches a deprecated class.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)
                copied = fx.GraphModule(joint, copy.deepcopy(joint.graph))
            arm = arms.Arm("aot_eager", solver=solver, budget=budget)
            gc.collect()
            with torch._functorch.config.patch(arm.config()):
                start = time.process_time()
                module.min_cut_rematerialization_partition(copied, *args, **kwargs)
                return time.process_time() - start

        baseline = seconds(stock, "dp")
        row.extend([str(len(joint.graph.nodes)), f"{baseline:.1f} s"])
        for solver in (common.KNAPSACK, "peak_aware"):
            ours = seconds(partitioners, solver)
            row.append(f"{ours:.1f} s ({ours / baseline:.2f}x)")

    with FakeTensorMode(allow_non_fake_inputs=True):
        step = models.build_step("llama", "full", batch_size, layers=layers)
        on_joint_graph(step.loss, partition)
    return row


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="run.py planning", description=__doc__)
    add = parser.add_argument
    add("--layers", nargs="+", type=common.positive_int, default=[12, 32, 120])
    add("--batch-size", type=common.positive_int, default=1)
    add("--budget", type=common.fraction, default=0.3)
    add(
        "--stock-partitioners",
        type=Path,
        required=True,
        help="the unpatched torch/_functorch/partitioners.py of this release",
    )
    args = parser.parse_args(argv)
    common.check_solvers(["peak_aware"])
    stock = _load_stock(args.stock_partitioners)
    rows = []
    for layers in args.layers:
        print(f"tracing {layers} layers", file=sys.stderr, flush=True)
        rows.append(_measure(layers, args.batch_size, args.budget, stock))
    header = ["layers", "nodes", "stock `dp`", "exact knapsack", "`peak_aware`"]
    print(common.markdown_table(header, rows))
    return 0
