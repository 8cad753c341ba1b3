"""
The start of LoRA runs at full size, on CUDA or the mock of it.

Without a limit, each layer is under plain torch.compile, with the library's checkpointing.
"""

import contextlib
import functools
import os
import random
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch._functorch.config
import torch._inductor.config


_LONGEST, _ROWS = 2048, 64
# Heights and widths, in pixels. Flux has a token for 16 x 16 of them.
_BUCKETS = (896, 1152), (768, 768), (1024, 1024), (832, 1216), (512, 768), (640, 1536)


class Start(NamedTuple):
    cpu_seconds: float
    # The most that was reserved, over the limit.
    share: float
    graphs: int


def timed(train: Callable[[], object], limit: Any) -> Start:
    from torch._dynamo.utils import counters

    torch._inductor.config.fx_graph_cache = True
    torch._functorch.config.enable_autograd_cache = True
    # Or Dynamo gives up on a checkpointed layer, and the rival would run eagerly.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = not limit
    start = sum(os.times()[:4])
    train()
    seconds = sum(os.times()[:4]) - start
    if not (graphs := counters["stats"]["unique_graphs"]):
        raise RuntimeError("nothing was compiled")
    limit_bytes = limit._controller.limits.nbytes if limit else float("inf")
    return Start(seconds, torch.cuda.max_memory_reserved() / limit_bytes, graphs)


def sft(layers: int | None, steps: int, limit: str | None) -> Start:
    """SFTTrainer with its defaults, on Qwen3 8B's shape."""
    import datasets
    import peft
    import tokenizers
    import transformers
    import trl

    from torch_knapsack.hf import limit_memory

    config = transformers.Qwen3Config(
        hidden_size=4096,
        intermediate_size=12288,
        num_hidden_layers=layers or 36,
        num_key_value_heads=8,
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16
        )
    words = tokenizers.models.WordLevel({"pad": 0, "end": 1}, unk_token="pad")
    lengths = random.Random(0).choices(range(_LONGEST // 8, _LONGEST), k=_ROWS)
    with tempfile.TemporaryDirectory() as folder:
        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig(
                folder,
                per_device_train_batch_size=2,
                max_length=_LONGEST,
                max_steps=steps,
                save_strategy="no",
                disable_tqdm=True,
                dataloader_pin_memory=False,
            ),
            train_dataset=datasets.Dataset.from_dict(
                {"input_ids": [[2] * length for length in lengths]}
            ),
            processing_class=transformers.PreTrainedTokenizerFast(
                tokenizer_object=tokenizers.Tokenizer(words),
                pad_token="pad",
                eos_token="end",
            ),
            peft_config=peft.LoraConfig(r=16, target_modules="all-linear"),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        memory_limit: Any = limit and limit_memory(trainer, limit)
        for layer in () if limit else model.model.layers:
            layer.compile()
        return timed(trainer.train, memory_limit)


def flux_lora(layers: int | None, device: str) -> Any:
    """Its weights are not initialized. A third of the layers have two streams."""
    import diffusers
    import peft

    double = (layers := layers or 57) // 3
    with torch.device("meta"):
        model: Any = diffusers.FluxTransformer2DModel(
            num_layers=double, num_single_layers=layers - double
        )
    model = model.bfloat16().to_empty(device=device).requires_grad_(False)
    targets = ["to_q", "to_k", "to_v", "to_out.0"]
    model.add_adapter(peft.LoraConfig(r=16, target_modules=targets))
    return model


def flux_batch(tokens: int) -> dict[str, torch.Tensor]:
    shapes = {
        "hidden_states": (1, tokens, 64),
        "encoder_hidden_states": (1, 512, 4096),
        "pooled_projections": (1, 768),
        "timestep": (1,),
        "img_ids": (tokens, 3),
        "txt_ids": (512, 3),
    }
    zeros = functools.partial(torch.zeros, dtype=torch.bfloat16, device="cuda")
    return {name: zeros(shape) for name, shape in shapes.items()}


def flux_error(output: Any) -> torch.Tensor:
    return output.sample.float().square().mean()


def flux(layers: int | None, steps: int, limit: str | None) -> Start:
    """A plain loop over buckets of images."""
    from torch.utils.memory_limit import MemoryLimit
    from torch_knapsack.by_layer import LossByLayer

    model = flux_lora(layers, "cuda")
    trained = (x for x in model.parameters() if x.requires_grad)
    optimizer = torch.optim.AdamW(trained, fused=True)

    def plain_loss(**batch: Any) -> torch.Tensor:
        return flux_error(model(**batch))

    counts = [height * width // 256 for height, width in _BUCKETS]
    memory_limit, loss_of = limit and MemoryLimit(limit), plain_loss
    if limit:
        loss_of = LossByLayer(model, flux_error, largest=(1, max(counts), 64))
    else:
        model.enable_gradient_checkpointing()
        for layer in (*model.transformer_blocks, *model.single_transformer_blocks):
            layer.compile()

    def train() -> None:
        for step in range(steps):
            tokens = counts[step % len(counts)]
            with memory_limit or contextlib.nullcontext():
                loss_of(**flux_batch(tokens)).backward()
                optimizer.step()
                optimizer.zero_grad()

    return timed(train, memory_limit)
