# Owner(s): ["module: functorch"]
import re
import warnings
from unittest import mock

from ac_common_limit import (
    a_third_of_the_way,
    MemoryLimitTestCase,
    Model,
    tokens,
    train,
)

import torch
from torch._dynamo.memory_limit.host import machine
from torch._functorch._activation_checkpointing.search import frontier
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
)
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils.memory_limit import MemoryLimit


def compiled(per_layer=False, **options):
    model = Model(**options)
    for module in model.layers if per_layer else [model]:
        module.compile(backend="aot_eager")
    return model


@instantiate_parametrized_tests
class TestLoops(MemoryLimitTestCase):
    @parametrize("loop", ["per_layer", "breaks", "accumulation"])
    def test_limit_holds_from_the_first_step_and_is_used(self, loop):
        batches = 2 if loop == "accumulation" else 1
        nbytes = a_third_of_the_way(1024, batches=batches)
        expected = train(Model(), [1024] * 4, batches=batches)
        model = compiled(loop == "per_layer", breaks=loop == "breaks")
        run = train(model, [1024] * 4, limit := MemoryLimit(nbytes), batches)
        self.assertLessEqual(max(run.peaks), nbytes)
        # All four layers save a tensor, or none does.
        used = 0.7 if loop == "per_layer" else 0.85
        self.assertGreater(run.peaks[-1], used * nbytes)
        self.assertEqual(limit.peak_bytes, run.peaks[-1], atol=0, rtol=0.02)
        self.assertEqual(run.losses, expected.losses, atol=0, rtol=1e-5)
        self.assertTrue(limit.settled)

    @slowTest
    def test_lengths_that_vary_keep_the_limit_with_few_compiles(self):
        nbytes = a_third_of_the_way(1024) * 2 // 3
        lengths = [256, 512, 128, 300, 1024, 1024, 1024, 1024, 1024, 700, 200]
        run = train(compiled(depth=2), lengths, MemoryLimit(nbytes))
        self.assertLessEqual(max(run.peaks), nbytes)
        self.assertGreater(run.peaks[8], 1.2 * run.peaks[4])
        self.assertLessEqual(sum(run.compiles), 6)
        self.assertEqual(run.compiles[-2:], [0, 0])

    @slowTest
    def test_more_calls_than_were_planned_for_keep_the_limit(self):
        model, limit = compiled(depth=2), MemoryLimit("6MiB")
        train(model, [1024] * 3, limit)
        calls = torch.nn.Module()
        calls.inner, calls.forward = model, lambda x: sum(model(x) for _ in range(3))
        self.assertLessEqual(max(train(calls, [1024] * 4, limit).peaks), 6 * 2**20)

    @slowTest
    def test_wide_tensor_between_two_graphs_is_counted_once(self):
        class LossApart(Model):
            def forward(self, ids):
                logits = self.head(self.hidden(self.table(ids), self.layers))
                torch._dynamo.graph_break()
                return torch.nn.functional.cross_entropy(logits, ids)

        def peaks(nbytes, steps):
            model = LossApart(depth=2)
            model.head = torch.nn.Linear(32, 512)
            model.compile(backend="aot_eager")
            return train(model, [1024] * steps, MemoryLimit(nbytes)).peaks

        with self.assertRaises(torch.OutOfMemoryError) as caught:
            peaks(2**20, 1)
        lowest = int(re.search(r"\((\d+) bytes\)", str(caught.exception))[1])
        del caught
        logits_bytes = 1024 * 512 * 4
        last = peaks(lowest + logits_bytes, 3)[-1]
        self.assertGreater(last, lowest + logits_bytes / 2)
        self.assertLessEqual(last, lowest + logits_bytes)

    def test_wrong_prediction_is_corrected_by_about_its_size(self):
        def too_low(model, predict=frontier._phase_bytes):
            return frontier.PhaseBytes(*(int(0.8 * n) for n in predict(model)))

        with mock.patch.object(frontier, "_phase_bytes", too_low):
            run = train(compiled(depth=3), [1024] * 6, MemoryLimit("4MiB"))
        self.assertLessEqual(run.peaks[-1], 4 * 2**20)
        self.assertGreater(run.peaks[-1], 0.85 * 4 * 2**20)

    def test_settled_step_is_not_tracked_and_evaluation_changes_nothing(self):
        model, limit = compiled(depth=1), MemoryLimit("1GiB")
        train(model, [64] * 3, limit)
        with limit, torch.no_grad():
            self.assertIsNone(_get_current_dispatch_mode())
            loss = model(tokens(4096))
        with torch.no_grad():
            self.assertEqual(loss, model.forward(tokens(4096)))
        self.assertTrue(limit.settled)

    def test_step_that_raises_leaves_the_limit_usable(self):
        model, limit = compiled(depth=1), MemoryLimit("1GiB")
        with self.assertRaisesRegex(KeyError, "bad batch"), limit:
            model(tokens(64))
            raise KeyError("bad batch")
        self.assertIsNone(_get_current_dispatch_mode())
        train(model, [64] * 3, limit)
        self.assertTrue(limit.settled)


