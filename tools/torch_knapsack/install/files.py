"""Replaces a set of files together, or leaves them all as they were."""

import contextlib
import glob
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from ..errors import ToolError


def read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Excludes other runs. The kernel drops the lock if this process is killed."""
    if sys.platform == "win32":
        raise ToolError("Windows is not supported: apply the patches with `git apply`")
    import fcntl

    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Waiting for another run in {directory}", file=sys.stderr)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def require_writable(paths: Iterable[Path]) -> None:
    for path in paths:
        parent = next(parent for parent in path.parents if parent.is_dir())
        for directory in (parent, *{pyc.parent for pyc in _bytecode(path)}):
            # Root passes the first test, but should respect a chmod too.
            if not (os.access(directory, os.W_OK) and directory.stat().st_mode & 0o222):
                raise ToolError(
                    f"{directory} is read-only. Run as its owner, or use a virtual "
                    "environment of your own"
                )


def replace_all(
    root: Path, contents: Mapping[str, bytes | None], staging: Path
) -> None:
    """Gives each path its content; None deletes it. An error undoes everything.

    Files are written to ``staging`` and renamed into place. So a kill leaves each one
    whole, and an installer's cache, to which they may be hard links, is not touched.
    """
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        moves = [
            (
                root / path,
                _stage(staging / f"{index}.new", content, root / path),
                _stage(staging / f"{index}.old", read(root / path), root / path),
            )
            for index, (path, content) in enumerate(contents.items())
        ]
        started = []
        try:
            for path, new, old in moves:
                started.append((path, old))
                _move(new, path, root)
        except BaseException:
            for path, old in reversed(started):
                # The path that failed may fail again, and must not stop the others.
                with contextlib.suppress(OSError):
                    _move(old, path, root)
            raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _stage(staged: Path, content: bytes | None, destination: Path) -> Path | None:
    if content is None:
        return None
    with staged.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    staged.chmod(destination.stat().st_mode if destination.exists() else 0o644)
    return staged


def _move(staged: Path | None, path: Path, root: Path) -> None:
    # Python trusts bytecode whose source has the same size and second, or, for
    # unchecked hash-based bytecode, any source at all.
    for pyc in _bytecode(path):
        pyc.unlink(missing_ok=True)
    parents = [root / parent for parent in path.relative_to(root).parents][:-1]
    if staged is not None:
        for directory in reversed(parents):
            if not directory.is_dir():
                directory.mkdir()
                shutil.copymode(directory.parent, directory)
        os.replace(staged, path)
        return
    path.unlink(missing_ok=True)
    # An empty directory would still import, as a namespace package.
    for directory in (path.parent / "__pycache__", *parents):
        with contextlib.suppress(OSError):
            directory.rmdir()


def _bytecode(path: Path) -> list[Path]:
    return list(path.parent.glob(f"__pycache__/{glob.escape(path.stem)}.*.pyc"))
