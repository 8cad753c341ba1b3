"""
Has a model's head, and all that is made of its result, wait on a ``Tape``.

A head is any matrix product outside of the layers that is much wider than it is deep: the
logits of a language model, or the similarities of two towers. In its place the user's code
gets a ``Deferred``, which behaves as the tensor would. Whatever cannot wait gets the real one.
"""

import contextlib
import gc
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from typing_extensions import Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo.memory_limit.trace.storages import is_plain
from torch._dynamo.utils import counters
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import (
    _get_current_function_mode,
    _pop_mode_temporarily,
    TorchFunctionMode,
)
from torch.utils._pytree import tree_leaves, tree_map_only
from .compiler import Compiler
from .tape import CannotWait, saved_tensors_hooks, Tape, Value


# A product is a head from so many columns for each term of its sums, and so many terms.
_WIDE, _LEAST_DEPTH = 2, 8
_PRODUCTS = Tensor.__matmul__, Tensor.matmul, Tensor.mm, torch.matmul, torch.mm

# What a tensor's shape answers.
_METADATA = frozenset(
    [
        "__hash__",
        "__len__",
        "_base",
        "device",
        "dim",
        "dtype",
        "element_size",
        "is_complex",
        "is_contiguous",
        "is_cpu",
        "is_cuda",
        "is_floating_point",
        "is_meta",
        "is_mps",
        "is_nested",
        "is_quantized",
        "is_sparse",
        "is_xpu",
        "itemsize",
        "layout",
        "nbytes",
        "ndim",
        "ndimension",
        "nelement",
        "numel",
        "requires_grad",
        "shape",
        "size",
        "stride",
    ]
)
# They take only the shape, dtype or device of the other tensor.
_LIKE_OTHER = "expand_as", "reshape_as", "to", "type_as", "view_as"
# They leave a fake tensor as it is, and would do more to the real one.
_NEED_THE_TENSOR = re.compile(
    r"backward|data_ptr|detach_|grad|\w*storage|re(gister|quires|tain|cord)_\w+|__\w*copy__"
)
_COMPUTES = re.compile(r"torch(\.(_C\.\w+|functional|nn\.functional))?")
_WRITES = re.compile(r"\w*[^_]_|__(i(?!n[dtv]|ter)\w+|setitem)__")


def _name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ if name == "__get__" else name


def _may_wait() -> bool:
    # Inside of a Function's forward, autograd links the results itself.
    return (
        torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    ) and not torch._C._are_functorch_transforms_active()


def _is_ordinary(value: object) -> bool:
    return (
        is_plain(value)
        or isinstance(value, torch.nn.Parameter)
        and is_plain(value.data)
    ) and not (value.is_nested or value.layout != torch.strided)  # type: ignore[attr-defined]


