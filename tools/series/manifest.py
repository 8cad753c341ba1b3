"""Reads patches/manifest.ini: the series' settings, and its stacks."""

import configparser
import email.utils
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from torch_knapsack.errors import ToolError


DEFAULT_CONTEXT_LINES = 3


@dataclass(frozen=True)
class Stack:
    number: int
    subject: str
    needs: frozenset[int]  # directly or not
    independent: bool  # each patch must also stand alone on stock PyTorch
    chain: tuple[str, ...] = ()  # but these patches' numbers, each on those before it


@dataclass(frozen=True)
class Manifest:
    identity: dict[str, str]  # git's variables for the author and the date
    roots: list[str]  # the directories that hold our own files
    splices: dict[str, str]  # our file -> the upstream function that it replaces
    context: list[tuple[str, int]]  # (pattern, lines); the last match wins
    stacks: dict[int, Stack]

    @classmethod
    def load(cls, path: Path) -> "Manifest":
        parser = configparser.ConfigParser(interpolation=None)
        try:
            parser.read_string(path.read_text(encoding="utf-8"), str(path))
            name, address = email.utils.parseaddr(parser.get("series", "author"))
            fields = dict(NAME=name, EMAIL=address, DATE=parser.get("series", "date"))
            series = parser["series"]
            _require_known(series, "author", "date", "roots", "splice", "context")
            return cls(
                identity={
                    f"GIT_{role}_{field}": value
                    for role in ("AUTHOR", "COMMITTER")
                    for field, value in fields.items()
                },
                roots=parser.get("series", "roots").split(),
                splices=dict(s.split("::") for s in series.get("splice", "").split()),
                context=_context(series.get("context", "")),
                stacks=_stacks(parser),
            )
        except (OSError, ValueError, configparser.Error) as error:
            raise ToolError(f"cannot read {path}: {error}") from None

    def context_for(self, path: str) -> int:
        matches = [n for pattern, n in self.context if fnmatchcase(path, pattern)]
        return matches[-1] if matches else DEFAULT_CONTEXT_LINES

    def stack_of(self, name: str) -> Stack:
        if not re.fullmatch(r"\d{3}-[a-z0-9_-]+(\.patch)?", name):
            raise ToolError(f"{name} is not a patch's name, such as 101-my-change")
        if int(name[0]) not in self.stacks:
            raise ToolError(f"{name}: the manifest has no [stack {name[0]}]")
        return self.stacks[int(name[0])]


def _require_known(section: configparser.SectionProxy, *keys: str) -> None:
    if unknown := sorted(set(section).difference(keys)):
        raise ValueError(f"[{section.name}] has an unknown key, {unknown[0]}")


def _context(value: str) -> list[tuple[str, int]]:
    rules = []
    for lines, *patterns in filter(None, map(str.split, value.splitlines())):
        if int(lines) < 1:
            raise ValueError("plain `git apply` needs at least one line of context")
        rules += [(pattern, int(lines)) for pattern in patterns or ["*"]]
    return rules


def _stacks(parser: configparser.ConfigParser) -> dict[int, Stack]:
    stacks: dict[int, Stack] = {}
    for name in sorted(set(parser.sections()) - {"series"}):
        if not re.fullmatch(r"stack \d", name):
            raise ValueError(f"[{name}] is neither [series] nor [stack DIGIT]")
        _require_known(parser[name], "subject", "needs", "independent", "chain")
        direct = frozenset(map(int, parser.get(name, "needs", fallback="").split()))
        if unknown := sorted(direct.difference(stacks)):
            raise ValueError(f"[{name}] needs {unknown[0]}, which is no earlier stack")
        stacks[int(name[-1])] = Stack(
            number=int(name[-1]),
            subject=parser.get(name, "subject"),
            needs=direct.union(*(stacks[number].needs for number in direct)),
            independent=parser.getboolean(name, "independent", fallback=False),
            chain=tuple(parser.get(name, "chain", fallback="").split()),
        )
    return stacks
