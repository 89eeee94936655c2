"""``metrics.csv``: a row for each logging step and validation, and each of them once."""

import csv
import io
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..system.output_folder import HISTORY, UNDONE, atomic_write, report_full_disk

Row = dict[str, Any]


class History:
    """Continues the folder's file from a checkpoint. Until the first new row, the file stays as it is.

    Args:
        folder: The run's.
        step: The checkpoint's.
        rows: How many the file had at that moment, if that is known.

    Attributes:
        count: The rows that stand.
    """

    def __init__(self, folder: Path, step: int = 0, rows: int | None = 0) -> None:
        self._path = folder / HISTORY
        self._columns: list[str] = []
        found = _read(self._path)[1][:rows]
        standing = (place for place, row in enumerate(found, 1) if _numbers(row).get("step", 0) <= step)
        self.count = max(standing, default=0)

    def rows(self) -> list[dict[str, float]]:
        """The rows that stand, without their empty cells."""
        return [_numbers(row) for row in _read(self._path)[1][: self.count]]

    def add(self, row: Mapping[str, float]) -> None:
        if not set(row) <= set(self._columns):
            columns, rows = _read(self._path)
            if undone := rows[self.count :]:
                earlier_columns, earlier = _read(undone_path := self._path.with_name(UNDONE))
                _write(undone_path, list(dict.fromkeys([*earlier_columns, *columns])), [*earlier, *undone])
                print(f"The rows of {HISTORY} that came after the checkpoint are now in {UNDONE}.")
            self._columns = list(dict.fromkeys([*columns, *row]))
            _write(self._path, self._columns, rows[: self.count])
        with report_full_disk(self._path), self._path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns).writerow(row)
        self.count += 1


def _read(path: Path) -> tuple[list[str], list[Row]]:
    if not path.exists():
        return [], []
    text = path.read_bytes().decode("utf-8-sig", errors="replace").replace("\0", "")
    whole_lines = text[: text.rfind("\n") + 1]  # a kill or a full disk can leave half of one
    reader = csv.DictReader(io.StringIO(whole_lines, newline=""))
    rows = [{name: value for name, value in row.items() if name is not None} for row in reader]
    return list(reader.fieldnames or []), rows


def _write(path: Path, columns: Sequence[str], rows: Sequence[Row]) -> None:
    writer = csv.DictWriter(text := io.StringIO(), columns)
    writer.writeheader()
    writer.writerows(rows)
    with atomic_write(path) as file:
        file.write(text.getvalue().encode())


def _numbers(row: Row) -> dict[str, float]:
    numbers: dict[str, float] = {}
    for name, cell in row.items():
        with suppress(AttributeError, ValueError):
            numbers[name] = int(cell) if cell.isdecimal() else float(cell)
    return {name: value for name, value in numbers.items() if math.isfinite(value)}
