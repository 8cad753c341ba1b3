"""Run one training step under several memory settings, called arms, and measure each.

Every arm gets a process and a compile cache of its own. No arm can then answer from
another's compiled graph, and one that runs out of memory takes nothing else with it.
"""

import contextlib
import functools
import gc
import importlib.util
import logging
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import torch
import torch._functorch.config
import torch._inductor.config
from torch import nn, Tensor
from torch._functorch import partitioners
from torch.testing._internal.activation_memory import (
    eager_flops,
    peak_bytes,
    recomputed_share,
    relative_error,
    saved_bytes,
    StepFlops,
)
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint


_T = TypeVar("_T")

_PLAN_SUMMARY = "torch._functorch._activation_checkpointing.plan_summary"


def is_patched() -> bool:
    """Whether this PyTorch has ``peak_aware`` and reports its plans."""
    return importlib.util.find_spec(_PLAN_SUMMARY) is not None


class Step(NamedTuple):
    """``loss_fn(model(*args, **kwargs))`` is the loss of one training step."""

    model: nn.Module
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = {}
    loss_fn: Callable[[Any], Tensor] | None = None
    # Class names of the modules that hand checkpointing wraps.
    layer_classes: Sequence[str] = ()

    def loss(self) -> Tensor:
        output = self.model(*self.args, **self.kwargs)
        return output if self.loss_fn is None else self.loss_fn(output)

    def tensors(self) -> list[Tensor]:
        inputs = tree_leaves((list(self.args), dict(self.kwargs)))
        state = [*self.model.parameters(), *self.model.buffers()]
        return state + [value for value in inputs if isinstance(value, Tensor)]

    def trained(self) -> list[Tensor]:
        return [t for t in self.tensors() if t.requires_grad and t.is_leaf]

    def layers(self) -> list[nn.Module]:
        modules = self.model.modules()
        return [m for m in modules if type(m).__name__ in self.layer_classes]


@dataclass(frozen=True)
class Arm:
    """One way to run a step. The backend ``"eager"`` means no ``torch.compile``."""

    backend: str = "eager"
    checkpoint: bool = False
    solver: str | None = None
    budget: float = 1.0
    peak_limit: int | None = None

    @property
    def name(self) -> str:
        if self.solver is not None:
            return self.solver
        if self.backend == "eager":
            return "checkpoint" if self.checkpoint else "eager"
        return "compiled_checkpoint" if self.checkpoint else "default"

    @property
    def reference(self) -> "Arm":
        """The arm whose gradients this one must reproduce."""
        return Arm(self.backend)

    def config(self) -> dict[str, Any]:
        """The settings of ``torch._functorch.config`` that select this arm."""
        config: dict[str, Any] = {}
        if self.solver is not None:
            config["activation_memory_budget_solver"] = self.solver
        if self.peak_limit is not None:
            config["activation_memory_peak_limit"] = self.peak_limit
        config["activation_memory_budget"] = self.budget
        return config

    def __str__(self) -> str:
        if self.peak_limit is not None:
            return f"{self.name} within {self.peak_limit / 2**20:.1f} MiB"
        return self.name if self.solver is None else f"{self.name} at {self.budget:g}"


@dataclass(frozen=True)
class Settings:
    timed_steps: int = 0
    # The largest gradient error that passes. None compares no gradients.
    tolerance: float | None = None
    threads: int | None = None
    timeout_s: float | None = None
    # A folder in which arms share Inductor's kernels. Graph caches stay off.
    kernel_cache: str | None = None
    # Modules that every arm needs and that are slow to import.
    preload: Sequence[str] = ()
    # Compile each layer as a graph of its own, and leave the rest eager.
    per_layer: bool = False


@dataclass
class Result:
    """What an arm measured; None stands for a figure that was not taken."""

    # One of ok, mismatch, oom, timeout, invalid (see InvalidStep) and failed.
    status: str = "ok"
    detail: str = ""
    peak_bytes: int | None = None
    predicted_peak_bytes: int | None = None
    saved_bytes: int | None = None
    budget_bytes: int | None = None
    recomputed_share: float | None = None
    gradient_error: float | None = None
    step_ms: float | None = None
    first_step_s: float | None = None
    # None if no solver was called, as when a plain min-cut meets the budget.
    solve_ms: float | None = None
    graphs: int | None = None
    proved_optimal: bool | None = None


class InvalidStep(Exception):
    """The step itself is at fault, so that no arm can run it."""


class ArmFailed(Exception):
    def __init__(self, status: str, detail: str) -> None:
        super().__init__(status, detail)
        self.status = status
        self.detail = detail


