"""
Compiles a version of a Dynamo graph, when Dynamo asks for it.

A graph's first version is a guess at the last, since no step has shown yet what runs
beside it. If the guess is good, its code is generated once.
"""

from __future__ import annotations

import contextlib
import re
import uuid
from typing import Any, NamedTuple, TYPE_CHECKING

import sympy

import torch
from torch import fx
from torch._functorch import config
from torch._functorch._activation_checkpointing.analysis.flops import forward_flops
from torch._functorch._activation_checkpointing.analysis.identity import (
    describe_example,
)
from torch._functorch._activation_checkpointing.analysis.ops import tensor_bytes
from torch._functorch._activation_checkpointing.analysis.sizes import as_size
from torch._functorch._activation_checkpointing.cache import key_of
from torch._functorch._activation_checkpointing.compat import assuming_sizes
from torch._functorch._activation_checkpointing.plan import PhaseBytes
from torch._functorch._activation_checkpointing.prepare import rewritten
from torch._functorch._activation_checkpointing.problem import decided_by
from torch._functorch._activation_checkpointing.search.frontier import callers_bytes
from torch._guards import TracingContext
from torch._inductor import config as inductor_config, generated_memory
from torch._inductor.random_draws import compiling_part
from torch.utils._python_dispatch import _disable_current_modes
from .allocate import expected_fragmentation_bytes, Padding
from .frontiers import Key
from .graphs import Graph, Stage, Version
from .growth import Growth
from .layers import layer_cuts
from .rerun import rerun_inputs
from .split import choose_cuts, compile_in_stages, ops_of
from .trace import StageId
from .writes import reread_inputs


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from types import CodeType

    from torch._dynamo.compile_scope import Compiler
    from torch._functorch._activation_checkpointing.plan import PlanSpec
    from torch._functorch._activation_checkpointing.problem import Problem
    from .frontiers import Frontiers
    from .graphs import Sizes


_SETTINGS = {
    # Backward is counted, and cached, before forward first runs.
    "force_non_lazy_backward_lowering": True,
    "donated_buffer": False,
    "activation_memory_peak_limit": None,
}
# What differs each time that the same code is traced.
_VOLATILE = re.compile(r"0x[0-9a-f]+|(kernel|constant_args)_idx = \d+")
# The share of the limit for copies of inputs that the caller might overwrite.
_SPARE = 0.005
# How far a forward or backward may peak above its prediction, by whether the backend
# generates kernels.
_TOLERANCE = {False: 1.02, True: 1.06}
# The share of the headroom that a row of stages is guessed to save.
_SAVED_SHARE = 0.85
# The share of it that one of several graphs may run in. The allocator may need the rest.
_WORKING_SHARE = 0.4
# A call that cannot drop what it saves may take the default plan before a step has been
# measured, while the step has used no more than this share of what it found free.
SURE_SHARE = 0.25


def parameter_bytes(inputs: Iterable[Any], trained: bool = False) -> int:
    parameters = (x for x in inputs if isinstance(x, torch.nn.Parameter))
    return sum(tensor_bytes(x) for x in parameters if x.requires_grad or not trained)


