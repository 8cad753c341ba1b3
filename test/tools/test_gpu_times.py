# Owner(s): ["module: functorch"]

import contextlib
import io
import os
import statistics
import unittest
from pathlib import Path

import torch
from check_estimate import fit
from torch._functorch._activation_checkpointing.analysis.flops import count_flops
from torch._functorch._activation_checkpointing.analysis.ops import node_of_call
from torch._functorch._activation_checkpointing.analysis.timing import costly_op_seconds
from torch._functorch._activation_checkpointing.cards import CARDS
from torch._functorch._activation_checkpointing.device import describe_card
from torch.testing._internal.common_utils import run_tests, TestCase


FOLDER = os.getenv("GPU_TIMES")
aten = torch.ops.aten


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def matmul(m, n, k):
    return aten.mm.default, (empty(m, k), empty(k, n))


def attention(batch, length, heads, kv_heads, head_dim):
    operands = (empty(batch, n, length, head_dim) for n in (heads, kv_heads, kv_heads))
    return aten._scaled_dot_product_flash_attention.default, (*operands, 0.0, True)


def median_errors(table, call):
    """By card, and by way of the nodes that the planner prices."""
    for card, columns in fit.read(Path(FOLDER, table)).items():
        device, errors = describe_card(CARDS[card]), []
        for index, milliseconds in enumerate(columns.pop("milliseconds")):
            op, args = call(**{name: int(x[index]) for name, x in columns.items()})
            node = node_of_call(op, args, {}, op(*args))
            seconds = costly_op_seconds(node, count_flops(node), device)
            errors.append(abs(1000 * seconds / milliseconds - 1))
        yield statistics.median(errors)


@unittest.skipUnless(FOLDER, "GPU_TIMES names no folder of measured times")
class TestGpuTimes(TestCase):
    def test_matmuls_are_within_10_percent_on_five_cards_of_six(self):
        errors = sorted(median_errors("matmul.csv", matmul))
        self.assertEqual(len(errors), 6)
        self.assertTrue(errors[4] < 0.1 and errors[5] < 0.16, errors)

    def test_attention_is_within_15_percent(self):
        self.assertLess(max(median_errors("attention.csv", attention)), 0.15)

    def test_constants_are_those_of_the_fit(self):
        with contextlib.redirect_stdout(io.StringIO()) as out:
            self.assertEqual(fit.main([FOLDER]), 0, out.getvalue())


if __name__ == "__main__":
    run_tests()
