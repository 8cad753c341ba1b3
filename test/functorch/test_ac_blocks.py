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


class Adapted(nn.Module):
    """As PEFT has it: the adapter is in float32, and so is the sum."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.base = nn.Linear(inputs, outputs, False, dtype=torch.bfloat16)
        self.base.requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, 2, False), nn.Linear(2, outputs, False)

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x.float()))).bfloat16()


class Gated(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.gate, self.up = Adapted(width, inner), Adapted(width, inner)
        self.down = Adapted(inner, width)

    def forward(self, x):
        return x + self.down(nn.functional.silu(self.gate(x)) * self.up(x))


class TestBlocks(BudgetTestCase):
    def test_more_layers_add_blocks_and_no_classes(self):
        few, many = blocks_of(4), blocks_of(8)
        self.assertEqual(len(many.all), len(few.all) + 2 * 4)
        self.assertEqual(len(many.representatives), len(few.representatives))

    def test_no_cut_is_inside_a_gated_mlp_with_adapters_in_float32(self):
        model = nn.Sequential(Adapted(64, 64), *(Gated(64, 224) for _ in range(3)))
        x = torch.randn(1024, 64, dtype=torch.bfloat16)
        problem = trace_problem(model, [x])
        blocks = Blocks(Program(problem.joint_graph, problem.node_info))
        crossing = (value for block in blocks.all for value in block.escaping)
        self.assertLessEqual(max(map(blocks.program.nbytes, crossing)), 2 * x.nbytes)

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
