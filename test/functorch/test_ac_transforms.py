# Owner(s): ["module: functorch"]
from ac_common import BudgetTestCase
from ac_common_peak import run_joint, trace_problem
from ac_common_tiles import batch, cross_entropy, LanguageModel, VOCABULARY

import torch
from torch._functorch._activation_checkpointing.analysis.ops import (
    op_packet,
    tensors_of,
)
from torch._functorch._activation_checkpointing.transforms.decompose import (
    decomposed_copy,
)
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


LOSSES = {
    "cross_entropy": cross_entropy,
    "shifted": lambda logits, labels: cross_entropy(logits[:, :-1], labels[:, 1:]),
    "squared": lambda logits, _: torch.nn.functional.mse_loss(
        logits, logits.detach() * 2
    ),
}


def decomposed(name):
    problem = trace_problem(LanguageModel(LOSSES[name]), batch(4, 64))
    copy = decomposed_copy(
        problem.joint_graph, problem.node_info, problem.backend, True
    )
    return problem.joint_graph, *copy[:2]


@instantiate_parametrized_tests
class TestTransforms(BudgetTestCase):
    @parametrize("name", LOSSES)
    def test_the_copy_gives_the_same_loss_and_gradients(self, name):
        traced, graph, _ = decomposed(name)
        self.assertEqual(run_joint(graph), run_joint(traced), atol=1e-6, rtol=1e-4)

    def test_a_slice_of_the_logits_is_taken_before_the_head(self):
        def rows_of_logits(graph):
            tensors = (x for node in graph.nodes for x in tensors_of(node))
            wide = (x for x in tensors if x.dim() > 1 and x.shape[-1] == VOCABULARY)
            return max(x.numel() // VOCABULARY for x in wide)

        traced, graph, _ = decomposed("shifted")
        self.assertEqual((rows_of_logits(traced), rows_of_logits(graph)), (256, 252))

    def test_a_head_takes_its_gradients_in_forward(self):
        _, _, phases = decomposed("cross_entropy")
        in_forward = set(map(op_packet, phases.required_fw_nodes))
        self.assertIn(torch.ops.aten._log_softmax_backward_data, in_forward)


if __name__ == "__main__":
    run_tests()
