"""Released import path. See ``activation_memory.py``."""

from torch import fx
from torch._inductor.activation_memory import (
    InductorModel,
    PlannedOrder,
    would_delay_planned_op,
)


__all__ = ["keep_planned_order", "PlannedOrder", "would_delay_planned_op"]


def keep_planned_order(joint_graph: fx.Graph) -> None:
    InductorModel(channels_last=False).keep_order(joint_graph)
