"""Models for the activation memory benchmark, with random weights and inputs.

Each compiles as one graph, and comes in a ``full`` size for a GPU and two for a CPU:
``real`` has a vocabulary of 64 times the width, as real models do, and ``small`` one of
256 tokens, which hides the logits. Only ``llama_long``, ``moe`` and ``lora`` are always real.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from common import arms

import torch
import torch.nn.functional as F
from torch import nn, Tensor


SIZES = ("small", "real", "full")
_REAL_VOCABULARY = 8192


class Benchmark(NamedTuple):
    """``model(*inputs)`` is the loss; ``layer_classes`` are what one checkpoints."""

    model: nn.Module
    inputs: tuple[Tensor, ...]
    layer_classes: tuple[type[nn.Module], ...]


class _Options(NamedTuple):
    full: bool
    batch_size: int
    dropout: float
    layers: int | None
    small_vocabulary: int
    length: int | None
    is_1b: bool


class _Loss(nn.Module):
    """Cross entropy of a Hugging Face model's logits; labels are the last input."""

    def __init__(self, net: nn.Module, *input_names: str) -> None:
        super().__init__()
        self.net = net
        self.input_names = input_names

    def forward(self, *inputs: Tensor) -> Tensor:
        logits = self.net(**dict(zip(self.input_names, inputs))).logits
        return F.cross_entropy(logits.flatten(0, -2), inputs[-1].flatten())


def _text(
    net: Any, options: _Options, length: int, *layer_classes: type[nn.Module]
) -> Benchmark:
    names = ["input_ids"]
    if getattr(net.config, "is_encoder_decoder", False):
        names.append("decoder_input_ids")
    shape = (options.batch_size, options.length or length)
    inputs = [torch.randint(net.config.vocab_size, shape) for _ in (*names, "labels")]
    return Benchmark(_Loss(net, *names), tuple(inputs), layer_classes)


def _images(
    net: Any, options: _Options, pixels: int, *layer_classes: type[nn.Module]
) -> Benchmark:
    images = torch.randn(options.batch_size, 3, pixels, pixels)
    labels = torch.randint(net.config.num_labels, (options.batch_size,))
    return Benchmark(_Loss(net, "pixel_values"), (images, labels), layer_classes)


def _llama(options: _Options) -> Benchmark:
    from transformers.models.llama import modeling_llama as hf

    full = options.full
    config = hf.LlamaConfig(
        num_hidden_layers=options.layers or (32 if full else 8),
        hidden_size=4096 if full else 128,
        intermediate_size=11008 if full else 344,
        num_attention_heads=32 if full else 4,
        vocab_size=32000 if full else options.small_vocabulary,
        attention_dropout=options.dropout,
        use_cache=False,
    )
    net = hf.LlamaForCausalLM(config)
    return _text(net, options, 2048 if full else 256, hf.LlamaDecoderLayer)


def _llama32(options: _Options) -> Benchmark:
    return _llama(options._replace(layers=options.layers or 32))


def _llama3_config(options: _Options) -> dict[str, Any]:
    """The full size is Llama 3 8B, and the size "1b" Llama 3.2 1B."""
    full = options.full
    config = {
        "num_hidden_layers": options.layers or (32 if full else 8),
        "hidden_size": 4096 if full else 128,
        "intermediate_size": 14336 if full else 448,
        "num_attention_heads": 32 if full else 4,
        "num_key_value_heads": 8 if full else 2,
        "vocab_size": 128256 if full else _REAL_VOCABULARY,
        "use_cache": False,
    }
    if options.is_1b:
        config |= {"hidden_size": 2048, "intermediate_size": 8192}
        config |= {
            "num_hidden_layers": options.layers or 16,
            "tie_word_embeddings": True,
        }
    return config


def _llama_long(options: _Options) -> Benchmark:
    from transformers.models.llama import modeling_llama as hf

    config = _llama3_config(options) | {"attention_dropout": options.dropout}
    if not options.full:
        config |= {"hidden_size": 64, "intermediate_size": 224, "vocab_size": 4096}
        config |= {"num_hidden_layers": options.layers or 24}
    net = hf.LlamaForCausalLM(hf.LlamaConfig(**config))
    return _text(net, options, 16384 if options.full else 2048, hf.LlamaDecoderLayer)


