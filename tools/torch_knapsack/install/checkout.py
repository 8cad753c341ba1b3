"""Applies and reverts the series, as commits, in a git checkout of PyTorch.

The commits are built without touching the work tree. Then the files are replaced, and
HEAD moves last; until it has, a ref names the goal, so that a killed run can be undone.
"""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from ..errors import ToolError
from . import wheel
from .files import locked, read, replace_all, require_writable
from .git import Git, GitError
from .patchset import PatchSet, read_mail, require_placed


_TRAILER = "Torch-Knapsack"
_PENDING = "refs/worktree/torch-knapsack"
_OPERATIONS = ("rebase-merge", "rebase-apply", "MERGE_HEAD", "CHERRY_PICK_HEAD")


@dataclass(frozen=True)
class _Applied:
    base: str  # the commit below the series
    top: str
    series: list[str]  # the digest that each commit names
    amended: list[str]  # the commits whose diff is no longer the one we made

    def matches(self, patchset: PatchSet) -> bool:
        return self.series == [patchset.digest] * len(patchset.patches)


class Checkout:
    def __init__(self, directory: Path) -> None:
        if not (directory / ".git").exists() or not (directory / "torch").is_dir():
            raise ToolError(f"{directory} is not the top of a git checkout of PyTorch")
        self.git = Git(directory, as_user=True)
        self.root = self.git.directory
        self._git_dir = Path(self.git("rev-parse", "--absolute-git-dir"))

    def apply(self, patchset: PatchSet, *, untested: bool = False) -> str:
        """``untested`` takes any version. A checkout may be unbuilt, or built from
        other sources than it now has, so there is no self-check.
        """
        with locked(self.root):
            found = (read(self.root / "version.txt") or b"").decode().strip()
            found = found or wheel.version(self.root) or "(no version.txt)"
            if not untested:
                # A release's tag has "2.16.0a0" in version.txt.
                release = re.sub(r"(a0)?(\+.*)?$", "", found)
                patchset.require_release(release, found=found)
            self._prepare()
            applied = self._applied()
            if applied and applied.matches(patchset):
                self._require_unchanged(applied)
                return f"{self.root}: series {patchset.digest} is already applied"
            base = self._base(applied) if applied else self._head()
            self._move_to(self._commit_series(base, patchset), "apply")
            note = "; a checkout gets no self-check, so run the series' tests"
            return (
                f"{self.root}: {'upgraded to' if applied else 'applied'} series "
                f"{patchset.digest} ({len(patchset.patches)} commits)"
                f"{note if untested else ''}"
            )

    def revert(self) -> str:
        with locked(self.root):
            self._prepare()
            if (applied := self._applied()) is None:
                return f"{self.root}: not applied"
            self._move_to(self._base(applied), "revert")
            return f"{self.root}: reverted"

    def status(self, patchset: PatchSet) -> str:
        with locked(self.root):
            if self._pending():
                return f"{self.root}: interrupted half way. Run `apply` or `revert`"
            if (applied := self._applied()) is None:
                return f"{self.root}: not applied"
            self._require_unchanged(applied)
            if applied.matches(patchset):
                return f"{self.root}: applied, series {patchset.digest}"
            return (
                f"{self.root}: outdated: has {len(applied.series)} commits of series "
                f"{applied.series[0]}, and `apply` would install {patchset.digest}"
            )

    def _head(self) -> str:
        return self.git("rev-parse", "--verify", "HEAD")

    def _pending(self) -> str:
        return self.git("for-each-ref", "--format=%(objectname)", _PENDING)

    def _prepare(self) -> None:
        """Refuses to run in the middle of git's work, and undoes a killed run."""
        for name in (*_OPERATIONS, "index.lock"):
            if (self._git_dir / name).exists():
                raise ToolError(
                    f"a git operation is under way ({self._git_dir / name} exists): "
                    "finish or abort it first"
                )
        if pending := self._pending():
            paths = self._differing("HEAD", pending)
            self._require_clean(paths, "HEAD", pending)
            self._check_out("HEAD", paths)
            self.git("update-ref", "-d", _PENDING)

    def _applied(self) -> _Applied | None:
        log = self.git(
            *("rev-list", "--first-parent", "--basic-regexp", f"--grep=^{_TRAILER}: "),
            *("--format=%B", "HEAD"),
        )
        pattern = rf"(?ms)^commit (\w{{40,}})$.*?^{_TRAILER}: (\w+) (\w+)$"
        rows = re.findall(pattern, log)
        if not rows:
            return None
        return _Applied(
            base=self.git("rev-parse", f"{rows[-1][0]}~"),
            top=rows[0][0],
            series=[series for _, series, _ in rows],
            amended=[c for c, _, made in rows if self._patch_id(f"{c}~", c) != made],
        )

    def _require_unchanged(self, applied: _Applied) -> None:
        if applied.amended:
            raise ToolError(
                f"commit {applied.amended[0][:12]} of the series was amended by hand. "
                f"Nothing was changed. The series starts above {applied.base[:12]}"
            )
        self._require_clean(self._differing(applied.base, applied.top), "HEAD")

    def _base(self, applied: _Applied) -> str:
        """The commit to go back to, provided that this drops only our commits."""
        self._require_unchanged(applied)
        count = int(self.git("rev-list", "--count", f"{applied.base}..HEAD"))
        if others := count - len(applied.series):
            raise ToolError(
                f"{others} of the commits above {applied.base[:12]} are not part of "
                "the series. Nothing was changed. Move them to another branch first"
            )
        return applied.base

    def _commit_series(self, parent: str, patchset: PatchSet) -> str:
        index = self._git_dir / "torch-knapsack.index"
        env = {"GIT_INDEX_FILE": str(index)}
        try:
            self.git("var", "GIT_COMMITTER_IDENT")
            roles = ["AUTHOR"]
        except GitError:
            roles = ["AUTHOR", "COMMITTER"]
        Path(f"{index}.lock").unlink(missing_ok=True)  # left by a killed run
        try:
            self.git("read-tree", parent, env=env)
            for name, patch in patchset.patches.items():
                require_placed(name, patch, functools.partial(self._blob, parent))
                options = ["--cached", "--whitespace=nowarn", "--no-ignore-whitespace"]
                try:
                    self.git("apply", *options, stdin=patch, env=env)
                except GitError as error:
                    raise ToolError(f"{name} does not apply: {error}") from None
                tree = self.git("write-tree", env=env)
                mail = read_mail(patch)
                mark = f"{_TRAILER}: {patchset.digest} {self._patch_id(parent, tree)}"
                identity = {"GIT_AUTHOR_DATE": mail.date}
                for role in roles:
                    identity[f"GIT_{role}_NAME"] = mail.author
                    identity[f"GIT_{role}_EMAIL"] = mail.address
                parent = self.git(
                    *("commit-tree", tree, "-p", parent),
                    stdin=f"{mail.message}\n\n{mark}\n".encode(),
                    env=identity,
                )
        finally:
            index.unlink(missing_ok=True)
        return parent

    def _blob(self, commit: str, path: str) -> bytes | None:
        try:
            return self.git.raw("cat-file", "blob", f"{commit}:{path}")
        except GitError:
            return None

    def _patch_id(self, old: str, new: str) -> str:
        # Without context, so that the id survives a rebase.
        diff = self.git.raw("diff-tree", "-r", "-p", "-U0", old, new)
        return self.git("patch-id", "--stable", stdin=diff)[:12] or "empty"

    def _move_to(self, goal: str, command: str) -> None:
        head = self._head()
        paths = self._differing(head, goal)
        self._require_clean(paths, head)
        require_writable(self.root / path for path in paths)
        self.git("update-ref", _PENDING, goal)
        try:
            self._check_out(goal, paths)
            self.git(
                "update-ref", "-m", f"torch-knapsack {command}", "HEAD", goal, head
            )
        except BaseException:
            self._prepare()
            raise
        self.git("update-ref", "-d", _PENDING)

    def _differing(self, old: str, new: str) -> list[str]:
        return self.git.paths("diff-tree", "-r", "--name-only", old, new)

    def _contents(self, commit: str, paths: list[str]) -> dict[str, bytes | None]:
        present = self.git.paths("ls-tree", "-r", "--name-only", commit, "--", *paths)
        return {
            path: self.git.raw("cat-file", "--filters", f"{commit}:{path}")
            if path in present
            else None
            for path in paths
        }

    def _require_clean(self, paths: list[str], *commits: str) -> None:
        """Each path, in the work tree and in the index, is as in one of ``commits``."""
        staged = set(paths)
        edited = set(paths)
        for commit in commits:
            staged &= {*self.git.paths("diff-index", "--cached", "--name-only", commit)}
            contents = self._contents(commit, paths)
            edited &= {p for p in paths if read(self.root / p) != contents[p]}
        if changed := sorted(staged | edited):
            raise ToolError(
                "\n  ".join([f"{self.root} has uncommitted changes to:", *changed])
                + "\nNothing was changed. Stash or undo them first"
            )

    def _check_out(self, commit: str, paths: list[str]) -> None:
        contents = self._contents(commit, paths)
        replace_all(self.root, contents, self._git_dir / "torch-knapsack.staging")
        self.git("update-index", "--add", "--remove", "--", *paths)
