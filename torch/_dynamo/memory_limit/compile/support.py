"""Refuses the devices and graphs for which a limit could not be kept."""

import torch
from torch import fx
from torch.utils._pytree import tree_leaves


# What a limit asks of an accelerator's module, as of torch.cuda.
_QUERIES = ("current_device", "get_device_properties", "memory_reserved")


def check_device(device: torch.device) -> None:
    module = getattr(torch, device.type, None)
    if device.type != "cpu" and not all(hasattr(module, name) for name in _QUERIES):
        raise NotImplementedError(
            f"MemoryLimit does not support {device.type.upper()} devices, whose allocator "
            "it cannot read. Train without the limit there, or on CUDA or the CPU."
        )


def check_for_inductor(gm: fx.GraphModule) -> None:
    """Inductor would skip the frame, which would then run eagerly and with no plan."""
    devices = {
        value.device
        for module in gm.modules()
        if isinstance(module, fx.GraphModule)
        for node in module.graph.nodes
        for value in tree_leaves(node.meta.get("example_value"))
        if isinstance(value, torch.Tensor)
        and value.is_cuda
        and value.dtype == torch.bfloat16
    }
    for device in devices:
        with torch.cuda.device(device):
            if not torch.cuda.is_bf16_supported(including_emulation=False):
                raise NotImplementedError(
                    "MemoryLimit cannot plan bfloat16 on the "
                    f"{torch.cuda.get_device_name()}, since Inductor does not compile it "
                    "below compute capability 8.0. Use float16 or float32, for the "
                    "weights and for autocast."
                )
