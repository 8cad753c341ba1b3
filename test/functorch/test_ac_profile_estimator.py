# Owner(s): ["module: functorch"]
import torch
from torch._functorch import config
from torch._functorch._activation_checkpointing.profiler import real_arguments
from torch._functorch.partitioners import estimate_runtime
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize, run_tests, TestCase


class TestProfileEstimator(TestCase):
    @parametrize("tracing_mode", ["fake", "symbolic"])
    @config.patch(activation_memory_budget_runtime_estimator="profile")
    def test_profile_times_ops_and_leaves_the_generator_alone(
        self, device, tracing_mode
    ):
        def fn(table, ids):
            rows = table[ids]
            return rows @ rows.T

        graph = make_fx(fn, tracing_mode=tracing_mode)(
            torch.randn(8, 4, device=device), torch.randint(8, (32,), device=device)
        ).graph
        state = torch.get_rng_state()
        for target in (torch.ops.aten.index.Tensor, torch.ops.aten.mm.default):
            (node,) = graph.find_nodes(op="call_function", target=target)
            with node.meta["val"].fake_mode:
                self.assertGreater(estimate_runtime(node), 0)
        self.assertEqual(torch.get_rng_state(), state)

    def test_a_grouped_matmul_is_profiled_on_all_its_rows(self, device):
        x, experts = (
            torch.empty(128, 16, device=device),
            torch.empty(4, 16, 8, device=device),
        )
        offsets = torch.empty(4, dtype=torch.int32, device=device)
        target = torch.ops.aten._grouped_mm.default
        args, _ = real_arguments(target, (x, experts, offsets), {})
        self.assertEqual(args[2].tolist(), [32, 64, 96, 128])


instantiate_device_type_tests(TestProfileEstimator, globals(), only_for=("cpu", "cuda"))


if __name__ == "__main__":
    run_tests()
