"""
Says which version of a graph each call gets. Dynamo's guards ask, so a version that has
no code yet is an ordinary recompile.

A call that a traced step had gets the planned version, and keeps what it saves. Any other
gets a version that fits beside what is alive now, or the leanest. It keeps what it saves
while there is room, and otherwise runs forward again in backward.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import weakref
from collections import Counter, defaultdict
from typing import Any, Protocol, TYPE_CHECKING

import torch
from torch._dynamo import compile_scope
from torch._dynamo.utils import graph_break_reasons
from torch._functorch import config
from torch._functorch._activation_checkpointing import cache
from torch._functorch._activation_checkpointing.compat import size_hint
from torch._guards import CompileContext
from torch.utils._pytree import tree_leaves
from . import allocator
from .allocate import capacity_bytes, MARGIN, with_fragmentation
from .causes import largest_output, WholeTensor
from .compile import Compilation, graph_key, new_graph, Outlook, size_inputs, SURE_SHARE
from .eager_graphs import eager_graph
from .foresight import Foresight
from .frontiers import Frontiers
from .graphs import within
from .inference import compile_inference, InferenceCode
from .step import GraphCall, StageCode
from .storages import Use
from .support import check_graph
from .tracker import has_saved_tensors_hooks
from .writes import input_names


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from torch import fx
    from torch._functorch._activation_checkpointing.device import DeviceSpec
    from .eager import EagerLayer
    from .graphs import Graph, Sizes, Version
    from .step import Situation, Step
    from .trace import Trace


log = logging.getLogger(__name__)


@dataclasses.dataclass
class Conditions:
    """What the controller sets for a step. The dispatcher only reads it."""

    step: Step
    device: torch.device
    device_spec: DeviceSpec
    asked_bytes: int
    # That, or less if the device has less to give.
    limit_bytes: int
    trace: Trace
    # The highest that was measured, for a step that is not.
    peak_bytes: int
    # What the planned versions were chosen for; empty if they are not to be trusted.
    covered: set[Situation]
    only_lean: bool
    # What the host can hold, and whether the planned versions send it anything.
    host_bytes: int
    has_offloads: bool
    # What optimizers hold, and whether one has yet to make its state.
    state_bytes: int
    expects_state: bool

    @property
    def live_bytes(self) -> int:
        tracker = self.step.tracker
        return tracker.storages.live_bytes if tracker else self.peak_bytes

    @property
    def firm_bytes(self) -> int:
        """Those that are alive, but for what calls would drop to make room."""
        tracker = self.step.tracker
        return self.live_bytes - (tracker.droppable_bytes if tracker else 0)

    @property
    def lasting_bytes(self) -> int:
        return (self.step.tracker or self.trace).lasting_bytes

    @property
    def capacity_bytes(self) -> int:
        return capacity_bytes(self.trace, self.device_spec, self.limit_bytes)


class Listener(Protocol):
    """What the dispatcher tells the controller."""

    def before_compile(self, gm: fx.GraphModule, inputs: list[Any]) -> None: ...

    def before_new_graph(self, values: Iterable[Any], inputs: list[Any]) -> None: ...

    def code_needs_more(self) -> None: ...

    def cudagraphs_are_off(self) -> None: ...


class Dispatcher:
    """The ``compile_scope`` of a limit's steps."""

    conditions: Conditions

    def __init__(self, listener: Listener) -> None:
        self.graphs: dict[str, Graph] = {}
        self.frontiers = Frontiers()
        # Whoever calls a graph sets this first.
        self.foresight = Foresight()
        self.compile_ids: dict[str, Any] = {}
        # The largest output of each graph, by the line that makes it.
        self.outputs: dict[str, WholeTensor] = {}
        # Since they were last taken: the calls that no plan covered, and whether sizes grew.
        self.unforeseen: set[Situation] = set()
        self.has_outgrown = False
        self._listener = weakref.proxy(listener)
        self._old_breaks = len(graph_break_reasons)
        self._stale: set[str] = set()
        self._graphs_of_frame: Counter[Any] = Counter()
        self._inference_of_frame: dict[Any, list[InferenceCode]] = defaultdict(list)
        self._just_compiled: tuple[str, Version] | None = None
        # The graph whose code has just declined a call, for being another version.
        self._declined: str | None = None

    def is_covered(self, situation: Situation) -> bool:
        covered = self.conditions.covered
        if situation not in covered and any(map(situation.is_within, covered)):
            covered.add(situation)
        return situation in covered

    def _is_planned_for(self, graph: Graph, sizes: Sizes) -> bool:
        return (
            graph.planned is not None
            and within(sizes, graph.planned.sizes)
            and self.is_covered(self.conditions.step.situation(graph))
        )

    def _choose(self, graph: Graph, sizes: Sizes) -> Version | None:
        """None if that is the leanest, and it has not been searched for."""
        now, is_hooked = self.conditions, has_saved_tensors_hooks()
        if self._just_compiled and self._just_compiled[0] == graph.key:
            return self._just_compiled[1]
        if is_hooked and (earlier := now.step.under_hooks.get((graph.key, sizes))):
            return earlier
        if self._is_planned_for(graph, sizes):
            return graph.planned_after(
                0 if is_hooked else now.step.pending_calls(graph)
            )
        for version in filter(None, (graph.planned, *graph.versions[:1])):
            if not (now.only_lean or version.is_lean) and self._fits(
                graph, version, sizes
            ):
                return version
        return graph.lean

    def _fits(self, graph: Graph, version: Version, sizes: Sizes) -> bool:
        """Whether a call that no plan covers may take ``version``."""
        now, is_hooked = self.conditions, has_saved_tensors_hooks()
        most_bytes = now.capacity_bytes + MARGIN * now.limit_bytes
        kept_bytes, peaks = 0, []
        for number, plan in version.plans.items():
            stage = graph.stages[number]
            scale, needs = stage.scale(version, sizes), stage.needs(version, sizes)
            may_drop = stage.can_rerun(version, is_hooked)
            if not (may_drop or plan.is_lowest):
                if not plan.is_default:
                    return False
                free_bytes = now.capacity_bytes - now.lasting_bytes
                most_bytes = now.lasting_bytes + SURE_SHARE * free_bytes
            if stage.transient_bytes is None:
                callers_bytes = graph.callers_bytes(now.host_bytes)
                base_bytes = (
                    now.firm_bytes + graph.gradient_bytes + scale * callers_bytes
                )
            else:
                traced_bytes = now.lasting_bytes + scale * stage.transient_bytes
                base_bytes = max(now.firm_bytes, traced_bytes)
            peaks.append(base_bytes + kept_bytes + needs.peak_bytes)
            kept_bytes += 0 if may_drop else needs.saved_bytes
        return max(peaks) <= most_bytes

    def _finds_room(self, graph: Graph, version: Version, sizes: Sizes) -> bool:
        """For a call that no plan covers, in a step where nothing counts the bytes."""
        now, stages = self.conditions, graph.stages.values()
        if now.step.tracker or not version.is_default:
            return False
        scale = max((stage.scale(version, sizes) for stage in stages), default=1)
        needs = [stage.needs(version, sizes) for stage in stages]
        now.step.unplanned_bytes += sum(own.saved_bytes for own in needs)
        nbytes = now.lasting_bytes + scale * (now.peak_bytes - now.lasting_bytes)
        nbytes += max((own.peak_bytes for own in needs), default=0)
        return nbytes + now.step.unplanned_bytes <= now.capacity_bytes

    def serves(self, key: str, token: str, sizes: Sizes) -> bool:
        version = self._choose(self.graphs[key], sizes)
        if version is None or version.token != token:
            self._declined = key
            return False
        return True

    def counts(self, key: str, token: str) -> bool:
        """A graph takes one of the user's recompiles, however many versions it has."""
        is_current = self.graphs[key].current.token == token
        return is_current and key != self._declined and torch.is_grad_enabled()

    def run(
        self, key: str, sizes: Sizes, run: Callable[..., Any], args: tuple[Any, ...]
    ) -> Any:
        graph = self.graphs[key]
        version: Any = self._choose(graph, sizes)
        self._just_compiled = self._declined = None
        is_planned = self._note_call(graph, version, sizes)
        has_room = is_planned or self._finds_room(graph, version, sizes)
        may_offload = self.conditions.has_offloads if is_planned else not has_room
        call = GraphCall(graph, version, sizes, is_planned, has_room, may_offload)
        return self.conditions.step.run_graph(call, run, args)

    def run_eagerly(self, layer: EagerLayer, args: Any, kwargs: Any) -> Any:
        """Call a layer that is not compiled. It runs again in backward if the limit needs it."""
        tensors = list(filter(torch.is_tensor, tree_leaves((args, kwargs))))
        inputs = [*tensors, *layer.module.parameters()]
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        if not (tensors and trains) or has_saved_tensors_hooks():
            return layer.forward(*args, **kwargs)
        sizes = tuple(tensors[0].shape)
        if (key := f"{layer.key} on {len(sizes)} dimensions") not in self.graphs:
            self._listener.before_new_graph(inputs, inputs)
            self.graphs[key] = eager_graph(key, layer, sizes)
        graph, now = self.graphs[key], self.conditions
        if now.step.tracker:
            now.step.tracker.storages.meet(inputs, Use.EAGER)
        may_keep = now.step.tracker and not now.only_lean
        # The first keeps what it saves, if the layer can, and the last runs again.
        version = graph.versions[0 if may_keep else -1]
        if self._is_planned_for(graph, sizes):
            version = graph.planned_after(now.step.pending_calls(graph)) or version
        is_planned = self._note_call(graph, version, sizes)
        call = GraphCall(graph, version, sizes, is_planned, is_planned, False)
        return now.step.run_eagerly(call, layer, args, kwargs)

    def _note_call(self, graph: Graph, version: Version, sizes: Sizes) -> bool:
        """Return whether it is as planned."""
        step = self.conditions.step
        is_planned = self._is_planned_for(graph, sizes) and (
            version is graph.planned
            or version is graph.planned_after(step.pending_calls(graph))
        )
        if graph.stages and not is_planned:
            step.is_as_planned = False
            if not self.is_covered(situation := step.situation(graph)):
                self.unforeseen.add(situation)
            if graph.planned and not within(sizes, graph.planned.sizes):
                graph.larger_calls += 1
                self.has_outgrown |= graph.wants_bound or not within(
                    sizes, graph.largest
                )
        graph.largest = tuple(map(max, graph.largest, sizes))
        return is_planned

    def compile(
        self, compiler: compile_scope.Compiler, gm: fx.GraphModule, inputs: list[Any]
    ) -> compile_scope.ScopedCode:
        check_graph(compiler, gm)
        self._listener.before_compile(gm, inputs)
        self._just_compiled = self._declined = None
        positions = tuple(size_inputs(inputs).values())
        sizes = tuple(size_hint(inputs[i]) for i in positions)
        key, now = graph_key(compiler, gm), self.conditions
        compile_id: Any = CompileContext.current_compile_id()
        if (graph := self.graphs.get(key) or self._load(key)) is None:
            graph = new_graph(
                key,
                gm,
                inputs,
                sizes,
                now.lasting_bytes - now.state_bytes,
                now.limit_bytes,
                now.host_bytes,
                self.foresight.calls,
            )
            # A frame that is traced to another graph each time would never get its plan.
            made = self._graphs_of_frame[compile_id.frame_id]
            graph.is_fixed = made >= torch._dynamo.config.recompile_limit

        if self.foresight.calls and key not in self.graphs:
            graph.largest, graph.is_foreseen = self.foresight.largest(sizes), True
        bound = tuple(map(max, sizes, graph.largest)) if graph.is_foreseen else sizes

        version = self._choose(graph, sizes)
        while True:
            compilation = Compilation(
                graph, version, bound, self.frontiers, self._outlook(graph)
            )
            paddings = [stage.padding for stage in graph.stages.values()]
            wrap = functools.partial(_in_current_step, key, compiler)
            run = compilation.run(compiler, gm, inputs, wrap)
            allocator.release_cache(now.device)
            compiled = compilation.version
            if version is None:
                graph.versions.append(compiled)
            if compilation.turned_cudagraphs_off:
                self._listener.cudagraphs_are_off()
            if version and paddings != [
                stage.padding for stage in graph.stages.values()
            ]:
                self._listener.code_needs_more()
            if compiled.is_lean or (version := self._choose(graph, sizes)) is compiled:
                break

        self._graphs_of_frame[compile_id.frame_id] += key not in self.graphs
        self.graphs[key], self._just_compiled = graph, (key, compiled)
        self.compile_ids.setdefault(key, compile_id)
        self.store(graph)
        self._note_output(gm)
        sources = _sources(gm, positions)
        return _scoped_code(
            weakref.ref(self), key, compiled.token, run, positions, sources
        )

    def compile_leanest(
        self,
        key: str,
        number: int,
        compiler: compile_scope.Compiler,
        gm: fx.GraphModule,
        args: list[Any],
    ) -> Callable[..., Any] | None:
        """In backward, for a call whose plan no longer fits even if it runs again."""
        graph = self.graphs[key]
        self._listener.before_compile(gm, args)
        outlook = self._outlook(graph)._replace(headroom_bytes=None)
        compilation = Compilation(graph, None, graph.largest, self.frontiers, outlook)
        try:
            return compilation.run_alone(number, compiler, gm, args)
        except Exception:
            # A graph may rest on Dynamo's symbols. The step says if it then exceeds.
            log.debug("%s keeps its plan", graph.name, exc_info=True)
            return None
        finally:
            allocator.release_cache(self.conditions.device)

    def wants_inference(self) -> bool:
        """
        A cache of keys and values asks for a graph for each layer. Were those to use up
        ``recompile_limit``, Dynamo would never compile the frame for training again.
        """
        compile_id: Any = CompileContext.current_compile_id()
        codes = self._inference_of_frame[compile_id.frame_id]
        count = sum(not code.is_outgrown for code in codes)
        return count < max(torch._dynamo.config.recompile_limit - 1, 1)

    def compile_inference(
        self, compiler: compile_scope.Compiler, gm: fx.GraphModule, inputs: list[Any]
    ) -> compile_scope.ScopedCode:
        check_graph(compiler, gm)
        self._listener.before_compile(gm, inputs)
        now, positions = self.conditions, tuple(size_inputs(inputs).values())
        key = graph_key(compiler, gm)
        compile_id: Any = CompileContext.current_compile_id()
        self.compile_ids.setdefault(key, compile_id)
        run, code = compile_inference(
            compiler,
            gm,
            inputs,
            key,
            tuple(size_inputs(inputs)),
            tuple(size_hint(inputs[i]) for i in positions),
            now.device,
            now.limit_bytes,
            self._listener.cudagraphs_are_off,
        )
        allocator.release_cache(now.device)
        self._note_output(gm)
        self._inference_of_frame[compile_id.frame_id].append(code)
        reference = weakref.ref(self)

        def is_active() -> bool:
            return (own := reference()) is not None and own is compile_scope.active

        def run_in_step(*args: Any) -> Any:
            own: Any = compile_scope.active
            now = own.conditions
            nbytes = code.bytes_at(tuple([args[i] for i in positions]))
            if now.step.tracker:
                return now.step.tracker.run_inference(run, args, nbytes)
            now.step.inference_bytes = max(now.step.inference_bytes, nbytes)
            return run(*args)

        def serves(*sizes: int) -> bool:
            if not is_active():
                return False
            now = compile_scope.active.conditions  # type: ignore[union-attr]
            return code.serves(sizes, now.capacity_bytes - now.lasting_bytes)

        return compile_scope.ScopedCode(
            run_in_step,
            serves,
            _sources(gm, positions),
            lambda: is_active() and not (code.is_outgrown or torch.is_grad_enabled()),
        )

    def _note_output(self, gm: fx.GraphModule) -> None:
        if output := largest_output(gm, graph_break_reasons[self._old_breaks :]):
            self.outputs[output.description.partition(" ")[2]] = output

    def _outlook(self, graph: Graph) -> Outlook:
        now = self.conditions
        may_guess = not (now.only_lean or graph.is_fixed)
        trace = with_fragmentation(now.trace, 0, now.device_spec, now.limit_bytes)
        return Outlook(
            now.device,
            now.limit_bytes,
            now.capacity_bytes - now.firm_bytes if may_guess else None,
            trace.fragmentation_bytes if now.device_spec.caches_blocks else None,
            now.expects_state,
            now.host_bytes,
            has_saved_tensors_hooks(),
        )

    def _cache_key(self, key: str) -> str | None:
        from torch._inductor.codecache import torch_key

        if (
            not config.enable_autograd_cache
            or torch.compiler.config.force_disable_caches
        ):
            return None
        spec = self.conditions.device_spec
        device = spec, torch.get_num_threads(), allocator.settings()
        limits = self.conditions.asked_bytes, self.conditions.host_bytes
        return cache.key_of("memory_limit", key, limits, device, torch_key())

    def store(self, graph: Graph) -> None:
        if (
            graph.stages
            and not graph.eager
            and (cache_key := self._cache_key(graph.key))
        ):
            own = {stage.graph_key for stage in graph.stages.values()}
            known = {
                k: v for k, v in self.frontiers.known.items() if k.graph_key in own
            }
            cache.store(cache_key, (graph, known))

    def _load(self, key: str) -> Graph | None:
        cache_key = None if key in self._stale else self._cache_key(key)
        if not (stored := cache_key and cache.load(cache_key)):
            return None
        graph, known = stored
        self.frontiers.known = known | self.frontiers.known
        # Until this run has called it with the same sizes, they are not known to matter.
        graph.largest = (0,) * len(graph.symbols)
        graph.most_calls = graph.most_pending = 0
        return graph

    def forget_stored(self) -> None:
        """Have the graphs that cannot be searched compiled anew."""
        for graph in list(self.graphs.values()):
            if not self.frontiers.can_search(graph):
                self._stale.add(self.graphs.pop(graph.key).key)


