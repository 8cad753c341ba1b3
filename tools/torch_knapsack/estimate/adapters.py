"""Freezes a model, quantizes it if asked, and gives it PEFT's adapters."""

import warnings
from typing import Any

from activation_benchmark.arms import find_head, Step

from torch import nn
from torch_knapsack.errors import require
from torch_knapsack.trainers.layers import layers_of
from .dry.tensors import FakeWorld
from .quantized import NF4, quantize
from .setup import EstimateError, Setup
from .sources import Source
from .sources.files import in_full


def check_adapters(source: Source, setup: Setup) -> None:
    if source.adapter:
        source.refuse(setup, "is an adapter already", "lora", "lora_modules")
    if source.quantization:
        source.refuse(setup, "is quantized already", "load_in_4bit")
    needs = {
        "--lora-modules": setup.lora_modules,
        "--load-in-4bit": setup.load_in_4bit,
        f"{source.name} has quantized weights, which cannot be trained. It": source.quantization,
    }
    for what, applies in needs.items():
        if applies and not (setup.lora or source.adapter):
            raise EstimateError(f"{what} needs --lora, such as --lora 16")


def linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """Those inside its layers, by their paths."""
    inside = {x for layer in layers_of(model) or [model] for x in layer.modules()}
    modules = model.named_modules()
    return {path: x for path, x in modules if type(x) is nn.Linear and x in inside}


def lora_targets(model: nn.Module, setup: Setup) -> str | list[str]:
    """PEFT finds the head of a library's model by itself, and leaves that out."""
    if setup.lora_modules or not hasattr(model, "config"):
        return list(setup.lora_modules or linear_layers(model))
    return "all-linear"


def _stored_config(name: str) -> Any:
    import peft

    try:
        config: Any = peft.PeftConfig.from_pretrained(name)
    except Exception as error:
        raise EstimateError(
            f"cannot read the adapter {name}: {in_full(error)}"
        ) from error
    config.inference_mode = False
    return config


def with_adapters(world: FakeWorld, step: Step, source: Source, setup: Setup) -> Step:
    require("peft", "An adapter", EstimateError)
    import peft

    linear = linear_layers(step.model)
    if source.adapter:
        config = _stored_config(source.adapter)
    else:
        targets = lora_targets(step.model, setup)
        config = peft.LoraConfig(r=setup.lora or 0, target_modules=targets)
    if hasattr(config, "init_lora_weights"):
        config.init_lora_weights = False  # Some ways need the weights' values.
    with world.building(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out|.*base_model_name_or_path")
        try:
            model = peft.get_peft_model(step.model, config)
        except ValueError as error:
            raise EstimateError(f"{source.adapter or '--lora'}: {error}") from error
        if how := NF4 if setup.load_in_4bit else source.quantization:
            for path, module in linear.items():
                if not any(f".{x}." in f".{path}." for x in how.skipped):
                    quantize(module, how)
    return step._replace(model=model, head=find_head(model))
