# Owner(s): ["module: functorch"]

import contextlib
import random
import re
import tempfile
from unittest import mock

import transformers
from ac_common_limit import MemoryLimitTestCase
from test_estimate import save_llama

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import run_tests, slowTest
from torch.utils.memory_limit import MemoryLimit
from torch_knapsack.by_layer import LossByLayer
from torch_knapsack.estimate import estimate
from torch_knapsack.estimate.dry.blocks import Blocks


def training(config, rows, device):
    with torch.device(device):
        loader = transformers.AutoModelForCausalLM
        model = loader.from_config(config, dtype=torch.bfloat16)
        ids = torch.ones(rows, 2048, dtype=torch.long)
    return model, torch.optim.AdamW(model.parameters(), fused=True), ids


class GroupedAttention(nn.Module):
    """Inductor generates few kernels for it."""

    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList(nn.Linear(1024, n, False) for n in (1024, 256, 256))

    def forward(self, x):
        qkv = (part(x).unflatten(2, (-1, 128)).transpose(1, 2) for part in self.parts)
        y = F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)
        return y.transpose(1, 2).flatten(2)


def attention_step():
    model = nn.Sequential(*(GroupedAttention() for _ in range(4))).cuda().bfloat16()
    return (
        model,
        torch.ones(8, 8192, 1024, dtype=torch.bfloat16, device="cuda"),
        torch.sum,
    )


class TestEstimateAgainstAllocator(MemoryLimitTestCase):
    def test_blocks_are_cut_as_the_allocator_cuts_them(self, device):
        def grown():
            now = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
            return now[0] - start[0], now[1] - start[1]

        start = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        generator, blocks, live = random.Random(0), Blocks(), []
        with torch.cuda.stream(torch.cuda.Stream()):  # It has no blocks yet.
            for _ in range(400):
                if live and generator.random() < 0.45:
                    blocks.free(live.pop(generator.randrange(len(live)))[1])
                else:
                    nbytes = int(2 ** generator.uniform(4, 26))
                    block = blocks.allocate(nbytes, None)
                    live += [
                        (torch.empty(nbytes, dtype=torch.uint8, device=device), block)
                    ]
                stats = blocks.statistics()
                expected = stats.allocated_bytes, stats.reserved_bytes
                self.assertEqual(grown(), expected, atol=2**21, rtol=0.02)

    def test_peaks_of_a_small_step_are_within_5_percent(self, device):
        # A tighter limit compiles several plans, and is left to the slow tests.
        answer = estimate(attention_step, "H100", limit="4GiB")
        model, x, loss_fn = attention_step()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

        def peak_bytes(loss_of, limit):
            for _ in range(4):
                torch.cuda.reset_peak_memory_stats()
                with limit:
                    loss_of().backward()
                    optimizer.step()
                    optimizer.zero_grad()
            return torch.cuda.max_memory_allocated()

        def loss_of():
            return loss_fn(model(x))

        planned_bytes = peak_bytes(torch.compile(loss_of), MemoryLimit("4GiB"))
        eager_bytes = peak_bytes(loss_of, contextlib.nullcontext())
        self.assertEqual(answer.peak_bytes / planned_bytes, 1, atol=0.05, rtol=0)
        predicted_bytes = answer.rivals["nothing"].peak_bytes
        self.assertEqual(predicted_bytes / eager_bytes, 1, atol=0.05, rtol=0)

    @slowTest
    def test_peaks_are_within_5_percent(self, device):
        with tempfile.TemporaryDirectory() as folder:
            save_llama(folder, layers=8)
            config = transformers.AutoConfig.from_pretrained(folder)
            answer = estimate(folder, "H100", batch_size=16, limit="8GiB")
        model, optimizer, ids = training(config, 16, device)

        def peak_bytes(loss_of):
            torch.cuda.reset_peak_memory_stats()
            loss_of(input_ids=ids, labels=ids, use_cache=False).backward()
            optimizer.step()
            optimizer.zero_grad()
            return torch.cuda.max_memory_allocated()

        limit, loss_of = MemoryLimit("8GiB"), LossByLayer(model)
        for _ in range(8):
            with limit:
                planned_bytes = peak_bytes(loss_of)
        self.assertEqual(answer.peak_bytes / planned_bytes, 1, atol=0.05, rtol=0)
        # Without values, as on the mock, each row would pass for several and get a mask.
        packed = "transformers.masking_utils.find_packed_sequence_indices"
        with mock.patch(packed, return_value=None):
            eager_bytes = peak_bytes(lambda **batch: model(**batch).loss)
        predicted_bytes = answer.rivals["nothing"].peak_bytes
        self.assertEqual(predicted_bytes / eager_bytes, 1, atol=0.05, rtol=0)

    @slowTest
    def test_lowest_peak_of_a_mixture_is_within_5_percent(self, device):
        config = transformers.OlmoeConfig(num_hidden_layers=2, intermediate_size=1024)
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            answer = estimate(folder, "H100", batch_size=64, limit="16GiB")
        model, optimizer, ids = training(config, 64, device)
        limit, loss_of = MemoryLimit("16GiB"), LossByLayer(model)
        with self.assertRaises(torch.OutOfMemoryError) as caught:
            for _ in range(
                2
            ):  # The first step's plans are guesses, and not the leanest.
                with limit:
                    loss_of(input_ids=ids, labels=ids).backward()
                    optimizer.step()
                    optimizer.zero_grad()
        (lowest,) = re.findall(r"\((\d+) bytes\)", str(caught.exception))
        self.assertFalse(answer.fits)
        self.assertEqual(answer.lowest_bytes / int(lowest), 1, atol=0.05, rtol=0)


instantiate_device_type_tests(TestEstimateAgainstAllocator, globals(), only_for="cuda")


if __name__ == "__main__":
    run_tests()
