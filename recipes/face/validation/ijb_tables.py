"""Read the three lists in the ``meta`` folder of insightface's IJB-B and IJB-C."""

from array import array
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from ...data.tables.cells import whole_number
from ...data.tables.lists import SEPARATORS, Row, read_rows, skip_titles
from ...data.tables.reader import open_text
from ...errors import UserError
from .pair_list import parse_outcome

_FACE = "Each line is an image, its template's id and its medium's id, such as: 1.jpg 1 69544"
_POINTS = "Each line is an image, x1 y1 … x5 y5 in pixels, and the detector's score, from 0 up."
_PAIR = "Each line is two templates' ids, and 1 for one person or 0 for two, such as: 1 11065 1"
_FACE_COLUMNS = ("(image|img|file|face)?(name|path)?", "tid|template(id)?", "mid|medi(a|um)(id)?")
_AS_SPACES = str.maketrans(dict.fromkeys(SEPARATORS, " "))
_LINES_AT_ONCE = 1 << 16


def read_faces(file: Path) -> tuple[list[str], np.ndarray]:
    """``face_tid_mid``: each face's image, and its template's and medium's ids, int64 ``[N, 2]``."""
    names, ids = [], array("q")
    for row, name, words in _entries(file, _FACE, _FACE_COLUMNS):
        if len(words) != 2:
            raise row.error(_FACE)
        names.append(name)
        ids.extend(_id(row, word, _FACE) for word in words)
    return names, np.asarray(ids).reshape(-1, 2)


def read_points(file: Path, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """``name_5pts_score``: the points ``[N, 5, 2]`` and the score ``[N]`` of each of ``names``, float32."""
    listed, numbers, width = [], array("f"), 0
    for row, name, words in _entries(file, _POINTS):
        width = width or len(words)
        try:
            values = [*map(float, words), 1.0][:11]  # a list without scores weighs all faces alike
        except ValueError:
            raise row.error(_POINTS) from None
        if len(words) != width or width not in (10, 11) or values[10] < 0 or not sum(map(abs, values)) < 1e9:
            raise row.error(_POINTS)
        listed.append(name)
        numbers.fromlist(values)
    table = np.asarray(numbers).reshape(-1, 11)
    if listed != names:  # in the same order, an image may have a line for each of its faces
        place = {name: place for place, name in enumerate(listed)}
        if missing := next((name for name in names if name not in place), None):
            raise UserError(f"{file} has no line for {missing}.\n{_POINTS}")
        if (table[[place[name] for name in listed]] != table).any():
            raise UserError(f"{file} has different lines for one image. Order it as face_tid_mid is.")
        table = table[[place[name] for name in names]]
    return table[:, :10].reshape(-1, 5, 2), table[:, 10]


def read_template_pairs(file: Path, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """``template_pair_label``: places in the sorted ``ids``, int32 ``[P, 2]``, and outcomes, bool ``[P]``."""
    pairs, same, start = bytearray(), bytearray(), 1
    with open_text(file) as stream:
        while lines := list(islice(stream, _LINES_AT_ONCE)):
            found = _parse_with_numpy(lines, ids) or _parse_by_line(file, lines, start, ids)
            pairs += found[0].astype(np.int32).tobytes()
            same += found[1].astype(bool).tobytes()
            start += len(lines)
    if not same:
        raise UserError(f"{file} holds no pairs.\n{_PAIR}")
    return np.frombuffer(pairs, np.int32).reshape(-1, 2), np.frombuffer(same, bool)


def _parse_with_numpy(lines: list[str], ids: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The pairs and their outcomes, or None if any of the lines needs a closer look."""
    text = "".join(lines).translate(_AS_SPACES)
    try:
        table = np.loadtxt(text.split("\n"), np.int64, comments=None, ndmin=2) if text.strip() else None
    except ValueError:
        return None
    if table is None or table.shape[1] != 3 or abs(table[:, 2]).max() > 1:
        return None
    places = ids.searchsorted(table[:, :2]).clip(max=len(ids) - 1)
    return (places, table[:, 2] == 1) if (ids[places] == table[:, :2]).all() else None


def _parse_by_line(
    file: Path, lines: list[str], start: int, ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    place = {number: place for place, number in enumerate(ids.tolist())}
    rows = (Row(file, number, line.strip()) for number, line in enumerate(lines, start))
    filled = (row for row in rows if _words(row.text)[:1] not in ([], ["#"]))
    found = []
    for row in skip_titles(filled, _PAIR, _is_mostly_numbers) if start == 1 else filled:
        words = _words(row.text)
        if len(words) != 3 or (outcome := parse_outcome(words[2][:30])) is None:
            raise row.error(_PAIR)
        first, second = (_id(row, word, _PAIR) for word in words[:2])
        if unknown := [number for number in (first, second) if number not in place]:
            raise row.error(f"No face belongs to template {min(unknown)}. Are both lists of one data set?")
        found.append((place[first], place[second], outcome))
    table = np.array(found, np.int64).reshape(-1, 3)
    return table[:, :2], table[:, 2]


def _entries(file: Path, form: str, *headers: tuple[str, ...]) -> Iterator[tuple[Row, str, list[str]]]:
    """Each line below the titles, with its image and the words after that."""
    row = None
    for row in skip_titles(read_rows(file, *headers), form):
        paths, rest = row.split_paths()
        if len(paths) != 1:
            raise row.error(form)
        yield row, paths[0], _words(rest)
    if row is None:
        raise UserError(f"{file} names no image.\n{form}")


def _words(text: str) -> list[str]:
    return text.translate(_AS_SPACES).split()


def _is_mostly_numbers(row: Row) -> bool:
    words = _words(row.text)
    return 2 * sum(word[0].isdigit() for word in words) > len(words)


def _id(row: Row, word: str, form: str) -> int:
    if len(word) > 30 or (number := whole_number(word)) is None or number >= 2**63:
        raise row.error(form)
    return number
