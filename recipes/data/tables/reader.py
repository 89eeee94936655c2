"""A CSV file as rows of cells: its separator, its header, and the column that names the photos."""

import csv
import io
import logging
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path

from ...errors import UserError
from ...wsddn.annotations.entries import plain, read_limited
from ..sources.image_names import is_image
from .lists import MAX_TITLES

log = logging.getLogger(__name__)

MAX_BYTES = 2**30
FORM = "Each row needs an image and its tags, parted by commas, semicolons or tabs, such as: 001.jpg,cat,dog"

_PHOTO = "(image|img|photo|picture)"
_FILE_COLUMNS = (  # the likeliest first
    f"{_PHOTO}?(file|relative|full)?path",
    f"{_PHOTO}?f(ile)?(name)?s?",
    f"{_PHOTO}(name)?s?",
    f"({_PHOTO}|file)id",
    "name|id",
)
_YES = {"true", "yes", "y", "x", "✓", "✔"}
_NO = {"false", "no", "n"}
BETWEEN_TAGS = re.compile(r"[,;|\t\n]")

Line = tuple[int, list[str]]


@dataclass(frozen=True)
class Table:
    """``rows`` are line numbers and cells, without the empty cells that end a row, as is the ``header``."""

    file: Path
    header: list[str]
    rows: list[Line]
    file_column: int

    def column(self, index: int) -> list[str]:
        return [cells[index] if index < len(cells) else "" for _, cells in self.rows]


def bare(title: str) -> str:
    """A column's title in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", plain(title))


def as_number(cell: str) -> float:
    """With a decimal point or comma. NaN for anything else."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan


@lru_cache(maxsize=256)
def flag(cell: str) -> bool | None:
    """Whether the cell says yes or no. None if it is empty, or says something else."""
    if cell.lower() in _YES or as_number(cell) == 1:
        return True
    return False if cell.lower() in _NO or as_number(cell) in (0, -1) else None


def tags_in(cell: str) -> list[str]:
    if cell[:1] + cell[-1:] in ("[]", "{}"):  # a list, as pandas writes one
        return [tag for part in BETWEEN_TAGS.split(cell[1:-1]) if (tag := part.strip(" '\""))]
    return [tag for part in BETWEEN_TAGS.split(cell) if (tag := part.strip())]


def is_tag_table(file: Path) -> bool:
    """Whether its first lines name an image, or a column of them."""
    try:
        with file.open(encoding="utf-8-sig", errors="replace") as stream:
            lines = stream.read(2**16).replace("\0", "").splitlines()[: 2 * MAX_TITLES]
    except OSError:
        return False
    cells = [cell.strip(' "') for line in lines for cell in re.split("[,;\t|]", line)]
    return any(map(is_image, cells)) or _titled_column(cells) is not None


def read_table(file: Path) -> Table:
    try:
        text = read_limited(file, MAX_BYTES).decode("utf-8-sig")
        if "\0" in text:
            raise UnicodeError
    except UnicodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as CSV in UTF-8.") from None
    delimiter = max("\t;,|", key=lambda delimiter: _fitness(file, text[: 2**18], delimiter))
    rows = list(_lines(file, text, delimiter, strict=True))
    header, start, column = _layout(rows[: MAX_TITLES + 2])
    for number, cells in rows[: start - bool(header)]:
        log.info("Taking line %d of %s as a title: %r", number, file, " ".join(cells)[:200])
    rows = [row for row in rows[start:] if row[1] != header]  # files that were joined repeat it
    if not rows:
        raise UserError(f"{file} names no photo.\n{FORM}")
    return Table(file, header, rows, column)


def _lines(file: Path, text: str, delimiter: str, strict: bool) -> Iterator[Line]:
    reader = csv.reader(io.StringIO(text, None), delimiter=delimiter, skipinitialspace=True, strict=strict)
    number = 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not (cells[0].startswith("# ") and not is_image(cells[0])):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise UserError(f"{file}, line {number}: {error}. Check the quotes in that row.") from None


def _fitness(file: Path, text: str, delimiter: str) -> tuple[int, int, int]:
    """A separator is known by the header that it gives, or else by the images that it sets apart."""
    rows = list(islice(_lines(file, text, delimiter, strict=False), 200))
    parted = [cells for _, cells in rows if len(cells) > 1]
    titles = [len(cells) for cells in parted[: MAX_TITLES + 1] if _titled_column(cells) is not None]
    images = sum(is_image(cell) and not re.search("[,;\t|]", cell) for cells in parted for cell in cells)
    return max(titles, default=0), images, len(parted)


def _layout(rows: list[Line]) -> tuple[list[str], int, int]:
    """The header, the index of the first photo's row, and the photos' column."""
    lines = [cells for _, cells in rows]
    first = next((i for i, cells in enumerate(lines) if any(map(is_image, cells))), None)
    images = [] if first is None else [i for i, cell in enumerate(lines[first]) if is_image(cell)]
    titled = [i for i, cells in enumerate(lines[:first]) if _titled_column(cells) is not None]
    if any(len(cells) > 1 for cells in lines):  # one word, such as Photos, is then a title
        titled = [i for i in titled if len(lines[i]) > 1]
    if titled:
        index = max(reversed(titled), key=lambda i: len(lines[i]))
    elif first and len(lines[first - 1]) >= max(2, len(lines[first])):
        index = first - 1
    else:
        return [], first or 0, images[0] if images else 0
    header = lines[index]
    column = _titled_column([title if i in images or not images else "" for i, title in enumerate(header)])
    return header, index + 1, images[0] if column is None else column


def _titled_column(cells: list[str]) -> int | None:
    titles = list(map(bare, cells))
    found = (i for pattern in _FILE_COLUMNS for i, title in enumerate(titles) if re.fullmatch(pattern, title))
    return next(found, None)
