"""Lets the ranks of a job take each decision together."""

from typing import Any

import torch
import torch.distributed as dist


class Ranks:
    """Every method is a collective, and so is the constructor."""

    def __init__(self) -> None:
        # A group of its own keeps these calls apart from the model's, and off the device.
        self._group: Any = None
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            if dist.get_backend() != "fake":
                self._group = dist.new_group(backend="gloo")

    def any(self, *flags: bool) -> list[bool]:
        if self._group is None:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.uint8, device="cpu")
        dist.all_reduce(votes, dist.ReduceOp.MAX, self._group)
        return list(map(bool, votes.tolist()))

    def gather(self, value: Any) -> list[Any]:
        if self._group is None:
            return [value]
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value, self._group)
        return values
