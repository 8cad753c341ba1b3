"""What is known of a whole model without running it."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import nn, Tensor
from .adapters import linear_layers


class Weights(NamedTuple):
    nbytes: int = 0
    elements: int = 0

    @classmethod
    def of(cls, tensors: Iterable[Tensor]) -> "Weights":
        each = dict.fromkeys(tensors)
        return cls(sum(x.nbytes for x in each), sum(x.numel() for x in each))


class Anatomy(NamedTuple):
    weights: Weights
    trained: Weights
    # Of those in 16 bits: the frozen, and the trained.
    narrow: tuple[Weights, Weights]
    # The trained embeddings, and the weights that could be quantized.
    embeddings: Weights
    linear: Weights
    # The largest layer's, and those of no layer with the part of them that trains.
    layer_bytes: int
    outside_bytes: tuple[int, int]
    # The paths of the lists that hold its layers.
    stacks: list[str]
    lora_targets: str | list[str]
    # Whether a sample's result depends on the others of its batch.
    mixes_samples: bool
    trained_tensors: int

    @classmethod
    def of(
        cls, model: nn.Module, layers: list[nn.Module], lora_targets: Any
    ) -> "Anatomy":
        weights, modules = list(model.parameters()), dict(model.named_modules())
        inside, kept = {x for layer in layers for x in layer.parameters()}, set(layers)
        outside = [x for x in weights if x not in inside]
        narrow = [x for x in weights if x.element_size() == 2]
        tables = (x.weight for x in modules.values() if isinstance(x, nn.Embedding))
        paths = (path.rpartition(".")[0] for path, x in modules.items() if x in kept)
        return cls(
            Weights.of(weights),
            Weights.of(_trained(weights)),
            (
                Weights.of(x for x in narrow if not x.requires_grad),
                Weights.of(_trained(narrow)),
            ),
            Weights.of(_trained(tables)),
            Weights.of(x.weight for x in linear_layers(model).values()),
            max((Weights.of(layer.parameters()).nbytes for layer in layers), default=0),
            (Weights.of(outside).nbytes, Weights.of(_trained(outside)).nbytes),
            list(dict.fromkeys(paths)),
            lora_targets,
            any(
                isinstance(x, nn.modules.batchnorm._BatchNorm) for x in modules.values()
            ),
            sum(x.requires_grad for x in weights),
        )


def _trained(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    return (x for x in tensors if x.requires_grad)
