"""What a ``BufferGraph`` knows of each op and each buffer."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx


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
    reads: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)
    # The buffers that it may overwrite when backward runs it.
    overwrites: list[int] = field(default_factory=list)
    # The device that its workspace is on, as an index.
    lane: int = 0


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
    lane: int = 0

    @property
    def is_held(self) -> bool:
        return self.held_from_forward or self.held_from_backward
