"""Finds the largest batch of a Hugging Face trainer before it trains."""

import heapq
import logging
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch._higher_order_ops.generator_replay import drawing_from, generator_states
from torch.utils._pytree import tree_leaves


log = logging.getLogger(__name__)


def first_shape(batch: Any) -> tuple[int, ...]:
    """That of its tokens, or else of its first input with more than one dimension."""
    if hasattr(batch, "keys"):  # A tokenizer's batch is no dict.
        batch = batch["input_ids"] if "input_ids" in batch else dict(batch)
    tensors = [x for x in tree_leaves(batch) if torch.is_tensor(x)]
    first = next((x for x in tensors if x.dim() > 1), next(iter(tensors), None))
    return () if first is None else tuple(first.shape)


def _lengths(dataset: Any) -> list[Sequence[int]]:
    """Those of each column of tokens. Only rows that are stored are read."""
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(dataset, datasets.Dataset):
        import pyarrow.compute

        table = dataset.with_format("arrow")
        names = [name for name in dataset.column_names if name.endswith("_ids")]
        columns = (table.select_columns(name)[:][name] for name in names)
        return [
            pyarrow.compute.call_function("list_value_length", [column]).to_pylist()
            for column in columns
        ]
    if isinstance(dataset, list) and dataset:
        names = [name for name in dataset[0] if name.endswith("_ids")]
        return [[len(row[name]) for row in dataset] for name in names]
    return []


def _largest(trainer: Any) -> tuple[int, ...] | None:
    dataset, rows = trainer.train_dataset, trainer._train_batch_size
    columns = _lengths(dataset)
    if len(columns) > 1:  # A prompt and its answer are joined.
        columns.append(list(map(sum, zip(*columns))))
    collate = trainer._get_collator_with_removed_columns(trainer.data_collator)
    shapes = set()
    for lengths in columns:
        for choose in (heapq.nlargest, heapq.nsmallest):
            chosen = choose(rows, range(len(lengths)), key=lengths.__getitem__)
            shapes.add(first_shape(collate([dataset[i] for i in chosen])))
    return tuple(map(max, zip(*shapes))) if len(shapes) > 1 else None


def largest_batch(trainer: Any) -> tuple[int, ...] | None:
    """None if all are alike, or if it cannot be known without running the user's loader."""
    # A collator may draw masks.
    with drawing_from(generator_states(())):
        try:
            return _largest(trainer)
        except Exception:
            # A subclass may make its batches in any way. Sizes are then learned as they come.
            log.debug("The largest batch is not known", exc_info=True)
            return None
