"""
Lets backward draw a random op's numbers again, from the generator's state.

In the joint graph such an op is two nodes: a draw that gives only the state, and a
pure replay that gives the values. A plan may then save either. Once the graph is cut,
forward's replay is folded into its draw, so that forward draws once, as it always did.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import fx
from torch._higher_order_ops.generator_replay import run_with_generators
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch.utils._python_dispatch import _disable_current_modes
from ..analysis.flops import is_costly
from ..analysis.values import get_argument
from ..compat import size_hint
from .recompute_rules import draws_random_numbers
from .rewrites import add_draw


# The values must be this many times the size of the state.
_LEAST_GAIN = 4
_STATE_POSITION: dict[object, int] = {run_with_rng_state: 0, run_with_generators: -1}


def _state_like(result: Any) -> torch.Tensor:
    # Philox has a seed and an offset. Asking would start CUDA.
    with _disable_current_modes():
        nbytes = 16 if result.is_cuda else torch.get_rng_state().numel()
    with result.fake_mode:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")


def make_replayable(node: fx.Node) -> bool:
    """Split ``node`` into draw and replay if that can spare memory. Say whether."""
    op = node.target
    if (
        not isinstance(op, torch._ops.OpOverload)
        or op.namespace != "aten"
        or op._schema.is_mutable
        or not draws_random_numbers(node)
        or is_costly(node)
        or get_argument(node, "generator") is not None
        # The user's policy decides, and the partitioner replays what it recomputes.
        or "recompute" in node.meta
    ):
        return False
    results = list(filter(torch.is_tensor, pytree.tree_leaves(node.meta["val"])))
    if results[0].device.type not in ("cpu", "cuda"):
        return False
    state_val = _state_like(results[0])
    nbytes = sum(size_hint(r.numel()) * r.element_size() for r in results)
    if nbytes < _LEAST_GAIN * state_val.numel():
        return False

    args = op, *node.args
    state = add_draw(node, run_and_save_rng_state, args, state_val)
    node.target, node.args = run_with_rng_state, (state, *args)
    return True


def fold_replays(forward: fx.Graph) -> bool:
    """Let each draw in ``forward`` give its values too. Say whether there was one."""
    folded = False
    for replay in [node for node in forward.nodes if node.target in _STATE_POSITION]:
        state = replay.args[_STATE_POSITION[replay.target]]
        if state.target is not operator.getitem:
            continue
        draw, folded = state.args[0], True
        no_kwargs: dict[str, fx.node.Argument] = {}
        replay.target, replay.args = operator.getitem, (draw, 1)
        replay.kwargs = no_kwargs
        draw.append(replay)
        if not state.users:  # Backward has the values.
            forward.erase_node(state)
            draw.target, draw.args, draw.meta = draw.args[0], draw.args[1:], replay.meta
            replay.replace_all_uses_with(draw)
            forward.erase_node(replay)
    return folded
