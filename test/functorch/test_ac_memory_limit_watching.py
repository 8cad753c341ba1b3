# Owner(s): ["module: functorch"]
"""A step that changes after the limit has settled gets new plans, or a refusal."""

import copy
import re
from unittest import mock

from ac_common_limit import MemoryLimitTestCase, Model, tokens, train
from activation_benchmark.total import total_peak

import torch
import torch.nn.functional as F
from torch._dynamo.memory_limit import schedule
from torch.testing._internal.common_utils import run_tests, slowTest
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils.memory_limit import MemoryLimit


MiB = 2**20


def peaks(limit, step, count):
    found = []
    for _ in range(count):
        with total_peak(found), limit:
            step()
    return found


class TestWatching(MemoryLimitTestCase):
    def settled(self, nbytes=4 * MiB):
        model, limit = Model(depth=3), MemoryLimit(nbytes)
        model.compile(backend="aot_eager")

        def step(length=1024):
            model(tokens(length)).backward()
            model.zero_grad()

        self.assertGreater(peaks(limit, step, 4)[-1], 0.9 * nbytes)
        self.assertTrue(limit.settled)
        return model, limit, step

    def test_the_cpu_tracks_one_step_in_a_hundred(self):
        model, limit = Model(depth=1), MemoryLimit("1GiB")
        model.compile(backend="aot_eager")
        tracked = []
        for number in range(1, 206):
            with limit:
                tracked += [number] * (_get_current_dispatch_mode() is not None)
                model(tokens(8)).backward()
            self.assertEqual(limit.settled, number >= 3)
        self.assertEqual(tracked, [1, 2, 3, 103, 203])
        self.assertIn("settled after step 3\n", str(limit))

    @mock.patch.dict(schedule.CHECK_EVERY, {False: 3})
    def test_plans_follow_a_tensor_that_comes_and_goes(self):
        _, limit, step = self.settled()
        ballast = torch.empty(MiB, dtype=torch.uint8)
        found = peaks(limit, step, 7)
        self.assertGreater(found[0], 4 * MiB)
        self.assertLessEqual(max(found[2:]), 4 * MiB)
        self.assertEqual(limit.peak_bytes, found[-1], atol=0, rtol=0.02)

        del ballast
        found = peaks(limit, step, 5)
        self.assertLess(found[0], 3 * MiB)
        self.assertGreater(found[-1], 3.6 * MiB)
        self.assertEqual(limit.peak_bytes, found[-1], atol=0, rtol=0.02)

    @mock.patch.dict(schedule.CHECK_EVERY, {False: 3})
    def test_a_tensor_that_leaves_too_little_is_refused(self):
        _, limit, step = self.settled()
        ballast = torch.empty(4 * MiB, dtype=torch.uint8)
        with self.assertRaisesRegex(torch.OutOfMemoryError, "before the step +4.0 MiB"):
            peaks(limit, step, 3)
        del ballast

    @slowTest
    def test_a_call_outside_the_block_lends_the_limit_no_code(self):
        model, limit, step = self.settled()
        model(tokens(64)).item()
        self.assertLessEqual(max(peaks(limit, lambda: step(1200), 5)), 4 * MiB)

    def test_a_second_limit_has_plans_of_its_own(self):
        _, first, step = self.settled()
        self.assertLessEqual(max(peaks(MemoryLimit(2 * MiB), step, 4)), 2 * MiB)
        with torch._dynamo.config.patch(error_on_recompile=True):
            self.assertGreater(peaks(first, step, 1)[0], 3.6 * MiB)

    @slowTest
    def test_graphs_that_first_meet_now_and_then_are_planned_together(self):
        first, second = Model(depth=4), Model(depth=2)
        runs = (
            torch.compile(lambda: first(tokens(1024)), backend="aot_eager"),
            torch.compile(lambda: second(tokens(2048)), backend="aot_eager"),
        )
        limit = MemoryLimit(4 * MiB)

        def step(*tasks):
            return peaks(limit, lambda: sum(runs[i]() for i in tasks).backward(), 1)[0]

        together, planned = [], []
        for _ in range(4):
            for number in range(4):
                step(number % 2)
            together.append(step(0, 1))
            planned.append(limit._controller.running.log.is_as_planned)
        # Whether the first meeting is over the limit depends on the plans' last few percent.
        self.assertEqual((planned[0], planned[-1]), (False, True))
        self.assertLessEqual(max(together[1:]), 4 * MiB)

    @slowTest
    def test_a_batch_is_checked_however_often_the_sizes_have_grown(self):
        model, limit = Model(depth=1), MemoryLimit(MiB)
        model.compile(backend="aot_eager")
        with torch._dynamo.config.patch(recompile_limit=2):
            train(model, [64] * 3 + [96] * 4 + [128] * 6 + [160] * 18, limit)
            self.assertLessEqual(train(model, [160], limit).peaks[0], MiB)
            with self.assertRaisesRegex(torch.OutOfMemoryError, "cannot be met"):
                train(model, [2**13] * 4, limit)

    def test_a_size_that_data_decides_can_still_be_refused(self):
        model, head = Model(depth=1), torch.nn.Linear(32, 2048)
        limit = MemoryLimit(4 * MiB)

        @torch.compile(backend="aot_eager")
        def loss(ids, mask):
            return F.cross_entropy(head(model.table(ids)[mask]), ids[mask])

        def step(count):
            loss(tokens(1024), torch.arange(1024) < count).backward()

        with torch._functorch.config.patch(activation_memory_tiling=False):
            peaks(limit, lambda: step(64), 4)
            self.assertTrue(limit.settled)
            with self.assertRaisesRegex(torch.OutOfMemoryError, "cannot be met"):
                peaks(limit, lambda: step(1000), 4)

    def assertWorkspaceIsPlannedFor(self, eager_code):
        model, limit = Model(depth=3), MemoryLimit(6 * MiB)
        model.compile(backend="aot_eager")

        def step():
            loss = model(tokens(1024))
            eager_code(torch.zeros(1024, 512))  # It takes as much again.
            loss.backward()
            model.zero_grad()

        found = peaks(limit, step, 5)
        self.assertLessEqual(max(found), 6 * MiB)
        self.assertEqual(limit.peak_bytes, found[-1], atol=0, rtol=0.02)

    def test_the_workspace_of_eager_code_is_planned_for(self):
        self.assertWorkspaceIsPlannedFor(lambda x: x.logsumexp(-1))

    def test_the_workspace_of_an_inplace_op_is_planned_for(self):
        self.assertWorkspaceIsPlannedFor(lambda x: x.mul_(x > 0))

    def test_a_refusal_counts_the_workspace_of_a_graphs_kernels(self):
        weight = torch.nn.Parameter(torch.ones(1, 16, 3, 3))
        x = torch.ones(1, 16, 32, 32)
        run = torch.compile(lambda: F.conv2d(x, weight).sum(), backend="aot_eager")

        def step():
            run().backward()  # ATen unfolds the input, to eight times its size.
            weight.grad = None

        with self.assertRaises(torch.OutOfMemoryError) as refusal:
            peaks(MemoryLimit("128KiB"), step, 3)
        lowest = int(re.search(r"\((\d+) bytes", str(refusal.exception))[1])
        self.assertGreater(lowest, 8 * x.nbytes)
        found = peaks(MemoryLimit(lowest + 1024), step, 3)
        self.assertLessEqual(max(found), lowest + 1024)

    def test_sizes_that_first_come_together_are_refused_at_once(self):
        model, limit = Model(depth=1), MemoryLimit(2 * MiB)
        run = torch.compile(
            lambda ids: model.head(model.table(ids)), backend="aot_eager", dynamic=True
        )

        def step(*shape):
            peaks(
                limit,
                lambda: run(tokens(shape[0] * shape[1]).view(shape)).sum().backward(),
                1,
            )

        with self.assertWarnsRegex(UserWarning, "even on the leanest plans"):
            for _ in range(3):
                step(100, 4)
                step(4, 90)
        self.assertTrue(limit.settled)
        self.assertRaisesRegex(torch.OutOfMemoryError, "cannot be met", step, 100, 90)

    def test_the_state_of_an_optimizer_that_starts_late_is_planned_for(self):
        model, limit = Model(depth=3), MemoryLimit(4 * MiB)
        model.compile(backend="aot_eager")
        late = torch.nn.Parameter(torch.ones(MiB // 8))
        optimizer = torch.optim.AdamW([late], fused=True)

        def step(updates):
            model(tokens(1024)).backward()
            if updates:
                late.grad = torch.ones_like(late)
                optimizer.step()
                optimizer.zero_grad()

        peaks(limit, lambda: step(False), 4)
        self.assertLessEqual(max(peaks(limit, lambda: step(True), 5)), 4 * MiB)

    @slowTest
    def test_after_the_allocators_error_the_next_step_takes_the_least(self):
        model, limit, step = self.settled()
        with self.assertRaises(torch.OutOfMemoryError), limit:
            raise torch.OutOfMemoryError
        self.assertFalse(limit.settled)
        found = peaks(limit, step, 4)
        self.assertLess(found[0], 2 * MiB)
        self.assertGreater(found[-1], 3.6 * MiB)

    def test_a_copy_of_the_weights_is_counted_by_the_next_check(self):
        model, limit, step = self.settled()
        before_bytes, average = limit.peak_bytes, copy.deepcopy(model.head)
        with mock.patch.dict(schedule.CHECK_EVERY, {False: 1}):
            peaks(limit, step, 1)
        added_bytes = sum(x.nbytes for x in average.parameters())
        self.assertEqual(limit.peak_bytes, before_bytes + added_bytes)


if __name__ == "__main__":
    run_tests()
