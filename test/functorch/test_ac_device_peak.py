# Owner(s): ["module: functorch"]
from ac_common import BudgetTestCase
from ac_common_peak import plan_and_measure, WORKLOADS

import torch
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import (
    parametrize,
    run_tests,
    slowTest,
    subtest,
)


def workload(name, device):
    """On a GPU: in bfloat16, and large enough to dwarf the allocator's rounding."""
    model, (x,) = WORKLOADS[name]()
    if device == "cpu":
        return model, [x]
    x = torch.cat([x] * 256).to(device)
    return model.to(device, torch.bfloat16), [
        x.bfloat16() if x.is_floating_point() else x
    ]


class TestPeak(BudgetTestCase):
    @parametrize(
        "name,backend,slack",
        [
            ("residual", "aot_eager", 1.03),
            ("tied_logits", "aot_eager", 1.03),
            ("unet", "aot_eager", 1.1),
            subtest(("residual", "inductor", 1.1), decorators=[slowTest]),
        ],
        name_fn=lambda name, backend, _: f"{name}_{backend}",
    )
    def test_limit_below_the_default_peak_holds(self, device, name, backend, slack):
        model, inputs = workload(name, device)
        limit = int(0.9 * plan_and_measure(model, inputs, backend=backend)[1])
        _, measured = plan_and_measure(
            model,
            inputs,
            1.0,
            "peak_aware",
            backend,
            activation_memory_peak_limit=limit,
        )
        self.assertLessEqual(measured, slack * limit)


instantiate_device_type_tests(TestPeak, globals(), only_for=("cpu", "cuda"))


if __name__ == "__main__":
    run_tests()
