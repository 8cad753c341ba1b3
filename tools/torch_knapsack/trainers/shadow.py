"""Changes the user's objects for a while."""

import contextlib
from collections.abc import Iterator


_ABSENT = object()


@contextlib.contextmanager
def replaced(
    owner: object, name: str, value: object, *, yields: bool = False
) -> Iterator[None]:
    """
    Shadow an attribute, and afterwards leave no trace on ``owner``. With ``yields``, what
    other code does to the attribute meanwhile stands.
    """
    is_class, own = isinstance(owner, type), vars(owner).get(name, _ABSENT)

    def put(new: object) -> None:
        """Past an instance's ``__setattr__``, which may act on it."""
        if is_class:
            delattr(owner, name) if new is _ABSENT else setattr(owner, name, new)
        elif new is _ABSENT:
            del vars(owner)[name]
        else:
            vars(owner)[name] = new

    put(value)
    try:
        yield
    finally:
        if not yields or vars(owner).get(name) is value:
            put(own)
