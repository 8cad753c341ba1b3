"""Finds a model's layers, and the other modules that are each worth a graph."""

from collections.abc import Iterator

from torch import nn


# A projection with so many outputs for each input may be a head.
_WIDE = 2


def _can_be_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _weights(module: nn.Module) -> int:
    return sum(x.numel() for x in module.parameters())


def _is_block(module: nn.Module) -> bool:
    """A lone projection or convolution has nothing to recompute."""
    return _can_be_called(module) and any(map(_weights, module.children()))


def layers_of(module: nn.Module) -> list[nn.Module]:
    """The blocks in its outermost lists, and in sequences of one kind of block."""
    members = list(module.children())
    is_stack = isinstance(module, (nn.ModuleList, nn.ModuleDict)) or (
        isinstance(module, nn.Sequential)
        and len(members) > 1
        and len(set(map(type, members))) == 1
    )
    return [
        layer
        for member in members
        for layer in ([member] if is_stack and _is_block(member) else layers_of(member))
    ]


def _may_be_head(module: nn.Module) -> bool:
    return (
        isinstance(module, nn.Linear)
        and module.out_features >= _WIDE * module.in_features
    )


def _outside(module: nn.Module, layers: set[nn.Module]) -> Iterator[nn.Module]:
    if module not in layers:
        yield module
        for child in module.children():
            yield from _outside(child, layers)


def has_head(model: nn.Module, layers: set[nn.Module]) -> bool:
    return any(map(_may_be_head, _outside(model, layers)))


def is_made_of(model: nn.Module, layers: set[nn.Module]) -> bool:
    """Whether they hold most of its weights, apart from tables and heads."""
    outside = sum(
        weight.numel()
        for module in _outside(model, layers)
        if not (isinstance(module, nn.Embedding) or _may_be_head(module))
        for weight in module.parameters(recurse=False)
    )
    return sum(map(_weights, layers)) > outside


def other_parts(module: nn.Module, layers: set[nn.Module]) -> Iterator[nn.Module]:
    """The outermost modules that have weights, and hold no layer and no head."""
    for child in module.children():
        # These save nothing but their inputs.
        if child in layers or isinstance(child, (nn.Embedding, nn.Linear)):
            continue
        if not _can_be_called(child) or any(
            x in layers or _may_be_head(x) for x in child.modules()
        ):
            yield from other_parts(child, layers)
        elif _weights(child):
            yield child


def kind_of(module: nn.Module) -> str:
    """Modules of one kind mostly share a graph."""
    classes = [type(x).__qualname__ for x in module.modules()]
    weights = [(*x.shape, x.requires_grad) for x in module.parameters()]
    return repr((classes, weights))


def moves_weights(module: nn.Module) -> bool:
    """Accelerate's and diffusers' hooks offload or cast them around each forward."""
    return any(
        getattr(getattr(x, "_hf_hook", None), "offload", False)
        or any(
            "offload" in name or "casting" in name
            for name in getattr(getattr(x, "_diffusers_hook", None), "hooks", ())
        )
        for x in module.modules()
    )
