"""Keeps DDP from coming between a model's logits and their loss."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from .planned import PlannedModel
from .shadow import replaced


def inside_ddp(
    ddp: DistributedDataParallel,
    planned: PlannedModel,
    loss: Callable[[nn.Module], Any],
) -> Any:
    """``loss`` of the model, with DDP's forward around all of it if that is needed."""
    # To find unused parameters, DDP copies all that a model returns.
    copies = ddp.find_unused_parameters or ddp.static_graph
    if planned.has_layers and not (copies and planned.has_head):
        return loss(ddp)

    def loss_as_forward(_: None) -> Any:
        stack.close()
        with replaced(ddp, "forward", ddp.module):
            # Dynamo breaks a graph at DDP.
            return loss(ddp if planned.has_layers else ddp.module)

    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(ddp.module, "forward", loss_as_forward))
        return ddp(None)  # With device_ids, it needs an argument.
