# Owner(s): ["module: functorch"]

import contextlib
import csv
import importlib.util
import io
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from activation_benchmark.arms import Arm, Result

from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
    TestCase,
)
from torch_knapsack import cli
from torch_knapsack.errors import ToolError
from torch_knapsack.sweep import report as sweep_report


KNAPSACK = "dp_knapsack_sliding_hirschberg"

USER_MODULE = """
import torch
from torch import nn

class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16), nn.Dropout())

def make_step():
    return nn.Sequential(*(Block() for _ in range(3))), torch.randn(512, 16), torch.sum

def only_model():
    return Block()

def no_loss():
    return Block(), torch.randn(2, 16)

def frozen():
    return Block().requires_grad_(False), torch.randn(2, 16), torch.sum

def wrong_shape():
    return Block(), torch.randn(2, 3), torch.sum

def raises():
    raise KeyError("no weights")

def gradient_depends_on_budget():
    model, inputs, _ = make_step()
    config = torch._functorch.config
    return model, inputs, lambda out: out.sum() * config.activation_memory_budget
"""


class TestCommands(TestCase):
    def setUp(self):
        super().setUp()
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(folder.name)
        Path("mine.py").write_text(USER_MODULE)
        Path("broken.py").write_text("import not_installed")

    def main(self, line):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            code = cli.main(f"{line} --backend aot_eager --threads 1 -n 1".split())
        return code, out.getvalue(), err.getvalue()

    def rows(self, path):
        with open(path, newline="") as file:
            return list(csv.DictReader(file))

    def test_sweep_measures_a_users_step_and_finds_a_setting_that_fits(self):
        Path("sweep.csv").write_text("earlier results")
        code, out, err = self.main(
            f"sweep mine:make_step --layer-class Block --solvers {KNAPSACK} "
            "--budgets 0.5 --fit 1GiB"
        )
        self.assertEqual(code, 0, err)
        self.assertEqual(Path("sweep.csv").read_text(), "earlier results")
        rows = {row["arm"]: row for row in self.rows("sweep-2.csv")}
        self.assertEqual([row["status"] for row in rows.values()], ["ok"] * 6)
        self.assertIn("[6/6]", err)
        self.assertIn("torch._functorch.config.activation_memory_budget = ", out)

        ours, default = rows[KNAPSACK], rows["default"]
        self.assertGreater(float(ours["solve_ms"]), 0)
        self.assertLess(float(ours["gradient_error"]), 1e-5)
        self.assertLessEqual(int(ours["saved_bytes"]), int(ours["budget_bytes"]))
        self.assertLess(int(ours["saved_bytes"]), int(default["saved_bytes"]))
        self.assertEqual(rows["peak_aware"]["peak_limit"], str(2**30))
        for arm in ("checkpoint", "compiled_checkpoint"):
            self.assertGreater(float(rows[arm]["recomputed_share"]), 0.4)

    def test_wrong_gradients_fail_the_sweep(self):
        code, out, _ = self.main(
            "sweep mine:gradient_depends_on_budget --solvers dp --budgets 0.5"
        )
        self.assertEqual(code, 1)
        self.assertIn("dp at 0.5: gradient error 5.0e-01 is above 0.01", out)

    @slowTest
    def test_demo_model_trains_and_has_layers_and_a_head_for_the_expert(self):
        # Only the loop runs in this process, and so has the one layer.
        with (
            mock.patch("torch_knapsack.sweep.run._arms") as arms,
            mock.patch("torch_knapsack.sweep.demo_models._LAYERS", 1),
        ):
            arms.return_value = [Arm(), Arm(checkpoint=True, sliced_loss=True)]
            code, out, err = self.main("demo --seq-len 64 --output demo.csv")
        self.assertEqual(code, 0, err)
        # It names the step that settled it, and not the last of the five.
        self.assertRegex(out, "MemoryLimit on cpu, settled after step [34]")
        self.assertRegex(
            out, r"estimate .* --card L4 .*\nFits: (.*\n)+  with the expert +\d"
        )
        eager, hand = self.rows("demo.csv")
        self.assertLess(int(hand["peak_bytes"]), int(eager["peak_bytes"]) / 2)
        self.assertLess(float(hand["gradient_error"]), 1e-5)

    @parametrize(
        "arguments, message",
        [
            subtest((arguments, message), name=name)
            for name, arguments, message in [
                ("spec", "mine", "'mine' is not MODULE:FUNCTION"),
                ("module", "yours:f", "there is no module yours in"),
                ("file_name", "mine.py:f", "leave out the .py"),
                ("import", "broken:f", "No module named 'not_installed'"),
                ("function", "mine:f", "module mine has no function f"),
                ("exception", "mine:raises", "KeyError: 'no weights'"),
                ("returned", "mine:only_model", "loss_fn), not Block"),
                ("loss", "mine:no_loss", "the loss has shape (2, 16)"),
                ("frozen", "mine:frozen", "no parameter that requires grad"),
                ("inputs", "mine:wrong_shape", "shapes cannot be multiplied"),
                ("layer", "mine:make_step --layer-class B", "no B; it has Block,"),
                ("head_alone", "mine:make_step --head out", "needs --layer-class"),
                (
                    "head",
                    "mine:make_step --layer-class Block --head x",
                    "no linear layer at x",
                ),
                ("fit", "mine:make_step --fit much", "--fit: "),
                ("output", "mine:make_step --output a/b.csv", "no folder a"),
                ("plot", "mine:make_step --plot a.txt", "must end in .png"),
            ]
        ],
    )
    def test_bad_input_is_named_and_writes_nothing(self, arguments, message):
        code, _, err = self.main(f"sweep {arguments}")
        self.assertEqual(code, 1)
        self.assertIn(message, err)
        self.assertFalse(Path("sweep.csv").exists())

    def test_unpatched_torch_is_told_to_apply(self):
        with mock.patch.dict(
            sys.modules, {"torch._dynamo.memory_limit.schedule": None}
        ):
            code, _, err = self.main("demo")
        self.assertEqual(code, 1)
        self.assertIn("run `torch-knapsack apply`", err)

    def test_command_line_does_not_import_torch(self):
        script = "import sys, torch_knapsack.cli; sys.exit('torch' in sys.modules)"
        env = {**os.environ, "PYTHONPATH": str(Path(cli.__file__).parents[1])}
        self.assertEqual(subprocess.call([sys.executable, "-c", script], env=env), 0)


