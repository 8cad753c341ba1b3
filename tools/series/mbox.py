"""Converts between patch files and what is written by hand in them."""

import itertools
import re
from dataclasses import dataclass

from torch_knapsack.errors import ToolError
from torch_knapsack.git import Git, GitError, scratch_repository
from torch_knapsack.patchset import read_mail, touched
from .project import Project
from .splice import splice


@dataclass(frozen=True)
class Change:
    """A patch without our own files."""

    name: str
    message: str
    edits: dict[str, bytes]  # upstream's file -> its content after this change


def parse(project: Project, patches: dict[str, bytes]) -> list[Change]:
    manifest = project.manifest
    changes = []
    with scratch_repository() as git:
        for file_name, patch in patches.items():
            name = re.sub(r"^\d+-|\.patch$", "", file_name)
            paths = [
                path
                for path in touched(patch)
                if (project.base / path).is_file()
                and not (path in manifest.splices and manifest.owner(path) == name)
            ]
            _add_missing(git, project, paths)
            try:
                if paths:
                    git("apply", *(f"--include={path}" for path in paths), stdin=patch)
            except GitError as error:
                raise ToolError(f"{file_name} does not fit the pin: {error}") from None
            edits = {path: (git.directory / path).read_bytes() for path in paths}
            changes.append(Change(name, read_mail(patch).message, edits))
    return changes


def render(project: Project, changes: list[Change]) -> dict[str, bytes]:
    """The patch files: each change, with our files as they are in the work tree."""
    manifest = project.manifest
    names = [change.name for change in changes]
    if sorted(names) != sorted(manifest.entries):
        raise ToolError(
            "each patch needs one commit in build/series and one section in the "
            f"manifest\n  commits:  {' '.join(names)}\n"
            f"  sections: {' '.join(manifest.entries)}"
        )

    patches = {}
    generated: set[str] = set()
    with scratch_repository() as git:
        _add_missing(git, project, [p for change in changes for p in change.edits])
        _add_missing(git, project, list(manifest.splices))
        commit(git, project, "base")
        for number, change in enumerate(changes, 1):
            git.write(change.edits)
            own = {
                path: _as_upstream_file(git, project, path)
                for path in project.own_files
                if manifest.owner(path) == change.name
            }
            generated.update(own)
            if clash := sorted(generated.intersection(change.edits)):
                raise ToolError(
                    f"{change.name} edits {clash[0]} by hand: such hunks belong in a "
                    f"patch before {manifest.owner(clash[0])}, which generates it"
                )
            if not own and not change.edits:
                raise ToolError(f"{change.name} is empty")
            git.write(own)
            commit(git, project, change.message)
            patch = _format_head(git, project, change.name)
            if read_mail(patch).message != change.message:
                raise ToolError(
                    f"`git am` would not keep the message of {change.name}: it needs a "
                    "one-line subject, and no line that starts with '---' or 'diff -'"
                )
            patches[f"{number:04d}-{change.name}.patch"] = patch
    return patches


def commit(git: Git, project: Project, message: str) -> None:
    git("add", "--all")
    git(
        *("commit", "--quiet", "--allow-empty", "--cleanup=whitespace", "--file=-"),
        stdin=message.encode(),
        env=project.manifest.identity,
    )


def _add_missing(git: Git, project: Project, paths: list[str]) -> None:
    missing = [path for path in paths if not (git.directory / path).exists()]
    git.write({path: (project.base / path).read_bytes() for path in missing})


def _as_upstream_file(git: Git, project: Project, path: str) -> bytes:
    ours = project.own_files[path]
    if function := project.manifest.splices.get(path):
        upstream = (git.directory / path).read_bytes()
        try:
            return splice(upstream.decode(), ours.decode(), function).encode()
        except (SyntaxError, ToolError) as error:
            raise ToolError(f"cannot splice {path}: {error}") from None
    if (project.base / path).exists():
        raise ToolError(f"{path} would replace upstream's file; use `make edit`")
    return ours


def _format_head(git: Git, project: Project, name: str) -> bytes:
    """`git format-patch`, with the context of each file as the manifest has it."""
    options = ["--no-renames", "--full-index", "--binary"]
    mail = git.raw(
        *("format-patch", "-1", "--stdout", "--zero-commit", "--no-signature"),
        *options,
    )
    parts = [mail[: mail.index(b"\ndiff --git ") + 1]]
    paths = git.paths("diff", "--name-only", "--no-renames", "HEAD~", "HEAD")
    context_for = project.manifest.entries[name].context_for
    for lines, group in itertools.groupby(paths, context_for):
        parts.append(
            git.raw("diff", f"-U{lines}", *options, "HEAD~", "HEAD", "--", *group)
        )
    return b"".join(parts)