def run_isolated(work: Callable[[], _T], settings: Settings) -> _T:
    """Return ``work()`` from a new process with cold caches, or raise ArmFailed.

    ``work`` and its result must be picklable.
    """
    if "forkserver" in multiprocessing.get_all_start_methods():
        # The server only imports, so each child starts clean and in milliseconds.
        context: Any = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(
            ["torch._dynamo", "torch._inductor.compile_fx", *settings.preload]
        )
    else:
        context = multiprocessing.get_context("spawn")
    # The profiler would print two lines for every measurement.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")

    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as cache, receiver:
        process = context.Process(target=_child, args=(work, settings, cache, sender))
        with sender:
            process.start()
        try:
            if not receiver.poll(settings.timeout_s):
                raise ArmFailed("timeout", f"no result in {settings.timeout_s:g} s")
            outcome = receiver.recv()
            process.join(10)
        except EOFError:
            process.join()
            outcome = _failure_from_exit_code(process.exitcode)
        finally:
            process.kill()
            process.join()
    if isinstance(outcome, ArmFailed):
        raise outcome
    return outcome


def _child(
    work: Callable[[], object], settings: Settings, cache: str, sender: Connection
) -> None:
    # Collections would otherwise walk, and so copy, all that the server imported.
    gc.freeze()
    # The parent reports an interrupt; the child has nothing to add.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    cache = os.path.abspath(settings.kernel_cache or cache)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    os.environ["TRITON_CACHE_DIR"] = os.path.join(cache, "triton")
    torch._inductor.config.fx_graph_cache = False
    torch._functorch.config.enable_autograd_cache = False
    if settings.threads is not None:
        torch.set_num_threads(settings.threads)
        torch._inductor.config.compile_threads = settings.threads
    try:
        sender.send(work())
    except Exception as error:
        sender.send(_failure_from_exception(error))


def _failure_from_exception(error: Exception) -> ArmFailed:
    # Dynamo wraps whatever the partitioner raises.
    error = getattr(error, "inner_exception", error)
    if isinstance(error, InvalidStep):
        return ArmFailed("invalid", str(error))
    first_line = str(error).strip().partition("\n")[0]
    detail = f"{type(error).__name__}: {first_line}"
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)) or (
        "can't allocate memory" in first_line
    ):
        return ArmFailed("oom", detail)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return ArmFailed("failed", f"{detail} ({Path(frame.filename).name}:{frame.lineno})")


def _failure_from_exit_code(code: int | None) -> ArmFailed:
    if code is None or code >= 0:
        return ArmFailed("failed", f"the process exited with code {code}")
    if -code == signal.SIGKILL:
        return ArmFailed("oom", "killed by SIGKILL, most likely for lack of memory")
    return ArmFailed("failed", f"killed by signal {-code}: {signal.strsignal(-code)}")


class Planning(NamedTuple):
    solve_seconds: list[float]
    # One PlanSummary for each partitioned graph; none on unpatched PyTorch.
    plans: list[Any]


@contextlib.contextmanager
def configured(arm: Arm) -> Iterator[Planning]:
    """Apply the arm's settings, and record what the partitioner does under them."""
    planning = Planning([], [])
    owner, entry_point = (
        (partitioners.peak_planner, "choose_peak_aware_saved_values")
        if arm.solver == "peak_aware"
        else (partitioners, "_optimize_runtime_with_given_memory")
    )
    solve = getattr(owner, entry_point)

    def timed_solve(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        solution = solve(*args, **kwargs)
        planning.solve_seconds.append(time.perf_counter() - start)
        return solution

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._functorch.config.patch(arm.config()))
        stack.enter_context(mock.patch.object(owner, entry_point, timed_solve))
        if is_patched():
            stack.enter_context(_recording_plans(planning.plans))
        yield planning


@contextlib.contextmanager
def _recording_plans(plans: list[Any]) -> Iterator[None]:
    log = torch._logging.getArtifactLogger(_PLAN_SUMMARY, "activation_memory_plan")
    level, requested = log.level, log.isEnabledFor(logging.DEBUG)

    def keep(record: Any) -> bool:
        plans.append(record.args[0])
        return requested

    log.setLevel(logging.DEBUG)
    log.addFilter(keep)
    try:
        yield
    finally:
        log.removeFilter(keep)
        log.setLevel(level)


class Runner:
    """Measures arms of the step that ``build``, a picklable function, returns.

    Reference gradients pass from one arm to the next through the folder ``scratch``.
    """

    def __init__(
        self, build: Callable[[], Step], settings: Settings, scratch: str
    ) -> None:
        self._build = build
        self._settings = settings
        self._scratch = Path(scratch)
        self._results: dict[Arm, Result] = {}

    def run(self, arm: Arm) -> Result:
        if arm in self._results:
            return self._results[arm]
        if self._settings.tolerance is not None and arm != arm.reference:
            self.run(arm.reference)
        try:
            work = functools.partial(
                _measure, self._build, arm, self._settings, self._scratch, self._flops
            )
            result = run_isolated(work, self._settings)
        except ArmFailed as failure:
            result = Result(failure.status, failure.detail)
        self._results[arm] = result
        return result

    @functools.cached_property
    def _flops(self) -> StepFlops | None:
        work = functools.partial(_count_eager_flops, self._build)
        try:
            return run_isolated(work, self._settings)
        except ArmFailed as failure:
            # An arm may still run where eager mode is too large or too slow.
            if failure.status in ("oom", "timeout"):
                return None
            raise