def measured(peak_mib, step_ms, **fields):
    return Result(
        peak_bytes=peak_mib * 2**20, step_ms=step_ms, recomputed_share=0.5, **fields
    )


class TestReport(TestCase):
    results = {
        Arm("inductor"): measured(100, 10),
        Arm(checkpoint=True): measured(30, 11),
        Arm("inductor", solver="dp", budget=0.5): measured(
            50, 12, status="mismatch", detail="wrong", gradient_error=0.6, solve_ms=9
        ),
        Arm("inductor", solver="dp", budget=0.0): Result("oom", "no memory"),
        Arm("inductor", solver=KNAPSACK, budget=0.1): measured(
            45, 15, saved_bytes=2**20 + 1, budget_bytes=2**20
        ),
        Arm("inductor", solver="peak_aware", budget=0.3): measured(50, 13, solve_ms=2),
    }

    def test_table_shows_failures_skipped_solvers_and_overspending(self):
        rows, _, notes = sweep_report.table(self.results).split("\n\n")
        self.assertExpectedInline(
            f"{rows}\n{notes}",
            """\
                                        saved  allowed   peak  recomputed  step    solve  gradient
                                budget    MiB      MiB    MiB       FLOPs    ms       ms     error
compiled                             1      -        -  100.0         50%    10        -         -
checkpoint() per layer, eager        -      -        -   30.0         50%    11        -         -
dp                                 0.5      -        -   50.0         50%    12      9.0     6e-01
dp                                   0      -        -    oom           -     -        -         -
dp_knapsack_sliding_hirschberg     0.1   1.00     1.00   45.0         50%    15  skipped         -
peak_aware                         0.3      -        -   50.0         50%    13      2.0         -
dp_knapsack_sliding_hirschberg at 0.1: saves 1,048,577 bytes where 1,048,576 are allowed
dp at 0.5: wrong
dp at 0: no memory""",
        )

    def test_table_says_when_graph_breaks_split_the_budget(self):
        table = sweep_report.table({Arm("inductor"): measured(1, 1, graphs=3)})
        self.assertIn("The step compiles as 3 graphs", table)

    def test_fit_picks_the_fastest_correct_config_within_the_limit(self):
        self.assertExpectedInline(
            sweep_report.config_that_fits(self.results, 50 * 2**20),
            """\
# The fastest measured setting within 50.0 MiB: peak 50.0 MiB, 13 ms a step.
import torch._functorch.config
torch._functorch.config.activation_memory_budget_solver = "peak_aware"
torch._functorch.config.activation_memory_budget = 0.3""",
        )

    def test_fit_names_the_lowest_peak_when_nothing_fits(self):
        with self.assertRaisesRegex(ToolError, rf"45.0 MiB\), with {KNAPSACK} at 0.1"):
            sweep_report.config_that_fits(self.results, 40 * 2**20)

    @unittest.skipIf(importlib.util.find_spec("matplotlib") is None, "no matplotlib")
    def test_plot_has_both_costs_and_marks_hand_checkpointing(self):
        with tempfile.TemporaryDirectory() as folder:
            image = Path(folder) / "sweep.svg"
            sweep_report.save_plot(self.results, image, "title")
            for label in ("forward FLOPs", "step time", "checkpoint() on each layer"):
                self.assertIn(label, image.read_text())


instantiate_parametrized_tests(TestCommands)

if __name__ == "__main__":
    run_tests()
