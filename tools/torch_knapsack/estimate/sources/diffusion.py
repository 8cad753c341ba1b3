"""The training step of a diffusers model. Its latents and text embeddings are given."""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
from activation_benchmark.arms import Step

import torch
import torch.nn.functional as F
from ..dry.tensors import FakeWorld
from ..quantized import four_bits, stored_quantization
from ..setup import check_tokens, EstimateError, Setup
from .files import in_full, Repository
from .source import Lines, Source


# The first of these that a configuration has is the width of the text's embeddings.
_TEXT_WIDTHS = (
    "joint_attention_dim",
    "caption_channels",
    "text_dim",
    "text_embed_dim",
    "cap_feat_dim",
    "encoder_hid_dim",
    "cross_attention_dim",
)
# CLIP's, which U-Nets read, and the usual length of other encoders'.
_CLIP_TOKENS, _TEXT_TOKENS = 77, 512
_DEFAULT_PIXELS = 1024
# The pixels and the frames in one latent, if no VAE says.
_USUAL_SCALES = 8, 4
# A model that takes one of these gets its latents as a row of tokens.
_POSITIONS = {"img_ids", "img_shapes", "num_frames"}
# SDXL is told of an image's size and crop by so many numbers.
_TIME_IDS = 6


def _scales(vae: dict[str, Any]) -> tuple[int, int]:
    """Each VAE has its own words for them."""
    stages = vae.get("encoder_block_out_channels") or vae.get("block_out_channels")
    halvings = len(stages) - 1 if stages else len(vae.get("temperal_downsample", "123"))
    pixels, frames = 2**halvings, _USUAL_SCALES[1]
    if "spatio_temporal_scaling" in vae:
        factor = 2 ** sum(vae["spatio_temporal_scaling"])
        pixels, frames = factor * vae["patch_size"], factor * vae["patch_size_t"]
    if "temporal_expansions" in vae:
        frames = math.prod(vae["temporal_expansions"])
    return (
        vae.get("spatial_compression_ratio")
        or vae.get("scale_factor_spatial")
        or pixels,
        vae.get("temporal_compression_ratio")
        or vae.get("scale_factor_temporal")
        or frames,
    )


def _error(output: Any) -> torch.Tensor:
    return F.mse_loss(sample := output[0].float(), torch.empty_like(sample))


