"""The self-check's subprocess. Its arguments are a site folder and modules to import.

It uses only released settings, and the ``aot_eager`` backend, which needs no compiler.
"""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING


if TYPE_CHECKING:
    from torch import Tensor

_SOLVERS = ("dp_knapsack_sliding_hirschberg", "peak_aware")
_BUDGET = 0.5


def _step(budget: float, solver: str) -> tuple[int, list[Tensor | None]]:
    """The bytes that one compiled step saves for backward, and its gradients."""
    import torch
    import torch._functorch.config
    from torch import nn

    torch.compiler.reset()
    torch.manual_seed(0)
    model = nn.Sequential()
    for _ in range(4):
        model.extend([nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16), nn.Dropout(0.1)])
    saved_bytes = {}

    def pack(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        saved_bytes[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch._functorch.config.patch(
        activation_memory_budget=budget, activation_memory_budget_solver=solver
    ):
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            output = compiled(torch.randn(512, 16))
        output.square().sum().backward()
    return sum(saved_bytes.values()), [p.grad for p in model.parameters()]


def main(site: str, *modules: str) -> None:
    sys.path.insert(0, site)
    import torch

    if Path(torch.__file__).parent != Path(site, "torch"):
        sys.exit(f"`import torch` gives {torch.__file__}, not the one in {site}")
    for module in modules:
        importlib.import_module(module)

    full_bytes, expected = _step(1.0, "dp")
    for solver in _SOLVERS:
        saved_bytes, gradients = _step(_BUDGET, solver)
        what = f"{solver} at budget {_BUDGET}"
        if saved_bytes >= full_bytes:
            sys.exit(f"{what} saves {saved_bytes} bytes, and budget 1 {full_bytes}")
        torch.testing.assert_close(
            gradients, expected, msg=lambda text: f"{what} changes a gradient: {text}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
