"""Takes the figures of one arm, in the process that runs it."""

import contextlib
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from activation_benchmark import by_hand
from activation_benchmark.arms import Arm, InvalidStep, Result, Settings, Step
from activation_benchmark.measure import (
    added_share,
    eager_flops,
    peak_bytes,
    relative_error,
    saved_bytes,
    StepFlops,
)
from activation_benchmark.planning import configured, Planning

import torch
import torch._functorch.config
from torch import Tensor


class _Compiled(Exception):
    """Ends a call between compiling its first graph and running it."""


def _compile_without_running(step: Step, backend: str) -> Callable[[], Tensor]:
    held = True

    def holding_backend(*args: Any) -> Callable[..., Any]:
        compiled: Any = torch._dynamo.lookup_backend(backend)(*args)

        def run(*inputs: Any) -> Any:
            if held:
                raise _Compiled
            return compiled(*inputs)

        return run

    forward = torch.compile(step.loss, backend=holding_backend)
    with (
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        contextlib.suppress(_Compiled),
    ):
        forward()
    held = False
    return forward


def _wait_off_device(step: Step, pause: Callable[[], None]) -> None:
    """Leave the device's memory to the arm whose turn it is."""
    homes = [(tensor, tensor.device) for tensor in step.tensors()]
    for tensor, _ in homes:
        tensor.data = tensor.data.cpu()
    torch.cuda.empty_cache()
    pause()
    for tensor, device in homes:
        tensor.data = tensor.data.to(device)


def measure_arm(
    build: Callable[[], Step],
    arm: Arm,
    settings: Settings,
    scratch: Path,
    flops: StepFlops | None,
    compile_ahead: bool,
    pause: Callable[[], None],
) -> Result:
    """With ``compile_ahead``, compile, then ``pause()``, and only then run."""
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

    by_hand.apply(step, arm)
    forward = step.loss
    if arm.backend != "eager" and settings.per_layer:
        for layer in step.layers():
            layer.forward = torch.compile(layer.forward, backend=arm.backend)
    elif arm.backend != "eager" and not compile_ahead:
        forward = torch.compile(forward, backend=arm.backend)

    with configured(arm) as planning:
        compile_s = 0.0
        if compile_ahead:
            start = time.perf_counter()
            if arm.backend != "eager":
                forward = _compile_without_running(step, arm.backend)
            compile_s = time.perf_counter() - start
            _wait_off_device(step, pause)
        # Gradients come from the first step, before any buffer has moved.
        torch.manual_seed(0)
        rng_before = _rng_state(device)
        result.first_step_s = compile_s + timed_step()
        _record_planning(result, planning)
        if settings.per_layer:  # Equal layers share one graph, planned once.
            result.predicted_peak_bytes = result.budget_bytes = None
        # A compiled checkpoint() changes how the backend draws random numbers.
        same_draws = not (arm.checkpoint and arm.backend != "eager") or torch.equal(
            rng_before, _rng_state(device)
        )
        if settings.tolerance is not None and same_draws:
            reference = settings.reference or arm.reference
            _check_gradients(
                result, trained, arm, reference, settings.tolerance, scratch
            )

        clear_gradients()
        result.peak_bytes = peak_bytes(lambda: forward().backward(), device)
        if settings.timed_steps:
            seconds = [timed_step() for _ in range(settings.timed_steps)]
            result.step_ms = 1e3 * statistics.median(seconds)
        clear_gradients()
        result.saved_bytes = saved_bytes(forward, step.tensors())[1]
        if flops is not None:
            result.recomputed_share = added_share(forward, flops)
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
    result: Result,
    trained: list[Tensor],
    arm: Arm,
    reference: Arm,
    tolerance: float,
    scratch: Path,
) -> None:
    gradients = [torch.zeros_like(t) if t.grad is None else t.grad for t in trained]
    path = scratch / f"gradients_{reference.backend}.pt"
    if arm == reference:
        # An arm that is killed while writing must not leave half a file to the next.
        torch.save(gradients, path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)
    elif not path.exists():
        result.detail = f"gradients not checked: the {reference} arm did not run"
    else:
        expected = torch.load(path, map_location="cpu", mmap=True)
        error = result.gradient_error = relative_error(gradients, expected)
        if error > tolerance:
            result.status = "mismatch"
            result.detail = f"gradient error {error:.1e} is above {tolerance:g}"


def count_eager_flops(build: Callable[[], Step]) -> StepFlops:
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
