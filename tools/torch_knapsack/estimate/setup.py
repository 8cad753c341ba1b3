"""What can differ between two training steps of one model."""

from dataclasses import dataclass
from typing import Protocol

from activation_benchmark.arms import Step

import torch
from torch_knapsack.errors import ToolError
from .dry.tensors import FakeWorld


class EstimateError(ToolError, ValueError):
    """The question has no answer as it was put."""

    exit_status = 2


@dataclass(frozen=True)
class Setup:
    """Its fields have the names of ``estimate``'s arguments."""

    batch_size: int | None
    seq_len: int | None
    # None leaves the model as it is made.
    dtype: torch.dtype | None
    autocast: torch.dtype | None
    optimizer: str
    accumulate: int
    lora: int | None
    lora_modules: tuple[str, ...]
    load_in_4bit: bool
    cards: int
    host: int | None
    compile: str


class Source(Protocol):
    """Where a model and its batch come from."""

    name: str
    # The longest sequence that the model takes, if there is one.
    positions: int | None
    notes: list[str]

    def complete(self, setup: Setup) -> Setup:
        """With its own defaults for what was not given."""

    def build(self, world: FakeWorld, setup: Setup) -> Step: ...
