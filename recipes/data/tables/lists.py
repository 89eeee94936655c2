"""Text lists of images, as people and spreadsheets write them.

Names may hold spaces and commas without quotes, so no single delimiter splits a row. A path is known
instead by the image suffix that ends it, and any run of separators and quotes parts two cells.
Only a header that puts the columns in another order, or adds some, makes the file a strict table.
"""

import csv
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...errors import UserError
from ..images.decode import IMAGE_SUFFIXES
from ..lfs import refuse_lfs_pointer

log = logging.getLogger(__name__)

MAX_LINE_LENGTH = 2000
MAX_TITLES = 10

_SEPARATORS = ' \t\xa0,;|"'
_SUFFIX = f"(?i:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})"
END_OF_PATH = re.compile(f"({_SUFFIX})(?:[{_SEPARATORS}]+|$)")
_WORD = re.compile(f"[^{_SEPARATORS}]+")


@dataclass(frozen=True)
class Row:
    """A line that holds something, without the separators and quotes at its ends.

    Attributes:
        others: Under a header, the cells that were not asked for, by their titles in lower case and
            without punctuation.
    """

    file: Path
    number: int
    text: str
    others: dict[str, str] = field(default_factory=dict)

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.file}, line {self.number}: {self.text[:200]!r}\n{problem}")

    def skip_as_title(self, rows_above: int, form: str) -> None:
        """A long run of titles is a list in some other form than ``form`` describes."""
        if rows_above >= MAX_TITLES:
            raise self.error(
                f"No line up to here is an entry. A path ends in a suffix, such as .jpg.\n{form}"
            )
        log.info("Taking line %d of %s as a title or header: %r", self.number, self.file, self.text[:200])

    def split_paths(self) -> tuple[list[str], str]:
        """The image paths that the row starts with, written with forward slashes, and the text after them."""
        *parts, rest = END_OF_PATH.split(self.text)
        paths = [stem + suffix for stem, suffix in zip(parts[::2], parts[1::2], strict=True)]
        return [path.replace("\\", "/").replace('""', '"') for path in paths], rest

    def words(self) -> list[re.Match[str]]:
        """The runs of text between separators. Their spans give back a name of several words."""
        return list(_WORD.finditer(self.text))


@dataclass(frozen=True)
class _Header:
    """A header of ``titles`` that names the wanted columns at ``places``."""

    delimiter: str
    titles: list[str]
    places: list[int]

    def in_order(self, row: Row, line: str) -> Row:
        cells = _split_cells(line, self.delimiter)
        if not max(self.places) < len(cells) <= len(self.titles):
            raise row.error(
                f"The header has {len(self.titles)} columns, and this line {len(cells)}. "
                "Fill in the cells, and put quotes around any that holds the separator."
            )
        text = '\t"'.join(cells[place] for place in self.places).strip(_SEPARATORS)
        titled = enumerate(itertools.zip_longest(self.titles, cells, fillvalue=""))
        return replace(
            row, text=text, others=dict(cell for place, cell in titled if place not in self.places)
        )


def _split_cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _find_header(line: str, namings: Sequence[Sequence[str]]) -> _Header | None:
    """None unless the line names each column exactly once."""
    for delimiter in ",;\t|":
        titles = _split_cells(line.lstrip("# "), delimiter)  # numpy writes # before the first
        names = [re.sub(r"[\W_]", "", title).lower() for title in titles]
        for columns in namings:
            found = [[i for i, name in enumerate(names) if re.fullmatch(column, name)] for column in columns]
            if all(len(places) == 1 for places in found):
                places = [place for (place,) in found]
                usual = places == [i for i, name in enumerate(names) if name] == list(range(len(columns)))
                return None if usual else _Header(delimiter, names, places)
    return None


def read_rows(file: Path, *namings: Sequence[str]) -> Iterator[Row]:
    """The lines of a UTF-8 file, less the empty ones and the comments, which start with ``# ``.

    Args:
        file: The list.
        namings: Ways in which a header may name the columns. Each has, for each column in its usual order,
            a pattern of its names in lower case and without punctuation. Under such a header, rows hold
            just those columns, in that order.
    """
    refuse_lfs_pointer(file)
    header = None
    for place, (row, line) in enumerate(_read_lines(file)):
        if header:
            yield header.in_order(row, line)
        elif place > MAX_TITLES or not (header := _find_header(line, namings)):
            yield row


def _read_lines(file: Path) -> Iterator[tuple[Row, str]]:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_LENGTH + 2), ""), start=1):
                row = Row(file, number, line.strip(_SEPARATORS + "\n"))
                if "\0" in line:
                    raise UnicodeError
                if len(line.rstrip("\n")) > MAX_LINE_LENGTH:
                    raise row.error(
                        f"The line has over {MAX_LINE_LENGTH:,} characters. Write one entry a line."
                    )
                if row.text and not f"{row.text} ".startswith("# "):
                    yield row, line
    except UnicodeError:
        if file.suffix.lower() == ".bin":
            raise UserError(f"{file} is no text list. To verify on it, write data.bins={file}.") from None
        raise UserError(f"{file} is not UTF-8 text. Save a list as UTF-8, and unpack an archive.") from None
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}. Check the path.") from None


def name_and_path(text: str) -> list[tuple[str, str]]:
    """Each way to take ``alice;a.jpg`` as a name and then a path. Both may hold spaces and commas."""
    words = list(_WORD.finditer(text))
    return [(text[: last.end()], text[first.start() :]) for last, first in itertools.pairwise(words)]


def whole_number(text: str) -> int | None:
    """The value of ``7``, ``007``, ``7.0`` or ``7.0e+00``; None for a negative, a fraction or a word."""
    if text.isdecimal():
        return int(text)
    if re.fullmatch(r"\d+(\.\d+)?([eE]\+\d+)?", text) and float(text).is_integer():
        return int(float(text))
    return None
