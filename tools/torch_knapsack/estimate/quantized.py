"""Stands in for linear layers whose frozen weights are stored in a few bits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn, Tensor
from torch.utils.flop_counter import register_flop_formula
from torch_knapsack.errors import require
from torch_knapsack.trainers.prices import price_known_ops
from .setup import EstimateError, Setup


# These train only after they are dequantized, which the configuration of that name asks for.
DEQUANTIZED = {
    "compressed-tensors": "CompressedTensorsConfig",
    "fp8": "FineGrainedFP8Config",
    "mxfp4": "Mxfp4Config",
}
_NF4_BLOCK = 64


class Quantization(NamedTuple):
    method: str
    bits: int
    # So many weights have one scale. With 0, a whole row has.
    group: int
    scale_bytes: float
    # The paths, or the ends of those, of the modules that stay as they are.
    skipped: Sequence[str] = ()

    @property
    def element_bytes(self) -> float:
        return self.bits / 8 + (self.scale_bytes / self.group if self.group else 0)


NF4 = Quantization("bitsandbytes", 4, _NF4_BLOCK, 4)


def four_bits(package: str, setup: Setup) -> str:
    """The line of a script that asks for ``NF4``."""
    return (
        f"quantization = {package}.BitsAndBytesConfig(load_in_4bit=True, "
        f'bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype={setup.dtype})'
    )


def stored_quantization(
    config: dict[str, Any], name: str, notes: list[str]
) -> Quantization | None:
    """From a checkpoint's ``quantization_config``. None if its weights train unquantized."""
    method = config.get("quant_method", "bitsandbytes")
    if not config:
        return None
    if method in DEQUANTIZED:
        notes.append(
            f"Its weights are stored as {method}, and are dequantized to train."
        )
        return None
    skipped = config.get("llm_int8_skip_modules") or config.get(
        "modules_to_not_convert"
    )
    if method == "bitsandbytes" and config.get("load_in_4bit"):
        scale_bytes = 1 if config.get("bnb_4bit_use_double_quant") else 4
        return NF4._replace(scale_bytes=scale_bytes, skipped=skipped or ())
    if method == "bitsandbytes":
        found = Quantization(method, 8, 0, 4, skipped or ())
    elif method in ("awq", "gptq"):
        bits, group = config.get("bits", 4), max(config.get("group_size", 128), 0)
        # Each group has a scale in float16, and a zero point.
        found = Quantization(method, bits, group, 2 + bits / 8, skipped or ())
    else:
        raise EstimateError(
            f"{name} is quantized by {method}, which estimate does not know. Give the "
            "model that it was made from, with --load-in-4bit if you like."
        )
    notes.append(f"The kernels of {method} are taken to run as a compiled matmul does.")
    return found


@torch.library.custom_op("torch_knapsack::packed_matmul", mutates_args=())
def _packed_matmul(x: Tensor, packed: Tensor, width: int) -> Tensor:
    raise NotImplementedError("it runs only on fake tensors")


@_packed_matmul.register_fake
def _(x: Tensor, packed: Tensor, width: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], width)


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.width = inputs[0].size(-1)
    ctx.save_for_backward(inputs[1])


def _backward(ctx: Any, gradient: Tensor) -> Any:
    return _packed_matmul(gradient, ctx.saved_tensors[0], ctx.width), None, None


_packed_matmul.register_autograd(_backward, setup_context=_save)


@register_flop_formula(torch.ops.torch_knapsack.packed_matmul)
def _(x: Any, packed: Any, width: int, **_: Any) -> int:
    return 2 * torch.Size(x).numel() * width


class _Packed(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        result = _packed_matmul(input, self.weight, self.out_features)
        return result if self.bias is None else result + self.bias


class _Linear4bit(nn.Linear):
    """As bitsandbytes' own, whose parameter cannot be a fake tensor."""

    quant_state: Any

    def forward(self, input: Tensor) -> Tensor:
        import bitsandbytes

        return bitsandbytes.matmul_4bit(
            input, self.weight, self.quant_state, bias=self.bias
        )


def quantize(linear: Any, how: Quantization) -> None:
    weight = linear.weight
    if how[:2] != NF4[:2]:
        packed = weight.new_empty(
            int(how.element_bytes * weight.numel()), dtype=torch.uint8
        )
        linear.__class__, linear.weight = _Packed, nn.Parameter(packed, False)
        return
    require("bitsandbytes", "A model with 4-bit weights", EstimateError)
    from bitsandbytes.functional import QuantState

    price_known_ops()
    ops = torch.ops.bitsandbytes
    packed, absmax = ops.quantize_4bit(weight, how.group, "nf4", torch.uint8)
    nested: dict[str, Any] = {}
    if how.scale_bytes < NF4.scale_bytes:
        code = absmax.new_empty(256)
        absmax, outer = ops.quantize_blockwise(absmax, code, len(code))
        inner = QuantState(outer, code=code, blocksize=len(code), dtype=torch.float32)
        nested = {"offset": outer.mean(), "state2": inner}
    linear.__class__, linear.weight = _Linear4bit, nn.Parameter(packed, False)
    linear.quant_state = QuantState(
        absmax, weight.shape, None, how.group, "nf4", weight.dtype, **nested
    )
