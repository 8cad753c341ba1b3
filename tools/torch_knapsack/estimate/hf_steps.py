"""The training step of a Hugging Face model, of which only the configuration is read."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from activation_benchmark.arms import find_head, Step
from huggingface_hub import errors as hub_errors
from transformers.models.auto import modeling_auto

import torch
from torch_knapsack.by_layer import own_loss
from .dry.tensors import FakeWorld
from .setup import EstimateError, Setup


_DEFAULT_TOKENS = 2048
_DEFAULT_PIXELS = 224


class _Task(NamedTuple):
    loader: str
    mapping: str
    labels_each_token: bool = True
    reads_images: bool = False


# A model that names none of them as its architecture has the first that it can.
_TASKS = (
    _Task("AutoModelForSeq2SeqLM", "SEQ_TO_SEQ_CAUSAL_LM"),
    _Task("AutoModelForMaskedLM", "MASKED_LM"),
    _Task("AutoModelForCausalLM", "CAUSAL_LM"),
    _Task("AutoModelForImageTextToText", "IMAGE_TEXT_TO_TEXT"),
    _Task("AutoModelForImageClassification", "IMAGE_CLASSIFICATION", False, True),
    _Task("AutoModelForSequenceClassification", "SEQUENCE_CLASSIFICATION", False),
    _Task("AutoModelForTokenClassification", "TOKEN_CLASSIFICATION"),
)


def _why_unread(name: str, error: BaseException) -> str:
    cause, reason = error.__cause__, str(error).strip().partition("\n")[0]
    if isinstance(cause, hub_errors.GatedRepoError):
        return (
            f"{name} is gated. Accept its terms on the Hub and run `hf auth login`, or "
            "give a folder that holds its config.json."
        )
    if isinstance(cause, hub_errors.RepositoryNotFoundError):
        return (
            f"there is no folder {name}, and the Hub has no such model. If it is "
            "private, run `hf auth login`."
        )
    if "trust_remote_code" in str(error):
        return (
            f"{name} is defined by code in its repository, which was not run. If you "
            "trust that code, pass --trust-remote-code."
        )
    if Path(name).exists():
        return f"cannot read the configuration of {name}: {reason}"
    while error.__cause__ and not isinstance(error, hub_errors.HfHubHTTPError):
        error = error.__cause__
    reason = str(error).strip().partition("\n")[0]
    return (
        f"there is no folder {name}, and the Hub did not give that model. It may be "
        f"misspelt, gated or private, or the Hub out of reach: {reason}"
    )


def _read_config(name: str, trust_remote_code: bool) -> Any:
    path = Path(name).expanduser()
    if path.is_dir() and not (path / "config.json").is_file():
        raise EstimateError(f"the folder {name} has no config.json")
    if path.suffix == ".py":
        raise EstimateError(f"name the function too, as in {path.stem}:make_step")
    if not path.exists() and name.startswith((".", "/", "~")):
        raise EstimateError(f"there is no folder {name}")
    try:
        return transformers.AutoConfig.from_pretrained(
            path if path.exists() else name, trust_remote_code=trust_remote_code
        )
    except Exception as error:
        raise EstimateError(_why_unread(name, error)) from error


def _task_of(config: Any, trust_remote_code: bool) -> _Task | None:
    named, possible = set(config.architectures or ()), []
    for task in _TASKS:
        mapping = getattr(modeling_auto, f"MODEL_FOR_{task.mapping}_MAPPING_NAMES")
        classes = mapping.get(config.model_type, ())
        if named & ({classes} if isinstance(classes, str) else set(classes)):
            return task
        if (
            classes
            or trust_remote_code
            and task.loader in vars(config).get("auto_map", ())
        ):
            possible.append(task)
    # The decoder of an encoder-decoder is a causal model too, but is only half of it.
    is_half = config.is_encoder_decoder and _TASKS[0] not in possible
    return None if is_half else next(iter(possible), None)


def _positions(config: Any) -> int | None:
    positions = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if positions and rope.get("rope_type") == "yarn":
        original = rope.get("original_max_position_embeddings") or positions
        return max(positions, int(original * (rope.get("factor") or 1)))
    return positions if positions and positions > 0 else None


class FromConfig:
    """Its rows are full, with no padding, and every token has a label."""

    def __init__(self, name: str, trust_remote_code: bool) -> None:
        self.name, self._trust_remote_code = name, trust_remote_code
        self._config = config = _read_config(name, trust_remote_code)
        if (task := _task_of(config, trust_remote_code)) is None:
            raise EstimateError(
                f"{name} is a {config.model_type} model, and neither a language model "
                "nor a classifier of text or images. Write its step as MODULE:FUNCTION."
            )
        self._task, self._text = task, config.get_text_config()
        self.positions = None if task.reads_images else _positions(self._text)
        self.notes: list[str] = []
        if self._text is not config and not task.reads_images:
            self.notes.append("The batch is text alone.")

    def complete(self, setup: Setup) -> Setup:
        seq_len, positions = setup.seq_len, self.positions
        if self._task.reads_images and seq_len:
            raise EstimateError(f"{self.name} reads images, and has no sequence length")
        if seq_len and positions and seq_len > positions:
            raise EstimateError(
                f"--seq-len: {seq_len} is beyond the {positions} positions of {self.name}"
            )
        if not self._task.reads_images:
            seq_len = seq_len or min(_DEFAULT_TOKENS, positions or _DEFAULT_TOKENS)
        if (
            getattr(self._config, "quantization_config", None)
            and not setup.load_in_4bit
        ):
            self.notes.append("Its stored weights are quantized, and these are not.")
        return replace(
            setup,
            batch_size=setup.batch_size or 1,
            seq_len=seq_len,
            dtype=setup.dtype or torch.bfloat16,
            compile=setup.compile or "layers",
        )

    def build(self, world: FakeWorld, setup: Setup) -> Step:
        config, loader = copy.deepcopy(self._config), self._task.loader
        config.get_text_config().use_cache = False  # As Trainer has it.
        with torch.device("meta"):
            model = getattr(transformers, loader).from_config(
                config, dtype=setup.dtype, trust_remote_code=self._trust_remote_code
            )
        with world.running():
            inputs = self._inputs(setup)
        model = world.adopt_module(model).train()
        return Step(model, (), inputs, own_loss, head=find_head(model))

    def _inputs(self, setup: Any) -> dict[str, torch.Tensor]:
        config, task, rows = self._config, self._task, setup.batch_size
        shape = (rows, setup.seq_len) if task.labels_each_token else (rows,)
        inputs = {"labels": torch.ones(shape, dtype=torch.long)}
        if task.reads_images:
            side = getattr(config, "image_size", _DEFAULT_PIXELS)
            sides = (side, side) if isinstance(side, int) else side
            shape = rows, getattr(config, "num_channels", 3), *sides
            return {**inputs, "pixel_values": torch.empty(shape, dtype=setup.dtype)}
        ids = torch.full((rows, setup.seq_len), self._text.vocab_size // 2)
        return {**inputs, "input_ids": ids}
