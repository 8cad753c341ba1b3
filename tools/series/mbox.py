"""Converts between patch files and the changes that they make to the pin."""

import itertools
from dataclasses import dataclass

from torch_knapsack.errors import ToolError
from torch_knapsack.install.files import read
from torch_knapsack.install.git import Git, scratch_repository
from torch_knapsack.install.patchset import read_mail, touched
from .project import Project


@dataclass(frozen=True)
class Change:
    name: str  # the patch's file name, without .patch
    message: str
    files: dict[str, bytes]  # path -> its content after this change


def parse(project: Project, patches: dict[str, bytes]) -> list[Change]:
    changes = []
    with scratch_repository() as git:
        _write_base(git, project, {p for d in patches.values() for p in touched(d)})
        for name, patch in patches.items():
            try:
                git("apply", stdin=patch)
            except ToolError as error:
                raise ToolError(f"{name} does not fit the pin: {error}") from None
            files = {p: (git.directory / p).read_bytes() for p in touched(patch)}
            message = read_mail(patch).message
            changes.append(Change(name.removesuffix(".patch"), message, files))
    return changes


def render(project: Project, changes: list[Change]) -> dict[str, bytes]:
    for change in changes:
        project.manifest.stack_of(change.name)
    # So that `git am patches/*.patch` takes them in the series' order.
    for earlier, later in itertools.pairwise(change.name for change in changes):
        if earlier[:3] >= later[:3]:
            raise ToolError(f"{later} comes after {earlier}: the numbers must rise")

    patches = {}
    with scratch_repository() as git:
        _write_base(git, project, {p for change in changes for p in change.files})
        commit(git, project, "base")
        for change in changes:
            git.write(change.files)
            commit(git, project, change.message)
            patch = _format_head(git, project, change.name)
            if read_mail(patch).message != change.message:
                raise ToolError(
                    f"`git am` would not keep the message of {change.name}: it needs a "
                    "one-line subject, and no line that starts with '---' or 'diff -'"
                )
            patches[f"{change.name}.patch"] = patch
    return patches


def commit(git: Git, project: Project, message: str) -> None:
    git("add", "--all", "--force")
    git(
        *("commit", "--quiet", "--allow-empty", "--cleanup=whitespace", "--file=-"),
        stdin=message.encode(),
        env=project.manifest.identity,
    )


def _write_base(git: Git, project: Project, paths: set[str]) -> None:
    git.write({p: data for p in paths if (data := read(project.base / p)) is not None})


def _format_head(git: Git, project: Project, name: str) -> bytes:
    """`git format-patch`, with the context of each file as the manifest has it."""
    paths = git.paths("diff", "--name-only", "--no-renames", "HEAD~", "HEAD")
    if not paths:
        raise ToolError(f"{name} is empty")
    options = ["--no-renames", "--full-index", "--binary"]
    mail = git.raw(
        *("format-patch", "-1", "--stdout", "--zero-commit", "--no-signature"),
        *options,
    )
    parts = [mail[: mail.index(b"\ndiff --git ") + 1]]
    for lines, group in itertools.groupby(paths, project.manifest.context_for):
        parts.append(
            git.raw("diff", f"-U{lines}", *options, "HEAD~", "HEAD", "--", *group)
        )
    return b"".join(parts)
