# Owner(s): ["module: functorch"]

import contextlib
import copy
import functools

from ac_common_limit import MemoryLimitTestCase, Model, tokens, train

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.memory_limit.trace.storages import Use
from torch._functorch._activation_checkpointing.cards import CARDS
from torch._functorch._activation_checkpointing.device import describe_device
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    subtest,
)
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch_knapsack.estimate.dry.backend import compile_without_code
from torch_knapsack.estimate.dry.blocks import Blocks
from torch_knapsack.estimate.dry.cuda_ops import EagerKernels
from torch_knapsack.estimate.dry.run import DryRun, on_card, plain_step
from torch_knapsack.estimate.dry.shards import Shards
from torch_knapsack.estimate.dry.tensors import FakeWorld, NeedsValues


H100, L4, T4 = (CARDS[x] for x in ("NVIDIA H100 80GB HBM3", "NVIDIA L4", "Tesla T4"))
GIB = 2**30


class Training:
    batches = 1

    def __init__(self, rows, compiles=True, width=256, depth=6):
        self.world = FakeWorld()
        with self.world.building():
            self.model, self.ids = (
                Model(width, depth=depth).cuda(),
                tokens(rows, "cuda"),
            )
        for layer in self.model.layers if compiles else ():
            layer.compile(backend=compile_without_code, dynamic=False)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)

    def passes(self):
        self.model(self.ids).backward()

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.empty_shapes = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(str(func))
        if func is torch.ops.aten.empty.memory_format:
            self.empty_shapes.append(args[0])
        return func(*args, **(kwargs or {}))


@instantiate_parametrized_tests
class TestFakeWorld(MemoryLimitTestCase):
    def test_small_tensors_have_values_also_through_views(self):
        with FakeWorld().running():
            mask = torch.ones(4, 2048)
            self.assertTrue(bool(mask.bool().all()))
            ids = torch.arange(6).view(2, 3)
            ids[1].zero_()
            self.assertEqual(ids.tolist(), [[0, 1, 2], [0, 0, 0]])
            self.assertEqual(torch.empty(2, 3, 2**30)[ids > 0].shape, (2, 2**30))

    def test_value_is_lost_when_an_unknown_is_written_into_it(self):
        with FakeWorld().running():
            total = torch.zeros(3)
            total += torch.randn(2**40).sum()
            self.assertRaisesRegex(NeedsValues, "branch", bool, total[0] > 0)
            self.assertRaisesRegex(NeedsValues, "nonzero", total.nonzero)

    @parametrize(
        "op",
        [
            subtest(lambda x, y: [x @ y.T], name="new"),
            subtest(lambda x, y: [x.T + y.T], name="strided"),
            subtest(lambda x, y: [x[3:, 1::2], y.view(torch.int16)], name="views"),
            subtest(lambda x, y: x.split(24), name="several_views"),
            subtest(lambda x, y: [y.add_(x), x.mul_(x)], name="in_place"),
            subtest(lambda x, y: [x.long() * 2, x.long() * 2.0], name="promotion"),
            subtest(lambda x, y: [*x.max(1), y.t_()], name="metadata"),
        ],
    )
    def test_repeated_op_gives_what_real_tensors_do(self, op):
        def described():
            x, y = torch.empty(64, 48), torch.empty(64, 48)
            return [
                (r.dtype, r.shape, r.stride(), r.storage_offset())
                + (r.untyped_storage().nbytes(), r is x, r is y)
                + tuple(r.untyped_storage() is a.untyped_storage() for a in (x, y))
                for r in op(x, y)
            ]

        expected = described()
        with FakeWorld().running():
            self.assertEqual([described(), described()], [expected, expected])

    def test_a_view_leaves_an_emptied_storage_empty(self):
        with FakeWorld().running():
            torch.empty(64, 64).detach()
            (x := torch.empty(64, 64)).untyped_storage().resize_(0)
            self.assertEqual(x.detach().untyped_storage().nbytes(), 0)

    def test_adopting_leaves_a_real_module_alone_and_keeps_ties(self):
        world, real = FakeWorld(), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        real[1].weight = real[0].weight
        fake = world.adopt_module(real)
        self.assertIs(type(real[0].weight), nn.Parameter)
        self.assertIs(fake[0].weight, fake[1].weight)
        self.assertEqual(len(world.tensors()), 3)
        with world.building():
            twin = copy.deepcopy(fake)
        self.assertLessEqual(set(twin.parameters()), set(world.tensors()))

    @parametrize(
        "card,dtype,masked,kernel",
        [
            subtest((H100, torch.bfloat16, False, "cudnn"), name="hopper"),
            subtest((L4, torch.bfloat16, False, "flash"), name="ada"),
            subtest((L4, torch.bfloat16, True, "efficient"), name="mask"),
            subtest((H100, torch.float32, False, "efficient"), name="float32"),
            subtest((T4, torch.float16, False, "efficient"), name="turing"),
        ],
    )
    def test_attention_takes_the_cards_kernel(self, card, dtype, masked, kernel):
        with on_card(card), FakeWorld().running(), Ops() as ops:
            x = torch.empty(2, 4, 128, 64, dtype=dtype, requires_grad=True)
            mask = torch.ones(128, 128, dtype=torch.bool) if masked else None
            F.scaled_dot_product_attention(x, x, x, mask)
        self.assertIn(f"aten._scaled_dot_product_{kernel}_attention.default", ops.names)

    def test_cudnns_attention_takes_its_workspace(self):
        with on_card(H100), FakeWorld().running():
            qkv = [
                torch.empty(1, heads, 2**15, 128, dtype=torch.half, requires_grad=True)
                for heads in (32, 8, 8)
            ]
            y = F.scaled_dot_product_attention(*qkv, enable_gqa=True)
            with Ops() as ops, EagerKernels():
                torch.autograd.grad(y, qkv, y)
        # The queries' gradient and the rows' sums in float32, and 32 heads of two more.
        self.assertIn([(512 + 4 + 2 * 256) * 2**20], ops.empty_shapes)

    def test_attention_that_is_compiled_before_and_after_has_its_gradient(self):
        def attend(x):
            return F.scaled_dot_product_attention(x, x, x).sum()

        def gradient(function):
            torch._dynamo.reset()
            return torch.autograd.grad(function(x), x)

        x = torch.randn(1, 2, 8, 8, requires_grad=True)
        compiled = torch.compile(attend, backend="aot_eager")
        self.assertEqual(gradient(compiled), gradient(attend))
        with on_card(H100), FakeWorld().running():
            fake = torch.empty(1, 2, 8, 8, dtype=torch.half, requires_grad=True)
            with enable_python_dispatcher(), Ops() as ops:
                attend(fake)
        self.assertIn("aten._scaled_dot_product_cudnn_attention.default", ops.names)
        self.assertEqual(gradient(compiled), gradient(attend))

    def test_cpu_is_itself_again_after_an_error(self):
        x, cpu = torch.randn(1, 2, 8, 8), torch.device("cpu")
        expected = F.scaled_dot_product_attention(x, x, x)
        with contextlib.suppress(KeyError), on_card(H100), FakeWorld().building():
            self.assertEqual(describe_device(cpu).type, "cuda")
            raise KeyError
        self.assertEqual(describe_device(cpu).type, "cpu")
        self.assertEqual(F.scaled_dot_product_attention(x, x, x), expected)


