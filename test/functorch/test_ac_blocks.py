# Owner(s): ["module: functorch"]
from ac_common import BudgetTestCase
from ac_common_peak import Residual, trace_problem

import torch
from torch import nn
from torch._functorch._activation_checkpointing.tiles.blocks import Blocks
from torch._functorch._activation_checkpointing.tiles.program import Program
from torch.testing._internal.common_utils import run_tests


def blocks_of(depth):
    model = nn.Sequential(*(Residual(16, 64) for _ in range(depth)))
    problem = trace_problem(model, [torch.randn(256, 16)])
    return Blocks(Program(problem.joint_graph, problem.node_info))


class TestBlocks(BudgetTestCase):
    def test_more_layers_add_blocks_and_no_classes(self):
        few, many = blocks_of(4), blocks_of(8)
        self.assertEqual(len(many.all), len(few.all) + 2 * 4)
        self.assertEqual(len(many.representatives), len(few.representatives))

    def test_a_block_reads_only_what_it_makes_or_is_handed(self):
        blocks = blocks_of(3)
        program, handed = blocks.program, set()
        for block in blocks.all:
            made = set()
            for step in block.steps:
                read = {
                    value for value in program.sources[step] if value in program.step_of
                }
                self.assertEqual(read - made - handed, set())
                made.update(program.results[step])
            handed.update(block.escaping)


if __name__ == "__main__":
    run_tests()
