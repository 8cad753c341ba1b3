"""
Runs an operator again on the random numbers that it drew before, if it drew any.

``run_and_save_rng_state`` serves ATen's ops, each of which is known to draw from the
generator of its device. A custom op may take a seed from the host for a kernel of its
own, or call Python or NumPy. So these watch every global generator, and keep the states
of those that the op moved. The graph holds only a ticket for them, since most ops move
none and a state can be larger than an op's result.

A generator of the op's own cannot be put back. So samples of the op's tensors are kept
too, and a replay raises if they show that it has drawn other numbers.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import itertools
import random
import sys
import warnings
import weakref
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch._higher_order_ops.auto_functionalize import (
    auto_functionalized_dense,
    auto_functionalized_v2_dense,
)
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence


class _Record(NamedTuple):
    # Of the generators that the op moved, by a module's name or a device's.
    states: Mapping[str, Any]
    # Samples.
    operands: list[torch.Tensor]
    results: list[torch.Tensor]


# A ticket is negative if the op moved none.
_tickets = itertools.count(1)
_records: dict[int, _Record] = {}
# A hook for saved tensors may copy a ticket, whose record must then outlive its tensor.
_MOST_HOOKED = 4096
_hooked: collections.deque[int] = collections.deque()
# About so many elements of a tensor are compared.
_SAMPLE = 512
# How often each op's replay has given other results without having drawn anew.
_cleared: collections.Counter[OpOverload] = collections.Counter()


def _generator_of(name: str) -> tuple[Any, tuple[torch.device, ...]]:
    """The module that has a device's ``get_rng_state``, and its arguments."""
    device = torch.device(name)
    if device.type == "cpu":
        return torch, ()
    return torch.get_device_module(device), (device,)


def _get_state(name: str) -> Any:
    """In a form that ``==`` compares, and quickly: this runs twice for each call."""
    if name == "random":
        return random.getstate()
    if name == "numpy.random":
        kind, keys, *rest = sys.modules[name].get_state()
        return kind, keys.data, *rest
    module, args = _generator_of(name)
    state = module.get_rng_state(*args)
    return ctypes.string_at(state.data_ptr(), state.nbytes)


def _set_state(name: str, state: Any) -> None:
    if name == "random":
        random.setstate(state)
    elif name == "numpy.random":
        sys.modules[name].set_state(state)
    else:
        module, args = _generator_of(name)
        state = torch.frombuffer(bytearray(state), dtype=torch.uint8)
        module.set_rng_state(state, *args)


def _read(names: Iterable[str]) -> dict[str, Any]:
    with _disable_current_modes():
        return {name: _get_state(name) for name in names}


def _write(states: Mapping[str, Any]) -> None:
    with _disable_current_modes():
        for name, state in states.items():
            _set_state(name, state)


def generator_states(devices: Iterable[str]) -> dict[str, Any]:
    """Those of every global generator that a computation on ``devices`` may draw from."""
    modules = (name for name in ("random", "numpy.random") if name in sys.modules)
    return _read({"cpu", *devices, *modules})


@contextlib.contextmanager
def drawing_from(states: Mapping[str, Any]) -> Iterator[None]:
    current = _read(states)
    _write(states)
    try:
        yield
    finally:
        _write(current)


def _ticket(number: int) -> torch.Tensor:
    return torch.full((1,), number, dtype=torch.int64, device="cpu")


def _deposit(record: _Record) -> torch.Tensor:
    number = next(_tickets) * (1 if record.states else -1)
    _records[number], ticket = record, _ticket(number)
    if torch._C._autograd._top_saved_tensors_default_hooks(True):
        _hooked.append(number)
        if len(_hooked) > _MOST_HOOKED:
            del _records[_hooked.popleft()]
    else:
        weakref.finalize(ticket.untyped_storage(), _records.pop, number)
    return ticket


def _samples(values: Any) -> list[torch.Tensor]:
    def sample(x: torch.Tensor) -> torch.Tensor:
        count = _SAMPLE ** (1 / max(sum(size > 1 for size in x.shape), 1))
        return x.detach()[
            tuple(slice(0, n, int(n / count) + 1) for n in x.shape)
        ].clone()

    plain = torch.Tensor, torch.nn.Parameter
    tensors = (x for x in pytree.tree_leaves(values) if type(x) in plain)
    with _disable_current_modes():
        return [sample(x) for x in tensors if x.layout == torch.strided]


