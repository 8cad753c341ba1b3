"""Results as rows of a CSV file, which grows by a row as each arm ends."""

import csv
import dataclasses
import io
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from activation_benchmark.arms import Arm, Result


Row = dict[str, str]


def cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def arm_cells(arm: Arm) -> Row:
    return {
        "arm": arm.name,
        "backend": arm.backend,
        "solver": cell(arm.solver),
        "budget": cell(None if arm.backend == "eager" else arm.budget),
        "peak_limit": cell(arm.peak_limit),
    }


def result_cells(result: Result) -> Row:
    return {name: cell(value) for name, value in dataclasses.asdict(result).items()}


def read_result(row: Mapping[str, str]) -> Result:
    """The inverse of ``result_cells``. A column that ``row`` lacks was not taken."""
    values: dict[str, Any] = {}
    for name, hint in typing.get_type_hints(Result).items():
        if text := row.get(name):
            kind = (*typing.get_args(hint), hint)[0]
            values[name] = text == "True" if kind is bool else kind(text)
    return Result(**values)


@dataclasses.dataclass(frozen=True)
class CsvFile:
    path: Path
    columns: Sequence[str]

    def read(self) -> list[Row]:
        """The whole rows. Raises ValueError if the file has other columns."""
        with self.path.open(newline="", errors="replace") as file:
            reader = csv.DictReader(file)
            if reader.fieldnames not in (None, list(self.columns)):
                raise ValueError(f"{self.path} does not have this benchmark's columns")
            # A run that was killed while writing leaves a short row.
            return [row for row in reader if None not in row.values()]

    def clear(self) -> None:
        self.path.write_bytes(b"")

    def append(self, values: Mapping[str, object]) -> Row:
        row = {column: cell(values.get(column)) for column in self.columns}
        existing = self.path.read_bytes() if self.path.exists() else b""
        text = io.StringIO()
        writer = csv.DictWriter(text, self.columns, lineterminator="\n")
        if not existing:
            writer.writeheader()
        elif not existing.endswith(b"\n"):
            text.write("\n")
        writer.writerow(row)
        with self.path.open("a", newline="") as file:
            file.write(text.getvalue())
        return row
