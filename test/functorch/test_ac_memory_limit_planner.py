# Owner(s): ["module: functorch"]
from dataclasses import replace
from unittest import mock

from ac_common import BudgetTestCase
from ac_common_peak import trace_problem, WORKLOADS

from torch._dynamo.memory_limit.plan.frontiers import Frontiers, Key, NeedsCompile
from torch._dynamo.memory_limit.plan.graphs import Graph, Stage
from torch._dynamo.memory_limit.plan.limits import Limits
from torch._dynamo.memory_limit.plan.placement import Placement
from torch._dynamo.memory_limit.plan.planner import Planner
from torch._dynamo.memory_limit.plan.predict import Work
from torch._dynamo.memory_limit.plan.step_plan import GraphPlan, StepPlan
from torch._dynamo.memory_limit.trace.points import BaseBytes, Point, StageId, Trace
from torch._functorch._activation_checkpointing.analysis.flops import forward_flops
from torch._functorch._activation_checkpointing.device import DeviceSpec
from torch._functorch._activation_checkpointing.plan import PhaseBytes, PlanSpec
from torch.testing._internal.common_utils import run_tests


STAGE = StageId("graph", 0)
POINTS = (
    Point((), STAGE, False, "graph"),
    Point(((STAGE, 1),), None, False, "graph"),
    Point((), STAGE, True, "graph"),
)
TRACE = Trace({point: {1: BaseBytes(0, 0, 0)} for point in POINTS})


class TestPlanner(BudgetTestCase):
    def setUp(self):
        super().setUp()
        graph = Graph("graph", "", (), (), GraphPlan((), {}), most_calls=1)
        self.frontiers, self.last = Frontiers(), StepPlan({})
        problem = self.frontiers.add(
            trace_problem(*WORKLOADS["residual"]()), graph, (), 2**23
        )
        flops = forward_flops(problem.node_info)
        stage = Stage(STAGE, problem.graph_key, flops, problem.phase_seconds())
        default = self.frontiers.get(Key.of(graph, stage, ())).default
        self.graph = replace(
            graph.with_stage(stage), first=GraphPlan.of((), {0: default})
        )

    def outcome(self, limits):
        given = [self.graph], self.last, self.frontiers, TRACE, limits, Placement()
        return Planner(*given).plan(True)

    def plan(self, limit_bytes):
        self.last, _, peak_bytes = self.outcome(Limits(DeviceSpec("cpu"), limit_bytes))
        self.assertLessEqual(peak_bytes, limit_bytes)
        return self.last.graphs["graph"].content

    def test_code_is_kept_unless_it_must_go_or_other_code_is_clearly_faster(self):
        first = self.graph.first.content
        self.assertEqual(self.plan(2**30), first)
        tight = self.plan(3 * 2**20)
        self.assertNotEqual(tight, first)
        self.assertEqual(self.plan(3 * 2**20 + 2**14), tight)
        self.assertEqual(self.plan(2**30), first)

    def test_stored_frontiers_answer_what_was_asked_before(self):
        tight = self.plan(3 * 2**20)
        known, self.frontiers = self.frontiers.known, Frontiers()
        self.frontiers.known, self.last = known, StepPlan({})
        self.assertEqual(self.plan(3 * 2**20), tight)
        self.assertRaises(NeedsCompile, self.plan, 2 * 2**20)

    def test_a_caching_allocator_gets_smaller_blocks_where_they_cost_little(self):
        costs = {4: 0.001, 2: 0.002, 1: 0.1}  # MiB of working memory, share of the step
        plans = [
            PlanSpec(
                saved=(mib,),
                phase_bytes=PhaseBytes(mib * 2**20, 0, mib * 2**20),
                cost=share * Work.of([self.graph], self.last).seconds,
            )
            for mib, share in costs.items()
        ]

        def within(key, limits):
            return next((p for p in plans if p.phase_bytes.within(limits)), None)

        def chosen(device):
            plan = self.outcome(Limits(device, 7 * 2**20)).plan
            return plan.graphs["graph"].stages[0].plan

        self.frontiers.within = within
        self.frontiers.lean = mock.Mock(return_value=plans[-1])
        self.assertIs(chosen(DeviceSpec("cpu")), plans[0])
        self.assertIs(chosen(DeviceSpec("cuda", caches_blocks=True)), plans[1])


if __name__ == "__main__":
    run_tests()
