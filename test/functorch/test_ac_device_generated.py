# Owner(s): ["module: functorch"]
from ac_common import budget_config
from ac_common_limit import MemoryLimitTestCase
from ac_common_tiles import batch, LanguageModel
from activation_benchmark.measure import peak_bytes

import torch
from torch import nn
from torch._inductor import generated_memory
from torch.testing._internal.common_device_type import (
    instantiate_device_type_tests,
    onlyCUDA,
)
from torch.testing._internal.common_utils import run_tests, slowTest


class TestGeneratedMemory(MemoryLimitTestCase):
    def assertCounted(self, model, inputs):
        """Forward and backward each add to the live bytes what was counted."""
        device, counted, losses = inputs[0].device, {}, []

        def notify(nbytes, is_backward):
            counted[is_backward] = nbytes

        forward = torch.compile(model, fullgraph=True)
        observer = generated_memory.Observer(device, (), lambda _: 0, notify)
        with generated_memory.observed_by(observer):
            with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
                forward(*inputs).backward()
        model.zero_grad()
        measured = peak_bytes(lambda: losses.append(forward(*inputs)), device)
        self.assertEqual(counted[False], measured, rtol=0.05, atol=0)
        if device.type != "cpu":  # The CPU's profiler does not see earlier tensors go.
            measured = peak_bytes(losses[0].backward, device)
            self.assertEqual(counted[True], measured, rtol=0.05, atol=40 * 2**20)

    @slowTest
    def test_overwritten_and_concatenated_buffers_count_once(self, device):
        class Joined(nn.Linear):
            def forward(self, x):
                parts = super().forward(x), (x @ x[:64]).sin() @ self.weight
                return torch.cat(parts).cumsum(1).square().sum()

        rows = 4096 if device == "cpu" else 2**22
        inputs = [torch.ones(rows, 64, device=device)]
        with budget_config(1.0, "dp", donated_buffer=False):
            self.assertCounted(Joined(64, 64, device=device), inputs)

    @onlyCUDA
    def test_the_body_of_a_loop_counts(self, device):
        inputs = batch(8, 2**19, device=device)
        with budget_config(0.3, "peak_aware", donated_buffer=False):
            self.assertCounted(LanguageModel().to(device), inputs)

    @onlyCUDA
    def test_an_embeddings_gradient_is_not_made_in_float32(self, device):
        table = nn.Embedding(2**18, 512, device=device, dtype=torch.bfloat16)
        ids = torch.arange(64, device=device)
        loss = torch.compile(lambda: table(ids).float().square().sum())
        observer = generated_memory.Observer(
            ids.device, (), lambda _: 0, lambda *_: None
        )
        with generated_memory.observed_by(observer):
            loss().backward()
        table.zero_grad()
        nbytes = peak_bytes(lambda: loss().backward(), device)
        self.assertLess(nbytes, 1.2 * table.weight.nbytes)


instantiate_device_type_tests(TestGeneratedMemory, globals(), only_for=("cpu", "cuda"))


if __name__ == "__main__":
    run_tests()
