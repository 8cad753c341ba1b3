"""The steps that are estimated and trained. Their models have published shapes."""

from typing import Any, NamedTuple


class Case(NamedTuple):
    # A model type of Transformers, and how its configuration differs from the default.
    model: tuple[str, dict[str, Any]]
    card: str
    # Arguments of estimate().
    options: dict[str, Any]


def _decoder(width: int, mlp: int, layers: int, heads: int, **more: Any) -> Any:
    return {
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        **more,
    }


def _llama(*sizes: int, tied: bool = False) -> Any:
    return "llama", _decoder(
        *sizes,
        num_key_value_heads=8,
        vocab_size=128256,
        max_position_embeddings=131072,
        tie_word_embeddings=tied,
    )


def qwen(family: str, *sizes: int, tied: bool = False) -> Any:
    return family, _decoder(
        *sizes[:-1],
        num_key_value_heads=sizes[-1],
        vocab_size=151936,
        max_position_embeddings=131072,
        tie_word_embeddings=tied,
    )


def _batch(batch_size: int, seq_len: int | None = None, **more: Any) -> dict[str, Any]:
    return {"batch_size": batch_size, "seq_len": seq_len, **more}


LLAMA_1B, LLAMA_3B = (
    _llama(2048, 8192, 16, 32, tied=True),
    _llama(3072, 8192, 28, 24, tied=True),
)
LLAMA_8B, LLAMA_70B = _llama(4096, 14336, 32, 32), _llama(8192, 28672, 80, 64)
LLAMA_405B = _llama(16384, 53248, 126, 128)
_OLMOE = "olmoe", _decoder(2048, 1024, 16, 16, num_experts=64, num_experts_per_tok=8)
_GPT2_LARGE = "gpt2", {"n_embd": 1280, "n_layer": 36, "n_head": 20}
_VIT_LARGE = "vit", _decoder(1024, 4096, 24, 16, num_labels=1000)
_BERT_LARGE = "bert", _decoder(1024, 4096, 24, 16)
_T5_BASE = (
    "t5",
    {
        "d_model": 768,
        "d_ff": 3072,
        "num_layers": 12,
        "num_heads": 12,
        "decoder_start_token_id": 0,
    },
)
_RESNET_50 = "resnet", {"num_labels": 1000}

CASES = {
    "llama-8b": Case(LLAMA_8B, "H100", _batch(4, 8192)),
    "llama-8b-host": Case(LLAMA_8B, "H100", _batch(4, 8192, host="128GiB")),
    "llama-8b-lora": Case(LLAMA_8B, "L40S", _batch(2, 8192, lora=16)),
    "llama-8b-long": Case(
        LLAMA_8B, "RTX 4090", _batch(1, 49152, lora=16, host="64GiB")
    ),
    "llama-8b-larger": Case(
        LLAMA_8B, "RTX 4090", _batch(2, 4096, accumulate=4, host="64GiB")
    ),
    "llama-3b-larger": Case(LLAMA_3B, "RTX 4090", _batch(2, 2048, host="32GiB")),
    "llama-70b-larger": Case(
        LLAMA_70B, "H100", _batch(4, 8192, lora=16, host="128GiB")
    ),
    "llama-8b-qlora": Case(
        LLAMA_8B, "RTX 4090", _batch(2, 4096, lora=16, load_in_4bit=True)
    ),
    "llama-8b-fsdp": Case(LLAMA_8B, "A100-40GB", _batch(1, 8192, cards=4)),
    "llama-1b": Case(LLAMA_1B, "RTX 4090", _batch(4, 4096)),
    "llama-1b-whole": Case(LLAMA_1B, "RTX 4090", _batch(4, 4096, compile="whole")),
    "llama-1b-roomy": Case(LLAMA_1B, "H100", _batch(2, 2048, accumulate=4)),
    "gemma2-2b": Case(("gemma2", {}), "L40S", _batch(4, 4096)),
    "olmoe": Case(_OLMOE, "H100", _batch(4, 4096)),
    "olmoe-roomy": Case(_OLMOE, "H200", _batch(2, 2048)),
    "gpt2-large": Case(
        _GPT2_LARGE, "L4", _batch(16, 1024, dtype="float32", autocast="bfloat16")
    ),
    "bert-large": Case(_BERT_LARGE, "L4", _batch(64, 512, optimizer="adamw-foreach")),
    "t5-base": Case(_T5_BASE, "A100-80GB", _batch(32, 512)),
    "vit-large": Case(_VIT_LARGE, "L4", _batch(256)),
    "resnet-50": Case(_RESNET_50, "A100-40GB", _batch(256, optimizer="sgd-momentum")),
}
# The size that --find looks for.
SEARCHES = {
    "llama-8b-lora": "seq_len",
    "llama-1b": "batch_size",
    "olmoe": "batch_size",
    "gpt2-large": "batch_size",
    "vit-large": "batch_size",
}
# Each is timed, and compared with the first.
TIMED = {
    "8B": CASES["llama-8b"],
    "8B, --find batch-size": Case(LLAMA_8B, "H100", _batch(1, 8192, find="batch-size")),
    "8B, --find seq-len": Case(
        LLAMA_8B, "24GiB", {"lora": 16, "host": "64GiB", "find": "seq-len"}
    ),
    "405B, LoRA on the host": Case(
        LLAMA_405B, "B200", _batch(1, 8192, lora=16, host="1TiB")
    ),
    "405B on 128 cards": Case(LLAMA_405B, "H100", _batch(1, 4096, cards=128)),
    "8B that does not fit": Case(LLAMA_8B, "RTX 4090", _batch(1, 2048)),
    "405B that does not fit": Case(LLAMA_405B, "H100", _batch(1, 2048)),
}
