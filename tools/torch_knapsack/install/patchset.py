"""Reads a directory of patches: their order, and the releases that they fit."""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..errors import ToolError
from . import files
from .git import GitError, scratch_repository
from .hunks import misplaced


@dataclass(frozen=True)
class PatchSet:
    pin: str  # the release that the patches are written against
    releases: dict[str, str]  # version -> upstream commit
    patches: dict[str, bytes]  # file name -> content, in order

    @classmethod
    def load(cls, directory: Path) -> "PatchSet":
        try:
            upstream = json.loads((directory / "upstream.json").read_bytes())
            names = (directory / "series").read_text(encoding="utf-8").split()
            patches = {name: (directory / name).read_bytes() for name in names}
            return cls(upstream["pin"], upstream["releases"], patches)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ToolError(f"cannot read the series in {directory}: {error}") from None

    @property
    def digest(self) -> str:
        """Identifies the series: any change to any patch changes it."""
        return hashlib.sha256(b"\0".join(self.patches.values())).hexdigest()[:16]

    def require_release(self, release: str, *, found: str) -> None:
        if release not in self.releases:
            raise ToolError(
                f"PyTorch {found} is not supported. The series applies to "
                f"{', '.join(self.releases)}. To try it on this version, run "
                "`torch-knapsack apply --untested`"
            )

    def paths(self, prefix: str = "") -> list[str]:
        """Every file under ``prefix`` that some patch touches."""
        paths = {path for data in self.patches.values() for path in touched(data)}
        return sorted(path for path in paths if path.startswith(prefix))

    def patched(
        self, read: Callable[[str], bytes | None], prefix: str = ""
    ) -> dict[str, bytes]:
        """The touched files under ``prefix``, as they are after the last patch.

        ``read`` gives a file's content before the first, or None if there is none.
        """
        return patched_files(self.patches, read, prefix)


def patched_files(
    patches: Mapping[str, bytes], read: Callable[[str], bytes | None], prefix: str = ""
) -> dict[str, bytes]:
    """Plain `git apply` on copies, provided that each hunk matches one place only."""
    paths = sorted({p for data in patches.values() for p in touched(data)})
    paths = [path for path in paths if path.startswith(prefix)]
    with scratch_repository() as git:
        git.write({p: data for p in paths if (data := read(p)) is not None})
        for name, data in patches.items():
            require_placed(name, data, lambda path: files.read(git.directory / path))
            try:
                git("apply", f"--include={prefix}*", stdin=data)
            except GitError as error:
                raise ToolError(f"{name} does not apply: {error}") from None
        return {path: (git.directory / path).read_bytes() for path in paths}


def require_placed(
    name: str, patch: bytes, read: Callable[[str], bytes | None]
) -> None:
    if problems := list(misplaced(patch, read)):
        raise ToolError("\n  ".join([f"{name} does not apply:", *problems]))


@dataclass(frozen=True)
class Mail:
    author: str
    address: str
    date: str
    message: str


def read_mail(patch: bytes) -> Mail:
    """What `git am --keep-non-patch` would put in the patch's commit."""
    with scratch_repository() as git:
        lines = git("mailinfo", "-b", "body", "diff", stdin=patch).split("\n")
        body = (git.directory / "body").read_bytes().decode().strip("\n")
    headers = dict(line.split(": ", 1) for line in lines if ": " in line)
    try:
        message = f"{headers['Subject']}\n\n{body}".rstrip()
        return Mail(headers["Author"], headers["Email"], headers["Date"], message)
    except KeyError as error:
        raise ToolError(f"a patch has no {error} header") from None


@functools.cache
def touched(patch: bytes) -> tuple[str, ...]:
    with scratch_repository() as git:
        rows = git.paths("apply", "--numstat", stdin=patch)
    return tuple(row.split("\t", 2)[2] for row in rows)


def bundled_directory() -> Path:
    """The series that ships with this tool, installed or in a checkout."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "patches"
    return installed if installed.is_dir() else package.parent.parent / "patches"
