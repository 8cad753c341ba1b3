# Owner(s): ["module: functorch"]
import pickle

import torch
from torch._functorch._aot_autograd.aot_autograd_result import serialize_graph_module
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_utils import run_tests, TestCase
from torch.utils.flop_counter import FlopCounterMode


def calling(body):
    graph = torch.fx.Graph()
    graph.output(graph.call_module("body", (graph.placeholder("x"),)))
    return torch.fx.GraphModule({"body": body}, graph)


class TestCachedSubgraphs(TestCase):
    def test_loading_an_entry_runs_no_op_of_a_subgraph(self):
        x = torch.ones(4, 4)
        body = make_fx(lambda x: x + torch.ones(4, 4) @ torch.ones(4, 4))(x)
        stored = pickle.dumps(serialize_graph_module(calling(calling(body))))
        with FlopCounterMode(display=False) as counter:
            serialized = pickle.loads(stored)
        self.assertEqual(counter.get_total_flops(), 0)

        for _ in range(2):
            self.assertEqual(serialized.deserialize()(x), x + 4)


if __name__ == "__main__":
    run_tests()
