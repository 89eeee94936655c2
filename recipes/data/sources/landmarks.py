"""Read a table of face landmarks, an image's name and ten coordinates a row, and look faces up in it."""

import hashlib
import logging
import math
import re
from array import array
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from fulgurite.data.alignment import GOOD_FIT, LANDMARK_ORDER, landmark_problem, template_fit

from ...errors import UserError
from ..tables.cells import parse_number
from ..tables.lists import END_OF_PATH, Row, read_rows, skip_titles
from .image_names import aliases, normalize

log = logging.getLogger(__name__)

FORM = f"Each line needs an image and then x1 y1 … x5 y5, in pixels: {LANDMARK_ORDER}."

_EXAMPLE_HEADER = "path,x1,y1,x2,y2,x3,y3,x4,y4,x5,y5"
_SAMPLE = 200  # rows that settle the columns
_MAX_CELLS = 16  # the points, a label, a box and a score
_NAME = "(image|img|photo)?(file)?(path|name)|image|img|photo|file|(image|name)id"
_PREFIX = "(p|pt|point|kps?|lmk?|landmark)?"
_PARTS = (
    "lefteye|eyeleft",
    "righteye|eyeright",
    "nose(tip)?",
    "leftmouth|mouthleft",
    "rightmouth|mouthright",
)
_HEADERS = [
    [_NAME, *(f"{_PREFIX}(({point}){axis}|{axis}({point}))" for point in points for axis in "xy")]
    for points in (_PARTS, "01234", "12345")
]
_FIRST_CELL = re.compile(r'([^\t,;|"]+?)[\t,;|"]|(\S+)')
_QUOTED_DECIMAL = re.compile(r'(?:^|(?<="))(-?\d+),(\d+)(?="|$)')
_TO_SPACES = str.maketrans(dict.fromkeys(';|"[]()', " "))
_NO_VALUE = {"none", "null", "na", "n/a", "#n/a", "nan"}


class Landmarks:
    """A table of ``path x1 y1 … x5 y5`` lines, in any of the forms that docs/pack.md lists.

    A row takes 48 bytes: of each name, only a 64-bit digest is kept.
    """

    def __init__(self, file: Path) -> None:
        self.file, self._example = file, ""
        digests, numbers, depths = bytearray(), array("f"), set()
        for name, coordinates in _read_rows(file):
            self._example = self._example or name
            name = normalize(name)
            digests += _digest(name)
            numbers.fromlist(coordinates)
            depths.add(name.count("/") + 1)
        self._depths = sorted(depths, reverse=True)
        keys = np.frombuffer(digests, np.int64)
        order = keys.argsort()
        self._keys, self._points = keys[order], np.frombuffer(numbers, np.float32).reshape(-1, 5, 2)[order]
        repeats, bits = np.flatnonzero(self._keys[1:] == self._keys[:-1]), self._points.view(np.int32)
        differ = (bits[repeats] != bits[repeats + 1]).any((1, 2))
        self._conflicting = set(self._keys[repeats[differ]].tolist())

    def require(self, names: Iterable[str], spare: int = 0) -> np.ndarray:
        """The points of each image, float32 ``[N, 5, 2]``.

        A row is an image's if its name is one of that image's ``aliases``, and of no other's. So given
        absolute paths, the table's names may start at any folder above the images.
        Up to ``spare`` images may lack a row. They get NaN, which ``decode_aligned`` refuses.
        """
        rows, owners, missing, examples = array("q"), array("q", bytes(8 * len(self._keys))), 0, []
        for name in names:
            path = normalize(name)
            row = self._row(path)
            rows.append(row)
            if row < 0:
                missing += 1
                examples += [f"  {name}\n"] * (missing <= 3)
            elif owners[row] in (0, owner := hash(path)):
                owners[row] = owner
            else:
                raise UserError(
                    f"One line of {self.file} fits both {name} and another image.\n"
                    "Give each image a line, with its folders and its suffix."
                )
        if missing > spare:
            raise UserError(
                f"{self.file} has no landmarks for {missing:,} of {len(rows):,} images, such as\n"
                f"{''.join(examples)}Add them, or correct the table's names. Its first is {self._example!r}."
            )
        found = np.asarray(rows)
        points = self._points[found]
        points[found < 0] = np.nan
        return points

    def _row(self, path: str) -> int:
        """The row of the image's closest alias, or -1."""
        for alias in aliases(path, self._depths):
            key = np.frombuffer(_digest(alias), np.int64).item()
            row = int(self._keys.searchsorted(key))
            if key in self._conflicting:
                raise UserError(
                    f"{self.file} has several lines for {alias}, with different points.\n"
                    "Keep the one of the face that is meant."
                )
            if row < len(self._keys) and self._keys[row] == key:
                return row
        return -1


