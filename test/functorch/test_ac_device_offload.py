# Owner(s): ["module: functorch"]
import contextlib
import gc
import itertools
import mmap
import re
import unittest
import weakref
from collections import Counter, defaultdict
from pathlib import Path
from unittest import mock

from ac_common import has_values, needs_values
from ac_common_limit import MemoryLimitTestCase, Model, tokens, train

import torch
import torch.distributed as dist
from torch._dynamo.memory_limit.host.fetch import Fetcher
from torch._dynamo.memory_limit.host.homes import can_move, Mover, Transfer
from torch._dynamo.memory_limit.host.link import Link, Slot
from torch._dynamo.memory_limit.host.pool import HostPool
from torch._functorch import config
from torch._functorch._activation_checkpointing import cards
from torch._functorch._activation_checkpointing.device import describe_device
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import (
    parametrize,
    run_tests,
    slowTest,
    subtest,
)
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.memory_limit import MemoryLimit


GiB = 2**30
# A layer's input is then 128 MiB, and all layers' do not fit beside one's working memory.
LENGTH, DEPTH, LIMIT = 2**20, 16, int(3.5 * GiB)


def compiled(device, per_layer=True, backend="aot_eager"):
    model = Model(depth=DEPTH).to(device)
    for layer in model.layers:
        layer.down = torch.nn.Sequential(layer.down, torch.nn.Dropout(0.1))
    if not per_layer:
        return torch.compile(model, backend=backend)
    for layer in model.layers:
        layer.compile(backend=backend)
    return model


def new_streams(count):
    return [torch.cuda.Stream() for _ in range(count)]


def device_frees():
    return torch.cuda.memory_stats_as_nested_dict()["num_device_free"]


def owner_of(address):
    """The stream whose block is at that address."""
    for segment in torch.cuda.memory_snapshot():
        if address - segment["address"] in range(segment["total_size"]):
            return segment["stream"]


