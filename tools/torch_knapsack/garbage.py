"""Takes the timing of Python's collector out of a computation."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collecting_by_hand() -> Iterator[None]:
    """Only ``gc.collect()`` frees cycles meanwhile, and what is frozen meanwhile thaws."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.unfreeze()
        if was_enabled:
            gc.enable()
