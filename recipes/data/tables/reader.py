"""Read CSV and other delimited text: decode it, guess its delimiter and find its header."""

import csv
import io
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from fulgurite.data.lfs import LFS_POINTER, is_lfs_pointer

from ...errors import UserError
from .cells import cell_at, is_image, title_key

log = logging.getLogger(__name__)

MAX_BYTES = 2**30
MAX_TITLES = 10
DELIMITERS = "\t;,|"
ANY_DELIMITER = re.compile(f"[{DELIMITERS}\n]")

_IMAGE = "(image|img|photo|picture)"
_FILE_COLUMNS = (  # the likeliest first
    f"{_IMAGE}?(file|relative|full)?path",
    f"{_IMAGE}?f(ile)?(name)?s?",
    f"{_IMAGE}(name)?s?",
    f"({_IMAGE}|file)id",
    "name|id",
)

IsHeader = Callable[[list[str]], bool]


@contextmanager
def open_bytes(file: Path, max_bytes: int | None = None) -> Iterator[io.BufferedReader]:
    """Open a user's file. One that is missing, too large or a Git LFS pointer raises a ``UserError``."""
    try:
        if max_bytes and (size := file.stat().st_size) > max_bytes:
            raise UserError(f"{file} has {size:,} bytes, and the limit is {max_bytes:,}. Use a part of it.")
        with file.open("rb") as stream:
            if is_lfs_pointer(stream.peek()):
                raise UserError(f"Cannot read {file}: {LFS_POINTER}.")
            yield stream
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}. Check the path.") from None


@contextmanager
def open_text(file: Path, max_bytes: int | None = None) -> Iterator[io.TextIOWrapper]:
    """Open a file as UTF-8, with or without a byte order mark, and with any line endings."""
    try:
        with open_bytes(file, max_bytes) as stream, io.TextIOWrapper(stream, "utf-8-sig") as text:
            yield text
    except UnicodeError:
        if file.suffix.lower() == ".bin":
            raise UserError(f"{file} is no text list. To verify on it, write data.bins={file}.") from None
        raise UserError(f"{file} is not UTF-8 text. Save a list as UTF-8, and unpack an archive.") from None


def read_lines(file: Path, max_bytes: int | None = None, max_length: int = -1) -> Iterator[str]:
    """The lines of a text file. One of over ``max_length`` characters comes in pieces."""
    with open_text(file, max_bytes) as stream:
        while line := stream.readline(max_length):
            if "\0" in line:  # valid UTF-8, but no text has it
                raise UnicodeError
            yield line


def split_cells(line: str, delimiter: str) -> list[str]:
    """The cells of one line, without their quotes and outer spaces."""
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def guess_delimiter(lines: Iterable[str], is_header: IsHeader) -> str:
    """The delimiter that gives the widest header, or else sets the most images apart in the first lines."""
    filled = (line for line in lines if line.strip(f'{DELIMITERS} "\n') and not line.startswith("# "))
    sample = [line[: csv.field_size_limit()] for line in islice(filled, 200)]

    def score(delimiter: str) -> tuple[int, int, int]:
        rows = [cells for line in sample if len(cells := _trim(split_cells(line, delimiter))) > 1]
        widths = [len(cells) for cells in rows[: MAX_TITLES + 1] if is_header(cells)]
        images = sum(is_image(cell) and not ANY_DELIMITER.search(cell) for cells in rows for cell in cells)
        return max(widths, default=0), images, len(rows)

    return max(DELIMITERS, key=score)


def find_header(rows: Sequence[list[str]], is_header: IsHeader) -> int | None:
    """The index of the header among a file's first rows: the widest one above the first image.

    Titles in another language pass no ``is_header``. A row as wide as the first image's, just above it, is
    taken for them.
    """
    first = _first_image_row(rows)
    least = 2 if any(len(cells) > 1 for cells in rows) else 1  # one word, such as Photos, is then a title
    if headers := [cells for cells in rows[:first] if len(cells) >= least and is_header(cells)]:
        return rows.index(max(reversed(headers), key=len))
    return first - 1 if first and len(rows[first - 1]) >= max(2, len(rows[first])) else None


@dataclass(frozen=True)
class Table:
    """A CSV file whose ``file_column`` names images. Its header and rows lack the empty cells at their ends.

    Attributes:
        header: Empty if there is none.
        rows: Each one's line number and cells.
    """

    file: Path
    header: list[str]
    rows: list[tuple[int, list[str]]]
    file_column: int

    def column(self, index: int) -> list[str]:
        return [cell_at(cells, index) for _, cells in self.rows]

    def find_column(self, pattern: str) -> int | None:
        """The first column whose ``title_key`` matches."""
        return _find_column(self.header, [pattern])


def read_table(file: Path) -> Table:
    """Read a whole CSV file, less its titles, comments and empty rows. A quoted cell may span lines."""
    lines = list(read_lines(file, MAX_BYTES))
    rows = list(_parse_rows(file, lines, guess_delimiter(lines, _has_file_column)))
    top = [cells for _, cells in rows[: MAX_TITLES + 2]]
    index, first = find_header(top, _has_file_column), _first_image_row(top)
    header, start = ([], first or 0) if index is None else (top[index], index + 1)
    for number, cells in rows[: start - bool(header)]:
        log.info("Taking line %d of %s as a title: %r", number, file, " ".join(cells)[:200])
    images = [] if first is None else [i for i, cell in enumerate(top[first]) if is_image(cell)]
    column = _find_column([title if i in images or not images else "" for i, title in enumerate(header)])
    rows = [row for row in rows[start:] if row[1] != header]  # files that were joined repeat it
    return Table(file, header, rows, min(images, default=0) if column is None else column)


def is_image_table(file: Path) -> bool:
    """Whether the first lines name an image or a column of them. ``read_table`` may still refuse the file."""
    try:
        with file.open(encoding="utf-8-sig", errors="replace") as stream:
            lines = stream.read(2**16).replace("\0", "").splitlines()[: 2 * MAX_TITLES]
    except OSError:
        return False
    cells = [cell.strip(' "') for line in lines for cell in ANY_DELIMITER.split(line)]
    return any(map(is_image, cells)) or _has_file_column(cells)


def _parse_rows(file: Path, lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader, number = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            cells = _trim([cell.strip() for cell in cells])
            if cells and (is_image(cells[0]) or not cells[0].startswith("# ")):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{file}, line {number}: {error}. Check the quotes in that row.") from None


def _trim(cells: list[str]) -> list[str]:
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _first_image_row(rows: Sequence[list[str]]) -> int | None:
    return next((i for i, cells in enumerate(rows) if any(map(is_image, cells))), None)


def _find_column(header: list[str], patterns: Sequence[str] = _FILE_COLUMNS) -> int | None:
    titles = list(map(title_key, header))
    return next((i for each in patterns for i, title in enumerate(titles) if re.fullmatch(each, title)), None)


def _has_file_column(cells: list[str]) -> bool:
    return _find_column(cells) is not None
