"""Runs git so that the result depends on the arguments and not on the caller."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..errors import ToolError


class GitError(ToolError):
    pass


class Git:
    """git in the repository whose top is ``directory``.

    The user's configuration and GIT_* variables are ignored unless ``as_user`` is
    set, which is for a repository that is theirs.
    """

    def __init__(self, directory: Path, *, as_user: bool = False) -> None:
        self.directory = directory.resolve()
        kept = ("GIT_AUTHOR_", "GIT_COMMITTER_", "GIT_CONFIG") if as_user else ()
        self._env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("GIT_") or name.startswith(kept)
        }
        # Below the top of an enclosing repository, `git apply` skips every path and
        # still exits with 0.
        self._env["GIT_CEILING_DIRECTORIES"] = str(self.directory.parent)
        self._env["LC_ALL"] = "C"
        if not as_user:
            self._env["GIT_CONFIG_GLOBAL"] = os.devnull
            self._env["GIT_CONFIG_NOSYSTEM"] = "1"
            self._env["GIT_ATTR_NOSYSTEM"] = "1"
            # The default ignore and attributes files are found through these.
            self._env["HOME"] = self._env["XDG_CONFIG_HOME"] = os.devnull

    def raw(
        self,
        *args: str | Path,
        stdin: bytes = b"",
        env: Mapping[str, str] | None = None,
    ) -> bytes:
        try:
            result = subprocess.run(
                ["git", *args],
                cwd=self.directory,
                env={**self._env, **(env or {})},
                input=stdin,
                capture_output=True,
            )
        except FileNotFoundError as error:
            if error.filename != "git":
                raise
            raise ToolError("git is required, and is not on PATH") from None
        if result.returncode != 0:
            output = (result.stderr or result.stdout).decode(errors="replace")
            raise GitError(f"git {args[0]} failed:\n{output.strip()}")
        return result.stdout

    def __call__(
        self,
        *args: str | Path,
        stdin: bytes = b"",
        env: Mapping[str, str] | None = None,
    ) -> str:
        return self.raw(*args, stdin=stdin, env=env).decode().rstrip("\n")

    def paths(self, command: str, *args: str | Path, stdin: bytes = b"") -> list[str]:
        """The output of a command that lists paths, free of git's quoting."""
        return self(command, "-z", *args, stdin=stdin).split("\0")[:-1]

    def write(self, files: Mapping[str, bytes]) -> None:
        for path, content in files.items():
            (self.directory / path).parent.mkdir(parents=True, exist_ok=True)
            (self.directory / path).write_bytes(content)


@contextlib.contextmanager
def scratch_repository() -> Iterator[Git]:
    with tempfile.TemporaryDirectory(prefix="torch-knapsack-") as directory:
        git = Git(Path(directory))
        git("init", "--quiet", "--template=")
        yield git
