"""What can differ between two training steps of one model, and how far."""

from dataclasses import dataclass

import torch
from torch_knapsack.errors import ToolError
from .dry.tensors import MOST_VALUES


MOST_LAYERS, MOST_CARDS = 1024, 16384
# In one batch on one card. Eager code must be able to read them, also once they are padded.
MOST_TOKENS = MOST_VALUES // 2


class EstimateError(ToolError, ValueError):
    """The question has no answer as it was put."""

    exit_status = 2


@dataclass(frozen=True)
class Setup:
    """Its fields have the names of ``estimate``'s arguments."""

    batch_size: int | None
    seq_len: int | None
    # The height and the width, in pixels.
    image_size: tuple[int, int] | None
    images: int | None
    frames: int | None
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

    @property
    def samples(self) -> int:
        """Those of one step of the optimizer, on all cards."""
        return (self.batch_size or 1) * self.accumulate * self.cards


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def check_tokens(count: int, what: str) -> None:
    if count > MOST_TOKENS:
        raise EstimateError(
            f"a batch of {what} has {count:,} tokens, and the most that is estimated on one "
            f"card is {MOST_TOKENS:,}. Take a smaller one, and --accumulate."
        )


def check_layers(count: int, where: str, least: int = 1) -> None:
    if not least <= count <= MOST_LAYERS:
        raise EstimateError(
            f"{where} is {count:,}. A model is estimated with {least} to {MOST_LAYERS:,} layers."
        )
