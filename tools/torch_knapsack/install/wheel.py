"""What an installed PyTorch says about itself, read without importing it."""

import base64
import hashlib
import importlib.metadata
import importlib.util
import re
from pathlib import Path

from ..errors import ToolError
from .files import read


def find_site() -> Path:
    """The directory that holds the ``torch`` package of this interpreter."""
    spec = importlib.util.find_spec("torch")
    if spec is None or not spec.submodule_search_locations:
        raise ToolError(
            "PyTorch is not installed in this environment. Install it, or name the "
            "directory that holds it with --site"
        )
    return Path(list(spec.submodule_search_locations)[-1]).resolve().parent


def version(site: Path) -> str | None:
    source = read(site / "torch" / "version.py") or b""
    match = re.search(rb"^__version__\b.*?= *['\"](.+?)['\"]", source, re.MULTILINE)
    return match[1].decode() if match else None


def shipped_hashes(site: Path) -> dict[str, str]:
    """The SHA-256 of each file in the wheel; empty if the installer kept no list."""
    installed = version(site)
    for distribution in importlib.metadata.distributions(
        name="torch", path=[str(site)]
    ):
        # PyPI's wheels say 2.16.0 here and 2.16.0+cu130 in version.py.
        if installed and distribution.version.split("+")[0] == installed.split("+")[0]:
            # Distribution.files leaves out deleted files from Python 3.12 on.
            rows = distribution.read_text("RECORD") or ""
            hashes = {
                path: base64.urlsafe_b64decode(f"{value}=").hex()
                for path, value in re.findall(r"(?m)^(.+),sha256=([\w-]{43}),", rows)
            }
            # The list of an editable install has only the files that point to it.
            return hashes if "torch/version.py" in hashes else {}
    return {}


def sha256(content: bytes | None) -> str | None:
    return None if content is None else hashlib.sha256(content).hexdigest()
