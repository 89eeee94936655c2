"""Write CSV in which users' names stay text when a spreadsheet opens it."""

import csv
import io
from collections.abc import Iterable

Cell = str | float | None

_FORMULA_STARTS = ("=", "+", "-", "@")


def to_csv(columns: Iterable[str], rows: Iterable[Iterable[Cell]]) -> bytes:
    """A whole file: the header, and then :func:`csv_rows`."""
    return csv_rows([columns]) + csv_rows(rows)


def csv_rows(rows: Iterable[Iterable[Cell]]) -> bytes:
    """UTF-8, with an empty cell for None and an apostrophe before text that would be run as a formula."""
    csv.writer(text := io.StringIO()).writerows(map(_escaped, row) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")  # a file's name need not be valid text


def _escaped(cell: Cell) -> Cell:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS) else cell
