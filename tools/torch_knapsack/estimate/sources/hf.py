"""The training step of a Hugging Face model, of which only the configuration is read."""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

import transformers
from activation_benchmark.arms import find_head, Step
from transformers.models.auto import modeling_auto

import torch
from torch_knapsack.by_layer import own_loss
from ..dry.tensors import FakeWorld
from ..quantized import DEQUANTIZED, four_bits, stored_quantization
from ..setup import check_tokens, EstimateError, Setup
from . import images
from .files import in_full, Repository
from .source import Lines, Source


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


def _read_config(repository: Repository, trust_remote_code: bool) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(
            repository.path or repository.name, trust_remote_code=trust_remote_code
        )
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise EstimateError(
                f"{repository.name} is defined by code in its repository, which was not "
                "run. If you trust that code, pass --trust-remote-code."
            ) from error
        raise EstimateError(
            f"cannot read the configuration of {repository.name}: {in_full(error)}"
        ) from error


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


class FromConfig(Source):
    """Its rows are full, with no padding, and every token has a label."""

    has_trainer = True

    def __init__(self, repository: Repository, trust_remote_code: bool) -> None:
        super().__init__(name := repository.name)
        self._location, self._trust_remote_code = repository.location, trust_remote_code
        self._config = config = _read_config(repository, trust_remote_code)
        if (task := _task_of(config, trust_remote_code)) is None:
            raise EstimateError(
                f"{name} is a {config.model_type} model, and neither a language model "
                "nor a classifier of text or images. Write its step as MODULE:FUNCTION."
            )
        self._task, self._text = task, config.get_text_config()
        self.positions = None if task.reads_images else _positions(self._text)
        self.has_trl = task.mapping in ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")
        self._sees = not task.reads_images and hasattr(config, "vision_config")
        stored = vars(config).pop("quantization_config", None) or {}
        self._dequantized = DEQUANTIZED.get(stored.get("quant_method", ""))
        self.quantization = stored_quantization(stored, name, self.notes)

    def complete(self, setup: Setup) -> Setup:
        self.refuse(setup, "reads no video", "frames")
        seq_len, positions, rows = setup.seq_len, self.positions, setup.batch_size or 1
        if self._task.reads_images:
            self.refuse(setup, "reads one image, and no text", "seq_len", "images")
            side = getattr(self._config, "image_size", _DEFAULT_PIXELS)
            sides = (side, side) if isinstance(side, int) else tuple(side)
            setup = replace(setup, image_size=setup.image_size or sides)
        elif not self._sees:
            self.refuse(setup, "reads no images", "image_size", "images")
        elif setup.images or setup.image_size:
            size = setup.image_size or images.usual_size(self._config.vision_config)
            setup = replace(setup, images=setup.images or 1, image_size=size)
        else:
            self.notes.append(
                "The batch is text alone. --images 1 adds one to each row."
            )
        if seq_len and positions and seq_len > positions:
            raise EstimateError(
                f"--seq-len: {seq_len} is beyond the {positions} positions of {self.name}"
            )
        if not self._task.reads_images:
            seq_len = seq_len or min(_DEFAULT_TOKENS, positions or _DEFAULT_TOKENS)
        check_tokens(rows * (seq_len or 1), f"{rows:,} x {seq_len or 1:,}")
        return replace(
            setup,
            batch_size=rows,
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
        model = world.adopt_module(model, is_ours=True).train()
        with world.running():
            inputs = self._inputs(setup)
        if setup.images:
            inputs |= images.with_images(world, model, inputs["input_ids"], setup)
        return Step(model, (), inputs, own_loss, head=find_head(model))

    def _inputs(self, setup: Any) -> dict[str, torch.Tensor]:
        config, task, rows = self._config, self._task, setup.batch_size
        shape = (rows, setup.seq_len) if task.labels_each_token else (rows,)
        inputs = {"labels": torch.ones(shape, dtype=torch.long)}
        if task.reads_images:
            shape = rows, getattr(config, "num_channels", 3), *setup.image_size
            return {**inputs, "pixel_values": torch.empty(shape, dtype=setup.dtype)}
        ids = torch.full((rows, setup.seq_len), self._text.vocab_size // 2)
        return {**inputs, "input_ids": ids}

    def lines(self, setup: Setup) -> Lines:
        options = [f'"{self._location}"', f"dtype={setup.dtype}"]
        options += ["trust_remote_code=True"] * self._trust_remote_code
        options += ["quantization_config=quantization"] * setup.load_in_4bit
        loading = [four_bits("transformers", setup)] * setup.load_in_4bit
        if self._dequantized and not setup.load_in_4bit:
            options.append(
                f"quantization_config=transformers.{self._dequantized}(dequantize=True)"
            )
        call = f"transformers.{self._task.loader}.from_pretrained({', '.join(options)})"
        loading.append(f"model = {call}")
        if setup.compile == "whole":
            loading.append("model.config.get_text_config().use_cache = False")
        batch = f"input_ids and labels, of {setup.batch_size} x {setup.seq_len} tokens"
        if self._task.reads_images:
            batch = f"pixel_values and labels, of {setup.batch_size} images"
        elif setup.images:
            batch = f"what its processor gives, and {batch}"
        return Lines(loading, batch, imports=("transformers",))
