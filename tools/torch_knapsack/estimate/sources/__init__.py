"""
Where a model and its batch come from.

    files.py      the JSON files of a folder, or of a repository on the Hub
    hf.py         a model of Transformers, also by way of an adapter's folder
    images.py     the images in a batch of text
    diffusion.py  a model of diffusers
    function.py   a user's own step
"""

import os
from pathlib import Path
from typing import Any

import torch
from torch_knapsack.errors import require
from ..setup import EstimateError
from .files import Repository
from .function import FromFunction
from .source import Source


__all__ = ["find_source", "Source"]


def find_source(model: Any, trust_remote_code: bool) -> Source:
    if callable(model) and not isinstance(model, torch.nn.Module):
        return FromFunction(model)
    if not isinstance(model, (str, os.PathLike)):
        raise EstimateError(
            "the model must be a name, a folder, or a function that makes the step, not "
            f"{type(model).__name__}"
        )
    name = str(model).strip()
    if ":" in name and "://" not in name and not Path(name).exists():
        return FromFunction(name)
    base = repository = Repository(name)
    adapter = repository.read("adapter_config.json")
    if adapter is not None and repository.config is None:
        base = _base_of(repository, adapter)
    source = _from_files(base, trust_remote_code)
    if adapter is not None:
        source.name, source.adapter = repository.name, repository.name
    return source


def _base_of(repository: Repository, adapter: dict[str, Any]) -> Repository:
    if not (name := adapter.get("base_model_name_or_path")):
        raise EstimateError(
            f"the adapter {repository.name} has no base_model_name_or_path"
        )
    try:
        return Repository(name)
    except EstimateError as error:
        raise EstimateError(f"the base model of {repository.name}: {error}") from error


def _from_files(repository: Repository, trust_remote_code: bool) -> Source:
    config = repository.config
    if config is not None and "_class_name" not in config:
        require("transformers", "A model from Hugging Face", EstimateError)
        from .hf import FromConfig

        return FromConfig(repository, trust_remote_code)
    if config is None and repository.read("model_index.json") is None:
        raise repository.lacks("config.json, adapter_config.json or model_index.json")
    require("diffusers", "A diffusion model", EstimateError)
    from .diffusion import FromDiffusers

    return FromDiffusers(repository)
