"""Compiles a training step under a memory budget, for tests to look inside."""

import contextlib
import copy
import functools
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._inductor.config
from torch import fx, nn, Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch import config, partitioners
from torch._functorch._activation_checkpointing import cache
from torch._functorch._activation_checkpointing.plan import Plan, register_plan_observer
from torch._functorch._activation_checkpointing.tiles.fallback import TilingWarning
from torch._logging import warning_once
from torch.testing._internal.common_utils import TestCase


# Tests measure as the benchmarks do.
sys.path.insert(
    0, str(Path(__file__).parents[2] / "benchmarks/dynamo/activation_memory")
)

from activation_benchmark.measure import relative_error


def has_values(device: str | torch.device) -> bool:
    """False under a mock driver, which allocates as a GPU does and computes nothing."""
    is_mocked = os.getenv("PYTORCH_TEST_WITH_MOCK_GPU") == "1"
    return not (is_mocked and torch.device(device).type == "cuda")


def needs_values(test: Callable[..., None]) -> Callable[..., None]:
    """Skip a device-generic test that checks nothing unless its kernels compute."""

    @functools.wraps(test)
    def run(self: Any, *args: Any, **kwargs: Any) -> None:
        if not has_values(self.device_type):
            self.skipTest("the mock GPU computes no values")
        test(self, *args, **kwargs)

    return run


@dataclass
class Step:
    loss: Tensor = field(default_factory=lambda: torch.zeros(()))
    gradients: list[Tensor] = field(default_factory=list)
    buffers: list[Tensor] = field(default_factory=list)
    plans: list[Plan] = field(default_factory=list)
    # These are filled on "aot_eager" only, with one entry per compiled graph.
    backward_graphs: list[fx.Graph] = field(default_factory=list)
    saved_bytes: list[int] = field(default_factory=list)

    @property
    def solver_calls(self) -> int:
        return sum(plan.solve_seconds is not None for plan in self.plans)

    def count_in_backward(self, name: str) -> int:
        """How many ops of the backward graphs have ``name`` in their target."""
        return sum(
            node.op == "call_function" and name in str(node.target)
            for graph in self.backward_graphs
            for node in graph.nodes
        )


class Stack(nn.Module):
    """Linear layers with ``between``, and then tanh, after each."""

    def __init__(
        self,
        between: Callable[[Tensor], Tensor] = lambda x: x,
        depth: int = 3,
        width: int = 16,
    ) -> None:
        super().__init__()
        self.between = between
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = self.between(layer(x)).tanh()
        return x


def _storages(values: Sequence[object]) -> dict[int, int]:
    storages = [v.untyped_storage() for v in values if isinstance(v, Tensor)]
    return {storage._cdata: storage.nbytes() for storage in storages}


def _recording_backend(step: Step, keep_input_mutations: bool) -> Callable[..., Any]:
    """The "aot_eager" backend, which also notes what each graph keeps and reruns."""
    output_counts = []

    def partition(*args: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        graphs = partitioners.min_cut_rematerialization_partition(*args, **kwargs)
        step.backward_graphs.append(graphs[1].graph)
        output_counts.append(kwargs["num_fwd_outputs"])
        return graphs

    def compile_forward(gm: fx.GraphModule, example_inputs: Any) -> Callable[..., Any]:
        forward, first_saved = boxed_nop(gm, example_inputs), output_counts[-1]
        results: Any = gm.graph.output_node().args[0]
        # checkpoint() adds generator states after the cut. They are no activations.
        activations = [
            index
            for index in range(first_saved, len(results))
            if not any(
                "rng_state" in arg.name for arg in results[index].all_input_nodes
            )
            or results[index].args[1] != 0
        ]

        def run(args: list[Any]) -> Any:
            inputs = list(args)
            outputs = forward(args)
            kept, given = (
                _storages([outputs[i] for i in activations]),
                _storages(inputs),
            )
            step.saved_bytes.append(sum(kept[key] for key in kept.keys() - given))
            return outputs

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    return aot_autograd(
        fw_compiler=compile_forward,
        bw_compiler=boxed_nop,
        inference_compiler=boxed_nop,
        partition_fn=partition,
        keep_inference_input_mutations=keep_input_mutations,
    )


@contextlib.contextmanager
def budget_config(budget: object, solver: object, **options: Any) -> Iterator[None]:
    """Set the budget and forget earlier compiles, so that the partitioner runs."""
    torch._dynamo.reset()
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        config.patch(
            activation_memory_budget=budget,
            activation_memory_budget_solver=solver,
            enable_autograd_cache=False,
            **options,
        ),
    ):
        yield


def run_step(
    model: nn.Module,
    inputs: Sequence[Tensor],
    budget: float = 1.0,
    solver: object = "dp",
    backend: str | None = "aot_eager",
    dynamic: bool = False,
    keep_input_mutations: bool = True,
    **options: Any,
) -> Step:
    """Run one seeded step on copies of ``model`` and ``inputs``; None is eager."""
    model, inputs, step = copy.deepcopy(model), copy.deepcopy(inputs), Step()
    forward: Any = model
    with (
        budget_config(budget, solver, **options),
        register_plan_observer(step.plans.append),
    ):
        if backend == "aot_eager":
            recorder = _recording_backend(step, keep_input_mutations)
            forward = torch.compile(model, backend=recorder, dynamic=dynamic)
        elif backend is not None:
            forward = torch.compile(model, backend=backend, dynamic=dynamic)
        torch.manual_seed(0)
        step.loss = forward(*inputs).float().square().mean()
        step.loss.backward()
    leaves = [*inputs, *model.parameters()]
    step.gradients = [leaf.grad for leaf in leaves if leaf.grad is not None]
    step.buffers = list(model.buffers())
    return step


class BudgetTestCase(TestCase):
    def setUp(self) -> None:
        super().setUp()
        warning_once.cache_clear()
        stack = contextlib.ExitStack()
        self.addCleanup(stack.close)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("error", TilingWarning)
        # Plans start cold, and compiled kernels stay warm.
        self.cache_dir = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(mock.patch.object(cache, "_path", self.cache_dir.joinpath))

    def assertSameStep(self, actual: Step, expected: Step) -> None:
        self.assertEqual(actual.loss, expected.loss)
        self.assertEqual(actual.buffers, expected.buffers)
        self.assertTrue(expected.gradients)
        self.assertLess(relative_error(actual.gradients, expected.gradients), 1e-4)
