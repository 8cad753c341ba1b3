# Owner(s): ["module: functorch"]
import contextlib
import copy
import functools
import io
import itertools
import re
import unittest
from unittest import mock

from ac_common_limit import MemoryLimitTestCase, Model, tokens
from activation_benchmark.total import total_peak

import torch
from torch._dynamo.memory_limit.host import fetch, homes
from torch._dynamo.memory_limit.host.homes import can_move, home_of, Mover
from torch._dynamo.memory_limit.host.link import Link
from torch._dynamo.memory_limit.plan.placement import Inventory, Prices, Reader, Weight
from torch._functorch import config
from torch._functorch._activation_checkpointing.cards import CARDS
from torch._functorch._activation_checkpointing.device import describe_card
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
    TestCase,
)
from torch.utils.memory_limit import MemoryLimit


MiB = 2**20
# The weights take 3.1 MiB, and with gradients and Adam's state 12.6.
WIDTH, DEPTH, LENGTH = 128, 6, 64
ADAMW = functools.partial(torch.optim.AdamW, fused=True)


def is_on_host(tensor):
    return home_of(tensor.untyped_storage()) is not None


def as_bytes(tensors):
    return [
        x.detach().clone().view(-1).view(torch.uint8).numpy().tobytes() for x in tensors
    ]


class Job:
    """It has two groups of parameters, a scheduler and clipping."""

    def __init__(
        self, limit=None, optimizer=ADAMW, prepare=lambda model: None, whole=False
    ):
        torch._dynamo.reset()
        self.limit, self.peaks = limit, []
        # The meter sees a block being freed only if it saw it being allocated.
        with total_peak([]):
            prepare(model := Model(WIDTH, DEPTH))
            self.model = limit.place(model) if limit else model
        self.loss = torch.compile(model, backend="aot_eager") if whole else model
        for layer in () if whole else model.layers:
            layer.compile(backend="aot_eager")
        self.trained = [x for x in model.parameters() if x.requires_grad]
        groups = [
            {"params": [x for x in self.trained if x.dim() == 2]},
            {"params": [x for x in self.trained if x.dim() == 1], "lr": 0.01},
        ]
        self.optimizer = optimizer([x for x in groups if x["params"]])
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)

    @contextlib.contextmanager
    def block(self):
        meter = total_peak(self.peaks) if self.limit else contextlib.nullcontext()
        with meter, self.limit or contextlib.nullcontext():
            yield

    def train(self, steps=4, batches=1):
        for _ in range(steps):
            with self.block():
                for batch in range(batches):
                    self.loss(tokens(LENGTH).roll(batch)).backward()
                torch.nn.utils.clip_grad_norm_(self.trained, 0.1)
                self.optimizer.step()
                self.optimizer.zero_grad()
            self.scheduler.step()
        return self

    def values(self):
        states = (x for own in self.optimizer.state.values() for x in own.values())
        return as_bytes(
            [*self.model.state_dict().values(), *filter(torch.is_tensor, states)]
        )


def tight(size=3 * MiB):
    return MemoryLimit(size, "cpu", host="32MiB")


def slow(value, name):
    return subtest(value, name, decorators=[slowTest])


def freeze(model):
    for name, weight in model.named_parameters():
        weight.requires_grad_("norm" in name)


class Upcasting(torch.nn.Linear):
    def forward(self, x):
        weights = (own.to(x.dtype) for own in self.parameters())
        return torch.nn.functional.linear(x, *weights)


def muon(groups):
    return torch.optim.Muon(groups[:1])


