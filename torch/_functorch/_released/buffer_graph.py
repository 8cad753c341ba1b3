"""Released import path. See ``graph/buffers.py``."""

from torch import fx
from torch._functorch._activation_checkpointing.graph import buffers
from torch._functorch._activation_checkpointing.graph.backend import backend_of
from torch._functorch._activation_checkpointing.graph.records import Buffer, Op
from torch._functorch.partitioners import NodeInfo


__all__ = ["Buffer", "BufferGraph", "Op"]


class BufferGraph(buffers.BufferGraph):
    def __init__(self, joint_graph: fx.Graph, node_info: NodeInfo) -> None:
        backend = backend_of(joint_graph)
        self.inductor = backend.generates_kernels
        super().__init__(joint_graph, node_info, backend)
