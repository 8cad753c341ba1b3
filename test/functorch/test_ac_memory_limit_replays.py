# Owner(s): ["module: functorch"]
"""What is run again gives the gradients of eager mode, or an error that says why not."""

import contextlib

import numpy as np
from ac_common import Stack
from ac_common_limit import MemoryLimitTestCase, Model, OpLog, tokens
from activation_benchmark.total import total_peak

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.memory_limit.compile.writes import checksum
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
)
from torch.utils.checkpoint import checkpoint
from torch.utils.memory_limit import MemoryLimit


MiB = 2**20
GENERATOR = []


@torch.library.custom_op("test_ac_replays::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    return x + torch.from_numpy(GENERATOR[0].standard_normal(x.shape)).float()


jitter.register_fake(torch.empty_like)
jitter.register_autograd(lambda _, gradient: gradient)


def count_matmuls(log):
    aten = torch.ops.aten
    return sum(op in (aten.mm.default, aten.addmm.default) for op, _ in log.ops)


def compiled(function, backend):
    return torch.compile(function, backend=backend) if backend else function


class Taught(nn.Module):
    """The teacher is not frozen, and is too large to be copied."""

    def __init__(self):
        super().__init__()
        self.teacher = nn.Sequential(nn.Linear(16, 512), nn.Linear(512, 256))
        self.student = Stack(depth=6, width=256)

    def forward(self, x):
        with torch.no_grad():
            target = self.teacher(x)
        return F.mse_loss(self.student(target.tanh()), target)


WRITES = {
    "data": lambda weight: weight.data.mul_(0.5),
    "one_element": lambda weight: weight.data[3, 5].add_(1),
    "numpy": lambda weight: weight.detach().numpy().fill(0),
    "assignment": lambda weight: setattr(weight, "data", -weight.data),
    "version": lambda weight: weight.detach().mul_(0.5),
}


def taught(write, first_write=0):
    def make(backend):
        model, x = Taught(), torch.randn(1024, 16)
        run = compiled(model, backend)

        def step(number):
            loss = run(x)
            if number >= first_write:
                WRITES[write](model.teacher[1].weight)
            loss.backward()

        return model.student, step

    return make


def residual(backend):
    first = nn.Linear(32, 32)
    layers = nn.ModuleList(
        nn.Sequential(
            nn.Dropout(0.1), nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32)
        )
        for _ in range(4)
    )
    runs, inputs = [compiled(layer, backend) for layer in layers], torch.randn(1024, 32)

    def step(_):
        x = first(inputs)
        for run in runs:
            x += run(x)
        x.square().mean().backward()

    return layers, step


def jittered(backend):
    GENERATOR[:] = [np.random.default_rng(0)]
    model, x = Stack(jitter, depth=12, width=64), torch.randn(1024, 64)
    run = compiled(lambda: model(x).square().mean(), backend)
    return model, lambda _: run().backward()


def gradients(make, limit=None, steps=5, backend="aot_eager"):
    torch.manual_seed(0)
    model, step = make(backend if limit else None)
    found = []
    for number in range(steps):
        with limit or contextlib.nullcontext():
            step(number)
            found.append(next(model.parameters()).grad)
            model.zero_grad()
    return found


@instantiate_parametrized_tests
class TestWithRoom(MemoryLimitTestCase):
    @parametrize("name", ["teacher", "residual", "own_generator"])
    def test_gradients_are_eagers(self, name):
        make = {"teacher": taught("data"), "residual": residual}.get(name, jittered)
        self.assertEqual(gradients(make, MemoryLimit("200MiB")), gradients(make))

    @parametrize("form", ["whole", "per_layer", "checkpoint", "data_decides"])
    def test_no_step_recomputes_more_than_eager_mode(self, form):
        def counts(backend, limit):
            model = Model(depth=2, checkpoints=form == "checkpoint")
            run = model
            if form == "data_decides":
                run = lambda ids: model(ids[ids > 3])  # noqa: E731
            if backend and form in ("per_layer", "checkpoint"):
                for layer in model.layers:
                    layer.compile(backend=backend)
            elif backend:
                run = torch.compile(run, backend=backend, fullgraph=True)
            found = []
            # Then come larger batches and more calls, which no plan has foreseen.
            for length, calls in [(64, 1)] + [(96, 1)] * 4 + [(4096, 1), (96, 3)]:
                with OpLog() as log, limit:
                    sum(run(tokens(length)) for _ in range(calls)).backward()
                found.append(count_matmuls(log))
            return found

        expected = counts(None, contextlib.nullcontext())
        found = counts("aot_eager", MemoryLimit("256MiB"))
        # An eager checkpoint() stops a replay early, but not inside a graph.
        replayed = [2 * calls * (form == "checkpoint") for calls in (1,) * 6 + (3,)]
        self.assertEqual(found, [a + b for a, b in zip(expected, replayed)])

    def test_a_little_room_is_enough(self):
        def run(limit):
            model = torch.compile(Model(depth=3), backend="aot_eager")
            with total_peak(peaks := []), OpLog() as log, limit:
                model(tokens(1024)).backward()
            return count_matmuls(log), peaks[0]

        expected, peak_bytes = run(contextlib.nullcontext())
        self.assertEqual(run(MemoryLimit(int(1.15 * peak_bytes)))[0], expected)


