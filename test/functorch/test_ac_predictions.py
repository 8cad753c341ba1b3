# Owner(s): ["module: functorch"]
import functools

from ac_common import BudgetTestCase, run_step, Stack
from ac_common_peak import plan_and_measure, WORKLOADS
from activation_benchmark.measure import peak_bytes

import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import nn
from torch._functorch import partitioners
from torch._functorch._activation_checkpointing.memory.backend import BackendModel
from torch._functorch._activation_checkpointing.memory.buffers import BufferGraph
from torch._functorch._activation_checkpointing.memory.liveness import predict_peak
from torch._higher_order_ops import scan
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
)


def without_onednn():
    """Its scratch memory in bfloat16 depends on the CPU, and only a probe knows them all."""
    return torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)


@torch.library.custom_op("test_ac::double_into", mutates_args=("out",))
def double_into(x: torch.Tensor, out: torch.Tensor) -> None:
    torch.mul(x, 2, out=out)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        double_into(x, out := torch.empty_like(x))
        return out

    @staticmethod
    def backward(ctx, grad):
        double_into(grad, out := torch.empty_like(grad))
        return out


@torch.compiler.nested_compile_region
def region(x, up, down):
    return x + F.linear(F.linear(x, up).tanh(), down)


class Regions(nn.Module):
    def __init__(self):
        super().__init__()
        self.ups = nn.ParameterList(torch.randn(512, 64) / 8 for _ in range(3))
        self.downs = nn.ParameterList(torch.randn(64, 512) / 8 for _ in range(3))

    def forward(self, x):
        for up, down in zip(self.ups, self.downs):
            x = region(x, up, down)
        return x


class Scan(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(6, 64, 64) / 8)

    def forward(self, x):
        def step(carry, weight):
            return ((carry @ weight).tanh() @ weight).tanh(), carry.sum()

        return sum(map(torch.sum, scan(step, x, self.weights)))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(64)
        self.qkv, self.out = nn.Linear(64, 192), nn.Linear(64, 64)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 4, 16))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        mixed = (q @ k.mT / 4).softmax(-1) @ v
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(64, 256, bias=False) for _ in range(2))
        self.down = nn.Linear(256, 64, bias=False)

    def forward(self, x):
        with torch.autocast("cpu"):
            return x + self.down(F.silu(self.gate(x)) * self.up(x))


class TiedHead(nn.Embedding):
    def __init__(self):
        super().__init__(4096, 64)

    def forward(self, ids):
        return F.cross_entropy(super().forward(ids).tanh() @ self.weight.T, ids.roll(1))


class TokensAsImage(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 64), nn.Linear(64, 8)
        self.conv = nn.Conv2d(64, 64, 3, padding=1)

    def forward(self, x):
        image = self.up(x).mT.unflatten(2, (32, 32))
        return self.down(self.conv(image).flatten(2).mT.tanh()).square().mean()


class Adapters(nn.ModuleList):
    def __init__(self):
        super().__init__(
            nn.Sequential(nn.Dropout(0.1), nn.Linear(64, 4), nn.Linear(4, 64))
            for _ in range(3)
        )

    def forward(self, x):
        x = x.sin()
        return sum(adapter(x) for adapter in self).tanh()


class Queue(nn.Linear):
    def __init__(self):
        super().__init__(64, 64)
        self.queue = nn.Buffer(torch.randn(64, 64) / 8)

    def forward(self, x):
        keys = super().forward(x)
        scores = keys @ self.queue.clone()
        self.queue[:, :2] = keys.detach()[:2].T
        return scores.tanh()