def _sources(gm: fx.GraphModule, positions: tuple[int, ...]) -> list[Any]:
    placeholders = gm.graph.find_nodes(op="placeholder")
    return [placeholders[i]._dynamo_source for i in positions]  # type: ignore[attr-defined]


def _in_current_step(
    key: str,
    compiler: compile_scope.Compiler,
    number: int,
    gm: fx.GraphModule,
    run: Callable[..., Any],
) -> Callable[..., Any]:
    known: dict[str, Callable[..., Any] | None] = {}

    def leanest(args: list[Any]) -> Callable[..., Any] | None:
        dispatcher: Any = compile_scope.active
        layout = repr(
            [(x.shape, x.stride()) if torch.is_tensor(x) else x for x in args]
        )
        if layout not in known:
            known[layout] = dispatcher.compile_leanest(key, number, compiler, gm, args)
        return known[layout]

    code = StageCode(number, run, input_names(gm), leanest)

    def run_stage(*args: Any) -> Any:
        dispatcher: Any = compile_scope.active
        return dispatcher.conditions.step.run_stage(code, args)

    return run_stage


def _scoped_code(
    reference: weakref.ref[Dispatcher],
    key: str,
    token: str,
    run: Callable[..., Any],
    positions: tuple[int, ...],
    sources: list[Any],
) -> compile_scope.ScopedCode:
    """Dynamo's cache outlives a limit, and must not keep its graphs alive."""

    def active() -> Any:
        own = reference()
        return (
            own is not None
            and own is compile_scope.active
            and key in own.graphs
            and own
        )

    return compile_scope.ScopedCode(
        lambda *args: active().run(key, tuple([args[i] for i in positions]), run, args),
        lambda *sizes: (own := active()) and own.serves(key, token, sizes),
        sources,
        lambda: (own := active()) and own.counts(key, token),
    )
