"""
Shows an observer what a graph's generated code allocates: counted before it runs, and
through the dispatcher while it does.

The partitioner plans with a model of Inductor, which can be wrong. The count reads the
schedule that the code was generated from. ``estimate_peak_memory`` reads it too, but at
the example's sizes, without workspaces or loops, and with a buffer that is overwritten in
place counted twice. Where this is unsure it counts too little, so that a plan is never
given up in vain.
"""

from __future__ import annotations

import contextlib
import functools
from contextvars import ContextVar
from typing import Any, NamedTuple, TYPE_CHECKING, TypeVar

import torch
from torch._functorch._activation_checkpointing.compat import size_hint
from torch._functorch._activation_checkpointing.memory.timeline import live_bytes
from torch._higher_order_ops.tile_loop import accumulator_dtype, Port
from torch._inductor import config
from torch.utils._ordered_set import OrderedSet


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from torch._functorch._activation_checkpointing.memory.timeline import Lifetime
    from torch._inductor import ir
    from torch._inductor.graph import GraphLowering
    from torch._inductor.scheduler import SchedulerBuffer
    from torch._inductor.utils import IndentedBuffer


_F = TypeVar("_F", bound="Callable[..., Any]")


class Observer(NamedTuple):
    device: torch.device
    # The values of dynamic sizes that ``size_hint`` is giving.
    sizes: tuple[int, ...]
    # What an op that is left to ATen allocates besides its results.
    workspace_bytes: Callable[[torch.fx.Node], int]
    # Takes the most that the graph adds to the live bytes, and whether it is backward.
    notify: Callable[[int, bool], None]
    # Is called as Inductor begins, with whether CUDA graphs were asked for. They are
    # turned off, since their replays allocate nothing to observe.
    on_start: Callable[[bool], None] = lambda _: None


_observer: ContextVar[Observer | None] = ContextVar("generated_memory", default=None)