@instantiate_parametrized_tests
class TestPredictions(BudgetTestCase):
    def assertPredicted(self, model, x, budget=1.0, backend="aot_eager", **options):
        plan, measured = plan_and_measure(
            model, [x], budget, "peak_aware", backend, **options
        )
        share = 0.03 if backend == "aot_eager" else 0.05
        self.assertEqual(plan.predicted_peak_bytes, measured, rtol=share, atol=0)
        return measured

    @parametrize("budget", [0.0, 1.0])
    def test_a_nested_regions_weights_take_no_bytes(self, budget):
        model, x = Regions().requires_grad_(False), torch.randn(32, 64).requires_grad_()
        self.assertPredicted(model, x, budget)

    def test_backward_takes_a_regions_weights_from_outside_it(self):
        model, inputs = Regions(), [torch.randn(256, 64)]
        step = run_step(model, inputs, 0.5, "peak_aware")
        self.assertSameStep(step, run_step(model, inputs, backend=None))

    def test_a_scans_body_is_planned_by_what_it_saves(self):
        x = torch.randn(512, 64, requires_grad=True)
        _, by_saved_bytes = plan_and_measure(Scan(), [x], 0.0, "dp")
        _, by_peak = plan_and_measure(Scan(), [x], 0.0, "peak_aware")
        self.assertLessEqual(by_peak, by_saved_bytes)

    def test_a_frozen_convolutions_backward_does_not_unfold_its_input(self):
        def backward(x, weight, mask):
            geometry = (1, 1), (1, 1), (1, 1), False, (0, 0), 1
            op = torch.ops.aten.convolution_backward
            return op(x, x, weight, None, *geometry, [True, mask, False])

        x, weight = torch.zeros(1, 16, 16, 16), torch.zeros(16, 16, 3, 3)
        for mask in (False, True):
            call = functools.partial(backward, mask=mask)
            graph = make_fx(call, tracing_mode="fake")(x, weight).graph
            (node,) = (n for n in graph.nodes if "convolution" in n.name)
            results = x.nbytes + mask * weight.nbytes
            self.assertEqual(
                BackendModel().workspace_bytes(node) + results,
                peak_bytes(functools.partial(call, x, weight)),
            )

    def test_a_tile_of_one_image_stays_channels_last(self):
        self.assertPredicted(
            TokensAsImage(),
            torch.randn(4, 1024, 8),
            0.0,
            activation_memory_peak_limit=2**30,
        )

    def test_a_size_that_backward_reads_keeps_no_tensor_alive(self):
        model = Stack(lambda x: torch.cat([x, x[1:]]), depth=2)
        self.assertPredicted(model, torch.randn(4096, 16), 0.0, dynamic=True)

    @parametrize("budget", [0.3, 1.0])
    def test_quantized_activations(self, budget):
        model, x = Stack(width=64, depth=6).bfloat16(), torch.randn(4096, 64).bfloat16()
        options = {"activation_quantization_aten_pass": {"size_in_mb": 0.1}}
        with (
            torch._inductor.config.patch(post_grad_fusion_options=options),
            without_onednn(),
        ):
            self.assertPredicted(model, x, budget)

    @slowTest
    @parametrize("between", [torch.relu, Double.apply], lambda f: f.__name__)
    def test_buffers_that_inductor_overwrites_count_once(self, between):
        model, x = Stack(between, width=64), torch.randn(4096, 64)
        self.assertPredicted(model, x, backend="inductor")

    @slowTest
    def test_a_value_that_one_loop_makes_and_reads_takes_no_bytes(self):
        with without_onednn():
            self.assertPredicted(Gated(), torch.randn(2048, 64), backend="inductor")

    @slowTest
    def test_a_flip_takes_no_bytes(self):
        model = Stack(lambda x: x.flip(-1).relu(), width=64, depth=2)
        self.assertPredicted(model, torch.randn(4096, 64), backend="inductor")

    @slowTest
    def test_a_buffer_that_is_also_read_elsewhere_is_not_overwritten(self):
        model = Stack(lambda x: x - x[:1], width=64, depth=1)
        self.assertPredicted(model, torch.randn(4096, 64), backend="inductor")

    @slowTest
    def test_an_op_that_inductor_leaves_to_aten_has_its_scratch(self):
        model = Stack(nn.Dropout(0.3), width=64, depth=1)
        with torch._inductor.config.patch(fallback_random=True):
            self.assertPredicted(model, torch.randn(4096, 64), backend="inductor")

    @slowTest
    def test_dropout_that_is_drawn_again_keeps_no_floats(self):
        model = nn.Sequential(Adapters(), Adapters()).bfloat16()
        x = torch.randn(4096, 64, dtype=torch.bfloat16, requires_grad=True)
        with without_onednn():
            self.assertPredicted(
                model, x, 0.0, "inductor", activation_memory_tiling=False
            )

    @slowTest
    def test_a_write_to_a_buffer_does_not_keep_its_source(self):
        model, x = nn.Sequential(Queue(), Queue(), Queue()), torch.randn(4096, 64)
        self.assertPredicted(model, x, 0.0, "inductor", activation_memory_tiling=False)

    @slowTest
    def test_a_weight_that_is_cast_again_is_not_copied_to_channels_last(self):
        class Autocast(nn.Sequential):
            def forward(self, x):
                with torch.autocast("cpu"):
                    return super().forward(x)

        # Weights dominate, since the kernel's own scratch differs by an image between CPUs.
        first, second = (nn.Conv2d(256, 256, 3, padding=1) for _ in range(2))
        model = Autocast(first, nn.ReLU(), second, nn.ReLU()).requires_grad_(False)
        x = torch.randn(1, 256, 8, 8, requires_grad=True)
        with without_onednn():
            self.assertPredicted(
                model, x, 0.0, "inductor", activation_memory_tiling=False
            )

    @slowTest
    def test_the_default_plan_delays_a_tied_heads_gradient(self):
        model, (ids,) = WORKLOADS["tied_logits"]()
        self.assertPredicted(model, ids, backend="inductor")

    @slowTest
    @parametrize("budget", [0.0, 0.2])
    def test_a_tied_head_and_its_loss_in_tiles_under_inductor(self, budget):
        self.assertPredicted(
            TiedHead(), torch.randint(4096, (1024,)), budget, "inductor"
        )

    @slowTest
    def test_a_region_frees_its_operands_under_inductor(self):
        self.assertPredicted(Regions(), torch.randn(128, 64), backend="inductor")

    @slowTest
    def test_softmax_in_tiles_under_inductor(self):
        model = nn.Sequential(*(Attention() for _ in range(3)))
        self.assertPredicted(model, torch.randn(4, 256, 64), 0.0, "inductor")

    def test_each_devices_bytes_are_counted_apart(self):
        def peak_bytes(*devices):
            def joint(tangents_1, *inputs):
                return [x.sin() for x in inputs], [tangents_1.neg()]

            with FakeTensorMode():
                inputs = [torch.empty(n, device=x) for x, n in devices]
                module = make_fx(joint)(torch.empty(0), *inputs)
            module.graph.set_codegen(torch.fx.graph.CodeGen())
            module.graph.find_nodes(op="placeholder")[0].target = "tangents_1"
            info = partitioners.classify_nodes(module, [], len(inputs))
            return predict_peak(
                BufferGraph(module.graph, info, BackendModel()), ()
            ).nbytes

        self.assertEqual(peak_bytes(("cpu", 100), ("cpu", 200)), 4 * 300)
        self.assertEqual(peak_bytes(("cpu", 100), ("meta", 200)), 4 * 200)
        self.assertEqual(peak_bytes(("cpu", 900), ("lazy", 200)), 4 * 200)


if __name__ == "__main__":
    run_tests()
