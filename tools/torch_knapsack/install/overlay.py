"""A private copy of an installed PyTorch, made of links, that can be patched freely.

Directories are real and only files are links. So whatever is created, replaced or
deleted in the overlay, bytecode included, never reaches the install.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from ..errors import ToolError
from .files import read, replace_all
from .installed import Install
from .patchset import patched_files


# torch's libraries find those that they need by a path relative to their own.
_LIBRARY_FOLDERS = ("nvidia*", "cusparselt", "torch.libs")


def overlay(site: Path, directory: Path) -> None:
    """Gives ``directory`` the stock ``torch`` package of ``site``, patched or not.

    Put ``directory`` on PYTHONPATH to use it. Nothing is written to ``site``.
    """
    install = Install(site)
    site = install.site
    if os.path.lexists(directory / "torch"):
        raise ToolError(f"{directory} already has a torch package")
    originals = install.originals()
    recorded = {site / path for path in originals}
    for parent, _, names in os.walk(site / "torch", followlinks=True):
        folder = Path(parent)
        if folder.name == "__pycache__":
            # The rest is kept: without it, importing torch takes many times as long.
            sources = {n: folder.parent / f"{n.partition('.')[0]}.py" for n in names}
            names = [n for n, s in sources.items() if s not in recorded and s.exists()]
        else:
            names = [name for name in names if folder / name not in recorded]
        target = directory / folder.relative_to(site)
        if names:  # an empty directory would import, as a namespace package
            target.mkdir(parents=True, exist_ok=True)
        for name in names:
            (target / name).symlink_to(folder / name)
    for path, content in originals.items():
        if content is not None:
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            (directory / path).write_bytes(content)
    for pattern in _LIBRARY_FOLDERS:
        for sibling in site.glob(pattern):
            (directory / sibling.name).symlink_to(sibling)


def apply_patches(directory: Path, patches: Iterable[bytes]) -> None:
    """Applies all of ``patches`` or none. A link is replaced, never written through."""
    directory = directory.resolve()
    named = {f"patch {number}": patch for number, patch in enumerate(patches, 1)}
    contents = patched_files(named, lambda path: read(directory / path))
    for path in contents:
        if not (directory / path).parent.resolve().is_relative_to(directory):
            raise ToolError(f"{path} is below a link that leads out of {directory}")
    replace_all(directory, contents, directory / ".staging")
