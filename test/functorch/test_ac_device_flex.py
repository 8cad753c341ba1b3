# Owner(s): ["module: functorch"]
from ac_common_limit import MemoryLimitTestCase

import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import run_tests, slowTest
from torch.utils.memory_limit import MemoryLimit


LENGTH = 8192


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(1024, 3072, False) for _ in range(8))

    def forward(self, x, mask):
        for layer in self.layers:
            q, k, v = layer(x).unflatten(-1, (3, 16, 64)).permute(2, 0, 3, 1, 4)
            x = x + flex_attention(q, k, v, block_mask=mask).transpose(1, 2).flatten(2)
        return x.float().square().mean()


class TestFlexAttention(MemoryLimitTestCase):
    @slowTest
    def test_attention_within_documents_is_planned_and_recomputed(self, device):
        document = torch.arange(LENGTH, device=device) // 1000
        mask = create_block_mask(
            lambda b, h, q, k: (q >= k) & (document[q] == document[k]),
            None,
            None,
            LENGTH,
            LENGTH,
            device,
        )
        model = Attention().to(device, torch.bfloat16)
        x = torch.ones(8, LENGTH, 1024, device=device, dtype=torch.bfloat16)
        # The default plan saves 40 times x. This is too little for even two of each layer's five.
        nbytes = torch.cuda.memory_allocated(device) + 21 * x.nbytes
        compiled, limit = torch.compile(model), MemoryLimit(nbytes)
        for _ in range(4):
            torch.cuda.reset_peak_memory_stats(device)
            with limit:
                compiled(x, mask).backward()
                model.zero_grad()
            self.assertLessEqual(torch.cuda.max_memory_allocated(device), nbytes)
        self.assertTrue(limit.settled)
        # The projections are 16% of forward.
        self.assertGreater(limit.recomputed_share, 0.2)


instantiate_device_type_tests(TestFlexAttention, globals(), only_for="cuda")


if __name__ == "__main__":
    run_tests()
