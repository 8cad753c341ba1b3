"""Prints, as JSON, the code that this PyTorch generates at budget 1 for a few steps."""

import json
import re
import sys

import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch import config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.utils import run_and_get_code


def transformer(dropout):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout, batch_first=True)
    return layer, torch.randn(2, 8, 16)


def convolutions():
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    return model, torch.randn(2, 4, 8, 8)


def partitioned(model, x):
    code = []

    def record(gm, example_inputs):
        code.append(gm.code)
        return boxed_nop(gm, example_inputs)

    backend = aot_autograd(
        fw_compiler=record, partition_fn=min_cut_rematerialization_partition
    )
    torch.compiler.reset()
    torch.compile(model, backend=backend)(x).sum().backward()
    return code


def generated(model, x):
    torch.compiler.reset()
    _, code = run_and_get_code(lambda: torch.compile(model)(x).sum().backward())
    return [re.sub(r"(?m)^\s*#.*\n", "", text) for text in code]


def partitioned_code():
    """Takes a few seconds, since it compiles no kernel."""
    return {
        "dropout": partitioned(*transformer(0.1)),
        "convolutions": partitioned(*convolutions()),
    }


def all_code():
    code = partitioned_code()
    code["inductor"] = generated(
        nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)), torch.randn(4, 8)
    )
    with config.patch(aggressive_recomputation=True):
        code["aggressive"] = partitioned(*transformer(0.0))
    return code


def main():
    config.enable_autograd_cache = torch._inductor.config.fx_graph_cache = False
    with config.patch(json.loads(sys.argv[1])):
        code = partitioned_code() if "--quick" in sys.argv else all_code()
    print(json.dumps(code))


if __name__ == "__main__":
    main()
