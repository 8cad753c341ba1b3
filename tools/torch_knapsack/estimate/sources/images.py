"""Puts images into a batch of text, in the layout that the model's processor would give."""

import inspect
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from ..dry.tensors import FakeWorld
from ..setup import check_tokens, EstimateError


# For a model that takes any size.
_DEFAULT_PIXELS = 896


def usual_size(vision: Any) -> tuple[int, int]:
    side = getattr(vision, "image_size", _DEFAULT_PIXELS)
    return (side, side) if isinstance(side, int) else tuple(side)


def _patches(
    vision: Any, count: int, size: tuple[int, int], dtype: Any
) -> dict[str, Any]:
    """All images' in one row, as Qwen has them. It rounds each side to merged patches."""
    merged = getattr(vision, "spatial_merge_size", 1)
    grid = [max(round(n / vision.patch_size / merged), 1) * merged for n in size]
    check_tokens(rows := count * grid[0] * grid[1], "these images' patches")
    width = 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
    return {
        "pixel_values": torch.empty(rows, width, dtype=dtype),
        "image_grid_thw": torch.tensor([[1, *grid]]).repeat(count, 1),
    }


def _pixels(world: FakeWorld, model: Any, setup: Any) -> dict[str, Any]:
    vision, size = model.config.vision_config, setup.image_size
    takes = inspect.signature(model.forward).parameters
    count = setup.batch_size * setup.images
    if "image_grid_thw" in takes:
        return _patches(vision, count, size, setup.dtype)
    if unknown := takes.keys() & {"aspect_ratio_ids", "image_position_ids"}:
        raise EstimateError(
            f"--images: this model's processor makes {min(unknown)}, which estimate does "
            "not. Write its step as MODULE:FUNCTION."
        )
    side = getattr(vision, "patch_size", 1)
    side = side if isinstance(side, int) else side[0]
    check_tokens(count * size[0] * size[1] // side**2, "these images' patches")
    if "pixel_attention_mask" in takes:
        # It takes an image of zeros for padding.
        shape = setup.batch_size, setup.images, *size
        return {
            "pixel_values": world.ones((*shape[:2], 3, *size), setup.dtype),
            "pixel_attention_mask": world.ones(shape, torch.bool),
        }
    inputs = {"pixel_values": torch.empty(count, 3, *size, dtype=setup.dtype)}
    if "image_sizes" in inspect.signature(model.get_image_features).parameters:
        inputs["image_sizes"] = torch.tensor([size]).repeat(count, 1)
    if pinpoints := getattr(model.config, "image_grid_pinpoints", None):
        # Tiles of the tower's size cover the image, and one more shows all of it.
        from transformers.image_processing_utils import select_best_resolution

        (height, width), tile = (
            select_best_resolution(size, pinpoints),
            usual_size(vision),
        )
        tiles = 1 + height // tile[0] * (width // tile[1])
        inputs["pixel_values"] = torch.empty(count, tiles, 3, *tile, dtype=setup.dtype)
    return inputs


def with_images(
    world: FakeWorld, model: Any, ids: torch.Tensor, setup: Any
) -> dict[str, torch.Tensor]:
    """The inputs to add. In ``ids``, each row then begins with its images' tokens."""
    with world.running(), torch.no_grad():
        inputs = _pixels(world, model, setup)
        features = model.get_image_features(**inputs)
        features = tree_leaves(getattr(features, "pooler_output", features))
        rows, length = ids.shape
        each = sum(x.numel() // x.size(-1) for x in features) // (rows * setup.images)
        # A token of text parts each image from the one before.
        if (needed := setup.images * (each + 1)) >= length:
            raise EstimateError(
                f"--seq-len: the images take {needed} of a row's {length} tokens"
            )
        for start in range(1, needed, each + 1):
            ids[:, start : start + each].fill_(model.config.image_token_id)
        takes = inspect.signature(model.forward).parameters
        for name in ("mm_token_type_ids", "token_type_ids"):
            if name in takes:
                inputs[name] = (ids == model.config.image_token_id).long()
    return inputs