class FromDiffusers(Source):
    counts_tokens = False

    def __init__(self, repository: Repository) -> None:
        super().__init__(name := repository.name)
        self._location, self._subfolder = repository.location, None
        config, vae = repository.config, None
        if config is None:
            index: Any = repository.read("model_index.json")
            self._subfolder = "transformer" if "transformer" in index else "unet"
            if (config := repository.read(f"{self._subfolder}/config.json")) is None:
                raise repository.lacks("transformer/config.json or unet/config.json")
            vae = repository.read("vae/config.json")
        elif repository.path:
            vae = repository.read(str(Path("..", "vae", "config.json")))
        kind: Any = getattr(diffusers, config.get("_class_name", ""), object)
        self._kind = kind
        if not hasattr(kind, "forward"):
            raise EstimateError(
                f"{name} is a {config.get('_class_name')}, and diffusers "
                f"{diffusers.__version__} has no such model"
            )
        stored = config.pop("quantization_config", None) or {}
        self.quantization = stored_quantization(stored, name, self.notes)
        self._given, self._takes = (
            config,
            inspect.signature(self._kind.forward).parameters,
        )
        self._config = {
            key: config.get(key, x.default)
            for key, x in inspect.signature(self._kind.__init__).parameters.items()
        }
        self._is_video = "3D" in self._kind.__name__
        self._reads_text = "encoder_hidden_states" in self._takes
        self._scales = _scales(vae) if vae else _USUAL_SCALES
        self.notes.append("Latents and embeddings of text are made beforehand.")
        if not vae and self._config.get("in_channels") == 3:
            self._scales = 1, 1
        elif not vae:
            self.notes.append("It has no VAE, so a latent is taken for 8 x 8 pixels.")

    def complete(self, setup: Setup) -> Setup:
        self.refuse(setup, "makes images, and reads none", "images")
        if not self._is_video:
            self.refuse(setup, "makes no video", "frames")
        elif not (setup.frames and setup.image_size):
            raise EstimateError(
                f"{self.name} makes video. Give its size, as in --image-size 832x480 "
                "--frames 81."
            )
        tokens = _CLIP_TOKENS if "sample" in self._takes else _TEXT_TOKENS
        tokens = self._config.get("max_text_seq_length") or tokens
        if not self._reads_text:
            self.refuse(setup, "reads no text", "seq_len")
        side = self._config.get("sample_size")
        side = side * self._scales[0] if isinstance(side, int) else _DEFAULT_PIXELS
        setup = replace(
            setup,
            batch_size=setup.batch_size or 1,
            seq_len=(setup.seq_len or tokens) if self._reads_text else None,
            image_size=setup.image_size or (side, side),
            dtype=setup.dtype or torch.bfloat16,
            compile=setup.compile or "layers",
        )
        count = math.prod(self._grid(setup)) + (setup.seq_len or 0)
        check_tokens((setup.batch_size or 1) * count, "these latents")
        return setup

    def _grid(self, setup: Any) -> tuple[int, int, int]:
        """The frames, height and width of what the model is given for one sample."""
        pixels, frames = self._scales
        # Those that are a row of images' tokens have four latents in each.
        pixels *= 2 if self._takes.keys() & {"img_ids", "img_shapes"} else 1
        if any(side % pixels for side in setup.image_size):
            raise EstimateError(
                f"--image-size: the sides of {self.name} are multiples of {pixels}"
            )
        height, width = (side // pixels for side in setup.image_size)
        return ((setup.frames or 1) - 1) // frames + 1, height, width

    def _latents(self, setup: Any) -> tuple[int, ...]:
        (frames, *sides), channels = self._grid(setup), self._config["in_channels"]
        if self._takes.keys() & _POSITIONS:
            return frames * math.prod(sides), channels
        if "CogVideoX" in self._kind.__name__:
            return frames, channels, *sides
        return (channels, frames, *sides) if self._is_video else (channels, *sides)

    def _makers(self, setup: Any) -> dict[str, Callable[[], Any]]:
        """By the name of an argument. One that gives None leaves it out."""
        config, rows, tokens = self._config, setup.batch_size, setup.seq_len
        frames, height, width = grid = self._grid(setup)

        def each(*shape: int, dtype: Any = setup.dtype) -> torch.Tensor:
            return torch.ones(rows, *shape, dtype=dtype)

        def ids(count: int) -> torch.Tensor:
            return torch.zeros(count, len(config["axes_dims_rope"]), dtype=setup.dtype)

        def text() -> torch.Tensor:
            return each(tokens, next(filter(None, map(config.get, _TEXT_WIDTHS))))

        def conditions() -> dict[str, torch.Tensor] | None:
            if "use_additional_conditions" in config:
                return {"resolution": each(2), "aspect_ratio": each(1)}
            if config.get("addition_embed_type") != "text_time":
                return None
            both = config["projection_class_embeddings_input_dim"]
            pooled = both - _TIME_IDS * config["addition_time_embed_dim"]
            return {"text_embeds": each(pooled), "time_ids": each(_TIME_IDS)}

        def needed(name: str, make: Callable[[], Any]) -> Callable[[], Any]:
            takes = self._takes
            return lambda: make() if takes[name].default is takes[name].empty else None

        has_classes = config.get("num_class_embeds") or not self._reads_text
        has_classes = has_classes and (
            config.get("num_class_embeds") or "patch_size" in config
        )
        return {
            **dict.fromkeys(
                ("hidden_states", "sample"), lambda: each(*self._latents(setup))
            ),
            **dict.fromkeys(
                ("original_size", "target_size", "crop_coords"), lambda: each(2)
            ),
            "timestep": each,
            "guidance": lambda: each() if config.get("guidance_embeds") else None,
            "class_labels": lambda: each(dtype=torch.long) if has_classes else None,
            "encoder_hidden_states": text,
            "encoder_attention_mask": needed(
                "encoder_attention_mask", lambda: each(tokens, dtype=torch.bool)
            ),
            "pooled_projections": lambda: each(config["pooled_projection_dim"]),
            "added_cond_kwargs": conditions,
            "img_ids": lambda: ids(height * width),
            "txt_ids": lambda: ids(tokens),
            "img_shapes": lambda: [[grid]] * rows,
            "num_frames": lambda: frames,
            "height": lambda: height,
            "width": lambda: width,
        }

    def build(self, world: FakeWorld, setup: Setup) -> Step:
        makers = self._makers(setup)
        for name, parameter in list(self._takes.items())[1:]:
            is_needed = parameter.default is parameter.empty and "kwargs" not in name
            if is_needed and name not in makers:
                raise EstimateError(
                    f"{self._kind.__name__} takes {name}, which estimate cannot make. "
                    "Write its step as MODULE:FUNCTION."
                )
        try:
            with torch.device("meta"):
                model = self._kind.from_config(self._given)
        except (TypeError, ValueError) as error:
            raise EstimateError(
                f"cannot read the configuration of {self.name}: {in_full(error)}"
            ) from error
        # As from_pretrained converts it.
        wide = model._keep_in_fp32_modules or ()
        for path, x in model.named_parameters():
            if x.is_floating_point() and not any(
                part in wide for part in path.split(".")
            ):
                x.data = x.data.to(setup.dtype)
        with world.running():
            made = {
                name: make() for name, make in makers.items() if name in self._takes
            }
        inputs = {name: value for name, value in made.items() if value is not None}
        self._inputs = [name for name in self._takes if name in inputs]
        return Step(world.adopt_module(model, is_ours=True).train(), (), inputs, _error)

    def lines(self, setup: Setup) -> Lines:
        options = [f'"{self._location}"', f"torch_dtype={setup.dtype}"]
        options += [f'subfolder="{self._subfolder}"'] * bool(self._subfolder)
        options += ["quantization_config=quantization"] * setup.load_in_4bit
        call = f"diffusers.{self._kind.__name__}.from_pretrained({', '.join(options)})"
        shape = " x ".join(map(str, (setup.batch_size, *self._latents(setup))))
        return Lines(
            [*[four_bits("diffusers", setup)] * setup.load_in_4bit, f"model = {call}"],
            f"{self._inputs[0]} of {shape}, {', '.join(self._inputs[1:])} and target",
            "lambda output: torch.nn.functional.mse_loss(output[0].float(), target)",
            imports=("diffusers",),
        )