@instantiate_parametrized_tests
class TestMessages(MemoryLimitTestCase):
    def test_refusal_gives_a_total_that_can_be_met(self):
        with self.assertRaisesRegex(torch.OutOfMemoryError, "weights") as caught:
            train(compiled(depth=1), [512] * 2, MemoryLimit("100KiB"))
        lowest = int(re.search(r"\((\d+) bytes\)", str(caught.exception))[1])
        del caught
        run = train(compiled(depth=1), [512] * 4, MemoryLimit(int(1.02 * lowest)))
        self.assertEqual(max(run.peaks), lowest, atol=0, rtol=0.03)

    def test_without_strict_it_warns_once_at_the_users_line_and_goes_on(self):
        model, limit = compiled(depth=1), MemoryLimit("10KiB", strict=False)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(4):
                with limit:
                    model(tokens(64)).backward()
        ours = [w.filename for w in caught if "cannot be met" in str(w.message)]
        self.assertEqual(ours, [__file__])
        self.assertTrue(limit.settled)

    def test_it_says_when_little_or_nothing_is_compiled(self):
        with self.assertWarnsRegex(UserWarning, "nothing in this step was compiled"):
            train(Model(), [8], MemoryLimit("1GiB"))
        model = Model()
        model.layers[0].compile(backend="aot_eager")
        with self.assertWarnsRegex(UserWarning, "78% of forward's FLOPs ran in eager"):
            train(model, [8], MemoryLimit("1GiB"))

    def test_table(self):
        train(compiled(depth=1), [1024] * 3, limit := MemoryLimit("1GiB"))
        self.assertExpectedInline(
            str(limit),
            """\
MemoryLimit on cpu, settled after step 3
limit                                             1.0 GiB
measured peak                                     3.1 MiB
  weights                                        65.4 KiB
  optimizer state                               130.8 KiB
  gradients                                           0 B
  eager code, and inputs and outputs of graphs    8.0 KiB
  activations                                     1.9 MiB
    layers.*                                    640.0 KiB
    Model.forward                               512.0 KiB
    layers.*.up                                 512.0 KiB
    layers.*.norm                               136.0 KiB
    table                                       128.0 KiB
  working memory of the running graph             1.0 MiB
predicted slowdown                                     0%

graph                calls  stages  saved per call  recomputed  tiled regions
Model.forward [0/0]      1       1         1.9 MiB          0%              0""",
        )

    @parametrize("per_layer", [False, True])
    def test_table_mentions_checkpoints_that_the_limit_does_not_need(self, per_layer):
        model = compiled(per_layer, depth=2, checkpoints=True)
        train(model, [64] * 3, limit := MemoryLimit("1GiB"))
        self.assertIn("checkpoint() recomputes more than this limit needs", str(limit))

    def test_limit_is_bytes_a_size_or_a_share(self):
        for given, expected in [
            (2**30, "1.0 GiB"),
            (0.9 * (2**31 + 1), "1.8 GiB"),
            (" 70 gib ", "70.0 GiB"),
            ("25 %", "2.0 GiB"),
        ]:
            with mock.patch.object(machine, "total_bytes", return_value=2**33):
                with MemoryLimit(given) as limit:
                    pass
            self.assertRegex(str(limit), rf"\nlimit +{expected}")
        for given in (0, -1, 0.9, "70 gigs", "0%", "101%", None, True, float("nan")):
            with self.assertRaisesRegex(ValueError, re.escape(repr(given))):
                MemoryLimit(given)

    def test_a_small_number_is_taken_to_lack_its_unit(self):
        for given, advice in [
            (24, '"24GiB"'),
            ("80", '"80GiB"'),
            (22.5, '"22.5GiB"'),
            (0.85, '"85%"'),
        ]:
            with self.assertRaisesRegex(ValueError, advice):
                MemoryLimit(given)
        with self.assertRaisesRegex(torch.OutOfMemoryError, "of 24 B cannot be met"):
            train(compiled(depth=1), [8], MemoryLimit("24B"))

    @slowTest
    @parametrize("closure", [False, True])
    def test_refusal_names_the_optimizer_if_that_sets_the_peak(self, closure):
        def run(length=8, **kind):
            model = compiled(width=128, depth=2)
            optimizer = torch.optim.AdamW(model.parameters(), **kind)
            limit = MemoryLimit(int(4.6 * sum(x.nbytes for x in model.parameters())))
            for _ in range(3):
                with limit:
                    if closure:
                        optimizer.step(lambda: model(tokens(length)).backward())
                    else:
                        model(tokens(length)).backward()
                        optimizer.step()
                    optimizer.zero_grad()

        advice = r"(?s)optimizer's step +1.1 MiB.*fused=True"
        self.assertRaisesRegex(torch.OutOfMemoryError, advice, run, foreach=True)
        run(fused=True)
        # Here the batch sets it.
        advice = "(?s)^(?!.*optimizer's).*smaller batch"
        self.assertRaisesRegex(torch.OutOfMemoryError, advice, run, 8192, foreach=True)

    def test_a_compiled_optimizer_steps_as_it_does_without_a_limit(self):
        def losses(limit):
            model = compiled(depth=1)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            update = torch.compile(optimizer.step, backend="aot_eager")
            return train(model, [8] * 4, limit, update=update).losses

        self.assertEqual(losses(MemoryLimit("1GiB")), losses(None))

    def test_a_limit_that_each_step_makes_anew_says_what_to_write(self):
        model = compiled(depth=1)
        advice = r"Write `limit = MemoryLimit\('1GiB'\)` before the loop"
        with self.assertWarnsRegex(UserWarning, advice) as caught:
            for _ in range(3):
                with MemoryLimit("1GiB"):
                    model(tokens(8)).backward()
        self.assertEqual(caught.filename, __file__)

    def test_a_block_around_the_loop_says_what_to_write_before_it_ends(self):
        model = compiled(depth=1)
        optimizer = torch.optim.SGD(model.parameters())
        with (
            MemoryLimit("1GiB"),
            self.assertWarnsRegex(UserWarning, "put it inside") as caught,
        ):
            for _ in range(8):
                model(tokens(8)).backward()
                optimizer.step()
        self.assertEqual(caught.filename, __file__)

    def test_limits_in_turn_and_a_few_updates_in_a_step_are_no_mistake(self):
        model = compiled(depth=1)
        optimizer = torch.optim.SGD(model.parameters())
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "MemoryLimit")
            for _ in range(3):
                limit = MemoryLimit("1GiB")
                for _ in range(2):
                    with limit:
                        for _ in range(5):
                            model(tokens(8)).backward()
                            optimizer.step()

    def test_limits_do_not_nest(self):
        with MemoryLimit("1GiB"), self.assertRaisesRegex(RuntimeError, "already"):
            MemoryLimit("1GiB").__enter__()


if __name__ == "__main__":
    run_tests()