@instantiate_parametrized_tests
class TestUnderATightLimit(MemoryLimitTestCase):
    @parametrize(
        "write", [subtest(x, decorators=[slowTest] * (x != "data")) for x in WRITES]
    )
    def test_a_write_to_a_weight_is_named(self, write):
        message = r"teacher\.1\.weight \(float32\[256, 512\]\).* after backward"
        with self.assertRaisesRegex(RuntimeError, message):
            gradients(taught(write), MemoryLimit("8MiB"))

    @parametrize("backend", ["aot_eager", subtest("inductor", decorators=[slowTest])])
    def test_a_write_that_begins_after_the_limit_has_settled_is_named(self, backend):
        class Recomputed(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = Stack(depth=12, width=128)

            def forward(self, x):
                return self.layers(x).square().mean()

        model, x, limit = Recomputed(), torch.randn(1024, 128), MemoryLimit("5MiB")
        run = torch.compile(model, backend=backend)
        while not limit.settled:
            with limit:
                run(x).backward()
                model.zero_grad()
        with self.assertRaisesRegex(RuntimeError, r"layers\.\d+\.weight"), limit:
            loss = run(x)
            for layer in model.layers.layers:
                layer.weight.data.mul_(0.99)
            loss.backward()

    def test_a_write_to_an_activation_is_named(self):
        message = r"MemoryLimit: \S+ \(float32\[1024, 32\]\).*x = x \+ y"
        with self.assertRaisesRegex(RuntimeError, message):
            gradients(residual, MemoryLimit("6MiB"))

    def test_an_op_with_a_generator_of_its_own_is_named(self):
        with self.assertRaisesRegex(RuntimeError, "jitter.*nondeterministic_seeded"):
            gradients(jittered, MemoryLimit("3MiB"))

    @slowTest
    def test_a_write_after_backward_is_no_error(self):
        def make(backend):
            model, step = taught("data", first_write=5)(backend)
            return model, lambda n: (step(n), model.layers[0].weight.data.mul_(0.9))

        self.assertEqual(gradients(make, MemoryLimit("8MiB")), gradients(make))

    @parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.complex128])
    def test_a_checksum_shows_any_one_element(self, dtype):
        base = (torch.rand(6, 5, 7) > 0.5).to(dtype)
        for x in (base, base.permute(2, 0, 1), base[1:], base[:, ::2], base[1, 2, 3]):
            before, index = checksum(x), (-1,) * x.dim()
            self.assertEqual(checksum(x), before)
            x[index] = x[index] == 0
            self.assertNotEqual(checksum(x), before)


@instantiate_parametrized_tests
class TestFirstSteps(MemoryLimitTestCase):
    def check(self, run, model, nbytes, beside, lengths=(1024,) * 4):
        limit, peaks = MemoryLimit(nbytes), []
        for length in lengths:
            torch.manual_seed(0)
            expected = torch.autograd.grad(run[0](tokens(length)), model.head.weight)
            torch.manual_seed(0)
            with total_peak(peaks), limit:
                loss = run[1](tokens(length))
                held = beside()
                loss.backward()
                del held, loss
            self.assertEqual(model.head.weight.grad, expected[0])
            model.zero_grad()
        self.assertLessEqual(max(peaks), nbytes)

    @parametrize("nbytes", [4 * MiB, subtest(7 * MiB, decorators=[slowTest])])
    @parametrize("dynamic", [False, subtest(True, decorators=[slowTest])])
    def test_eager_code_may_hold_a_tensor_from_after_the_loss(self, nbytes, dynamic):
        model = Model(depth=3)
        run = model, torch.compile(model, backend="aot_eager", dynamic=dynamic)
        self.check(run, model, nbytes, lambda: torch.zeros((nbytes - 2 * MiB) // 4))

    @slowTest
    def test_the_leaner_plan_draws_the_masks_of_forward(self):
        model = Model(depth=3)
        for layer in model.layers:
            layer.down = nn.Sequential(nn.Dropout(0.2), layer.down)
        run = (torch.compile(model),) * 2
        self.check(run, model, 7 * MiB, lambda: torch.zeros(MiB + MiB // 8))

    def test_layers_drop_what_they_saved_for_eager_code(self):
        model = Model(depth=4)
        reference = Model(depth=4)
        reference.head = model.head
        for layer in model.layers:
            layer.compile(backend="aot_eager")
        self.check((reference, model), model, 9 * MiB, lambda: torch.zeros(MiB).sum())

    def test_a_call_that_has_dropped_runs_backward_twice_only_if_retained(self):
        model = torch.compile(Model(depth=3), backend="aot_eager")
        with MemoryLimit(4 * MiB):
            loss = checkpoint(torch.sum, model(tokens(1024)), use_reentrant=False)
            first = torch.autograd.grad(loss, model.head.weight, retain_graph=True)
            self.assertEqual(torch.autograd.grad(loss, model.head.weight), first)
            self.assertRaisesRegex(RuntimeError, "a second time", loss.backward)


if __name__ == "__main__":
    run_tests()
