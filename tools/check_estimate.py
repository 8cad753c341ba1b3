"""
Compare ``torch-knapsack estimate`` with the allocator of the mock GPU.

It needs a patched CUDA build. Each case is estimated, and then trained on the mock as a
user would write it. With --find, the largest size is trained, and one 15% larger.
"""

import argparse
import contextlib
import json
import math
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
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


def _batch(batch_size: int, seq_len: int | None = None, **more: Any) -> dict[str, Any]:
    return {"batch_size": batch_size, "seq_len": seq_len, **more}


LLAMA_1B, LLAMA_3B = (
    _llama(2048, 8192, 16, 32, tied=True),
    _llama(3072, 8192, 28, 24, tied=True),
)
LLAMA_8B, LLAMA_70B = _llama(4096, 14336, 32, 32), _llama(8192, 28672, 80, 64)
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
_MOST_STEPS = 10
_TOLERANCE = 0.05
_ABOVE = 1.15


def _model(folder: str, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    import transformers as hf
    import transformers.masking_utils

    import torch

    # The mock has no values, so every row would pass for several, and get a mask.
    masks: Any = hf.masking_utils
    find_packed = masks.find_packed_sequence_indices
    masks.find_packed_sequence_indices = lambda ids: (
        find_packed(ids) if torch.compiler.is_compiling() else None
    )
    config = hf.AutoConfig.from_pretrained(folder)
    config.use_cache = False
    dtype = getattr(torch, options.get("dtype", "bfloat16"))
    rows, length = options["batch_size"], options["seq_len"]
    loader = {"bert": hf.AutoModelForMaskedLM, "t5": hf.AutoModelForSeq2SeqLM}.get(
        config.model_type,
        hf.AutoModelForCausalLM if length else hf.AutoModelForImageClassification,
    )
    with torch.device("cuda"):
        model = loader.from_config(config, dtype=dtype)
        labels = torch.ones((rows, length) if length else (rows,), dtype=torch.long)
        if length:
            return model, {"input_ids": labels.clone(), "labels": labels}
        images = torch.zeros(rows, 3, 224, 224, dtype=dtype)
        return model, {"pixel_values": images, "labels": labels}


def _adapted(model: Any, options: dict[str, Any]) -> Any:
    import peft

    if options.get("load_in_4bit"):
        import bitsandbytes as bnb

        import torch

        for path, old in list(model.model.named_modules()):
            if isinstance(old, torch.nn.Linear):
                sizes = old.in_features, old.out_features
                new = bnb.nn.Linear4bit(*sizes, False, old.weight.dtype, device="meta")
                quantized: Any = bnb.nn.Params4bit
                new.weight = quantized(
                    old.weight.data, compress_statistics=False, quant_type="nf4"
                ).cuda()
                model.model.set_submodule(path, new)
                del old.weight
        model.is_loaded_in_4bit = True
    config = peft.LoraConfig(r=options["lora"], target_modules="all-linear")
    return peft.get_peft_model(model, config)


def train(folder: str, options: dict[str, Any], arm: str) -> int | None:
    """The allocator's peak in a settled step, or None if the step does not fit."""
    from activation_benchmark import arms, by_hand

    import torch
    from torch.utils.memory_limit import MemoryLimit
    from torch_knapsack.by_layer import layers_of, LossByLayer
    from torch_knapsack.estimate.training import OPTIMIZERS

    model, batch = _model(folder, options)
    model = (_adapted(model, options) if options.get("lora") else model).train()
    loss_of, layers = model, layers_of(model)
    if arm == "layers":
        loss_of = LossByLayer(model, dynamic=False)
    elif arm == "whole":
        loss_of = torch.compile(lambda **batch: model(**batch).loss, dynamic=False)
    elif arm != "nothing":
        classes = [type(layer).__name__ for layer in layers]
        step = arms.Step(model, layer_classes=classes, head=arms.find_head(model))
        by_hand.apply(step, arms.Arm(checkpoint=True, sliced_loss=arm == "expert"))
    if cards := options.get("cards"):
        from torch.distributed.fsdp import fully_shard
        from torch.testing._internal.distributed.fake_pg import FakeStore

        torch.distributed.init_process_group(
            "fake", store=FakeStore(), rank=0, world_size=cards
        )
        for module in (*layers, loss_of):
            fully_shard(module)
    trained = [x for x in model.parameters() if x.requires_grad]
    optimizer = OPTIMIZERS[options.get("optimizer", "adamw")](trained)
    is_ours = arm in ("layers", "whole")
    limit: Any = is_ours and MemoryLimit("90%", host=options.get("host"))

    def one_loss() -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16, "autocast" in options):
            return loss_of(**batch) if is_ours else loss_of(**batch).loss

    for number in range(_MOST_STEPS):
        is_last = limit.settled if is_ours else number == 1
        torch.cuda.reset_peak_memory_stats()
        try:
            with limit or contextlib.nullcontext():
                for _ in range(options.get("accumulate", 1)):
                    one_loss().backward()
                optimizer.step()
                optimizer.zero_grad()
        except torch.OutOfMemoryError:
            traceback.print_exc()
            return None
        if is_last:
            break
    print(limit or "", file=sys.stderr)
    return torch.cuda.max_memory_allocated()


