"""Tiles are an option, so an error in preparing one must not fail the compile."""

from __future__ import annotations

import contextlib
import functools
import logging
import traceback
import warnings
from typing import TYPE_CHECKING


if TYPE_CHECKING:
    from collections.abc import Iterator


log = logging.getLogger(__name__)


class TilingWarning(UserWarning):
    """The planner went on without a part of its search. Tests make this an error."""


@functools.cache
def warn_once(error_name: str, filename: str, line: int | None) -> None:
    # Dynamo's catch_warnings() resets the record that the default filter keeps.
    warnings.warn(
        f"A region will not run in tiles, because planning it raised {error_name} at "
        f"{filename}:{line}. Results are not affected, but the step may need more "
        f"memory. Please report this with the output of TORCH_LOGS=+{__name__}.",
        TilingWarning,
        stacklevel=1,
    )


@contextlib.contextmanager
def dispensable() -> Iterator[None]:
    """Leave the block with a warning if it raises."""
    try:
        yield
    except TilingWarning:
        raise
    except Exception as error:
        log.debug("A region will not run in tiles", exc_info=True)
        origin = traceback.extract_tb(error.__traceback__)[-1]
        warn_once(type(error).__name__, origin.filename, origin.lineno)
