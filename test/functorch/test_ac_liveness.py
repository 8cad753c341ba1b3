# Owner(s): ["module: functorch"]
import random

from torch._functorch._activation_checkpointing.peak.liveness import LivenessModel
from torch.testing._internal.common_activation_peak import trace_buffer_graph, WORKLOADS
from torch.testing._internal.common_utils import run_tests, TestCase


class TestLiveness(TestCase):
    def test_edits_give_what_a_fresh_model_gives(self):
        graph = trace_buffer_graph(*WORKLOADS["tied_logits"]())
        rng = random.Random(0)
        for op in graph.ops:  # Cover the paths that fusion takes as well.
            op.inlined_in_backward = len(op.writes) == 1 and rng.random() < 0.3
        costs = [rng.randint(1, 9) for _ in graph.ops]
        saveable = [i for i, buffer in enumerate(graph.buffers) if buffer.saveable]
        model = LivenessModel(graph, costs, ())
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
                graph, costs, filter(model.saved.__getitem__, saveable)
            )
            self.assertEqual(model.peak()[:3], fresh.peak()[:3])
            self.assertEqual(model.recompute_cost, fresh.recompute_cost)
            self.assertEqual(
                model.peak_bytes(steps),
                max(fresh.peak_bytes((s, s)) for s in range(steps[0], steps[1] + 1)),
            )
            if adds_only:
                self.assertEqual(model.recompute_cost, expected_cost)


if __name__ == "__main__":
    run_tests()
