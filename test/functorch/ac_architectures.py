"""Tiny configurations of transformers' architectures, each with a padded batch."""

from collections.abc import Callable
from typing import NamedTuple

import torch


ROWS, LENGTH, VOCABULARY, CLASSES = 6, 72, 640, 5

# Each is set where a configuration has it. Dropout stays at its default.
SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "embedding_size"], 32),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff", "hidden_dim"], 96),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 96),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 48),
    **dict.fromkeys(["num_hidden_layers", "num_decoder_layers"], 2),
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 1),
    **dict.fromkeys(["num_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["head_dim", "d_kv"], 8),
    **dict.fromkeys(["num_experts", "num_local_experts"], 4),
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 2 * LENGTH,
    "vocab_size": VOCABULARY,
    "pad_token_id": 1,
    "bos_token_id": 2,
    "eos_token_id": 3,
    **dict.fromkeys(["cls_token_id", "sep_token_id"], 2),
    "use_cache": False,
    # Or the first call would set it, and the second compile again.
    "problem_type": "single_label_classification",
}


def _mask(length):
    lengths = torch.linspace(length // 2, length, ROWS).long()
    return (torch.arange(length) < lengths[:, None]).long()


def _text(length=LENGTH):
    mask = _mask(length)
    ids = torch.randint(4, VOCABULARY, mask.shape).masked_fill(mask == 0, 1)
    return {"input_ids": ids, "attention_mask": mask}


def _labels(length):
    text = _text(length)
    return text["input_ids"].masked_fill(text["attention_mask"] == 0, -100)


def _classes():
    return torch.randint(CLASSES, (ROWS,))


def tokens(length=LENGTH):
    return {**_text(length), "labels": _labels(length)}


def pairs():
    return {**_text(), "labels": _labels(LENGTH - 16)}


def sentences():
    return {**_text(), "labels": _classes()}


def images():
    return {"pixel_values": torch.randn(ROWS, 3, 64, 64), "labels": _classes()}


def spectrograms():
    features = torch.randn(ROWS, 16, 2 * LENGTH)
    mask, labels = _mask(2 * LENGTH), _labels(LENGTH - 16)
    return {"input_features": features, "attention_mask": mask, "labels": labels}


def waveforms():
    mask = _mask(20 * LENGTH)
    values = torch.randn(mask.shape) * mask
    return {"input_values": values, "attention_mask": mask, "labels": _classes()}


class Architecture(NamedTuple):
    task: str
    batch: Callable
    options: dict


def causal(batch=tokens, **options):
    return Architecture("CausalLM", batch, options)


def masked(**options):
    return Architecture("MaskedLM", tokens, options)


def classifier(**options):
    return Architecture("SequenceClassification", sentences, options)


def seq2seq(**options):
    return Architecture("Seq2SeqLM", pairs, options)


def vision(**options):
    return Architecture("ImageClassification", images, options)


def audio(**options):
    convolutions = {"conv_dim": (16, 16), "conv_stride": (5, 4), "conv_kernel": (10, 3)}
    positions = {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2}
    return Architecture("AudioClassification", waveforms, convolutions | positions)


ARCHITECTURES = {
    "bloom": causal(),
    "falcon": causal(),
    "gemma2": causal(sliding_window=16),
    "gpt2": causal(),
    "gpt_neox": causal(),
    "llama": causal(),
    "mistral": causal(sliding_window=16),
    "opt": causal(word_embed_proj_dim=32),
    "phi3": causal(original_max_position_embeddings=2 * LENGTH),
    "qwen3": causal(),
    "albert": masked(),
    "bert": classifier(),
    "deberta-v2": masked(),
    "distilbert": masked(),
    "electra": classifier(),
    "modernbert": masked(local_attention=16),
    "roberta": masked(),
    "bart": seq2seq(),
    "marian": seq2seq(decoder_vocab_size=VOCABULARY),
    "pegasus": seq2seq(),
    "t5": seq2seq(num_hidden_layers=1, num_decoder_layers=1),
    "mixtral": causal(),
    "olmoe": causal(),
    "qwen3_moe": causal(),
    # Without their kernels, these unroll a loop over the tokens or over chunks.
    "mamba": causal(lambda: tokens(12), num_hidden_layers=1, intermediate_size=64),
    "mamba2": causal(num_heads=8, n_groups=1, state_size=8, chunk_size=24),
    "convnext": vision(num_stages=2, hidden_sizes=[16, 32], depths=[1, 1]),
    "resnet": vision(hidden_sizes=[32, 64], depths=[1, 1]),
    "swin": vision(
        image_size=64, embed_dim=16, depths=[2], num_heads=[2], window_size=4
    ),
    "vit": vision(image_size=64, patch_size=8),
    "hubert": audio(),
    "wav2vec2": audio(),
    "whisper": Architecture(
        "SpeechSeq2Seq",
        spectrograms,
        {"num_mel_bins": 16, "max_source_positions": LENGTH},
    ),
}


def build(name):
    """The model in training mode and its batch, the same each time."""
    import transformers

    task, batch, options = ARCHITECTURES[name]
    kind = transformers.CONFIG_MAPPING[name]
    known = kind().to_dict().keys()
    small = {
        field: value
        for key, value in (SMALL | options).items()
        if (field := kind.attribute_map.get(key, key)) in known
    }
    config = kind(**small, num_labels=CLASSES, decoder_start_token_id=2)
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    return model.train(), batch()
