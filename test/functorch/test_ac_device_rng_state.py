# Owner(s): ["module: functorch"]
import unittest

import torch
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)


@unittest.skipUnless(torch.cuda.device_count() > 1, "needs two CUDA devices")
@instantiate_parametrized_tests
class TestRngStateDevice(TestCase):
    @parametrize("named_by", ["tensor", "keyword"])
    def test_state_is_that_of_the_device_that_draws(self, named_by):
        generator = torch.cuda.default_generators[1]
        op, args, kwargs = torch.ops.aten.rand.default, ([64],), {"device": "cuda:1"}
        if named_by == "tensor":
            like = torch.empty(64, device="cuda:1")
            op, args, kwargs = torch.ops.aten.rand_like.default, (like,), {}
        generator.manual_seed(1).set_offset(400)
        torch.cuda.default_generators[0].manual_seed(2)
        expected = generator.get_state()

        with torch.cuda.device(0):
            state, _ = run_and_save_rng_state(op, *args, **kwargs)
            after = generator.get_offset()
            run_with_rng_state(state, op, *args, **kwargs)
        self.assertEqual(state, expected)
        self.assertGreater(after, 400)
        self.assertEqual(generator.get_offset(), after)


if __name__ == "__main__":
    run_tests()
