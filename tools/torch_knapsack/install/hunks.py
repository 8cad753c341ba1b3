"""Finds hunks that could land in more than one place.

git applies a hunk at the match nearest to its line number. Line numbers move between
releases, so a hunk with two matches can apply cleanly in the wrong function.
"""

import io
import re
from collections.abc import Callable, Iterator


_HEADER = re.compile(rb"@@ -(\d+)(?:,(\d+))? \+\d+(?:,(\d+))? @@")


def misplaced(patch: bytes, read: Callable[[str], bytes | None]) -> Iterator[str]:
    """Describes each hunk that does not match exactly once.

    ``read`` gives a file's content before the patch. A file for which it gives None
    is left to git, which reports it if it is needed.
    """
    for section in re.split(rb"^diff --git ", patch, flags=re.MULTILINE)[1:]:
        head, *hunks = re.split(rb"^(?=@@ )", section, flags=re.MULTILINE)
        old_name = re.search(rb"^--- a/(.*?)\t?$", head, flags=re.MULTILINE)
        if old_name is None or (content := read(old_name[1].decode())) is None:
            continue
        text = (b"\n" + content).removesuffix(b"\n") + b"\n"
        for hunk in hunks:
            if header := _HEADER.match(hunk):
                if (count := _matches(header, text)) != 1:
                    where = f"{old_name[1].decode()}: {header[0].decode()}"
                    yield f"{where} matches {count} places"


def _matches(header: re.Match[bytes], text: bytes) -> int:
    start, old_count, new_count = map(int, header.groups(b"1"))
    lines = io.BytesIO(header.string).readlines()[1:]
    # The counts cut off a mail's signature, which starts like a removed line.
    old = [line for line in lines if line[:1] in b" -"][:old_count]
    new = [line for line in lines if line[:1] in b" +"][:new_count]
    before = b"\n" + b"".join(line[1:] for line in old)
    # As in git, a hunk at line 1 or with no context below is tied to that end.
    if not (old and new and old[-1][:1] == new[-1][:1] == b" "):
        return int(text == before if start <= 1 else text.endswith(before))
    if start <= 1:
        return int(text.startswith(before))
    count, position = 0, -1
    while (position := text.find(before, position + 1)) >= 0:  # matches may overlap
        count += 1
    return count