@unittest.skipUnless(can_move(torch.device("cpu")), "storages cannot be swapped")
@instantiate_parametrized_tests
class TestStateOnTheHost(MemoryLimitTestCase):
    def setUp(self):
        super().setUp()
        # Tiles sum in another order.
        self.addCleanup((stack := contextlib.ExitStack()).close)
        stack.enter_context(config.patch(activation_memory_tiling=False))

    def compare(self, run, size=3 * MiB, **options):
        """``run`` takes a job through its steps, without a limit and with one."""
        run(job := Job(**options))
        expected = job.values()
        del job
        run(job := Job(tight(size), **options))
        self.assertTrue(any(map(is_on_host, job.model.parameters())))
        self.assertTrue(job.values() == expected)
        self.assertLessEqual(max(job.peaks), size, job.peaks)
        return job

    @parametrize(
        "optimizer",
        [
            subtest(ADAMW, "fused"),
            subtest(functools.partial(torch.optim.AdamW, foreach=True), "foreach"),
            slow(functools.partial(torch.optim.AdamW, amsgrad=True), "amsgrad"),
            slow(
                functools.partial(torch.optim.SGD, momentum=0.9, nesterov=True), "sgd"
            ),
            slow(torch.optim.Adafactor, "adafactor"),
            slow(muon, "muon"),
        ],
    )
    def test_weights_and_state_are_the_same_to_the_bit(self, optimizer):
        job = self.compare(
            lambda job: job.train(batches=2), 7 * MiB // 2, optimizer=optimizer
        )
        self.assertTrue(job.limit.settled)
        self.assertRegex(str(job.limit), "(?s)weights on the host.*crosses the link")

    @slowTest
    def test_a_graph_that_is_compiled_whole_with_a_tied_head(self):
        def tie(model):
            model.head.weight = model.table.weight

        self.compare(Job.train, prepare=tie, whole=True)

    @slowTest
    def test_a_scaler_skips_the_same_step(self):
        def run(job):
            scaler = torch.amp.GradScaler("cpu")
            for step in range(5):
                with job.block():
                    loss = job.loss(tokens(LENGTH)) * (torch.inf if step == 3 else 1)
                    scaler.scale(loss).backward()
                    scaler.step(job.optimizer)
                    scaler.update()
                    job.optimizer.zero_grad()
            self.assertEqual(scaler.get_scale(), 2**15)

        self.compare(run)

    @slowTest
    def test_a_closure_runs_once_and_the_users_hooks_keep_their_order(self):
        def run(job):
            def closure():
                calls.append("closure")
                (loss := job.loss(tokens(LENGTH))).backward()
                return loss

            def halve(optimizer, *_):
                calls.append("hook")
                optimizer.param_groups[0]["lr"] /= 2

            calls = []
            job.optimizer.register_step_pre_hook(halve)
            for _ in range(4):
                with job.block():
                    self.assertGreater(job.optimizer.step(closure).item(), 0)
                    job.optimizer.zero_grad()
            self.assertEqual(calls, ["hook", "closure"] * 4)

        self.compare(run, 7 * MiB // 2, optimizer=torch.optim.AdamW)

    @slowTest
    def test_an_optimizer_that_couples_its_parameters_runs_whole(self):
        class Normalized(torch.optim.Adam):
            def step(self):
                weights = [x for group in self.param_groups for x in group["params"]]
                norm = torch.nn.utils.get_total_norm(weights).item()
                for group in self.param_groups:
                    group["lr"] = 0.1 / norm
                super().step()

        self.compare(Job.train, optimizer=Normalized)

    @slowTest
    def test_lbfgs_trains_beside_frozen_weights(self):
        def run(job):
            def closure():
                job.optimizer.zero_grad()
                (loss := job.loss(tokens(LENGTH))).backward()
                return loss

            for _ in range(4):
                with job.block():
                    job.optimizer.step(closure)

        lbfgs = functools.partial(torch.optim.LBFGS, max_iter=2)
        self.compare(run, prepare=freeze, optimizer=lbfgs)

    @parametrize(
        "dtype,size",
        [(torch.bfloat16, 3 * MiB // 2), slow((torch.float8_e4m3fn, MiB), "float8")],
    )
    def test_frozen_weights_are_fetched_ahead_and_never_copied_back(self, dtype, size):
        def prepare(model):
            freeze(model.bfloat16())
            for module in model.layers.modules():
                if isinstance(module, torch.nn.Linear):
                    module.to(dtype).__class__ = Upcasting

        job = self.compare(Job.train, size, prepare=prepare)
        frozen = [x for x in job.model.layers.parameters() if is_on_host(x)]
        addresses, copies = {x.data_ptr() for x in frozen}, []

        def start(link, pairs, real=Link.start):
            copies.extend((a.data_ptr(), b.data_ptr()) for a, b in pairs)
            return real(link, pairs)

        with mock.patch.object(
            Link, "start", lambda link, pairs: start(link, [*pairs])
        ):
            job.train(1)
        self.assertEqual(
            sum(source in addresses for _, source in copies), 2 * len(frozen)
        )
        self.assertEqual([target for target, _ in copies if target in addresses], [])

    @slowTest
    def test_a_hook_that_writes_to_weights_between_layers_is_seen(self):
        def clamp(layer, _):
            layer.up.weight.data.mul_(0.9)

        def run(job):
            for layer in job.model.layers:
                layer.register_forward_pre_hook(torch.compiler.disable(clamp))
            job.train(5)

        self.compare(run)

    @slowTest
    def test_either_run_resumes_from_the_others_checkpoint(self):
        def checkpoint(job):
            parts = job.model, job.optimizer, job.scheduler
            torch.save([x.state_dict() for x in parts], file := io.BytesIO())
            return file.getvalue()

        def resumed(job, saved):
            parts = job.model, job.optimizer, job.scheduler
            for part, state in zip(parts, torch.load(io.BytesIO(saved))):
                part.load_state_dict(state)
            return job.train(3).values()

        expected = Job().train(7).values()
        self.assertTrue(resumed(Job(), checkpoint(Job(tight()).train())) == expected)
        self.assertTrue(resumed(Job(tight()), checkpoint(Job().train())) == expected)

    def test_whatever_reads_the_model_gets_current_values_also_after_an_interrupt(self):
        def interrupt(_):
            raise KeyboardInterrupt

        def run(job):
            views = list(job.model.state_dict().values())
            job.train(3)
            with job.trained[6].register_hook(interrupt):
                with self.assertRaises(KeyboardInterrupt):
                    job.train(1)
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                read = [
                    job.model(tokens(LENGTH)),
                    *copy.deepcopy(job.model).parameters(),
                ]
            # How much of the interrupted layer has gradients depends on its stages.
            gradients = (x.grad for x in job.model.layers[2:].parameters())
            found.append(as_bytes([*views, *read, *gradients]))
            del read
            job.optimizer.zero_grad()
            job.train(1)

        found = []
        self.compare(run)
        self.assertTrue(found[0] == found[1])

    @slowTest
    def test_an_interrupt_in_the_middle_of_a_move_loses_nothing(self):
        def swap_and_interrupt(first, second):
            first._swap_data_ptr_(second)
            if next(swaps) == 0:
                raise KeyboardInterrupt

        job = Job(tight()).train()
        for module, count in itertools.product((fetch, homes), range(4)):
            expected, swaps = job.values(), itertools.count(-count)
            with mock.patch.object(module, "swap", swap_and_interrupt):
                self.assertRaises(KeyboardInterrupt, job.train)
            with job.limit:
                job.loss(tokens(LENGTH)).backward()
                job.optimizer.zero_grad()
            self.assertTrue(job.values() == expected)

    def test_state_that_is_over_the_limit_already_leaves_before_the_step(self):
        job = Job().train(1)
        job.limit = limit = tight()
        job.train(2)
        self.assertLessEqual(limit.peak_bytes, 3 * MiB)
        self.assertNotIn("exceeded", limit._controller.notes)

    @slowTest
    def test_a_second_limit_takes_over_what_the_first_has_on_the_host(self):
        def run(job):
            first = job.train(3).limit
            job.limit = first and tight()
            job.train(4)
            if first:
                self.assertEqual(first._arena.pool.lent_bytes, 0)

        self.compare(run)

    def test_a_step_that_fits_moves_nothing(self):
        with mock.patch.object(Mover, "start", side_effect=AssertionError):
            job = Job(tight(24 * MiB)).train()
        self.assertRegex(str(job.limit), "taken +0 B")

    @slowTest
    def test_the_host_that_a_refusal_names_makes_it_fit(self):
        with self.assertRaises(torch.OutOfMemoryError) as caught:
            Job(MemoryLimit(5 * MiB, "cpu")).train()
        host = re.search('with host="(.*?)", to keep weights', str(caught.exception))[1]
        del caught
        job = Job(MemoryLimit(5 * MiB, "cpu", host=host)).train()
        self.assertLessEqual(max(job.peaks), 5 * MiB)

    def test_what_both_limits_cannot_hold_is_refused_before_anything_moves(self):
        model = Model(WIDTH, DEPTH)
        with self.assertRaisesRegex(
            torch.OutOfMemoryError, 'the weights take 3.1 MiB.* host="3.4MiB"'
        ):
            MemoryLimit(MiB, "cpu", host=MiB).place(model)
        self.addCleanup(ADAMW(model.parameters()).zero_grad)  # It must stay alive.
        with self.assertRaisesRegex(
            torch.OutOfMemoryError, 'state take 12.5 MiB.*host="13.6MiB"'
        ):
            with MemoryLimit(4 * MiB, "cpu", host=4 * MiB):
                self.fail("the step began")
        self.assertFalse(any(map(is_on_host, model.parameters())))
        with self.assertRaisesRegex(
            TypeError, "expected a torch.nn.Module, got OrderedDict"
        ):
            tight().place(model.state_dict())


class TestPlacements(TestCase):
    def row(self, weight, layer_seconds):
        """Of four layers with two such weights each."""
        readers = [Reader("layer", (2 * i, 2 * i + 1)) for i in range(4)]
        order = range(7, -1, -1) if weight.gradient_bytes else ()
        device = describe_card(CARDS["NVIDIA GeForce RTX 4090"])
        seconds = {"layer": (layer_seconds, 2 * layer_seconds)}
        return Prices(Inventory([weight] * 8, readers, order), seconds, device).row(
            2**40
        )

    def test_each_layer_gives_up_one_weight_before_any_gives_up_two(self):
        row = self.row(Weight(2**28), 0.011)
        self.assertEqual(sorted(row[4].weights), [0, 2, 4, 6])
        self.assertLess(row[4].seconds, 0.1 * row[8].seconds)
        self.assertEqual((row[4].buffer_bytes, row[8].buffer_bytes), (2**29, 2**30))

    def test_state_leaves_first_and_gradients_last(self):
        row = self.row(Weight(2**28, 2**28, 2**29), 0.011)
        counts = [(len(x.states), len(x.weights), len(x.gradients)) for x in row]
        self.assertTrue(all(a == 8 for a, b, _ in counts if b))
        self.assertTrue(all(b == 8 for _, b, c in counts if c))
        self.assertEqual(sorted(next(x for x in row if x.gradients).gradients), [7])


if __name__ == "__main__":
    run_tests()
