"""Puts our files, as the work tree has them, into the patches that they belong to."""

import dataclasses
import itertools

from torch_knapsack.errors import ToolError
from .mbox import Change
from .project import Project
from .splice import splice, split


def with_own_files(project: Project, changes: list[Change]) -> list[Change]:
    """Each of our files goes into the last patch that changes it. Earlier patches
    keep their own version, so a module can grow over several.
    """
    changes = [dataclasses.replace(c, files=dict(c.files)) for c in changes]
    problems = [
        f"{change.name} has {path}, which neither upstream nor the work tree has"
        for change in changes
        for path in change.files
        if path not in project.own_files and not (project.base / path).is_file()
    ]
    for path, ours in project.own_files.items():
        versions = [change.files for change in changes if path in change.files]
        if path in project.manifest.splices:
            try:
                _resplice(project, path, versions)
            except (SyntaxError, ToolError) as error:
                problems.append(f"cannot splice {path}: {error}")
        elif (project.base / path).exists():
            problems.append(f"{path} is upstream's file: edit it in build/series")
        elif not versions:
            problems.append(f"{path} is in no patch: commit it in build/series")
        else:
            versions[-1][path] = ours
    if problems:
        raise ToolError("\n".join(problems))
    return changes


def _resplice(project: Project, path: str, versions: list[dict[str, bytes]]) -> None:
    """The same rule for our part of the file, which later patches then carry."""
    function = project.manifest.splices[path]
    stock = (project.base / path).read_bytes().decode()
    texts = [stock, *(files[path].decode() for files in versions)]
    parts = [split(text, stock, function) for text in texts]
    changed = [
        index
        for index, (old, new) in enumerate(itertools.pairwise(parts))
        if (old.head, old.body) != (new.head, new.body)
    ]
    if not changed:
        raise ToolError("our part is in no patch: commit it in build/series")
    spliced = splice(stock, project.own_files[path].decode(), function)
    head, _, body = split(spliced, stock, function)
    for files, part in list(zip(versions, parts[1:]))[changed[-1] :]:
        files[path] = (head + part.theirs + body).encode()
