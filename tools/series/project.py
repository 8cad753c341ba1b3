"""Where the inputs of the series are in a checkout of this project."""

from functools import cached_property
from pathlib import Path

from torch_knapsack.install.git import Git
from torch_knapsack.install.patchset import PatchSet
from . import wheels
from .manifest import Manifest


class Project:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.patches = self.root / "patches"
        self.tree = self.root / "build" / "series"
        self.manifest = Manifest.load(self.patches / "manifest.ini")

    def patchset(self) -> PatchSet:
        return PatchSet.load(self.patches)

    def release(self, version: str) -> Path:
        commit = self.patchset().releases[version]
        return wheels.sources(self.root / "build" / "upstream", version, commit)

    @cached_property
    def base(self) -> Path:
        return self.release(self.patchset().pin)

    @cached_property
    def own_files(self) -> dict[str, bytes]:
        """Our files as they are in the work tree, committed or not."""
        options = ["--cached", "--others", "--exclude-standard"]
        git = Git(self.root, as_user=True)
        return {
            path: (self.root / path).read_bytes()
            for path in sorted(git.paths("ls-files", *options, *self.manifest.roots))
            if (self.root / path).is_file()
        }
