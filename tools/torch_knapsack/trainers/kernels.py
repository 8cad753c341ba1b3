"""Sets aside those of the Hub's kernels that Inductor can write itself."""

import contextlib
import re
import types
from collections.abc import Iterable, Iterator

from torch import nn
from .shadow import replaced


# By the names that transformers gives to what the Hub replaces. The other kernels, such as
# a state-space model's scan, are far faster than their plain ops.
_ELEMENTWISE = re.compile(
    r"(RMS|Layer)Norm\w*|\w*(SiLU|GELU)\w*|rotary_pos_emb", re.IGNORECASE
)


def replaceable(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Those that ``kernelize`` may give such a kernel, with their stand-ins for functions."""
    every = (
        x
        for own in modules
        for x in (own, *vars(own).get("_kernel_funcs", {}).values())
    )
    return [
        module
        for module in every
        if _ELEMENTWISE.fullmatch(getattr(type(module), "kernel_layer_name", ""))
    ]


@contextlib.contextmanager
def plain_ops(modules: Iterable[nn.Module]) -> Iterator[None]:
    """A kernel would end a region of tiles, and all fusion around it."""
    with contextlib.ExitStack() as stack:
        for module in modules:
            if isinstance(vars(module).get("forward"), types.MethodType):
                plain = types.MethodType(type(module).forward, module)
                stack.enter_context(replaced(module, "forward", plain, yields=True))
        yield
