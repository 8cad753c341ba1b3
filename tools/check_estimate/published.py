"""Steps whose times others have published, and the rows of our answers that stand for them."""

from typing import Any, NamedTuple

from .cases import Case, LLAMA_3B, qwen


class Published(NamedTuple):
    case: Case
    # A rival's name, or None for the step under the limit.
    row: str | None
    seconds: float


def _torchtune(row: str | None, tokens_per_second: int) -> Published:
    case = Case(LLAMA_3B, "A100-80GB", {"batch_size": 2, "seq_len": 4096})
    return Published(case, row, 2 * 4096 / tokens_per_second)


def _llmq(model: Any, card: str, seconds: float) -> Published:
    options = {"batch_size": 4, "seq_len": 1024, "accumulate": 128, "limit": "100%"}
    return Published(Case(model, card, options), None, seconds)


_PRIME_RL = Case(
    qwen("qwen3", 2560, 9728, 36, 32, 8, tied=True),
    "H100",
    {"batch_size": 1, "seq_len": 65536, "accumulate": 2, "lora": 16},
)

# Offloading that compute hides is predicted to cost nothing, so those rows are the ones before.
STEPS = {
    "torchtune, eager": _torchtune("nothing", 7075),
    "torchtune, compiled": _torchtune(None, 8998),
    "torchtune, and a chunked loss": _torchtune(None, 9174),
    "torchtune, and checkpointing": _torchtune("compiled_expert", 7210),
    "torchtune, and offloading": _torchtune("compiled_expert", 7301),
    "prime-rl": Published(_PRIME_RL, "compiled_expert", 31.49),
    "prime-rl, and offloading": Published(_PRIME_RL, "compiled_expert", 32.44),
    "LLMQ, H100": _llmq(qwen("qwen2", 3584, 18944, 28, 28, 4), "H100", 37.94),
    "LLMQ, RTX 4090": _llmq(
        qwen("qwen2", 1536, 8960, 28, 12, 2, tied=True), "4090", 37.25
    ),
}
