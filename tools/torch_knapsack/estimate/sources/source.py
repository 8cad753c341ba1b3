"""What every source of a step has."""

import abc
from typing import NamedTuple

from activation_benchmark.arms import Step

from ..dry.tensors import FakeWorld
from ..quantized import Quantization
from ..setup import EstimateError, Setup


class Lines(NamedTuple):
    """Its part of the script that trains the step."""

    # They bind ``model``.
    loading: list[str]
    # What the loader gives, in words.
    batch: str
    # That of ``LossByLayer``, which gets the model's output.
    loss_fn: str | None = None
    arguments: str = "**batch"
    imports: tuple[str, ...] = ()


class Source(abc.ABC):
    # The longest sequence that the model takes, if there is one.
    positions: int | None = None
    # The folder or repository of an adapter that trains on the model.
    adapter: str | None = None
    # How its checkpoint stores the weights that stay quantized.
    quantization: Quantization | None = None
    # Whether Trainer takes it, and whether TRL's trainers do.
    has_trainer = has_trl = False
    # Whether a step's size is its number of tokens.
    counts_tokens = True

    def __init__(self, name: str) -> None:
        self.name = name
        self.notes: list[str] = []

    @abc.abstractmethod
    def complete(self, setup: Setup) -> Setup:
        """With its own defaults for what was not given."""

    @abc.abstractmethod
    def build(self, world: FakeWorld, setup: Setup) -> Step: ...

    @abc.abstractmethod
    def lines(self, setup: Setup) -> Lines: ...

    def refuse(self, setup: Setup, reason: str, *names: str) -> None:
        for name in names:
            if getattr(setup, name):
                option = name.replace("_", "-")
                raise EstimateError(f"--{option}: {self.name} {reason}")
