"""A rank of a Trainer's job on a pretrained model. Rank 0 writes the logs as JSON."""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics

import transformers

import torch
from torch_knapsack.hf import limit_memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--limit")
    parser.add_argument("--backend")
    parser.add_argument("--resume")
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    ids = torch.tensor(tokenizer(topics["types"]).input_ids[: 20 * 256]).view(20, 256)
    examples = [{"input_ids": row, "labels": row} for row in ids]
    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype="float32"),
        transformers.TrainingArguments(
            args.folder,
            use_cpu=True,
            ddp_backend="gloo",
            max_steps=4,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            logging_steps=1,
            eval_strategy="steps",
            eval_steps=2,
            save_steps=2,
            torch_compile_backend=args.backend if args.limit else None,
        ),
        train_dataset=examples[:16],
        eval_dataset=examples[16:],
    )
    limit = limit_memory(trainer, args.limit) if args.limit else None
    trainer.train(args.resume)
    if trainer.is_world_process_zero():
        print(limit)
        (args.folder / "logs.json").write_text(json.dumps(trainer.state.log_history))


if __name__ == "__main__":
    main()
