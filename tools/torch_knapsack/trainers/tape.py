"""
Records the calls that follow a model's head, and runs them when a value is needed.

The logits then never exist outside of one compiled graph, whoever takes the loss and
whatever broke the graphs before it. A call is recorded by running it on fake tensors, which
gives its results' shapes and shows whether it may wait.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes, TorchDispatchMode
from .compiler import Compiler, is_weight
from .program import (
    filled,
    head_and_loss,
    Input,
    Modes,
    Program,
    Result,
    SizeOf,
    Step,
    substituted,
    template,
)


_CONSTANTS = (
    bool,
    str,
    type(None),
    type(...),
    torch.device,
    torch.dtype,
    torch.layout,
    torch.memory_format,
)
# The numbers that these are given are sizes.
_TAKE_SIZES = "expand", "new_empty", "new_ones", "new_zeros", "reshape", "view"


class CannotWait(Exception):
    """A call has to run now."""


class Value:
    """A result on a tape. It lives for as long as the user's code can still read it."""

    def __init__(self, tape: "Tape", result: Result, fake: Tensor) -> None:
        self.tape: Tape | None = tape
        self.result, self.fake = result, fake
        self.real: Tensor | None = None

    def get(self) -> Tensor:
        if self.tape is not None:
            self.tape.evaluate(self.tape.is_wide(self))
        return self.real  # type: ignore[return-value]


class _Size(NamedTuple):
    number: int


class _Recorded(NamedTuple):
    step: Step
    fakes: Sequence[Tensor]
    reads: Sequence[Result]
    # The storages that it writes to.
    writes: frozenset[int]


