"""build/series: the git tree in which the series is edited, a commit per patch."""

import re
import shutil

from torch_knapsack.errors import ToolError
from torch_knapsack.install.git import Git
from .mbox import Change, commit, parse, render
from .own_files import with_own_files
from .project import Project


_NAME_LINE = re.compile(r"^Patch: *(\S+) *$\n?", re.MULTILINE)


def edit(project: Project) -> None:
    """Imports patches/ into a new tree, unless that would lose work."""
    changes = parse(project, project.patchset().patches)
    if project.tree.exists():
        git = Git(project.tree)
        _require_committed(git)
        if _synced(git)[0] != git("rev-parse", "HEAD"):
            raise ToolError(
                f"{project.tree} has commits that are not in patches/: "
                "run `make patches`, or delete it"
            )
        shutil.rmtree(project.tree)

    shutil.copytree(project.base, project.tree)
    git = Git(project.tree)
    git("init", "--quiet", "--initial-branch=series")
    # A message is Markdown, where # starts a heading.
    git("config", "core.commentChar", ";")
    git("config", "user.name", project.manifest.identity["GIT_AUTHOR_NAME"])
    git("config", "user.email", project.manifest.identity["GIT_AUTHOR_EMAIL"])
    commit(git, project, f"PyTorch {project.patchset().pin}")
    git("tag", "base")
    for change in changes:
        git.write(change.files)
        commit(git, project, f"{change.message}\n\nPatch: {change.name}")
    _mark_synced(git, project)


def export(project: Project, *, force: bool = False) -> None:
    """Writes patches/ from the tree, if there is one, and from our own files."""
    if not project.tree.exists():
        _write(project, regenerate(project))
        return
    git = Git(project.tree)
    _require_committed(git)
    head, digest = _synced(git)
    if not force and digest != project.patchset().digest:
        if head != git("rev-parse", "HEAD"):
            raise ToolError(
                f"patches/ and {project.tree} have both changed since they last "
                "agreed. Move the tree aside, run `make edit` and cherry-pick from it, "
                "or overwrite patches/ with `make patches FORCE=1`"
            )
        edit(project)  # the tree is merely behind, as after a pull
    committed = _read(git)
    changes = with_own_files(project, committed)
    _write(project, render(project, changes))
    if head != git("rev-parse", "HEAD"):  # an edit may have been made in the wrong tree
        for old, new in zip(committed, changes):
            for path, _ in sorted(old.files.items() - new.files.items()):
                print(f"note: {old.name} takes {path} from the work tree")
    _mark_synced(git, project)


def regenerate(project: Project) -> dict[str, bytes]:
    """What patches/ should hold, given its own hunks and our files of today."""
    changes = parse(project, project.patchset().patches)
    return render(project, with_own_files(project, changes))


def _read(git: Git) -> list[Change]:
    changes = []
    for revision in git("rev-list", "--reverse", "base..HEAD").split():
        message = git("log", "-1", "--format=%B", revision)
        subject = message.partition("\n")[0]
        names = _NAME_LINE.findall(message)
        if len(names) != 1:
            raise ToolError(f'commit "{subject}" needs one line "Patch: NAME"')
        diff = ("diff", "--name-only", "--no-renames", f"{revision}~", revision)
        if deleted := git.paths(*diff, "--diff-filter=D"):
            raise ToolError(f'commit "{subject}" deletes {deleted[0]}: no patch may')
        files = {p: git.raw("show", f"{revision}:{p}") for p in git.paths(*diff)}
        message = git("stripspace", stdin=_NAME_LINE.sub("", message).encode())
        changes.append(Change(names[0], message, files))
    return changes


def _write(project: Project, patches: dict[str, bytes]) -> None:
    for name, patch in patches.items():
        (project.patches / name).write_bytes(patch)
    (project.patches / "series").write_bytes(
        "".join(f"{name}\n" for name in patches).encode()
    )
    for path in project.patches.glob("*.patch"):
        if path.name not in patches:
            path.unlink()


def _require_committed(git: Git) -> None:
    if any((git.directory / ".git").glob("rebase-*")):
        raise ToolError(f"finish or abort the rebase in {git.directory}")
    if status := git("status", "--porcelain"):
        raise ToolError(f"{git.directory} has uncommitted changes:\n{status}")


def _mark_synced(git: Git, project: Project) -> None:
    state = f"{git('rev-parse', 'HEAD')} {project.patchset().digest}"
    git("config", "series.synced", state)


def _synced(git: Git) -> tuple[str, str]:
    """The tree's head and the series' digest when the two last agreed."""
    head, _, digest = git("config", "--default=", "series.synced").partition(" ")
    return head, digest
