"""Applies and reverts the series on an installed PyTorch.

The record is written before any file that it describes. So wherever a run is killed,
each file is either stock or one that the record knows, and the next run, whichever
command it is, starts from the stock files and converges on its own goal. The
record names a series only after the last step, which may be the self-check.
"""

import functools
import shutil
from collections.abc import Callable
from pathlib import Path

from ..errors import ToolError
from . import self_check, wheel
from .files import locked, read, replace_all, require_writable
from .patchset import PatchSet
from .record import FileRecord, Record
from .wheel import sha256


_PREFIX = "torch/"
_STATE = ".torch-knapsack"
_RECORD = f"{_STATE}/record.json"
_ORIGINALS = f"{_STATE}/originals"
_STAGING = f"{_STATE}/staging"
_Contents = dict[str, bytes | None]


def _release(version: str) -> str:
    return version.partition("+")[0]


class Install:
    def __init__(self, site: Path) -> None:
        self.site = site.resolve()
        if not (self.site / "torch").is_dir() and not (self.site / _STATE).is_dir():
            raise ToolError(f"there is no torch package in {self.site}")

    def apply(self, patchset: PatchSet, *, untested: bool = False) -> str:
        """``untested`` takes any version, provided that it passes the self-check."""
        with locked(self.site):
            version = wheel.version(self.site)
            if version is None:
                raise ToolError(
                    f"{self.site / 'torch'} is not an installed PyTorch: it has no "
                    "version. For a source checkout, use --into"
                )
            if not untested:
                patchset.require_release(_release(version), found=version)
            record = Record.load(self.site / _RECORD)
            stock = self._stock(record, patchset.paths(_PREFIX))
            patched = patchset.patched(stock.get, _PREFIX)
            files = {
                path: FileRecord(sha256(stock[path]), [str(sha256(content))])
                for path, content in patched.items()
            }
            goal = Record(version, patchset.digest, files)
            check = functools.partial(self._check, goal) if untested else None
            note = "; the self-check passed" if untested else ""
            if record == goal and self._intact(goal):
                shutil.rmtree(self.site / _STAGING, ignore_errors=True)  # after a kill
                if check is not None:
                    check()
                return f"{self}: series {patchset.digest} is already applied{note}"
            self._converge(record, goal, stock, {**stock, **patched}, check)
            is_upgrade = record and record.series not in (None, goal.series)
            verb = "upgraded to" if is_upgrade else "applied"
            return f"{self}: {verb} series {patchset.digest} ({len(files)} files){note}"

    def revert(self) -> str:
        with locked(self.site):
            record = Record.load(self.site / _RECORD)
            if record is not None:
                stock = self._stock(record, [])
                self._converge(record, None, stock, stock)
            self._forget()
            return f"{self}: {'reverted' if record else 'not applied'}"

    def status(self, patchset: PatchSet) -> str:
        with locked(self.site):
            record = Record.load(self.site / _RECORD)
            self._stock(record, patchset.paths(_PREFIX))  # reports edits by hand
            if record is None:
                return f"{self}: not applied"
            tested = _release(wheel.version(self.site) or "") in patchset.releases
            apply = f"`torch-knapsack apply{'' if tested else ' --untested'}`"
            advice = f"Run {apply} or `torch-knapsack revert`"
            if record.series is None:
                return f"{self}: interrupted half way. {advice}"
            if record.torch != wheel.version(self.site) or not self._intact(record):
                return f"{self}: reinstalled or removed since it was patched. {advice}"
            if record.series != patchset.digest:
                return (
                    f"{self}: outdated: has series {record.series}, and "
                    f"{apply} would install {patchset.digest}"
                )
            note = "" if tested else ", on an untested version"
            return f"{self}: applied, series {record.series}{note}"

    def originals(self) -> _Contents:
        """The stock content of each file in the record; None for one that we added."""
        with locked(self.site):
            return self._stock(Record.load(self.site / _RECORD), [])

    def __str__(self) -> str:
        return f"torch {wheel.version(self.site) or '(no version)'} in {self.site}"

    def _check(self, record: Record) -> None:
        # The other files that the series adds may need optional packages.
        paths = [
            path
            for path, entry in record.files.items()
            if entry.original is not None or path.startswith("torch/_inductor/")
        ]
        try:
            self_check.run(self.site, paths)
        except ToolError as error:
            raise ToolError(f"{self}: {error}\nPyTorch is left as it was") from None

    def _intact(self, record: Record) -> bool:
        return all(
            sha256(read(self.site / path)) in entry.patched
            for path, entry in record.files.items()
        )

    def _stock(self, record: Record | None, paths: list[str]) -> _Contents:
        """The unpatched content of ``paths`` and of every file in the record."""
        entries = record.files if record else {}
        same_torch = record is not None and record.torch == wheel.version(self.site)
        shipped = wheel.shipped_hashes(self.site)
        stock, problems = {}, []
        for path in sorted({*paths, *entries}):
            content = read(self.site / path)
            entry = entries.get(path)
            if shipped:
                expected = shipped.get(path)
            elif entry and (same_torch or sha256(content) in entry.patched):
                expected = entry.original
            else:
                expected = sha256(content)  # nothing to check it against

            if sha256(content) == expected:
                stock[path] = content
            elif entry and sha256(content) in entry.patched:
                stock[path] = read(self.site / _ORIGINALS / path) if expected else None
                if sha256(stock[path]) != expected:
                    problems.append(f"{path}: its saved original is missing or damaged")
            elif expected is None and entry is None:
                problems.append(f"{path} is in the way: the series adds that file")
            else:
                what = "deleted" if content is None else "changed"
                problems.append(f"{path} was {what} by hand")
        if problems:
            raise ToolError(
                "\n  ".join([f"{self}:", *problems])
                + "\nNothing was changed. Undo the edits; or move these files away and "
                "reinstall PyTorch (pip install --force-reinstall --no-deps)"
            )
        return stock

    def _converge(
        self,
        old: Record | None,
        new: Record | None,
        stock: _Contents,
        goal: _Contents,
        check: Callable[[], None] | None = None,
    ) -> None:
        """Brings the files to ``goal``, under a record that knows both states. They
        go back if ``check`` then raises.
        """
        require_writable(self.site / path for path in (_RECORD, *goal))
        files = {}
        for path, content in goal.items():
            hashes = {sha256(content), sha256(read(self.site / path))}
            hashes.discard(sha256(stock[path]))
            files[path] = FileRecord(sha256(stock[path]), sorted(filter(None, hashes)))
        pending = Record(wheel.version(self.site), None, files)
        affected = (*goal, *(f"{_ORIGINALS}/{path}" for path in stock), _RECORD)
        before = {path: read(self.site / path) for path in affected}
        try:
            self._write({}, pending, stock)
            if check is None:
                self._write(goal, new, stock)
                return
            self._write(goal, pending, stock)
            try:
                check()
                self._write({}, new, stock)
            except BaseException:
                replace_all(self.site, before, self.site / _STAGING)
                raise
        except BaseException:
            # The earlier record may come back only if the earlier files did.
            if old is not None and self._intact(old):
                self._write({}, old, stock)
            elif all(read(self.site / path) == stock[path] for path in stock):
                self._forget()
            raise

    def _write(self, files: _Contents, record: Record | None, stock: _Contents) -> None:
        """Replaces ``files``, then the originals that ``record`` needs, then it."""
        contents = dict(files)
        for path, content in stock.items():
            needed = record is not None and path in record.files
            contents[f"{_ORIGINALS}/{path}"] = content if needed else None
        contents[_RECORD] = record.dump() if record else None
        replace_all(self.site, contents, self.site / _STAGING)

    def _forget(self) -> None:
        if (self.site / _STATE).exists():
            (self.site / _RECORD).unlink(missing_ok=True)
            shutil.rmtree(self.site / _STATE)
