"""Trains a case on CUDA as a user would write it, and prints the allocator's peak."""

import contextlib
import json
import sys
import traceback
from typing import Any

import transformers as hf
import transformers.masking_utils
from activation_benchmark import arms, by_hand

import torch
from torch.utils.memory_limit import MemoryLimit
from torch_knapsack.by_layer import LossByLayer
from torch_knapsack.estimate.optimizers import OPTIMIZERS
from torch_knapsack.trainers.layers import layers_of


_MOST_STEPS = 10


def _model(folder: str, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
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
    with torch.device("meta" if options.get("host") else "cuda"):
        model = loader.from_config(config, dtype=dtype)
    if options.get("host"):  # It may be too large to be built on the card.
        model.to_empty(device="cpu").tie_weights()
    with torch.device("cuda"):
        labels = torch.ones((rows, length) if length else (rows,), dtype=torch.long)
        if length:
            return model, {"input_ids": labels.clone(), "labels": labels}
        images = torch.zeros(rows, 3, 224, 224, dtype=dtype)
        return model, {"pixel_values": images, "labels": labels}


def _adapted(model: Any, options: dict[str, Any]) -> Any:
    import peft

    if options.get("load_in_4bit"):
        import bitsandbytes as bnb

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
    model, batch = _model(folder, options)
    model = (_adapted(model, options) if options.get("lora") else model).train()
    is_ours = arm in ("layers", "whole")
    limit: Any = is_ours and MemoryLimit("90%", host=options.get("host"))
    model = limit.place(model) if limit else model.cuda()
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
    optimizer = OPTIMIZERS[options.get("optimizer", "adamw")].make(trained)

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


if __name__ == "__main__":
    print(json.dumps(train(*json.loads(sys.argv[1]))))
