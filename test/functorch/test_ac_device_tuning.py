# Owner(s): ["module: functorch"]
from unittest import mock

from ac_common import budget_config
from ac_common_limit import MemoryLimitTestCase

import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import tuning_memory
from torch._inductor.fx_passes import pad_mm
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.utils import fresh_cache
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import (
    parametrize,
    run_tests,
    slowTest,
    subtest,
)
from torch.utils.memory_limit import MemoryLimit


MiB = 2**20


def peak_limit(nbytes):
    return budget_config(1.0, "peak_aware", activation_memory_peak_limit=nbytes)


class TestTuning(MemoryLimitTestCase):
    def setUp(self):
        super().setUp()
        # What has been timed once is not timed again.
        cache = fresh_cache()
        cache.__enter__()
        self.addCleanup(cache.__exit__, None, None, None)
        pad_mm.get_pad_cache.cache_clear()
        self.addCleanup(pad_mm.get_pad_cache.cache_clear)
        torch.cuda.reset_peak_memory_stats()

    @parametrize(
        "limit",
        [MemoryLimit, subtest(peak_limit, decorators=[slowTest])],
        lambda f: f.__name__,
    )
    @parametrize("pads", [subtest(False, decorators=[slowTest]), True])
    def test_an_unaligned_head_is_timed_without_its_logits(self, device, limit, pads):
        head = nn.Linear(768, 50257, device=device, dtype=torch.bfloat16)
        x = torch.ones(2**15, 768, device=device, dtype=torch.bfloat16)
        labels = torch.zeros(len(x), device=device, dtype=torch.long)
        loss = torch.compile(lambda x: F.cross_entropy(head(x).float(), labels))
        held_bytes, nbytes = torch.cuda.memory_allocated(), 1024 * MiB
        with (
            mock.patch.object(pad_mm, "is_padded_faster", return_value=pads) as timed,
            mock.patch.object(pad_mm, "is_mm_compute_bound", return_value=True),
            limit(nbytes + held_bytes * (limit is MemoryLimit)),
        ):
            loss(x.requires_grad_()).backward()
        self.assertTrue(timed.called)
        self.assertLess(torch.cuda.max_memory_allocated() - held_bytes, 1.05 * nbytes)

    def test_a_smaller_matmul_has_the_alignment_and_layout_of_the_whole(self, device):
        def timed(nbytes, *shapes):
            with FakeTensorMode():
                a, b, *bias = (torch.empty(shape, device=device) for shape in shapes)
                b = b.mT
            should_pad = mock.Mock()
            with peak_limit(nbytes):
                tuning_memory.pads_within_limit(should_pad)(None, a, b, None, *bias)
            if not should_pad.called:
                return None
            _, a, b, _, bias = should_pad.call_args.args
            self.assertEqual((a.stride(-1), b.stride(-2)), (1, 1))
            return [tuple(x.shape) for x in (a, b, bias) if x is not None]

        shapes = (9001, 768), (50257, 768), (50257,)
        whole = [(9001, 768), (768, 50257), (50257,)]
        self.assertEqual(timed(2**40, *shapes), whole)
        self.assertEqual(timed(2**28, *shapes), [(2249, 768), (768, 3137), (3137,)])
        self.assertEqual(timed(2**20, *shapes), None)
        batched = timed(2**28, (64, 999, 64), (64, 999, 64))
        self.assertEqual(batched, [(8, 999, 64), (8, 64, 999)])

    @parametrize("spare_mib", [32, 1024])
    def test_tuning_a_kernel_that_overwrites_its_input(self, device, spare_mib):
        weight = nn.Parameter(torch.ones(64, 64, device=device))
        x = torch.ones(2**19, 64, device=device)
        (
            x[:8] @ weight
        ).sum().backward()  # cuBLAS may keep a workspace for each thread.
        other = torch.ones(64, 64, device=device)
        forward = torch.compile(lambda x: ((x @ other).sin(), weight.sum()))
        needed_bytes = torch.cuda.memory_allocated() + x.nbytes
        nbytes = needed_bytes + (32 + spare_mib) * MiB
        clone = CachingAutotuner.maybe_clone_args
        mutated = []

        def noting_clones(tuner, *args, **kwargs):
            mutated.extend(tuner.mutated_arg_names)
            return clone(tuner, *args, **kwargs)

        with (
            mock.patch.object(CachingAutotuner, "maybe_clone_args", noting_clones),
            MemoryLimit(nbytes, device) as limit,
        ):
            forward(x)[1].backward()
        self.assertTrue(mutated)
        self.assertLessEqual(torch.cuda.max_memory_allocated(), nbytes)
        self.assertEqual(limit.peak_bytes, needed_bytes, atol=MiB, rtol=0)


instantiate_device_type_tests(TestTuning, globals(), only_for="cuda")


if __name__ == "__main__":
    run_tests()
