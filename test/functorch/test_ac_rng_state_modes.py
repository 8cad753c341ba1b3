# Owner(s): ["module: functorch"]
import torch
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch.testing._internal.common_utils import run_tests, TestCase
from torch.utils._python_dispatch import TorchDispatchMode


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops.append(func)
        return func(*args, **(kwargs or {}))


class TestRngStateModes(TestCase):
    def test_a_mode_sees_the_draw_and_its_replay(self):
        op, like = torch.ops.aten.rand_like.default, torch.empty(8)
        with Recording() as mode:
            state, drawn = run_and_save_rng_state(op, like)
            replayed = run_with_rng_state(state, op, like)
        self.assertEqual(mode.ops.count(op), 2)
        self.assertEqual(replayed, drawn)


if __name__ == "__main__":
    run_tests()
