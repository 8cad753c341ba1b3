# Owner(s): ["module: functorch"]
import itertools
import pickle
import random

from torch._dynamo.memory_limit.plan.allocate import Allocation, Demand
from torch._dynamo.memory_limit.plan.graphs import Padding
from torch._dynamo.memory_limit.plan.limits import Limits
from torch._dynamo.memory_limit.plan.offload import Offload, Sender
from torch._dynamo.memory_limit.trace.points import BaseBytes, Point, StageId, Trace
from torch._functorch._activation_checkpointing.device import DeviceSpec
from torch._functorch._activation_checkpointing.plan import PhaseBytes, PlanSpec
from torch.testing._internal.common_utils import run_tests, TestCase


CPU = DeviceSpec("cpu")
LAYER, HEAD = StageId("layer", 0), StageId("head", 0)
# Four calls of a layer, and then a head.
AT_THE_HEAD = Point(((LAYER, 4),), HEAD, False, "head")
TRACE = Trace({AT_THE_HEAD: {1: BaseBytes(0, 0, 100)}}, lasting_bytes=1000)


def plan(saved_bytes, working_bytes, cost):
    peak_bytes = saved_bytes + working_bytes
    nbytes = PhaseBytes(peak_bytes, saved_bytes, peak_bytes)
    return PlanSpec(saved=(saved_bytes, working_bytes), phase_bytes=nbytes, cost=cost)


def demands(layer, head):
    return {LAYER: Demand(4, 1, Padding(), layer), HEAD: Demand(1, 1, Padding(), head)}


DEMANDS = demands(
    (plan(0, 50, 9), plan(100, 50, 4), plan(400, 50, 0)),
    (plan(0, 100, 6), plan(0, 1000, 0)),
)


def solve(trace, wanted, device, limit_bytes):
    lean = {stage: demand.frontier[0] for stage, demand in wanted.items()}
    return Allocation(trace, wanted, Limits(device, limit_bytes)).solve(lean)


class TestAllocate(TestCase):
    def costs(self, *args):
        return [found.cost for found in solve(*args).values()]

    def test_bytes_go_where_they_spare_the_most(self):
        found = [
            self.costs(TRACE, DEMANDS, CPU, n) for n in (1300, 1700, 2600, 2900, 3800)
        ]
        self.assertEqual(found, [[9, 6], [4, 6], [4, 0], [0, 6], [0, 0]])

    def test_a_call_whose_copies_do_not_overlap_is_away_while_it_is_the_newest(self):
        running = Point(((LAYER, 3),), LAYER, True, "layer", latest=LAYER)
        trace = Trace({running: {1: BaseBytes(0, 0, 400)}})
        card = DeviceSpec(
            "cuda", link_bandwidth=100, launch_seconds=0, multiprocessors=1
        )
        sender, plans = Sender(3, (100,), (2, 4)), {LAYER: plan(0, 50, 0)}

        def figures(overlaps):
            allowance = Offload(100, 300, overlaps=overlaps)
            demand = Demand(4, 1, Padding(), (), sender, allowance)
            allocation = Allocation(trace, {LAYER: demand}, Limits(card, 1000))
            return allocation.peak_bytes(plans), round(allocation.cost(plans))

        self.assertEqual([figures(True), figures(False)], [(250, 0), (150, 6)])

    def test_it_needs_nothing_but_data(self):
        args = TRACE, DEMANDS, CPU, 2600
        stored = pickle.dumps(args)
        self.assertEqual(solve(*pickle.loads(stored)), solve(*args))
        self.assertEqual(pickle.dumps(args), stored)

    def test_a_caching_allocator_is_left_a_share(self):
        card = DeviceSpec("cuda", caches_blocks=True)
        self.assertEqual(self.costs(TRACE, DEMANDS, CPU, 3750), [0, 0])
        self.assertEqual(self.costs(TRACE, DEMANDS, card, 3750), [0, 6])

    def test_one_point_is_solved_exactly(self):
        rng = random.Random(0)

        def frontier():
            others = (plan(*(rng.randint(0, 300) for _ in range(3))) for _ in range(4))
            return plan(0, 0, 400), *others

        for _ in range(50):
            wanted = demands(frontier(), frontier())
            allocation = Allocation(
                TRACE, wanted, Limits(CPU, limit := rng.randint(1200, 2500))
            )
            pairs = itertools.product(*(demand.frontier for demand in wanted.values()))
            best = min(
                allocation.cost(plans)
                for plans in (dict(zip(wanted, pair)) for pair in pairs)
                if allocation.peak_bytes(plans) <= allocation.capacity_bytes
            )
            self.assertEqual(allocation.cost(solve(TRACE, wanted, CPU, limit)), best)

    def test_a_wrong_prediction_is_padded_by_its_size(self):
        predicted = PhaseBytes(100, 50, 100)
        padding = Padding(1.1).covering(predicted, PhaseBytes(130, 0, 105))
        self.assertEqual(padding.added_to(predicted), (130, 50, 110))
        self.assertEqual(padding.added_to(PhaseBytes(200, 0, 0)), (240, 0, 0))

    def test_eager_bytes_grow_with_the_batch_and_what_lasts_is_the_latest(self):
        trace = TRACE.then(Trace(lasting_bytes=3000))
        (constraint,) = trace.constraints({"head": 3})
        self.assertEqual(constraint.base_bytes, 3300)


if __name__ == "__main__":
    run_tests()
