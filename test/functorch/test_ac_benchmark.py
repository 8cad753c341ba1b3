# Owner(s): ["module: functorch"]

import contextlib
import importlib.util
import io
import math
import sys
import tempfile
import unittest
from pathlib import Path

import torch
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    TestCase,
)


ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "benchmarks" / "dynamo" / "activation_memory"))

import common
import finetune
import models
import run


def needs(package):
    return unittest.skipIf(importlib.util.find_spec(package) is None, f"no {package}")


class TestHarness(TestCase):
    def setUp(self):
        super().setUp()
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.csv = Path(folder.name) / "results.csv"

    def main(self, *argv):
        output = io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            code = run.main([str(arg) for arg in argv])
        return code, output.getvalue()

    def measure_unet(self, flags):
        tiny = "-d cpu -t 1 --backend aot_eager --only unet --layers 2 --batch-size 1"
        return self.main(*tiny.split(), *flags.split(), "--output", self.csv)

    @slowTest
    def test_a_run_records_every_arm_and_resumes(self):
        flags = (
            "--training --performance --accuracy -n 1 --dropout 0.1 --peak-limits 1 "
            f"--baselines eager checkpoint --solvers {common.KNAPSACK} --budgets 0.3"
        )
        code, _ = self.measure_unet(flags)
        eager, hand, ours, limited = common.read_rows(self.csv)

        self.assertEqual(code, 1)
        self.assertEqual(limited["status"], "failed")
        self.assertIn("activation_memory_peak_limit", limited["detail"])
        self.assertEqual(float(eager["recomputed_share"]), 0)
        self.assertGreater(float(hand["recomputed_share"]), 0.9)
        self.assertGreater(float(hand["compression_ratio"]), 1)
        self.assertGreater(float(ours["solve_ms"]), 0)
        self.assertGreater(float(ours["speedup"]), 0)
        self.assertLessEqual(int(ours["saved_bytes"]), int(ours["budget_bytes"]))
        self.assertLess(float(ours["gradient_error"]), 1e-5)

        before = self.csv.read_bytes()
        _, output = self.measure_unet(flags)
        self.assertEqual(output.count(f"(from {self.csv})"), 4)
        self.assertEqual(self.csv.read_bytes(), before)

    @slowTest
    def test_per_layer_compiles_a_graph_for_each_layer(self):
        flags = f"--baselines --solvers {common.KNAPSACK} --budgets 0.3 --per-layer"
        self.assertEqual(self.measure_unet(flags)[0], 0)
        (row,) = common.read_rows(self.csv)
        self.assertEqual(row["budget_bytes"], "")
        self.assertEqual(
            (row["variant"], row["graphs"]), ("small layers=2 per-layer", "3")
        )

    @needs("transformers")
    @slowTest
    def test_planning_times_each_solver_at_each_depth(self):
        stock = ("--stock-partitioners", torch._functorch.partitioners.__file__)
        code, output = self.main("planning", "--layers", 1, *stock)
        self.assertEqual(code, 0)
        self.assertRegex(
            output, r"\| 1 \| \d+ \| [\d.]+ s( \| [\d.]+ s \([\d.]+x\)){2}"
        )

    @needs("transformers")
    @slowTest
    def test_expert_sets_a_limit_that_peak_aware_keeps(self):
        flags = "-d cpu -t 1 --backend aot_eager --only llama --size real --layers 1 "
        flags += "--batch-size 2 --accuracy --solvers --baselines checkpoint "
        flags += "--peak-limits-of expert"
        self.assertEqual(self.main(*flags.split(), "--output", self.csv)[0], 0)
        hand, expert, ours = common.read_rows(self.csv)
        self.assertLess(2 * int(expert["peak_bytes"]), int(hand["peak_bytes"]))
        self.assertEqual(ours["peak_limit"], expert["peak_bytes"])
        self.assertLessEqual(int(ours["peak_bytes"]), 1.03 * int(ours["peak_limit"]))
        shares = [float(row["recomputed_share"]) for row in (ours, expert)]
        self.assertLessEqual(*shares)

    def test_columns_start_as_in_the_other_benchmarks(self):
        self.assertEqual(
            ",".join(common.COLUMNS[:9]),
            "dev,name,batch_size,speedup,abs_latency,compilation_latency,"
            "compression_ratio,eager_peak_mem,dynamo_peak_mem",
        )

    def test_a_row_cut_short_spoils_no_other(self):
        common.append_row(self.csv, {"name": "first"})
        with self.csv.open("a") as file:
            file.write("cpu,second,8")
        common.append_row(self.csv, {"name": "third"})
        names = [row["name"] for row in common.read_rows(self.csv)]
        self.assertEqual(names, ["first", "third"])

    @parametrize(
        "flags, message",
        [
            ("--solvers DP", "no solver 'DP'; it has dp,"),
            ("-k llama", "-k matches none of unet"),
            ("--peak-limits lots", "--peak-limits"),
            ("--stock-python missing", "missing is not an executable"),
            ("", "does not have this benchmark's columns"),
        ],
        name_fn=lambda flags, _: flags.strip("-").replace("-", "_").split(" ")[0],
    )
    def test_bad_input_is_named_and_changes_nothing(self, flags, message):
        self.csv.write_text("a,b\n1,2\n")
        code, output = self.measure_unet(flags)
        self.assertEqual(code, 2)
        self.assertIn(message, output)
        self.assertEqual(self.csv.read_text(), "a,b\n1,2\n")

    def write_results(self):
        for arm, build, budget, limit_mib, peak_mib, share in [
            ("default", "patched", 1, None, 100, 0),
            ("checkpoint", "patched", None, None, 30, 0.8),
            ("dp", "stock", 0.2, None, 80, 0.6),
            ("dp", "stock", 0.3, None, 64, 0.5),
            ("dp", "patched", 0.2, None, 1, 0.6),
            (common.KNAPSACK, "patched", 0.2, None, 40, 0.6),
            (common.KNAPSACK, "patched", 0.3, None, 128, 0.5),
            ("peak_aware", "patched", 0, None, 25, 0.9),
            ("peak_aware", "patched", 0.1, None, 42, 0.7),
            ("peak_aware", "patched", 0.2, None, 40, 0.6),
            ("peak_aware", "patched", 1, 47, 48, 0.4),
        ]:
            row = {"name": "llama", "status": "ok", "arm": arm, "build": build}
            row["backend"] = "eager" if arm == "checkpoint" else "aot_eager"
            row["solver"] = None if arm in ("default", "checkpoint") else arm
            row["peak_limit"] = limit_mib and limit_mib * 2**20
            row.update(budget=budget, peak_bytes=peak_mib * 2**20)
            common.append_row(self.csv, {**row, "recomputed_share": share})

    def test_report_prints_each_comparison(self):
        self.write_results()
        _, output = self.main("report", self.csv)
        starts = ("| llama", "Geometric")
        self.assertExpectedInline(
            "\n".join(line for line in output.splitlines() if line.startswith(starts)),
            """\
| llama | 25.0% | 5.0% |
| llama | 30.0 / 80 | 25.0 / 90 | 0.83 | 40.0 / 60 | 1.33 |
| llama | 47.0 | 48.0 / 40 | +2.1% |
| llama | 0.2 | 80.0 / 60 | 40.0 / 60 | 0.50 |
| llama | 0.3 | 64.0 / 50 | 48.0 / 40 | 0.75 |
Geometric mean 0.61 over 2 pairs; largest 0.75.
| llama | 0.2 | 80.0 / 60 | 40.0 / 60 | 0.50 |
| llama | 0.3 | 64.0 / 50 | 128.0 / 50 | 2.00 |
Geometric mean 1.00 over 2 pairs; largest 2.00.""",
        )

    @needs("matplotlib")
    def test_plot_shows_stock_hand_checkpointing_and_ours(self):
        self.write_results()
        image = self.csv.with_suffix(".svg")
        self.main("report", self.csv, "--plot", image)
        for label in ("stock dp", "checkpoint() on each layer", "peak_aware"):
            self.assertIn(label, image.read_text())

    def test_loss_curves_differ_by_their_worst_step(self):
        self.assertEqual(finetune.largest_gap([4, 3, 1], [4, 2, 1]), 0.5)
        self.assertEqual(finetune.largest_gap([4, math.nan], [4, 2]), math.inf)

    @needs("transformers")
    @parametrize("name", [name for name in models.MODELS if name != "llama32"])
    def test_model_is_one_graph_and_has_its_layers(self, name):
        torch._dynamo.reset()
        model, inputs, classes = models.build(name, batch_size=1, dropout=0.1, layers=1)
        loss = torch.compile(model, backend="eager", fullgraph=True)(*inputs)
        self.assertTrue(loss.isfinite() and loss.requires_grad)
        self.assertTrue(any(isinstance(m, classes) for m in model.modules()))


instantiate_parametrized_tests(TestHarness)

if __name__ == "__main__":
    run_tests()