def _measure(
    build: Callable[[], Step],
    arm: Arm,
    settings: Settings,
    scratch: Path,
    flops: StepFlops | None,
) -> Result:
    torch.manual_seed(0)
    step = build()
    trained = step.trained()
    device = trained[0].device
    result = Result()

    def clear_gradients() -> None:
        for tensor in trained:
            tensor.grad = None

    def timed_step() -> float:
        clear_gradients()
        start = time.perf_counter()
        forward().backward()
        torch.get_device_module(device).synchronize(device)
        return time.perf_counter() - start

    for layer in step.layers() if arm.checkpoint else ():
        layer.forward = functools.partial(
            checkpoint, layer.forward, use_reentrant=False
        )
    forward = step.loss
    if arm.backend != "eager" and settings.per_layer:
        for layer in step.layers():
            layer.forward = torch.compile(layer.forward, backend=arm.backend)
    elif arm.backend != "eager":
        forward = torch.compile(forward, backend=arm.backend)

    with configured(arm) as planning:
        # Gradients come from the first step, before any buffer has moved.
        torch.manual_seed(0)
        rng_before = _rng_state(device)
        result.first_step_s = timed_step()
        _record_planning(result, planning)
        if settings.per_layer:  # Equal layers share one graph, planned once.
            result.predicted_peak_bytes = result.budget_bytes = None
        # A compiled checkpoint() changes how the backend draws random numbers.
        same_draws = not (arm.checkpoint and arm.backend != "eager") or torch.equal(
            rng_before, _rng_state(device)
        )
        if settings.tolerance is not None and same_draws:
            _check_gradients(result, trained, arm, settings.tolerance, scratch)

        clear_gradients()
        result.peak_bytes = peak_bytes(lambda: forward().backward(), device)
        if settings.timed_steps:
            seconds = [timed_step() for _ in range(settings.timed_steps)]
            result.step_ms = 1e3 * statistics.median(seconds)
        clear_gradients()
        loss, result.saved_bytes = saved_bytes(forward, step.tensors())
        if flops is not None:
            result.recomputed_share = recomputed_share(loss, flops)
    return result


def _rng_state(device: torch.device) -> Tensor:
    if device.type == "cuda":
        return torch.cuda.get_rng_state(device)
    return torch.get_rng_state()


def _record_planning(result: Result, planning: Planning) -> None:
    if planning.solve_seconds:
        result.solve_ms = 1e3 * sum(planning.solve_seconds)
    plans = planning.plans
    if not plans:
        return
    result.graphs = len(plans)
    # Budgets add up across graphs; peaks do not.
    if len(plans) == 1:
        result.predicted_peak_bytes = plans[0].predicted_peak_bytes
    if all(plan.budget_bytes is not None for plan in plans):
        result.budget_bytes = sum(plan.budget_bytes for plan in plans)
    proofs = [plan.proved_optimal for plan in plans if plan.proved_optimal is not None]
    result.proved_optimal = all(proofs) if proofs else None


def _check_gradients(
    result: Result, trained: list[Tensor], arm: Arm, tolerance: float, scratch: Path
) -> None:
    gradients = [torch.zeros_like(t) if t.grad is None else t.grad for t in trained]
    path = scratch / f"gradients_{arm.backend}.pt"
    if arm == arm.reference:
        # An arm that is killed while writing must not leave half a file to the next.
        torch.save(gradients, path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)
    elif not path.exists():
        result.detail = f"gradients not checked: the {arm.reference} arm did not run"
    else:
        expected = torch.load(path, map_location="cpu", mmap=True)
        error = result.gradient_error = relative_error(gradients, expected)
        if error > tolerance:
            result.status = "mismatch"
            result.detail = f"gradient error {error:.1e} is above {tolerance:g}"


def _count_eager_flops(build: Callable[[], Step]) -> StepFlops:
    """Check the step and count its FLOPs, keeping no activations: they may not fit."""
    torch.manual_seed(0)
    step = build()

    def checked_loss() -> Tensor:
        loss = step.loss()
        if not isinstance(loss, Tensor):
            raise InvalidStep(f"the loss is a {type(loss).__name__}, not a tensor")
        if loss.numel() != 1:
            raise InvalidStep(f"the loss has shape {tuple(loss.shape)}, not a scalar's")
        if not loss.requires_grad or not step.trained():
            raise InvalidStep("the loss depends on no parameter that requires grad")
        return loss

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        # Masks and indices can decide shapes in backward; other values do not.
        if not tensor.is_floating_point() or tensor.layout != torch.strided:
            return tensor.detach
        size, stride = tensor.size(), tensor.stride()
        dtype, device = tensor.dtype, tensor.device
        return lambda: torch.empty_strided(
            size, stride, dtype=dtype, device=device
        ).zero_()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda make: make()):
        return eager_flops(checked_loss)