def size_inputs(inputs: list[Any]) -> dict[sympy.Symbol, int]:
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
        [
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
            for kind in sorted(
                {x.device.type for x in examples if torch.is_tensor(x)} - {"meta"}
            )
        ],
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
    key: str,
    gm: fx.GraphModule,
    inputs: list[Any],
    sizes: Sizes,
    lasting_bytes: int,
    limit_bytes: int,
    host_bytes: int,
    calls: int | None,
) -> Graph:
    own_bytes = parameter_bytes(inputs)
    is_part = own_bytes and not _is_whole_step(gm, inputs)
    layers = max(lasting_bytes // own_bytes, 1) if is_part else 1
    checkpoint = torch.ops.higher_order.tag_activation_checkpoint
    widths = layer_cuts(gm)
    cuts = tuple(widths) if host_bytes else ()
    return Graph(
        key,
        _name_of(TracingContext.get().traced_code, gm.graph),
        tuple(size_inputs(inputs)),
        sizes,
        cuts or choose_cuts(gm, limit_bytes),
        calls or layers,
        layers * parameter_bytes(inputs, trained=True),
        any(node.target is checkpoint for node in gm.graph.nodes),
        () if cuts else tuple(widths.values()),
    )


class Outlook(NamedTuple):
    """What a compile knows of the step that it interrupts."""

    device: torch.device
    limit_bytes: int
    # What a guess may count on; None if only the leanest plans will do.
    headroom_bytes: int | None
    # What of the memory that is left to the allocator it has taken off already. None if
    # the device has no such allocator.
    fragmentation_bytes: int | None
    # Whether an optimizer has yet to make its state.
    expects_state: bool
    host_bytes: int
    # Whether hooks take what the graph saves.
    is_hooked: bool


class Compilation:
    """Of ``version``. Without one it makes one, which is a guess if it is the first."""

    def __init__(
        self,
        graph: Graph,
        version: Version | None,
        sizes: Sizes,
        frontiers: Frontiers,
        outlook: Outlook,
    ) -> None:
        self.version = version or Version(uuid.uuid4().hex, sizes, {})
        self.turned_cudagraphs_off = False
        self._graph, self._frontiers, self._outlook = graph, frontiers, outlook
        self._may_guess = not graph.versions and outlook.headroom_bytes is not None

    def run(
        self,
        compiler: Compiler,
        gm: fx.GraphModule,
        inputs: list[Any],
        wrap: Callable[[int, fx.GraphModule, Callable[..., Any]], Callable[..., Any]],
    ) -> Callable[..., Any]:
        """``wrap`` gets each stage's number, graph and code."""
        self._gm, self._inputs = gm, inputs
        graph, numbers = self._graph, iter(range(len(self._graph.cuts) + 1))

        def compile_stage(module: fx.GraphModule, examples: list[Any]) -> Any:
            number = next(numbers)
            return wrap(
                number, module, self._compile(number, compiler, module, examples)
            )

        if graph.cuts:
            with assuming_sizes(graph.at(self.version.sizes)):
                return compile_in_stages(gm, graph.cuts, compile_stage, inputs)
        return compile_stage(gm, inputs)

    def run_alone(
        self, number: int, compiler: Compiler, gm: fx.GraphModule, args: list[Any]
    ) -> Callable[..., Any]:
        """One stage for just these arguments, with no help from Dynamo."""
        self._gm, self._inputs = gm, args
        with (
            _disable_current_modes(),
            config.patch(enable_autograd_cache=False),
            inductor_config.patch(keep_output_stride=True),
        ):
            return self._compile(number, compiler, gm, args)

    def _compile(
        self, number: int, compiler: Compiler, gm: fx.GraphModule, examples: list[Any]
    ) -> Callable[..., Any]:
        graph, version, outlook = self._graph, self.version, self._outlook
        backends = []

        def decide(problem: Problem) -> tuple[Problem, PlanSpec]:
            # Each stage's part of what can be spared is its part of the weights.
            whole_bytes = max(graph.layers * parameter_bytes(self._inputs), 1)
            part = min((parameter_bytes(examples) or whole_bytes) / whole_bytes, 1)
            problem = rewritten(problem, int(_SPARE * part * outlook.limit_bytes))
            problem = self._frontiers.add(
                problem, graph, version.sizes, outlook.limit_bytes
            )
            backends.append(problem.backend)
            try:
                plan = self._plan(number, problem)
                rereads = graph.stages[number].rereads
                rereads[version.token] = reread_inputs(problem, plan)
                return problem, plan
            finally:
                self._frontiers.release()

        def workspace_bytes(node: fx.Node) -> int:
            return backends[0].workspace_bytes(node) if backends else 0

        def learn(rise_bytes: int, is_backward: bool) -> None:
            if plan := version.plans.get(number):
                stage, predicted = graph.stages[number], plan.phase_bytes
                backward = PhaseBytes(0, 0, predicted.saved_bytes + rise_bytes)
                found = backward if is_backward else PhaseBytes(rise_bytes, 0, 0)
                stage.padding = stage.padding.covering(predicted, found)

        def note_cudagraphs() -> None:
            self.turned_cudagraphs_off = True

        observer = generated_memory.Observer(
            outlook.device, version.sizes, workspace_bytes, learn, note_cudagraphs
        )
        seed_counts = graph.seed_counts.setdefault(number, {})
        with (
            config.patch(_SETTINGS),
            config.patch(activation_memory_plan_token=f"{version.token}/{number}"),
            torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing(),
            assuming_sizes(graph.at(version.sizes)),
            compiling_part(seed_counts) if graph.cuts else contextlib.nullcontext(),
            decided_by(decide),
            generated_memory.observed_by(observer),
        ):
            return compiler(gm, examples)

    def _plan(self, number: int, problem: Problem) -> PlanSpec:
        graph, plans, frontiers = self._graph, self.version.plans, self._frontiers
        key = Key(problem.graph_key, tuple(graph.at(self.version.sizes).items()), True)
        if plan := plans.get(number):
            if plan.graph_key in (None, problem.graph_key):
                return plan
            # Other example sizes have led the backend to another joint graph.
            return frontiers.within(key, plan.phase_bytes) or frontiers.lean(key, graph)
        if number not in graph.stages:
            graph.stages[number] = self._new_stage(number, problem)
        stage = graph.stages[number]
        plan = self._guess(stage, key) if self._may_guess else None
        plans[number] = plan or frontiers.lean(key, graph)
        return plans[number]

    def _new_stage(self, number: int, problem: Problem) -> Stage:
        buffers = problem.default_buffers
        outputs = sum(b.nbytes for b in buffers.buffers if b.held_from_forward)
        return Stage(
            StageId(self._graph.key, number),
            problem.graph_key,
            forward_flops(problem.node_info),
            problem.phase_seconds(),
            outputs + callers_bytes(buffers).backward_bytes,
            rerun_inputs(problem),
            Padding(_TOLERANCE[problem.backend.generates_kernels]),
            Growth.of(problem.joint_graph, self._graph.symbols),
        )

    def _guess(self, stage: Stage, key: Key) -> PlanSpec | None:
        """A plan that fits if forward is run again, and may well prove to be the best."""
        graph, outlook, gm = self._graph, self._outlook, self._gm
        gradient_bytes, expects_state = graph.gradient_bytes, outlook.expects_state
        headroom: Any = outlook.headroom_bytes
        headroom -= graph.callers_bytes(outlook.host_bytes, graph.layers)
        default = self._frontiers.get(key).default
        _, saved_bytes, _ = padded = stage.padding.added_to(default.phase_bytes)
        others_bytes = (graph.layers * (len(graph.cuts) + 1) - 1) * saved_bytes

        # With a host, stages are layers, and get one plan as layers do.
        has_layers = outlook.host_bytes and graph.cuts
        may_drop = stage.rerun and not outlook.is_hooked
        is_part = has_layers or not _is_whole_step(gm, self._inputs)
        if graph.symbols or is_part or not may_drop:
            # Adam's state is twice the gradients.
            headroom -= gradient_bytes * (3 if expects_state else 1)
            # If sizes grow, or nothing can be dropped, all calls must fit at once.
            needed_bytes = padded.peak_bytes
            may_grow = graph.symbols and not graph.is_foreseen
            needed_bytes += others_bytes if may_grow or not may_drop else 0
            share = 1 if may_drop else SURE_SHARE
            if needed_bytes <= share * headroom:
                return default
            if not (graph.is_foreseen and may_drop):
                return None
            # The leanest plan has the smallest tiles, which would make these steps slow.
            nbytes = int(_WORKING_SHARE * headroom)
            return self._frontiers.within(key, PhaseBytes(nbytes, nbytes, nbytes))

        # A second call would hold the first one's gradients.
        headroom -= gradient_bytes * (2 if expects_state else 1)
        plan = self._frontiers.within(key, self._limits(stage, headroom))
        if plan and outlook.fragmentation_bytes is not None:
            more_bytes = (
                expected_fragmentation_bytes([plan]) - outlook.fragmentation_bytes
            )
            plan = self._frontiers.within(
                key, self._limits(stage, headroom - max(more_bytes, 0))
            )
        return plan

    def _limits(self, stage: Stage, headroom_bytes: int) -> PhaseBytes:
        """A stage may save in proportion to its ops. The last has all that is left."""
        cuts, number = self._graph.cuts, stage.id.number
        spent = sum(
            plan.phase_bytes.saved_bytes for plan in self.version.plans.values()
        )
        left = headroom_bytes - spent
        if number == len(cuts):
            return stage.padding.taken_from(PhaseBytes(left, left, left))
        share = _SAVED_SHARE * (cuts[number] + 1) / len(ops_of(self._gm))
        saved_bytes = int(share * headroom_bytes) - spent
        backward_bytes = left - self._graph.gradient_bytes
        return stage.padding.taken_from(PhaseBytes(left, saved_bytes, backward_bytes))
