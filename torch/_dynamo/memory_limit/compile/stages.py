"""Cuts a Dynamo graph into stages, and finds those that are equal."""

from __future__ import annotations

import bisect
import copy
import operator
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch import fx
from torch._dynamo.backends.distributed import (
    propagate_dynamo_source,
    propagate_metadata,
)
from torch._dynamo.output_graph import GraphCompileReason
from torch._dynamo.utils import to_fake_tensor
from torch._functorch._activation_checkpointing.analysis.identity import (
    describe_example,
)
from torch._functorch._activation_checkpointing.analysis.sizes import as_size
from torch._functorch._activation_checkpointing.analysis.values import CHANGED_NEXT
from torch._guards import TracingContext
from torch.fx.passes.split_module import split_module
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from .cuts import ops_of


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence


# A constant of these types is told by its repr, and any other by its identity.
_PLAIN = bool, int, float, complex, str, torch.device


class Part(NamedTuple):
    module: fx.GraphModule
    examples: list[Any]


def copy_of(gm: fx.GraphModule) -> fx.GraphModule:
    """A backend edits the graph that it is given. The copy holds none of the call's tensors."""
    own = fx.GraphModule(gm, copy.deepcopy(gm.graph), type(gm).__name__)
    for name, value in vars(gm).items():  # Their order is in AOTAutograd's cache key.
        vars(own).setdefault(name, value)
    own.meta = gm.meta
    for new, old in zip(*(x.graph.find_nodes(op="placeholder") for x in (own, gm))):
        new.meta.pop("grapharg", None)
        new._dynamo_source = old._dynamo_source  # type: ignore[attr-defined]
    return own


def _as_fakes(inputs: Sequence[Any]) -> list[Any]:
    fake_mode: Any = TracingContext.get().fake_mode
    return [to_fake_tensor(x, fake_mode) if torch.is_tensor(x) else x for x in inputs]


def _operand(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        is_size = isinstance(value, torch.SymInt)
        return as_size(value) if is_size else (type(value), id(value))
    inner = None
    if is_traceable_wrapper_subclass(value):
        names, context = value.__tensor_flatten__()
        inner = type(value), repr(context), [_operand(getattr(value, x)) for x in names]
    is_strided = value.layout == torch.strided
    return (
        describe_example(value),
        value.device,
        as_size(value.storage_offset()) if is_strided else id(value),
        isinstance(value, torch.nn.Parameter),
        value.requires_grad,
        value.is_leaf,
        inner,
    )


def _ops(module: Any) -> Iterator[Any]:
    position = {node: index for index, node in enumerate(module.graph.nodes)}

    def leaf(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return position[value]
        return repr(value) if type(value) in _PLAIN else (id(value),)

    for node in module.graph.nodes:
        target: Any = None if node.op == "placeholder" else node.target
        if node.op in ("get_attr", "call_module"):
            owned = operator.attrgetter(node.target)(module)
            target = id(owned)
            if isinstance(owned, fx.GraphModule):
                target = [*_ops(owned)], owned.meta.get("_checkpoint_context_fn")
        operands = fx.node.map_aggregate((node.args, node.kwargs), leaf)
        marks = (node.meta.get(x) for x in ("custom", "recompute", CHANGED_NEXT))
        yield node.op, target, operands, *marks


def _description(part: Part) -> object:
    """Equal for two if the code of one can run in place of the other's."""
    tensors = [x for x in part.examples if torch.is_tensor(x)]
    storages = [x.untyped_storage()._cdata for x in tensors if torch._C._has_storage(x)]
    # AOTAutograd guards on how inputs overlap, and knows only those that it was given.
    if len(set(storages)) < len(storages):
        return object()
    return [*_ops(part.module)], list(map(_operand, part.examples))


class _Examples(fx.Interpreter):
    """Runs the stages on fake tensors, for the inputs of each."""

    def __init__(self, staged: fx.GraphModule, count: int) -> None:
        super().__init__(staged)
        self.extra_traceback, self._count = False, count
        self.parts: dict[str, Part] = {}

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        stage: Any = self.fetch_attr(target)
        self.parts[target] = Part(stage, list(args))
        if len(self.parts) == self._count:
            return None
        fake_mode: Any = TracingContext.get().fake_mode
        with fake_mode, fake_mode.shape_env.ignore_fresh_unbacked_symbols():
            return stage(*args)

    def run_node(self, n: fx.Node) -> Any:
        return None if len(self.parts) == self._count else super().run_node(n)


def _in_place_of(
    stage: Any, position: int, run_stage: Callable[..., Any]
) -> Callable[..., Any]:
    """A backend takes only graphs that return a sequence, so ``stage`` is made to."""
    stage.compile_subgraph_reason = GraphCompileReason("a stage of a MemoryLimit", [])
    if isinstance((output := stage.graph.output_node()).args[0], (tuple, list)):
        return lambda *args: run_stage(position, args)
    output.args = (output.args,)
    stage.recompile()
    return lambda *args: run_stage(position, args)[0]


def split(
    gm: fx.GraphModule,
    inputs: Sequence[Any],
    cuts: tuple[int, ...],
    run_stage: Callable[[int, Sequence[Any]], Any],
) -> tuple[Callable[..., Any], list[Part]]:
    """The stages, and what calls ``run_stage`` with the position and arguments of each."""
    if not cuts:
        return lambda *args: run_stage(0, args), [Part(gm, _as_fakes(inputs))]
    stage_of = {op: bisect.bisect_left(cuts, i) for i, op in enumerate(ops_of(gm))}
    staged = split_module(gm, None, stage_of.__getitem__, keep_original_order=True)  # type: ignore[arg-type]
    # Or AOTAutograd would not know which of a stage's inputs belong to a module.
    propagate_dynamo_source(gm, staged)
    propagate_metadata(gm, staged)
    (examples := _Examples(staged, len(cuts) + 1)).run(*_as_fakes(inputs))
    for position, (name, part) in enumerate(examples.parts.items()):
        delattr(staged, name)
        setattr(staged, name, _in_place_of(part.module, position, run_stage))
    return staged.forward, list(examples.parts.values())


def kinds_of(parts: Sequence[Part]) -> tuple[int, ...]:
    """For each, the position of the first that is equal to it."""
    if len(parts) == 1:
        return (0,)
    descriptions = list(map(_description, parts))
    return tuple(map(descriptions.index, descriptions))
