"""Tells which graph Dynamo has traced, and what can be known of it before it is compiled."""

from __future__ import annotations

import re
from typing import Any, TYPE_CHECKING

import sympy

import torch
from torch import fx
from torch._functorch import config
from torch._functorch._activation_checkpointing.analysis.identity import (
    describe_example,
)
from torch._functorch._activation_checkpointing.analysis.ops import tensor_bytes
from torch._functorch._activation_checkpointing.analysis.sizes import as_size
from torch._functorch._activation_checkpointing.cache import key_of
from torch._functorch._activation_checkpointing.compat import size_hint
from torch._guards import TracingContext
from torch._inductor import config as inductor_config
from ..plan.graphs import Graph
from ..plan.step_plan import GraphPlan
from .cuts import gradient_cuts
from .layers import is_worth_cutting, layer_cuts
from .rerun import Autocast


if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from types import CodeType

    from ..plan.guess import Outlook


# What differs each time that the same code is traced.
_VOLATILE = re.compile(r"0x[0-9a-f]+|(kernel|constant_args)_idx = \d+")


def parameter_bytes(inputs: Iterable[Any], trained: bool = False) -> int:
    parameters = (x for x in inputs if isinstance(x, torch.nn.Parameter))
    return sum(tensor_bytes(x) for x in parameters if x.requires_grad or not trained)


def size_inputs(inputs: Sequence[Any]) -> dict[sympy.Symbol, int]:
    """Where each dynamic size is among the inputs."""
    return {
        as_size(x): index
        for index, x in enumerate(inputs)
        if isinstance(x, torch.SymInt) and isinstance(as_size(x), sympy.Symbol)
    }


def graph_key(compiler: Any, gm: fx.GraphModule) -> str:
    """Equal whenever Dynamo traces the same, for the same backend and settings."""
    backend = getattr(compiler, "_torchdynamo_orig_backend", compiler)
    examples = [
        n.meta.get("example_value") for n in gm.graph.find_nodes(op="placeholder")
    ]
    parts = (
        [module.code for module in gm.modules() if isinstance(module, fx.GraphModule)],
        [(describe_example(x), getattr(x, "requires_grad", None)) for x in examples],
        [is_on and dtype for _, dtype, is_on in Autocast(examples).states],
        getattr(compiler, "__name__", None),
        getattr(backend, "config", None),
        config.save_config_portable(),
        config.activation_memory_budget_runtime_estimator,
        inductor_config.save_config_portable(),
    )
    return key_of(_VOLATILE.sub("", repr(parts)))


def _name_of(traced: list[CodeType], graph: fx.Graph) -> str:
    """Dynamo lists the frame's code, then what it inlined, in the order of returning."""
    stacks = "".join({node.stack_trace or "" for node in graph.nodes})
    with_ops = set(re.findall(r'File "(.*)", line \d+, in (\w+)', stacks))
    own = [code for code in traced[1:] if (code.co_filename, code.co_name) in with_ops]
    frame, *inlined = (getattr(x, "co_qualname", x.co_name) for x in (traced[0], *own))
    # Decorators' wrappers, lambdas and private helpers say less than the model's name.
    methods = (name for name in reversed(inlined) if "." in name)
    names = (n for n in (frame, *methods) if not re.search(r"<|(^|\.)_", n))
    resumed = r"torch_dynamo_resume_in_(\w+)_at_(\d+)"
    return re.sub(resumed, r"\1 from line \2", next(names, frame))


def _returns_loss(gm: fx.GraphModule) -> bool:
    results = (
        x.meta.get("example_value") for x in gm.graph.output_node().all_input_nodes
    )
    return any(torch.is_tensor(x) and x.requires_grad and not x.dim() for x in results)  # type: ignore[union-attr]


def _is_whole_step(gm: fx.GraphModule, inputs: list[Any]) -> bool:
    return _returns_loss(gm) and all(x.is_leaf for x in inputs if torch.is_tensor(x))


def new_graph(
    gm: fx.GraphModule, inputs: list[Any], now: Outlook, calls: int | None
) -> Graph:
    """It has no key and no stages yet. ``calls`` is how often a step calls it, if that is known."""
    own_bytes, layers = parameter_bytes(inputs), 1
    if not (is_whole_step := _is_whole_step(gm, inputs)) and own_bytes:
        layers = max(now.model_bytes // own_bytes, 1)
    gradient_bytes = (
        layers * parameter_bytes(inputs, trained=True) * now.expects_gradients
    )
    # Adam's state is twice the gradients.
    free_bytes = now.capacity_bytes - now.lasting_bytes
    free_bytes -= gradient_bytes * (3 if now.expects_state else 1)
    widths = layer_cuts(gm)
    at_layers = bool(widths) and (
        bool(now.limits.host_bytes)
        or is_worth_cutting(gm, widths, free_bytes // layers)
    )
    layers = calls or layers
    cuts = tuple(widths) if at_layers else gradient_cuts(gm, now.limits.nbytes, layers)
    positions = size_inputs(inputs)
    sizes = tuple(size_hint(inputs[i]) for i in positions.values())
    checkpoint = torch.ops.higher_order.tag_activation_checkpoint
    return Graph(
        "",
        _name_of(TracingContext.get().traced_code, gm.graph),
        tuple(positions),
        sizes,
        GraphPlan(sizes, {}),
        cuts=cuts,
        layer_widths=tuple(widths.values()),
        is_cut_at_layers=at_layers,
        is_whole_step=is_whole_step,
        layers=layers,
        gradient_bytes=gradient_bytes,
        has_checkpoints=any(node.target is checkpoint for node in gm.graph.nodes),
    )
