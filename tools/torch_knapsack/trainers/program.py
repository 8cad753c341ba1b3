"""A row of calls of PyTorch's functions, as plain data that Dynamo can run through."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch


class Input(NamedTuple):
    position: int


class SizeOf(NamedTuple):
    """A number that equals an input's size, and so may be as dynamic as that."""

    position: int
    dim: int


class Result(NamedTuple):
    step: int
    position: int


class Group(NamedTuple):
    kind: type
    members: tuple[Any, ...]


class Modes(NamedTuple):
    # None if no operand needs a gradient.
    has_grad: bool | None
    # None if autocast is off.
    autocast: torch.dtype | None


class Step(NamedTuple):
    # A function, or the name of a method of the first argument.
    target: Callable[..., Any] | str
    args: Group
    # A dict, as its pairs.
    kwargs: Group
    modes: Modes


class Program(NamedTuple):
    steps: tuple[Step, ...]
    outputs: tuple[Result, ...]
    device_type: str
    # Those that it is run under.
    modes: Modes
    # Tiles need to know which dynamic sizes are one, and not every op tells.
    equal_sizes: tuple[tuple[SizeOf, SizeOf], ...]


def template(value: Any, leaf: Callable[[Any], Any]) -> Any:
    """``value`` in a form that can be hashed, with ``leaf`` of all that is no container."""
    if isinstance(value, slice):
        kind, members = slice, (value.start, value.stop, value.step)
    elif isinstance(value, dict):
        kind, members = dict, value.items()
    elif isinstance(value, (tuple, list)):
        kind, members = list if isinstance(value, list) else tuple, value
    else:
        return leaf(value)
    return Group(kind, tuple(template(member, leaf) for member in members))


def substituted(part: Any, leaf: Callable[[Any], Any]) -> Any:
    """A template, with ``leaf`` of each of its leaves."""
    if type(part) is not Group:
        return leaf(part)
    return Group(part.kind, tuple(substituted(x, leaf) for x in part.members))


def filled(part: Any, inputs: Sequence[Any], results: list[Any]) -> Any:
    if type(part) is Input:
        return inputs[part.position]
    if type(part) is SizeOf:
        return inputs[part.position].size(part.dim)
    if type(part) is Result:
        return results[part.step][part.position]
    if type(part) is not Group:
        return part
    members = [filled(member, inputs, results) for member in part.members]
    return slice(*members) if part.kind is slice else part.kind(members)


def _call(target: Any, args: Any, kwargs: Any) -> Any:
    if isinstance(target, str):
        return getattr(args[0], target)(*args[1:], **kwargs)
    return target(*args, **kwargs)


def _call_under(modes: Modes, outer: Modes, device_type: str, *call: Any) -> Any:
    """It switches only what differs, since each switch is a node of the graph."""
    if modes.has_grad is False and outer.has_grad:
        with torch.no_grad():
            return _call_under(modes, Modes(False, outer.autocast), device_type, *call)
    if modes.autocast == outer.autocast:
        return _call(*call)
    with torch.autocast(device_type, modes.autocast, modes.autocast is not None):
        return _call(*call)


def head_and_loss(program: Program, inputs: Sequence[Any]) -> list[torch.Tensor]:
    """Run ``program``. A limit's table shows its graph under this name."""
    results: list[Any] = []
    for first, second in program.equal_sizes:
        torch._check(filled(first, inputs, results) == filled(second, inputs, results))
    for target, args, kwargs, modes in program.steps:
        args, kwargs = filled(args, inputs, results), filled(kwargs, inputs, results)
        result = _call_under(
            modes, program.modes, program.device_type, target, args, kwargs
        )
        results.append(result if isinstance(result, (tuple, list)) else [result])
    return [results[step][position] for step, position in program.outputs]
