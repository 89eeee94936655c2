"""Stream a text list of images line by line: label lists, pair lists and landmarks.

Names may hold spaces and commas without quotes, so no single delimiter splits a row. A path is known
instead by the image suffix that ends it, and any run of separators and quotes parts two cells.
Only a header that puts the columns in another order, or adds some, makes the file a strict table.
"""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple

from fulgurite.data.images.formats import IMAGE_SUFFIXES

from ...errors import UserError
from .cells import title_key
from .reader import DELIMITERS, MAX_TITLES, find_header, guess_delimiter, read_lines, split_cells

log = logging.getLogger(__name__)

MAX_LINE_LENGTH = 2000
SEPARATORS = f'{DELIMITERS} \xa0"'

_SUFFIX = f"(?i:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})"
END_OF_PATH = re.compile(f"({_SUFFIX})(?:[{SEPARATORS}]+|$)")
_WORD = re.compile(f"[^{SEPARATORS}]+")


class Row(NamedTuple):
    """A line that holds something, without the separators and quotes at its ends.

    Attributes:
        header, cells: In a strict table, every column's ``title_key`` and cell. ``text`` then has only the
            columns that were asked for.
    """

    file: Path
    number: int
    text: str
    header: Sequence[str] = ()
    cells: Sequence[str] = ()

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.file}, line {self.number}: {self.text[:200]!r}\n{problem}")

    def has_path(self) -> bool:
        return bool(END_OF_PATH.search(self.text))

    def split_paths(self) -> tuple[list[str], str]:
        """The image paths that the row starts with, written with forward slashes, and the text after them."""
        *parts, rest = END_OF_PATH.split(self.text)
        paths = [stem + suffix for stem, suffix in zip(parts[::2], parts[1::2], strict=True)]
        return [path.replace("\\", "/").replace('""', '"') for path in paths], rest

    def words(self) -> list[re.Match[str]]:
        """The runs of text between separators. Their spans give back a name of several words."""
        return list(_WORD.finditer(self.text))


def read_rows(file: Path, *headers: Sequence[str]) -> Iterator[Row]:
    """The lines of a list, less the empty ones and the comments, which start with ``# ``.

    Each of the ``headers`` that it may have gives, for each column in its usual order, a pattern of its
    ``title_key``. Under such a header, a row's text holds just those columns, in that order.
    """

    def is_header(cells: list[str]) -> bool:
        return bool(_match_columns(cells, headers))

    lines = _filled_lines(file)
    top = list(islice(lines, MAX_TITLES + 1))
    delimiter = guess_delimiter((line for _, line in top), is_header)
    rows = [split_cells(line, delimiter) for _, line in top]
    index = find_header(rows, is_header)
    titles = [] if index is None else list(map(title_key, rows[index]))
    columns = _match_columns(titles, headers)
    is_usual = columns == [i for i, title in enumerate(titles) if title] == list(range(len(columns)))
    if index is None or not columns or is_usual:
        yield from (row for row, _ in chain(top, lines))
        return
    yield from (row for row, _ in top[:index])
    for row, line in chain(top[index:], lines):
        if row.text == top[index][0].text:  # files that were joined repeat it
            continue
        cells = split_cells(line, delimiter)
        if not max(columns) < len(cells) <= len(titles):
            raise row.error(
                f"The header has {len(titles)} columns, and this line {len(cells)}. "
                "Fill in the cells, and put quotes around any that holds the separator."
            )
        yield Row(file, row.number, '\t"'.join(cells[i] for i in columns).strip(SEPARATORS), titles, cells)


def skip_titles(
    rows: Iterable[Row], form: str, is_entry: Callable[[Row], bool] = Row.has_path
) -> Iterator[Row]:
    """The rows from the first entry on. A long run of titles is a list in another form than ``form``."""
    rows = iter(rows)
    for count, row in enumerate(rows):
        if is_entry(row):
            return chain([row], rows)
        if count >= MAX_TITLES:
            raise row.error(f"No line up to here is an entry. A path ends in a suffix, such as .jpg.\n{form}")
        log.info("Taking line %d of %s as a title or header: %r", row.number, row.file, row.text[:200])
    return rows


def name_and_path(text: str) -> list[tuple[str, str]]:
    """Each way to split ``alice;a.jpg`` into a name and then a path. Both may hold spaces and commas."""
    return [(text[: last.end()], text[first.start() :]) for last, first in pairwise(_WORD.finditer(text))]


def _match_columns(cells: list[str], headers: Sequence[Sequence[str]]) -> list[int]:
    """The index of each column of the first header that ``cells`` name exactly once; empty if none."""
    titles = list(map(title_key, cells))
    for patterns in headers:
        found = [[i for i, title in enumerate(titles) if re.fullmatch(each, title)] for each in patterns]
        if all(len(indices) == 1 for indices in found):
            return [index for (index,) in found]
    return []


def _filled_lines(file: Path) -> Iterator[tuple[Row, str]]:
    for number, line in enumerate(read_lines(file, max_length=MAX_LINE_LENGTH + 2), start=1):
        row = Row(file, number, line.strip(SEPARATORS + "\n"))
        if len(line.rstrip("\n")) > MAX_LINE_LENGTH:
            raise row.error(f"The line has over {MAX_LINE_LENGTH:,} characters. Write one entry a line.")
        if row.text and not f"{row.text} ".startswith("# "):
            yield row, line