class _Linked(torch.autograd.Function):
    """A Function or a C++ extension gets a ``Deferred`` as it is, and must find a gradient."""

    @staticmethod
    def forward(ctx: Any, value: Value, *sources: Tensor) -> "Deferred":
        ctx.tape, ctx.result, ctx.count = value.tape, value.result, len(sources)
        return Deferred(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        sources = dict(list(ctx.tape.sources.items())[: ctx.count])
        has_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Otherwise one source's gradient would include what reaches it from another.
            sources = {i: x.view_as(x) for i, x in sources.items()}
        result = ctx.tape.evaluate_apart(ctx.result, sources)
        return None, *torch.autograd.grad(
            result, list(sources.values()), gradient, None, has_graph, allow_unused=True
        )


class Deferred(Tensor):
    value: Value

    def __new__(cls, value: Value) -> Self:
        fake = value.fake
        own: Any = Tensor._make_wrapper_subclass(
            cls, fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device
        )
        own.value = value
        return own

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        if name in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name in _LIKE_OTHER and not isinstance(args[0], Deferred):
            return func(*tree_map_only(Deferred, _of_same_shape, args), **kwargs)
        if (
            name == "register_hook"
            and (tape := args[0].value.tape)
            and _is_fsdps(args[1])
        ):
            return tape.before_backward.append(args[1])
        waiting = (x for x in tree_leaves((args, kwargs)) if isinstance(x, Deferred))
        if tape := next(filter(None, (x.value.tape for x in waiting)), None):
            with contextlib.suppress(CannotWait):
                return _record(tape, func, args, kwargs)
        # A compiled graph's results do not depend on each other, as autograd sees them.
        for own in tree_leaves(_differentiated(name, args, kwargs)):
            if isinstance(own, Deferred) and (tape := own.value.tape):
                with _outside_of_deferral():
                    tape.evaluate(is_whole=True)
        args, kwargs = resolved((args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # pyrefly: ignore [bad-override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Below autograd, where a value that is kept would lack its history."""

        def data(own: Deferred) -> Tensor:
            value = own.value
            if value.tape is None:
                return value.get().detach()
            if func._schema.is_mutable:
                raise RuntimeError(
                    f"{func} cannot write to logits that are not computed"
                )
            return value.tape.evaluate_apart(value.result, {}).detach()

        args, kwargs = tree_map_only(Deferred, data, (args, kwargs or {}))
        return func(*args, **kwargs)


def _differentiated(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The tensors whose own gradient a call asks for."""
    if name in ("register_hook", "retain_grad"):
        return args[0]
    return args[1:2] if name == "grad" else kwargs.get("inputs")


def _is_fsdps(hook: Any) -> bool:
    """It gathers a module's weights for backward, and passes the gradient on."""
    owner = type(getattr(hook, "__self__", None))
    return owner.__module__.startswith("torch.distributed.")


def _of_same_shape(own: Deferred) -> Tensor:
    return torch.empty((), dtype=own.dtype, device=own.device).expand(own.shape)


def _real(own: Deferred) -> Tensor:
    with _outside_of_deferral():
        return own.value.get()


def resolved(values: Any) -> Any:
    """With the real tensor in place of each ``Deferred``."""
    if not (found := [x.value for x in tree_leaves(values) if isinstance(x, Deferred)]):
        return values
    # The wide ones first, which compute the narrow ones with them.
    for value in found:
        if value.tape and value.tape.is_wide(value):
            with _outside_of_deferral():
                value.get()
    return tree_map_only(Deferred, _real, values)


def _record(tape: Tape, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = _name_of(func)
    if (
        not _may_wait()
        or saved_tensors_hooks() != tape.hooks
        or _NEED_THE_TENSOR.fullmatch(name)
    ):
        raise CannotWait
    target: Any = func
    if name in ("T", "mT"):
        func, target, args = getattr, getattr, (args[0], name)
    elif name == "__getitem__":
        func = target = operator.getitem
        args = args[0], _without_masks(args[1])
    elif func is getattr(Tensor, name, None):
        target = name
    elif not _COMPUTES.fullmatch(getattr(func, "__module__", None) or ""):
        raise CannotWait

    given: dict[Value, Deferred] = {}

    def operand(tensor: Tensor) -> Any:
        if isinstance(tensor, Deferred):
            if tensor.value.tape is tape:
                given[tensor.value] = tensor
                return tensor.value
            tensor = _real(tensor)
        if not _is_ordinary(tensor):
            raise CannotWait
        return tensor

    def wrapped(value: Value) -> Deferred:
        if value in given:
            return given[value]
        if not value.fake.requires_grad:
            return Deferred(value)
        with torch.enable_grad():
            return _Linked.apply(value, *tape.sources.values())

    result = tape.record(func, target, *tree_map_only(Tensor, operand, (args, kwargs)))
    return tree_map_only(Value, wrapped, result)


def _without_masks(index: Any) -> Any:
    """Fake tensors cannot tell how many elements a mask selects."""
    parts = []
    for part in index if isinstance(index, tuple) else (index,):
        is_mask = torch.is_tensor(part) and part.dtype == torch.bool and part.dim()
        parts += part.nonzero(as_tuple=True) if is_mask else [part]
    return tuple(parts)


def _is_head(func: Any, args: Sequence[Any]) -> bool:
    if len(args) < 2 or not (func is F.linear or any(func is x for x in _PRODUCTS)):
        return False
    left, right = args[:2]
    if not all(torch.is_tensor(x) and x.dim() > 1 for x in (left, right)):
        return False
    depth, columns = left.size(-1), right.size(-2 if func is F.linear else -1)
    # A step of generation has one row for each sequence, and samples from all of it.
    is_decoding = left.size(-2) == 1 and not torch.is_grad_enabled()
    return depth >= _LEAST_DEPTH and columns >= _WIDE * depth and not is_decoding


class Deferral(TorchFunctionMode):
    """Heads wait inside of ``scope()``."""

    def __init__(self, compiler: Compiler, unsharded: Callable[[], Any]) -> None:
        super().__init__()
        self._compiler, self._unsharded = compiler, unsharded
        self._tape: Tape | None = None
        self._hooks: Any = None
        # How many frames Dynamo had seen when a collection last freed no logits.
        self._frames_in_vain = -1

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """As it ends, all that can still be read is computed."""
        with contextlib.ExitStack() as stack:
            if _get_current_function_mode() is not self:
                self._hooks = saved_tensors_hooks()
                stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
                stack.callback(setattr, self, "_tape", None)
                stack.enter_context(self)
            yield
            self.finish()

    def finish(self) -> None:
        if tape := self._tape:
            # Logits that only garbage refers to, as after a compile, need not be made.
            frames = counters["frames"]["total"]
            if frames != self._frames_in_vain and any(map(tape.is_wide, tape.waiting)):
                gc.collect()
                if any(map(tape.is_wide, tape.waiting)):
                    self._frames_in_vain = frames
            with _outside_of_deferral():
                tape.evaluate(any(map(tape.is_wide, tape.waiting)))
            self._tape = None

    @contextlib.contextmanager
    def around_part(self, is_layer: bool) -> Iterator[None]:
        """A pass's loss is taken as the next pass begins, if its logits are gone."""
        tape = self._tape
        if is_layer and tape and not any(map(tape.is_wide, tape.waiting)):
            self.finish()
        with _outside_of_deferral():
            yield

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._before_write([group["params"] for group in optimizer.param_groups])

    def _before_write(self, written: Any) -> None:
        if self._tape and self._tape.waiting:
            tensors = (x for x in tree_leaves(written) if torch.is_tensor(x))
            self._tape.before_write(x for x in tensors if not isinstance(x, Deferred))

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        return self._run(func, args, kwargs)

    @torch.compiler.disable
    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._tape:
            writes = _WRITES.fullmatch(_name_of(func)) or kwargs.get("inplace")
            if writes or "out" in kwargs:
                self._before_write(args[0] if writes else kwargs["out"])
        if _is_head(func, args) and saved_tensors_hooks() == self._hooks:
            if not (self._tape and self._tape.waiting):
                self._tape = Tape(self._compiler, args[0].device, self._unsharded)
            with contextlib.suppress(CannotWait):
                result = _record(self._tape, func, args, kwargs)
                self._tape.head_numel = max(self._tape.head_numel, result.numel())
                return result
        return func(*args, **kwargs)


def _outside_of_deferral() -> contextlib.AbstractContextManager[Any]:
    """Dynamo would trace the mode, and guard on it."""
    is_inside = isinstance(_get_current_function_mode(), Deferral)
    return _pop_mode_temporarily() if is_inside else contextlib.nullcontext()
