# Owner(s): ["module: functorch"]
from ac_common_limit import MemoryLimitTestCase

import torch
from torch._dynamo.memory_limit.trace.allocator import Allocator
from torch._dynamo.memory_limit.trace.calls import Call, CallLog
from torch._dynamo.memory_limit.trace.points import StageId
from torch._dynamo.memory_limit.trace.storages import LiveStorages, Use
from torch._dynamo.memory_limit.trace.tracker import Tracker
from torch._functorch._activation_checkpointing.plan import PhaseBytes
from torch.testing._internal.common_utils import run_tests


CPU, STAGE = torch.device("cpu"), StageId("graph", 0)


def new_tracker():
    return Tracker(LiveStorages(CPU, Allocator(CPU)), CallLog())


def nbytes(count):
    return torch.zeros(count, dtype=torch.uint8)


class Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        ctx.save_for_backward(nbytes(1000))
        nbytes(300)
        return weight.sum()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.expand(10).clone()


class TestTracker(MemoryLimitTestCase):
    def test_a_stages_own_bytes_are_told_from_the_rest(self):
        weight = torch.nn.Parameter(torch.ones(10))
        tracker = new_tracker()
        with tracker.tracking():
            eager = nbytes(50)
            call = Call(STAGE, 1, PhaseBytes(0, 0, 0), is_warm=True)
            loss, _ = tracker.run_forward(
                call, [weight], lambda: (loss := Saving.apply(weight), loss.grad_fn)
            )
            loss.backward()
        found = [found for *_, found in tracker.findings]
        self.assertEqual(found, [(1300, 1000, 0), (0, 0, 1040)])
        self.assertEqual(tracker.peak.bytes_of[STAGE], 1000)
        trace = tracker.trace()
        self.assertEqual(trace.lasting_bytes, weight.nbytes)
        first = trace.constraints({"graph": 1})[0]
        self.assertEqual(first.base_bytes, weight.nbytes + eager.nbytes)

    def test_an_optimizers_new_state_lasts(self):
        weight = torch.nn.Parameter(torch.ones(1000))
        weight.grad = torch.ones(1000)
        optimizer, tracker = torch.optim.SGD([weight], momentum=0.9), new_tracker()
        with tracker.tracking():
            optimizer.step()
        self.assertEqual(tracker.lasting_bytes, 2 * weight.nbytes)
        self.assertEqual(tracker.peak.bytes_of[Use.GRADIENTS], weight.nbytes)

    def test_a_storage_that_is_freed_in_place_stops_counting(self):
        gathered, tracker = nbytes(1000), new_tracker()
        with tracker.tracking():
            gathered.untyped_storage().resize_(0)
            tracker.storages.refresh()
            gathered.untyped_storage().resize_(1000)
            gathered.zero_()
            gathered.untyped_storage().resize_(0)
            nbytes(1500)
        self.assertEqual(tracker.peak.nbytes, 1500)


if __name__ == "__main__":
    run_tests()
