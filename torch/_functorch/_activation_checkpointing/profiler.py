"""The "profile" runtime estimator: time one node on the device that runs it."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily


def _zeros_like(fake: torch.Tensor) -> torch.Tensor:
    # Zeros are valid indices and draw nothing from the user's generator;
    # uninitialized memory can hold wild indices and slow denormals.
    size, stride = fake.shape, fake.stride()
    extent = 1 + sum(max(n - 1, 0) * step for n, step in zip(size, stride))
    storage = torch.zeros(extent, dtype=fake.dtype, device=fake.device)
    return storage.as_strided(size, stride)


def _share_out(ends: torch.Tensor, total: int, first: int, multiple: int = 1) -> None:
    steps = torch.arange(first, first + len(ends), device=ends.device)
    ends.copy_(steps * (total // multiple) // max(first + len(ends) - 1, 1) * multiple)
    ends[-1:] = total


def _even_out_groups(named: dict[str, Any]) -> None:
    """Offsets say how much work an op does, and zeros would say none."""
    for name, ends in named.items():
        if not isinstance(ends, torch.Tensor):
            continue
        if name == "offs":
            left, right = named["self"], named["mat2"]
            split = right.shape[-1] if left.dim() == 3 else left.shape[right.dim() - 3]
            # Its kernels want each group to start at a multiple of 16 bytes.
            _share_out(ends, split, first=1, multiple=16)
        elif name.startswith(("cum_seq_", "cu_seqlens_")) and ends.dim() == 1:
            tokens = named["query" if name.endswith("q") else "key"].shape[-3]
            _share_out(ends, tokens, first=0)


def real_arguments(target: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Valid arguments for ``target``, with real tensors shaped like those given."""
    args, kwargs = pytree.tree_map_only(torch.Tensor, _zeros_like, (args, kwargs))
    if getattr(target, "namespace", None) == "aten":
        names = (argument.name for argument in target._schema.arguments)
        _even_out_groups({**dict(zip(names, args)), **kwargs})
    return args, kwargs


def profile_node(
    node: fx.Node, static_value: Callable[[fx.Node], Any], benchmarker: Any
) -> float:
    """
    Return the milliseconds that ``node`` takes on real tensors of its shapes.

    ``static_value`` gives an argument's example value, free of symbolic sizes.
    """

    def example(arg: fx.Node) -> Any:
        if arg.op == "get_attr" and not isinstance(arg.meta.get("val"), torch.Tensor):
            return operator.attrgetter(str(arg.target))(node.graph.owning_module)
        return static_value(arg)

    target: Any = node.target
    examples = fx.map_arg((node.args, node.kwargs), example)
    with unset_fake_temporarily(), torch.no_grad():
        args, kwargs = real_arguments(target, *examples)
        on_cpu = all(
            leaf.device.type == "cpu"
            for leaf in pytree.tree_leaves((args, kwargs, node.meta.get("val")))
            if isinstance(leaf, torch.Tensor)
        )
        benchmark = benchmarker.benchmark_cpu if on_cpu else benchmarker.benchmark_gpu
        return benchmark(lambda: target(*args, **kwargs))
