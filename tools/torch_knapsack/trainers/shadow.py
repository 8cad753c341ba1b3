"""Changes the user's objects for a while."""

import contextlib
from collections.abc import Iterator


_ABSENT = object()


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Shadow an attribute, and afterwards leave no trace on ``owner``."""
    own = vars(owner).get(name, _ABSENT)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if own is _ABSENT:
            del vars(owner)[name]
        else:
            vars(owner)[name] = own


@contextlib.contextmanager
def replaced_for_now(owner: object, name: str, value: object) -> Iterator[None]:
    """As ``replaced``, but what other code does to the attribute meanwhile stands."""
    with replaced(owner, name, value):
        try:
            yield
        finally:
            found = vars(owner).get(name, _ABSENT)
            vars(owner)[name] = value
    if found is _ABSENT:
        vars(owner).pop(name, None)
    elif found is not value:
        vars(owner)[name] = found
