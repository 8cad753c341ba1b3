# Owner(s): ["module: functorch"]
from ac_common import BudgetTestCase
from ac_common_peak import trace_problem
from ac_common_tiles import batch, LanguageModel

from torch._functorch._activation_checkpointing.memory.liveness import predict_peak
from torch._functorch._activation_checkpointing.tiles.levels import TilingLevels
from torch._functorch._activation_checkpointing.tiles.tiler import Tiler
from torch.testing._internal.common_utils import run_tests


class TestTilings(BudgetTestCase):
    def setUp(self):
        super().setUp()
        self.problem = trace_problem(LanguageModel(), batch(4, 256))
        self.levels = TilingLevels.of(self.problem, tiling=True)

    def test_the_last_level_peaks_below_the_logits(self):
        _, tiled = self.levels.tiler.build(
            self.levels.traceable(self.levels.tilings[-1])
        )
        peak = predict_peak(tiled.buffers, tiled.node_info.required_fw_nodes)
        self.assertLess(peak.nbytes, 4 * 256 * 512 * 4 / 4)

    def test_a_spec_builds_the_same_graph_anew(self):
        first, second = self.levels.tiler, Tiler(self.problem.copy(), allows_tiles=True)
        for tiling in self.levels.tilings:
            rebuilt = second.from_spec(spec := first.to_spec(tiling))
            self.assertEqual(second.to_spec(rebuilt), spec)
            self.assertEqual(
                second.build(rebuilt)[1].graph_key, first.build(tiling)[1].graph_key
            )


if __name__ == "__main__":
    run_tests()
