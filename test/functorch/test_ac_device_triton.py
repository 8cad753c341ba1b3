# Owner(s): ["module: functorch"]
from unittest import mock

from ac_common_limit import MemoryLimitTestCase
from ac_common_peak import plan_and_measure
from ac_common_tiles import cross_entropy

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import tile_loop
from torch._inductor.utils import fresh_cache
from torch.nn.attention import sdpa_kernel, SDPBackend
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import (
    parametrize,
    run_tests,
    slowTest,
    subtest,
)
from torch.utils._triton import has_triton_package
from torch.utils.memory_limit import MemoryLimit


LOSSES = {
    "shifted": lambda z, y: cross_entropy(
        z.float(), F.pad(y, (0, 1), value=-100)[:, 1:]
    ),
    "gathered": lambda z, y: z.float().log_softmax(-1).gather(-1, y[..., None]).mean(),
    "half": cross_entropy,
    "capped": lambda z, y: cross_entropy((30 * (z / 30).tanh()).float(), y),
    "smoothed": lambda z, y: cross_entropy(z.float(), y, label_smoothing=0.1),
}


class Head(nn.Linear):
    def __init__(self, loss):
        super().__init__(512, 32000, bias=False)
        self.loss = loss

    def forward(self, x, labels):
        return self.loss(super().forward(x), labels)


class MaskedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(128, 384) for _ in range(3))

    def forward(self, x, is_real):
        positions = torch.arange(x.size(1), device=x.device)
        for number, layer in enumerate(self.layers):
            q, k, v = layer(x).unflatten(-1, (3, 8, 16)).permute(2, 0, 3, 1, 4)
            mask = (positions[:, None] + number >= positions) & is_real[:, None, None]
            # With dropout it is not run again, so only its backward reads the new mask.
            x = F.scaled_dot_product_attention(q, k, v, mask, dropout_p=0.1)
            x = x.transpose(1, 2).flatten(2)
        return x


if has_triton_package():
    import triton
    import triton.language as tl

    @triton.jit
    def square_kernel(source, target, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(source + offsets)
        tl.store(target + offsets, x * x)


class Square(torch.autograd.Function):
    """As a library's kernel does, it fills a tensor that it has just made."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        square_kernel[(x.numel() // 1024,)](x, result := torch.empty_like(x), 1024)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


class WithKernel(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(256, 4096), nn.Linear(4096, 256)

    def forward(self, x):
        return x + self.down(Square.apply(self.up(x)))


class TestTriton(MemoryLimitTestCase):
    def predicted(self, model, inputs, budget, backend="inductor", **options):
        model = model.to(inputs[0].device, torch.bfloat16)
        plan, measured = plan_and_measure(
            model, inputs, budget, "peak_aware", backend, **options
        )
        self.assertEqual(plan.predicted_peak_bytes, measured, rtol=0.05, atol=0)
        return plan

    @parametrize(
        "loss",
        [
            subtest(name, decorators=[slowTest] * (name not in ("shifted", "gathered")))
            for name in LOSSES
        ],
    )
    def test_a_head_in_tiles_is_predicted(self, device, loss):
        x = torch.ones(4, 2048, 512, device=device, dtype=torch.bfloat16)
        labels = torch.zeros(4, 2048, device=device, dtype=torch.long)
        self.assertTrue(self.predicted(Head(LOSSES[loss]), [x, labels], 0.3).tiled)

    def test_a_recomputed_mask_is_not_written_for_each_head(self, device):
        x = torch.ones(8, 2048, 128, device=device, dtype=torch.bfloat16)
        is_real = torch.ones(8, 2048, device=device, dtype=torch.bool)
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            self.predicted(
                MaskedAttention(), [x, is_real], 0.0, activation_memory_tiling=False
            )

    def test_a_kernel_that_fills_a_fresh_tensor_is_recomputed(self, device):
        x = torch.ones(8192, 256, device=device, dtype=torch.bfloat16)
        model = nn.Sequential(*(WithKernel() for _ in range(8))).to(x)
        plan, _ = plan_and_measure(model, [x], 0.0, "peak_aware", "inductor")
        # The kernel has eight results, each 16 times as large as an input.
        self.assertLess(plan.saved_bytes, 4 * 16 * x.nbytes)

    def test_cublas_workspace_is_predicted(self, device):
        x = torch.ones(4096, 512, device=device, dtype=torch.bfloat16)
        model = nn.Sequential(nn.Linear(512, 512, False), nn.Linear(512, 512, False))
        self.predicted(model, [x], 1.0, "aot_eager")

    def test_code_that_needs_more_than_was_predicted_never_runs(self, device):
        head = Head(LOSSES["shifted"]).to(device, torch.bfloat16)
        x = torch.ones(4, 2048, 512, device=device, dtype=torch.bfloat16)
        labels = torch.zeros(4, 2048, device=device, dtype=torch.long)
        # Before 2.15 cuBLAS keeps a workspace for each thread, which both runs must have.
        torch.autograd.grad(nn.functional.linear(x[0], head.weight).sum(), head.weight)
        nbytes = torch.cuda.memory_allocated(device) + 1000 * 2**20

        def peaks():
            forward, limit = torch.compile(head), MemoryLimit(nbytes)
            for _ in range(5):
                torch.cuda.reset_peak_memory_stats(device)
                with limit:
                    forward(x, labels).backward()
                    head.zero_grad()
                yield limit.peak_bytes, torch.cuda.max_memory_allocated(device)

        # Without these a tile takes twice the prediction, which a small one hides.
        with fresh_cache(), mock.patch.object(tile_loop, "TILE_SETTINGS_ON_GPU", {}):
            for is_cached in (False, True):
                counters.clear()
                own, allocated = zip(*peaks())
                self.assertLessEqual(max(allocated), nbytes)
                self.assertGreater(own[-1], nbytes / 2)
                misses = counters["inductor"]["fxgraph_cache_miss"]
                self.assertEqual(misses == 0, is_cached)


instantiate_device_type_tests(TestTriton, globals(), only_for="cuda")


if __name__ == "__main__":
    run_tests()
