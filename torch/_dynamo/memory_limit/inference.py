"""
Compiles the graphs that run without gradients inside a limit: an evaluation, a teacher,
a reference policy.

They take no part in the allocation. Their tiles recompute nothing, so each is simply
held to a small share of the limit, which leaves the rest to the graphs that train.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TYPE_CHECKING

from torch._functorch import config
from torch._functorch._activation_checkpointing import cache
from torch._functorch._activation_checkpointing.inference import fit_forward, planned_by
from torch._inductor import generated_memory
from torch._inductor.activation_memory import InductorModel
from torch._inductor.graph import GraphLowering
from .growth import Growth


if TYPE_CHECKING:
    from collections.abc import Callable

    import torch
    from torch import fx
    from torch._dynamo.compile_scope import Compiler
    from .graphs import Sizes


# Shares of the limit: that which a graph may take, and that which is not worth a tile.
_GOAL, _NEGLIGIBLE = 0.04, 0.005
# A dynamic graph is planned again when it would take so many times more.
_GROWTH = 2


@dataclass(eq=False)
class InferenceCode:
    sizes: Sizes
    goal_bytes: int
    # The predicted peak at ``sizes``, and what that becomes at others.
    nbytes: int
    growth: Growth
    # Whether other code has had to be made for larger sizes.
    is_outgrown: bool = False

    def bytes_at(self, sizes: Sizes) -> int:
        return int(self.nbytes * self.growth.factor(self.sizes, sizes))

    def serves(self, sizes: Sizes, free_bytes: int) -> bool:
        most_bytes = min(_GROWTH * max(self.goal_bytes, self.nbytes), free_bytes)
        fits = self.bytes_at(sizes) <= max(most_bytes, self.nbytes)
        self.is_outgrown |= not fits
        return fits


def compile_inference(
    compiler: Compiler,
    gm: fx.GraphModule,
    inputs: list[Any],
    key: str,
    symbols: tuple[Any, ...],
    sizes: Sizes,
    device: torch.device,
    limit_bytes: int,
    note_cudagraphs: Callable[[], None],
) -> tuple[Callable[..., Any], InferenceCode]:
    token = cache.key_of("inference growth", key, sizes, limit_bytes)
    # If the code comes from AOTAutograd's cache, nothing is planned.
    nbytes, growth = cache.load(token) or (0, Growth.of(gm.graph, symbols))
    code = InferenceCode(sizes, int(_GOAL * limit_bytes), nbytes, growth)

    def plan(module: fx.GraphModule) -> None:
        if getattr(compiler, "__name__", None) == "inductor":
            channels_last = GraphLowering.decide_layout_opt(module, is_inference=True)
            InductorModel(channels_last).attach(module)
        negligible_bytes = int(_NEGLIGIBLE * limit_bytes)
        code.growth = Growth.of(module.graph, symbols)
        code.nbytes = fit_forward(module, code.goal_bytes, negligible_bytes)
        cache.store(token, (code.nbytes, code.growth))

    def learn(rise_bytes: int, is_backward: bool) -> None:
        code.nbytes = max(code.nbytes, rise_bytes)

    observer = generated_memory.Observer(
        device, sizes, lambda _: 0, learn, note_cudagraphs
    )
    with (
        config.patch(activation_memory_plan_token=token),
        planned_by(plan),
        generated_memory.observed_by(observer),
    ):
        return compiler(gm, inputs), code