def _moe(options: _Options) -> Benchmark:
    from transformers.models.mixtral import modeling_mixtral as hf

    config = _llama3_config(options) | {"attention_dropout": options.dropout}
    config["num_hidden_layers"] = options.layers or 4
    net = hf.MixtralForCausalLM(hf.MixtralConfig(**config))
    return _text(net, options, 2048 if options.full else 256, hf.MixtralDecoderLayer)


class LoraLinear(nn.Module):
    def __init__(self, base: nn.Linear, rank: int, dropout: float) -> None:
        super().__init__()
        self.base = base
        self.adapter = nn.Sequential(
            nn.Dropout(dropout),
            nn.Linear(base.in_features, rank, bias=False),
            nn.Linear(rank, base.out_features, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.adapter(x)


def _lora(options: _Options) -> Benchmark:
    from transformers.models.llama import modeling_llama as hf

    net = hf.LlamaForCausalLM(hf.LlamaConfig(**_llama3_config(options)))
    net.requires_grad_(False)
    rank, dropout = 16 if options.full else 4, options.dropout or 0.05
    for parent in list(net.model.layers.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear):
                setattr(parent, name, LoraLinear(child, rank, dropout))
    return _text(net, options, 2048 if options.full else 256, hf.LlamaDecoderLayer)


def attention_without_masks() -> str:
    """An implementation that is only ever causal, as flash attention is: it gets no mask."""
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    AttentionInterface.register("causal", sdpa_attention_forward)
    return "causal"


def _gpt2(options: _Options) -> Benchmark:
    from transformers.models.gpt2 import modeling_gpt2 as hf

    full = options.full
    length = 1024 if full else 256
    config = hf.GPT2Config(
        n_layer=options.layers or (12 if full else 8),
        n_embd=768 if full else 128,
        n_head=12 if full else 4,
        n_positions=length,
        vocab_size=50257 if full else options.small_vocabulary,
        bos_token_id=0,
        eos_token_id=0,
        attn_pdrop=options.dropout,
        embd_pdrop=options.dropout,
        resid_pdrop=options.dropout,
        use_cache=False,
    )
    return _text(hf.GPT2LMHeadModel(config), options, length, hf.GPT2Block)


def _encoder_config(options: _Options) -> dict[str, Any]:
    """What BERT and ViT share; the full size is their base model."""
    full = options.full
    return {
        "num_hidden_layers": options.layers or (12 if full else 8),
        "hidden_size": 768 if full else 128,
        "intermediate_size": 3072 if full else 512,
        "num_attention_heads": 12 if full else 4,
        "hidden_dropout_prob": options.dropout,
        "attention_probs_dropout_prob": options.dropout,
    }


def _bert(options: _Options) -> Benchmark:
    from transformers.models.bert import modeling_bert as hf

    length = 512 if options.full else 256
    config = hf.BertConfig(
        **_encoder_config(options),
        max_position_embeddings=length,
        vocab_size=30522 if options.full else options.small_vocabulary,
        use_cache=False,
    )
    return _text(hf.BertForMaskedLM(config), options, length, hf.BertLayer)


def _t5(options: _Options) -> Benchmark:
    from transformers.models.t5 import modeling_t5 as hf

    full = options.full
    config = hf.T5Config(
        num_layers=options.layers or (12 if full else 4),
        d_model=768 if full else 128,
        d_kv=64 if full else 32,
        d_ff=3072 if full else 512,
        num_heads=12 if full else 4,
        vocab_size=32128 if full else options.small_vocabulary,
        dropout_rate=options.dropout,
        use_cache=False,
    )
    net = hf.T5ForConditionalGeneration(config)
    return _text(net, options, 512 if full else 256, hf.T5Block)


def _vit(options: _Options) -> Benchmark:
    from transformers.models.vit import modeling_vit as hf

    pixels = 224 if options.full else 64
    config = hf.ViTConfig(
        **_encoder_config(options),
        image_size=pixels,
        patch_size=16 if options.full else 4,
    )
    config.num_labels = 1000 if options.full else 10
    return _images(hf.ViTForImageClassification(config), options, pixels, hf.ViTLayer)


def _resnet(options: _Options) -> Benchmark:
    from transformers.models.resnet import modeling_resnet as hf

    full = options.full
    config = hf.ResNetConfig(
        layer_type="bottleneck",
        depths=[options.layers] * 4 if options.layers else [3, 4, 6, 3],
        embedding_size=64 if full else 16,
        hidden_sizes=[256, 512, 1024, 2048] if full else [64, 128, 256, 512],
    )
    config.num_labels = 1000 if full else 10
    net = hf.ResNetForImageClassification(config)
    return _images(net, options, 224 if full else 128, hf.ResNetBottleNeckLayer)


class UNetBlock(nn.Sequential):
    def __init__(self, in_channels: int, out_channels: int, dropout: float) -> None:
        super().__init__(
            nn.Conv2d(in_channels, out_channels, 3, padding=1),
            nn.GroupNorm(8, out_channels),
            nn.SiLU(),
            nn.Dropout(dropout),
            nn.Conv2d(out_channels, out_channels, 3, padding=1),
            nn.GroupNorm(8, out_channels),
            nn.SiLU(),
        )


class UNet(nn.Module):
    """A denoiser. Its skip connections leave the graph no narrow point."""

    def __init__(self, width: int, levels: int, dropout: float) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(levels)]
        self.down = nn.ModuleList(
            UNetBlock(narrow, wide, dropout)
            for narrow, wide in zip([3, *widths], widths)
        )
        self.up = nn.ModuleList(
            UNetBlock(3 * narrow, narrow, dropout) for narrow in reversed(widths[:-1])
        )
        self.head = nn.Conv2d(width, 3, 1)

    def forward(self, x: Tensor, noise: Tensor) -> Tensor:
        skips = []
        for level, block in enumerate(self.down):
            x = block(F.max_pool2d(x, 2) if level else x)
            skips.append(x)
        x = skips.pop()
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2.0), skips.pop()], 1))
        return F.mse_loss(self.head(x), noise)