class TestBlocks(MemoryLimitTestCase):
    def test_freed_neighbours_join_and_serve_only_their_stream(self):
        blocks = Blocks()
        blocks.free(blocks.allocate(GIB, "compute"))
        parts = [blocks.allocate(GIB // 4, "compute") for _ in range(3)]
        self.assertEqual(blocks.statistics()[:3], (3 * GIB // 4, 0, GIB))
        blocks.free(parts[0])
        blocks.free(parts[2])
        blocks.release_cache()
        self.assertEqual(blocks.statistics().reserved_bytes, GIB)
        blocks.free(parts[1])
        self.assertEqual(blocks.largest_free_segment_bytes(), GIB)
        blocks.allocate(GIB // 2, "gather")
        self.assertEqual(blocks.statistics().reserved_bytes, 3 * GIB // 2)

    def test_free_segments_are_given_back_at_the_ceiling(self):
        blocks = Blocks()
        blocks.ceiling(5 * GIB // 2)
        blocks.free(blocks.allocate(GIB, None))
        blocks.allocate(2 * GIB, None)
        stats = blocks.statistics()
        self.assertEqual((stats.reserved_bytes, stats.retries), (2 * GIB, 1))

    def test_card_runs_out_if_its_free_bytes_are_in_a_used_segment(self):
        blocks = Blocks(3 * GIB)
        blocks.free(blocks.allocate(2 * GIB, None))
        blocks.allocate(GIB // 2, None)
        self.assertFalse(blocks.has_run_out)
        blocks.allocate(2 * GIB, None)
        self.assertTrue(blocks.has_run_out)


@instantiate_parametrized_tests
class TestDryRun(MemoryLimitTestCase):
    def setUp(self):
        super().setUp()
        stack = contextlib.ExitStack()
        stack.enter_context(on_card(L4))
        self.addCleanup(stack.close)
        self.leave_card = stack.close

    def test_eager_peak_is_that_of_a_real_step(self):
        training = Training(2**15, compiles=False, width=64)
        plain_step(training)
        predicted_bytes = plain_step(training).peak.nbytes
        self.leave_card()
        measured_bytes = train(Model(64, depth=6), [2**15] * 2).peaks[1]
        self.assertEqual(predicted_bytes / measured_bytes, 1, atol=0.03, rtol=0)

    @parametrize("batches", [1, 2])
    @parametrize("checkpoints", [False, True])
    def test_layers_that_are_skipped_change_no_figure(self, batches, checkpoints):
        training = Training(2**16, compiles=False, depth=9)
        training.batches, layers, calls = batches, list(training.model.layers), []
        for layer in layers:
            layer.up.register_forward_hook(lambda *_: calls.append(None))
            if checkpoints:
                layer.forward = functools.partial(
                    checkpoint, layer.forward, use_reentrant=False
                )
        plain_step(training)
        expected = plain_step(training)
        all_calls = len(calls) // 2
        calls.clear()
        found = plain_step(training, layers)
        self.assertEqual(
            len(calls), all_calls // 3 if batches == 1 else 5 * all_calls // 18
        )
        self.assertEqual(found.peak.nbytes, expected.peak.nbytes, atol=0, rtol=0.002)
        self.assertEqual(found.seconds, expected.seconds, atol=1e-9, rtol=0.002)

    def test_the_optimizer_and_a_second_batch_take_their_traffic(self):
        training = Training(8, compiles=False, width=8192, depth=2)
        training.batches = 2
        plain_step(training)
        seconds = plain_step(training).seconds
        nbytes = sum(x.nbytes for x in training.model.parameters())
        one_pass = nbytes / describe_device(torch.device("cpu")).memory_bandwidth
        self.assertEqual(seconds.adding / one_pass, 3, atol=0.1, rtol=0)
        self.assertTrue(7 <= seconds.update / one_pass < 8.2, seconds.update / one_pass)

    @parametrize("rows", [8, 2**14])
    @parametrize("batches", [1, 2])
    @parametrize("is_frozen", [False, True])
    def test_shards_take_what_fsdp2_does(self, rows, batches, is_frozen):
        def peak_bytes(shard):
            training = Training(rows, compiles=False, width=1024)
            training.batches, model = batches, training.model
            for module in model.modules() if is_frozen else ():
                if isinstance(module, nn.Embedding) or module is model.layers[2].up:
                    module.requires_grad_(False)
            with training.world.building():
                weights = [x for x in shard(model) if x.requires_grad]
            training.optimizer = torch.optim.SGD(weights)
            # A step of 2.11's would count the whole tensors that DTensor infers shapes on.
            training.update = training.optimizer.zero_grad
            plain_step(training)
            return plain_step(training).peak.nbytes

        def by_fsdp2(model):
            for module in (*model.layers, model):
                fully_shard(module, mesh=mesh)
            return model.parameters()

        found = peak_bytes(lambda model: Shards(model.layers, model, 8).of.values())
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
        self.addCleanup(dist.destroy_process_group)
        mesh = dist.init_device_mesh("cpu", (8,))
        self.assertEqual(found, peak_bytes(by_fsdp2), atol=0, rtol=0.01)

    def test_lower_limit_is_kept_at_a_cost_in_time(self):
        training, found = Training(2**20), []
        for limit_bytes in (200 * GIB, 40 * GIB):
            run = DryRun(training, limit_bytes, 0)
            self.assertTrue(run.settle() and run.controller.is_settled)
            found.append((run.peak.nbytes, sum(run.seconds)))
        (free_bytes, free_seconds), (nbytes, seconds) = found
        self.assertTrue(nbytes <= 40 * GIB < free_bytes)
        self.assertGreater(seconds, 1.05 * free_seconds)

    def test_host_takes_the_layers_inputs_and_no_step_leaves_any(self):
        training, input_bytes = Training(2**20), 2**20 * 256 * 4
        without = DryRun(training, 8 * GIB, 0).lowest()
        run = DryRun(training, 8 * GIB, 16 * GIB)
        for _ in range(2):
            peak = run.lowest()
            self.assertLessEqual(peak.nbytes, without.nbytes - 2 * input_bytes)
            self.assertLess(peak.bytes_of[Use.OTHER], input_bytes // 16)

    def test_reshaped_logits_have_no_gradient_in_float32(self):
        training, rows, words = Training(8, compiles=False), 2**13, 2**16
        with training.world.building():
            head = nn.Linear(64, words, bias=False, dtype=torch.bfloat16)
            x = torch.empty(2, rows // 2, 64, dtype=torch.bfloat16)
            labels = torch.ones(2, rows // 2, dtype=torch.long)

        @torch.compile(backend=compile_without_code)
        def loss():
            shifted = F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
            return F.cross_entropy(head(x).float().view(-1, words), shifted.view(-1))

        training.passes = lambda: loss().backward()
        (run := DryRun(training, 20 * GIB, 0)).settle()
        self.assertEqual(run.peak.nbytes / (2 * rows * words), 2, atol=0.1, rtol=0)

    def test_storage_that_is_resized_in_place_is_counted(self):
        training = Training(8, compiles=False)
        with training.world.running():
            gathered = torch.empty(0).untyped_storage()
            keeper = torch.empty(0).set_(gathered)

        def passes():
            gathered.resize_(GIB)
            torch.empty(GIB, dtype=torch.uint8)
            keeper.untyped_storage().resize_(0)

        training.passes = passes
        self.assertEqual(plain_step(training).peak.nbytes // GIB, 2)


if __name__ == "__main__":
    run_tests()
