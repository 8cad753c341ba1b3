# Owner(s): ["module: functorch"]
import torch
from torch._functorch import config
from torch.testing._internal.common_utils import run_tests, TestCase


class TestDonatedBuffers(TestCase):
    def test_a_graph_that_was_compiled_without_them_can_be_retained(self):
        x = torch.ones(4, requires_grad=True)
        with config.patch(donated_buffer=False, force_non_lazy_backward_lowering=True):
            loss = torch.compile(lambda x: x.sin().exp().sum(), backend="aot_eager")(x)
        with config.patch(donated_buffer=True):
            for _ in range(2):
                loss.backward(retain_graph=True)
        self.assertEqual(x.grad, 2 * x.cos() * x.sin().exp())


if __name__ == "__main__":
    run_tests()