def _unet(options: _Options) -> Benchmark:
    width, levels, pixels = (64, 5, 256) if options.full else (16, 4, 64)
    model = UNet(width, options.layers or levels, options.dropout)
    shape = (options.batch_size, 3, pixels, pixels)
    return Benchmark(model, (torch.randn(shape), torch.randn(shape)), (UNetBlock,))


# For each model, its builder and its batch size at full size.
MODELS: dict[str, tuple[Callable[[_Options], Benchmark], int]] = {
    "llama": (_llama, 1),
    "gpt2": (_gpt2, 8),
    "bert": (_bert, 32),
    "vit": (_vit, 128),
    "resnet": (_resnet, 128),
    "llama32": (_llama32, 1),
    "t5": (_t5, 16),
    "unet": (_unet, 16),
    "llama_long": (_llama_long, 1),
    "moe": (_moe, 4),
    "lora": (_lora, 4),
}


def default_batch_size(name: str, size: str) -> int:
    return MODELS[name][1] if size == "full" or name == "llama_long" else 8


def build(
    name: str,
    size: str = "small",
    batch_size: int | None = None,
    dropout: float = 0.0,
    device: str | torch.device = "cpu",
    layers: int | None = None,
    length: int | None = None,
) -> Benchmark:
    """Build a model in training mode, with the same weights and inputs every time.

    ``layers`` counts per stack in T5, per stage in ResNet, and levels in the U-Net.
    ResNet has no dropout. ``length`` is a text's, in tokens.
    """
    if name not in MODELS:
        raise ValueError(f"unknown model {name!r}; choose from {', '.join(MODELS)}")
    if size not in (*SIZES, "1b"):
        raise ValueError(f"unknown size {size!r}; choose from {', '.join(SIZES)}")
    builder, _ = MODELS[name]
    batch_size = batch_size or default_batch_size(name, size)
    torch.manual_seed(0)
    vocabulary = 256 if size == "small" else _REAL_VOCABULARY
    options = _Options(
        size in ("full", "1b"),
        batch_size,
        dropout,
        layers,
        vocabulary,
        length,
        size == "1b",
    )
    with torch.device(device):
        benchmark = builder(options)
    benchmark.model.train()
    return benchmark


def build_step(*args: Any, **kwargs: Any) -> arms.Step:
    """The training step of what ``build`` returns."""
    model, inputs, classes = build(*args, **kwargs)
    names = [layer_class.__name__ for layer_class in classes]
    return arms.Step(model, inputs, layer_classes=names, head=arms.find_head(model))


def has_head(name: str) -> bool:
    return name not in ("vit", "resnet", "unet")
