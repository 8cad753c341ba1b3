# Owner(s): ["module: functorch"]
import random

from ac_common_peak import trace_buffer_graph, WORKLOADS

from torch._functorch._activation_checkpointing.memory.liveness import LivenessModel
from torch._functorch._activation_checkpointing.memory.timeline import (
    live_bytes,
    Timeline,
)
from torch.testing._internal.common_utils import run_tests, TestCase


class TestLiveness(TestCase):
    def test_edits_give_what_a_fresh_model_gives(self):
        graph = trace_buffer_graph(*WORKLOADS["tied_logits"]())
        rng = random.Random(0)
        for op in graph.ops:  # Cover the paths that fusion takes as well.
            op.inlined_in_backward = len(op.writes) == 1 and rng.random() < 0.3
        costs = [rng.randint(1, 9) for _ in graph.ops]
        saveable = [i for i, buffer in enumerate(graph.buffers) if buffer.saveable]
        model = LivenessModel(graph, (), costs)
        for _ in range(100):
            move = rng.sample(saveable, rng.randint(1, 3))
            adds_only = not any(model.saved[index] for index in move)
            expected_cost = model.recompute_cost - sum(
                costs[op]
                for op in model.ops_spared_by(move)
                if graph.ops[op].in_forward
            )
            steps = model.toggle(move)
            fresh = LivenessModel(
                graph, filter(model.saved.__getitem__, saveable), costs
            )
            self.assertEqual(model.peak()[:3], fresh.peak()[:3])
            self.assertEqual(model.recompute_cost, fresh.recompute_cost)
            self.assertEqual(
                model.peak_bytes(steps),
                max(fresh.peak_bytes((s, s)) for s in range(steps[0], steps[1] + 1)),
            )
            if adds_only:
                self.assertEqual(model.recompute_cost, expected_cost)

    def test_a_timeline_and_a_single_count_agree(self):
        rng, timeline = random.Random(0), Timeline(steps=8, stride=4, num_devices=1)
        lifetimes = [
            (*sorted(rng.sample(range(32), 2)), rng.randint(1, 9)) for _ in range(20)
        ]
        for lifetime in lifetimes:
            timeline.hold(*lifetime, 0)
        profile = live_bytes(lifetimes, 31)
        self.assertEqual(timeline.peak(), max(profile))
        self.assertEqual(timeline.peak_time(), profile.index(max(profile)))


if __name__ == "__main__":
    run_tests()
