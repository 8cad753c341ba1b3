"""What a backend allocates that the graph's values do not show."""

from torch import fx


def workspace_bytes(node: fx.Node, inductor: bool) -> int:
    return 0


def is_inlined(node: fx.Node, readers) -> bool:
    return False
