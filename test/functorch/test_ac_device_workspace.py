# Owner(s): ["module: functorch"]
import os
from unittest import mock

from ac_common import BudgetTestCase
from ac_common_peak import plan_and_measure
from activation_benchmark.measure import peak_bytes

import torch
import torch.nn.functional as F
from torch import nn
from torch._functorch._activation_checkpointing.memory import workspace
from torch._functorch._activation_checkpointing.memory.backend import BackendModel
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import sdpa_kernel, SDPBackend
from torch.testing._internal.common_device_type import (
    instantiate_device_type_tests,
    onlyCPU,
    onlyCUDA,
)
from torch.testing._internal.common_utils import parametrize, run_tests
from torch.utils.checkpoint import CheckpointPolicy


NO_RULE = -1


class Autocast(nn.Sequential):
    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return super().forward(x).float()


def convolutions(channels, **options):
    layers = (nn.Conv2d(channels, channels, 3, padding=1, **options) for _ in range(3))
    return nn.Sequential(*(x for layer in layers for x in (layer, nn.ReLU())))


MODELS = {
    "narrow": lambda: (convolutions(3), torch.randn(4, 3, 64, 64)),
    "depthwise": lambda: (convolutions(24, groups=24), torch.randn(4, 24, 32, 32)),
    "channels_last": lambda: (
        convolutions(8).to(memory_format=torch.channels_last),
        torch.randn(4, 8, 48, 48).to(memory_format=torch.channels_last),
    ),
    "autocast": lambda: (
        Autocast(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)),
        torch.randn(1024, 64),
    ),
}


def last_op(function, *inputs):
    return make_fx(function, tracing_mode="fake")(*inputs).graph.output_node().args[0]