@contextlib.contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    """Tell ``observer`` of each graph that is compiled meanwhile, or found in a cache."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def without_cudagraphs_if_observed(compile_fx: _F) -> _F:
    @functools.wraps(compile_fx)
    def compile_observably(*args: Any, **kwargs: Any) -> Any:
        # compile_fx calls itself again once a mode's patches are in force.
        is_final = len(args) < 4 and not kwargs.get("config_patches")
        if (observer := _observer.get()) and is_final:
            observer.on_start(config.triton.cudagraphs)
            if config.triton.cudagraphs:
                kwargs["config_patches"] = {"triton.cudagraphs": False}
        return compile_fx(*args, **kwargs)

    return compile_observably  # type: ignore[return-value]


def _allocator(device: str) -> Callable[..., torch.Tensor]:
    fast = getattr(torch._C._dynamo.guards, f"_empty_strided_{device}")

    def allocate(size: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
        if torch._C._len_torch_dispatch_stack():
            return torch.empty_strided(size, stride, dtype=dtype, device=device)
        return fast(size, stride, dtype)

    return allocate


# Generated code allocates past the dispatcher. These do so only if no mode is watching.
empty_strided_cpu, empty_strided_cuda = map(_allocator, ("cpu", "cuda"))


def allocate_observably(header: IndentedBuffer) -> None:
    if _observer.get() and not config.cpp_wrapper:
        header.writeline(
            f"from {__name__} import empty_strided_cpu, empty_strided_cuda"
        )


def observer_cache_key() -> tuple[str, tuple[int, ...]] | None:
    observer = _observer.get()
    return None if observer is None else (str(observer.device), observer.sizes)


def count_if_observed(graph: GraphLowering) -> int | None:
    observer = _observer.get()
    return None if observer is None else _Count(graph, observer).peak_bytes()


def notify_observer(compiled: Any, is_backward: bool) -> None:
    peak_bytes = getattr(compiled, "peak_bytes", None)
    if (observer := _observer.get()) and peak_bytes is not None:
        observer.notify(peak_bytes, is_backward)


class _Count:
    """It imports the IR late, since an observer may be there for another backend."""

    def __init__(self, graph: GraphLowering, observer: Observer) -> None:
        self._graph, self._observer = graph, observer
        # Each buffer that is alive, with the step that made it and its bytes.
        self._live: dict[str, tuple[int, int]] = {}
        self._seen: OrderedSet[str] = OrderedSet()

    def peak_bytes(self, frees_inputs: bool = True) -> int:
        from torch._inductor import ir

        graph, live = self._graph, self._live
        if frees_inputs and graph.is_backward:
            # The caller holds these. What else backward is given, forward saved for it.
            for name, value in graph.graph_inputs.items():
                is_held = name.startswith(("primals", "tangents"))
                if isinstance(value, ir.TensorBox) and not is_held:
                    live[name] = 0, self._bytes(value.get_layout())
        lifetimes: list[Lifetime] = []
        for step, node in enumerate(graph.scheduler.nodes, 1):
            for buffer in node.get_outputs():
                self._make(buffer, step)
            lifetimes.append((step, step + 1, self._workspace_bytes(node.node)))
            freed = (live.pop(name) for name in node.last_usage if name in live)
            lifetimes += ((start, step + 1, nbytes) for start, nbytes in freed)
        end = len(graph.scheduler.nodes) + 1
        lifetimes += ((start, end, nbytes) for start, nbytes in live.values())
        profile = live_bytes(lifetimes, end)
        return max(profile) - profile[0]

    def _bytes(self, layout: ir.Layout) -> int:
        if layout.device != self._observer.device:
            return 0
        shape_env = self._graph.sizevars.shape_env
        elements = layout.storage_size()
        if not isinstance(elements, int):
            elements = shape_env.create_symintnode(elements, hint=None)
        return size_hint(elements) * layout.dtype.itemsize

    def _make(self, buffer: SchedulerBuffer, step: int) -> None:
        from torch._inductor import ir

        graph, name, layout = self._graph, buffer.get_name(), buffer.node.layout
        if name in self._seen:
            return
        self._seen.add(name)
        if (overwritten := graph.wrapper_code.reuses.get(name)) in self._live:
            self._live[name] = self._live.pop(overwritten)
        elif isinstance(layout, ir.MultiOutputLayout):
            # The results exist before the nodes that pick them out.
            for user in buffer.users:
                if isinstance(
                    picker := getattr(user.node, "node", None), ir.MultiOutput
                ):
                    self._make(graph.scheduler.name_to_buf[picker.get_name()], step)
        elif aliases := buffer.get_aliases():
            # A concatenation is allocated when its first part is written.
            for whole in filter(None, map(graph.scheduler.name_to_buf.get, aliases)):
                self._make(whole, step)
        elif isinstance(layout, ir.Layout) and not buffer.get_mutations():
            if name not in graph.removed_buffers:
                self._live[name] = step, self._bytes(layout)

    def _workspace_bytes(self, op: Any) -> int:
        from torch._inductor import ir
        from torch._inductor.tile_loop import TileLoop

        if isinstance(op, TileLoop):
            body: Any = op.subgraph
            running = _Count(body.graph, self._observer).peak_bytes(frees_inputs=False)
            results: Any = op.outputs
            return running + sum(map(self._widening_bytes, results, op.settings[-1]))
        is_call = isinstance(op, ir.ExternKernel) and not isinstance(op, ir.MultiOutput)
        if is_call and op.fx_node and op.get_device() == self._observer.device:
            return self._observer.workspace_bytes(op.fx_node)
        return 0

    def _widening_bytes(self, result: ir.Buffer, port: tuple[Any, ...]) -> int:
        """A loop keeps a sum in at least float32 until it ends."""
        if Port(*port).kind not in ("sum", "mean"):
            return 0
        layout = result.get_layout()
        factor = accumulator_dtype(layout.dtype).itemsize // layout.dtype.itemsize
        return (factor - 1) * self._bytes(layout)
