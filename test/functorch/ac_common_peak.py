"""Small models with different memory profiles, and their planned and true peaks."""

import copy
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

from ac_common import budget_config
from activation_benchmark.measure import peak_bytes

import torch
import torch.nn.functional as F
from torch import fx, nn, Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch import partitioners
from torch._functorch._activation_checkpointing import choose
from torch._functorch._activation_checkpointing.memory.backend import backend_of
from torch._functorch._activation_checkpointing.memory.buffers import BufferGraph
from torch._functorch._activation_checkpointing.plan import Plan, register_plan_observer
from torch._functorch._activation_checkpointing.problem import Problem
from torch._functorch._activation_checkpointing.summary import PlanSummary


class Residual(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(self.norm(x))))


class TiedLanguageModel(nn.Module):
    """Its logits are larger than any layer, and its layers are unequal."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(256, 32)
        self.layers = nn.Sequential(*(Residual(32, n) for n in (128, 64, 192, 128)))

    def forward(self, ids: Tensor) -> Tensor:
        return F.cross_entropy(self.layers(self.table(ids)) @ self.table.weight.T, ids)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(nn.Conv2d(16, 16, 3, padding=1) for _ in range(3))
        self.up = nn.ModuleList(nn.Conv2d(32, 16, 3, padding=1) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for conv in self.down:
            skips.append(F.silu(conv(x)))
            x = F.avg_pool2d(skips[-1], 2)
        for conv in self.up:
            x = F.interpolate(x, scale_factor=2.0)
            x = F.silu(conv(torch.cat([x, skips.pop()], 1)))
        return x


Workload = tuple[nn.Module, list[Tensor]]

WORKLOADS: dict[str, Callable[[], Workload]] = {
    "residual": lambda: (
        nn.Sequential(*(Residual(32, 128) for _ in range(6))),
        [torch.randn(1024, 32)],
    ),
    "tied_logits": lambda: (TiedLanguageModel(), [torch.randint(256, (1024,))]),
    "unet": lambda: (UNet(), [torch.randn(4, 16, 32, 32)]),
}


class _WithLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = copy.deepcopy(model)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(*inputs).square().mean()


def trace_buffer_graph(model: nn.Module, inputs: Sequence[Tensor]) -> BufferGraph:
    """The ops and buffers of a step that is compiled as one graph on "aot_eager"."""
    graphs = []

    def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        cut = partitioners.min_cut_rematerialization_partition(joint, *args, **kwargs)
        node_info = partitioners.classify_nodes(joint, [], kwargs["num_fwd_outputs"])
        graphs.append(BufferGraph(joint.graph, node_info, backend_of(joint.graph)))
        return cut

    backend = aot_autograd(fw_compiler=boxed_nop, partition_fn=partition)
    with budget_config(1.0, "dp"):
        torch.compile(_WithLoss(model), backend=backend, fullgraph=True)(*inputs)
    return graphs[0]


def trace_problem(model: nn.Module, inputs: Sequence[Tensor]) -> Problem:
    """That of a step that is compiled as one graph on "aot_eager"."""
    problems, make_problem = [], choose.make_problem

    def keep_copy(*args: Any) -> Problem:
        problem = make_problem(*args)
        problems.append(problem.copy())
        return problem

    with budget_config(1.0, "dp"), mock.patch.object(choose, "make_problem", keep_copy):
        torch.compile(_WithLoss(model), backend="aot_eager", fullgraph=True)(*inputs)
    return problems[0]


def run_joint(graph: fx.Graph) -> Any:
    """The loss and the gradients, for seeded inputs."""
    torch.manual_seed(0)
    values = (node.meta["val"] for node in graph.find_nodes(op="placeholder"))
    inputs = [
        (torch.rand(x.shape) * (1 if x.is_floating_point() else 8)).to(x.dtype)
        for x in values
    ]
    return fx.Interpreter(graph.owning_module, graph=graph).run(*inputs)


def plan_and_measure(
    model: nn.Module,
    inputs: Sequence[Tensor],
    budget: float = 1.0,
    solver: str = "dp",
    backend: str = "aot_eager",
    dynamic: bool = False,
    **options: Any,
) -> tuple[PlanSummary, int]:
    """Compile a step as one graph. Return its plan's figures and the allocator's peak."""
    model = _WithLoss(model)
    plans: list[Plan] = []
    with budget_config(budget, solver, **options), register_plan_observer(plans.append):
        loss = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)
        loss(*inputs).backward()
    model.zero_grad()
    summary: Any = plans[-1].summary
    return summary, peak_bytes(lambda: loss(*inputs).backward(), inputs[0].device)
