"""
Runs an operator again on the random numbers that it drew before, if it drew any.

``run_and_save_rng_state`` serves ATen's ops, each of which is known to draw from the
generator of its device. A custom op may take a seed from the host for a kernel of its
own, or call Python or NumPy. So these watch every global generator, and keep the states
of those that the op moved. The graph holds only a ticket for them, since most ops move
none and a state can be larger than an op's result.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import itertools
import random
import sys
import weakref
from typing import Any, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes


if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Mapping, Sequence


_DREW_NOTHING = 0
_tickets = itertools.count(1)
# By ticket, the states by generator: a module's name, or a device's.
_states: dict[int, Mapping[str, Any]] = {}
# A hook for saved tensors may copy a ticket, whose states must then outlive its tensor.
_MOST_HOOKED = 4096
_hooked: collections.deque[int] = collections.deque()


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


def _deposit(states: Mapping[str, Any]) -> torch.Tensor:
    number = next(_tickets) if states else _DREW_NOTHING
    ticket = torch.full((1,), number, dtype=torch.int64, device="cpu")
    if states:
        _states[number] = states
        if torch._C._autograd._top_saved_tensors_default_hooks(True):
            _hooked.append(number)
            if len(_hooked) > _MOST_HOOKED:
                del _states[_hooked.popleft()]
        else:
            weakref.finalize(ticket.untyped_storage(), _states.pop, number)
    return ticket


def _fake_mode_of(args: Any, kwargs: Any) -> Any:
    active = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    leaves = pytree.arg_tree_leaves(*args, **kwargs)
    modes = (leaf.fake_mode for leaf in leaves if isinstance(leaf, FakeTensor))
    return active or next(modes, None)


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
                return _deposit({}), op(*args, **kwargs)
        before = generator_states(devices)
        result = op(*args, **kwargs)
        after = _read(before)
        return _deposit({k: v for k, v in before.items() if v != after[k]}), result


class RunWithGenerators(HigherOrderOperator):
    """``op(*args, **kwargs)`` as it ran when it gave the ticket that follows ``args``."""

    def __init__(self) -> None:
        super().__init__("run_with_generators", cacheable=True)

    # A backend takes the first tensor's device for the op's, so the ticket comes last.
    @torch._disable_dynamo
    # pyrefly: ignore [bad-override]
    def __call__(self, op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        *operands, ticket = args
        if _fake_mode_of(args, kwargs) or (number := int(ticket)) == _DREW_NOTHING:
            return op(*operands, **kwargs)
        if number not in _states:
            raise RuntimeError(
                f"{op} draws random numbers, and backward can no longer draw them "
                "again. Give it the tag torch.Tag.nondeterministic_seeded."
            )
        with drawing_from(_states[number]):
            return op(*operands, **kwargs)


run_and_save_generators = RunAndSaveGenerators()
run_with_generators = RunWithGenerators()
