"""Finds hunks that could land in more than one place.

git applies a hunk at the match nearest to its line number. Line numbers move between
releases, so a hunk with two matches can apply cleanly in the wrong function.
"""

import re
from collections.abc import Iterator
from pathlib import Path


def misplaced(patch: bytes, tree: Path) -> Iterator[str]:
    """Describes each hunk that does not match exactly once in ``tree``."""
    for section in re.split(rb"^diff --git ", patch, flags=re.MULTILINE)[1:]:
        head, *hunks = re.split(rb"^(?=@@ )", section, flags=re.MULTILINE)
        old_name = re.search(rb"^--- a/(.*?)\t?$", head, flags=re.MULTILINE)
        if old_name is None:  # a new file
            continue
        path = old_name[1].decode()
        if not (tree / path).is_file():
            yield f"{path} does not exist"
            continue
        text = b"\n" + (tree / path).read_bytes()
        for hunk in hunks:
            header, *lines = hunk.splitlines(keepends=True)
            before = b"".join(line[1:] for line in lines if line[:1] in b" -")
            # As in git, a hunk at line 1 or with no context below is tied to that end.
            start = rb"\A" if re.match(rb"@@ -1[, ]", header) else b""
            end = b"" if lines[-1].startswith(b" ") else rb"\Z"
            pattern = start + b"(?=" + re.escape(b"\n" + before) + end + b")"
            if (count := len(re.findall(pattern, text))) != 1:
                yield f"{path}: {header.decode().strip()} matches {count} places"
