"""Lets a compiled layer hand transformers the outputs that its hooks collect."""

import contextlib
import sys
from collections.abc import Iterator

from .shadow import replaced


@contextlib.contextmanager
def collecting_apart() -> Iterator[None]:
    """
    The hooks, as on a mixture's routers, append to lists in a context variable. Reading
    that breaks a graph, and each length of a list would make another. So a layer gets new
    lists in the way that transformers has for a model that is compiled whole.
    """
    module = sys.modules.get("transformers.utils.output_capturing")
    collector = getattr(module, "_active_collector", None)
    collected = collector and collector.get()
    # A choice of layers goes by the lengths.
    if collector is None or "_hidden_states_layers" in (collected or ()):
        yield
        return
    # The first entry of the hidden states is the first layer's input.
    starts = {
        key: [None] * bool(key == "hidden_states" and values)
        for key, values in (collected or {}).items()
    }
    own = {key: start.copy() for key, start in starts.items()}
    with replaced(collector, "compiling", True), replaced(collector, "global_var", own):
        yield
    for key, start in starts.items():
        collected[key] += own[key][len(start) :]  # type: ignore[index]
