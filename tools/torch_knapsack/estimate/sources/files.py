"""Reads the JSON files of a model's folder, or of its repository on the Hub."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch_knapsack.errors import require
from ..setup import check_layers, EstimateError


# The keys that count layers. A model may have none of the second kind.
_DEPTH = re.compile(r"num_hidden_layers|n_layers?")
_OTHER_DEPTH = re.compile(r"(num|n)_\w*(layers|blocks)|(en|de)coder_layers|depths?")


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def in_full(error: BaseException) -> str:
    """With each cause that its own words leave out."""
    text = ""
    for cause in causes(error):
        if str(cause).strip() not in text:
            text += f"\n{type(cause).__name__}: {str(cause).strip()}"
    return text.removeprefix("\n") or type(error).__name__


def _check_depths(config: dict[str, Any], where: str) -> None:
    """Before a library sees it, whose configuration may have an entry for each layer."""
    for key, value in config.items():
        if isinstance(value, dict):
            _check_depths(value, where)
        elif (least := bool(_DEPTH.fullmatch(key))) or _OTHER_DEPTH.fullmatch(key):
            for count in value if isinstance(value, list) else [value]:
                if type(count) in (int, float):
                    check_layers(count, f"{key} in {where}", int(least))


class Repository:
    """A folder, a configuration's own file, or a name on the Hub."""

    def __init__(self, name: str) -> None:
        self.name = name = re.sub(r"^https://[^/]+/|(?<=.)/$", "", name)
        path = Path(name).expanduser()
        if path.suffix == ".py":
            raise EstimateError(f"name the function too, as in {path.stem}:make_step")
        if not path.exists() and name.startswith((".", "/", "~")):
            raise EstimateError(f"there is no folder {name}")
        self.path = path if path.exists() else None
        # What a library's from_pretrained is given.
        self.location = str(path.parent if path.is_file() else self.path or name)
        self._unreached: BaseException | None = None
        self.config = self.read(path.name if path.is_file() else "config.json")

    def read(self, filename: str) -> dict[str, Any] | None:
        """None if there is no such file."""
        path = Path(self.location, filename) if self.path else self._download(filename)
        if not (path and path.is_file()):
            return None
        where = str(Path(self.location, filename))
        try:
            found = json.loads(path.read_text(encoding="utf-8"))
        except (OSError, ValueError) as error:
            raise EstimateError(f"cannot read {where}: {in_full(error)}") from error
        if not isinstance(found, dict):
            raise EstimateError(f"cannot read {where}: it holds no JSON object")
        _check_depths(found, where)
        return found

    def _download(self, filename: str) -> Path | None:
        require("huggingface_hub", "A model from the Hub", EstimateError)
        import huggingface_hub
        from huggingface_hub import errors

        try:
            return Path(
                huggingface_hub.hf_hub_download(
                    self.name, filename, local_files_only=bool(self._unreached)
                )
            )
        except errors.GatedRepoError as error:
            raise EstimateError(
                f"{self.name} is gated. Accept its terms on the Hub and run `hf auth "
                "login`, or give a folder that holds its config.json."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise EstimateError(
                f"there is no folder {self.name}, and the Hub has no such model. If it is "
                "private, run `hf auth login`."
            ) from error
        except (errors.EntryNotFoundError, errors.HfHubHTTPError, ValueError) as error:
            is_absent = isinstance(error, errors.EntryNotFoundError) and not isinstance(
                error, errors.LocalEntryNotFoundError
            )
            # The other files may be in the cache.
            self._unreached = self._unreached or (None if is_absent else error)
            return None

    def lacks(self, what: str) -> EstimateError:
        if self._unreached is None:
            return EstimateError(f"{self.name} has no {what}")
        *_, cause = causes(self._unreached)
        return EstimateError(
            f"there is no folder {self.name}, and the Hub did not give that model. It may "
            f"be misspelt, gated or private, or the Hub out of reach: {cause}"
        )
