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
        args, kwargs = pytree.tree_map_only(torch.Tensor, _zeros_like, examples)
        on_cpu = all(
            leaf.device.type == "cpu"
            for leaf in pytree.tree_leaves((args, kwargs, node.meta.get("val")))
            if isinstance(leaf, torch.Tensor)
        )
        benchmark = benchmarker.benchmark_cpu if on_cpu else benchmarker.benchmark_gpu
        return benchmark(lambda: target(*args, **kwargs))
