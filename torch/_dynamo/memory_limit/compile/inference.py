"""
Compiles the graphs that run without gradients inside a limit: an evaluation, a teacher,
a reference policy.

They take no part in the allocation. Their tiles recompute nothing, so each is simply
held to a small share of the limit, which leaves the rest to the graphs that train.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TYPE_CHECKING

from torch._functorch import config
from torch._functorch._activation_checkpointing import cache
from torch._functorch._activation_checkpointing.compat import assuming_sizes
from torch._functorch._activation_checkpointing.inference import fit_forward, planned_by
from torch._inductor import generated_memory
from torch._inductor.activation_memory import InductorModel
from torch._inductor.graph import GraphLowering
from ..plan.growth import Growth
from .support import check_for_inductor


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import fx
    from ..plan.guess import Outlook
    from ..trace.points import Sizes
    from .program import Program


# Shares of the limit: that which a graph may take, and that which is not worth a tile.
_GOAL, _NEGLIGIBLE = 0.04, 0.005
# A dynamic graph is planned again when it would take so many times more.
_GROWTH = 2


class InferenceCode(NamedTuple):
    run: Callable[..., Any]
    sizes: Sizes
    goal_bytes: int
    # The predicted peak at ``sizes``, and what that becomes at others.
    nbytes: int
    growth: Growth
    had_cudagraphs: bool

    def bytes_at(self, sizes: Sizes) -> int:
        return int(self.nbytes * self.growth.factor(self.sizes, sizes))

    def serves(self, sizes: Sizes, free_bytes: int) -> bool:
        most_bytes = min(_GROWTH * max(self.goal_bytes, self.nbytes), free_bytes)
        return self.bytes_at(sizes) <= max(most_bytes, self.nbytes)


def compile_inference(program: Program, sizes: Sizes, now: Outlook) -> InferenceCode:
    gm, limit_bytes = program.parts[0].module, now.limits.nbytes
    token = cache.key_of("inference growth", program.key, sizes, limit_bytes)
    # If the code comes from AOTAutograd's cache, nothing is planned.
    nbytes, growth = cache.load(token) or (0, Growth.of(gm.graph, program.symbols))
    goal_bytes, is_inductor, had_cudagraphs = int(_GOAL * limit_bytes), False, False

    def on_start(has_cudagraphs: bool) -> None:
        nonlocal is_inductor, had_cudagraphs
        check_for_inductor(gm)
        is_inductor, had_cudagraphs = True, had_cudagraphs or has_cudagraphs

    def plan(module: fx.GraphModule) -> None:
        nonlocal nbytes, growth
        if is_inductor:
            channels_last = GraphLowering.decide_layout_opt(module, is_inference=True)
            InductorModel(channels_last).attach(module)
        growth = Growth.of(module.graph, program.symbols)
        nbytes = fit_forward(module, goal_bytes, int(_NEGLIGIBLE * limit_bytes))
        cache.store(token, (nbytes, growth))

    def learn(rise_bytes: int, is_backward: bool) -> None:
        nonlocal nbytes
        nbytes = max(nbytes, rise_bytes)

    observer = generated_memory.Observer(
        now.device, sizes, lambda _: 0, learn, on_start
    )
    with (
        program.compiling(),
        config.patch(activation_memory_plan_token=token),
        assuming_sizes(dict(zip(program.symbols, sizes))),
        planned_by(plan),
        generated_memory.observed_by(observer),
    ):
        run = program.compile(0)
    return InferenceCode(run, sizes, goal_bytes, nbytes, growth, had_cudagraphs)
