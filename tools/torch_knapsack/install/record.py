"""The record of what was done to an install. docs/installing.md has the format."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath

from ..errors import ToolError
from .files import read


FORMAT = 1


@dataclass(frozen=True)
class FileRecord:
    original: str | None  # None for a file that the series adds
    patched: list[str]  # more than one only while an upgrade is under way


@dataclass(frozen=True)
class Record:
    torch: str | None
    series: str | None  # None while files are being replaced, or checked
    files: dict[str, FileRecord]

    @classmethod
    def load(cls, path: Path) -> "Record | None":
        if (content := read(path)) is None:
            return None
        try:
            data = json.loads(content)
            if data["format"] != FORMAT:
                raise ToolError(
                    f"{path} has format {data['format']}, and this torch-knapsack "
                    f"reads format {FORMAT}. Use the version that wrote it"
                )
            files = {name: FileRecord(**row) for name, row in data["files"].items()}
            for name in files:
                if not name.startswith("torch/") or ".." in PurePosixPath(name).parts:
                    raise ValueError(f"{name} is outside torch/")
            return cls(data["torch"], data["series"], files)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ToolError(
                f"{path} is damaged ({error!r}). Delete {path.parent} and the torch "
                "package beside it, then reinstall PyTorch"
            ) from None

    def dump(self) -> bytes:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=1).encode() + b"\n"