def _run(command: list[str], log: Any) -> Any:
    path = os.pathsep.join([str(Path(__file__).parent), os.getenv("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, *command],
        stdout=subprocess.PIPE,
        stderr=log,
        env={**os.environ, "PYTHONPATH": path},
        text=True,
    )
    if not done.stdout.strip():
        sys.exit(f"{' '.join(command)} failed; --verbose shows why")
    return json.loads(done.stdout)


def _estimate(folder: str, card: str, options: dict[str, Any], log: Any) -> Any:
    flags = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in options.items()
        if value
    ]
    command = ["-m", "torch_knapsack", "estimate", folder, "--card", card, "--json"]
    return _run([*command, *flags], log)


def _on_mock(folder: str, options: Any, answer: Any, arm: str, log: Any) -> Any:
    is_hopper = answer["card"].startswith("NVIDIA H")
    # A rival's peak is wanted even if the card is too small for it.
    nbytes = answer["card_bytes"] if arm in ("layers", "whole") else 2**40
    mock = ["-m", "mock_gpu", "--skip-triton", "--host", "512GiB"]
    mock += ["--name", answer["card"], "--memory", f"{nbytes // 2**20}MiB"]
    mock += ["--attention", "cudnn" if is_hopper else "flash"]
    return _run([*mock, __file__, "--train", json.dumps([folder, options, arm])], log)


def _print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _compare(name: str, folder: str, rivals: bool, log: Any) -> bool:
    case = CASES[name]
    answer = _estimate(folder, case.card, case.options, log)
    peaks = {case.options.get("compile", "layers"): answer["peak_bytes"]}
    if rivals:
        peaks = {k: v["peak_bytes"] for k, v in answer["rivals"].items() if v}
    errors = []
    for arm, predicted in peaks.items():
        measured = _on_mock(folder, case.options, answer, arm, log) or math.nan
        errors.append(predicted / measured - 1)
        sizes = (f"{n / 2**30:.2f}" for n in (predicted, measured))
        _print_row(name, case.card, arm, *sizes, f"{errors[-1]:+.1%}")
    return all(abs(error) <= _TOLERANCE for error in errors)


def _check_search(name: str, folder: str, arm: str, log: Any) -> bool:
    case, size = CASES[name], SEARCHES[name]
    answer = _estimate(folder, case.card, {**case.options, "find": size}, log)
    counts = answer[size], math.ceil(_ABOVE * answer[size])
    trains = [
        _on_mock(folder, {**case.options, size: count}, answer, arm, log) is not None
        for count in counts
    ]
    verdicts = ("trains" if x else "does not fit" for x in trains)
    _print_row(name, case.card, size, *map("{}: {}".format, counts, verdicts))
    return trains == [True, False]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=CASES, metavar="CASE")
    add("--rivals", action="store_true", help="compare the eager steps' peaks")
    add(
        "--find",
        nargs="?",
        const="layers",
        choices=("layers", "whole"),
        help="check the largest size, on a model that is compiled so",
    )
    add("--verbose", action="store_true", help="show what each run prints")
    add("--train", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        print(json.dumps(train(*args.train)))
        return 0
    import transformers

    log, passed = None if args.verbose else subprocess.DEVNULL, []
    for name in args.only or (SEARCHES if args.find else CASES):
        kind, settings = CASES[name].model
        with tempfile.TemporaryDirectory() as folder:
            transformers.AutoConfig.for_model(kind, **settings).save_pretrained(folder)
            if args.find:
                passed.append(_check_search(name, folder, args.find, log))
            else:
                passed.append(_compare(name, folder, args.rivals, log))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