def _digest(name: str) -> bytes:
    return hashlib.blake2b(name.encode(errors="surrogateescape"), digest_size=8).digest()


def _read_rows(file: Path) -> Iterator[tuple[str, list[float]]]:
    """Each name as the table spells it, and x1 y1 … x5 y5. Where no face was found, they are NaN."""
    rows = skip_titles(read_rows(file, *_HEADERS), FORM, _is_entry)
    if not (sample := list(islice(rows, _SAMPLE))):
        raise UserError(f"{file} holds no landmarks.\n{FORM}")
    start, width = _find_point_columns(sample)
    for row in chain(sample, rows):
        name, cells = _split(row)
        if not cells:
            yield name, [math.nan] * 10
        elif len(cells) != width:
            raise row.error(f"There are {len(cells)} cells after the image's name, not {width}.\n{FORM}")
        else:
            yield name, _coordinates(row, cells[start : start + 10])


def _is_entry(row: Row) -> bool:
    return row.has_path() or bool(np.isfinite(list(map(parse_number, _split(row)[1]))).sum() >= 10)


def _split(row: Row) -> tuple[str, list[str]]:
    """The image's name and the cells after it. Commas are decimal if there are ten cells without them."""
    text = row.text
    if end := END_OF_PATH.search(text):
        name, rest = text[: end.end(1)].replace('""', '"'), text[end.end() :]
    else:
        first = _FIRST_CELL.match(text)
        name, rest = (first[1] or first[2], text[first.end() :]) if first else (text, "")
    if "," in rest:
        rest = _QUOTED_DECIMAL.sub(r"\1.\2", rest)
        spaced = rest.replace(", ", " ").replace('",', " ").replace(',"', " ").replace("],", " ")
        is_decimal = len(spaced.translate(_TO_SPACES).split()) >= 10
        rest = spaced.replace(",", "." if is_decimal else " ")
    cells = rest.translate(_TO_SPACES).split()
    return name.strip(), [] if all(cell.lower() in _NO_VALUE for cell in cells) else cells


def _coordinates(row: Row, cells: list[str]) -> list[float]:
    numbers = list(map(parse_number, cells))
    for cell, number in zip(cells, numbers, strict=True):
        if math.isnan(number) and cell.lower() not in _NO_VALUE:
            raise row.error(f"{cell!r} is not a number.\n{FORM}")
    return numbers


def _find_point_columns(rows: list[Row]) -> tuple[int, int]:
    """The first coordinate's index among the cells after the name, and their count.

    A label, a box or a score is told from the points by where ten cells make a face. A fault that most rows
    share is refused. That of a few is left to the images that have it.
    """
    filled = [(row, cells) for row in rows if (cells := _split(row)[1])]
    row, first = filled[0] if filled else (rows[0], [])
    if (width := len(first)) < 10:
        raise row.error(f"There are {width} cells after the image's name.\n{FORM}")
    table = np.array([list(map(parse_number, cells)) for _, cells in filled if len(cells) == width])
    if width == 10:
        if fault := _common_fault(_faces(table)):
            raise row.error(
                f"Most of the landmarks from here on {fault}.\n{FORM}\n"
                f"For another order, start with a header that puts these in it: {_EXAMPLE_HEADER}"
            )
        return 0, width
    windows = [_faces(table[:, start : start + 10]) for start in range(width - 9) if width <= _MAX_CELLS]
    starts = [
        start
        for start, points in enumerate(windows)
        if len(points) and not _common_fault(points) and np.median(template_fit(points)) > GOOD_FIT
    ]
    if len(starts) != 1:
        raise row.error(
            f"There are {width} cells after the image's name, and it is unclear which are the points.\n"
            f"Add a header that names every column, and these among them: {_EXAMPLE_HEADER}"
        )
    log.info("The points in %s are cells %d to %d after the name.", row.file, starts[0] + 1, starts[0] + 10)
    return starts[0], width


def _faces(table: np.ndarray) -> np.ndarray:
    """The rows of ``[N, 10]`` as ``[n, 5, 2]``, without those that stand for no face: NaN, or all 0 or -1."""
    return table[np.isfinite(table).all(1) & (table != table[:, :1]).any(1)].reshape(-1, 5, 2)


def _common_fault(points: np.ndarray) -> str | None:
    faults = list(filter(None, map(landmark_problem, points)))
    return max(faults, key=faults.count) if 2 * len(faults) > len(points) else None
