"""The optimizers that a step can have, by Trainer's names where it has them."""

import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch_knapsack.errors import require
from .setup import EstimateError


class Optimizer(NamedTuple):
    path: str
    options: Mapping[str, Any] = {}
    # Its state for each weight: tensors of the weight's dtype, and bytes for each element.
    copies: int = 0
    element_bytes: int = 0

    @property
    def package(self) -> str:
        return self.path.partition(".")[0]

    @property
    def is_8bit(self) -> bool:
        return self.package == "bitsandbytes"

    def state_bytes(self, weight_bytes: int, elements: int) -> int:
        return self.copies * weight_bytes + self.element_bytes * elements

    def make(self, weights: list[Any]) -> torch.optim.Optimizer:
        require(self.package, "--optimizer", EstimateError)
        module, _, name = self.path.rpartition(".")
        # Paged state is the card's too, unless the driver finds no room for it.
        kind = getattr(importlib.import_module(module), name.removeprefix("Paged"))
        return kind(weights, **self.options)


_ADAMW = "torch.optim.AdamW"
_FUSED = Optimizer(_ADAMW, {"fused": True}, copies=2)
# CUDA's default, which a stand-in for its tensors would not get.
_FOREACH = Optimizer(_ADAMW, {"foreach": True}, copies=2)
_ADAMW_8BIT = Optimizer("bitsandbytes.optim.AdamW8bit", element_bytes=2)

OPTIMIZERS = {
    "adamw": _FUSED,
    "adamw_torch_fused": _FUSED,
    "adamw-foreach": _FOREACH,
    "adamw_torch": _FOREACH,
    "adamw_8bit": _ADAMW_8BIT,
    "adamw_bnb_8bit": _ADAMW_8BIT,
    "paged_adamw_8bit": _ADAMW_8BIT._replace(path="bitsandbytes.optim.PagedAdamW8bit"),
    "lion_8bit": Optimizer("bitsandbytes.optim.Lion8bit", element_bytes=1),
    "paged_lion_8bit": Optimizer("bitsandbytes.optim.PagedLion8bit", element_bytes=1),
    "ademamix_8bit": Optimizer("bitsandbytes.optim.AdEMAMix8bit", element_bytes=3),
    "rmsprop_bnb_8bit": Optimizer("bitsandbytes.optim.RMSprop8bit", element_bytes=1),
    "adafactor": Optimizer(
        "transformers.optimization.Adafactor",
        {"lr": 1e-3, "scale_parameter": False, "relative_step": False},
    ),
    "sgd": Optimizer("torch.optim.SGD", {"foreach": True}),
    "sgd-momentum": Optimizer("torch.optim.SGD", {"momentum": 0.9, "foreach": True}, 1),
}
