"""Reads patches/manifest.ini, which says what goes into each patch."""

import configparser
import email.utils
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from torch_knapsack.errors import ToolError


DEFAULT_CONTEXT_LINES = 3


@dataclass(frozen=True)
class Entry:
    files: list[str]  # patterns of our own files
    context_lines: dict[str, int]  # pattern -> lines; the last match wins

    def context_for(self, path: str) -> int:
        matches = [n for p, n in self.context_lines.items() if fnmatchcase(path, p)]
        return matches[-1] if matches else DEFAULT_CONTEXT_LINES


@dataclass(frozen=True)
class Manifest:
    identity: dict[str, str]  # git's variables for the author and the date
    roots: list[str]  # the directories that hold our own files
    splices: dict[str, str]  # our file -> the upstream function that it replaces
    entries: dict[str, Entry]

    @classmethod
    def load(cls, path: Path) -> "Manifest":
        parser = configparser.ConfigParser(interpolation=None)
        try:
            parser.read_string(path.read_text(encoding="utf-8"), str(path))
            name, address = email.utils.parseaddr(parser.get("series", "author"))
            fields = dict(NAME=name, EMAIL=address, DATE=parser.get("series", "date"))
            splices = parser.get("series", "splice", fallback="").split()
            return cls(
                identity={
                    f"GIT_{role}_{field}": value
                    for role in ("AUTHOR", "COMMITTER")
                    for field, value in fields.items()
                },
                roots=parser.get("series", "roots").split(),
                splices=dict(splice.split("::") for splice in splices),
                entries={
                    section: _entry(parser[section])
                    for section in parser.sections()
                    if section != "series"
                },
            )
        except (OSError, ValueError, configparser.Error) as error:
            raise ToolError(f"cannot read {path}: {error}") from None

    def owner(self, path: str) -> str | None:
        """The name of the patch that holds one of our files."""
        owners = [
            name
            for name, entry in self.entries.items()
            if any(fnmatchcase(path, pattern) for pattern in entry.files)
        ]
        if len(owners) > 1:
            raise ToolError(f"the manifest puts {path} in {' and '.join(owners)}")
        return owners[0] if owners else None

    def gaps(self, paths: Iterable[str]) -> list[str]:
        """Our files that no patch holds, and patterns that match no file."""
        paths = list(paths)
        return [f"{p} is in no patch" for p in paths if self.owner(p) is None] + [
            f"[{name}] lists {pattern}, which matches none of our files"
            for name, entry in self.entries.items()
            for pattern in entry.files
            if not any(fnmatchcase(path, pattern) for path in paths)
        ]


def _entry(section: configparser.SectionProxy) -> Entry:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", section.name):
        raise ValueError(f"[{section.name}]: use a-z, 0-9, _ and - in a patch's name")
    if unknown := sorted(set(section) - {"files", "context"}):
        raise ValueError(f"[{section.name}] has an unknown key, {unknown[0]}")
    context_lines = {}
    for line in filter(None, section.get("context", "").splitlines()):
        lines, *patterns = line.split()
        if lines not in ("1", "2", "3"):
            raise ValueError(f"[{section.name}]: context is 1, 2 or 3, not {lines}")
        context_lines.update(dict.fromkeys(patterns or ["*"], int(lines)))
    return Entry(section.get("files", "").split(), context_lines)