class TestWorkspace(BudgetTestCase):
    def setUp(self):
        super().setUp()
        workspace._measured.clear()

    def probed(self, node, headroom_bytes=2**30):
        return workspace.WorkspaceProbe(headroom_bytes)(node, BackendModel(), NO_RULE)

    def images(self, device):
        return torch.ones(32, 8, 32, 32, device=device), torch.ones(8, 8, 3, 3).to(
            device
        )

    @onlyCPU
    @parametrize("name", MODELS)
    def test_the_peak_is_predicted(self, device, name):
        model, x = MODELS[name]()
        plan, measured = plan_and_measure(
            model, [x], solver="peak_aware", activation_memory_peak_limit=2**30
        )
        self.assertEqual(plan.predicted_peak_bytes, measured, rtol=0.03, atol=0)

    @onlyCPU
    def test_rule_for_a_first_layer_counts_no_copy_of_the_image(self, device):
        def gradient(image, weight):
            result = torch.conv2d(image, weight, stride=8)
            return torch.autograd.grad(result, weight, result)

        image, weight = torch.ones(6, 3, 64, 64), torch.ones(32, 3, 8, 8)
        graph = make_fx(gradient)(image, weight.requires_grad_()).graph
        (node,) = (n for n in graph.nodes if "convolution_backward" in str(n.target))
        self.assertLess(BackendModel().workspace_bytes(node), image.nbytes)

    @onlyCPU
    @parametrize(
        "has_avx512,has_bfloat16,highest,expected",
        [
            (True, False, "", 4 * 512 * 32),
            (True, True, "AVX512_CORE", 4 * 512 * 32),
            (True, True, "", 0),
            (False, False, "", 0),
        ],
    )
    def test_rule_for_a_matmul_counts_the_sums_of_emulated_bfloat16(
        self, device, has_avx512, has_bfloat16, highest, expected
    ):
        def by_rule(dtype):
            x, weight = (
                torch.ones(512, 64, dtype=dtype),
                torch.ones(64, 32, dtype=dtype),
            )
            return BackendModel().workspace_bytes(last_op(torch.mm, x, weight))

        with (
            mock.patch.dict(os.environ, ONEDNN_MAX_CPU_ISA=highest),
            mock.patch.object(
                torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True
            ),
            mock.patch.multiple(
                torch.cpu,
                _is_avx512_supported=lambda: has_avx512,
                _is_avx512_bf16_supported=lambda: has_bfloat16,
            ),
        ):
            self.assertEqual(by_rule(torch.bfloat16), expected)
            self.assertEqual(by_rule(torch.float32), 0)

    def test_a_probe_sees_what_the_allocator_does(self, device):
        inputs = self.images(device)
        result = torch.conv2d(*inputs)
        expected = peak_bytes(lambda: torch.conv2d(*inputs), device) - result.nbytes
        with torch.profiler.profile(profile_memory=True):
            found = self.probed(last_op(torch.conv2d, *inputs))
        self.assertEqual(found, expected, rtol=0.03, atol=1024)

    @onlyCPU
    def test_a_probe_with_little_headroom_runs_fewer_rows(self, device):
        inputs, headroom_bytes = self.images(device), 2**20
        node = last_op(torch.conv2d, *inputs)
        scaled = self.probed(node, headroom_bytes)
        self.assertTrue(workspace._measured)
        self.assertFalse(any("shape=(32," in call for call in workspace._measured))
        self.assertLess(max(workspace._measured.values()), headroom_bytes)
        self.assertEqual(scaled, self.probed(node), rtol=0.1, atol=0)
        workspace._measured.clear()
        with torch.compiler.config.patch(force_disable_caches=True):
            self.assertEqual(self.probed(node, headroom_bytes=1024), NO_RULE)

    @parametrize(
        "key,value",
        [
            ("recompute", CheckpointPolicy.MUST_SAVE),
            ("partitioner_tag", "must_be_in_forward"),
            ("partitioner_tag", "must_be_in_backward"),
        ],
        name_fn=lambda key, value: getattr(value, "name", value).lower(),
    )
    def test_an_op_that_may_not_move_is_measured(self, device, key, value):
        node = last_op(torch.conv2d, *self.images(device))
        expected = self.probed(node)
        self.assertNotEqual(expected, NO_RULE)
        node.meta[key] = value
        self.assertEqual(self.probed(node), expected)

    @onlyCUDA
    @parametrize(
        "kernel,dtype,shape,key_heads",
        [
            ("CUDNN_ATTENTION", torch.bfloat16, (16, 12, 500, 64), 12),
            ("CUDNN_ATTENTION", torch.bfloat16, (2, 32, 2048, 128), 8),
            ("EFFICIENT_ATTENTION", torch.float32, (512, 4, 72, 8), 4),
            ("EFFICIENT_ATTENTION", torch.bfloat16, (16, 12, 500, 64), 12),
            ("EFFICIENT_ATTENTION", torch.bfloat16, (2, 32, 2048, 128), 32),
            ("FLASH_ATTENTION", torch.bfloat16, (16, 12, 500, 64), 12),
            ("FLASH_ATTENTION", torch.bfloat16, (2, 32, 2048, 128), 8),
        ],
        name_fn=lambda kernel, _, shape, __: f"{kernel.lower()}_{shape[-1]}",
    )
    def test_rule_for_attention_is_the_allocators(
        self, device, kernel, dtype, shape, key_heads
    ):
        def heads(count):
            size = shape[0], shape[2], count, shape[3]
            return torch.ones(size, device=device, dtype=dtype).transpose(1, 2)

        def attend(*qkv):
            with sdpa_kernel(getattr(SDPBackend, kernel)):
                return F.scaled_dot_product_attention(
                    *qkv, enable_gqa=key_heads < shape[1]
                )

        qkv = [heads(n).requires_grad_() for n in (shape[1], key_heads, key_heads)]
        result, gradient = attend(*qkv), heads(shape[1])
        peak = peak_bytes(lambda: torch.autograd.grad(result, qkv, gradient), device)
        graph = make_fx(
            lambda g, *qkv: torch.autograd.grad(attend(*qkv), qkv, g),
            tracing_mode="fake",
        )(gradient, *qkv).graph
        (node,) = (n for n in graph.nodes if "attention_backward" in str(n.target))
        predicted = BackendModel().workspace_bytes(node) + sum(x.nbytes for x in qkv)
        self.assertEqual(predicted, peak, rtol=0.05, atol=0)

    @onlyCUDA
    @parametrize("shape", [(32768, 768), (8192, 768), (4, 8192, 4096), (512, 768)])
    @parametrize("dim", [0, -1])
    def test_rule_for_a_sum_is_the_allocators(self, device, shape, dim):
        x = torch.ones(shape, device=device, dtype=torch.bfloat16).flatten(0, -2)
        by_rule = BackendModel().workspace_bytes(last_op(lambda x: x.sum(dim), x))
        self.assertEqual(
            by_rule, peak_bytes(lambda: x.sum(dim), device), atol=2**20, rtol=0
        )

    def test_an_answer_serves_the_next_process(self, device):
        node = last_op(torch.conv2d, *self.images(device))
        expected = self.probed(node)
        workspace._measured.clear()
        with mock.patch.object(workspace, "_run") as run:
            self.assertEqual(self.probed(node), expected)
        run.assert_not_called()

    @onlyCPU
    @parametrize("budget", [0.5, 1.0])
    def test_no_kernel_runs_without_a_limit(self, device, budget):
        model, x = MODELS["narrow"]()
        plan_and_measure(model, [x], budget, "peak_aware")
        self.assertEqual(workspace._measured, {})

    def test_a_random_op_is_not_run(self, device):
        x = torch.ones(256, 256, device=device)
        self.assertEqual(self.probed(last_op(torch.rand_like, x)), NO_RULE)
        self.assertEqual(workspace._measured, {})

    @onlyCPU
    def test_without_a_real_device_the_rules_hold(self, device):
        with FakeTensorMode():
            inputs = self.images("meta")
        self.assertEqual(self.probed(last_op(torch.conv2d, *inputs)), NO_RULE)


instantiate_device_type_tests(TestWorkspace, globals(), only_for=("cpu", "cuda"))


if __name__ == "__main__":
    run_tests()