class _OnlyPure(TorchDispatchMode):
    """A draw must keep its place among the others, and a collective too."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (
            func.namespace not in ("aten", "prim")
            or torch.Tag.nondeterministic_seeded in func.tags
            or torch.Tag.inplace_view in func.tags
        ):
            raise CannotWait
        return func(*args, **(kwargs or {}))


@functools.cache
def _fake_mode() -> FakeTensorMode:
    return FakeTensorMode()


def storage_key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _is_freed(value: Any) -> bool:
    return torch.is_tensor(value) and value.untyped_storage().nbytes() < min(
        value.nbytes, 1
    )


def _places_of_sizes(inputs: Sequence[Any]) -> dict[int, list[SizeOf]]:
    """Where each size above 1 occurs. Those of weights come first, as they are static."""
    places: dict[int, list[SizeOf]] = {}
    tensors = [(i, x) for i, x in enumerate(inputs) if torch.is_tensor(x)]
    for position, tensor in sorted(tensors, key=lambda x: not is_weight(x[1])):
        for dim, size in enumerate(tensor.shape):
            if size > 1:
                places.setdefault(size, []).append(SizeOf(position, dim))
    return places


def saved_tensors_hooks() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


class Tape:
    """All of its results are on ``device``. ``unsharded`` brings back weights that were freed."""

    def __init__(
        self,
        compiler: Compiler,
        device: torch.device,
        unsharded: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._compiler, self._device, self._unsharded = compiler, device, unsharded
        # Hooks that want to know of backward, and not of a gradient.
        self.before_backward: list[Callable[[Tensor], Any]] = []
        self.hooks = saved_tensors_hooks()
        # The elements of its largest head's result.
        self.head_numel = 0
        self._steps: list[_Recorded] = []
        # Real tensors and numbers, as they were when they were read.
        self._inputs: list[Any] = []
        self._versions: dict[int, int] = {}
        self._fakes: dict[int, Tensor] = {}
        self._positions: dict[int, int] = {}
        self._waiting: weakref.WeakValueDictionary[Result, Value] = (
            weakref.WeakValueDictionary()
        )

    @property
    def waiting(self) -> list[Value]:
        return list(self._waiting.values())

    @property
    def sources(self) -> dict[int, Tensor]:
        """The inputs that need gradients, by position."""
        tensors = ((i, self._inputs[i]) for i in self._versions)
        return {i: x for i, x in tensors if x.requires_grad}

    def is_wide(self, value: Value) -> bool:
        numel = value.fake.untyped_storage().nbytes() // value.fake.element_size()
        return 2 * numel > self.head_numel

    def record(
        self, func: Any, target: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """
        ``func``'s result, with a ``Value`` for each tensor. Arguments may be values too.
        ``target`` is what a ``Step`` calls for it.
        """
        count = len(self._inputs)
        try:
            return self._record(func, target, args, kwargs)
        except Exception as error:
            # If it is an error of the user's, the real call will raise it again.
            self._forget_inputs(count)
            raise CannotWait from error

    def _record(
        self, func: Any, target: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        own: list[Value] = []
        reals: list[Tensor] = []
        takes_sizes = getattr(target, "__name__", target) in _TAKE_SIZES

        def leaf(value: Any) -> Any:
            if isinstance(value, Value):
                own.append(value)
                return value.result
            if isinstance(value, Tensor):
                reals.append(self._fakes[position := self._add_tensor(value)])
                return Input(position)
            if isinstance(value, _CONSTANTS):
                return value
            if type(value) is int and takes_sizes and value > 1:
                return _Size(value)
            if type(value) not in (int, float):
                raise CannotWait
            self._inputs.append(value)
            return Input(len(self._inputs) - 1)

        templates = template(args, leaf), template(kwargs, leaf)
        fakes, kind = [value.fake for value in own] + reals, self._device.type
        modes = Modes(
            torch.is_grad_enabled() if any(x.requires_grad for x in fakes) else None,
            torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None,
        )
        step = Step(target, *templates, modes)
        versions = list(map(_version, fakes))
        # A reference model's head is done by now, and stays a graph without gradients.
        is_first_gradient = modes.has_grad and not any(
            recorded.step.modes.has_grad for recorded in self._steps
        )
        if is_first_gradient and own and not any(map(self.is_wide, self.waiting)):
            raise CannotWait
        result = self._run_on_fakes(func, step)
        results = result if isinstance(result, (tuple, list)) else [result]
        written = [x for x, old in zip(fakes, versions) if _version(x) != old]
        if result is None and written:
            results = []
        if not all(torch.is_tensor(x) and x.device == self._device for x in results):
            raise CannotWait
        # The user's own tensors must show a write at once. A write that takes in a new
        # gradient would also miss those who hold a view from before it.
        if not set(map(storage_key, reals)).isdisjoint(
            map(storage_key, [*results, *written])
        ) or (written and any(x.requires_grad for x in fakes[1:])):
            raise CannotWait

        number, known = len(self._steps), {id(value.fake): value for value in own}
        reads = [value.result for value in own]
        writes = frozenset(map(storage_key, written))
        self._steps.append(_Recorded(step, results, reads, writes))
        values = []
        for position, fake in enumerate(results):
            value = known.get(id(fake)) or Value(self, Result(number, position), fake)
            values.append(self._waiting.setdefault(value.result, value))
        if isinstance(result, (tuple, list)):
            return type(result)(values)
        return values[0] if values else None

    def _run_on_fakes(self, func: Any, step: Step) -> Any:
        def leaf(part: Any) -> Any:
            return part.number if type(part) is _Size else part

        inputs = [self._fakes.get(i, x) for i, x in enumerate(self._inputs)]
        results = [recorded.fakes for recorded in self._steps]
        args, kwargs = (
            filled(substituted(x, leaf), inputs, results)
            for x in (step.args, step.kwargs)
        )
        with (
            _disable_current_modes(),
            _disable_saved_tensors_hooks_during_tracing(),
            _with_versions(),
            _fake_mode(),
            _OnlyPure(),
        ):
            return func(*args, **kwargs)

    def _add_tensor(self, tensor: Tensor) -> int:
        if id(tensor) not in self._positions:
            self._positions[id(tensor)] = position = len(self._inputs)
            self._inputs.append(tensor)
            self._versions[position] = _version(tensor)
            shape, stride, dtype = tensor.shape, tensor.stride(), tensor.dtype
            device, needs_grad = tensor.device, tensor.requires_grad
            with _disable_current_modes(), _with_versions(), _fake_mode():
                self._fakes[position] = torch.empty_strided(
                    shape, stride, dtype=dtype, device=device, requires_grad=needs_grad
                )
        return self._positions[id(tensor)]

    def _forget_inputs(self, count: int) -> None:
        for position, value in enumerate(self._inputs[count:], count):
            if self._versions.pop(position, None) is not None:
                del self._fakes[position], self._positions[id(value)]
        del self._inputs[count:]

    def before_write(self, tensors: Iterable[Tensor]) -> None:
        """Keep a copy of each input that is about to change."""
        keys = {storage_key(x) for x in tensors if torch._C._has_storage(x)}
        for position in self._versions:
            if storage_key(old := self._inputs[position]) in keys:
                with torch.enable_grad():
                    self._inputs[position] = copy = old.clone()
                self._versions[position] = _version(copy)
                self._positions.pop(id(old), None)

    def evaluate(self, is_whole: bool) -> None:
        """
        Compute all narrow values that wait, in one graph. With the wide ones there is
        nothing to gain, so all are then computed as eager mode would have.
        """
        values = [x for x in self.waiting if is_whole or not self.is_wide(x)]
        if not values:
            return
        program, inputs = self._program([x.result for x in values], self._inputs)
        with self._as_recorded(program, inputs):
            run: Any = head_and_loss
            if not is_whole:
                self._compiler.mark_sizes(inputs)
                run = self._compiler(head_and_loss, program)
            reals = run(program, inputs)
        for value, real in zip(values, reals):
            for hook in self.before_backward if real.requires_grad else ():
                real.register_hook(hook)
            value.real, value.tape = real, None
            del self._waiting[value.result]

    def evaluate_apart(self, result: Result, sources: dict[int, Tensor]) -> Tensor:
        """Eagerly and with other sources, for a caller that has gone around the tape."""
        given = [sources.get(i, x) for i, x in enumerate(self._inputs)]
        program, inputs = self._program([result], given)
        with self._as_recorded(program, inputs):
            return head_and_loss(program, inputs)[0]

    @contextlib.contextmanager
    def _as_recorded(self, program: Program, inputs: list[Any]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if any(map(_is_freed, inputs)):
                stack.enter_context(self._unsharded())
            if any(map(_is_freed, inputs)):
                raise RuntimeError(
                    "The weights of the model's head were freed before its loss was taken. "
                    "Shard the head with the root of the model, or use FSDP2."
                )
            has_grad, dtype = program.modes
            stack.enter_context(torch.set_grad_enabled(bool(has_grad)))
            is_cast = dtype is not None
            stack.enter_context(torch.autocast(self._device.type, dtype, is_cast))
            # A checkpoint that has begun since would not save these when it runs again.
            if saved_tensors_hooks() != self.hooks:
                stack.enter_context(_disable_saved_tensors_hooks_during_tracing())
            yield

    def _needed_for(self, outputs: Sequence[Result]) -> list[int]:
        def storage(result: Result) -> int:
            return storage_key(self._steps[result.step].fakes[result.position])

        numbers = {result.step for result in outputs}
        storages = set(map(storage, outputs))
        for number in reversed(range(len(self._steps))):
            recorded = self._steps[number]
            if number in numbers or recorded.writes & storages:
                numbers.update([number], (x.step for x in recorded.reads))
                storages.update(map(storage, recorded.reads))
        return sorted(numbers)

    def _program(
        self, outputs: Sequence[Result], given: Sequence[Any]
    ) -> tuple[Program, list[Any]]:
        """The steps that ``outputs`` need, numbered anew, and their inputs."""
        numbers = {old: new for new, old in enumerate(self._needed_for(outputs))}
        positions: dict[int, int] = {}
        inputs: list[Any] = []

        def renumbered(part: Any) -> Any:
            if type(part) is Result:
                return Result(numbers[part.step], part.position)
            if type(part) is not Input:
                return part
            if part.position not in positions:
                self._check_unchanged(part.position)
                positions[part.position] = len(inputs)
                inputs.append(given[part.position])
            return Input(positions[part.position])

        def sized(part: Any) -> Any:
            if type(part) is not _Size:
                return part
            if part.number in places:
                return places[part.number][0]
            inputs.append(part.number)
            return Input(len(inputs) - 1)

        def mapped(step: Step, leaf: Callable[[Any], Any]) -> Step:
            args, kwargs = (substituted(x, leaf) for x in (step.args, step.kwargs))
            return step._replace(args=args, kwargs=kwargs)

        steps = [mapped(self._steps[number].step, renumbered) for number in numbers]
        places = _places_of_sizes(inputs)
        equal = tuple(
            (first, other)
            for first, *others in places.values()
            for other in others
            if self._compiler.sizes_vary and not is_weight(inputs[first.position])
        )
        steps = [mapped(step, sized) for step in steps]
        modes = Modes(any(x.modes.has_grad for x in steps), steps[0].modes.autocast)
        results = tuple(map(renumbered, outputs))
        return Program(tuple(steps), results, self._device.type, modes, equal), inputs

    def _check_unchanged(self, position: int) -> None:
        tensor = self._inputs[position]
        if position in self._versions and _version(tensor) != self._versions[position]:
            raise RuntimeError(
                f"A tensor of size {list(tensor.shape)} that the model's head or its loss "
                "reads was modified by an inplace operation in compiled code before the "
                "loss was taken. Make that write out of place, or give the head a clone."
            )


@contextlib.contextmanager
def _with_versions() -> Iterator[None]:
    """Versions show a write, and tensors that are made in inference mode have none."""
    has_grad = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(has_grad):
        yield
