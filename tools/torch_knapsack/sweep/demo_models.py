"""The demo's training steps: a built-in decoder, or a Hugging Face text model."""

from typing import Any

from activation_benchmark.arms import find_head, InvalidStep, Step

import torch
import torch.nn.functional as F
from torch import nn, Tensor
from torch_knapsack.trainers.layers import layers_of


_LAYERS = 8
_WIDTH = 128
_HEADS = 4
_MLP_WIDTH = 344
_VOCABULARY = 8192
_DROPOUT = 0.1


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


class DecoderLayer(nn.Module):
    """RMSNorm, rotary attention and SwiGLU, with dropout on both residual branches."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(_WIDTH)
        self.qkv = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH, bias=False) for _ in "qkv")
        self.out = nn.Linear(_WIDTH, _WIDTH, bias=False)
        self.mlp_norm = nn.RMSNorm(_WIDTH)
        self.gate = nn.Linear(_WIDTH, _MLP_WIDTH, bias=False)
        self.up = nn.Linear(_WIDTH, _MLP_WIDTH, bias=False)
        self.down = nn.Linear(_MLP_WIDTH, _WIDTH, bias=False)
        self.dropout = nn.Dropout(_DROPOUT)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        h = self.attention_norm(x)
        q, k, v = (p(h).unflatten(-1, (_HEADS, -1)).transpose(1, 2) for p in self.qkv)
        h = F.scaled_dot_product_attention(
            _rotate(q, cos, sin), _rotate(k, cos, sin), v, is_causal=True
        )
        x = x + self.dropout(self.out(h.transpose(1, 2).flatten(2)))
        h = self.mlp_norm(x)
        return x + self.dropout(self.down(F.silu(self.gate(h)) * self.up(h)))


class Decoder(nn.Module):
    def __init__(self, seq_len: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_VOCABULARY, _WIDTH)
        self.layers = nn.ModuleList(DecoderLayer() for _ in range(_LAYERS))
        self.norm = nn.RMSNorm(_WIDTH)
        self.head = nn.Linear(_WIDTH, _VOCABULARY, bias=False)
        pairs = _WIDTH // _HEADS // 2
        frequencies = 10000 ** -(torch.arange(pairs) / pairs)
        angles = torch.outer(torch.arange(seq_len), frequencies)
        self.cos = nn.Buffer(angles.cos())
        self.sin = nn.Buffer(angles.sin())

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, self.cos, self.sin)
        logits = self.head(self.norm(x))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def decoder_step(batch_size: int, seq_len: int) -> Step:
    inputs = [torch.randint(_VOCABULARY, (batch_size, seq_len)) for _ in range(2)]
    return Step(
        Decoder(seq_len), inputs, layer_classes=[DecoderLayer.__name__], head="head"
    )


def hugging_face_step(model_id: str, batch_size: int, seq_len: int) -> Step:
    """A pretrained causal, masked or sequence-to-sequence model, on random tokens."""
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        config = transformers.AutoConfig.from_pretrained(model_id)
        if getattr(config, "is_encoder_decoder", False):
            loader = transformers.AutoModelForSeq2SeqLM
        elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
            loader = transformers.AutoModelForMaskedLM
        else:
            loader = transformers.AutoModelForCausalLM
        model = loader.from_pretrained(model_id, dtype=torch.float32)
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise InvalidStep(
            f"cannot load {model_id} as a language model: {reason}"
        ) from error

    positions = getattr(config, "max_position_embeddings", seq_len)
    if seq_len > positions:
        raise InvalidStep(f"--seq-len: {model_id} takes at most {positions} tokens")
    model.config.use_cache = False
    vocabulary = config.get_text_config().vocab_size
    tokens, targets = (torch.randint(vocabulary, (batch_size, seq_len)) for _ in "xy")
    inputs = {"input_ids": tokens}
    if loader is transformers.AutoModelForSeq2SeqLM:
        inputs["decoder_input_ids"] = targets.roll(1, dims=1)

    # A buffer, so that it does not count as a saved activation.
    model.register_buffer("demo_targets", targets.flatten(), persistent=False)

    # The models' own loss can log a warning, which would split the graph in two.
    def loss_fn(output: Any) -> Tensor:
        return F.cross_entropy(output.logits.flatten(0, 1), model.demo_targets)

    classes = sorted({type(layer).__name__ for layer in layers_of(model)})
    return Step(model.train(), (), inputs, loss_fn, classes, find_head(model))
