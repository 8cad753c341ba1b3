"""The "profile" runtime estimator: time one node on the device that runs it."""

import operator
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import optimization_hint


def _materialize(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        size, stride = pytree.tree_map(
            _materialize, (tuple(value.shape), value.stride())
        )
        # Zeros are valid indices and draw nothing from the user's generator;
        # uninitialized memory can hold wild indices and slow denormals.
        extent = 1 + sum(max(n - 1, 0) * step for n, step in zip(size, stride))
        storage = torch.zeros(extent, dtype=value.dtype, device=value.device)
        return storage.as_strided(size, stride)
    if isinstance(value, torch.SymInt):
        return optimization_hint(value, fallback=4096)
    if isinstance(value, torch.SymFloat):
        return 1.0
    if isinstance(value, torch.SymBool):
        return True
    return value


def profile_node(node: fx.Node) -> float:
    """Return the milliseconds that ``node`` takes on real tensors of its shapes."""
    from torch._inductor.runtime.benchmarking import benchmarker

    def real_value(arg: fx.Node) -> Any:
        if arg.op == "get_attr" and not isinstance(arg.meta.get("val"), torch.Tensor):
            return operator.attrgetter(str(arg.target))(node.graph.owning_module)
        return pytree.tree_map(_materialize, arg.meta["val"])

    target: Any = node.target
    with unset_fake_temporarily(), torch.no_grad():
        args: Any = fx.map_arg(node.args, real_value)
        kwargs: Any = fx.map_arg(node.kwargs, real_value)
        on_cpu = all(
            leaf.device.type == "cpu"
            for leaf in pytree.tree_leaves((args, kwargs, node.meta.get("val")))
            if isinstance(leaf, torch.Tensor)
        )
        benchmark = benchmarker.benchmark_cpu if on_cpu else benchmarker.benchmark_gpu
        return benchmark(lambda: target(*args, **kwargs))