def _differs(
    first: list[torch.Tensor], second: list[torch.Tensor], is_exact: bool = False
) -> list[torch.Tensor]:
    """For each pair. A kernel may add in another order each time, and round otherwise."""

    def differs(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if a.shape != b.shape:
            return a.new_ones((), dtype=torch.bool)
        if is_exact or not (a.is_floating_point() and a.element_size() > 1):
            a, b = (x.flatten().view(torch.uint8) for x in (a, b))
            return (a != b).any()
        share = max(4 * torch.finfo(a.dtype).eps, 1e-5)
        a, b = (x.float().nan_to_num(0, 0, 0) for x in (a, b))
        return torch.dist(a, b) > share * a.norm()

    return list(map(differs, first, second))


def _is_unwritten(sample: torch.Tensor) -> bool:
    """Whether it has an element as ``_filling_empty_tensors`` leaves it."""
    if sample.is_floating_point() or sample.is_complex():
        return bool(sample.isnan().any())
    is_mask = sample.dtype is torch.bool
    return not is_mask and torch.iinfo(sample.dtype).max in sample.flatten().tolist()


@contextlib.contextmanager
def _filling_empty_tensors() -> Iterator[None]:
    is_on = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=only_warns or not is_on)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        torch._C._set_deterministic_algorithms(is_on, warn_only=only_warns)


def _has_drawn_anew(
    record: _Record,
    operands: Any,
    differing: list[torch.Tensor],
    run: Callable[[], Any],
) -> bool:
    """For a replay of which some results were not forward's, as ``differing`` says."""
    with _filling_empty_tensors():
        first, second = _samples(run()), _samples(run())
    if any(_differs(first, second)):
        return True
    # It may draw only now and then. Or an operand is off in its last bits, or a result
    # has elements that the op never writes.
    pairs = zip(differing, first)
    return not any(_differs(record.operands, _samples(operands), True)) and any(
        differs and not _is_unwritten(sample) for differs, sample in pairs
    )


def _fake_mode_of(args: Any, kwargs: Any) -> Any:
    active = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    leaves = pytree.arg_tree_leaves(*args, **kwargs)
    modes = (leaf.fake_mode for leaf in leaves if isinstance(leaf, FakeTensor))
    return active or next(modes, None)


def _call(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """An op that writes to its arguments has those of ``auto_functionalized``."""
    if not op._schema.is_mutable:
        return op(*args, **kwargs)
    is_v2 = "_all_bases" in kwargs
    dense = auto_functionalized_v2_dense if is_v2 else auto_functionalized_dense
    return dense(op, **kwargs)


# The dispatcher is bypassed, so that every mode sees the op that really runs.
class RunAndSaveGenerators(HigherOrderOperator):
    """``(ticket, op(*args, **kwargs))``, where ``op`` computes on ``devices``."""

    def __init__(self) -> None:
        super().__init__("run_and_save_generators", cacheable=True)

    @torch._disable_dynamo
    # pyrefly: ignore [bad-override]
    def __call__(
        self, devices: Sequence[str], op: OpOverload, /, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, Any]:
        if fake_mode := _fake_mode_of(args, kwargs):
            with fake_mode:
                return _ticket(0), _call(op, *args, **kwargs)
        before = generator_states(devices)
        result = _call(op, *args, **kwargs)
        after = _read(before)
        moved = {name: state for name, state in before.items() if state != after[name]}
        record = _Record(moved, _samples((args, kwargs)), _samples(result))
        return _deposit(record), result


class RunWithGenerators(HigherOrderOperator):
    """``op(*args, **kwargs)`` as it ran when it gave the ticket that follows ``args``."""

    def __init__(self) -> None:
        super().__init__("run_with_generators", cacheable=True)

    # A backend takes the first tensor's device for the op's, so the ticket comes last.
    @torch._disable_dynamo
    # pyrefly: ignore [bad-override]
    def __call__(self, op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        *operands, ticket = args
        if _fake_mode_of(args, kwargs):
            return _call(op, *operands, **kwargs)
        if (number := int(ticket)) > 0 and number not in _records:
            raise RuntimeError(
                f"{op} draws random numbers, and backward can no longer draw them "
                "again. Give it the tag torch.Tag.nondeterministic_seeded."
            )
        record = _records.get(number) or _Record({}, [], [])

        def run() -> Any:
            with drawing_from(record.states):
                return _call(op, *operands, **kwargs)

        result = run()
        if not any(differing := _differs(record.results, _samples(result))):
            return result
        # One that differs for a harmless reason always does, so it is tried ever less.
        _cleared[op] += 1
        if (count := _cleared[op]) & (count - 1):
            return result
        del result
        if _has_drawn_anew(record, (operands, kwargs), differing, run):
            del _cleared[op]
            raise RuntimeError(
                f"Backward ran {op} again to spare memory, and got other results than "
                "forward did. It must have a generator or other state of its own. Give "
                "it the tag torch.Tag.nondeterministic_seeded, so that it runs once."
            )
        return run()


run_and_save_generators = RunAndSaveGenerators()
run_with_generators = RunWithGenerators()
