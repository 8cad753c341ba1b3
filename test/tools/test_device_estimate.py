# Owner(s): ["module: functorch"]

import tempfile

import transformers
from ac_common_limit import MemoryLimitTestCase
from test_estimate import save_llama

import torch
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import run_tests, slowTest
from torch.utils.memory_limit import MemoryLimit
from torch_knapsack.by_layer import LossByLayer
from torch_knapsack.estimate import estimate


class TestEstimateAgainstAllocator(MemoryLimitTestCase):
    @slowTest
    def test_peaks_are_within_5_percent(self, device):
        with tempfile.TemporaryDirectory() as folder:
            save_llama(folder, layers=8)
            config = transformers.AutoConfig.from_pretrained(folder)
            answer = estimate(folder, "H100", batch_size=16, limit="8GiB")
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16
            )
            ids = torch.ones(16, 2048, dtype=torch.long)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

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
        eager_bytes = peak_bytes(lambda **batch: model(**batch).loss)
        predicted_bytes = answer.rivals["nothing"].peak_bytes
        self.assertEqual(predicted_bytes / eager_bytes, 1, atol=0.05, rtol=0)


instantiate_device_type_tests(TestEstimateAgainstAllocator, globals(), only_for="cuda")


if __name__ == "__main__":
    run_tests()
