"""Load the user's training step, and say what is wrong with one that does not fit."""

import importlib
import os
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from activation_benchmark.arms import InvalidStep, Step

from torch import nn, Tensor


def load_step(spec: str, layer_classes: Sequence[str], head: str | None = None) -> Step:
    step = step_from(find_function(spec), spec)
    model = step.model
    present = sorted({_type(module) for module in model.modules()})
    for name in layer_classes:
        if name not in present:
            raise InvalidStep(
                f"--layer-class: the model has no {name}; it has {', '.join(present)}"
            )
    linear = [path for path, m in model.named_modules() if isinstance(m, nn.Linear)]
    if head is not None and head not in linear:
        raise InvalidStep(
            f"--head: the model has no linear layer at {head}; "
            f"its last are {', '.join(linear[-3:]) or 'none'}"
        )
    return step._replace(layer_classes=layer_classes, head=head)


def step_from(make_step: Callable[[], Any], spec: str) -> Step:
    try:
        made = make_step()
    except Exception as error:
        raise InvalidStep(f"{spec}() raised:\n{_users_traceback(error)}") from error

    if isinstance(made, Step):
        return made
    if not isinstance(made, (tuple, list)) or len(made) not in (2, 3):
        got = f"{len(made)} values" if isinstance(made, (tuple, list)) else _type(made)
        raise InvalidStep(
            f"{spec} must return (model, inputs) or (model, inputs, loss_fn), not {got}"
        )
    model, inputs, loss_fn = (*made, None)[:3]
    if not isinstance(model, nn.Module):
        raise InvalidStep(f"{spec}: model must be an nn.Module, not {_type(model)}")
    if hasattr(model, "_orig_mod"):
        raise InvalidStep(f"{spec}: return the model without torch.compile")
    if loss_fn is not None and not callable(loss_fn):
        raise InvalidStep(f"{spec}: loss_fn must be callable, not {_type(loss_fn)}")
    if isinstance(inputs, Mapping):
        args, kwargs = (), dict(inputs)
    elif isinstance(inputs, (tuple, list)):
        args, kwargs = tuple(inputs), {}
    elif isinstance(inputs, Tensor):
        args, kwargs = (inputs,), {}
    else:
        raise InvalidStep(
            f"{spec}: inputs must be a tensor, a tuple or a dict, not {_type(inputs)}"
        )
    return Step(model, args, kwargs, loss_fn)


def find_function(spec: str) -> Callable[[], Any]:
    module_name, _, function_name = spec.partition(":")
    if not all(
        part.isidentifier() for part in (*module_name.split("."), function_name)
    ):
        raise InvalidStep(f"{spec!r} is not MODULE:FUNCTION, as in my_model:make_step")
    # As `python -m` does; an installed command does not look in the current folder.
    sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if f"{module_name}.".startswith(f"{missing}."):
            hint = "; leave out the .py" if module_name.endswith(".py") else ""
            raise InvalidStep(
                f"there is no module {module_name} in {os.getcwd()} or on Python's "
                f"path{hint}"
            ) from error
        raise InvalidStep(
            f"importing {module_name} raised:\n{_users_traceback(error)}"
        ) from error
    function = getattr(module, function_name, None)
    if not callable(function):
        raise InvalidStep(f"module {module_name} has no function {function_name}")
    return function


def _users_traceback(error: Exception) -> str:
    frames = error.__traceback__ and error.__traceback__.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def _type(value: object) -> str:
    return type(value).__name__