class Races(TorchDispatchMode):
    """
    Finds two ops on the same bytes, of which one writes, that no event puts in order. It goes
    by addresses, so unlike the CUDA sanitizer it sees a block that was freed too soon.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __init__(self):
        super().__init__()
        self.found, self.copies, self._frees = [], 0, device_frees()
        # By stream: how many ops of each stream it has waited for, and what its own touched.
        self._clocks, self._accesses = defaultdict(Counter), defaultdict(list)

    @contextlib.contextmanager
    def watching(self):
        def record(event, stream):
            event.clock = self._clocks[stream.cuda_stream].copy()
            real_record(event, stream)

        def wait(event, stream):
            self._clocks[stream.cuda_stream] |= event.clock
            real_wait(event, stream)

        def record_stream(x, stream):
            start, storage = x.data_ptr(), x.untyped_storage()
            if stream.cuda_stream != owner_of(start):
                block = start, start + storage.nbytes()
                weakref.finalize(storage, self._retire, stream.cuda_stream, *block)
            real_record_stream(x, stream)

        real_record, real_wait = torch.cuda.Event.record, torch.cuda.Event.wait
        real_record_stream = torch.Tensor.record_stream
        with (
            mock.patch.multiple(torch.cuda.Event, record=record, wait=wait),
            mock.patch.object(torch.Tensor, "record_stream", record_stream),
            self,
        ):
            yield

    def _retire(self, recorded, start, stop):
        """The allocator holds a freed block until a recorded stream has got this far."""
        for stream, accesses in self._accesses.items():
            done = self._clocks[recorded][stream]
            accesses[:] = [
                (count, name, low, high, wrote)
                for count, name, low, high, wrote in accesses
                if count > done or low < start or high > stop
            ]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.name().removeprefix("aten::").partition(".")[0]
        if getattr(func, "is_view", False) or name in ("empty", "new_empty", "set_"):
            return result
        self.copies += name == "copy_" and args[0].device != args[1].device
        stream = torch.cuda.current_stream().cuda_stream
        clock = self._clocks[stream]
        clock[stream] += 1
        for values, writes in ((args, False), (result, True)):
            for x in tree_leaves(values):
                if type(x) in (torch.Tensor, torch.nn.Parameter) and x.numel():
                    last = sum((n - 1) * step for n, step in zip(x.shape, x.stride()))
                    start = x.data_ptr()
                    stop = start + (last + 1) * x.itemsize
                    self._check(clock, name, start, stop, writes)
                    self._accesses[stream].append(
                        (clock[stream], name, start, stop, writes)
                    )
        return result

    def _check(self, clock, name, start, stop, writes):
        for stream, accesses in self._accesses.items():
            for count, other, low, high, wrote in reversed(accesses):
                if count <= clock[stream]:
                    break
                if low < stop and start < high and (writes or wrote):
                    if self._frees != (frees := device_frees()):
                        self._frees = frees  # The driver has waited for all streams.
                        return self._accesses.clear()
                    self.found.append((other, name))


def skipping_the_wait_in(method, owner=Slot):
    def skip(*args):
        with mock.patch.object(torch.cuda.Stream, "wait_event"):
            return real(*args)

    real = getattr(owner, method)
    return mock.patch.object(owner, method, skip)


class TestOffload(MemoryLimitTestCase):
    @config.patch(activation_memory_tiling=False)
    @parametrize("per_layer", [False, True])
    @needs_values
    def test_gradients_are_the_same_to_the_bit(self, device, per_layer):
        def gradients(limit):
            model, found = compiled(device, per_layer), []

            def update():
                found.append([x.grad.cpu() for x in model.layers.parameters()])
                model.zero_grad()

            train(model, [LENGTH] * 4, limit, update=update)
            return found

        expected = gradients(None)
        found = gradients(limit := MemoryLimit(LIMIT, host="8GiB"))
        self.assertEqual(found, expected, atol=0, rtol=0)
        self.assertRegex(str(limit), r"offloaded at once +[\d.]+ [MG]iB")

    @config.patch(activation_memory_tiling=False)
    def test_every_copy_is_ordered_and_each_wait_is_needed(self, device):
        model, limit = compiled(device), MemoryLimit(LIMIT, host="8GiB")
        train(model, [LENGTH] * 4, limit)

        def races():
            torch.cuda.synchronize()
            with (found := Races()).watching():
                train(model, [LENGTH] * 2, limit, batches=2)
            self.assertGreater(found.copies, DEPTH)
            return found.found

        self.assertEqual(races(), [])
        for method in ("send", "release", "fetch", "storage"):
            with self.subTest(method), skipping_the_wait_in(method):
                self.assertTrue(races())

    @config.patch(activation_memory_tiling=False)
    def test_copies_that_do_not_overlap_are_ordered_too(self, device):
        def races():
            """Those of a first step, which sends as it goes."""
            torch.cuda.synchronize()
            with (found := Races()).watching():
                train(model, [LENGTH], MemoryLimit(LIMIT, host="8GiB"))
            self.assertGreater(found.copies, DEPTH)
            return found.found

        model = compiled(device)
        self.assertEqual(races(), [])
        with skipping_the_wait_in("release"):
            self.assertTrue(races())

    @parametrize("is_read", [False, True])
    def test_copies_are_ordered_whichever_streams_use_a_tensor(self, device, is_read):
        link, streams = Link(torch.device(device), HostPool(GiB, True)), new_streams(2)

        def reuse_free_blocks():
            for stream in streams:
                with stream:
                    torch.ones(LENGTH, device=device)

        for order in itertools.product(streams, repeat=5):
            maker, sender, fetcher, *readers = order
            with (races := Races()).watching():
                with maker:
                    x = torch.ones(LENGTH, device=device)
                sender.wait_stream(maker)
                with sender:
                    held = link.hold(x)
                    x.sum()
                    held.slot.send()
                del x
                held.slot.release()
                reuse_free_blocks()
                with fetcher:
                    held.slot.fetch()
                for reader in readers if is_read else ():
                    with reader:
                        held().sum()
                del held
                reuse_free_blocks()
            torch.cuda.synchronize()
            self.assertGreaterEqual(races.copies, 2)
            self.assertEqual(races.found, [], f"{list(map(streams.index, order))}")

    @config.patch(activation_memory_tiling=False)
    def test_copies_are_ordered_for_towers_on_two_streams(self, device):
        layers, streams = compiled(device).layers, new_streams(2)
        x = torch.ones(LENGTH, 32, device=device)
        limit = MemoryLimit(LIMIT, host="8GiB")

        def step():
            towers = [x, x]
            with limit:
                for index, layer in enumerate(layers):
                    with streams[index % 2]:
                        towers[index % 2] = layer(towers[index % 2])
                # No gradient crosses streams, since Races misses autograd's own events.
                torch.autograd.backward(towers, [x, x])

        for _ in range(3):
            step()
        torch.cuda.synchronize()
        with (races := Races()).watching():
            for _ in range(2):
                step()
        self.assertGreater(races.copies, DEPTH // 2)
        self.assertEqual(races.found, [])

    @config.patch(activation_memory_tiling=False)
    @parametrize("per_layer", [False, True])
    @parametrize("backend", ["aot_eager", subtest("inductor", decorators=[slowTest])])
    def test_both_limits_hold_and_pinned_memory_is_reused(
        self, device, per_layer, backend
    ):
        def pinned():
            stats = torch.cuda.host_memory_stats()
            return stats["allocated_bytes.peak"], stats["num_host_alloc"]

        model, host_bytes = compiled(device, per_layer, backend), int(2.3 * GiB)
        torch._C._host_emptyCache()
        torch.cuda.reset_peak_host_memory_stats()
        limit = MemoryLimit(LIMIT, host=host_bytes)
        peaks = train(model, [LENGTH] * 5, limit).peaks
        most_bytes, allocations = pinned()
        peaks += train(model, [LENGTH] * 2, limit).peaks
        self.assertLessEqual(max(peaks), LIMIT)
        self.assertTrue(GiB < most_bytes <= host_bytes, most_bytes)
        self.assertEqual(pinned(), (most_bytes, allocations))

    def test_an_unknown_card_is_measured_once_and_draws_no_random_number(self, device):
        device, state = torch.device(device), torch.cuda.get_rng_state()
        self.addCleanup(cards.card_of.cache_clear)
        found = []
        with (
            torch._inductor.utils.fresh_cache(),
            mock.patch.dict(cards.CARDS, clear=True),
            mock.patch.object(cards, "_measure", wraps=cards._measure) as measure,
        ):
            for _ in range(2):
                cards.card_of.cache_clear()
                found.append(describe_device(device))
        self.assertEqual((measure.call_count, found[0] == found[1]), (1, True))
        self.assertGreater(found[0].flops_in(torch.bfloat16), 0)
        self.assertEqual(torch.cuda.get_rng_state(), state)


@unittest.skipUnless(can_move(torch.device("cuda")), "storages cannot be swapped")
class TestStateOnTheHost(MemoryLimitTestCase):
    """The weights take 768 MiB, and with gradients and Adam's state 3 GiB."""

    def setUp(self):
        super().setUp()
        torch._C._host_emptyCache()  # It has what earlier tests have pinned.

    def job(self, limit, device, **options):
        model = Model(width=1024, depth=24)
        model = limit.place(model) if limit else model.to(device)
        for layer in model.layers:
            layer.compile(backend="aot_eager")
        optimizer = torch.optim.AdamW(model.parameters(), **options)

        def update():
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        return (
            model,
            optimizer,
            lambda steps: train(model, [256] * steps, limit, 2, update),
        )

    @config.patch(activation_memory_tiling=False)
    @parametrize("fused", [False, True])
    @needs_values
    def test_weights_are_the_same_to_the_bit(self, device, fused):
        def weights(limit):
            model, _, steps = self.job(limit, device, fused=fused or None)
            steps(5)
            return [x.detach().cpu() for x in model.parameters()]

        expected = weights(None)
        found = weights(MemoryLimit("640MiB", host="4GiB"))
        self.assertEqual(found, expected, atol=0, rtol=0)

    @slowTest
    @config.patch(activation_memory_tiling=False)
    def test_both_limits_hold_also_when_the_optimizers_state_is_loaded(self, device):
        def loaded():
            _, optimizer, steps = self.job(MemoryLimit(nbytes, host="4GiB"), device)
            saved = optimizer.state_dict()
            for number, x in enumerate(optimizer.param_groups[0]["params"]):
                zeros = torch.zeros(()).expand(x.shape)
                saved["state"][number] = {
                    "step": torch.ones(()),
                    **dict.fromkeys(("exp_avg", "exp_avg_sq"), zeros),
                }
            optimizer.load_state_dict(saved)
            return steps

        nbytes = 640 * 2**20
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.reset_peak_host_memory_stats()
        steps = loaded()
        for _ in range(5):
            self.assertLessEqual(torch.cuda.max_memory_reserved(), nbytes)
            steps(1)
        pinned_bytes = torch.cuda.host_memory_stats()["allocated_bytes.peak"]
        self.assertTrue(2 * GiB < pinned_bytes <= 4 * GiB, pinned_bytes)

    @slowTest
    def test_the_host_never_holds_the_model_twice(self, device):
        def held_bytes():
            """The mock's pinned memory is not resident."""
            nbytes = (
                int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
            )
            stats = torch.cuda.host_memory_stats()
            pinned_bytes = stats.get("allocated_bytes.current", 0)
            return nbytes + (0 if has_values(device) else pinned_bytes)

        def move(*args, real=Mover.move):
            seen.append(held_bytes())
            return real(*args)

        # What compiling and CUDA take is PyTorch's own.
        self.job(MemoryLimit("640MiB", host="4GiB"), device)[-1](3)
        gc.collect()
        torch._C._host_emptyCache()
        seen, start_bytes = [], held_bytes()
        limit = MemoryLimit("640MiB", host="4GiB")
        with mock.patch.object(Mover, "move", move):
            *_, steps = self.job(limit, device)
            self.assertLess(max(seen) - start_bytes, 1.15 * 768 * 2**20)
            while not limit.settled:
                steps(1)
        taken_bytes = float(re.search(r"taken +([\d.]+) GiB", str(limit))[1]) * GiB
        self.assertLess(held_bytes() - start_bytes, 1.15 * taken_bytes)

    @slowTest
    def test_the_limit_holds_beside_the_offloading_of_fsdp2(self, device):
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
        self.addCleanup(dist.destroy_process_group)
        model, mesh = compiled(device), dist.init_device_mesh("cuda", (2,))
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh, offload_policy=CPUOffloadPolicy())
        optimizer = torch.optim.AdamW(model.parameters())
        limit, ids = MemoryLimit(LIMIT, host="4GiB"), tokens(LENGTH).to(device)
        torch.cuda.reset_peak_memory_stats()
        for _ in range(5):
            with limit:
                model(ids).backward()
                optimizer.step()
                optimizer.zero_grad()
        self.assertLessEqual(torch.cuda.max_memory_reserved(), LIMIT)
        self.assertEqual({x.device.type for x in model.parameters()}, {"cpu"})
        self.assertNotRegex(str(limit), "offloaded at once +0 B|on the host")

    @slowTest
    @config.patch(activation_memory_tiling=False)
    @parametrize("on_another_stream", [False, True])
    def test_every_copy_is_ordered_and_each_wait_is_needed(
        self, device, on_another_stream
    ):
        def races():
            torch.cuda.synchronize()
            with (found := Races()).watching():
                steps(1)
            self.assertGreater(found.copies, 24)
            return found.found

        with torch.cuda.Stream() if on_another_stream else contextlib.nullcontext():
            limit = MemoryLimit("640MiB", host="4GiB")
            *_, steps = self.job(limit, device, fused=True)
            while not limit.settled:
                steps(1)
            self.assertEqual(races(), [])
            for owner, method in (
                (Fetcher, "begin"),
                (Transfer, "start"),
                (Transfer, "wait"),
            ):
                with self.subTest(method), skipping_the_wait_in(method, owner):
                    self.assertTrue(races())


instantiate_device_type_tests(TestOffload, globals(), only_for="cuda")
instantiate_device_type_tests(TestStateOnTheHost, globals(), only_for="cuda")


if __name__ == "__main__":
    run_tests()
