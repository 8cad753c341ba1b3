"""All that the live bytes of a graph depend on: its ops, and the buffers they touch."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx
from torch.utils._ordered_set import OrderedSet


@dataclass
class Op:
    node: fx.Node
    in_forward: bool
    # True for backward's own ops. Any other op runs there only on demand.
    in_backward: bool
    recomputable: bool
    workspace_bytes: int = 0
    # Fused into its readers: it allocates nothing, and they hold its inputs instead.
    inlined_in_forward: bool = False
    inlined_in_backward: bool = False
    # The last op of its kernel call, if it shares one. It holds its inputs so long.
    kernel_end: int | None = None
    # When it is recomputed, it may share a kernel with any op of the run that needs it.
    # Its operands and its result are then alive beside all that the run makes.
    joins_run: bool = False
    # For one of backward's own ops, the last of the run that it is in.
    run_end: int | None = None
    reads: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)
    # The buffers that it may overwrite when backward runs it.
    overwrites: list[int] = field(default_factory=list)
    # That of its workspace, among the devices that are counted.
    device_index: int = 0


class SavedCopy(NamedTuple):
    """What backward gets in place of a saved buffer."""

    nbytes: int
    # Whether backward widens it again into a buffer of its own.
    is_unpacked: bool = False
    # What forward allocates meanwhile to make it, and backward to widen it.
    packing_bytes: int = 0
    unpacking_bytes: int = 0


@dataclass
class Buffer:
    # The node to put in the saved set. Views of it are rebuilt for free.
    node: fx.Node
    nbytes: int
    writer: int
    saveable: bool
    # Outputs of either graph, and tangents, live until backward returns.
    held_from_forward: bool = False
    held_from_backward: bool = False
    saved_copy: SavedCopy | None = None
    readers: list[int] = field(default_factory=list)
    # The ops that put their result in its place, if they are the last to read it.
    overwriter_in_forward: int | None = None
    overwriters_in_backward: list[int] = field(default_factory=list)
    device_index: int = 0

    @property
    def is_held(self) -> bool:
        return self.held_from_forward or self.held_from_backward


class OpsAndBuffers:
    """
    Ops in order, and the buffers that they read and write. Each refers to the other by
    index. Inputs were allocated by the caller and are no buffers. Views and ``getitem``
    are folded into the buffer that they refer to.

    Each device's bytes are counted apart. Beside an accelerator, the host's do not count.
    """

    def __init__(self, outputs_dropped: bool, reuses_saved: bool) -> None:
        # If so, forward's outputs live until it returns, not until backward does.
        self.outputs_dropped = outputs_dropped
        self.reuses_saved = reuses_saved
        self.num_devices = 1
        self.ops: list[Op] = []
        self.buffers: list[Buffer] = []
        self.op_of: dict[fx.Node, int] = {}
        self._buffer_of: dict[fx.Node, int] = {}

    def buffer_of(self, node: fx.Node) -> int | None:
        return self._buffer_of.get(node)

    def forward_times(self) -> tuple[list[int], list[int]]:
        """
        When forward is done with each buffer, and when each op lets go of what it reads.
        Op i starts at 2i and ends at 2i + 1.
        """
        frees, release = [0] * len(self.buffers), [0] * len(self.ops)
        for index, op in reversed(list(enumerate(self.ops))):
            if not op.in_forward:
                continue
            release[index] = 2 * (op.kernel_end or index) + 1
            for written in op.writes:
                buffer = self.buffers[written]
                reads = (release[reader] for reader in buffer.readers)
                frees[written] = max([2 * index + 1, *reads])
                if op.inlined_in_forward:
                    release[index] = max(release[index], frees[written])
                elif buffer.overwriter_in_forward is not None:
                    frees[written] = 2 * buffer.overwriter_in_forward
        return frees, release

    def buffers_of(self, nodes: Iterable[fx.Node]) -> OrderedSet[int]:
        """The buffers that saving ``nodes`` keeps."""
        found = (self._buffer_of.get(node) for node in nodes)
        return OrderedSet(
            index
            for index in found
            if index is not None
            and not self.ops[self.buffers[index].writer].in_backward
        )
