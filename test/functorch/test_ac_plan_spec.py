# Owner(s): ["module: functorch"]
import dataclasses
import pickle
from unittest import mock

from ac_common import BudgetTestCase
from ac_common_peak import Residual
from ac_common_tiles import batch, LanguageModel, train, WIDTH

import torch
from torch import fx, nn
from torch._dynamo.exc import BackendCompilerFailed
from torch._functorch._activation_checkpointing import choose
from torch._functorch._activation_checkpointing.search.saved_set import SavedSetSearch
from torch._functorch._activation_checkpointing.tiles.options import OptionFinder
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
)
from torch.utils._pytree import tree_leaves


def model():
    torch.manual_seed(0)
    made = LanguageModel()
    made.body = nn.Sequential(Residual(WIDTH, 256), nn.Dropout(), Residual(WIDTH, 256))
    return made


def given(spec):
    """Have the next compiles take ``spec``, and fail if they search."""
    return mock.patch.object(choose, "plan_for_peak", lambda *_: spec)


@instantiate_parametrized_tests
class TestPlanSpec(BudgetTestCase):
    @parametrize("budget", [0.0, 0.5])
    @parametrize("dynamic", [False, subtest(True, decorators=[slowTest])])
    def test_a_stored_plan_gives_the_same_step_without_a_search(self, budget, dynamic):
        # Each compile gets its own batch, as it marks the dynamic sizes of what it saves.
        first = train(model(), batch(6, 100), budget, dynamic=dynamic)
        (spec,) = (plan.spec for plan in first.plans)
        self.assertTrue(first.tile_counts)
        self.assertFalse(
            any(isinstance(x, fx.Node) for x in tree_leaves(dataclasses.astuple(spec)))
        )

        stored = pickle.loads(pickle.dumps(spec))
        self.assertEqual((stored, hash(stored)), (spec, hash(spec)))
        with (
            given(stored),
            mock.patch.object(SavedSetSearch, "__init__", side_effect=SystemExit),
            mock.patch.object(OptionFinder, "__init__", side_effect=SystemExit),
        ):
            second = train(model(), batch(6, 100), budget, dynamic=dynamic)
        self.assertEqual(second.gradients, first.gradients, atol=0, rtol=0)
        self.assertEqual(second.peak_bytes, first.peak_bytes)
        self.assertEqual(second.plans[0].summary, first.plans[0].summary)

    def test_a_plan_for_another_graph_is_refused(self):
        spec = train(model(), batch(4, 128), 0.0).plans[0].spec
        with (
            given(spec),
            self.assertRaisesRegex(BackendCompilerFailed, "another graph"),
        ):
            train(model(), batch(4, 64), 0.0)


if __name__ == "__main__":
    run_tests()
